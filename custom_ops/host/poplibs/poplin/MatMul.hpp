#pragma once

#include <poplar/Graph.hpp>

namespace poplin {

class PlanningCache {};
namespace matmul {
using poplin::PlanningCache;
}

// [G, M, K] by [G, K, N].
poplar::Tensor matMulGrouped(poplar::Graph &graph, const poplar::Tensor &A, const poplar::Tensor &B,
                             poplar::program::Sequence &prog, const poplar::Type &outputType,
                             const poplar::DebugContext &debugContext = {}, const poplar::OptionFlags &options = {},
                             PlanningCache *cache = nullptr);
poplar::Tensor matMul(poplar::Graph &graph, const poplar::Tensor &A, const poplar::Tensor &B,
                      poplar::program::Sequence &prog, const poplar::Type &outputType,
                      const poplar::DebugContext &debugContext = {}, const poplar::OptionFlags &options = {},
                      PlanningCache *cache = nullptr);
poplar::Tensor matMul(poplar::Graph &graph, const poplar::Tensor &A, const poplar::Tensor &B,
                      poplar::program::Sequence &prog, const poplar::DebugContext &debugContext = {},
                      const poplar::OptionFlags &options = {}, PlanningCache *cache = nullptr);
// C += k * A * B.
void matMulAcc(poplar::Graph &graph, const poplar::Tensor &C, float k, const poplar::Tensor &A, const poplar::Tensor &B,
               poplar::program::Sequence &prog, const poplar::DebugContext &debugContext = {},
               const poplar::OptionFlags &options = {}, PlanningCache *cache = nullptr);

inline poplar::Tensor createMatMulInputLHS(poplar::Graph &graph, const poplar::Type &dataType,
                                           const std::vector<std::size_t> &aShape, const std::vector<std::size_t> &,
                                           const poplar::DebugContext &debugContext, const poplar::OptionFlags & = {},
                                           PlanningCache * = nullptr) {
  return graph.addVariable(dataType, aShape, poplar::VariableMappingMethod::LINEAR, debugContext);
}
inline poplar::Tensor createMatMulInputRHS(poplar::Graph &graph, const poplar::Type &dataType,
                                           const std::vector<std::size_t> &, const std::vector<std::size_t> &bShape,
                                           const poplar::DebugContext &debugContext, const poplar::OptionFlags & = {},
                                           PlanningCache * = nullptr) {
  return graph.addVariable(dataType, bShape, poplar::VariableMappingMethod::LINEAR, debugContext);
}

} // namespace poplin
