// Tensors, as lists of runs of their variables' elements.
#include "model.hpp"

#include <numeric>

namespace ipu_host {

std::size_t product(const std::vector<std::size_t> &shape, std::size_t begin, std::size_t end) {
  return std::accumulate(shape.begin() + begin, shape.begin() + std::min(end, shape.size()), std::size_t{1},
                         std::multiplies<std::size_t>());
}

std::string shapeText(const std::vector<std::size_t> &shape) {
  std::string joined;
  for (const auto extent : shape)
    joined += (joined.empty() ? "" : ", ") + std::to_string(extent);
  return "[" + joined + "]";
}

std::string describe(const poplar::Tensor &t) {
  return text("tensor '", t.view().name(), "' (", t.elementType(), ' ', shapeText(t.shape()), ')');
}

void View::append(Run run) {
  if (run.count == 0)
    return;
  if (!runs.empty() && runs.back().variable == run.variable && runs.back().begin + runs.back().count == run.begin) {
    runs.back().count += run.count;
  } else {
    runs.push_back(run);
    starts.push_back(size);
  }
  size += run.count;
}

void View::append(const View &from, std::size_t begin, std::size_t count) {
  std::size_t r = std::upper_bound(from.starts.begin(), from.starts.end(), begin) - from.starts.begin();
  for (; count > 0; ++r) {
    const Run &run = from.runs[r - 1];
    const std::size_t skip = begin - from.starts[r - 1], taken = std::min(count, run.count - skip);
    append({run.variable, run.begin + skip, taken});
    begin += taken;
    count -= taken;
  }
}

namespace {

std::string describeTensor(const poplar::Tensor &t) {
  return "tensor '" + t.view().name() + "' of shape " + shapeText(t.shape());
}

} // namespace
} // namespace ipu_host

