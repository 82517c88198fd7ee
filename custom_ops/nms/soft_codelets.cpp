// The vertices of soft-NMS. soft.cpp places them.
#include "boxes.hpp"

#include <cmath>
#include <poplar/HalfFloat.hpp>
#include <poplar/Vertex.hpp>

namespace nms {

using namespace poplar;

// For a holder of some boxes: removes the last winner, multiplies the keys of its class by
// exp(-IoU^2 / sigma), and offers the best that is left. Column c of box i has the class labels[i] + c.
template <class T, bool Rotated> class Decay : public Vertex {
public:
  Decay();
  Input<Vector<T>> boxes;         // [n, kCoordinates]
  Input<Vector<unsigned>> labels; // [n]
  Input<Vector<float>> winner;    // [offerFloats]
  Input<Vector<unsigned>> winnerTags;
  Input<Vector<unsigned>> progress;
  InOut<Vector<float>> keys;  // [n, classes]
  InOut<Vector<float>> offer; // [offerFloats]
  InOut<Vector<unsigned>> offerTags;
  const unsigned firstRow;
  const unsigned classes;
  const float sigma;
  const float floor;
  const bool needsArea;

  bool compute() {
    if (progress[kOpen] && (progress[kCount] == 0 || decay()))
      findBest();
    return true;
  }

private:
  enum : unsigned { kCoordinates = coordinatesOf(Rotated) };

  // Returns whether the offer is out of date. A negative key rises as it decays, and may overtake it.
  bool decay() {
    const auto won = Box<Rotated>::of(&winner[kGiven]);
    const unsigned wonBox = winnerTags[kRow] - firstRow, wonLabel = winnerTags[kLabel], *label = labels.begin();
    const T *given = boxes.begin();
    const float offered = offer[0];
    float *row = keys.begin();
    bool stale = false;
    for (unsigned i = 0, count = labels.size(); i < count; ++i, row += classes, given += kCoordinates) {
      const unsigned column = wonLabel - label[i];
      if (column >= classes || row[column] == kAbsent)
        continue;
      const float overlap = iou(won, Box<Rotated>::of(given));
      if (i == wonBox || overlap > 0.0f) {
        const float decayed = row[column] * std::exp(-(overlap * overlap) / sigma);
        stale |= row[column] == offered || decayed >= offered;
        row[column] = i != wonBox && decayed > floor ? decayed : kAbsent;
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
        if (*key > best && Box<Rotated>::usable(&boxes[kCoordinates * i], needsArea)) {
          best = *key;
          bestBox = i;
          bestColumn = column;
        }
      }
    }
    offer[0] = best;
    for (unsigned c = 0; c < kCoordinates; ++c)
      offer[kGiven + c] = boxes[kCoordinates * bestBox + c];
    offerTags[kRow] = firstRow + bestBox;
    offerTags[kLabel] = labels[bestBox] + bestColumn;
  }
};

// Takes the best offer. Holders are in index order, so the first of equals wins.
class Choose : public Vertex {
public:
  Choose();
  Input<Vector<float>> offers;       // [holders, offerFloats]
  Input<Vector<unsigned>> offerTags; // [holders, kTags]
  Output<Vector<float>> winner;
  Output<Vector<unsigned>> winnerTags;
  InOut<Vector<unsigned>> progress;
  const unsigned limit;

  bool compute() {
    const unsigned floats = winner.size();
    unsigned best = 0;
    for (unsigned holder = 1; holder * floats < offers.size(); ++holder)
      if (offers[holder * floats] > offers[best * floats])
        best = holder;
    for (unsigned i = 0; i < floats; ++i)
      winner[i] = offers[best * floats + i];
    for (unsigned i = 0; i < kTags; ++i)
      winnerTags[i] = offerTags[best * kTags + i];
    const bool found = progress[kOpen] && offers[best * floats] > kAbsent;
    progress[kBefore] = progress[kCount];
    progress[kCount] += found;
    progress[kOpen] = found && progress[kCount] < limit;
    return true;
  }
};

NMS_FOR_EACH_BOX(Decay);

} // namespace nms
