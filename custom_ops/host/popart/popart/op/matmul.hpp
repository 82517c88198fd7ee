#pragma once

#include <popart/op/builtin.hpp>

namespace popart {

class MatMulOp : public BuiltInOp {
public:
  using BuiltInOp::BuiltInOp;
  static InIndex getLhsInIndex() { return 0; }
  static InIndex getRhsInIndex() { return 1; }
};

} // namespace popart
