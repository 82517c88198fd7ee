// Spreads the vertices of codelets.cpp over the tiles. docs/nms.md describes the algorithm.
#include "program.hpp"

#include "layout.hpp"

#include <algorithm>
#include <cmath>
#include <popops/DynamicSlice.hpp>
#include <popops/TopK.hpp>
#include <popops/Zero.hpp>
#include <poputil/VertexTemplates.hpp>
#include <string>
#include <vector>

namespace nms {
namespace {

using poplar::ComputeSet;
using poplar::FLOAT;
using poplar::Tensor;
using poplar::UNSIGNED_INT;
using poplar::VertexRef;
using poplar::program::Copy;
using poplar::program::Execute;
using poplar::program::Sequence;
using std::size_t;

// Two groups for each of a tile's six workers. A larger block means fewer rounds, but Settle's tile holds a bit for
// each pair in it, and pairs of candidates that both end up suppressed are wasted work.
constexpr size_t kBlock = 12 * kGroup;
// Hard NMS wants many small shards, since they share the IoU work. In soft-NMS they only store.
constexpr size_t kSlotsWanted = 8, kMinShards = 128, kSoftSlotsWanted = 64;
// Instructions, counted from the source, for the cycle estimates.
constexpr size_t kIouCycles = 22, kCallCycles = 30;

size_t ceilDiv(size_t a, size_t b) { return (a + b - 1) / b; }

class Program {
public:
  Program(poplar::Graph &graph, const Tensor &scores, const Tensor &boxes, const Tensor *classes,
          const Params &params, const poplar::DebugNameAndId &name)
      : graph(graph), scores(scores), boxes(boxes), classes(classes), params(params), name(name),
        type(scores.elementType()), batch(scores.dim(0)), numBoxes(scores.dim(1)), numClasses(scores.dim(2)),
        tiles(graph.getTarget().getNumTiles()), tilesPerImage(std::max<size_t>(1, tiles / std::max<size_t>(1, batch))),
        floor(std::max(params.scoreThreshold, kAbsent)) {}

  Detections grow(Sequence &prog) {
    startState(prog);
    if (scores.numElements() > 0 && params.detections > 0)
      params.sigma > 0 ? growSoft(prog) : growHard(prog);
    return report(prog);
  }

private:
  // Some candidates of each image, best first. Each tensor starts with [batch, candidates].
  struct Candidates {
    Tensor keys, corners, rows, labels;
  };

  // The images of a batch run side by side, each on tiles of its own. Shards take an image's tiles from the first
  // on; the few tiles that gather and decide are counted from the last.
  unsigned tileOf(size_t image, size_t i) const { return (image * tilesPerImage + i % tilesPerImage) % tiles; }
  unsigned leaderOf(size_t image) const { return tileOf(image, tilesPerImage - 1); }
  unsigned groupTile(size_t image, size_t group) const {
    return tileOf(image, tilesPerImage - 1 - (group + 1) % tilesPerImage);
  }

  Tensor variable(const poplar::Type &elementType, const std::vector<size_t> &shape, const std::string &what) {
    return graph.addVariable(elementType, shape, {name, what});
  }

  template <class T> Tensor constant(const poplar::Type &elementType, T value) {
    const Tensor t = graph.addConstant(elementType, {1}, value, {name, "constant"});
    graph.setTileMapping(t, 0);
    return t;
  }

  template <class T> void fill(Sequence &prog, const Tensor &t, T value) {
    if (t.numElements() > 0)
      prog.add(Copy(constant(t.elementType(), value).broadcast(t.numElements(), 0), t.flatten()));
  }

  // Tells Poplar that a variable which is only ever read and written in place is dead before the op starts.
  void declareFresh(Sequence &prog, std::initializer_list<Tensor> tensors) {
    for (const Tensor &t : tensors)
      prog.add(poplar::program::WriteUndef(t));
  }

  ComputeSet step(Sequence &prog, const std::string &what) {
    const ComputeSet set = graph.addComputeSet({name, what});
    prog.add(Execute(set));
    return set;
  }

  using Edges = std::vector<std::pair<std::string, Tensor>>;

  // Adds a vertex that reads `remote` from wherever it lies, and has `local` on its own tile.
  VertexRef place(ComputeSet set, const std::string &codelet, unsigned tile, size_t cycles, const Edges &remote,
                  const Edges &local) {
    const VertexRef vertex = graph.addVertex(set, "nms::" + codelet);
    graph.setTileMapping(vertex, tile);
    graph.setPerfEstimate(vertex, kCallCycles + cycles);
    for (const Edges *edges : {&remote, &local})
      for (const auto &edge : *edges)
        graph.connect(vertex[edge.first], edge.second.rank() > 1 ? edge.second.flatten() : edge.second);
    for (const auto &edge : local)
      graph.setTileMapping(edge.second, tile);
    return vertex;
  }

