#include "ranking.hpp"

#include <algorithm>
#include <popops/TopK.hpp>

namespace nms {
namespace {

using poplar::FLOAT;
using poplar::UNSIGNED_INT;
using poplar::program::Copy;

// Less than this is not worth a tile of its own.
constexpr size_t kLeastShare = 384;

poplar::OptionFlags readOnly() { return {{"usedForUpdate", "false"}}; }

} // namespace

Unpacked unpack(Frame &f, ComputeSet computeSet, const Candidates &candidates, const Tensor &counts) {
  const size_t groups = candidates.keys.dim(1) / kGroup;
  const Tensor planes = f.variable(FLOAT, {f.batch, groups, f.planes * kGroup}, "planes");
  const Tensor valid = f.variable(UNSIGNED_INT, {f.batch, groups}, "valid");
  const auto codelet = f.shaped("Unpack", candidates.boxes.elementType());
  for (size_t image = 0; image < f.batch; ++image) {
    for (size_t group = 0; group < groups; ++group) {
      const auto vertex = f.place(computeSet, codelet, f.groupTile(image, group), f.boxCycles * kGroup,
                                  {{"boxes", groupOf(candidates.boxes[image], group)},
                                   {"keys", groupOf(candidates.keys[image], group)},
                                   {"count", counts[image]}},
                                  {{"planes", planes[image][group]}, {"valid", valid[image][group]}});
      f.set(vertex, "first", group * kGroup);
      f.graph.setInitialValue(vertex["needsArea"], f.params.needsArea);
    }
  }
  return {planes, valid};
}

Table::Table(Frame &f, const poplar::Type &type, size_t entries, size_t width, const std::vector<size_t> &lookups,
             const std::string &what)
    : plan(popops::embedding::plan(f.graph, type, entries, width, lookups, readOnly())), what(what) {
  rows = popops::createSliceableTensor(f.graph, type, {entries, width}, {0}, {1}, plan, readOnly(), {f.name, what});
}

Tensor Table::lookUp(Frame &f, Sequence &sequence, const Tensor &wanted) const {
  const Tensor offsets = wanted.reshape({wanted.numElements(), 1});
  return popops::multiSlice(f.graph, rows, offsets, {0}, {1}, sequence, plan, readOnly(), {f.name, what})
      .reshape({wanted.dim(0), wanted.dim(1), rows.dim(1)});
}

Ranking::Ranking(Frame &frame, size_t window, const std::vector<size_t> &lookups)
    : window(window), windows(ceilDiv(frame.numBoxes * frame.numClasses, window)), f(frame),
      entries(f, UNSIGNED_INT, f.batch * window, kEntryWords, lookups, "entries"),
      boxes(f, f.boxes.elementType(), f.batch * f.numBoxes, f.coordinates, lookups, "boxes") {
  if (windows > 1)
    sorted = popops::createSliceableTensor(f.graph, UNSIGNED_INT, {windows, entries.rows.numElements()}, {0}, {1}, 0,
                                           {f.name, "sorted"});
  sort((windows > 1 ? sorted : entries.rows).reshape({windows, f.batch, window, kEntryWords}));
  f.prog.add(Copy(f.boxes.flatten(), boxes.rows.flatten()));
  if (f.classes) {
    classes = Table(f, UNSIGNED_INT, f.batch * f.numBoxes, 1, lookups, "classes");
    f.prog.add(Copy(f.classes->flatten(), classes.rows.flatten()));
  }
}

// Only keys are sorted. A box is fetched when its turn comes, and most never are.
void Ranking::sort(const Tensor &into) {
  const size_t total = f.scores.numElements(), each = total / f.batch;
  const size_t share = std::max(kLeastShare, ceilDiv(total, f.tiles));
  const Tensor keys = f.variable(FLOAT, {total}, "keys");
  const ComputeSet makeKeys = f.step(f.prog, "makeKeys");
  for (size_t begin = 0; begin < total; begin += share) {
    const poplar::Interval own(begin, std::min(total, begin + share));
    f.makeKeys(makeKeys, f.scores.flatten().slice(own), keys.slice(own), begin / share);
  }
  // A stable sort gives ties to the lower index. topKKeyValue refuses to do one.
  const popops::TopKParams all(each, true, popops::SortOrder::DESCENDING, true);
  const auto order = popops::topKWithPermutation(f.graph, f.prog, keys.reshape({f.batch, each}), all, {f.name, "sort"});

  const ComputeSet pair = f.step(f.prog, "pair");
  for (size_t image = 0; image < f.batch; ++image) {
    for (size_t begin = 0, end; begin < each; begin = end) {
      const size_t which = begin / window, first = which * window;
      end = std::min({each, begin + share, first + window});
      f.place(pair, "Pair", (image * each + begin) / share, 4 * (end - begin),
              {{"keys", order.first[image].slice(begin, end).reinterpret(UNSIGNED_INT)},
               {"positions", order.second[image].slice(begin, end)},
               {"entries", into[which][image].slice(begin - first, end - first)}},
              {});
    }
  }
  const Tensor padding = into[windows - 1].slice(each - (windows - 1) * window, window, 1);
  f.fill(padding.slice(kKey, kKey + 1, 2).reinterpret(FLOAT), kAbsent);
  f.fill(padding.slice(kPosition, kPosition + 1, 2), 0);
}

void Ranking::enterWindow(Sequence &sequence) {
  if (windows > 1) {
    const Tensor present = popops::dynamicSlice(f.graph, sorted, f.round, {0}, {1}, sequence, {f.name, "window"});
    sequence.add(Copy(present.flatten(), entries.rows.flatten()));
  }
}

Candidates Ranking::fetch(Sequence &sequence, const Tensor &ranks, size_t share) {
  const Tensor found = entries.lookUp(f, sequence, ranks);
  const Tensor keys = f.variable(UNSIGNED_INT, ranks.shape(), "rankedKeys");
  const Tensor rows = f.variable(UNSIGNED_INT, ranks.shape(), "rows");
  const Tensor columns = f.variable(UNSIGNED_INT, ranks.shape(), "columns");
  const ComputeSet computeSet = f.step(sequence, "locate");
  for (size_t image = 0; image < f.batch; ++image) {
    for (size_t begin = 0; begin < ranks.dim(1); begin += share) {
      const poplar::Interval own(begin, std::min(ranks.dim(1), begin + share));
      const auto vertex = f.place(
          computeSet, "Locate", f.groupTile(image, begin / share), own.size() * (f.numClasses == 1 ? 10 : 60),
          {{"entries", found[image].slice(own)}},
          {{"keys", keys[image].slice(own)}, {"rows", rows[image].slice(own)}, {"labels", columns[image].slice(own)}});
      f.set(vertex, "firstRow", image * f.numBoxes);
      f.set(vertex, "classes", f.numClasses);
    }
  }
  return {keys.reinterpret(FLOAT), boxes.lookUp(f, sequence, rows), rows,
          f.classes ? classes.lookUp(f, sequence, rows).squeeze({2}) : columns};
}

} // namespace nms
