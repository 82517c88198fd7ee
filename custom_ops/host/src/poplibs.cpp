// The PopLibs calls for mapping and slicing. Paths in comments are in graphcore/poplibs.
#include "model.hpp"

#include <cstring>
#include <popops/DynamicSlice.hpp>
#include <poputil/TileMapping.hpp>
#include <poputil/Util.hpp>

namespace ipu_host {
namespace {

constexpr std::size_t kMinBytesPerTile = 128; // lib/poputil/TileMapping.cpp

std::size_t bytesOf(const poplar::Tensor &t) { return t.numElements() * ipu_host::bytesOf(t.elementType()); }

void requireRows(const char *call, const std::vector<size_t> &dims, const std::vector<size_t> &sizes) {
  if (dims != std::vector<size_t>{0} || sizes != std::vector<size_t>{1})
    fail("the host stand-in has popops::", call, " only for dims {0} and sizes {1}");
}

// Copies the rows of `t` that `offsets` names into `result`.
LibraryCall rowLookup(const std::string &name, const poplar::Tensor &t, const poplar::Tensor &offsets,
                      const poplar::Tensor &result) {
  if (offsets.elementType() != poplar::UNSIGNED_INT)
    fail(name, ": the offsets must be unsigned int, but tensor '", offsets.view().name(), "' is ",
         offsets.elementType());
  const std::size_t rows = t.dim(0), lookups = offsets.numElements();
  const std::size_t rowBytes = product(t.shape(), 1) * ipu_host::bytesOf(t.elementType());
  const auto run = [=](const LibraryCall::Arguments &reads, const LibraryCall::Arguments &writes) {
    const auto *wanted = reinterpret_cast<const unsigned *>(reads[1]);
    for (std::size_t i = 0; i < lookups; ++i) {
      if (wanted[i] >= rows)
        fail(name, ": offset ", wanted[i], " is outside the ", rows, " rows of tensor '", t.view().name(), "'");
      copyBytes(writes[0] + i * rowBytes, reads[0] + wanted[i] * rowBytes, rowBytes);
    }
  };
  return {{t, offsets}, {result}, run, {}, 0};
}

} // namespace
} // namespace ipu_host

namespace poputil {

void mapTensorLinearly(poplar::Graph &graph, const poplar::Tensor &t, unsigned minElementsPerTile, unsigned grainSize) {
  using ipu_host::ceilDiv;
  const auto flat = t.flatten();
  const std::size_t count = flat.numElements(), grain = std::max(1u, grainSize);
  const std::size_t even = ceilDiv(count, graph.getTarget().getNumTiles());
  const std::size_t share = ceilDiv(std::max<std::size_t>(even, minElementsPerTile), grain) * grain;
  for (std::size_t begin = 0, tile = 0; begin < count; begin += share, ++tile)
    graph.setTileMapping(flat.slice(begin, std::min(count, begin + share)), tile);
}

void mapTensorLinearly(poplar::Graph &graph, const poplar::Tensor &t) {
  mapTensorLinearly(graph, t, ipu_host::kMinBytesPerTile / ipu_host::bytesOf(t.elementType()),
                    graph.getTarget().getVectorWidth(t.elementType()));
}

poplar::Tensor duplicate(poplar::Graph &graph, const poplar::Tensor &in, poplar::program::Sequence &p,
                         const poplar::DebugContext &debugContext) {
  const auto copy = graph.clone(in, debugContext);
  p.add(poplar::program::Copy(in, copy));
  return copy;
}

std::vector<std::vector<poplar::Interval>> splitRegionsBetweenWorkers(const poplar::Target &target,
                                                                      const std::vector<poplar::Interval> &regions,
                                                                      unsigned grainSize,
                                                                      unsigned minElementsPerPartition) {
  using ipu_host::ceilDiv;
  std::size_t total = 0;
  for (const auto &region : regions)
    total += region.size();
  const std::size_t even = ceilDiv(total, target.getNumWorkerContexts()), grain = std::max(1u, grainSize);
  const std::size_t share = ceilDiv(std::max<std::size_t>(even, minElementsPerPartition), grain) * grain;
  std::vector<std::vector<poplar::Interval>> partitions;
  std::size_t room = 0;
  for (const auto &region : regions) {
    for (std::size_t begin = region.begin(), taken; begin < region.end(); begin += taken, room -= taken) {
      if (room == 0) {
        partitions.emplace_back();
        room = share;
      }
      taken = std::min(room, region.end() - begin);
      partitions.back().emplace_back(begin, begin + taken);
    }
  }
  return partitions;
}

} // namespace poputil

