#pragma once

#include <poplar/Graph.hpp>

namespace popops {

inline poplar::Tensor createOutputForElementWiseOp(poplar::Graph &graph, const std::vector<poplar::Tensor> &inputs,
                                                   const poplar::Type &outputType,
                                                   const poplar::DebugContext &debugContext = {}) {
  return graph.clone(outputType, inputs.at(0), debugContext);
}

} // namespace popops
