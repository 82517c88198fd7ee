// popops::map and cast. An expression is evaluated in double, and rounded to its type at every node.
#include <popops/Cast.hpp>
#include <popops/ElementWise.hpp>

#include "../src/model.hpp"

namespace ipu_host {
namespace {

using popops::expr::Expr;

bool usesTensors(const Expr &e) {
  return e.kind == Expr::Kind::PlaceHolder || e.kind == Expr::Kind::Cast ||
         std::any_of(e.operands.begin(), e.operands.end(), usesTensors);
}

// Sets the type of every node. One made only of constants takes `context`.
void inferTypes(Expr &e, const std::vector<poplar::Tensor> &ts, poplar::Type context) {
  if (e.kind == Expr::Kind::PlaceHolder) {
    if (e.number < 1 || e.number > ts.size())
      fail("popops::map: the expression uses _", e.number, ", but is given ", ts.size(), " tensors");
    e.type = ts[e.number - 1].elementType();
    return;
  }
  const auto values = e.operands.end() - (e.kind == Expr::Kind::Select);
  const auto leader = std::find_if(e.operands.begin(), values, usesTensors);
  if (leader != values)
    inferTypes(*leader, ts, context);
  const poplar::Type common = leader != values ? leader->type : context;
  for (auto operand = e.operands.begin(); operand != e.operands.end(); ++operand) {
    const poplar::Type wanted = operand < values ? common : poplar::BOOL;
    if (operand != leader || leader == values)
      inferTypes(*operand, ts, wanted);
    if (operand->type != wanted)
      fail("popops::map: an operand is ", operand->type, " where ", wanted, " is needed. Use expr::Cast");
  }
  if (e.kind != Expr::Kind::Cast)
    e.type = e.kind == Expr::Kind::Predicate ? poplar::BOOL : common;
}

double evaluate(const Expr &e, const LibraryCall::Arguments &tensors, std::size_t i) {
  if (e.kind == Expr::Kind::PlaceHolder)
    return loadNumber(e.type, tensors[e.number - 1] + i * bytesOf(e.type));
  double in[3] = {};
  for (std::size_t o = 0; o < e.operands.size(); ++o)
    in[o] = evaluate(e.operands[o], tensors, i);
  const double exact = e.function ? e.function(in[0], in[1], in[2]) : e.number;
  if (!e.type.isFloatingPoint() && std::fabs(exact) > std::ldexp(1.0, 53))
    fail("popops::map: the ", e.type, " result ", exact, " is too large for the host stand-in to wrap exactly");
  return rounded(e.type, exact);
}

std::vector<poplar::Tensor> broadcastTogether(std::vector<poplar::Tensor> ts) {
  unsigned rank = 0;
  for (const auto &t : ts)
    rank = std::max(rank, t.rank());
  for (auto &t : ts)
    t = t.expand(std::vector<std::size_t>(rank - t.rank(), 0));
  for (unsigned d = 0; d < rank; ++d) {
    for (auto &t : ts) {
      for (const auto &other : ts) {
        if (t.dim(d) == 1 && other.dim(d) != 1)
          t = t.broadcast(other.dim(d), d);
        else if (other.dim(d) != 1 && other.dim(d) != t.dim(d))
          fail("popops::map: shapes ", shapeText(t.shape()), " and ", shapeText(other.shape()), " do not broadcast");
      }
    }
  }
  return ts;
}

poplar::Tensor addMap(poplar::Graph &graph, Expr e, const std::vector<poplar::Tensor> &given, bool inPlace,
                      poplar::program::Sequence &prog, const poplar::DebugContext &name) {
  if (given.empty())
    fail("popops::map needs a tensor");
  const auto ts = broadcastTogether(given);
  inferTypes(e, ts, ts[0].elementType());
  if (inPlace && (e.type != ts[0].elementType() || ts[0].numElements() != given[0].numElements()))
    fail("popops::mapInPlace: the result, ", e.type, ' ', shapeText(ts[0].shape()), ", does not fit tensor '",
         given[0].view().name(), "'");
  const auto fewerElements = [](const auto &a, const auto &b) { return a.numElements() < b.numElements(); };
  const auto largest = std::max_element(given.begin(), given.end(), fewerElements) - given.begin();
  const auto result = inPlace ? ts[0] : graph.clone(e.type, ts[largest], name);
  const auto run = [e, count = result.numElements()](const LibraryCall::Arguments &reads,
                                                     const LibraryCall::Arguments &writes) {
    for (std::size_t i = 0; i < count; ++i)
      storeNumber(e.type, evaluate(e, reads, i), writes[0] + i * bytesOf(e.type));
  };
  prog.add(libraryProgram(name.getPathName(), {ts, {result}, run, elementWiseCost(graph, result), 0}));
  return result;
}

} // namespace
} // namespace ipu_host

namespace popops {

using namespace ipu_host;

poplar::Tensor map(poplar::Graph &graph, const expr::Expr &expr, const std::vector<poplar::Tensor> &ts,
                   poplar::program::Sequence &prog, const poplar::DebugContext &debugContext,
                   const poplar::OptionFlags &) {
  return addMap(graph, expr, ts, false, prog, {debugContext, "map"});
}

void mapInPlace(poplar::Graph &graph, const expr::Expr &expr, const std::vector<poplar::Tensor> &ts,
                poplar::program::Sequence &prog, const poplar::DebugContext &debugContext,
                const poplar::OptionFlags &) {
  addMap(graph, expr, ts, true, prog, {debugContext, "mapInPlace"});
}

poplar::Tensor cast(poplar::Graph &graph, const poplar::Tensor &src, const poplar::Type &dstType,
                    poplar::program::Sequence &prog, const poplar::DebugContext &debugContext) {
  return addMap(graph, expr::Cast(expr::PlaceHolder(1), dstType), {src}, false, prog, {debugContext, "cast"});
}

} // namespace popops
