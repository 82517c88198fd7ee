#pragma once

#include <popart/op.hpp>
#include <popart/operators.hpp>
#include <poplar/exceptions.hpp>

namespace popart {

// One of PopART's own ops, as a pattern sees it: a class and its tensors. The simulator computes it.
class BuiltInOp : public Op {
public:
  using Op::Op;
  std::unique_ptr<Op> clone() const override { ipu_host::lacks("the clone of PopART's " + opid.type); }
  void setup() override { ipu_host::lacks("a new " + opid.type + " in a pattern"); }
  float getSubgraphValue() const override { return getLowSubgraphValue(); }
  // Those of one that a pattern has made, in the order of its constructor.
  std::vector<double> parameters;

  static InIndex getInIndex() { return 0; }
  static OutIndex getOutIndex() { return 0; }
};

} // namespace popart
