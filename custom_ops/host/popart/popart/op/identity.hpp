#pragma once

#include <popart/op/builtin.hpp>

namespace popart {

class IdentityOp : public BuiltInOp {
public:
  using BuiltInOp::BuiltInOp;
  void setup() override { outInfo(0) = inInfo(0); }
};

// An op whose gradient passes straight through may give this from getGradOps.
class IdentityGradOp : public IdentityOp {
public:
  explicit IdentityGradOp(const Settings &settings) : IdentityOp({Domain::ai_graphcore, "IdentityGrad", 1}, settings) {}
  const std::vector<GradInOutMapper> &gradInputInfo() const final;
  const std::map<int, int> &gradOutToNonGradIn() const final;
};

} // namespace popart
