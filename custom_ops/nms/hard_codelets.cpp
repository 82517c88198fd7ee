// The vertices of hard NMS, in the order that a round runs them. hard.cpp and ranking.cpp place them.
#include "hits.hpp"

#include <poplar/HalfFloat.hpp>
#include <poplar/Vertex.hpp>

namespace nms {

using namespace poplar;

namespace {

// How many more candidates hold `need` detections, if the last `seen` held `found`. It is at most `most`.
inline unsigned forecast(unsigned need, unsigned seen, unsigned found, unsigned most) {
  const float ratio = static_cast<float>(seen) / greater(static_cast<float>(found), 0.5f);
  return static_cast<unsigned>(lesser(static_cast<float>(need) * ratio, static_cast<float>(most)));
}

} // namespace

// Puts the sort's two results side by side, so that one lookup finds both.
class Pair : public MultiVertex {
public:
  Pair();
  Input<Vector<unsigned>> keys;
  Input<Vector<unsigned>> positions;
  Output<Vector<unsigned>> entries; // [n, kEntryWords]

  bool compute(unsigned worker) {
    const unsigned share = (keys.size() + numWorkers() - 1) / numWorkers();
    const unsigned begin = fewer(worker * share, keys.size());
    const unsigned *key = keys.begin() + begin, *position = positions.begin() + begin;
    unsigned *__restrict entry = entries.begin() + begin * kEntryWords;
    for (unsigned left = fewer(share, keys.size() - begin); left > 0; --left, entry += kEntryWords) {
      entry[kKey] = *key++;
      entry[kPosition] = *position++;
    }
    return true;
  }
};

// Lists the next candidates that no sweep has struck out: a block of them, or fewer if few detections are missing.
// The list is padded with the last rank that it passed.
class Pick : public Vertex {
public:
  Pick();
  Input<Vector<unsigned>> mask;
  Input<Vector<unsigned>> progress;
  InOut<Vector<unsigned>> scan;
  Output<Vector<unsigned>> ranks;
  const unsigned firstRank;
  const unsigned window;
  const unsigned shift;
  const unsigned limit;

  bool compute() {
    const unsigned wanted = progress[kOpen] ? fewer(ranks.size(), enough() + kGroup) : 0;
    const unsigned first = firstRank, size = ranks.size();
    unsigned *to = ranks.begin(), rank = scan[kCursor], picked = 0;
    scan[kStart] = rank;
    for (const unsigned reach = scan[kReach]; picked < wanted && rank < reach;) {
      const unsigned base = rank >> shift << shift;
      unsigned bits = mask[rank >> shift] & ~lowBits(rank - base);
      for (; bits != 0 && picked < wanted; bits &= bits - 1)
        to[picked++] = first + base + lowestBit(bits);
      rank = bits != 0 ? base + lowestBit(bits) : fewer(base + (1u << shift), window);
    }
    const unsigned unswept = fewer(wanted - picked, window - rank);
    const unsigned last = rank + unswept > 0 ? rank + unswept - 1 : 0;
    for (unsigned i = 0, *rest = to + picked; i < size - picked; ++i)
      rest[i] = first + fewer(rank + i, last);
    scan[kCursor] = rank + unswept;
    scan[kPicked] = picked + unswept;
    return true;
  }

private:
  // The first round hopes that four in five are kept. Later ones ask for twice what the last one's rate calls for.
  unsigned enough() const {
    const unsigned need = limit - progress[kCount];
    return scan[kPicked] == 0 ? need + need / 4
                              : forecast(2 * need, scan[kPicked], progress[kCount] - progress[kBefore], ranks.size());
  }
};

// Splits entries into keys, rows of the batch's boxes, and classes.
class Locate : public Vertex {
public:
  Locate();
  Input<Vector<unsigned>> entries; // [n, kEntryWords]
  Output<Vector<unsigned>> keys;
  Output<Vector<unsigned>> rows;
  Output<Vector<unsigned>> labels;
  const unsigned firstRow;
  const unsigned classes;

