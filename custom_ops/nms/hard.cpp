// Hard NMS: sort once, then settle the candidates a block at a time until enough are kept.
// See docs/models/nms.md.
#include "sweep.hpp"

#include <algorithm>
#include <popops/Zero.hpp>

namespace nms {
namespace {

using poplar::UNSIGNED_INT;
using poplar::program::RepeatWhileTrue;

// Two groups for each of a tile's six workers. A larger block means fewer rounds, but Settle's tile holds a bit for
// each pair in it, and comparing two candidates that both end up suppressed is wasted work.
constexpr size_t kBlock = 12 * kGroup;
// A sweep holds the boxes of a whole window: about a word of candidates for each worker, within these bounds.
constexpr size_t kWindowPerTile = 6 * kGroup, kLeastWindow = 6 * kBlock, kMostWindow = 1 << 17;

size_t chooseWindow(const Frame &f) {
  const size_t each = f.numBoxes * f.numClasses;
  const size_t most = std::min(kMostWindow, std::max(kLeastWindow, kWindowPerTile * f.tilesPerImage));
  return ceilDiv(each, ceilDiv(each, most));
}

// A few blocks are not worth the code of a sweep. An image with few tiles has room for its window only if it has them
// to itself, and the rest of the program, by a rough count, leaves half of their memory.
bool chooseSweeps(const Frame &f, size_t window) {
  const bool spreadThin = window <= 2 * kWindowPerTile * f.tilesPerImage;
  const size_t bytes = 48 * f.numBoxes * (f.numClasses + 1) + 100 * f.params.detections;
  const bool roomy = f.batch <= f.tiles && 2 * bytes <= f.tilesPerImage * f.graph.getTarget().getBytesPerTile();
  return window > 4 * kBlock && (spreadThin || roomy);
}

// Each method adds the next steps of a round to `body`, and returns what they produce.
class Hard {
public:
  explicit Hard(Frame &frame)
      : f(frame), window(chooseWindow(f)), groups(std::min(kBlock / kGroup, ceilDiv(window, kGroup))),
        blockSize(groups * kGroup), sweeps(chooseSweeps(f, window)),
        scan(f.variable(UNSIGNED_INT, {f.batch, kScanWords}, "scan")), ranking(f, window, lookups()),
        sweep(f, ranking, scan, sweeps) {}

  void grow() {
    block = ranking.fetch(body, pick(), kGroup);
    unpacked = unpack(f, f.step(body, "unpack"), block, scanned(kPicked));
    const Tensor alive = testKept();
    const Tensor chosen = settle(alive, findRivals(alive));
    const ComputeSet append = f.step(body, "append");
    f.append(append, block, chosen);
    const Control control = steer(append);
    if (sweeps)
      sweep.grow(body, control);

    Sequence eachWindow;
    ranking.enterWindow(eachWindow);
    popops::zero(f.graph, poplar::concat(scan.flatten(), fetched), eachWindow, {f.name, "startWindow"});
    eachWindow.add(RepeatWhileTrue(body, control.running, Sequence()));
    if (ranking.windows == 1)
      return f.prog.add(eachWindow);
    const Tensor more = f.advance(f.step(eachWindow, "nextWindow"), ranking.windows);
    f.prog.add(RepeatWhileTrue(eachWindow, more, Sequence()));
  }

private:
  std::vector<size_t> lookups() const {
    if (sweeps)
      return {f.batch * blockSize, f.batch * window, f.batch * kScouts};
    return {f.batch * blockSize};
  }

  // One word of each image's scan.
  Tensor scanned(Scan word) const { return scan.slice(word, word + 1, 1).flatten(); }
  // A bit for each candidate of each image's block.
  Tensor bits(const std::string &what) { return f.variable(UNSIGNED_INT, {f.batch, groups}, what); }

  Tensor pick() {
    const Tensor ranks = f.variable(UNSIGNED_INT, {f.batch, blockSize}, "ranks");
    const ComputeSet computeSet = f.step(body, "pick");
    for (size_t image = 0; image < f.batch; ++image) {
      const auto vertex = f.place(computeSet, "Pick", f.leaderOf(image), 3 * blockSize + sweep.mask.dim(1),
                                  {{"mask", sweep.mask[image]}, {"progress", f.progress[image]}},
                                  {{"scan", scan[image]}, {"ranks", ranks[image]}});
      f.set(vertex, "firstRank", image * window);
      f.set(vertex, "window", window);
      f.set(vertex, "shift", sweep.shift);
      f.set(vertex, "limit", f.params.detections);
    }
    return ranks;
  }

