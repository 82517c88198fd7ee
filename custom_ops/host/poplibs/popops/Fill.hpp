#pragma once

#include <poplar/Graph.hpp>

namespace ipu_host {
void fill(poplar::Graph &graph, const poplar::Tensor &t, poplar::program::Sequence &prog, double value,
          const poplar::DebugContext &debugContext);
void fill(poplar::Graph &graph, const poplar::Tensor &t, const poplar::Graph::TileToTensorMapping &mapping,
          poplar::ComputeSet set, double value);
} // namespace ipu_host

namespace popops {

template <class T>
void fill(poplar::Graph &graph, const poplar::Tensor &t, poplar::program::Sequence &prog, T fillValue,
          const poplar::DebugContext &debugContext = {}) {
  ipu_host::fill(graph, t, prog, fillValue, {debugContext, "fill"});
}

template <class T>
void fill(poplar::Graph &graph, const poplar::Tensor &t, const poplar::Graph::TileToTensorMapping &mapping,
          poplar::ComputeSet fillCS, T fillValue) {
  ipu_host::fill(graph, t, mapping, fillCS, fillValue);
}

} // namespace popops
