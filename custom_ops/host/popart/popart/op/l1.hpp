#pragma once

#include <popart/op/builtin.hpp>

namespace popart {

class L1Op : public BuiltInOp {
public:
  using BuiltInOp::BuiltInOp;
};

} // namespace popart
