#pragma once

#include <memory>
#include <poplar/ArrayRef.hpp>
#include <poplar/Interval.hpp>
#include <poplar/Type.hpp>
#include <poplar/exceptions.hpp>
#include <vector>

namespace ipu_host {
struct View;
}

namespace poplar {

// A shaped view of the elements of variables. No method moves data.
class Tensor {
public:
  Tensor() = default;
  Tensor(std::vector<std::size_t> shape, std::shared_ptr<const ipu_host::View> view)
      : dims(std::move(shape)), elements(std::move(view)) {}

  bool valid() const { return elements != nullptr; }
  Type elementType() const;
  std::size_t numElements() const;
  std::vector<std::size_t> shape() const { return dims; }
  unsigned rank() const { return dims.size(); }
  std::size_t dim(unsigned i) const;
  bool isContiguous() const;
  bool containsAliases() const;
  bool containsConstant() const;
  bool isParallelWriteable() const { return !containsAliases() && !containsConstant(); }
  std::string shapeToString() const;

  Tensor operator[](std::size_t i) const;
  Tensor slice(std::size_t begin, std::size_t end, unsigned dimension = 0) const;
  Tensor slice(const Interval &region, unsigned dimension = 0) const;
  Tensor slice(ArrayRef<std::size_t> begin, ArrayRef<std::size_t> end) const;
  std::vector<Tensor> slices(ArrayRef<Interval> intervals, unsigned dimension = 0) const;
  Tensor reshape(ArrayRef<std::size_t> shape) const;
  Tensor reshapePartial(unsigned beginIndex, unsigned endIndex, ArrayRef<std::size_t> newDims) const;
  Tensor flatten() const;
  Tensor flatten(unsigned dimBegin, unsigned dimEnd) const;
  Tensor expand(ArrayRef<std::size_t> indices) const;
  Tensor squeeze(ArrayRef<std::size_t> indices) const;
  Tensor dimShuffle(ArrayRef<unsigned> permutation) const;
  Tensor dimShufflePartial(ArrayRef<unsigned> source, ArrayRef<unsigned> destination) const;
  Tensor dimRoll(unsigned dimIdx, unsigned newIdx = 0) const { return dimShufflePartial({dimIdx}, {newIdx}); }
  Tensor subSample(unsigned stride, unsigned dimension) const;
  Tensor reverse(unsigned dimension) const;
  Tensor transpose() const { return dimShuffle({1, 0}); }
  Tensor broadcast(unsigned N, unsigned dimension) const;
  Tensor reinterpret(const Type &type) const;

  const ipu_host::View &view() const;

private:
  std::vector<std::size_t> dims;
  std::shared_ptr<const ipu_host::View> elements;
};

Tensor concat(ArrayRef<Tensor> ts, unsigned dimension = 0);
Tensor concat(const Tensor &first, const Tensor &second, unsigned dimension = 0);

} // namespace poplar
