#pragma once

#include <popart/op/builtin.hpp>

namespace popart {

class GatherOp : public BuiltInOp {
public:
  using BuiltInOp::BuiltInOp;
  static InIndex dataInIndex() { return 0; }
  static InIndex indicesInIndex() { return 1; }
};

} // namespace popart
