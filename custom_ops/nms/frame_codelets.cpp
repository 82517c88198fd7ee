// The vertices that hard and soft NMS share. frame.cpp places them.
#include "boxes.hpp"

#include <poplar/HalfFloat.hpp>
#include <poplar/Vertex.hpp>

namespace nms {

using namespace poplar;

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
template <class T, bool Rotated> class Append : public Vertex {
public:
  Append();
  Input<Vector<unsigned>> chosen; // a bit for each candidate
  Input<Vector<unsigned>> progress;
  Input<Vector<float>> keys;
  Input<Vector<T>> boxes;
  Input<Vector<unsigned>> rows;
  Input<Vector<unsigned>> labels;
  InOut<Vector<float>> kept;    // [slots, detectionFloats]
  InOut<Vector<unsigned>> tags; // [slots, kTags]
  InOut<unsigned> held;
  const unsigned shard;
  const unsigned shards;

  bool compute() {
    for (unsigned slot = *held; slot * shards + shard < progress[kCount]; *held = ++slot) {
      const unsigned i = selectBit(chosen.begin(), slot * shards + shard - progress[kBefore]);
      float *detection = &kept[slot * detectionFloats(Rotated)];
      const T *given = &boxes[coordinatesOf(Rotated) * i];
      Box<Rotated>::of(given).store(detection + offerFloats(Rotated), 1);
      detection[kScore] = keys[i];
      for (unsigned c = 0; c < coordinatesOf(Rotated); ++c)
        detection[kGiven + c] = given[c];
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
template <class T, bool Rotated> class Report : public Vertex {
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
      const float *detection = &kept[slot * detectionFloats(Rotated)];
      indices[slot] = used ? static_cast<int>(tags[slot * kTags + kRow] - firstRow) : -1;
      classes[slot] = used ? tags[slot * kTags + kLabel] : 0x7fffffffu;
      scores[slot] = static_cast<T>(used ? detection[kScore] : 0.0f);
      for (unsigned c = 0; c < coordinatesOf(Rotated); ++c)
        boxes[coordinatesOf(Rotated) * slot + c] = static_cast<T>(used ? detection[kGiven + c] : 0.0f);
    }
    return true;
  }
};

template class MakeKeys<float>;
template class MakeKeys<half>;
NMS_FOR_EACH_BOX(Append);
NMS_FOR_EACH_BOX(Report);

} // namespace nms
