// The vertices of hard NMS, in the order that a round runs them. hard.cpp places them.
#include "boxes.hpp"

#include <poplar/HalfFloat.hpp>
#include <poplar/Vertex.hpp>

namespace nms {

using namespace poplar;

namespace {

// Collects which candidates of one group are suppressed by any of a series of boxes.
class Hits {
public:
  Hits(const float *planes, const unsigned *labels, unsigned group)
      : planes(planes + group * kPlanes * kGroup), labels(labels + group * kGroup) {}

  void test(const Box &box, unsigned label, float threshold) {
    for (unsigned i = 0; i < kGroup; ++i)
      hit[i] |= (iou(box, loadBox(planes + i, kGroup)) > threshold) & (labels[i] == label);
  }

  unsigned bits() const {
    unsigned word = 0;
    for (unsigned i = 0; i < kGroup; ++i)
      word |= hit[i] << i;
    return word;
  }

private:
  const float *planes;
  const unsigned *labels;
  unsigned hit[kGroup] = {};
};

} // namespace

// Splits positions in an image's [boxes, classes] scores into rows of the batch's boxes, and classes.
class Locate : public Vertex {
public:
  Locate();
  Input<Vector<unsigned>> positions;
  Output<Vector<unsigned>> rows;
  Output<Vector<unsigned>> labels;
  const unsigned firstRow;
  const unsigned classes;

  bool compute() {
    for (unsigned i = 0; i < positions.size(); ++i) {
      const unsigned box = classes == 1 ? positions[i] : positions[i] / classes; // The IPU divides in software.
      rows[i] = firstRow + box;
      labels[i] = positions[i] - box * classes;
    }
    return true;
  }
};

// Lays one group out as planes. `valid` has a bit for each real candidate of an image that is still open.
template <class T> class Unpack : public Vertex {
public:
  Unpack();
  Input<Vector<T>> corners;  // [kGroup, 4]
  Input<Vector<float>> keys; // [kGroup]
  Input<Vector<unsigned>> progress;
  Output<Vector<float>> planes; // [kPlanes, kGroup]
  Output<unsigned> valid;

  bool compute() {
    const T *from = corners.begin();
    const float *key = keys.begin();
    float *__restrict to = planes.begin();
    unsigned word = 0;
    for (unsigned i = 0; i < kGroup; ++i) {
      storeBox(boxOf(from + 4 * i), to + i, kGroup);
      word |= unsigned((key[i] > kAbsent) & !hasNaN(from + 4 * i)) << i;
    }
    *valid = progress[kOpen] ? word : 0;
    return true;
  }
};

// Sets a bit of `hits` for each candidate of the block that one of this shard's detections suppresses.
class TestKept : public MultiVertex {
public:
  TestKept();
  Input<Vector<float>> planes;    // [groups, kPlanes, kGroup]
  Input<Vector<unsigned>> labels; // [groups, kGroup]
  Input<Vector<unsigned>> valid;  // [groups]
  Input<Vector<float>> kept;      // [slots, kDetectionFloats]
  Input<Vector<unsigned>> tags;   // [slots, kTags]
  Input<unsigned> held;           // slots in use
  Output<Vector<unsigned>> hits;  // [groups]
  const float threshold;

  bool compute(unsigned worker) {
    for (unsigned group = worker; group < hits.size(); group += numWorkers()) {
      unsigned word = 0;
      if (*held != 0 && valid.begin()[group] != 0) {
        Hits found(planes.begin(), labels.begin(), group);
        const float *box = kept.begin();
        const unsigned *tag = tags.begin();
        for (unsigned left = *held; left > 0; --left, box += kDetectionFloats, tag += kTags)
          found.test(loadBox(box, 1), tag[kLabel], threshold);
        word = found.bits();
      }
      hits.begin()[group] = word;
    }
    return true;
  }
};

// Leaves the candidates of one group that no shard hit.
class Survive : public Vertex {
public:
  Survive();
  Input<Vector<unsigned>> hits; // [shards]
  Input<unsigned> valid;
  Output<unsigned> alive;

  bool compute() {
    unsigned any = 0;
    for (const unsigned word : hits)
      any |= word;
    *alive = *valid & ~any;
    return true;
  }
};

// For each of a few candidates, finds its rivals: the live candidates before it in the block that would suppress
// it, if they are kept.
class FindRivals : public MultiVertex {
public:
  FindRivals();
  Input<Vector<float>> planes;     // up to the last of the candidates
  Input<Vector<unsigned>> labels;  // likewise
  Input<Vector<unsigned>> alive;   // [groups]
  Output<Vector<unsigned>> rivals; // [last - first, groups]
  const unsigned first;
  const unsigned last;
  const float threshold;

  bool compute(unsigned worker) {
    const unsigned groups = alive.size(), *live = alive.begin();
    unsigned *row = rivals.begin();
    for (unsigned candidate = first; candidate < last; ++candidate, row += groups) {
      const unsigned own = candidate / kGroup, bit = candidate % kGroup;
      const unsigned reach = live[own] >> bit & 1 ? own + 1 : 0;
      unsigned group = worker;
      for (; group < reach; group += numWorkers()) {
        Hits found(planes.begin(), labels.begin(), group);
        found.test(loadBox(planes.begin() + own * kPlanes * kGroup + bit, kGroup), labels.begin()[candidate],
                   threshold);
        row[group] = found.bits() & live[group] & (group == own ? (1u << bit) - 1 : ~0u);
      }
      for (; group < groups; group += numWorkers())
        row[group] = 0;
    }
    return true;
  }
};

// Sets a bit for each candidate of one group that has a rival, so that Settle need look at no others.
class FindContested : public Vertex {
public:
  FindContested();
  Input<Vector<unsigned>> rivals; // [kGroup, groups]
  Output<unsigned> contested;

  bool compute() {
    const unsigned groups = rivals.size() / kGroup, *row = rivals.begin();
    unsigned word = 0;
    for (unsigned i = 0; i < kGroup; ++i, row += groups) {
      unsigned any = 0;
      for (unsigned group = 0; group < groups; ++group)
        any |= row[group];
      word |= unsigned(any != 0) << i;
    }
    *contested = word;
    return true;
  }
};

// The only serial step: in score order, keeps each live candidate that has no kept rival. `chosen` may hold more
// than there is room for, and `progress` says how many count.
class Settle : public Vertex {
public:
  Settle();
  Input<Vector<unsigned>> alive;     // [groups]
  Input<Vector<unsigned>> contested; // [groups]
  Input<Vector<unsigned>> rivals;    // [groups * kGroup, groups]
  Input<float> lastKey;
  InOut<Vector<unsigned>> chosen; // [groups]
  InOut<Vector<unsigned>> progress;
  const unsigned limit;

  bool compute() {
    const unsigned groups = alive.size();
    unsigned count = progress[kCount];
    for (unsigned own = 0; own < groups; ++own) {
      chosen[own] = alive[own];
      for (unsigned open = count < limit ? contested[own] : 0; open != 0; open &= open - 1) {
        const unsigned bit = lowestBit(open), *row = &rivals[(own * kGroup + bit) * groups];
        unsigned beaten = 0;
        for (unsigned group = 0; group <= own; ++group)
          beaten |= row[group] & chosen[group];
        chosen[own] &= ~(unsigned(beaten != 0) << bit);
      }
      count += countBits(chosen[own]);
    }
    progress[kBefore] = progress[kCount];
    progress[kCount] = count < limit ? count : limit;
    progress[kOpen] = count < limit && *lastKey > kAbsent;
    return true;
  }
};

template class Unpack<float>;
template class Unpack<half>;

} // namespace nms
