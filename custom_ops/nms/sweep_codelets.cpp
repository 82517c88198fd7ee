// The vertices of a sweep, in the order that it runs them. sweep.cpp places them.
#include "hits.hpp"

#include <poplar/HalfFloat.hpp>
#include <poplar/Vertex.hpp>

namespace nms {

using namespace poplar;

namespace {

// Whether the word of the mask that starts at `rank` has candidates to come that the last sweep reached.
inline bool inReach(const unsigned *scan, unsigned rank, unsigned shift) {
  return rank + (1u << shift) > scan[kCursor] && rank < scan[kReach];
}

} // namespace

class Number : public Vertex {
public:
  Number();
  Output<Vector<unsigned>> ranks;
  const unsigned first;

  bool compute() {
    unsigned next = first;
    for (unsigned &rank : ranks)
      rank = next++;
    return true;
  }
};

// Copies out this shard's part of the chunk of detections that a pass sweeps with. Empty slots get an absent key.
template <bool Rotated> class Offer : public Vertex {
public:
  Offer();
  Input<Vector<float>> kept;
  Input<Vector<unsigned>> tags;
  Input<unsigned> held;
  Input<unsigned> firstChunk;
  Input<unsigned> pass;
  Output<Vector<float>> keys;
  Output<Vector<float>> boxes;
  Output<Vector<unsigned>> labels;

  bool compute() {
    for (unsigned i = 0, slot = (*firstChunk + *pass) * keys.size(); i < keys.size(); ++i, ++slot) {
      const bool used = slot < *held;
      keys[i] = used ? 0.0f : kAbsent;
      labels[i] = used ? tags[slot * kTags + kLabel] : 0;
      for (unsigned c = 0; c < coordinatesOf(Rotated); ++c)
        boxes[i * coordinatesOf(Rotated) + c] = used ? kept[slot * detectionFloats(Rotated) + kGiven + c] : 0.0f;
    }
    return true;
  }
};

class CountPass : public Vertex {
public:
  CountPass();
  InOut<Vector<unsigned>> passes;
  Output<bool> sweeping;
  Output<bool> fetching;

  bool compute() {
    *sweeping = ++passes[kPass] < passes[kPassCount];
    *fetching = false;
    return true;
  }
};

// Clears the mask's bit for each of some consecutive candidates that is not real, or that a detection of this pass
// suppresses.
template <class T, bool Rotated> class Strike : public MultiVertex {
public:
  Strike();
  Input<Vector<float>> keys;
  Input<Vector<T>> boxes;
  Input<Vector<unsigned>> labels;
  Input<Vector<float>> planes;         // of the detections, [groups, planes, kGroup]
  Input<Vector<unsigned>> planeLabels; // [groups, kGroup]
  Input<Vector<unsigned>> valid;       // [groups]
  Input<Vector<unsigned>> scan;
  Input<unsigned> nextPass;
  InOut<Vector<unsigned>> mask;
  const unsigned first; // the rank of keys[0]
  const unsigned shift;
  const unsigned chunk;
  const float threshold;
  const bool needsArea;

  bool compute(unsigned worker) {
    const unsigned pass = *nextPass - 1, width = 1u << shift;
    if (pass >= scan[kWish] / kEachPass || first >= scan[kReach])
      return true;
    const unsigned base = (scan[kFirstChunk] + pass) * chunk;
    const unsigned groups = fewer(valid.size(), (scan[kSwept] - base + kGroup - 1) / kGroup);
    const unsigned met = scan[kOldSwept] > base ? (scan[kOldSwept] - base) / kGroup : 0;
    for (unsigned word = worker; word < mask.size(); word += numWorkers()) {
      const unsigned begin = word << shift, rank = first + begin;
      if (!inReach(scan.begin(), rank, shift))
        continue;
      const bool fresh = rank >= scan[kOldReach];
      unsigned bits = fresh && pass == 0 ? lowBits(fewer(width, keys.size() - begin)) : mask[word];
      for (unsigned left = fresh || met < groups ? bits : 0; left != 0; left &= left - 1)
        bits ^= unsigned(struck(begin + lowestBit(left), fresh ? 0 : met, groups)) << lowestBit(left);
      mask[word] = bits;
    }
    return true;
  }

private:
  bool struck(unsigned i, unsigned group, unsigned groups) const {
    const T *given = boxes.begin() + i * coordinatesOf(Rotated);
    if (keys[i] == kAbsent || !Box<Rotated>::usable(given, needsArea))
      return true;
    const auto box = Box<Rotated>::of(given);
    for (const unsigned label = labels[i]; group < groups; ++group) {
      Hits<Rotated> found(planes.begin(), planeLabels.begin(), group, valid.begin()[group], Tested::kWorse);
      found.test(box, label, threshold);
      if (found.bits() != 0)
        return true;
    }
    return false;
  }
};

// Sends scouts to candidates at even steps through those that the sweep left.
class Spread : public Vertex {
public:
  Spread();
  Input<Vector<unsigned>> mask;
  Input<Vector<unsigned>> scan;
  Output<Vector<unsigned>> ranks; // [kScouts]
  Output<unsigned> count;
  const unsigned firstRank;
  const unsigned shift;