namespace popops {

using namespace ipu_host;

SlicePlan embedding::plan(const poplar::Graph &, const poplar::Type &, const std::size_t, const std::size_t,
                          const std::vector<std::size_t> &, const poplar::OptionFlags &) {
  return {};
}

// Without a plan, each tile holds the same few columns of every row, and slices them with no exchange.
poplar::Tensor createSliceableTensor(poplar::Graph &graph, const poplar::Type &type, const std::vector<size_t> &shape,
                                     const std::vector<size_t> &dims, const std::vector<size_t> &sizes,
                                     std::size_t minGrainSize, const poplar::DebugContext &debugContext) {
  requireRows("createSliceableTensor", dims, sizes);
  const auto t = graph.addVariable(type, shape, debugContext);
  const std::size_t columns = product(shape, 1);
  const std::size_t share = std::max(minGrainSize, ceilDiv(columns, graph.getTarget().getNumTiles()));
  auto &tiles = graph.state().variables.back().tiles;
  for (std::size_t i = 0; i < tiles.size(); ++i)
    tiles[i] = i < columns ? i / share : tiles[i - columns];
  return t;
}

// With a plan, the rows are spread over the tiles.
poplar::Tensor createSliceableTensor(poplar::Graph &graph, const poplar::Type &type, const std::vector<size_t> &shape,
                                     const std::vector<size_t> &dims, const std::vector<size_t> &sizes,
                                     const SlicePlan &, const poplar::OptionFlags &,
                                     const poplar::DebugContext &debugContext) {
  requireRows("createSliceableTensor", dims, sizes);
  const auto t = graph.addVariable(type, shape, debugContext);
  poputil::mapTensorLinearly(graph, t, 0, product(shape, 1));
  return t;
}

poplar::Tensor dynamicSlice(poplar::Graph &graph, const poplar::Tensor &t, const poplar::Tensor &offset,
                            const std::vector<std::size_t> &dims, const std::vector<std::size_t> &sizes,
                            poplar::program::Sequence &prog, const poplar::DebugContext &debugContext,
                            const poplar::OptionFlags &) {
  requireRows("dynamicSlice", dims, sizes);
  const auto name = poplar::DebugContext(debugContext, "dynamicSlice").getPathName();
  if (offset.shape() != std::vector<std::size_t>{1})
    fail(name, ": the offset must have shape [1], not ", shapeText(offset.shape()));
  const auto result = graph.clone(t.slice(0, 1), name);
  auto call = rowLookup(name, t, offset, result);
  call.cost = elementWiseCost(graph, result);
  call.cost.exchangedBytes = 4 * std::min<std::size_t>(result.numElements(), graph.getTarget().getNumTiles());
  prog.add(libraryProgram(name, call));
  return result;
}

// lib/popops/DynamicSlice.cpp, multiSlicePlanned: each of `parts` tiles looks for every offset among its rows; the
// offsets are remapped; and a second slice picks each row from the part that had it. The real planner chooses the
// split. Here it is the fewest parts that hold 16 KiB each.
poplar::Tensor multiSlice(poplar::Graph &graph, const poplar::Tensor &t, const poplar::Tensor &offsets,
                          const std::vector<std::size_t> &dims, const std::vector<std::size_t> &sizes,
                          poplar::program::Sequence &prog, const SlicePlan &, const poplar::OptionFlags &,
                          const poplar::DebugContext &debugContext) {
  requireRows("multiSlice", dims, sizes);
  const auto name = poplar::DebugContext(debugContext, "multiSlice").getPathName();
  if (t.rank() != 2 || offsets.rank() != 2 || offsets.dim(1) != 1)
    fail(name, " takes a matrix and offsets of shape [n, 1], not ", shapeText(t.shape()), " and ",
         shapeText(offsets.shape()));
  const auto result =
      graph.addVariable(t.elementType(), {offsets.dim(0), 1, t.dim(1)}, poplar::VariableMappingMethod::LINEAR, name);
  auto call = rowLookup(name, t, offsets, result);
  const std::size_t tiles = graph.getTarget().getNumTiles();
  const std::size_t parts = std::min(tiles, std::max<std::size_t>(1, ceilDiv(bytesOf(t), 16 << 10)));
  const std::size_t offsetParts = std::max<std::size_t>(1, std::min(tiles / parts, offsets.dim(0) / 32));
  const std::size_t moved = ceilDiv(bytesOf(offsets) + bytesOf(result), offsetParts), held = bytesOf(t) / parts;
  call.cost = {3, parts * offsetParts * (moved + held), 3 * kSyncCycles + (held + 2 * moved) / 4 + moved};
  call.scratchBytes = held + std::min<std::size_t>(2 * moved, 16 << 10); // Beyond that, lookups are serialised.
  prog.add(libraryProgram(name, call));
  return result;
}

} // namespace popops
