#pragma once

#include <popart/op/builtin.hpp>

namespace popart {

class GroupNormOp : public BuiltInOp {
public:
  using BuiltInOp::BuiltInOp;
  static InIndex getXInIndex() { return 0; }
  static InIndex getScaleInIndex() { return 1; }
  static InIndex getBInIndex() { return 2; }
};

} // namespace popart
