// Testing boxes against a group of 32, for the codelets of hard NMS.
#pragma once

#include "boxes.hpp"

namespace nms {

// Whether the boxes that are tested against a group have better scores than its own, or worse.
enum class Tested { kBetter, kWorse };

// Collects which of the `wanted` boxes of one group have an IoU above the threshold with any of a series of boxes of
// their class.
template <bool Rotated> class Hits;

template <> class Hits<false> {
public:
  Hits(const float *planes, const unsigned *labels, unsigned group, unsigned wanted, Tested)
      : planes(planes + group * planesOf(false) * kGroup), labels(labels + group * kGroup), wanted(wanted) {}

  void test(const Box<false> &box, unsigned label, float threshold) {
    unsigned word = 0;
    for (unsigned i = 0; i < kGroup; ++i)
      word |= -unsigned((iou(box, Box<false>::load(planes + i, kGroup)) > threshold) & (labels[i] == label)) & 1u << i;
    hit |= word;
  }

  unsigned bits() const { return hit & wanted; }

private:
  const float *planes;
  const unsigned *labels;
  unsigned wanted, hit = 0;
};

template <> class Hits<true> {
public:
  Hits(const float *planes, const unsigned *labels, unsigned group, unsigned wanted, Tested tested)
      : planes(planes + group * planesOf(true) * kGroup), labels(labels + group * kGroup), wanted(wanted),
        better(tested == Tested::kBetter) {}

  void test(const Box<true> &box, unsigned label, float threshold) {
    unsigned near = 0;
    for (unsigned i = 0; i < kGroup; ++i)
      near |= unsigned(mayExceed(box, Box<true>::load(planes + i, kGroup), threshold) & (labels[i] == label)) << i;
    for (near &= wanted & ~hit; near != 0; near &= near - 1) {
      const Box<true> other = Box<true>::load(planes + lowestBit(near), kGroup);
      hit |= unsigned(iou(better ? box : other, better ? other : box) > threshold) << lowestBit(near);
    }
  }

  unsigned bits() const { return hit; }

private:
  const float *planes;
  const unsigned *labels;
  unsigned wanted, hit = 0;
  bool better;
};

} // namespace nms
