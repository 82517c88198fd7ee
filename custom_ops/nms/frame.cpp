#include "frame.hpp"

#include <algorithm>
#include <popops/Zero.hpp>
#include <poputil/TileMapping.hpp>
#include <poputil/VertexTemplates.hpp>

namespace nms {
namespace {

using poplar::FLOAT;
using poplar::UNSIGNED_INT;

constexpr size_t kCallCycles = 30;
// A rotated box takes a sine and a cosine in software. About one pair in 32 is close enough to be intersected.
constexpr size_t kUprightCycles = 30, kUprightPairCycles = 22, kRotatedCycles = 250, kRotatedPairCycles = 30 + 320 / 32;

// Hard NMS wants many small shards, since they share the IoU work. In soft-NMS they only store.
size_t countShards(const Params &params, size_t tiles) {
  const size_t k = params.detections;
  const size_t wanted =
      params.sigma > 0 ? ceilDiv(k, 64) : std::max(ceilDiv(k, 8), std::min<size_t>(ceilDiv(k, 2), 128));
  return std::max<size_t>(1, std::min(wanted, tiles));
}

} // namespace

Frame::Frame(poplar::Graph &graph, Sequence &prog, const Tensor &scores, const Tensor &boxes, const Tensor *classes,
             const Params &params, const poplar::DebugNameAndId &name)
    : graph(graph), prog(prog), scores(scores), boxes(boxes), classes(classes), params(params), name(name),
      batch(scores.dim(0)), numBoxes(scores.dim(1)), numClasses(scores.dim(2)), tiles(graph.getTarget().getNumTiles()),
      tilesPerImage(std::max<size_t>(1, tiles / std::max<size_t>(1, batch))),
      floor(std::max(params.scoreThreshold, kAbsent)), coordinates(coordinatesOf(params.rotated)),
      planes(planesOf(params.rotated)), boxCycles(params.rotated ? kRotatedCycles : kUprightCycles),
      pairCycles(params.rotated ? kRotatedPairCycles : kUprightPairCycles), shards(countShards(params, tilesPerImage)),
      slots(std::max<size_t>(1, ceilDiv(params.detections, shards))) {
  kept = scratch(FLOAT, {batch, shards, slots, detectionFloats(params.rotated)}, "kept");
  tags = scratch(UNSIGNED_INT, {batch, shards, slots, kTags}, "tags");
  held = variable(UNSIGNED_INT, {batch, shards}, "held");
  progress = variable(UNSIGNED_INT, {batch, kProgressWords}, "progress");
  round = variable(UNSIGNED_INT, {1}, "round");
  // popops::zero works where a tensor lies, so these are mapped first.
  graph.setTileMapping(round, leaderOf(0));
  for (size_t image = 0; image < batch; ++image) {
    graph.setTileMapping(progress[image], leaderOf(image));
    for (size_t shard = 0; shard < shards; ++shard)
      graph.setTileMapping(held[image][shard], tileOf(image, shard));
  }
  popops::zero(graph, poplar::concat({held.flatten(), progress.flatten(), round}), prog, {name, "start"});
  fill(progress.slice(kOpen, kOpen + 1, 1), 1);
}

Tensor Frame::variable(const poplar::Type &type, const std::vector<size_t> &shape, const std::string &what) {
  return graph.addVariable(type, shape, {name, what});
}

Tensor Frame::scratch(const poplar::Type &type, const std::vector<size_t> &shape, const std::string &what) {
  const Tensor t = variable(type, shape, what);
  prog.add(poplar::program::WriteUndef(t));
  return t;
}

Tensor Frame::constant(const poplar::Type &type, size_t count, float value) {
  const Tensor t = graph.addConstant(type, {1}, value, {name, "constant"});
  graph.setTileMapping(t, 0);
  return t.broadcast(count, 0);
}

void Frame::fill(const Tensor &t, float value) {
  if (t.numElements() > 0)
    prog.add(poplar::program::Copy(constant(t.elementType(), t.numElements(), value), t.flatten()));
}

ComputeSet Frame::step(Sequence &sequence, const std::string &what) {
  const ComputeSet computeSet = graph.addComputeSet({name, what});
  sequence.add(poplar::program::Execute(computeSet));
  return computeSet;
}

VertexRef Frame::place(ComputeSet computeSet, const std::string &codelet, unsigned tile, size_t cycles,
                       const Edges &remote, const Edges &local) {
  const VertexRef vertex = graph.addVertex(computeSet, "nms::" + codelet);
  graph.setTileMapping(vertex, tile);
  graph.setPerfEstimate(vertex, kCallCycles + cycles);
  for (const Edges *edges : {&remote, &local})
    for (const auto &edge : *edges)
      graph.connect(vertex[edge.first], edge.second.rank() > 1 ? edge.second.flatten() : edge.second);
  for (const auto &edge : local)
    graph.setTileMapping(edge.second, tile);
  return vertex;
}

void Frame::set(VertexRef vertex, const std::string &field, size_t value) {
  graph.setInitialValue(vertex[field], static_cast<unsigned>(value));
}

std::string Frame::shaped(const std::string &codelet) const { return poputil::templateVertex(codelet, params.rotated); }

std::string Frame::shaped(const std::string &codelet, const poplar::Type &type) const {
  return poputil::templateVertex(codelet, type, params.rotated);
}

Edges Frame::shardEdges(size_t image, size_t shard) const {
  return {{"kept", kept[image][shard]}, {"tags", tags[image][shard]}, {"held", held[image][shard]}};
}

void Frame::makeKeys(ComputeSet computeSet, const Tensor &from, const Tensor &keys, unsigned tile) {
  const auto codelet = poputil::templateVertex("MakeKeys", from.elementType());
  const auto vertex = place(computeSet, codelet, tile, 5 * keys.numElements(), {{"scores", from}}, {{"keys", keys}});
  graph.setInitialValue(vertex["floor"], floor);
}

void Frame::append(ComputeSet computeSet, const Candidates &block, const Tensor &chosen) {
  const auto codelet = shaped("Append", block.boxes.elementType());
  const size_t cycles = ceilDiv(block.keys.dim(1), shards) * (50 + boxCycles + 4 * chosen.dim(1));
  for (size_t image = 0; image < batch; ++image) {
    const Edges shared = {{"chosen", chosen[image]},   {"progress", progress[image]},
                          {"keys", block.keys[image]}, {"boxes", block.boxes[image]},
                          {"rows", block.rows[image]}, {"labels", block.labels[image]}};
    for (size_t shard = 0; shard < shards; ++shard) {
      const auto vertex = place(computeSet, codelet, tileOf(image, shard), cycles, shared, shardEdges(image, shard));
      set(vertex, "shard", shard);
      set(vertex, "shards", shards);
    }
  }
}

Tensor Frame::advance(ComputeSet computeSet, size_t rounds) {
  const Tensor running = variable(poplar::BOOL, {}, "running");
  const auto vertex =
      place(computeSet, "Advance", leaderOf(0), 2 * batch, {{"open", progress.slice(kOpen, kOpen + 1, 1)}},
            {{"round", round[0]}, {"running", running}});
  set(vertex, "rounds", rounds);
  return running;
}

Detections Frame::report() {
  const Tensor indices = variable(poplar::INT, {batch, shards, slots, 1}, "indices");
  const Tensor keptScores = variable(scores.elementType(), {batch, shards, slots, 1}, "keptScores");
  const Tensor keptBoxes = variable(scores.elementType(), {batch, shards, slots, coordinates}, "keptBoxes");
  const Tensor keptClasses = variable(UNSIGNED_INT, {batch, shards, slots, 1}, "keptClasses");
  const auto codelet = shaped("Report", scores.elementType());
  const ComputeSet computeSet = step(prog, "report");
  for (size_t image = 0; image < batch; ++image) {
    for (size_t shard = 0; shard < shards; ++shard) {
      Edges local = shardEdges(image, shard);
      local.insert(local.end(), {{"indices", indices[image][shard]},
                                 {"scores", keptScores[image][shard]},
                                 {"boxes", keptBoxes[image][shard]},
                                 {"classes", keptClasses[image][shard]}});
      const auto vertex = place(computeSet, codelet, tileOf(image, shard), 30 * slots, {}, local);
      set(vertex, "firstRow", image * numBoxes);
    }
  }
  // In one piece, so that whatever reads a result need not pick it from the shards element by element.
  const auto inOrder = [&](const Tensor &t) {
    const Tensor dealt = t.dimShuffle({0, 2, 1, 3}).flatten(1, 3).slice(0, params.detections, 1);
    if (shards == 1)
      return dealt;
    const Tensor result = variable(t.elementType(), dealt.shape(), "result");
    poputil::mapTensorLinearly(graph, result);
    prog.add(poplar::program::Copy(dealt, result));
    return result;
  };
  const Tensor counts = progress.slice(kCount, kCount + 1, 1).flatten().reinterpret(poplar::INT);
  return {inOrder(indices).squeeze({2}), inOrder(keptScores).squeeze({2}), inOrder(keptBoxes),
          inOrder(keptClasses).squeeze({2}), counts};
}

Detections suppress(poplar::Graph &graph, Sequence &prog, const Tensor &scores, const Tensor &boxes,
                    const Tensor *classes, const Params &params, const poplar::DebugNameAndId &name) {
  Frame frame(graph, prog, scores, boxes, classes, params, name);
  if (scores.numElements() > 0 && params.detections > 0)
    params.sigma > 0 ? growSoft(frame) : growHard(frame);
  return frame.report();
}

} // namespace nms