  void set(VertexRef vertex, const std::string &field, size_t value) {
    graph.setInitialValue(vertex[field], static_cast<unsigned>(value));
  }

  std::string typed(const std::string &codelet) const { return poputil::templateVertex(codelet, type); }

  void startState(Sequence &prog) {
    const size_t wanted = params.sigma > 0 ? ceilDiv(params.detections, kSoftSlotsWanted)
                                           : std::max(ceilDiv(params.detections, kSlotsWanted),
                                                      std::min(params.detections, kMinShards));
    shards = std::max<size_t>(1, std::min(wanted, tilesPerImage));
    slots = std::max<size_t>(1, ceilDiv(params.detections, shards));
    kept = variable(FLOAT, {batch, shards, slots, kDetectionFloats}, "kept");
    tags = variable(UNSIGNED_INT, {batch, shards, slots, kTags}, "tags");
    held = variable(UNSIGNED_INT, {batch, shards}, "held");
    progress = variable(UNSIGNED_INT, {batch, kProgressWords}, "progress");
    round = variable(UNSIGNED_INT, {1}, "round");
    graph.setTileMapping(round, leaderOf(0));
    for (size_t image = 0; image < batch; ++image) {
      graph.setTileMapping(progress[image], leaderOf(image));
      for (size_t shard = 0; shard < shards; ++shard)
        for (const Tensor &t : {kept, tags, held})
          graph.setTileMapping(t[image][shard], tileOf(image, shard));
    }
    declareFresh(prog, {kept, tags});
    popops::zero(graph, poplar::concat({held.flatten(), progress.flatten(), round}), prog, {name, "start"});
    fill(prog, progress.slice(kOpen, kOpen + 1, 1), 1u);
  }

  void makeKeys(ComputeSet set, const Tensor &from, const Tensor &keys, unsigned tile) {
    const auto vertex = place(set, typed("MakeKeys"), tile, 5 * keys.numElements(), {{"scores", from}}, {{"keys", keys}});
    graph.setInitialValue(vertex["floor"], floor);
  }

  // Adds to `set` the vertices that end a round, and returns whether another should follow.
  Tensor endRound(ComputeSet computeSet, const Candidates &block, const Tensor &chosen, size_t rounds) {
    const auto codelet = poputil::templateVertex("Append", block.corners.elementType());
    const size_t cycles = ceilDiv(block.keys.dim(1), shards) * (80 + 4 * chosen.dim(1));
    for (size_t image = 0; image < batch; ++image) {
      const Edges shared = {{"chosen", chosen[image]},   {"progress", progress[image]},
                            {"keys", block.keys[image]}, {"corners", block.corners[image]},
                            {"rows", block.rows[image]}, {"labels", block.labels[image]}};
      for (size_t shard = 0; shard < shards; ++shard) {
        const auto vertex = place(computeSet, codelet, tileOf(image, shard), cycles, shared, shardEdges(image, shard));
        set(vertex, "shard", shard);
        set(vertex, "shards", shards);
      }
    }
    const Tensor running = variable(poplar::BOOL, {}, "running");
    set(place(computeSet, "Advance", leaderOf(0), 2 * batch, {{"open", progress.slice(kOpen, kOpen + 1, 1)}},
              {{"round", round[0]}, {"running", running}}),
        "rounds", rounds);
    return running;
  }

  Edges shardEdges(size_t image, size_t shard) const {
    return {{"kept", kept[image][shard]}, {"tags", tags[image][shard]}, {"held", held[image][shard]}};
  }

  void growHard(Sequence &prog) {
    const size_t blockSize = std::min(kBlock, ceilDiv(numBoxes * numClasses, kGroup) * kGroup);
    const Tensor sorted = sortIntoBlocks(prog, blockSize);
    Sequence body;
    const Candidates block = fetchBlock(prog, body, sorted, blockSize);
    const Tensor chosen = settleBlock(prog, body, block);
    const Tensor running = endRound(step(body, "append"), block, chosen, sorted.dim(0));
    prog.add(poplar::program::RepeatWhileTrue(body, running, Sequence()));
  }