  bool compute() {
    const unsigned *entry = entries.begin(), first = firstRow, columns = classes;
    unsigned *__restrict key = keys.begin(), *__restrict row = rows.begin(), *__restrict label = labels.begin();
    for (unsigned left = keys.size(); left > 0; --left, entry += kEntryWords) {
      const unsigned position = entry[kPosition];
      const unsigned box = columns > 1 ? position / columns : position; // The IPU divides in software.
      *key++ = entry[kKey];
      *row++ = first + box;
      *label++ = position - box * columns;
    }
    return true;
  }
};

// Lays one group out as planes. `valid` has a bit for each real candidate among the first `count` of all groups.
template <class T, bool Rotated> class Unpack : public Vertex {
public:
  Unpack();
  Input<Vector<T>> boxes;    // [kGroup, coordinates]
  Input<Vector<float>> keys; // [kGroup]
  Input<unsigned> count;
  Output<Vector<float>> planes; // [planes, kGroup]
  Output<unsigned> valid;
  const unsigned first;
  const bool needsArea;

  bool compute() {
    const T *given = boxes.begin();
    const float *key = keys.begin();
    float *__restrict to = planes.begin();
    const bool withArea = needsArea;
    unsigned word = 0;
    for (unsigned i = 0; i < kGroup; ++i, given += coordinatesOf(Rotated)) {
      Box<Rotated>::of(given).store(to + i, kGroup);
      word |= unsigned((key[i] > kAbsent) & Box<Rotated>::usable(given, withArea)) << i;
    }
    *valid = *count > first ? word & lowBits(*count - first) : 0;
    return true;
  }
};

// Sets a bit of `hits` for each candidate of the block that one of this shard's detections suppresses.
template <bool Rotated> class TestKept : public MultiVertex {
public:
  TestKept();
  Input<Vector<float>> planes;    // [groups, planes, kGroup]
  Input<Vector<unsigned>> labels; // [groups, kGroup]
  Input<Vector<unsigned>> valid;  // [groups]
  Input<Vector<float>> kept;      // [slots, detectionFloats]
  Input<Vector<unsigned>> tags;   // [slots, kTags]
  Input<unsigned> held;           // slots in use
  Output<Vector<unsigned>> hits;  // [groups]
  const float threshold;

  bool compute(unsigned worker) {
    for (unsigned group = worker; group < hits.size(); group += numWorkers()) {
      unsigned word = 0;
      if (*held != 0 && valid.begin()[group] != 0) {
        Hits<Rotated> found(planes.begin(), labels.begin(), group, valid.begin()[group], Tested::kBetter);
        const float *box = kept.begin() + offerFloats(Rotated);
        const unsigned *tag = tags.begin();
        for (unsigned slot = 0, slots = *held; slot < slots; ++slot)
          found.test(Box<Rotated>::load(box + slot * detectionFloats(Rotated), 1), tag[slot * kTags + kLabel],
                     threshold);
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
// it, if they are kept. Only a live candidate's row is written, and only as far as its own group.
template <bool Rotated> class FindRivals : public MultiVertex {
public:
  FindRivals();
  Input<Vector<float>> planes;    // up to the last of the candidates
  Input<Vector<unsigned>> labels; // likewise
  Input<Vector<unsigned>> alive;  // [groups]
  InOut<Vector<unsigned>> rivals; // [last - first, groups]
  const unsigned first;
  const unsigned last;
  const float threshold;

  bool compute(unsigned worker) {
    const unsigned groups = alive.size(), *live = alive.begin();
    unsigned *row = rivals.begin();
    for (unsigned candidate = first; candidate < last; ++candidate, row += groups) {
      const unsigned own = candidate / kGroup, bit = candidate % kGroup;
      if (worker > own || (live[own] >> bit & 1) == 0)
        continue;
      const auto box = Box<Rotated>::load(planes.begin() + own * planesOf(Rotated) * kGroup + bit, kGroup);
      for (unsigned group = worker; group <= own; group += numWorkers()) {
        const unsigned earlier = live[group] & (group == own ? lowBits(bit) : ~0u);
        Hits<Rotated> found(planes.begin(), labels.begin(), group, earlier, Tested::kWorse);
        found.test(box, labels.begin()[candidate], threshold);
        row[group] = found.bits();
      }
    }
    return true;
  }
};

// Sets a bit for each candidate of one group that has a rival, so that Settle need look at no others.
class FindContested : public Vertex {
public:
  FindContested();
  Input<Vector<unsigned>> rivals; // [kGroup, groups]
  Input<unsigned> alive;
  Output<unsigned> contested;
  const unsigned own;

  bool compute() {
    const unsigned groups = rivals.size() / kGroup;
    unsigned word = 0;
    for (unsigned left = *alive; left != 0; left &= left - 1) {
      const unsigned *row = rivals.begin() + lowestBit(left) * groups;
      unsigned any = 0;
      for (unsigned group = 0; group <= own; ++group)
        any |= row[group];
      word |= unsigned(any != 0) << lowestBit(left);
    }
    *contested = word;
    return true;
  }
};

// The only serial step: in score order, keeps each live candidate that has no kept rival. `chosen` may hold more
// than there is room for, and `progress` says how many count. It also plans the sweep that follows, if any.
class Settle : public Vertex {
public:
  Settle();
  Input<Vector<unsigned>> alive;     // [groups]
  Input<Vector<unsigned>> contested; // [groups]
  Input<Vector<unsigned>> rivals;    // [groups * kGroup, groups]
  Input<float> lastKey;
  InOut<Vector<unsigned>> chosen; // [groups]
  InOut<Vector<unsigned>> progress;
  InOut<Vector<unsigned>> scan;
  const unsigned limit;
  const unsigned window;
  const unsigned chunk; // 0 if the program has no sweep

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
    progress[kOpen] = progress[kOpen] && count < limit && *lastKey > kAbsent;
    scan[kWish] = progress[kOpen] && scan[kCursor] < window ? kAnotherRound + planSweep() : 0;
    return true;
  }

private:
  // Returns its wishes. A sweep pays when most of the block was suppressed and, at that rate, blocks are still to
  // come. It looks only as far ahead as the missing detections are likely to lie.
  unsigned planSweep() {
    const unsigned count = progress[kCount], found = count - progress[kBefore], need = limit - count;
    const unsigned cursor = scan[kCursor], rest = window - cursor, block = alive.size() * kGroup;
    const unsigned passed = cursor - scan[kStart];
    const unsigned coming = forecast(need, scan[kPicked], found, rest);
    if (chunk == 0 || 2 * found > scan[kPicked] || coming <= 2 * block)
      return 0;
    const unsigned ahead = forecast(need, passed, found, rest);
    scan[kOldReach] = scan[kReach];
    scan[kOldSwept] = scan[kSwept];
    scan[kSwept] = count;
    if (cursor + ahead > scan[kReach])
      scan[kReach] = fewer(window, (cursor + 2 * ahead + kGroup - 1) / kGroup * kGroup);
    else if (count == scan[kOldSwept])
      return 0;
    // Candidates that have just come within reach have met no detection yet.
    scan[kFirstChunk] = scan[kReach] > scan[kOldReach] ? 0 : scan[kOldSwept] / chunk;
    const unsigned passes = count == 0 ? 1 : (count - 1) / chunk + 1 - scan[kFirstChunk];
    const unsigned unswept = fewer(coming, forecast(rest, scan[kPicked], passed, rest));
    return passes * kEachPass + (crowded(found) && unswept > 3 * block ? unsigned{kScouting} : 0);
  }

  // Whether the block's candidates mostly lost to each other, as those of the next blocks will if nothing is done.
  bool crowded(unsigned found) const {
    unsigned survivors = 0;
    for (const unsigned word : alive)
      survivors += countBits(word);
    return 8 * found < survivors;
  }
};

// Joins the images' wishes into what the program does next. A window's boxes are fetched for its first sweep.
class Steer : public Vertex {
public:
  Steer();
  Input<Vector<unsigned>> wishes; // [batch]
  InOut<unsigned> fetched;
  Output<Vector<unsigned>> passes;
  Output<bool> running;
  Output<bool> sweeping;
  Output<bool> fetching;
  Output<bool> scouting;

  bool compute() {
    unsigned most = 0, any = 0;
    for (const unsigned wish : wishes) {
      most = wish > most ? wish : most;
      any |= wish;
    }
    passes[kPass] = 0;
    passes[kPassCount] = most / kEachPass;
    *running = (any & kAnotherRound) != 0;
    *sweeping = most >= kEachPass;
    *scouting = (any & kScouting) != 0;
    *fetching = *fetched == 0;
    *fetched |= most >= kEachPass;
    return true;
  }
};

NMS_FOR_EACH_BOX(Unpack);
template class TestKept<false>;
template class TestKept<true>;
template class FindRivals<false>;
template class FindRivals<true>;

} // namespace nms
