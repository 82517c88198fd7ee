#pragma once

#include <popart/op/builtin.hpp>

namespace popart {

class ReshapeOp : public BuiltInOp {
public:
  using BuiltInOp::BuiltInOp;
};

} // namespace popart
