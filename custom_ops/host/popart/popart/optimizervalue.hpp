#pragma once

namespace popart {

class OptimizerValue {
public:
  OptimizerValue(float value = 0, bool constant = true) : value(value), constant(constant) {}
  float val() const { return value; }
  bool isConst() const { return constant; }

private:
  float value;
  bool constant;
};

} // namespace popart
