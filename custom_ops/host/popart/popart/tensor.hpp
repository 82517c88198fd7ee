#pragma once

#include <popart/tensorinfo.hpp>

namespace popart {

class Op;

enum class TensorType { ActGrad, Const, Stream, Variable };

class TensorData {
public:
  void *data() { return bytes; }

  void *bytes = nullptr;
};

class Consumers {
public:
  std::vector<Op *> getOps() const { return ops; }
  int getTotal() const { return ops.size(); }

  std::vector<Op *> ops;
};

// Only a pattern sees a tensor's neighbours and its kind. An op that is being set up or grown stands alone.
class Tensor {
public:
  TensorType tensorType() const;
  bool hasProducer() const;
  Op *getProducer() const;
  TensorData *tensorData();
  std::string str() const { return id; }

  TensorId id;
  TensorInfo info;
  Consumers consumers{};

  bool inGraph = false;
  TensorType type = TensorType::ActGrad;
  Op *producer = nullptr;
  TensorData contents{};
};

} // namespace popart
