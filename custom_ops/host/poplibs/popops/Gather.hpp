#pragma once

#include <poplar/Graph.hpp>

namespace popops {

struct GatherParams {
  GatherParams(std::size_t maxElementsPerTile = 65535) : maxElementsPerTile(maxElementsPerTile) {}
  std::size_t maxElementsPerTile;
};

poplar::Tensor createGatherInput(poplar::Graph &graph, const poplar::Type &type,
                                 const std::vector<std::size_t> &operandShape, unsigned axis, GatherParams params = {},
                                 const poplar::DebugContext &debugContext = {});

// As numpy.take.
poplar::Tensor gather(poplar::Graph &graph, const poplar::Tensor &input, const poplar::Tensor &indices, unsigned axis,
                      poplar::program::Sequence &prog, GatherParams params,
                      const poplar::DebugContext &debugContext = {}, const poplar::OptionFlags &options = {});

// As XLA's Gather.
poplar::Tensor gather(poplar::Graph &graph, const poplar::Tensor &input, const poplar::Tensor &indices,
                      std::size_t indexVectorDim, const std::vector<std::size_t> &offsetDims,
                      const std::vector<std::size_t> &sliceSizes, const std::vector<std::size_t> &collapsedSliceDims,
                      const std::vector<unsigned> &startIndexMap, poplar::program::Sequence &prog,
                      const poplar::DebugContext &debugContext = {}, const poplar::OptionFlags &options = {});

} // namespace popops
