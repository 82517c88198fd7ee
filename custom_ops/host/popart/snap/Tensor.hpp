// snap wrapped Poplar's classes in the PopART of SDK 3.1 and before.
#pragma once

#include <poplar/Tensor.hpp>

#pragma message "PopART 3.4 has no snap or PopOpx, so this op needs an older SDK. Use poplar and popart::popx::Opx."

namespace snap {

class Graph;

class Tensor {
public:
  using Sizes = poplar::ArrayRef<std::size_t>;

  Tensor() = default;
  Tensor(poplar::Tensor tensor, Graph &) : t(std::move(tensor)) {}
  poplar::Tensor &getPoplarTensor() { return t; }
  const poplar::Tensor &getPoplarTensor() const { return t; }

  bool valid() const { return t.valid(); }
  poplar::Type elementType() const { return t.elementType(); }
  std::size_t numElements() const { return t.numElements(); }
  std::vector<std::size_t> shape() const { return t.shape(); }
  unsigned rank() const { return t.rank(); }
  std::size_t dim(unsigned i) const { return t.dim(i); }

  Tensor operator[](std::size_t i) const { return t[i]; }
  Tensor slice(std::size_t begin, std::size_t end, unsigned dimension = 0) const {
    return t.slice(begin, end, dimension);
  }
  Tensor reshape(Sizes shape) const { return t.reshape(shape); }
  Tensor flatten() const { return t.flatten(); }
  Tensor expand(Sizes indices) const { return t.expand(indices); }
  Tensor squeeze(Sizes indices) const { return t.squeeze(indices); }
  Tensor dimShuffle(poplar::ArrayRef<unsigned> permutation) const { return t.dimShuffle(permutation); }
  Tensor broadcast(unsigned N, unsigned dimension) const { return t.broadcast(N, dimension); }

private:
  Tensor(poplar::Tensor tensor) : t(std::move(tensor)) {}
  poplar::Tensor t;
};

} // namespace snap
