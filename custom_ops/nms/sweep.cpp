#include "sweep.hpp"

#include <algorithm>

namespace nms {
namespace {

using poplar::FLOAT;
using poplar::UNSIGNED_INT;
using poplar::program::If;

// Every sweeper holds a copy of a pass's detections, 24 bytes each.
constexpr size_t kChunk = 512;
// Pick reads the whole mask, on one tile.
constexpr size_t kMostWords = 4096;
// A scout needs a step to reach the best box of its crowd, and one to see that nothing beats it there.
constexpr unsigned kClimbs = 2;
// A vertex that moves scouts reads a word for each from every sweeper.
constexpr size_t kScoutsEach = 4;

// Short words spread a small window over more workers.
size_t chooseShift(const Frame &f, size_t window) {
  const size_t words = std::min(kMostWords, f.tilesPerImage * f.graph.getTarget().getNumWorkerContexts());
  return window <= 8 * words ? 3 : window <= 16 * words ? 4 : 5;
}

size_t chooseWordsEach(const Frame &f, size_t words) {
  return std::max<size_t>(f.graph.getTarget().getNumWorkerContexts(), ceilDiv(words, f.tilesPerImage));
}

} // namespace

Sweep::Sweep(Frame &frame, Ranking &ranking, const Tensor &scan, bool wanted)
    : shift(chooseShift(frame, ranking.window)),
      chunk(frame.shards * std::min(frame.slots, std::max<size_t>(1, kChunk / frame.shards))), f(frame),
      ranking(ranking), scan(scan), words(ceilDiv(ranking.window, size_t{1} << shift)),
      wordsEach(chooseWordsEach(f, words)), sweepers(ceilDiv(words, wordsEach)) {
  // Pick reads no word that a sweep has not written, so without sweeps any will do.
  mask = wanted ? f.scratch(UNSIGNED_INT, {f.batch, words}, "mask") : f.constant(UNSIGNED_INT, f.batch, 0).expand({1});
}

void Sweep::grow(Sequence &round, const Control &control) {
  Sequence pass;
  pass.add(If(control.fetching, fetchWindow(), Sequence()));
  pass.add(strike(control));
  round.add(poplar::program::RepeatWhileTrue(Sequence(), control.sweeping, pass));
  round.add(If(control.scouting, scout(), Sequence()));
}

poplar::Interval Sweep::ranksOf(size_t sweeper) const {
  return {sweeper * wordsEach << shift, std::min(ranking.window, (sweeper + 1) * wordsEach << shift)};
}

VertexRef Sweep::placeSweeper(ComputeSet computeSet, const std::string &codelet, size_t image, size_t sweeper,
                              size_t tests, Edges remote, Edges local) {
  const poplar::Interval own = ranksOf(sweeper);
  remote.insert(
      remote.end(),
      {{"boxes", ahead.boxes[image].slice(own)}, {"labels", ahead.labels[image].slice(own)}, {"scan", scan[image]}});
  local.emplace_back("mask", mask[image].slice(sweeper * wordsEach, std::min(words, (sweeper + 1) * wordsEach)));
  const auto vertex = f.place(computeSet, f.shaped(codelet, ahead.boxes.elementType()), f.groupTile(image, sweeper),
                              own.size() * (f.boxCycles + tests * (4 + f.pairCycles)), remote, local);
  f.set(vertex, "first", own.begin());
  f.set(vertex, "shift", shift);
  f.graph.setInitialValue(vertex["threshold"], f.params.threshold);
  return vertex;
}

Sequence Sweep::fetchWindow() {
  Sequence sequence;
  const Tensor ranks = f.variable(UNSIGNED_INT, {f.batch, ranking.window}, "windowRanks");
  const ComputeSet computeSet = f.step(sequence, "number");
  for (size_t image = 0; image < f.batch; ++image) {
    for (size_t sweeper = 0; sweeper < sweepers; ++sweeper) {
      const poplar::Interval own = ranksOf(sweeper);
      const auto vertex = f.place(computeSet, "Number", f.groupTile(image, sweeper), 2 * own.size(), {},
                                  {{"ranks", ranks[image].slice(own)}});
      f.set(vertex, "first", image * ranking.window + own.begin());
    }
  }
  ahead = ranking.fetch(sequence, ranks, wordsEach << shift);
  // They are written under a condition, so Poplar must be told where their life starts.
  for (const Tensor &t : {ahead.keys, ahead.boxes, ahead.labels})
    f.prog.add(poplar::program::WriteUndef(t));
  return sequence;
}

// The detections of one pass, in order, padded to whole groups.
Candidates Sweep::offer(Sequence &sequence, const Tensor &passes) {
  const size_t slots = chunk / f.shards;
  const Tensor keys = f.variable(FLOAT, {f.batch, f.shards, slots, 1}, "offeredKeys");
  const Tensor boxes = f.variable(FLOAT, {f.batch, f.shards, slots, f.coordinates}, "offeredBoxes");
  const Tensor labels = f.variable(UNSIGNED_INT, {f.batch, f.shards, slots, 1}, "offeredLabels");
  const ComputeSet computeSet = f.step(sequence, "offer");
  for (size_t image = 0; image < f.batch; ++image) {
    for (size_t shard = 0; shard < f.shards; ++shard) {
      Edges local = f.shardEdges(image, shard);
      local.insert(local.end(),
                   {{"keys", keys[image][shard]}, {"boxes", boxes[image][shard]}, {"labels", labels[image][shard]}});
      f.place(computeSet, f.shaped("Offer"), f.tileOf(image, shard), 20 * slots,
              {{"firstChunk", scan[image][kFirstChunk]}, {"pass", passes[kPass]}}, local);
    }
  }
  const auto inOrder = [&](const Tensor &t) {
    const Tensor ordered = t.dimShuffle({0, 2, 1, 3}).flatten(1, 3);
    const size_t padding = ceilDiv(chunk, kGroup) * kGroup - chunk;
    return padding ? poplar::concat(ordered, ordered.slice(0, 1, 1).broadcast(padding, 1), 1) : ordered;
  };
  return {inOrder(keys).squeeze({2}), inOrder(boxes), Tensor(), inOrder(labels).squeeze({2})};
}

Sequence Sweep::strike(const Control &control) {
  Sequence pass;
  const Candidates offered = offer(pass, control.passes);

  const ComputeSet arrange = f.step(pass, "arrange");
  const Unpacked kept = unpack(f, arrange, offered, f.constant(UNSIGNED_INT, f.batch, chunk));
  f.place(arrange, "CountPass", f.leaderOf(0), 0, {},
          {{"passes", control.passes}, {"sweeping", control.sweeping}, {"fetching", control.fetching}});
  // Side by side once, and not for each sweeper.
  const Tensor labels = f.variable(UNSIGNED_INT, offered.labels.shape(), "keptLabels");
  pass.add(poplar::program::Copy(offered.labels, labels));

  const ComputeSet computeSet = f.step(pass, "strike");
  for (size_t image = 0; image < f.batch; ++image) {
    f.graph.setTileMapping(labels[image], f.leaderOf(image));
    const Edges shared = {{"planes", kept.planes[image]},
                          {"planeLabels", labels[image]},
                          {"valid", kept.valid[image]},
                          {"nextPass", control.passes[kPass]}};
    for (size_t sweeper = 0; sweeper < sweepers; ++sweeper) {
      Edges remote = shared;
      remote.emplace_back("keys", ahead.keys[image].slice(ranksOf(sweeper)));
      // The estimate has a candidate meet its suppressor halfway through a chunk that is half full.
      const auto vertex =
          placeSweeper(computeSet, "Strike", image, sweeper, std::max<size_t>(kGroup, chunk / 4), remote, {});
      f.set(vertex, "chunk", chunk);
      f.graph.setInitialValue(vertex["needsArea"], f.params.needsArea);
    }
  }
  return pass;
}

// When crowds of boxes have nearly one score, a block holds few crowds and its sweep removes no others. Scouts start
// at even steps through the candidates ahead, and each moves to the best one that overlaps it. One that stays where it
// is has no better rival, so it is sure to be kept in its turn, and what it suppresses can go now.
Sequence Sweep::scout() {
  Sequence sequence, step;
  const Tensor ranks = f.variable(UNSIGNED_INT, {f.batch, kScouts}, "scoutRanks");
  const Tensor counts = f.variable(UNSIGNED_INT, {f.batch}, "scoutCounts");
  const Tensor rivals = f.variable(UNSIGNED_INT, {f.batch, sweepers, kScouts}, "scoutRivals");
  const Tensor sure = f.variable(UNSIGNED_INT, {f.batch, kScouts}, "sure");
  for (size_t image = 0; image < f.batch; ++image) // PopLibs asks where they lie.
    f.graph.setTileMapping(ranks[image], f.leaderOf(image));
  const ComputeSet spread = f.step(sequence, "spread");
  const Candidates scouts = ranking.fetch(step, ranks, kGroup);
  const Unpacked boxes = unpack(f, f.step(step, "unpackScouts"), scouts, counts);
  const ComputeSet look = f.step(step, "look"), climb = f.step(step, "climb");
  sequence.add(poplar::program::Repeat(kClimbs, step));
  const ComputeSet prune = f.step(sequence, "prune");

  for (size_t image = 0; image < f.batch; ++image) {
    const size_t firstRank = image * ranking.window;
    const auto spreader =
        f.place(spread, "Spread", f.leaderOf(image), 8 * words + 40 * kScouts,
                {{"mask", mask[image]}, {"scan", scan[image]}}, {{"ranks", ranks[image]}, {"count", counts[image]}});
    f.set(spreader, "firstRank", firstRank);
    f.set(spreader, "shift", shift);
    Edges looked = {
        {"planes", boxes.planes[image]}, {"planeLabels", scouts.labels[image]}, {"valid", boxes.valid[image]}};
    Edges pruned = looked;
    looked.emplace_back("ranks", ranks[image]);
    pruned.emplace_back("sure", sure[image]);
    for (size_t sweeper = 0; sweeper < sweepers; ++sweeper) {
      // The estimates take half of the candidates to be left.
      const auto looker =
          placeSweeper(look, "Look", image, sweeper, kScouts / 2, looked, {{"rivals", rivals[image][sweeper]}});
      f.set(looker, "firstRank", firstRank);
      placeSweeper(prune, "Prune", image, sweeper, kScouts / 4, pruned, {});
    }
    for (size_t first = 0; first < kScouts; first += kScoutsEach) {
      const poplar::Interval own(first, first + kScoutsEach);
      const auto climber = f.place(climb, "Climb", f.tileOf(image, first / kScoutsEach), 2 * sweepers * kScoutsEach,
                                   {{"rivals", rivals[image].slice(own, 1)}, {"ranks", ranks[image].slice(own)}},
                                   {{"sure", sure[image].slice(own)}});
      f.set(climber, "firstRank", firstRank);
    }
  }
  return sequence;
}

} // namespace nms