  // Returns unsigned [blocks, 2 * batch * blockSize]: the bits of each block's keys, then their positions.
  Tensor sortIntoBlocks(Sequence &prog, size_t blockSize) {
    const size_t total = scores.numElements(), each = total / batch, blocks = ceilDiv(each, blockSize);
    const Tensor keys = variable(FLOAT, {total}, "keys");
    const ComputeSet keySet = step(prog, "makeKeys");
    const size_t share = std::max(kBlock, ceilDiv(total, tiles));
    for (size_t begin = 0; begin < total; begin += share) {
      const size_t end = std::min(total, begin + share);
      makeKeys(keySet, scores.flatten().slice(begin, end), keys.slice(begin, end), begin / share);
    }
    // topKKeyValue refuses a stable sort, and a stable sort is what gives ties to the lower index.
    const popops::TopKParams all(each, true, popops::SortOrder::DESCENDING, true);
    const auto order = popops::topKWithPermutation(graph, prog, keys.reshape({batch, each}), all, {name, "sort"});

    const Tensor sorted = popops::createSliceableTensor(graph, UNSIGNED_INT, {blocks, 2 * batch * blockSize}, {0}, {1},
                                                        0, {name, "sorted"});
    const Tensor byImage =
        sorted.reshape({blocks, 2, batch, blockSize}).dimShuffle({1, 2, 0, 3}).reshape({2, batch, blocks * blockSize});
    const Tensor sortedKeys = byImage[0].reinterpret(FLOAT), positions = byImage[1];
    prog.add(Copy(order.first, sortedKeys.slice(0, each, 1)));
    prog.add(Copy(order.second, positions.slice(0, each, 1)));
    fill(prog, sortedKeys.slice(each, blocks * blockSize, 1), kAbsent);
    fill(prog, positions.slice(each, blocks * blockSize, 1), 0u);
    return sorted;
  }

  // Makes `body` gather the rows of `values`, [batch, numBoxes, ...], that `rows` names.
  Tensor lookUp(Sequence &prog, Sequence &body, const Tensor &values, const Tensor &rows, const std::string &what) {
    const size_t entries = batch * numBoxes, width = values.numElements() / entries, lookups = rows.numElements();
    const poplar::OptionFlags options = {{"usedForUpdate", "false"}};
    const auto plan = popops::embedding::plan(graph, values.elementType(), entries, width, {lookups}, options);
    const Tensor table = popops::createSliceableTensor(graph, values.elementType(), {entries, width}, {0}, {1}, plan,
                                                       options, {name, what});
    prog.add(Copy(values.reshape({entries, width}), table));
    return popops::multiSlice(graph, table, rows.reshape({lookups, 1}), {0}, {1}, body, plan, options, {name, what})
        .reshape({batch, rows.dim(1), width});
  }

  // Boxes stay where they are until their block comes up, so those never reached are never moved.
  Candidates fetchBlock(Sequence &prog, Sequence &body, const Tensor &sorted, size_t blockSize) {
    const Tensor current =
        popops::dynamicSlice(graph, sorted, round, {0}, {1}, body, {name, "block"}).reshape({2, batch, blockSize});
    Candidates block{current[0].reinterpret(FLOAT), {}, variable(UNSIGNED_INT, {batch, blockSize}, "rows"),
                     variable(UNSIGNED_INT, {batch, blockSize}, "labels")};
    const ComputeSet locate = step(body, "locate");
    for (size_t image = 0; image < batch; ++image) {
      for (size_t group = 0; group < blockSize / kGroup; ++group) {
        const auto vertex = place(locate, "Locate", groupTile(image, group), kGroup * (numClasses == 1 ? 8 : 60),
                                  {{"positions", groupOf(current[1][image], group)}},
                                  {{"rows", groupOf(block.rows[image], group)},
                                   {"labels", groupOf(block.labels[image], group)}});
        set(vertex, "firstRow", image * numBoxes);
        set(vertex, "classes", numClasses);
      }
    }
    block.corners = lookUp(prog, body, boxes, block.rows, "boxes");
    if (classes)
      block.labels = lookUp(prog, body, *classes, block.rows, "classes").reshape({batch, blockSize});
    return block;
  }

  static Tensor groupOf(const Tensor &t, size_t group) { return t.slice(group * kGroup, (group + 1) * kGroup); }

