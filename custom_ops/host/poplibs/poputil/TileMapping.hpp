#pragma once

#include <poplar/Graph.hpp>
#include <poputil/DebugInfo.hpp>

namespace poputil {

poplar::Graph::TileToTensorMapping calcLinearTileMapping(const poplar::Graph &graph, std::vector<std::size_t> shape,
                                                         unsigned minElementsPerTile, unsigned grainSize,
                                                         unsigned offset = 0, bool ascendingOrder = true);
poplar::Graph::TileToTensorMapping calcLinearTileMapping(const poplar::Graph &graph, const poplar::Tensor &t,
                                                         unsigned offset = 0, bool ascendingOrder = true);

void mapTensorLinearly(poplar::Graph &graph, const poplar::Tensor &t);
void mapTensorLinearly(poplar::Graph &graph, const poplar::Tensor &t, unsigned minElementsPerTile, unsigned grainSize);
void mapTensorLinearlyWithOffset(poplar::Graph &graph, const poplar::Tensor &t, unsigned minElementsPerTile,
                                 unsigned grainSize, unsigned offset, bool ascendingOrder = true);

} // namespace poputil
