// The candidates of hard NMS in score order, a window at a time, and how to fetch any of them by its rank.
#pragma once

#include "frame.hpp"

#include <popops/DynamicSlice.hpp>

namespace nms {

inline Tensor groupOf(const Tensor &t, size_t group) { return t.slice(group * kGroup, (group + 1) * kGroup); }

// Some candidates of each image as planes, [batch, groups, planes * kGroup], with a bit for each that is real.
struct Unpacked {
  Tensor planes, valid;
};

// Takes the first `counts[image]` of each image's candidates.
Unpacked unpack(Frame &f, ComputeSet computeSet, const Candidates &candidates, const Tensor &counts);

// Rows that are looked up at run time.
class Table {
public:
  Table() = default;
  // `lookups` lists how many rows each call of `lookUp` will ask for.
  Table(Frame &f, const poplar::Type &type, size_t entries, size_t width, const std::vector<size_t> &lookups,
        const std::string &what);
  // From `wanted`, [batch, n], to [batch, n, width].
  Tensor lookUp(Frame &f, Sequence &sequence, const Tensor &wanted) const;

  Tensor rows;

private:
  popops::SlicePlan plan;
  std::string what;
};

class Ranking {
public:
  // Adds the sort to the frame's program. A window is `window` ranks of each image.
  Ranking(Frame &frame, size_t window, const std::vector<size_t> &lookups);

  // Makes window number `round` the present one.
  void enterWindow(Sequence &sequence);
  // `ranks`, [batch, n], count from the start of the first image's window. A vertex takes `share` of them.
  Candidates fetch(Sequence &sequence, const Tensor &ranks, size_t share);

  const size_t window, windows;

private:
  void sort(const Tensor &into);

  Frame &f;
  Table entries, boxes, classes;
  Tensor sorted; // every window, if there are several
};

} // namespace nms
