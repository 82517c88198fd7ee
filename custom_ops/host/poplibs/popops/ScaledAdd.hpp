#pragma once

#include <popops/ElementWise.hpp>

namespace popops {

// A += scaleB * B, and A -= scaleB * B. The product is in float, whatever the types.
#define IPU_HOST_SCALED(name, Op)                                                                                      \
  inline void name(poplar::Graph &graph, poplar::Tensor A, poplar::Tensor B, poplar::Tensor scaleB, IPU_HOST_TAIL) {   \
    const auto wide = [](const expr::Expr &e) { return expr::Cast(e, poplar::FLOAT); };                                \
    const expr::Cast result(expr::Op(wide(expr::_1), wide(expr::_2) * wide(expr::_3)), A.elementType());               \
    mapInPlace(graph, result, {A, B, scaleB}, prog, debugContext, options);                                            \
  }                                                                                                                    \
  inline void name(poplar::Graph &graph, poplar::Tensor A, poplar::Tensor B, float scaleB, IPU_HOST_TAIL) {            \
    const auto scale = graph.addConstant(poplar::FLOAT, {}, scaleB);                                                   \
    graph.setTileMapping(scale, 0);                                                                                    \
    name(graph, A, B, scale, prog, debugContext, options);                                                             \
  }

IPU_HOST_SCALED(scaledAddTo, Add)
IPU_HOST_SCALED(scaledSubtractFrom, Sub)

#undef IPU_HOST_SCALED

} // namespace popops