  Tensor testKept() {
    const Tensor hits = f.variable(UNSIGNED_INT, {f.batch, f.shards, groups}, "hits"), alive = bits("alive");
    const ComputeSet test = f.step(body, "testKept"), survive = f.step(body, "survive");
    const auto codelet = f.shaped("TestKept");
    // Shards fill evenly, so over a run they are half full.
    const size_t cycles = blockSize * (4 + (f.slots + 1) * f.pairCycles / 2);
    for (size_t image = 0; image < f.batch; ++image) {
      const Edges shared = {
          {"planes", unpacked.planes[image]}, {"labels", block.labels[image]}, {"valid", unpacked.valid[image]}};
      for (size_t shard = 0; shard < f.shards; ++shard) {
        Edges local = f.shardEdges(image, shard);
        local.emplace_back("hits", hits[image][shard]);
        const auto vertex = f.place(test, codelet, f.tileOf(image, shard), cycles, shared, local);
        f.graph.setInitialValue(vertex["threshold"], f.params.threshold);
      }
      for (size_t group = 0; group < groups; ++group)
        f.place(survive, "Survive", f.groupTile(image, group), 2 * f.shards,
                {{"hits", hits[image].slice(group, group + 1, 1)}, {"valid", unpacked.valid[image][group]}},
                {{"alive", alive[image][group]}});
    }
    return alive;
  }

  Tensor findRivals(const Tensor &alive) {
    const Tensor rivals = f.scratch(UNSIGNED_INT, {f.batch, blockSize, groups}, "rivals");
    const ComputeSet computeSet = f.step(body, "findRivals");
    const auto codelet = f.shaped("FindRivals");
    const size_t share = ceilDiv(blockSize, f.tilesPerImage);
    for (size_t image = 0; image < f.batch; ++image) {
      for (size_t first = 0; first < blockSize; first += share) {
        const size_t last = std::min(blockSize, first + share), reach = ceilDiv(last, kGroup);
        const auto vertex = f.place(computeSet, codelet, f.tileOf(image, f.shards + first / share),
                                    share * reach * kGroup * (4 + f.pairCycles),
                                    {{"planes", unpacked.planes[image].slice(0, reach)},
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
      for (size_t group = 0; group < groups; ++group) {
        const auto vertex = f.place(find, "FindContested", f.groupTile(image, group), kGroup * (8 + 2 * group),
                                    {{"rivals", groupOf(rivals[image], group)}, {"alive", alive[image][group]}},
                                    {{"contested", contested[image][group]}});
        f.set(vertex, "own", group);
      }
      // The estimate takes one candidate in four to be contested.
      const auto vertex = f.place(decide, "Settle", f.leaderOf(image), 100 + blockSize / 4 * (12 + 2 * groups),
                                  {{"alive", alive[image]},
                                   {"contested", contested[image]},
                                   {"rivals", rivals[image]},
                                   {"lastKey", block.keys[image][blockSize - 1]}},
                                  {{"chosen", chosen[image]}, {"progress", f.progress[image]}, {"scan", scan[image]}});
      f.set(vertex, "limit", f.params.detections);
      f.set(vertex, "window", window);
      f.set(vertex, "chunk", sweeps ? sweep.chunk : 0);
    }
    return chosen;
  }

  Control steer(ComputeSet computeSet) {
    const auto flag = [&](const char *what) { return f.variable(poplar::BOOL, {}, what); };
    const Control control{f.variable(UNSIGNED_INT, {kPassesWords}, "passes"), flag("running"), flag("sweeping"),
                          flag("fetching"), flag("scouting")};
    fetched = f.variable(UNSIGNED_INT, {1}, "fetched");
    f.place(computeSet, "Steer", f.leaderOf(0), 4 * f.batch, {{"wishes", scanned(kWish)}},
            {{"fetched", fetched[0]},
             {"passes", control.passes},
             {"running", control.running},
             {"sweeping", control.sweeping},
             {"fetching", control.fetching},
             {"scouting", control.scouting}});
    return control;
  }

  Frame &f;
  const size_t window, groups, blockSize;
  const bool sweeps;
  const Tensor scan;
  Ranking ranking;
  Sweep sweep;
  Sequence body;
  Candidates block;
  Unpacked unpacked;
  Tensor fetched;
};

} // namespace

void growHard(Frame &frame) { Hard(frame).grow(); }

} // namespace nms
