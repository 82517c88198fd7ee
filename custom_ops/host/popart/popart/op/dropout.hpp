#pragma once

#include <popart/op/builtin.hpp>

namespace popart {

class DropoutBaseOp : public BuiltInOp {
public:
  using BuiltInOp::BuiltInOp;
};

class DropoutOp : public DropoutBaseOp {
public:
  using DropoutBaseOp::DropoutBaseOp;
};

} // namespace popart
