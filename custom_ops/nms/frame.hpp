// What hard and soft NMS share: where things go, the store of detections, the end of a round, and the outputs.
#pragma once

#include "layout.hpp"
#include "nms.hpp"

#include <string>
#include <utility>
#include <vector>

namespace nms {

using poplar::ComputeSet;
using poplar::Tensor;
using poplar::VertexRef;
using poplar::program::Sequence;
using std::size_t;

inline size_t ceilDiv(size_t a, size_t b) { return (a + b - 1) / b; }

// Field names, each with its tensor.
using Edges = std::vector<std::pair<std::string, Tensor>>;

// Some candidates of each image, best first. Each tensor starts with [batch, candidates].
struct Candidates {
  Tensor keys, boxes, rows, labels;
};

class Frame {
public:
  Frame(poplar::Graph &graph, Sequence &prog, const Tensor &scores, const Tensor &boxes, const Tensor *classes,
        const Params &params, const poplar::DebugNameAndId &name);

  // The images of a batch run side by side, each on tiles of its own. Shards take an image's tiles from the first
  // on; the few tiles that gather and decide are counted from the last.
  unsigned tileOf(size_t image, size_t i) const { return (image * tilesPerImage + i % tilesPerImage) % tiles; }
  unsigned leaderOf(size_t image) const { return tileOf(image, tilesPerImage - 1); }
  unsigned groupTile(size_t image, size_t group) const {
    return tileOf(image, tilesPerImage - 1 - (group + 1) % tilesPerImage);
  }

  Tensor variable(const poplar::Type &type, const std::vector<size_t> &shape, const std::string &what);
  // A variable that vertices only update in place. Poplar would keep it live for good, were it not told when it starts.
  Tensor scratch(const poplar::Type &type, const std::vector<size_t> &shape, const std::string &what);
  Tensor constant(const poplar::Type &type, size_t count, float value);
  void fill(const Tensor &t, float value);

  // Adds a compute set that runs next in `sequence`.
  ComputeSet step(Sequence &sequence, const std::string &what);
  // Adds a vertex that reads `remote` from wherever it lies, and has `local` on its own tile.
  VertexRef place(ComputeSet computeSet, const std::string &codelet, unsigned tile, size_t cycles, const Edges &remote,
                  const Edges &local);
  void set(VertexRef vertex, const std::string &field, size_t value);
  // The name of a codelet for this kind of box, and for boxes that are given in `type`.
  std::string shaped(const std::string &codelet) const;
  std::string shaped(const std::string &codelet, const poplar::Type &type) const;
  Edges shardEdges(size_t image, size_t shard) const;

  void makeKeys(ComputeSet computeSet, const Tensor &from, const Tensor &keys, unsigned tile);
  // Adds the vertices that store the chosen candidates.
  void append(ComputeSet computeSet, const Candidates &block, const Tensor &chosen);
  // Adds the vertex that counts `round` up. Returns whether it is still below `rounds`, with an image open.
  Tensor advance(ComputeSet computeSet, size_t rounds);
  Detections report();

  poplar::Graph &graph;
  Sequence &prog;
  const Tensor &scores, &boxes, *classes;
  const Params &params;
  const poplar::DebugNameAndId &name;
  const size_t batch, numBoxes, numClasses, tiles, tilesPerImage;
  const float floor;
  const size_t coordinates, planes;
  // For the cycle estimates, which count instructions in the codelets' source: making a Box, and testing a pair.
  const size_t boxCycles, pairCycles;
  // Detection d of an image lives in slot d / shards of shard d % shards.
  const size_t shards, slots;
  Tensor progress, round;

private:
  Tensor kept, tags, held;
};

void growHard(Frame &frame);
void growSoft(Frame &frame);

} // namespace nms
