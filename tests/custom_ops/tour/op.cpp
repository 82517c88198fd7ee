// An op that runs the part of the stand-in that its attribute `what` names.
#include <functional>
#include <map>
#include <popart/opmanager.hpp>
#include <popart/popx/opx.hpp>
#include <popart/popx/opxmanager.hpp>
#include <popops/Cast.hpp>
#include <popops/DynamicSlice.hpp>
#include <popops/ElementWise.hpp>
#include <popops/TopK.hpp>
#include <poputil/Util.hpp>
#include <poputil/VertexTemplates.hpp>

using namespace poplar;
using namespace poplar::program;
using popart::Attributes;
namespace pe = popops::expr;

namespace {

const popart::OperatorIdentifier id = {"test", "Tour", 1};

// The output is like the last input, which is there only to describe it.
struct TourOp : popart::Op {
  TourOp(const popart::OpCreatorInfo &info) : Op(info.opid, info.settings), attributes(info.attributes) {}
  void setup() override { outInfo(0) = inInfo(inTensorCount() - 1); }
  std::unique_ptr<Op> clone() const override { return std::make_unique<TourOp>(*this); }
  float getSubgraphValue() const override { return 0; }
  Attributes attributes;
};

struct TourOpx : popart::popx::Opx {
  using Opx::Opx;

  void grow(Sequence &prog) const override {
    const Attributes &attributes = getOp<TourOp>().attributes;
    const auto ints = attributes.getAttribute<Attributes::Ints>("ints", {});
    Graph &g = graph();
    g.addCodelets(IPU_CODELETS);
    const Tensor x = get(inId(0));
    const auto top = [&] {
      const popops::TopKParams params(ints[0], ints[1], static_cast<popops::SortOrder>(ints[2]), true);
      return popops::topKWithPermutation(g, prog, x, params);
    };
    const auto scalar = [&](const Type &type) { return g.addVariable(type, {}, VariableMappingMethod::LINEAR); };

    const std::map<std::string, std::function<Tensor()>> stops = {
        {"shuffle", [&] { return x.dimShuffle(std::vector<unsigned>(ints.begin(), ints.end())); }},
        {"views",
         [&] {
           const Tensor corner = x.slice({1, 0, 1}, {3, 2, 4}).flatten(0, 2).transpose();
           return concat(corner, x[0][1].slice(0, 3).expand({1}).broadcast(2, 1), 1);
         }},
        {"overlapping copy",
         [&] {
           const Tensor copy = cloneNcopy(prog, x);
           prog.add(Copy(copy.transpose(), copy));
           return copy;
         }},
        {"cast", [&] { return popops::cast(g, x, getInTensor(1).elementType(), prog); }},
        {"map",
         [&] {
           const auto leaky = pe::Select(pe::Mul(pe::Const(0.1), pe::_1), pe::_1, pe::Lt(pe::_1, pe::Const(0)));
           return popops::map(g, pe::Add(leaky, pe::Square(pe::_2)), {x, getInTensor(1)}, prog);
         }},
        {"top keys", [&] { return top().first; }},
        {"top positions", [&] { return top().second; }},
        {"lookup", [&] { return popops::multiSlice(g, x, getInTensor(1), {0}, {1}, prog, {}, {}); }},
        {"fields",
         [&] {
           const Tensor out = g.clone(x[0]);
           const auto set = g.addComputeSet();
           const auto v = g.addVertex(set, poputil::templateVertex("tour::fields::Mix", FLOAT, 2, true),
                                      {{"rows", x}, {"bias", 0.5f}, {"unused", x[0][0]}, {"out", out}});
           g.setInitialValue(v["weights"], attributes.getAttribute<Attributes::Floats>("floats"));
           g.setInitialValue(v["calls"], 0);
           g.setTileMapping(v, 3);
           g.setPerfEstimate(v, 100);
           prog.add(Execute(set));
           return out;
         }},
        {"loops",
         [&] {
           const Tensor value = cloneNcopy(prog, x[0]), steps = cloneNcopy(prog, x[1]), going = scalar(BOOL);
           const auto set = g.addComputeSet();
           g.setTileMapping(g.addVertex(set, "Collatz", {{"value", value}, {"steps", steps}, {"going", going}}), 0);
           Sequence step({Execute(set)});
           prog.add(RepeatWhileTrue(step, going, Sequence()));
           step.add(step); // The loop above keeps the sequence as it was.
           prog.add(If(x[2], Repeat(3, step), Sequence()));
           return steps;
         }},
        {"regions",
         [&] {
           const Tensor out = g.clone(x);
           const auto mapping = g.getTileMapping(x);
           for (const auto &onTile : mapping)
             for (const auto &contiguous : g.getSortedContiguousRegions(x, onTile))
               for (const auto &share : poputil::splitRegionsBetweenWorkers(g.getTarget(), contiguous, 2))
                 prog.add(Copy(concat(x.slices(share)), concat(out.slices(share))));
           return out;
         }},
    };
    insert(outId(0), stops.at(attributes.getAttribute<Attributes::String>("what"))());
  }
};

const popart::OpCreator<TourOp> opCreator(
    popart::OpDefinitions({{id, popart::OpDefinition()}}),
    [](const popart::OpCreatorInfo &info) { return std::make_unique<TourOp>(info); }, true);
const popart::popx::OpxCreator<TourOpx> opxCreator(id);

} // namespace
