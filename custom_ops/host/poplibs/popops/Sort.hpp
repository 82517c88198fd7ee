#pragma once

#include <popops/TopK.hpp>

namespace popops {

// Ascending, along `dim`.
inline poplar::Tensor sort(poplar::Graph &graph, const poplar::Tensor &t, unsigned dim, poplar::program::Sequence &prog,
                           const poplar::DebugContext &debugContext = {}) {
  const TopKParams all(t.dim(dim), false, SortOrder::ASCENDING);
  const unsigned last = t.rank() - 1;
  return topKWithPermutation(graph, prog, t.dimRoll(dim, last), all, debugContext).first.dimRoll(last, dim);
}

inline void sortInPlace(poplar::Graph &graph, const poplar::Tensor &t, unsigned dim, poplar::program::Sequence &prog,
                        const poplar::DebugContext &debugContext = {}) {
  const auto sorted = sort(graph, t, dim, prog, debugContext);
  prog.add(poplar::program::Copy(sorted, t));
}

} // namespace popops
