// A sweep strikes out, on all tiles at once, the candidates ahead that the detections so far suppress. It changes no
// result: it spares the rounds that would find the same a block at a time. See docs/models/nms.md.
#pragma once

#include "ranking.hpp"

namespace nms {

// What Steer decides after each round, for the whole batch.
struct Control {
  Tensor passes;   // [kPassesWords]
  Tensor running;  // Whether there is another round...
  Tensor sweeping; // ...another pass of a sweep...
  Tensor fetching; // ...a window to fetch before it...
  Tensor scouting; // ...and scouting after the last.
};

class Sweep {
public:
  // Without `wanted` it has no mask, and `grow` must not be called.
  Sweep(Frame &frame, Ranking &ranking, const Tensor &scan, bool wanted);

  // Adds the steps that follow a round, each under its flag in `control`.
  void grow(Sequence &round, const Control &control);

  const size_t shift; // A word of the mask has a bit for 2^shift ranks, and one worker writes it.
  const size_t chunk; // The detections of one pass.
  Tensor mask;        // [batch, words]

private:
  // The ranks of a sweeper, and its vertex with the fields that all kinds have.
  poplar::Interval ranksOf(size_t sweeper) const;
  VertexRef placeSweeper(ComputeSet computeSet, const std::string &codelet, size_t image, size_t sweeper, size_t tests,
                         Edges remote, Edges local);

  Sequence fetchWindow();
  Candidates offer(Sequence &sequence, const Tensor &passes);
  Sequence strike(const Control &control);
  Sequence scout();

  Frame &f;
  Ranking &ranking;
  const Tensor scan;
  const size_t words, wordsEach, sweepers; // A sweeper is a tile with `wordsEach` of an image's words.
  Candidates ahead;                        // the whole window
};

} // namespace nms