namespace poplar {

using ipu_host::describeTensor;
using ipu_host::fail;
using ipu_host::product;
using ipu_host::View;

const View &Tensor::view() const {
  if (!elements)
    fail("a default-constructed poplar::Tensor is used");
  if (elements->whole) {
    View listed(elements->type);
    listed.append(*elements->whole, elements->first, elements->size);
    const_cast<View &>(*elements) = std::move(listed);
  }
  return *elements;
}

Type Tensor::elementType() const { return (elements ? *elements : view()).type; }
std::size_t Tensor::numElements() const { return (elements ? *elements : view()).size; }
bool Tensor::isContiguous() const { return view().runs.size() <= 1; }

std::string Tensor::shapeToString() const { return ipu_host::shapeText(dims); }

bool Tensor::containsAliases() const {
  std::map<std::pair<const void *, std::size_t>, std::size_t> ends; // of each run, by its variable and its start
  for (const auto &run : view().runs)
    ends[{run.variable, run.begin}] = run.begin + run.count;
  const auto overlap = [](const auto &a, const auto &b) {
    return a.first.first == b.first.first && a.second > b.first.second;
  };
  return ends.size() < view().runs.size() || std::adjacent_find(ends.begin(), ends.end(), overlap) != ends.end();
}

bool Tensor::containsConstant() const {
  return std::any_of(view().runs.begin(), view().runs.end(),
                     [](const auto &run) { return run.variable->readOnly == "a constant"; });
}

std::size_t Tensor::dim(unsigned i) const {
  if (i >= rank())
    fail(describeTensor(*this), " has no dimension ", i);
  return dims[i];
}

Tensor Tensor::slice(std::size_t begin, std::size_t end, unsigned dimension) const {
  const std::size_t extent = dim(dimension), inner = product(dims, dimension + 1);
  if (begin > end || end > extent)
    fail("the slice [", begin, ", ", end, ") of dimension ", dimension, " is outside ", describeTensor(*this));
  auto result = std::make_shared<View>(elementType());
  const std::size_t outer = product(dims, 0, dimension);
  if (outer == 1 && (elements->whole || elements->runs.size() > 1)) { // Or each t[i][j] would list all runs of t[i].
    result->whole = elements->whole ? elements->whole : elements;
    result->first = elements->first + begin * inner;
    result->size = (end - begin) * inner;
  } else {
    for (std::size_t i = 0; i < outer; ++i)
      result->append(view(), (i * extent + begin) * inner, (end - begin) * inner);
  }
  auto shape = dims;
  shape[dimension] = end - begin;
  return {shape, result};
}

Tensor Tensor::slice(const Interval &region, unsigned dimension) const {
  return slice(region.begin(), region.end(), dimension);
}

Tensor Tensor::slice(ArrayRef<std::size_t> begin, ArrayRef<std::size_t> end) const {
  if (begin.size() != end.size())
    fail("a slice of ", describeTensor(*this), " has ", begin.size(), " starts and ", end.size(), " ends");
  Tensor result = *this;
  for (unsigned d = 0; d < begin.size(); ++d)
    result = result.slice(begin[d], end[d], d);
  return result;
}

std::vector<Tensor> Tensor::slices(ArrayRef<Interval> intervals, unsigned dimension) const {
  std::vector<Tensor> parts;
  for (const auto &interval : intervals)
    parts.push_back(slice(interval, dimension));
  return parts;
}

Tensor Tensor::operator[](std::size_t i) const { return slice(i, i + 1).squeeze({0}); }

Tensor Tensor::reshape(ArrayRef<std::size_t> shape) const {
  const std::vector<std::size_t> wanted(shape.begin(), shape.end());
  if (product(wanted) != numElements())
    fail(describeTensor(*this), " cannot be reshaped to ", ipu_host::shapeText(wanted));
  return {wanted, elements};
}

Tensor Tensor::reshapePartial(unsigned beginIndex, unsigned endIndex, ArrayRef<std::size_t> newDims) const {
  if (beginIndex > endIndex || endIndex > rank())
    fail(describeTensor(*this), " has no dimensions [", beginIndex, ", ", endIndex, ")");
  auto shape = dims;
  shape.insert(shape.erase(shape.begin() + beginIndex, shape.begin() + endIndex), newDims.begin(), newDims.end());
  return reshape(shape);
}

Tensor Tensor::flatten() const { return reshape({numElements()}); }

Tensor Tensor::flatten(unsigned dimBegin, unsigned dimEnd) const {
  if (dimBegin >= dimEnd || dimEnd > rank())
    fail("dimensions [", dimBegin, ", ", dimEnd, ") of ", describeTensor(*this), " cannot be flattened");
  auto shape = dims;
  shape[dimBegin] = product(dims, dimBegin, dimEnd);
  shape.erase(shape.begin() + dimBegin + 1, shape.begin() + dimEnd);
  return reshape(shape);
}

Tensor Tensor::expand(ArrayRef<std::size_t> indices) const {
  std::vector<std::size_t> shape;
  for (std::size_t d = 0; d <= rank(); ++d) {
    shape.insert(shape.end(), std::count(indices.begin(), indices.end(), d), 1);
    if (d < rank())
      shape.push_back(dims[d]);
  }
  if (shape.size() != rank() + indices.size())
    fail(describeTensor(*this), " is expanded past its last dimension");
  return reshape(shape);
}

Tensor Tensor::squeeze(ArrayRef<std::size_t> indices) const {
  for (const auto d : indices)
    if (dim(d) != 1)
      fail("dimension ", d, " of ", describeTensor(*this), " cannot be squeezed");
  std::vector<std::size_t> shape;
  for (std::size_t d = 0; d < rank(); ++d)
    if (std::count(indices.begin(), indices.end(), d) == 0)
      shape.push_back(dims[d]);
  return reshape(shape);
}

Tensor Tensor::dimShuffle(ArrayRef<unsigned> permutation) const {
  std::vector<unsigned> identity(rank());
  std::iota(identity.begin(), identity.end(), 0);
  if (!std::is_permutation(identity.begin(), identity.end(), permutation.begin(), permutation.end()))
    fail("dimShuffle needs a permutation of the dimensions of ", describeTensor(*this));
  std::vector<std::size_t> shape, strides;
  for (const auto d : permutation) {
    shape.push_back(dims[d]);
    strides.push_back(product(dims, d + 1));
  }
  // Trailing dimensions that stay in place move as one block.
  unsigned moved = rank();
  while (moved > 0 && permutation[moved - 1] == moved - 1)
    --moved;
  auto result = std::make_shared<View>(elementType());
  const std::size_t block = product(shape, moved);
  for (std::size_t i = 0, blocks = product(shape, 0, moved); i < blocks; ++i) {
    std::size_t offset = 0;
    for (std::size_t d = moved, rest = i; d-- > 0; rest /= shape[d])
      offset += rest % shape[d] * strides[d];
    result->append(view(), offset, block);
  }
  return {shape, result};
}

Tensor Tensor::dimShufflePartial(ArrayRef<unsigned> source, ArrayRef<unsigned> destination) const {
  if (source.size() != destination.size())
    fail("dimShufflePartial of ", describeTensor(*this), " needs a destination for each source");
  std::vector<unsigned> permutation(rank(), rank());
  for (std::size_t i = 0; i < source.size(); ++i) {
    dim(destination[i]); // Throws if there is none.
    permutation[destination[i]] = source[i];
  }
  unsigned next = 0;
  for (auto &d : permutation) {
    while (std::count(source.begin(), source.end(), next))
      ++next;
    d = d == rank() ? next++ : d;
  }
  return dimShuffle(permutation);
}

Tensor Tensor::subSample(unsigned stride, unsigned dimension) const {
  if (stride == 0)
    fail(describeTensor(*this), " cannot be subsampled with a stride of 0");
  std::vector<Tensor> parts{slice(0, 0, dimension)};
  for (std::size_t i = 0; i < dim(dimension); i += stride)
    parts.push_back(slice(i, i + 1, dimension));
  return concat(parts, dimension);
}

Tensor Tensor::reverse(unsigned dimension) const {
  std::vector<Tensor> parts{slice(0, 0, dimension)};
  for (std::size_t i = dim(dimension); i-- > 0;)
    parts.push_back(slice(i, i + 1, dimension));
  return concat(parts, dimension);
}

Tensor Tensor::broadcast(unsigned N, unsigned dimension) const {
  return N == 0 ? slice(0, 0, dimension) : concat(std::vector<Tensor>(N, *this), dimension);
}

Tensor Tensor::reinterpret(const Type &type) const {
  if (ipu_host::bytesOf(type) != ipu_host::bytesOf(elementType()))
    fail(describeTensor(*this), " is ", elementType(), " and cannot be reinterpreted as ", type);
  auto result = std::make_shared<View>(view());
  result->type = type;
  return {dims, result};
}

Tensor concat(ArrayRef<Tensor> ts, unsigned dimension) {
  if (ts.empty())
    fail("concat needs at least one tensor");
  auto shape = ts[0].shape();
  std::size_t total = 0;
  for (const auto &t : ts) {
    total += t.dim(dimension);
    shape[dimension] = t.dim(dimension);
    if (t.shape() != shape || t.elementType() != ts[0].elementType())
      fail(describeTensor(ts[0]), " (", ts[0].elementType(), ") and ", describeTensor(t), " (", t.elementType(),
           ") cannot be concatenated along dimension ", dimension);
  }
  shape[dimension] = total;
  auto result = std::make_shared<View>(ts[0].elementType());
  const std::size_t inner = product(shape, dimension + 1);
  for (std::size_t i = 0, outer = product(shape, 0, dimension); i < outer; ++i)
    for (const auto &t : ts)
      result->append(t.view(), i * t.dim(dimension) * inner, t.dim(dimension) * inner);
  return {shape, result};
}

Tensor concat(const Tensor &first, const Tensor &second, unsigned dimension) {
  return concat({first, second}, dimension);
}

} // namespace poplar
