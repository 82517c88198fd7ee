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
  AccumulateOp(AccumulationType, OptimizerValue, const Settings &settings)
      : VarUpdateWithUpdaterOp({Domain::ai_graphcore, "Accumulate", 1}, settings) {}
  static InIndex getFactorInIndex() { return 2; }
};

} // namespace popart
