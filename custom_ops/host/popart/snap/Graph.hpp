#pragma once

#include <poplar/Graph.hpp>
#include <snap/Tensor.hpp>

namespace snap {

class Graph {
public:
  explicit Graph(poplar::Graph &graph) : graph(graph) {}
  poplar::Graph &getPoplarGraph() const { return graph; }
  const poplar::Target &getTarget() const { return graph.getTarget(); }
  Tensor addVariable(const poplar::Type &type, Tensor::Sizes shape, const poplar::DebugContext &debugContext = {}) {
    return {graph.addVariable(type, shape, debugContext), *this};
  }
  Tensor clone(const Tensor &t, const poplar::DebugContext &debugContext = {}) {
    return {graph.clone(t.getPoplarTensor(), debugContext), *this};
  }

private:
  poplar::Graph &graph;
};

} // namespace snap
