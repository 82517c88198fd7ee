#pragma once

#include <popart/op/builtin.hpp>

namespace popart {

class AddOp : public BuiltInOp {
public:
  using BuiltInOp::BuiltInOp;
  static InIndex getArg0InIndex() { return 0; }
  static InIndex getArg1InIndex() { return 1; }
};

} // namespace popart
