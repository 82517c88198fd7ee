// Hard NMS: sort once, then settle the candidates a block at a time until enough are kept. See docs/nms.md.
#include "frame.hpp"

#include <algorithm>
#include <popops/DynamicSlice.hpp>
#include <popops/TopK.hpp>

namespace nms {
namespace {

using poplar::FLOAT;
using poplar::UNSIGNED_INT;
using poplar::program::Copy;

// Two groups for each of a tile's six workers. A larger block means fewer rounds, but Settle's tile holds a bit for
// each pair in it, and comparing two candidates that both end up suppressed is wasted work.
constexpr size_t kBlock = 12 * kGroup;

Tensor groupOf(const Tensor &t, size_t group) { return t.slice(group * kGroup, (group + 1) * kGroup); }

// Each method adds the next steps of a round to `body`, and returns what they produce.
class Hard {
public:
  explicit Hard(Frame &frame)
      : f(frame), groups(std::min(kBlock / kGroup, ceilDiv(f.numBoxes * f.numClasses, kGroup))),
        blockSize(groups * kGroup), blocks(ceilDiv(f.numBoxes * f.numClasses, blockSize)) {}

  void grow() {
    block = fetchBlock(sortIntoBlocks());
    const Tensor alive = testKept(unpack());
    const Tensor chosen = settle(alive, findRivals(alive));
    const Tensor running = f.endRound(f.step(body, "append"), block, chosen, blocks);
    f.prog.add(poplar::program::RepeatWhileTrue(body, running, Sequence()));
  }

private:
  // A bit for each candidate of each image's block.
  Tensor bits(const std::string &what) { return f.variable(UNSIGNED_INT, {f.batch, groups}, what); }

  // Runs before the rounds. Returns unsigned [blocks, 2 * batch * blockSize]: each block's keys, then their positions.
  Tensor sortIntoBlocks() {
    const size_t total = f.scores.numElements(), each = total / f.batch, padded = blocks * blockSize;
    const Tensor keys = f.variable(FLOAT, {total}, "keys");
    const ComputeSet computeSet = f.step(f.prog, "makeKeys");
    const size_t share = std::max(kBlock, ceilDiv(total, f.tiles));
    for (size_t begin = 0; begin < total; begin += share) {
      const poplar::Interval own(begin, std::min(total, begin + share));
      f.makeKeys(computeSet, f.scores.flatten().slice(own), keys.slice(own), begin / share);
    }
    // A stable sort gives ties to the lower index. topKKeyValue refuses to do one.
    const popops::TopKParams all(each, true, popops::SortOrder::DESCENDING, true);
    const auto order =
        popops::topKWithPermutation(f.graph, f.prog, keys.reshape({f.batch, each}), all, {f.name, "sort"});

    const Tensor sorted = popops::createSliceableTensor(f.graph, UNSIGNED_INT, {blocks, 2 * f.batch * blockSize}, {0},
                                                        {1}, 0, {f.name, "sorted"});
    const Tensor byImage =
        sorted.reshape({blocks, 2, f.batch, blockSize}).dimShuffle({1, 2, 0, 3}).reshape({2, f.batch, padded});
    const Tensor sortedKeys = byImage[0].reinterpret(FLOAT), positions = byImage[1];
    f.prog.add(Copy(order.first, sortedKeys.slice(0, each, 1)));
    f.prog.add(Copy(order.second, positions.slice(0, each, 1)));
    f.fill(sortedKeys.slice(each, padded, 1), kAbsent);
    f.fill(positions.slice(each, padded, 1), 0);
    return sorted;
  }

  // Gathers the rows of `values`, [batch, numBoxes, ...], that `rows` names.
  Tensor lookUp(const Tensor &values, const Tensor &rows, const std::string &what) {
    const size_t entries = f.batch * f.numBoxes, width = values.numElements() / entries, lookups = rows.numElements();
    const poplar::OptionFlags options = {{"usedForUpdate", "false"}};
    const auto plan = popops::embedding::plan(f.graph, values.elementType(), entries, width, {lookups}, options);
    const Tensor table = popops::createSliceableTensor(f.graph, values.elementType(), {entries, width}, {0}, {1}, plan,
                                                       options, {f.name, what});
    f.prog.add(Copy(values.reshape({entries, width}), table));
    return popops::multiSlice(f.graph, table, rows.reshape({lookups, 1}), {0}, {1}, body, plan, options, {f.name, what})
        .reshape({f.batch, blockSize, width});
  }

  // Only keys are sorted. A box is fetched when its block comes up, and most never are.
  Candidates fetchBlock(const Tensor &sorted) {
    const Tensor current = popops::dynamicSlice(f.graph, sorted, f.round, {0}, {1}, body, {f.name, "block"})
                               .reshape({2, f.batch, blockSize});
    const Tensor rows = f.variable(UNSIGNED_INT, {f.batch, blockSize}, "rows");
    const Tensor columns = f.variable(UNSIGNED_INT, {f.batch, blockSize}, "columns");
    const ComputeSet computeSet = f.step(body, "locate");
    for (size_t image = 0; image < f.batch; ++image) {
      for (size_t group = 0; group < groups; ++group) {
        const auto vertex =
            f.place(computeSet, "Locate", f.groupTile(image, group), kGroup * (f.numClasses == 1 ? 8 : 60),
                    {{"positions", groupOf(current[1][image], group)}},
                    {{"rows", groupOf(rows[image], group)}, {"labels", groupOf(columns[image], group)}});
        f.set(vertex, "firstRow", image * f.numBoxes);
        f.set(vertex, "classes", f.numClasses);
      }
    }
    return {current[0].reinterpret(FLOAT), lookUp(f.boxes, rows, "boxes"), rows,
            f.classes ? lookUp(*f.classes, rows, "classes").squeeze({2}) : columns};
  }

