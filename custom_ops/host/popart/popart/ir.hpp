#pragma once

#include <popart/op.hpp>
#include <popart/patterns/patterns.hpp>

namespace popart {

class Ir {
public:
  bool canTrain() const { return training; }
  bool isTraining() const { return training; }
  TensorId createIntermediateTensorId(const TensorId &base) { return base + "__t" + std::to_string(intermediates++); }
  void addAdditionalModelProtoTensor(const TensorId &) {} // The simulator saves every variable.

  bool training = false;

private:
  unsigned intermediates = 0;
};

} // namespace popart
