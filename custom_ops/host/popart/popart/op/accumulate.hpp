#pragma once

#include <popart/op/varupdate.hpp>
#include <popart/optimizervalue.hpp>

namespace popart {

enum class AccumulationType {
  Add,
  DampenedAdd,
  DampenedAddSquare,
  DecayAdd,
  DecayAddSquare,
  MovingAverage,
  MovingAverageSquare,
  Infinity,
  Mean
};

class AccumulateOp : public VarUpdateWithUpdaterOp {
public:
  using VarUpdateWithUpdaterOp::VarUpdateWithUpdaterOp;
  AccumulateOp(AccumulationType type, OptimizerValue factor, const Settings &settings)
      : VarUpdateWithUpdaterOp({Domain::ai_graphcore, "Accumulate", 1}, settings) {
    parameters = {double(type), factor.val(), double(factor.isConst())};
  }
  void setup() override { outInfo(0) = inInfo(0); }
  static InIndex getFactorInIndex() { return 2; }
};

} // namespace popart
