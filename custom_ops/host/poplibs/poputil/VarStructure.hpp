#pragma once

#include <poplar/Graph.hpp>

namespace poputil {

using GroupingInfo = std::pair<unsigned, unsigned>;

// The dimensions along which a tile holds consecutive elements, each with how many. Only the last is looked at.
std::vector<GroupingInfo> detectDimGroupings(const poplar::Graph &graph, const poplar::Tensor &t);

} // namespace poputil
