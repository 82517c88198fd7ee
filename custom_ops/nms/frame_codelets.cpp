// The vertices that hard and soft NMS share. frame.cpp places them.
#include "boxes.hpp"

#include <poplar/HalfFloat.hpp>
#include <poplar/Vertex.hpp>

namespace nms {

using namespace poplar;

namespace {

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

template class MakeKeys<float>;
template class MakeKeys<half>;
template class Append<float>;
template class Append<half>;
template class Report<float>;
template class Report<half>;

} // namespace nms