  // Returns [batch, groups], with a bit for each candidate of the block that is kept.
  Tensor settleBlock(Sequence &prog, Sequence &body, const Candidates &block) {
    const size_t blockSize = block.keys.dim(1), groups = blockSize / kGroup;
    const auto words = [&](const std::string &what) { return variable(UNSIGNED_INT, {batch, groups}, what); };
    const Tensor valid = words("valid"), alive = words("alive"), contested = words("contested");
    const Tensor chosen = words("chosen");
    const Tensor planes = variable(FLOAT, {batch, groups, kPlanes * kGroup}, "planes");
    const Tensor hits = variable(UNSIGNED_INT, {batch, shards, groups}, "hits");
    const Tensor rivals = variable(UNSIGNED_INT, {batch, blockSize, groups}, "rivals");
    declareFresh(prog, {chosen});
    const ComputeSet unpack = step(body, "unpack"), testKept = step(body, "testKept"), survive = step(body, "survive");
    const ComputeSet findRivals = step(body, "findRivals"), findContested = step(body, "findContested");
    const ComputeSet settle = step(body, "settle");

    for (size_t image = 0; image < batch; ++image) {
      const Tensor labels = block.labels[image];
      for (size_t group = 0; group < groups; ++group) {
        const unsigned tile = groupTile(image, group);
        place(unpack, typed("Unpack"), tile, 30 * kGroup,
              {{"corners", groupOf(block.corners[image], group)},
               {"keys", groupOf(block.keys[image], group)},
               {"progress", progress[image]}},
              {{"planes", planes[image][group]}, {"valid", valid[image][group]}});
        place(survive, "Survive", tile, 2 * shards,
              {{"hits", hits[image].slice(group, group + 1, 1)}, {"valid", valid[image][group]}},
              {{"alive", alive[image][group]}});
        place(findContested, "FindContested", tile, kGroup * (4 + 2 * groups),
              {{"rivals", groupOf(rivals[image], group)}}, {{"contested", contested[image][group]}});
      }
      // Shards fill evenly, so over a run they are half full.
      for (size_t shard = 0; shard < shards; ++shard) {
        Edges local = shardEdges(image, shard);
        local.emplace_back("hits", hits[image][shard]);
        const auto vertex =
            place(testKept, "TestKept", tileOf(image, shard), blockSize * (4 + (slots + 1) * kIouCycles / 2),
                  {{"planes", planes[image]}, {"labels", labels}, {"valid", valid[image]}}, local);
        graph.setInitialValue(vertex["threshold"], params.threshold);
      }
      const size_t share = ceilDiv(blockSize, tilesPerImage);
      for (size_t first = 0; first < blockSize; first += share) {
        const size_t last = std::min(blockSize, first + share), reach = ceilDiv(last, kGroup);
        const auto vertex = place(
            findRivals, "FindRivals", tileOf(image, shards + first / share), share * reach * kGroup * (4 + kIouCycles),
            {{"planes", planes[image].slice(0, reach)}, {"labels", labels.slice(0, reach * kGroup)},
             {"alive", alive[image]}},
            {{"rivals", rivals[image].slice(first, last)}});
        set(vertex, "first", first);
        set(vertex, "last", last);
        graph.setInitialValue(vertex["threshold"], params.threshold);
      }
      // The estimate takes one candidate in four to be contested.
      set(place(settle, "Settle", leaderOf(image), blockSize / 4 * (12 + 2 * groups),
                {{"alive", alive[image]}, {"contested", contested[image]}, {"rivals", rivals[image]},
                 {"lastKey", block.keys[image][blockSize - 1]}},
                {{"chosen", chosen[image]}, {"progress", progress[image]}}),
          "limit", params.detections);
    }
    return chosen;
  }

