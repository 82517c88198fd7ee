// poplin's matrix products.
#include <poplin/MatMul.hpp>

#include "numeric.hpp"

namespace ipu_host {
namespace {

// C = k * A * B, added to what C holds if `accumulate`. All three have a dimension of groups first.
void addProduct(poplar::Graph &graph, const poplar::Tensor &C, bool accumulate, double k, const poplar::Tensor &A,
                const poplar::Tensor &B, poplar::program::Sequence &prog, const poplar::DebugContext &name) {
  requireFloats(name, A);
  if (A.rank() != 3 || B.rank() != 3 || A.dim(0) != B.dim(0) || A.dim(2) != B.dim(1) ||
      A.elementType() != B.elementType())
    fail(name.getPathName(), " cannot multiply ", describe(A), " by ", describe(B));
  const std::size_t rows = A.dim(1), inner = A.dim(2), columns = B.dim(2);
  if (C.shape() != std::vector<std::size_t>{A.dim(0), rows, columns})
    fail(name.getPathName(), ": the product of ", describe(A), " and ", describe(B), " does not fit ", describe(C));
  const auto kernel = [=](const auto &in, auto &out) {
    if (accumulate)
      out[0] = in[2];
    for (std::size_t a = 0; a < in[0].size(); ++a) {
      const std::size_t row = a / inner, b = (row / rows * inner + a % inner) * columns;
      for (std::size_t j = 0; j < columns; ++j)
        out[0][row * columns + j] += k * in[0][a] * in[1][b + j];
    }
  };
  const std::size_t productsPerCycle = A.elementType() == poplar::HALF ? 64 : 16;
  const auto cost = evenCost(graph, {A, B, C}, C.numElements() * inner / productsPerCycle, 2);
  addKernel(prog, name, {A, B, accumulate ? C : C.slice(0, 0)}, {C}, cost, kernel);
}

} // namespace
} // namespace ipu_host

namespace poplin {

using namespace ipu_host;

poplar::Tensor matMulGrouped(poplar::Graph &graph, const poplar::Tensor &A, const poplar::Tensor &B,
                             poplar::program::Sequence &prog, const poplar::Type &outputType,
                             const poplar::DebugContext &debugContext, const poplar::OptionFlags &, PlanningCache *) {
  const poplar::DebugContext name(debugContext, "matMul");
  const auto C = addResult(graph, outputType, {A.dim(0), A.dim(1), B.shape().back()}, name);
  addProduct(graph, C, false, 1, A, B, prog, name);
  return C;
}

poplar::Tensor matMul(poplar::Graph &graph, const poplar::Tensor &A, const poplar::Tensor &B,
                      poplar::program::Sequence &prog, const poplar::Type &outputType,
                      const poplar::DebugContext &debugContext, const poplar::OptionFlags &options, PlanningCache *) {
  return matMulGrouped(graph, A.expand({0}), B.expand({0}), prog, outputType, debugContext, options)[0];
}

poplar::Tensor matMul(poplar::Graph &graph, const poplar::Tensor &A, const poplar::Tensor &B,
                      poplar::program::Sequence &prog, const poplar::DebugContext &debugContext,
                      const poplar::OptionFlags &options, PlanningCache *) {
  return matMul(graph, A, B, prog, A.elementType(), debugContext, options);
}

void matMulAcc(poplar::Graph &graph, const poplar::Tensor &C, float k, const poplar::Tensor &A, const poplar::Tensor &B,
               poplar::program::Sequence &prog, const poplar::DebugContext &debugContext, const poplar::OptionFlags &,
               PlanningCache *) {
  addProduct(graph, C.expand({0}), true, k, A.expand({0}), B.expand({0}), prog, {debugContext, "matMulAcc"});
}

} // namespace poplin
