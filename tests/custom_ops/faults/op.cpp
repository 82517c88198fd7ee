// An op that doubles four floats, with whichever fault its attribute names.
#include <functional>
#include <map>
#include <popart/opmanager.hpp>
#include <popart/popx/opx.hpp>
#include <popart/popx/opxmanager.hpp>
#include <popart/region.hpp>
#include <popart/shapeinference.hpp>
#include <poplar/Graph.hpp>

using namespace poplar;

namespace {

const popart::OperatorIdentifier id = {"test", "Faulty", 1};

struct FaultyOp : popart::Op {
  FaultyOp(const popart::OpCreatorInfo &info)
      : Op(info.opid, info.settings), fault(info.attributes.getAttribute<popart::Attributes::String>("fault")) {}
  void setup() override { outInfo(0) = inInfo(0); }
  popart::view::Regions modifies(popart::InIndex) const override {
    using popart::view::Region;
    return {fault == "declared write" ? Region::getFull(inShape(0)) : Region::getEmpty(1)};
  }
  std::unique_ptr<Op> clone() const override { return std::make_unique<FaultyOp>(*this); }
  float getSubgraphValue() const override { return 0; }
  std::string fault;
};

struct FaultyOpx : popart::popx::Opx {
  using Opx::Opx;

  void grow(program::Sequence &prog) const override {
    const std::string fault = getOp<FaultyOp>().fault;
    Graph &g = graph();
    if (fault != "no codelets")
      g.addCodelets(IPU_CODELETS);
    const Tensor in = getInTensor(0);
    Tensor out = g.addVariable(FLOAT, {4}, "result");
    g.setTileMapping(fault == "unmapped tensor" ? out.slice(0, 3) : out, 1);
    const ComputeSet set = g.addComputeSet("work");
    const auto add = [&](const char *codelet, const Tensor &from, const Tensor &to, unsigned tile = 1) {
      const auto vertex = g.addVertex(set, codelet, {{"in", from}, {"out", to}});
      g.setTileMapping(vertex, tile);
      return vertex;
    };
    const auto floats = [&](std::size_t count) {
      const Tensor t = g.addVariable(FLOAT, {count}, "table");
      g.setTileMapping(t, 2);
      return t;
    };

    const std::map<std::string, std::function<void()>> faults = {
        {"unconnected field", [&] { g.setTileMapping(g.addVertex(set, "Twice", {{"in", in}}), 1); }},
        {"unmapped vertex", [&] { g.addVertex(set, "Twice", {{"in", in}, {"out", out}}); }},
        {"unknown field", [&] { g.connect(add("Twice", in, out)["input"], in); }},
        {"wrong type", [&] { add("Twice", in.reinterpret(INT), out); }},
        {"wrong rank", [&] { add("Twice", in.reshape({2, 2}), out); }},
        {"no such tile", [&] { add("Twice", in, out, 1472); }},
        {"full tile", [&] { add("Twice", in, out), floats(638976 / 4); }},
        {"overfull tile", [&] { add("Twice", in, out), floats(638976 / 4 + 1); }},
        {"overfull exchange", [&] { add("Twice", concat(floats(90000), g.clone(in).broadcast(20000, 0)), out); }},
        {"two writers", [&] { add("Twice", in, out.slice(0, 3)), add("Twice", in, out.slice(2, 4), 2); }},
        {"writes a constant",
         [&] {
           out = g.addConstant(FLOAT, {4}, 1, "ones");
           g.setTileMapping(out, 1);
           add("Twice", in, out);
         }},
        {"undeclared write", [&] { add("Twice", in, out = in); }},
        {"declared write", [&] { add("Twice", in, out = in); }},
        {"vertex order",
         [&] { add("Twice", in.slice(0, 2), out.slice(0, 2)), add("Twice", out.slice(0, 2), out.slice(2, 4), 2); }},
        {"wrong output", [&] { add("Twice", in, out), out = out.slice(0, 3); }},
    };
    if (faults.count(fault))
      faults.at(fault)();
    else
      add(std::isupper(fault[0]) ? fault.c_str() : "Twice", in, out);
    prog.add(program::Execute(set));
    if (fault != "no output")
      setOutTensor(0, out);
  }
};

const popart::OpCreator<FaultyOp> opCreator(
    popart::OpDefinitions({{id, popart::OpDefinition()}}),
    [](const popart::OpCreatorInfo &info) { return std::make_unique<FaultyOp>(info); }, true);
const popart::popx::OpxCreator<FaultyOpx> opxCreator(id);
const popart::RegisterShapeInferenceFunction shapes(id, [](popart::ShapeInferenceContext &context) {
  const bool wrong = context.getAttribute<popart::Attributes::String>("fault") == "wrong inference";
  context.outInfo(0) = {wrong ? popart::DataType::INT32 : context.inType(0), context.inShape(0)};
});

} // namespace
