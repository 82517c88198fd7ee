#pragma once

#include <climits>
#include <poplar/Graph.hpp>

namespace poputil {

poplar::Tensor duplicate(poplar::Graph &graph, const poplar::Tensor &in, poplar::program::Sequence &p,
                         const poplar::DebugContext &debugContext = {});

std::vector<std::vector<poplar::Interval>> splitRegionsBetweenWorkers(const poplar::Target &target,
                                                                      const std::vector<poplar::Interval> &regions,
                                                                      unsigned grainSize,
                                                                      unsigned minElementsPerPartition = 0);

} // namespace poputil
