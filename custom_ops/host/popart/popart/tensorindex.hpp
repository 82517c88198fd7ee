#pragma once

#include <map>
#include <memory>
#include <popart/tensor.hpp>

namespace popart {

// An op's inputs or its outputs.
class TensorIndexMap {
public:
  explicit TensorIndexMap(const char *role) : role(role) {}
  bool hasIndex(int index) const { return all.count(index) != 0; }
  int n() const { return all.size(); }
  Tensor *tensor(int index) const;
  TensorId id(int index) const { return tensor(index)->id; }
  std::vector<Tensor *> tensors() const;

  // Made and named now, if there is none.
  Tensor &operator[](int index);

  std::map<int, std::shared_ptr<Tensor>> all;

private:
  const char *role;
};

} // namespace popart
