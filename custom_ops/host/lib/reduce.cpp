// popops::reduce.
#include <popops/Reduce.hpp>

#include "numeric.hpp"

namespace ipu_host {
namespace {

using popops::Operation;

double identityOf(Operation op, poplar::Type type) {
  const double most = type.isFloatingPoint() ? HUGE_VAL : type == poplar::INT ? INT32_MAX : UINT32_MAX;
  switch (op) {
  case Operation::MUL:
  case Operation::LOGICAL_AND:
    return 1;
  case Operation::MIN:
    return most;
  case Operation::MAX:
    return type == poplar::UNSIGNED_INT ? 0 : -most - 1;
  case Operation::LOG_ADD:
    return -HUGE_VAL;
  default:
    return 0;
  }
}

double combine(Operation op, double total, double x) {
  switch (op) {
  case Operation::MUL:
    return total * x;
  case Operation::MIN:
  case Operation::LOGICAL_AND:
    return std::fmin(total, x);
  case Operation::MAX:
  case Operation::LOGICAL_OR:
    return std::fmax(total, x);
  case Operation::SQUARE_ADD:
    return total + x * x;
  case Operation::LOG_ADD:
    return std::max(total, x) + (total == x ? std::log(2.0) : std::log1p(std::exp(-std::fabs(total - x))));
  default:
    return total + x;
  }
}

// The dimensions of `in` that are left, in order.
std::vector<unsigned> keptDims(const poplar::Tensor &in, const std::vector<std::size_t> &dims) {
  for (const auto d : dims)
    in.dim(d); // Throws if there is none.
  std::vector<unsigned> kept;
  for (unsigned d = 0; d < in.rank(); ++d)
    if (!std::count(dims.begin(), dims.end(), d))
      kept.push_back(d);
  return kept;
}

void requireReducible(const std::string &name, const poplar::Tensor &in, const popops::ReduceParams &params) {
  const auto op = params.op;
  if ((op == Operation::LOGICAL_AND || op == Operation::LOGICAL_OR) && in.elementType() != poplar::BOOL)
    fail(name, ": a logical reduction takes bool, not ", describe(in));
  const bool sums = op == Operation::ADD || op == Operation::SQUARE_ADD || op == Operation::LOG_ADD;
  if ((params.useScale || params.update) && !sums)
    fail(name, ": only ADD, SQUARE_ADD and LOG_ADD take a scale or an update");
  if (params.useScale && (params.scale.elementType() != poplar::FLOAT || params.scale.numElements() != 1))
    fail(name, ": the scale must be one float, not ", describe(params.scale));
}

} // namespace
} // namespace ipu_host

namespace popops {

using namespace ipu_host;

void reduceWithOutput(poplar::Graph &graph, const poplar::Tensor &in, const poplar::Tensor &out,
                      const std::vector<std::size_t> &dims, ReduceParams params, poplar::program::Sequence &prog,
                      const poplar::DebugContext &debugContext, const poplar::OptionFlags &) {
  const auto name = poplar::DebugContext(debugContext, "reduce").getPathName();
  requireReducible(name, in, params);
  // How far one step along each dimension of the input moves in the output.
  std::vector<std::size_t> strides(in.rank());
  std::size_t results = 1;
  const auto kept = keptDims(in, dims);
  for (auto d = kept.rbegin(); d != kept.rend(); ++d)
    strides[*d] = std::exchange(results, results * in.dim(*d));
  if (results != out.numElements())
    fail(name, " of ", describe(in), " has ", results, " elements, which do not fit ", describe(out));
  const auto none = in.flatten().slice(0, 0);
  const std::vector<poplar::Tensor> reads{in, params.useScale ? params.scale : none, params.update ? out : none};
  const double start = identityOf(params.op, in.elementType());
  const auto kernel = [=, shape = in.shape(), op = params.op](const auto &read, auto &written) {
    Numbers &totals = written[0];
    std::fill(totals.begin(), totals.end(), start);
    for (std::size_t i = 0; i < read[0].size(); ++i) {
      std::size_t at = 0;
      for (std::size_t d = shape.size(), rest = i; d-- > 0; rest /= shape[d])
        at += rest % shape[d] * strides[d];
      totals[at] = combine(op, totals[at], read[0][i]);
    }
    const bool logs = op == Operation::LOG_ADD;
    for (std::size_t i = 0; i < totals.size(); ++i) {
      if (!read[1].empty())
        totals[i] = logs ? totals[i] + read[1][0] : totals[i] * read[1][0];
      if (!read[2].empty())
        totals[i] = combine(logs ? op : Operation::ADD, totals[i], read[2][i]);
    }
  };
  addKernel(prog, name, reads, {out}, evenCost(graph, {out}, in.numElements(), 2), kernel);
}

poplar::Tensor reduce(poplar::Graph &graph, const poplar::Tensor &in, const poplar::Type &outType,
                      const std::vector<std::size_t> &dims, ReduceParams params, poplar::program::Sequence &prog,
                      const poplar::DebugContext &debugContext, const poplar::OptionFlags &options) {
  if (params.update)
    fail("popops::reduce has no output to update. Call reduceWithOutput");
  std::vector<std::size_t> shape;
  for (const auto d : keptDims(in, dims))
    shape.push_back(in.dim(d));
  const auto out = addResult(graph, outType, shape, {debugContext, "reduce"});
  reduceWithOutput(graph, in, out, dims, params, prog, debugContext, options);
  return out;
}

poplar::Tensor reduce(poplar::Graph &graph, const poplar::Tensor &in, const std::vector<std::size_t> &dims,
                      ReduceParams params, poplar::program::Sequence &prog, const poplar::DebugContext &debugContext,
                      const poplar::OptionFlags &options) {
  return reduce(graph, in, in.elementType(), dims, params, prog, debugContext, options);
}

} // namespace popops
