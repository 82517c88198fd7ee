#pragma once

#include <popart/op.hpp>
#include <popart/operators.hpp>

namespace popart {

// One of PopART's own ops, as a pattern sees it: a class and its tensors. The simulator computes it.
class BuiltInOp : public Op {
public:
  using Op::Op;
  std::unique_ptr<Op> clone() const override { rewrites("clone"); }
  float getSubgraphValue() const override { return getLowSubgraphValue(); }
  static InIndex getInIndex() { return 0; }
  static OutIndex getOutIndex() { return 0; }
};

} // namespace popart
