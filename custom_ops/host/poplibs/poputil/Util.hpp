#pragma once

#include <climits>
#include <poplar/Graph.hpp>
#include <poputil/DebugInfo.hpp>

namespace poputil {

poplar::Tensor duplicate(poplar::Graph &graph, const poplar::Tensor &in, poplar::program::Sequence &p,
                         const poplar::DebugContext &debugContext = {});

std::vector<std::vector<poplar::Interval>> splitRegions(const std::vector<poplar::Interval> &regions,
                                                        unsigned grainSize, unsigned maxPartitions,
                                                        unsigned minElementsPerPartition = 0);
std::vector<std::vector<poplar::Interval>> splitRegionsBetweenWorkers(const poplar::Target &target,
                                                                      const std::vector<poplar::Interval> &regions,
                                                                      unsigned grainSize,
                                                                      unsigned minElementsPerPartition = 0);

template <class T> std::vector<T> unflattenIndex(const std::vector<T> &shape, std::size_t index) {
  std::vector<T> indices(shape.size());
  for (std::size_t d = shape.size(); d-- > 0; index /= shape[d])
    indices[d] = index % shape[d];
  return indices;
}

template <class T> std::size_t flattenIndex(const std::vector<T> &shape, const std::vector<T> &indices) {
  std::size_t index = 0;
  for (std::size_t d = 0; d < shape.size(); ++d)
    index = index * shape[d] + indices.at(d);
  return index;
}

} // namespace poputil
