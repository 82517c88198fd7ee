#pragma once

#include <map>
#include <poplar/Graph.hpp>

namespace popart {
namespace popx {

// The graph that one op grows into, and its tensors by index.
class Devicex {
public:
  explicit Devicex(unsigned tiles) : graph(poplar::Target(tiles)) {}

  poplar::Graph graph;
  std::map<int, poplar::Tensor> inputs, outputs;
};

} // namespace popx
} // namespace popart
