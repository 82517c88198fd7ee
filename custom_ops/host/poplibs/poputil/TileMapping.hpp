#pragma once

#include <poplar/Graph.hpp>

namespace poputil {

void mapTensorLinearly(poplar::Graph &graph, const poplar::Tensor &t);
void mapTensorLinearly(poplar::Graph &graph, const poplar::Tensor &t, unsigned minElementsPerTile, unsigned grainSize);

} // namespace poputil