  bool compute() {
    const unsigned begin = scan[kCursor] >> shift;
    const unsigned end = scan[kWish] & kScouting ? (scan[kReach] + (1u << shift) - 1) >> shift : begin;
    unsigned left = 0, sent = 0;
    for (unsigned word = begin; word < end; ++word)
      left += countBits(mask[word]);
    const unsigned step = (left + kScouts - 1) / kScouts;
    for (unsigned word = begin, skip = 0; word < end; skip -= countBits(mask[word++]))
      for (; skip < countBits(mask[word]); skip += step)
        ranks[sent++] = firstRank + (word << shift) + selectBit(&mask[word], skip);
    *count = sent;
    while (sent < kScouts)
      ranks[sent++] = firstRank;
    return true;
  }
};

// For each scout, finds the best of this sweeper's candidates that would suppress it. A worker has a group of scouts.
template <class T, bool Rotated> class Look : public MultiVertex {
public:
  Look();
  Input<Vector<T>> boxes;
  Input<Vector<unsigned>> labels;
  Input<Vector<unsigned>> mask;
  Input<Vector<unsigned>> scan;
  Input<Vector<float>> planes; // of the scouts
  Input<Vector<unsigned>> planeLabels;
  Input<Vector<unsigned>> valid;
  Input<Vector<unsigned>> ranks;
  Output<Vector<unsigned>> rivals; // [kScouts]: ranks, or kNoRank
  const unsigned firstRank;
  const unsigned first;
  const unsigned shift;
  const float threshold;

  bool compute(unsigned worker) {
    for (unsigned group = worker; group < valid.size(); group += numWorkers()) {
      unsigned *rival = rivals.begin() + group * kGroup, open = 0;
      const unsigned *rank = ranks.begin() + group * kGroup, own = firstRank + first;
      for (unsigned i = 0; i < kGroup; ++i) {
        open |= unsigned(rank[i] > own) << i;
        rival[i] = kNoRank;
      }
      open &= valid[group];
      for (unsigned word = 0; word < mask.size() && open != 0; ++word) {
        const unsigned begin = word << shift;
        for (unsigned left = inReach(scan.begin(), first + begin, shift) ? mask[word] : 0; left != 0;
             left &= left - 1) {
          const unsigned i = begin + lowestBit(left);
          Hits<Rotated> found(planes.begin(), planeLabels.begin(), group, open, Tested::kBetter);
          found.test(Box<Rotated>::of(boxes.begin() + i * coordinatesOf(Rotated)), labels[i], threshold);
          const unsigned met = found.bits();
          for (unsigned each = met; each != 0; each &= each - 1)
            rival[lowestBit(each)] = own + i;
          open &= ~met;
        }
      }
    }
    return true;
  }
};

// Moves a few scouts to their best rivals. `sure` is the rank in its window of one that has none, or else kNoRank.
class Climb : public Vertex {
public:
  Climb();
  Input<Vector<unsigned>> rivals; // [sweepers, scouts]
  InOut<Vector<unsigned>> ranks;
  Output<Vector<unsigned>> sure;
  const unsigned firstRank;

  bool compute() {
    const unsigned *rival = rivals.begin(), scouts = ranks.size(), size = rivals.size();
    for (unsigned scout = 0; scout < scouts; ++scout) {
      unsigned best = ranks[scout];
      for (unsigned i = scout; i < size; i += scouts)
        best = fewer(best, rival[i]);
      sure[scout] = best == ranks[scout] ? best - firstRank : kNoRank;
      ranks[scout] = best;
    }
    return true;
  }
};

// Clears the mask's bit for each candidate that a sure scout with a better score suppresses.
template <class T, bool Rotated> class Prune : public MultiVertex {
public:
  Prune();
  Input<Vector<T>> boxes;
  Input<Vector<unsigned>> labels;
  Input<Vector<unsigned>> scan;
  Input<Vector<float>> planes; // of the scouts
  Input<Vector<unsigned>> planeLabels;
  Input<Vector<unsigned>> valid;
  Input<Vector<unsigned>> sure;
  InOut<Vector<unsigned>> mask;
  const unsigned first;
  const unsigned shift;
  const float threshold;

  bool compute(unsigned worker) {
    for (unsigned word = worker; word < mask.size() && valid[0] != 0; word += numWorkers()) {
      const unsigned begin = word << shift;
      for (unsigned left = inReach(scan.begin(), first + begin, shift) ? mask[word] : 0; left != 0; left &= left - 1)
        mask[word] ^= unsigned(lost(begin + lowestBit(left))) << lowestBit(left);
    }
    return true;
  }

private:
  bool lost(unsigned i) const {
    const auto box = Box<Rotated>::of(boxes.begin() + i * coordinatesOf(Rotated));
    for (unsigned group = 0; group < valid.size(); ++group) {
      Hits<Rotated> found(planes.begin(), planeLabels.begin(), group, valid[group], Tested::kWorse);
      found.test(box, labels[i], threshold);
      for (unsigned met = found.bits(); met != 0; met &= met - 1)
        if (sure[group * kGroup + lowestBit(met)] < first + i)
          return true;
    }
    return false;
  }
};

template class Offer<false>;
template class Offer<true>;
NMS_FOR_EACH_BOX(Strike);
NMS_FOR_EACH_BOX(Look);
NMS_FOR_EACH_BOX(Prune);

} // namespace nms
