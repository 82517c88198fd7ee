#pragma once

#include <popart/op/builtin.hpp>

namespace popart {

class ClipOp : public BuiltInOp {
public:
  using BuiltInOp::BuiltInOp;
  ClipOp(const OperatorIdentifier &opid, float min, float max, const Settings &settings) : BuiltInOp(opid, settings) {
    parameters = {min, max};
  }
  void setup() override { outInfo(0) = inInfo(0); }
};

} // namespace popart
