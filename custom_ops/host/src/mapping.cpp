// poputil: spreading elements over tiles and workers. Ops count on the very split that PopLibs makes.
#include "model.hpp"

#include <poputil/TileMapping.hpp>
#include <poputil/Util.hpp>
#include <poputil/VarStructure.hpp>

namespace poputil {

using ipu_host::ceilDiv;
using Mapping = poplar::Graph::TileToTensorMapping;

// lib/poputil/Util.cpp in graphcore/poplibs: the fewest parts of the least size, which then differ by at most a grain.
Mapping splitRegions(const std::vector<poplar::Interval> &regions, unsigned grainSize, unsigned maxPartitions,
                     unsigned minElementsPerPartition) {
  std::size_t total = 0;
  for (const auto &region : regions)
    total += region.size();
  if (total == 0)
    return {};
  const std::size_t grain = std::max(1u, grainSize), grains = ceilDiv(total, grain);
  const std::size_t fewest = ceilDiv(std::max(1u, minElementsPerPartition), grain);
  const std::size_t allowed = std::max<std::size_t>(1, std::min<std::size_t>(maxPartitions, grains / fewest));
  Mapping parts(ceilDiv(grains, ceilDiv(grains, allowed)));
  std::size_t done = 0, part = 0;
  for (const auto &region : regions) {
    for (std::size_t begin = region.begin(); begin < region.end();) {
      const std::size_t end = (part + 1) * grains / parts.size() * grain;
      const std::size_t taken = std::min(end - done, region.end() - begin);
      parts[part].emplace_back(begin, begin + taken);
      begin += taken;
      done += taken;
      part += done == end;
    }
  }
  return parts;
}

Mapping splitRegionsBetweenWorkers(const poplar::Target &target, const std::vector<poplar::Interval> &regions,
                                   unsigned grainSize, unsigned minElementsPerPartition) {
  return splitRegions(regions, grainSize, target.getNumWorkerContexts(), minElementsPerPartition);
}

Mapping calcLinearTileMapping(const poplar::Graph &graph, std::vector<std::size_t> shape, unsigned minElementsPerTile,
                              unsigned grainSize, unsigned offset, bool ascendingOrder) {
  const unsigned tiles = graph.getTarget().getNumTiles();
  auto mapping = splitRegions({{0, ipu_host::product(shape)}}, grainSize, tiles, minElementsPerTile);
  if (offset == 0 && ascendingOrder)
    return mapping;
  Mapping moved(tiles);
  for (std::size_t i = 0; i < mapping.size(); ++i)
    moved[ascendingOrder ? (offset + i) % tiles : tiles - 1 - (offset + i) % tiles] = std::move(mapping[i]);
  return moved;
}

Mapping calcLinearTileMapping(const poplar::Graph &graph, const poplar::Tensor &t, unsigned offset,
                              bool ascendingOrder) {
  constexpr unsigned kMinBytesPerTile = 128; // lib/poputil/TileMapping.cpp
  return calcLinearTileMapping(graph, t.shape(), kMinBytesPerTile / ipu_host::bytesOf(t.elementType()),
                               graph.getTarget().getVectorWidth(t.elementType()), offset, ascendingOrder);
}

void mapTensorLinearlyWithOffset(poplar::Graph &graph, const poplar::Tensor &t, unsigned minElementsPerTile,
                                 unsigned grainSize, unsigned offset, bool ascendingOrder) {
  graph.setTileMapping(t, calcLinearTileMapping(graph, t.shape(), minElementsPerTile, grainSize, offset, ascendingOrder));
}

void mapTensorLinearly(poplar::Graph &graph, const poplar::Tensor &t, unsigned minElementsPerTile, unsigned grainSize) {
  mapTensorLinearlyWithOffset(graph, t, minElementsPerTile, grainSize, 0);
}

void mapTensorLinearly(poplar::Graph &graph, const poplar::Tensor &t) {
  graph.setTileMapping(t, calcLinearTileMapping(graph, t));
}

poplar::Tensor duplicate(poplar::Graph &graph, const poplar::Tensor &in, poplar::program::Sequence &p,
                         const poplar::DebugContext &debugContext) {
  const auto copy = graph.clone(in, debugContext);
  p.add(poplar::program::Copy(in, copy));
  return copy;
}

std::vector<GroupingInfo> detectDimGroupings(const poplar::Graph &, const poplar::Tensor &t) {
  std::size_t group = t.rank() ? t.shape().back() : 1;
  t.view().eachStretch([&](ipu_host::Tile, std::size_t, std::size_t count) {
    while (count != 0) // to their greatest common divisor
      group = std::exchange(count, group % count);
  });
  return group > 1 ? std::vector<GroupingInfo>{{t.rank() - 1, group}} : std::vector<GroupingInfo>{};
}

} // namespace poputil