  // Each detection changes the order of the rest, so soft-NMS takes a round for each: two compute sets.
  void growSoft(Sequence &prog) {
    // Choose reads every holder's offer, so the square root balances its time against theirs.
    const size_t workers = tilesPerImage * graph.getTarget().getNumWorkerContexts();
    const auto balanced = static_cast<size_t>(2 * std::sqrt(static_cast<double>(numBoxes * numClasses)));
    const size_t share = ceilDiv(numBoxes, std::min(workers, balanced)), holders = ceilDiv(numBoxes, share);
    const Tensor keys = variable(FLOAT, {batch, numBoxes, numClasses}, "keys");
    const Tensor corners = variable(type, {batch, numBoxes, 4}, "corners");
    const Tensor labels = variable(UNSIGNED_INT, {batch, numBoxes}, "labels");
    const Tensor offers = variable(FLOAT, {batch, holders, kOfferFloats}, "offers");
    const Tensor offerTags = variable(UNSIGNED_INT, {batch, holders, kTags}, "offerTags");
    const Tensor winner = variable(FLOAT, {batch, kOfferFloats}, "winner");
    const Tensor winnerTags = variable(UNSIGNED_INT, {batch, kTags}, "winnerTags");
    declareFresh(prog, {offers, offerTags, winner, winnerTags});
    const ComputeSet keySet = step(prog, "makeKeys");
    Sequence body;
    const ComputeSet choose = step(body, "choose"), decay = step(body, "decay");

    for (size_t image = 0; image < batch; ++image) {
      for (size_t holder = 0; holder < holders; ++holder) {
        const poplar::Interval own(holder * share, std::min(numBoxes, (holder + 1) * share));
        const unsigned tile = tileOf(image, shards + holder);
        makeKeys(keySet, scores[image].slice(own), keys[image].slice(own), tile);
        const auto vertex = place(
            decay, typed("Decay"), tile, own.size() * (2 * kIouCycles + 4 * numClasses),
            {{"winner", winner[image]}, {"winnerTags", winnerTags[image]}, {"progress", progress[image]}},
            {{"corners", corners[image].slice(own)}, {"labels", labels[image].slice(own)},
             {"keys", keys[image].slice(own)}, {"offer", offers[image][holder]},
             {"offerTags", offerTags[image][holder]}});
        set(vertex, "firstRow", image * numBoxes + own.begin());
        set(vertex, "classes", numClasses);
        graph.setInitialValue(vertex["sigma"], params.sigma);
        graph.setInitialValue(vertex["floor"], floor);
      }
      set(place(choose, "Choose", leaderOf(image), 5 * holders,
                {{"offers", offers[image]}, {"offerTags", offerTags[image]}},
                {{"winner", winner[image]}, {"winnerTags", winnerTags[image]}, {"progress", progress[image]}}),
          "limit", params.detections);
    }
    // The winner is appended as a block of one.
    const Candidates block{winner.slice(0, 1, 1), winner.slice(1, kOfferFloats, 1), winnerTags.slice(kRow, kRow + 1, 1),
                           winnerTags.slice(kLabel, kLabel + 1, 1)};
    const Tensor chosen = constant(UNSIGNED_INT, 1u).broadcast(batch, 0).reshape({batch, 1});
    const Tensor running = endRound(decay, block, chosen, params.detections + 1);

    prog.add(Copy(boxes, corners));
    if (classes)
      prog.add(Copy(*classes, labels));
    else
      popops::zero(graph, labels, prog, {name, "labels"});
    prog.add(Execute(decay)); // With no winner yet, this only makes the first offers.
    prog.add(poplar::program::RepeatWhileTrue(body, running, Sequence()));
  }

  Detections report(Sequence &prog) {
    const Tensor indices = variable(poplar::INT, {batch, shards, slots, 1}, "indices");
    const Tensor keptScores = variable(type, {batch, shards, slots, 1}, "keptScores");
    const Tensor keptBoxes = variable(type, {batch, shards, slots, 4}, "keptBoxes");
    const Tensor keptClasses = variable(UNSIGNED_INT, {batch, shards, slots, 1}, "keptClasses");
    const ComputeSet computeSet = step(prog, "report");
    for (size_t image = 0; image < batch; ++image)
      for (size_t shard = 0; shard < shards; ++shard)
        set(place(computeSet, typed("Report"), tileOf(image, shard), 30 * slots, shardEdges(image, shard),
                  {{"indices", indices[image][shard]}, {"scores", keptScores[image][shard]},
                   {"boxes", keptBoxes[image][shard]}, {"classes", keptClasses[image][shard]}}),
            "firstRow", image * numBoxes);
    const auto inOrder = [&](const Tensor &t) {
      return t.dimShuffle({0, 2, 1, 3}).flatten(1, 3).slice(0, params.detections, 1);
    };
    return {inOrder(indices).squeeze({2}), inOrder(keptScores).squeeze({2}), inOrder(keptBoxes),
            inOrder(keptClasses).squeeze({2}), progress.slice(kCount, kCount + 1, 1).flatten().reinterpret(poplar::INT)};
  }

  poplar::Graph &graph;
  const Tensor &scores, &boxes, *classes;
  const Params &params;
  const poplar::DebugNameAndId &name;
  const poplar::Type type;
  const size_t batch, numBoxes, numClasses, tiles, tilesPerImage;
  const float floor;

  // Detection d of an image lives in slot d / shards of shard d % shards.
  size_t shards = 0, slots = 0;
  Tensor kept, tags, held, progress, round;
};

} // namespace

Detections suppress(poplar::Graph &graph, Sequence &prog, const Tensor &scores, const Tensor &boxes,
                    const Tensor *classes, const Params &params, const poplar::DebugNameAndId &name) {
  return Program(graph, scores, boxes, classes, params, name).grow(prog);
}

} // namespace nms
