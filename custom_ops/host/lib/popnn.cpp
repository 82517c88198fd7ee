// popnn's non-linearities and losses.
#include <popnn/LogSoftmax.hpp>
#include <popnn/Loss.hpp>
#include <popnn/NonLinearity.hpp>

#include "numeric.hpp"

#include <numeric>
#include <poputil/Util.hpp>

namespace ipu_host {
namespace {

using popnn::NonLinearityType;

constexpr double kGeluScale = 0.7978845608028654, kGeluCubic = 0.044715; // the first is the root of 2 / pi

double logistic(double x) { return 1 / (1 + std::exp(-x)); }
double normalCdf(double x) { return std::erfc(-x / std::sqrt(2.0)) / 2; }
double geluTanh(double x) { return std::tanh(kGeluScale * (x + kGeluCubic * x * x * x)); }

struct Activation {
  double (*value)(double);
  double (*slope)(double);
};

Activation activationOf(NonLinearityType type) {
  switch (type) {
  case NonLinearityType::SIGMOID:
    return {logistic, [](double y) { return y * (1 - y); }};
  case NonLinearityType::RELU:
    return {[](double x) { return x > 0 ? x : 0; }, [](double y) { return y > 0 ? 1.0 : 0.0; }};
  case NonLinearityType::TANH:
    return {[](double x) { return std::tanh(x); }, [](double y) { return 1 - y * y; }};
  case NonLinearityType::GELU:
    return {[](double x) { return x * (1 + geluTanh(x)) / 2; },
            [](double x) {
              const double t = geluTanh(x);
              return (1 + t + x * (1 - t * t) * kGeluScale * (1 + 3 * kGeluCubic * x * x)) / 2;
            }};
  case NonLinearityType::GELU_ERF:
    return {[](double x) { return x * normalCdf(x); },
            [](double x) { return normalCdf(x) + x * kGeluScale / 2 * std::exp(-x * x / 2); }};
  case NonLinearityType::SWISH:
    return {[](double x) { return x * logistic(x); },
            [](double x) { return logistic(x) * (1 + x * (1 - logistic(x))); }};
  case NonLinearityType::HARD_SIGMOID:
    lacks("popnn::NonLinearityType::HARD_SIGMOID");
  default:
    fail("popnn::nonLinearityInputGradient does not take a softmax");
  }
}

enum class Softmax { Plain, Stable, Log };

// The plain one overflows where the device's would, since each exponential is rounded to the tensor's type.
void addSoftmax(poplar::Graph &graph, Softmax kind, const poplar::Tensor &t, poplar::program::Sequence &prog,
                const poplar::DebugContext &name) {
  requireFloats(name, t);
  const std::size_t n = t.dim(t.rank() - 1);
  const auto kernel = [=, type = t.elementType()](const auto &in, auto &out) {
    for (std::size_t row = 0; row < in[0].size(); row += n) {
      const double *x = &in[0][row], shift = kind == Softmax::Plain ? 0 : *std::max_element(x, x + n);
      double *y = &out[0][row];
      for (std::size_t i = 0; i < n; ++i)
        y[i] = kind == Softmax::Plain ? rounded(type, std::exp(x[i])) : std::exp(x[i] - shift);
      const double total = std::accumulate(y, y + n, 0.0);
      for (std::size_t i = 0; i < n; ++i)
        y[i] = kind == Softmax::Log ? x[i] - shift - std::log(total) : y[i] / total;
    }
  };
  addKernel(prog, name, {t}, {t}, evenCost(graph, {t}, 8 * t.numElements(), 6), kernel);
}

std::pair<poplar::Tensor, poplar::Tensor> addExtreme(poplar::Graph &graph, const poplar::Tensor &input, bool largest,
                                                     poplar::program::Sequence &prog,
                                                     const poplar::DebugContext &name) {
  if (input.rank() != 2 || input.dim(1) == 0)
    fail(name.getPathName(), " takes a matrix with columns, not ", describe(input));
  const auto values = addResult(graph, input.elementType(), {input.dim(0)}, name);
  const auto positions = graph.clone(poplar::UNSIGNED_INT, values, name);
  const auto kernel = [=, n = input.dim(1)](const auto &in, auto &out) {
    for (std::size_t row = 0; row < out[0].size(); ++row) {
      const double *x = &in[0][row * n], *best = largest ? std::max_element(x, x + n) : std::min_element(x, x + n);
      out[0][row] = *best;
      out[1][row] = best - x;
    }
  };
  addKernel(prog, name, {input}, {values, positions}, evenCost(graph, {input}, 4 * input.numElements(), 3), kernel);
  return {values, positions};
}

void requireLabels(const poplar::DebugContext &name, const poplar::Tensor &outputs, const poplar::Tensor &labels) {
  requireFloats(name, outputs);
  if (outputs.rank() != 2 || labels.shape() != std::vector<std::size_t>{outputs.dim(0)} ||
      labels.elementType().isFloatingPoint())
    fail(name.getPathName(), " takes a matrix and an integer label for each row, not ", describe(outputs), " and ",
         describe(labels));
}

} // namespace
} // namespace ipu_host

