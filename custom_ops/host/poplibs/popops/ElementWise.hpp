#pragma once

#include <poplar/Graph.hpp>
#include <popops/Expr.hpp>
#include <poputil/DebugInfo.hpp>

namespace popops {

// The tensors are broadcast to one shape. `mapInPlace` writes to the first.
poplar::Tensor map(poplar::Graph &graph, const expr::Expr &expr, const std::vector<poplar::Tensor> &ts,
                   poplar::program::Sequence &prog, const poplar::DebugContext &debugContext = {},
                   const poplar::OptionFlags &options = {});
void mapInPlace(poplar::Graph &graph, const expr::Expr &expr, const std::vector<poplar::Tensor> &ts,
                poplar::program::Sequence &prog, const poplar::DebugContext &debugContext = {},
                const poplar::OptionFlags &options = {});

// The last parameters of each call.
#define IPU_HOST_TAIL                                                                                                  \
  poplar::program::Sequence &prog, const poplar::DebugContext &debugContext = {},                                      \
      const poplar::OptionFlags &options = {}

#define IPU_HOST_NAMED(name, expression, tensors, ...)                                                                 \
  inline poplar::Tensor name(poplar::Graph &graph, __VA_ARGS__, IPU_HOST_TAIL) {                                       \
    return map(graph, expression, std::vector<poplar::Tensor> tensors, prog, debugContext, options);                   \
  }                                                                                                                    \
  inline void name##InPlace(poplar::Graph &graph, __VA_ARGS__, IPU_HOST_TAIL) {                                        \
    mapInPlace(graph, expression, std::vector<poplar::Tensor> tensors, prog, debugContext, options);                   \
  }
#define IPU_HOST_UNARY(name, Op) IPU_HOST_NAMED(name, expr::Op(expr::_1), ({A}), const poplar::Tensor &A)
#define IPU_HOST_BINARY(name, Op)                                                                                      \
  IPU_HOST_NAMED(name, expr::Op(expr::_1, expr::_2), ({A, B}), const poplar::Tensor &A, const poplar::Tensor &B)       \
  IPU_HOST_NAMED(name, expr::Op(expr::_1, expr::Const(B)), ({A}), const poplar::Tensor &A, double B)                   \
  inline poplar::Tensor name(poplar::Graph &graph, double A, const poplar::Tensor &B, IPU_HOST_TAIL) {                 \
    return map(graph, expr::Op(expr::Const(A), expr::_1), {B}, prog, debugContext, options);                           \
  }
#define IPU_HOST_TERNARY(name, Op)                                                                                     \
  IPU_HOST_NAMED(name, expr::Op(expr::_1, expr::_2, expr::_3), ({A, B, C}), const poplar::Tensor &A,                   \
                 const poplar::Tensor &B, const poplar::Tensor &C)

// clang-format off
IPU_HOST_UNARY(abs, Abs) IPU_HOST_UNARY(asin, Asin) IPU_HOST_UNARY(bitwiseNot, BitwiseNot) IPU_HOST_UNARY(cbrt, Cbrt)
IPU_HOST_UNARY(ceil, Ceil) IPU_HOST_UNARY(cos, Cos) IPU_HOST_UNARY(erf, Erf) IPU_HOST_UNARY(exp, Exp)
IPU_HOST_UNARY(exp2, Exp2) IPU_HOST_UNARY(expm1, Expm1) IPU_HOST_UNARY(floor, Floor) IPU_HOST_UNARY(geluErf, GeluErf)
IPU_HOST_UNARY(inv, Inv) IPU_HOST_UNARY(isFinite, IsFinite) IPU_HOST_UNARY(log, Log) IPU_HOST_UNARY(log1p, Log1p)
IPU_HOST_UNARY(logicalNot, Not) IPU_HOST_UNARY(nearbyint, NearbyInt) IPU_HOST_UNARY(neg, Neg)
IPU_HOST_UNARY(round, Round) IPU_HOST_UNARY(rsqrt, Rsqrt) IPU_HOST_UNARY(sigmoid, Sigmoid)
IPU_HOST_UNARY(signum, Signum) IPU_HOST_UNARY(sin, Sin) IPU_HOST_UNARY(sqrt, Sqrt) IPU_HOST_UNARY(square, Square)
IPU_HOST_UNARY(tan, Tan) IPU_HOST_UNARY(tanh, Tanh)
IPU_HOST_BINARY(add, Add) IPU_HOST_BINARY(atan2, Atan2) IPU_HOST_BINARY(bitwiseAnd, BitwiseAnd)
IPU_HOST_BINARY(bitwiseOr, BitwiseOr) IPU_HOST_BINARY(bitwiseXnor, BitwiseXnor) IPU_HOST_BINARY(bitwiseXor, BitwiseXor)
IPU_HOST_BINARY(div, Divide) IPU_HOST_BINARY(eq, Equal) IPU_HOST_BINARY(gt, Gt) IPU_HOST_BINARY(gteq, Gte)
IPU_HOST_BINARY(logicalAnd, And) IPU_HOST_BINARY(logicalOr, Or) IPU_HOST_BINARY(lt, Lt) IPU_HOST_BINARY(lteq, Lte)
IPU_HOST_BINARY(max, Max) IPU_HOST_BINARY(min, Min) IPU_HOST_BINARY(mul, Mul) IPU_HOST_BINARY(neq, NotEqual)
IPU_HOST_BINARY(pow, Pow) IPU_HOST_BINARY(rem, Rem) IPU_HOST_BINARY(shiftLeft, Shl) IPU_HOST_BINARY(shiftRight, Shr)
IPU_HOST_BINARY(shiftRightSignExtend, ShrSE) IPU_HOST_BINARY(sub, Sub)
IPU_HOST_TERNARY(clamp, Clamp) IPU_HOST_TERNARY(select, Select)
// clang-format on

#undef IPU_HOST_NAMED
#undef IPU_HOST_UNARY
#undef IPU_HOST_BINARY
#undef IPU_HOST_TERNARY

} // namespace popops
