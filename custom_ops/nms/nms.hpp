// NMS as a Poplar library call. The caller adds the codelets of this folder and of popops to the graph.
#pragma once

#include <poplar/Graph.hpp>
#include <poplar/Program.hpp>

namespace nms {

struct Params {
  float threshold;      // A box is suppressed by an IoU strictly above this.
  float scoreThreshold; // A candidate's score is strictly above this.
  float sigma;          // Above 0, scores decay by exp(-IoU^2 / sigma), and `threshold` is not used.
  std::size_t detections;
  bool rotated;   // Boxes are (x, y, length, width, heading), and not (x1, y1, x2, y2).
  bool needsArea; // A box without area is no candidate.
};

// Padded with index -1, score 0, box 0 and class INT32_MAX.
struct Detections {
  poplar::Tensor indices; // int [B, K]
  poplar::Tensor scores;  // [B, K]
  poplar::Tensor boxes;   // [B, K, 4 or 5]
  poplar::Tensor classes; // unsigned [B, K]
  poplar::Tensor counts;  // int [B]
};

// `scores` is [B, N, C] and `boxes` [B, N, 4 or 5], both float or both half. With C = 1, `classes` may give each box
// a class, as unsigned [B, N]; otherwise it is null.
Detections suppress(poplar::Graph &graph, poplar::program::Sequence &prog, const poplar::Tensor &scores,
                    const poplar::Tensor &boxes, const poplar::Tensor *classes, const Params &params,
                    const poplar::DebugNameAndId &name);

} // namespace nms