namespace popnn {

using namespace ipu_host;

void nonLinearityInPlace(poplar::Graph &graph, NonLinearityType type, poplar::Tensor t, poplar::program::Sequence &prog,
                         const poplar::DebugContext &debugContext) {
  const poplar::DebugContext name(debugContext, "nonLinearity");
  if (type == NonLinearityType::SOFTMAX || type == NonLinearityType::SOFTMAX_STABLE)
    return addSoftmax(graph, type == NonLinearityType::SOFTMAX ? Softmax::Plain : Softmax::Stable, t, prog, name);
  requireFloats(name, t);
  addKernel(prog, name, {t}, {t}, elementWiseCost(graph, t), [f = activationOf(type).value](const auto &in, auto &out) {
    std::transform(in[0].begin(), in[0].end(), out[0].begin(), f);
  });
}

poplar::Tensor nonLinearity(poplar::Graph &graph, NonLinearityType type, poplar::Tensor t,
                            poplar::program::Sequence &prog, const poplar::DebugContext &debugContext) {
  const auto result = poputil::duplicate(graph, t, prog, debugContext);
  nonLinearityInPlace(graph, type, result, prog, debugContext);
  return result;
}

poplar::Tensor nonLinearityInputGradient(poplar::Graph &graph, NonLinearityType type, poplar::Tensor act,
                                         poplar::Tensor outGradient, poplar::program::Sequence &prog,
                                         const poplar::DebugContext &debugContext) {
  const poplar::DebugContext name(debugContext, "nonLinearityInputGradient");
  requireFloats(name, act);
  if (act.shape() != outGradient.shape() || act.elementType() != outGradient.elementType())
    fail(name.getPathName(), ": ", describe(act), " does not match ", describe(outGradient));
  const auto result = graph.clone(act, name);
  const auto kernel = [slope = activationOf(type).slope](const auto &in, auto &out) {
    for (std::size_t i = 0; i < out[0].size(); ++i)
      out[0][i] = slope(in[0][i]) * in[1][i];
  };
  addKernel(prog, name, {act, outGradient}, {result}, elementWiseCost(graph, result), kernel);
  return result;
}

void logSoftmaxInPlace(poplar::Graph &graph, poplar::Tensor t, poplar::program::Sequence &prog,
                       const poplar::DebugContext &debugContext) {
  addSoftmax(graph, Softmax::Log, t, prog, {debugContext, "logSoftmax"});
}

poplar::Tensor logSoftmax(poplar::Graph &graph, poplar::Tensor t, poplar::program::Sequence &prog,
                          const poplar::DebugContext &debugContext) {
  const auto result = poputil::duplicate(graph, t, prog, debugContext);
  logSoftmaxInPlace(graph, result, prog, debugContext);
  return result;
}

std::pair<poplar::Tensor, poplar::Tensor> maxAndArgMax(poplar::Graph &graph, const poplar::Tensor &input,
                                                       poplar::program::Sequence &prog,
                                                       const poplar::DebugContext &debugContext) {
  return addExtreme(graph, input, true, prog, {debugContext, "argMax"});
}

std::pair<poplar::Tensor, poplar::Tensor> minAndArgMin(poplar::Graph &graph, const poplar::Tensor &input,
                                                       poplar::program::Sequence &prog,
                                                       const poplar::DebugContext &debugContext) {
  return addExtreme(graph, input, false, prog, {debugContext, "argMin"});
}

// The logarithm is of the probability plus the type's least number, as in lib/popnn/codelets of graphcore/poplibs.
poplar::program::Program calcLoss(poplar::Graph &graph, const poplar::Tensor &modelOutputs,
                                  const poplar::Tensor &expected, const poplar::Tensor &loss,
                                  const poplar::Tensor &deltas, LossType lossType,
                                  const poplar::DebugContext &debugContext) {
  const poplar::DebugContext name(debugContext, "calcLoss");
  requireLabels(name, modelOutputs, expected);
  if (loss.shape() != expected.shape() || deltas.shape() != modelOutputs.shape())
    fail(name.getPathName(), " of ", describe(modelOutputs), " does not fit ", describe(loss), " and ",
         describe(deltas));
  const double least = std::ldexp(1.0, modelOutputs.elementType() == poplar::HALF ? -24 : -126);
  const auto kernel = [=, n = modelOutputs.dim(1)](const auto &in, auto &out) {
    for (std::size_t i = 0; i < in[0].size(); ++i) {
      const bool hot = in[1][i / n] == i % n;
      const double delta = out[1][i] = in[0][i] - hot;
      out[0][i / n] += lossType == SUM_SQUARED_LOSS ? delta * delta / 2 : hot ? -std::log(in[0][i] + least) : 0;
    }
  };
  poplar::program::Sequence prog;
  const auto cost = evenCost(graph, {modelOutputs}, 8 * modelOutputs.numElements(), 4);
  addKernel(prog, name, {modelOutputs, expected}, {loss, deltas}, cost, kernel);
  return std::move(prog);
}

poplar::program::Program calcAccuracy(poplar::Graph &graph, const poplar::Tensor &modelOutputs,
                                      const poplar::Tensor &expected, const poplar::Tensor &numCorrect,
                                      const poplar::DebugContext &debugContext) {
  const poplar::DebugContext name(debugContext, "calcAccuracy");
  requireLabels(name, modelOutputs, expected);
  if (numCorrect.numElements() != 1)
    fail(name.getPathName(), " counts in one element, not in ", describe(numCorrect));
  poplar::program::Sequence prog;
  const auto chosen = argMax(graph, modelOutputs, prog, name);
  const auto kernel = [](const auto &in, auto &out) {
    out[0][0] = in[2][0];
    for (std::size_t i = 0; i < in[0].size(); ++i)
      out[0][0] += in[0][i] == in[1][i];
  };
  addKernel(prog, name, {chosen, expected, numCorrect}, {numCorrect}, evenCost(graph, {expected}, 0, 1), kernel);
  return std::move(prog);
}

} // namespace popnn
