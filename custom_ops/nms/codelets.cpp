// The vertices of NMS. program.cpp places them, and docs/nms.md describes the algorithm.
#include "layout.hpp"

#include <cmath>
#include <poplar/HalfFloat.hpp>
#include <poplar/Vertex.hpp>

namespace nms {

using poplar::InOut;
using poplar::Input;
using poplar::MultiVertex;
using poplar::Output;
using poplar::Vector;
using poplar::Vertex;

namespace {

inline float lesser(float a, float b) { return a < b ? a : b; }
inline float greater(float a, float b) { return a > b ? a : b; }

// Always float: a 256 x 256 box already overflows half.
struct Box {
  float x1, y1, x2, y2, area;
};

template <class T> bool hasNaN(const T *corners) {
  const float a = corners[0], b = corners[1], c = corners[2], d = corners[3];
  return (a != a) | (b != b) | (c != c) | (d != d);
}

// Takes corners in either order. A box without area intersects nothing, so its IoU is 0 whatever area it is
// given; giving it 1 keeps 0 / 0 from trapping when floating-point checks are on.
template <class T> Box boxOf(const T *corners) {
  const float a = corners[0], b = corners[1], c = corners[2], d = corners[3];
  const float x1 = lesser(a, c), y1 = lesser(b, d), x2 = greater(a, c), y2 = greater(b, d);
  const float area = (x2 - x1) * (y2 - y1);
  return {x1, y1, x2, y2, area > 0.0f ? area : 1.0f};
}

inline Box loadBox(const float *from, unsigned stride) {
  return {from[kX1 * stride], from[kY1 * stride], from[kX2 * stride], from[kY2 * stride], from[kArea * stride]};
}

inline void storeBox(const Box &box, float *to, unsigned stride) {
  to[kX1 * stride] = box.x1;
  to[kY1 * stride] = box.y1;
  to[kX2 * stride] = box.x2;
  to[kY2 * stride] = box.y2;
  to[kArea * stride] = box.area;
}

// Divides, rather than comparing against threshold * union, so that it rounds as ONNX Runtime and torchvision do.
inline float iou(const Box &a, const Box &b) {
  const float left = greater(a.x1, b.x1), top = greater(a.y1, b.y1);
  const float width = greater(lesser(a.x2, b.x2), left) - left;
  const float height = greater(lesser(a.y2, b.y2), top) - top;
  const float intersection = width * height;
  return intersection / (a.area + b.area - intersection);
}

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

inline unsigned countBits(unsigned word) { return __builtin_popcount(word); }
inline unsigned lowestBit(unsigned word) { return __builtin_ctz(word); }

// The position of the set bit that has `skip` set bits before it.
inline unsigned selectBit(const unsigned *words, unsigned skip) {
  unsigned w = 0;
  for (; countBits(words[w]) <= skip; ++w)
    skip -= countBits(words[w]);
  unsigned position = 0;
  for (unsigned width = kGroup / 2; width > 0; width /= 2) {
    const unsigned below = countBits(words[w] >> position & ((1u << width) - 1));
    const unsigned past = below <= skip;
    skip -= past * below;
    position += past * width;
  }
  return w * kGroup + position;
}

} // namespace

// Turns scores into sort keys. NaN and whatever is not above `floor` become kAbsent, and -0 becomes 0.
template <class T> class MakeKeys : public MultiVertex {
public:
  MakeKeys();
  Input<Vector<T>> scores;
  Output<Vector<float>> keys;
  const float floor;

  bool compute(unsigned worker) {
    const unsigned share = (scores.size() + numWorkers() - 1) / numWorkers();
    const unsigned end = (worker + 1) * share < scores.size() ? (worker + 1) * share : scores.size();
    const T *from = scores.begin();
    float *to = keys.begin();
    const float lowest = floor;
    for (unsigned i = worker * share; i < end; ++i) {
      const float score = static_cast<float>(from[i]) + 0.0f;
      to[i] = score > lowest ? score : kAbsent;
    }
    return true;
  }
};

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

// Detections are dealt to the shards in turn. Takes this shard's from those just chosen.
template <class T> class Append : public Vertex {
public:
  Append();
  Input<Vector<unsigned>> chosen; // a bit for each candidate
  Input<Vector<unsigned>> progress;
  Input<Vector<float>> keys;
  Input<Vector<T>> corners;
  Input<Vector<unsigned>> rows;
  Input<Vector<unsigned>> labels;
  InOut<Vector<float>> kept;    // [slots, kDetectionFloats]
  InOut<Vector<unsigned>> tags; // [slots, kTags]
  InOut<unsigned> held;
  const unsigned shard;
  const unsigned shards;

  bool compute() {
    for (unsigned slot = *held; slot * shards + shard < progress[kCount]; *held = ++slot) {
      const unsigned i = selectBit(chosen.begin(), slot * shards + shard - progress[kBefore]);
      float *detection = &kept[slot * kDetectionFloats];
      storeBox(boxOf(&corners[4 * i]), detection, 1);
      detection[kScore] = keys[i];
      for (unsigned c = 0; c < 4; ++c)
        detection[kCorners + c] = corners[4 * i + c];
      tags[slot * kTags + kRow] = rows[i];
      tags[slot * kTags + kLabel] = labels[i];
    }
    return true;
  }
};

// Counts a round, and goes on while there are more and any image is open.
class Advance : public Vertex {
public:
  Advance();
  Input<Vector<unsigned>> open; // [batch]
  InOut<unsigned> round;
  Output<bool> running;
  const unsigned rounds;

