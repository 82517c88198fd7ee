#pragma once

#include <poplar/Graph.hpp>
#include <popnn/NonLinearityDef.hpp>

namespace popnn {

// A softmax is over the last dimension.
void nonLinearityInPlace(poplar::Graph &graph, NonLinearityType nonLinearityType, poplar::Tensor t,
                         poplar::program::Sequence &prog, const poplar::DebugContext &debugContext = {});
poplar::Tensor nonLinearity(poplar::Graph &graph, NonLinearityType nonLinearityType, poplar::Tensor t,
                            poplar::program::Sequence &prog, const poplar::DebugContext &debugContext = {});

// `act` is the function's input for GELU, GELU_ERF and SWISH, and its output for the others.
poplar::Tensor nonLinearityInputGradient(poplar::Graph &graph, NonLinearityType nonLinearityType, poplar::Tensor act,
                                         poplar::Tensor outGradient, poplar::program::Sequence &prog,
                                         const poplar::DebugContext &debugContext = {});

#define IPU_HOST_NAMED(name, type)                                                                                     \
  inline poplar::Tensor name(poplar::Graph &graph, poplar::Tensor t, poplar::program::Sequence &prog,                  \
                             const poplar::DebugContext &debugContext = {}) {                                          \
    return nonLinearity(graph, NonLinearityType::type, t, prog, debugContext);                                         \
  }                                                                                                                    \
  inline void name##InPlace(poplar::Graph &graph, poplar::Tensor t, poplar::program::Sequence &prog,                   \
                            const poplar::DebugContext &debugContext = {}) {                                           \
    nonLinearityInPlace(graph, NonLinearityType::type, t, prog, debugContext);                                         \
  }

IPU_HOST_NAMED(sigmoid, SIGMOID)
IPU_HOST_NAMED(relu, RELU)
IPU_HOST_NAMED(tanh, TANH)
IPU_HOST_NAMED(gelu, GELU)
IPU_HOST_NAMED(geluErf, GELU_ERF)
IPU_HOST_NAMED(swish, SWISH)
IPU_HOST_NAMED(softmax, SOFTMAX)
IPU_HOST_NAMED(softmaxStable, SOFTMAX_STABLE)

#undef IPU_HOST_NAMED

} // namespace popnn