  Tensor unpack() {
    const Tensor valid = bits("valid");
    planes = f.variable(FLOAT, {f.batch, groups, kPlanes * kGroup}, "planes");
    const ComputeSet computeSet = f.step(body, "unpack");
    for (size_t image = 0; image < f.batch; ++image)
      for (size_t group = 0; group < groups; ++group)
        f.place(computeSet, f.typed("Unpack"), f.groupTile(image, group), 30 * kGroup,
                {{"corners", groupOf(block.corners[image], group)},
                 {"keys", groupOf(block.keys[image], group)},
                 {"progress", f.progress[image]}},
                {{"planes", planes[image][group]}, {"valid", valid[image][group]}});
    return valid;
  }

  Tensor testKept(const Tensor &valid) {
    const Tensor hits = f.variable(UNSIGNED_INT, {f.batch, f.shards, groups}, "hits"), alive = bits("alive");
    const ComputeSet test = f.step(body, "testKept"), survive = f.step(body, "survive");
    // Shards fill evenly, so over a run they are half full.
    const size_t cycles = blockSize * (4 + (f.slots + 1) * kIouCycles / 2);
    for (size_t image = 0; image < f.batch; ++image) {
      const Edges shared = {{"planes", planes[image]}, {"labels", block.labels[image]}, {"valid", valid[image]}};
      for (size_t shard = 0; shard < f.shards; ++shard) {
        Edges local = f.shardEdges(image, shard);
        local.emplace_back("hits", hits[image][shard]);
        const auto vertex = f.place(test, "TestKept", f.tileOf(image, shard), cycles, shared, local);
        f.graph.setInitialValue(vertex["threshold"], f.params.threshold);
      }
      for (size_t group = 0; group < groups; ++group)
        f.place(survive, "Survive", f.groupTile(image, group), 2 * f.shards,
                {{"hits", hits[image].slice(group, group + 1, 1)}, {"valid", valid[image][group]}},
                {{"alive", alive[image][group]}});
    }
    return alive;
  }

  Tensor findRivals(const Tensor &alive) {
    const Tensor rivals = f.variable(UNSIGNED_INT, {f.batch, blockSize, groups}, "rivals");
    const ComputeSet computeSet = f.step(body, "findRivals");
    const size_t share = ceilDiv(blockSize, f.tilesPerImage);
    for (size_t image = 0; image < f.batch; ++image) {
      for (size_t first = 0; first < blockSize; first += share) {
        const size_t last = std::min(blockSize, first + share), reach = ceilDiv(last, kGroup);
        const auto vertex = f.place(computeSet, "FindRivals", f.tileOf(image, f.shards + first / share),
                                    share * reach * kGroup * (4 + kIouCycles),
                                    {{"planes", planes[image].slice(0, reach)},
                                     {"labels", block.labels[image].slice(0, reach * kGroup)},
                                     {"alive", alive[image]}},
                                    {{"rivals", rivals[image].slice(first, last)}});
        f.set(vertex, "first", first);
        f.set(vertex, "last", last);
        f.graph.setInitialValue(vertex["threshold"], f.params.threshold);
      }
    }
    return rivals;
  }

  Tensor settle(const Tensor &alive, const Tensor &rivals) {
    const Tensor contested = bits("contested"), chosen = f.scratch(UNSIGNED_INT, {f.batch, groups}, "chosen");
    const ComputeSet find = f.step(body, "findContested"), decide = f.step(body, "settle");
    for (size_t image = 0; image < f.batch; ++image) {
      for (size_t group = 0; group < groups; ++group)
        f.place(find, "FindContested", f.groupTile(image, group), kGroup * (4 + 2 * groups),
                {{"rivals", groupOf(rivals[image], group)}}, {{"contested", contested[image][group]}});
      // The estimate takes one candidate in four to be contested.
      const auto vertex = f.place(decide, "Settle", f.leaderOf(image), blockSize / 4 * (12 + 2 * groups),
                                  {{"alive", alive[image]},
                                   {"contested", contested[image]},
                                   {"rivals", rivals[image]},
                                   {"lastKey", block.keys[image][blockSize - 1]}},
                                  {{"chosen", chosen[image]}, {"progress", f.progress[image]}});
      f.set(vertex, "limit", f.params.detections);
    }
    return chosen;
  }

  Frame &f;
  const size_t groups, blockSize, blocks;
  Sequence body;
  Candidates block;
  Tensor planes;
};

} // namespace

void growHard(Frame &frame) { Hard(frame).grow(); }

} // namespace nms