  bool compute() {
    unsigned any = 0;
    for (const unsigned flag : open)
      any |= flag;
    *round += 1;
    *running = any != 0 && *round < rounds;
    return true;
  }
};

// Writes out one shard's detections, and padding for its empty slots.
template <class T> class Report : public Vertex {
public:
  Report();
  Input<Vector<float>> kept;
  Input<Vector<unsigned>> tags;
  Input<unsigned> held;
  Output<Vector<int>> indices;
  Output<Vector<T>> scores;
  Output<Vector<T>> boxes;
  Output<Vector<unsigned>> classes;
  const unsigned firstRow;

  bool compute() {
    for (unsigned slot = 0; slot < indices.size(); ++slot) {
      const bool used = slot < *held;
      const float *detection = &kept[slot * kDetectionFloats];
      indices[slot] = used ? static_cast<int>(tags[slot * kTags + kRow] - firstRow) : -1;
      classes[slot] = used ? tags[slot * kTags + kLabel] : 0x7fffffffu;
      scores[slot] = static_cast<T>(used ? detection[kScore] : 0.0f);
      for (unsigned c = 0; c < 4; ++c)
        boxes[4 * slot + c] = static_cast<T>(used ? detection[kCorners + c] : 0.0f);
    }
    return true;
  }
};

// Soft-NMS, for a holder of some boxes: removes the last winner, multiplies the keys of its class by
// exp(-IoU^2 / sigma), and offers the best that is left. Column c of box i has the class labels[i] + c.
template <class T> class Decay : public Vertex {
public:
  Decay();
  Input<Vector<T>> corners;       // [n, 4]
  Input<Vector<unsigned>> labels; // [n]
  Input<Vector<float>> winner;    // [kOfferFloats]
  Input<Vector<unsigned>> winnerTags;
  Input<Vector<unsigned>> progress;
  InOut<Vector<float>> keys;          // [n, classes]
  InOut<Vector<float>> offer;         // [kOfferFloats]
  InOut<Vector<unsigned>> offerTags;
  const unsigned firstRow;
  const unsigned classes;
  const float sigma;
  const float floor;

  bool compute() {
    if (progress[kOpen] && (progress[kCount] == 0 || decay()))
      findBest();
    return true;
  }

private:
  // Returns whether the offer is out of date. A negative key rises as it decays, and may overtake it.
  bool decay() {
    const Box won = boxOf(&winner[1]);
    bool stale = false;
    for (unsigned i = 0; i < labels.size(); ++i) {
      const unsigned column = winnerTags[kLabel] - labels[i];
      if (column >= classes || keys[i * classes + column] == kAbsent)
        continue;
      const bool isWinner = firstRow + i == winnerTags[kRow];
      const float overlap = iou(won, boxOf(&corners[4 * i]));
      if (isWinner || overlap > 0.0f) {
        float &key = keys[i * classes + column];
        const float decayed = key * std::exp(-(overlap * overlap) / sigma);
        stale |= key == offer[0] || decayed >= offer[0];
        key = !isWinner && decayed > floor ? decayed : kAbsent;
      }
    }
    return stale;
  }

  void findBest() {
    float best = kAbsent;
    unsigned bestBox = 0, bestColumn = 0;
    const float *key = keys.begin();
    for (unsigned i = 0; i < labels.size(); ++i) {
      for (unsigned column = 0; column < classes; ++column, ++key) {
        if (*key > best && !hasNaN(&corners[4 * i])) {
          best = *key;
          bestBox = i;
          bestColumn = column;
        }
      }
    }
    offer[0] = best;
    for (unsigned c = 0; c < 4; ++c)
      offer[1 + c] = corners[4 * bestBox + c];
    offerTags[kRow] = firstRow + bestBox;
    offerTags[kLabel] = labels[bestBox] + bestColumn;
  }
};

// Soft-NMS: takes the best offer. Holders are in index order, so the first of equals wins.
class Choose : public Vertex {
public:
  Choose();
  Input<Vector<float>> offers;       // [holders, kOfferFloats]
  Input<Vector<unsigned>> offerTags; // [holders, kTags]
  Output<Vector<float>> winner;
  Output<Vector<unsigned>> winnerTags;
  InOut<Vector<unsigned>> progress;
  const unsigned limit;

  bool compute() {
    unsigned best = 0;
    for (unsigned holder = 1; holder * kOfferFloats < offers.size(); ++holder)
      if (offers[holder * kOfferFloats] > offers[best * kOfferFloats])
        best = holder;
    for (unsigned i = 0; i < kOfferFloats; ++i)
      winner[i] = offers[best * kOfferFloats + i];
    for (unsigned i = 0; i < kTags; ++i)
      winnerTags[i] = offerTags[best * kTags + i];
    const bool found = progress[kOpen] && offers[best * kOfferFloats] > kAbsent;
    progress[kBefore] = progress[kCount];
    progress[kCount] += found;
    progress[kOpen] = found && progress[kCount] < limit;
    return true;
  }
};

template class MakeKeys<float>;
template class MakeKeys<half>;
template class Unpack<float>;
template class Unpack<half>;
template class Append<float>;
template class Append<half>;
template class Report<float>;
template class Report<half>;
template class Decay<float>;
template class Decay<half>;

} // namespace nms
