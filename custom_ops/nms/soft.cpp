// Soft-NMS. Each detection changes the order of the rest, so it takes a round of its own: two compute sets.
#include "frame.hpp"

#include <algorithm>
#include <cmath>
#include <popops/Zero.hpp>

namespace nms {
namespace {

using poplar::FLOAT;
using poplar::UNSIGNED_INT;
using poplar::program::Copy;

// Choose reads every holder's offer, so about the square root of the candidates balances its time against theirs.
size_t boxesPerHolder(const Frame &f) {
  const size_t workers = f.tilesPerImage * f.graph.getTarget().getNumWorkerContexts();
  const auto balanced = static_cast<size_t>(2 * std::sqrt(static_cast<double>(f.numBoxes * f.numClasses)));
  return ceilDiv(f.numBoxes, std::min(workers, balanced));
}

} // namespace

void growSoft(Frame &f) {
  const size_t share = boxesPerHolder(f), holders = ceilDiv(f.numBoxes, share);
  const size_t floats = offerFloats(f.params.rotated);
  const Tensor keys = f.variable(FLOAT, f.scores.shape(), "keys");
  const Tensor boxes = f.variable(f.boxes.elementType(), f.boxes.shape(), "boxes");
  const Tensor labels = f.variable(UNSIGNED_INT, {f.batch, f.numBoxes}, "labels");
  const Tensor offers = f.scratch(FLOAT, {f.batch, holders, floats}, "offers");
  const Tensor offerTags = f.scratch(UNSIGNED_INT, {f.batch, holders, kTags}, "offerTags");
  const Tensor winner = f.scratch(FLOAT, {f.batch, floats}, "winner");
  const Tensor winnerTags = f.scratch(UNSIGNED_INT, {f.batch, kTags}, "winnerTags");
  Sequence body;
  const ComputeSet makeKeys = f.step(f.prog, "makeKeys");
  const ComputeSet choose = f.step(body, "choose"), decay = f.step(body, "decay");

  for (size_t image = 0; image < f.batch; ++image) {
    const Edges outcome = {
        {"winner", winner[image]}, {"winnerTags", winnerTags[image]}, {"progress", f.progress[image]}};
    const auto chooser = f.place(choose, "Choose", f.leaderOf(image), 5 * holders,
                                 {{"offers", offers[image]}, {"offerTags", offerTags[image]}}, outcome);
    f.set(chooser, "limit", f.params.detections);
    for (size_t holder = 0; holder < holders; ++holder) {
      const poplar::Interval own(holder * share, std::min(f.numBoxes, (holder + 1) * share));
      const unsigned tile = f.tileOf(image, f.shards + holder);
      f.makeKeys(makeKeys, f.scores[image].slice(own), keys[image].slice(own), tile);
      const auto vertex = f.place(decay, f.shaped("Decay", boxes.elementType()), tile,
                                  own.size() * (f.boxCycles + f.pairCycles + 4 * f.numClasses), outcome,
                                  {{"boxes", boxes[image].slice(own)},
                                   {"labels", labels[image].slice(own)},
                                   {"keys", keys[image].slice(own)},
                                   {"offer", offers[image][holder]},
                                   {"offerTags", offerTags[image][holder]}});
      f.graph.setInitialValue(vertex["needsArea"], f.params.needsArea);
      f.set(vertex, "firstRow", image * f.numBoxes + own.begin());
      f.set(vertex, "classes", f.numClasses);
      f.graph.setInitialValue(vertex["sigma"], f.params.sigma);
      f.graph.setInitialValue(vertex["floor"], f.floor);
    }
  }
  // While the holders decay their keys, the winner is appended as a block of one.
  const Candidates block{winner.slice(0, 1, 1), winner.slice(1, floats, 1), winnerTags.slice(kRow, kRow + 1, 1),
                         winnerTags.slice(kLabel, kLabel + 1, 1)};
  const Tensor chosen = f.constant(UNSIGNED_INT, f.batch, 1).expand({1});
  f.append(decay, block, chosen);
  const Tensor running = f.advance(decay, f.params.detections + 1);

  f.prog.add(Copy(f.boxes, boxes));
  if (f.classes)
    f.prog.add(Copy(*f.classes, labels));
  else
    popops::zero(f.graph, labels, f.prog, {f.name, "labels"});
  f.prog.add(poplar::program::Execute(decay)); // With no winner yet, this only makes the first offers.
  f.prog.add(poplar::program::RepeatWhileTrue(body, running, Sequence()));
}

} // namespace nms
