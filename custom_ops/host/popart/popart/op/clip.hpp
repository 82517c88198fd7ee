#pragma once

#include <popart/op/builtin.hpp>

namespace popart {

class ClipOp : public BuiltInOp {
public:
  using BuiltInOp::BuiltInOp;
  ClipOp(const OperatorIdentifier &opid, float, float, const Settings &settings) : BuiltInOp(opid, settings) {}
};

} // namespace popart
