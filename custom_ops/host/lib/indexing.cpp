// popops::gather and scatter, as views around multiSlice and multiUpdate.
#include <popops/Gather.hpp>
#include <popops/Scatter.hpp>

#include "../src/model.hpp"

#include <numeric>
#include <popops/DynamicSlice.hpp>

namespace ipu_host {
namespace {

using Sizes = std::vector<std::size_t>;

// With each start along the last dimension, unsigned.
poplar::Tensor startsOf(const poplar::Tensor &indices, std::size_t indexVectorDim) {
  const auto t = indices.elementType() == poplar::INT ? indices.reinterpret(poplar::UNSIGNED_INT) : indices;
  return indexVectorDim == t.rank() ? t.expand({t.rank()}) : t.dimRoll(indexVectorDim, t.rank() - 1);
}

// The windows of `t` that have the shape `window`, and start anywhere along `indexed` and at 0 along the rest.
struct Lookup {
  Lookup(const poplar::Tensor &t, const poplar::Tensor &starts, const Sizes &window,
         const std::vector<unsigned> &indexed)
      : table(t), dims(indexed.begin(), indexed.end()), batch(starts.shape()) {
    if (window.size() != t.rank())
      fail("a window of shape ", shapeText(window), " does not fit ", describe(t));
    for (const auto d : dims)
      sizes.push_back(window.at(d));
    for (unsigned d = 0; d < t.rank(); ++d)
      if (!std::count(dims.begin(), dims.end(), d))
        table = table.slice(0, window[d], d);
    batch.pop_back();
    offsets = starts.reshape({product(batch), starts.shape().back()});
  }

  poplar::Tensor table, offsets;
  Sizes dims, sizes, batch;
};

std::vector<unsigned> lastDims(unsigned rank, unsigned count) {
  std::vector<unsigned> dims(count);
  std::iota(dims.begin(), dims.end(), rank - count);
  return dims;
}

// A window for each start.
poplar::Tensor windowsOf(const poplar::Tensor &updates, const std::vector<unsigned> &windowDims, Sizes inserted) {
  const auto t = updates.dimShufflePartial(windowDims, lastDims(updates.rank(), windowDims.size()));
  auto shape = t.shape();
  const std::size_t count = product(shape, 0, t.rank() - windowDims.size());
  shape.erase(shape.begin(), shape.end() - windowDims.size());
  std::sort(inserted.begin(), inserted.end());
  for (const auto d : inserted)
    shape.insert(shape.begin() + std::min(d, shape.size()), 1);
  shape.insert(shape.begin(), count);
  return t.reshape(shape);
}

Sizes withoutFirst(const Sizes &shape) { return {shape.begin() + 1, shape.end()}; }

} // namespace
} // namespace ipu_host

namespace popops {

using namespace ipu_host;

poplar::Tensor createGatherInput(poplar::Graph &graph, const poplar::Type &type, const Sizes &operandShape, unsigned,
                                 GatherParams, const poplar::DebugContext &debugContext) {
  return graph.addVariable(type, operandShape, poplar::VariableMappingMethod::LINEAR, debugContext);
}

poplar::Tensor gather(poplar::Graph &graph, const poplar::Tensor &input, const poplar::Tensor &indices,
                      std::size_t indexVectorDim, const Sizes &offsetDims, const Sizes &sliceSizes,
                      const Sizes &collapsedSliceDims, const std::vector<unsigned> &startIndexMap,
                      poplar::program::Sequence &prog, const poplar::DebugContext &debugContext,
                      const poplar::OptionFlags &options) {
  const Lookup lookup(input, startsOf(indices, indexVectorDim), sliceSizes, startIndexMap);
  auto shape = lookup.batch;
  for (std::size_t d = 0; d < sliceSizes.size(); ++d)
    if (!std::count(collapsedSliceDims.begin(), collapsedSliceDims.end(), d))
      shape.push_back(sliceSizes[d]);
  return multiSlice(graph, lookup.table, lookup.offsets, lookup.dims, lookup.sizes, prog, {}, options,
                    {debugContext, "gather"})
      .reshape(shape)
      .dimShufflePartial(lastDims(shape.size(), shape.size() - lookup.batch.size()),
                         std::vector<unsigned>(offsetDims.begin(), offsetDims.end()));
}

poplar::Tensor gather(poplar::Graph &graph, const poplar::Tensor &input, const poplar::Tensor &indices, unsigned axis,
                      poplar::program::Sequence &prog, GatherParams, const poplar::DebugContext &debugContext,
                      const poplar::OptionFlags &options) {
  input.dim(axis); // Throws if there is none.
  Sizes window = input.shape(), offsetDims;
  window[axis] = 1;
  for (unsigned d = 0; d < input.rank(); ++d)
    if (d != axis)
      offsetDims.push_back(d < axis ? d : d - 1 + indices.rank());
  return gather(graph, input, indices, indices.rank(), offsetDims, window, {axis}, {axis}, prog, debugContext, options);
}

void scatter(poplar::Graph &graph, const poplar::Tensor &operand, const poplar::Tensor &indices,
             const poplar::Tensor &updates, std::size_t indexVectorDim, std::vector<unsigned> updateWindowDims,
             Sizes insertWindowDims, std::vector<unsigned> scatterDimsToOperandDims, poplar::program::Sequence &prog,
             const poplar::DebugContext &debugContext, const poplar::OptionFlags &options) {
  const auto windows = windowsOf(updates, updateWindowDims, insertWindowDims);
  const Lookup to(operand, startsOf(indices, indexVectorDim), withoutFirst(windows.shape()), scatterDimsToOperandDims);
  multiUpdate(graph, to.table, windows, to.offsets, to.dims, to.sizes, prog, {}, options, {debugContext, "scatter"});
}

// One window at a time, since the next may overlap it.
void scatter(poplar::Graph &graph, const poplar::Tensor &operand, const poplar::Tensor &indices,
             const poplar::Tensor &updates, std::size_t indexVectorDim, std::vector<unsigned> updateWindowDims,
             Sizes insertWindowDims, std::vector<unsigned> scatterDimsToOperandDims,
             UpdateComputationFunc &updateComputation, poplar::program::Sequence &prog,
             const poplar::DebugContext &debugContext, const poplar::OptionFlags &options) {
  const poplar::DebugContext name(debugContext, "scatter");
  const auto windows = windowsOf(updates, updateWindowDims, insertWindowDims);
  const Lookup to(operand, startsOf(indices, indexVectorDim), withoutFirst(windows.shape()), scatterDimsToOperandDims);
  if (windows.dim(0) != to.offsets.dim(0))
    fail(name.getPathName(), " has ", windows.dim(0), " updates for ", to.offsets.dim(0), " indices");
  for (std::size_t i = 0; i < windows.dim(0); ++i) {
    auto held = dynamicSlice(graph, to.table, to.offsets[i], to.dims, to.sizes, prog, name, options);
    auto update = windows[i];
    const auto result = updateComputation(graph, held, update, prog);
    dynamicUpdate(graph, to.table, result, to.offsets[i], to.dims, to.sizes, prog, name, options);
  }
}

} // namespace popops
