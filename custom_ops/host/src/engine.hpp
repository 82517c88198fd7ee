// Runs a program on the host, and keeps count of what it would take on the device.
#pragma once

#include "model.hpp"

#include <cstring>

namespace ipu_host {

// What memory holds before anything is written to it: a huge float, half and integer, never a lucky zero.
inline char junkFor(poplar::Type type) { return type == poplar::BOOL ? 1 : 0x7b; }

// `count` pieces of `bytes` each, at even steps: a column of a matrix is one Move.
struct Move {
  char *to;
  const char *from;
  std::size_t bytes, count = 1;
  std::ptrdiff_t toStep = 0, fromStep = 0;
};

void apply(const std::vector<Move> &moves);

// Gives tensors consecutive memory. Most have it already, and are used in place; the rest pass through a buffer.
class Staging {
public:
  char *place(const poplar::Tensor &t, Access access);
  void gather() const { apply(before); }
  void scatter() const { apply(after); }

private:
  std::deque<Buffer> buffers;
  std::vector<Move> before, after;
};

// One connected tensor, as its vertex sees it.
struct BoundEdge {
  const Field *field;
  poplar::Tensor tensor;
  const Edge *edge;

  char *data() const { return static_cast<char *>(edge->first); }
  std::size_t bytes() const { return tensor.numElements() * bytesOf(tensor.elementType()); }
};

struct BoundVertex {
  const Vertex *vertex;
  char *object;
  std::vector<BoundEdge> edges;
  std::vector<std::pair<char *, std::size_t>> state; // what `compute` may change besides its edges

  void run(bool reverseWorkers) const;
};

// A compute set whose vertices are laid out in memory, ready to run.
class BoundSet {
public:
  explicit BoundSet(const ComputeSet &set);
  void run(bool checked) const;

private:
  std::vector<BoundVertex> vertices;
  std::vector<std::pair<decltype(Codelet::run), char *>>
      calls; // of each vertex, with nothing between them in the cache
  Buffer objects;
  std::deque<Buffer> vectors;
  Staging staging;
};

// checks.cpp
void requireMapped(const Variable &variable);
void requireConnected(const ComputeSet &set);
void requireOneWriter(const ComputeSet &set);
void requireWritable(const poplar::Tensor &t, const std::string &writer);
void runChecked(const std::vector<BoundVertex> &vertices);

// costs.cpp
struct Step {
  std::string name;
  Cost cost;
  std::vector<std::size_t> scratch; // bytes by tile while the step runs
  double busiestShare = 0;          // of a compute set's work, on one tile
  std::uint64_t executions = 0;
  const ComputeSet *set = nullptr;

  std::string culprit(std::size_t tile) const; // Names a vertex of the step on that tile, if it has any.
};

Step costOf(const ComputeSet &set, const poplar::Target &target);
Step costOfCopy(const Node &copy, const poplar::Target &target);
std::size_t peakTileBytes(const GraphState &graph, const std::deque<Step> &steps); // Throws if a tile overflows.

class Engine {
public:
  // Refuses a program that Poplar would refuse, or that does not fit.
  Engine(GraphState &graph, const poplar::program::Program &program, bool checked);
  void run();
  const std::deque<Step> &steps() const { return allSteps; }
  std::size_t peakBytes() const { return peak; }

private:
  using Action = std::function<void()>;
  void survey(const Node &node);
  Action lower(const Node &node);
  Action lowerStep(const Node &node);
  Action lowerControl(const Node &node);

  GraphState &graph;
  bool checked;
  std::deque<Step> allSteps;
  std::map<const void *, Step *> stepOf; // by compute set, or by node
  std::map<const ComputeSet *, BoundSet> boundSets;
  std::size_t peak;
  Action main;
};

// The moves that copy between a tensor and consecutive memory.
void addGather(std::vector<Move> &moves, const poplar::Tensor &from, char *to);
void addScatter(std::vector<Move> &moves, const char *from, const poplar::Tensor &to);

} // namespace ipu_host
