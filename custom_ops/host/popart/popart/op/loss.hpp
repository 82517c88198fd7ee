#pragma once

#include <popart/op.hpp>

namespace popart {

class LossOp : public Op {
public:
  LossOp(const OperatorIdentifier &opid, const Settings &settings, ReductionType reduction)
      : Op(opid, settings), reduction(reduction) {}
  bool isLossOp() const override { return true; }
  ReductionType getReductionType() const { return reduction; }

private:
  ReductionType reduction;
};

} // namespace popart
