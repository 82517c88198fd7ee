// Slicing at offsets known only at run time. The stand-in slices one row at a time, along dimension 0.
#pragma once

#include <poplar/Graph.hpp>

namespace popops {

class SlicePlan {};

namespace embedding {
SlicePlan plan(const poplar::Graph &graph, const poplar::Type &dataType, const std::size_t numEntries,
               const std::size_t outputSize, const std::vector<std::size_t> &numLookups,
               const poplar::OptionFlags &options);
}

poplar::Tensor createSliceableTensor(poplar::Graph &graph, const poplar::Type &type, const std::vector<size_t> &shape,
                                     const std::vector<size_t> &dims, const std::vector<size_t> &sizes,
                                     std::size_t minGrainSize = 0, const poplar::DebugContext &debugContext = {});
poplar::Tensor createSliceableTensor(poplar::Graph &graph, const poplar::Type &type, const std::vector<size_t> &shape,
                                     const std::vector<size_t> &dims, const std::vector<size_t> &sizes,
                                     const SlicePlan &plan, const poplar::OptionFlags &options,
                                     const poplar::DebugContext &debugContext = {});

poplar::Tensor dynamicSlice(poplar::Graph &graph, const poplar::Tensor &t, const poplar::Tensor &offset,
                            const std::vector<std::size_t> &dims, const std::vector<std::size_t> &sizes,
                            poplar::program::Sequence &prog, const poplar::DebugContext &debugContext = {},
                            const poplar::OptionFlags &options = {});
poplar::Tensor multiSlice(poplar::Graph &graph, const poplar::Tensor &t, const poplar::Tensor &offsets,
                          const std::vector<std::size_t> &dims, const std::vector<std::size_t> &sizes,
                          poplar::program::Sequence &prog, const SlicePlan &plan, const poplar::OptionFlags &options,
                          const poplar::DebugContext &debugContext = {});

} // namespace popops
