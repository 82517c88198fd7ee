#pragma once

#include <popops/Fill.hpp>

namespace popops {

inline void zero(poplar::Graph &graph, const poplar::Tensor &t, poplar::program::Sequence &prog,
                 const poplar::DebugContext &debugContext = {}) {
  ipu_host::fill(graph, t, prog, 0, {debugContext, "zero"});
}

inline void zero(poplar::Graph &graph, const poplar::Tensor &t, const poplar::Graph::TileToTensorMapping &mapping,
                 poplar::ComputeSet zeroCS) {
  ipu_host::fill(graph, t, mapping, zeroCS, 0);
}

} // namespace popops
