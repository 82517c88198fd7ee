// A library as its author would build it, with no help from this package: calls of PopLibs, gradient ops and patterns.
#include <tuple>
using Size = size_t; // as the SDK's compilers allow

#include <functional>
#include <popart/graph.hpp>
#include <popart/logging.hpp>
#include <popart/op/accumulate.hpp>
#include <popart/op/clip.hpp>
#include <popart/op/matmul.hpp>
#include <popart/op/sgd0varupdate.hpp>
#include <popart/opmanager.hpp>
#include <popart/patterns/patterns.hpp>
#include <popart/popx/opx.hpp>
#include <popart/popx/opxmanager.hpp>
#include <poplin/MatMul.hpp>
#include <popnn/LogSoftmax.hpp>
#include <popnn/Loss.hpp>
#include <popnn/NonLinearity.hpp>
#include <popops/DynamicSlice.hpp>
#include <popops/ElementWise.hpp>
#include <popops/Fill.hpp>
#include <popops/Gather.hpp>
#include <popops/Reduce.hpp>
#include <popops/ScaledAdd.hpp>
#include <popops/Scatter.hpp>
#include <popops/Sort.hpp>

using namespace poplar;
using popart::Attributes;
using popart::GradOpInType;
using popart::Op;
using program::Sequence;
namespace pe = popops::expr;

namespace {

const popart::OperatorIdentifier callId = {"own", "Call", 1}, productId = {"own", "Product", 1},
                                 gradId = {"own", "ProductGrad", 1}, markId = {"own", "Mark", 1};

template <class Self> struct Base : Op {
  Base(const popart::OperatorIdentifier &id, const Attributes &attributes) : Op(id, {}), attributes(attributes) {}
  void setup() override { outInfo(0) = {inInfo(0).data_type(), inShape(0)}; }
  std::unique_ptr<Op> clone() const override { return std::make_unique<Self>(static_cast<const Self &>(*this)); }
  float getSubgraphValue() const override { return 0; }
  int64_t number(const char *name) const { return attributes.getAttribute<Attributes::Int>(name, 0); }
  std::string text(const char *name) const { return attributes.getAttribute<Attributes::String>(name, ""); }
  Attributes attributes;
};

// It makes the call that its attribute `what` names. The output is like the last input.
struct CallOp : Base<CallOp> {
  using Base::Base;
  void setup() override { outInfo(0) = inInfo(inTensorCount() - 1); }
  popart::view::Regions modifies(popart::InIndex) const override {
    return popart::view::Regions(number("modifies"), popart::view::Region::getFull(inShape(0)));
  }
};

struct CallOpx : popart::popx::Opx {
  using Opx::Opx;

  void grow(Sequence &prog) const override {
    const auto &op = getOp<CallOp>();
    Graph &g = graph();
    const auto in = [&](int index) { return getInTensor(index); };
    const Tensor x = cloneNcopy(prog, in(0)), out = cloneNcopy(prog, in(op.inTensorCount() - 1));
    const auto n = op.number("n");
    const auto reduction = static_cast<popops::Operation>(n);
    const auto activation = static_cast<popnn::NonLinearityType>(n);
    const auto loss = [&](const Tensor &losses, const Tensor &deltas) {
      prog.add(popnn::calcLoss(g, x, in(1), losses, deltas, static_cast<popnn::LossType>(n)));
      return out;
    };
    popops::UpdateComputationFunc adding = [](Graph &graph, Tensor &a, Tensor &b, Sequence &steps) {
      return popops::add(graph, a, b, steps);
    };
    const std::map<std::string, std::function<Tensor()>> calls = {
        {"reduce", [&] { return popops::reduce(g, x, {0, 2}, reduction, prog); }},
        {"reduce into",
         [&] { return popops::reduceWithOutput(g, x, out, {0, 2}, {reduction, true, in(1)}, prog), out; }},
        {"gather", [&] { return popops::gather(g, x, in(1), n, prog, {}); }},
        {"scatter", [&] { return popops::scatter(g, x, in(1), in(2), 1, {1}, {0}, {0}, prog), x; }},
        {"scatter and add", [&] { return popops::scatter(g, x, in(1), in(2), 1, {1}, {0}, {0}, adding, prog), x; }},
        {"update window", [&] { return popops::dynamicUpdate(g, x, in(2), in(1), {1}, {2}, prog), x; }},
        {"named", [&] { return popops::sub(g, popops::max(g, popops::sin(g, x, prog), in(1), prog), 2, prog); }},
        {"scaled add", [&] { return popops::scaledAddTo(g, x, in(1), 0.25f, prog), x; }},
        {"fill", [&] { return popops::fill(g, x[1], prog, 7), x; }},
        {"sort", [&] { return popops::sort(g, x, 0, prog); }},
        {"activation", [&] { return popnn::nonLinearity(g, activation, x, prog); }},
        {"slope", [&] { return popnn::nonLinearityInputGradient(g, activation, x, in(1), prog); }},
        {"log softmax", [&] { return popnn::logSoftmax(g, x, prog); }},
        {"loss", [&] { return loss(out, g.clone(x)); }},
        {"deltas", [&] { return loss(g.clone(FLOAT, in(1)), out); }},
        {"arg max", [&] { return popnn::argMax(g, x, prog); }},
        {"product", [&] { return poplin::matMul(g, x, in(1), prog); }},
        {"grouped product", [&] { return poplin::matMulGrouped(g, x, in(1), prog, FLOAT); }},
        {"add product", [&] { return poplin::matMulAcc(g, out, 2, x, in(1), prog), out; }},
        {"log",
         [&] {
           popart::logging::opx::info("{} rows of {}", x.dim(0), x.dim(1));
           return x;
         }},
        {"index a view",
         [&] {
           const Tensor view = x.dimShuffle({2, 1, 0}), rest = view.slice(1, 4);
           return concat({rest[2][1], rest[0].slice(1, 3).transpose()[1], rest.slice(1, 1).flatten(), rest[1][2]});
         }},
        {"share an input",
         [&] {
           g.addCodelets(op.text("path"));
           const auto set = g.addComputeSet();
           for (unsigned i = 0; i < out.numElements(); ++i) {
             const auto vertex = g.addVertex(set, "Pick", {{"x", x}, {"y", out[i]}});
             g.setInitialValue(vertex["index"], i);
             g.setTileMapping(vertex, 0);
           }
           prog.add(program::Execute(set));
           return out;
         }},
        {"stream", [&] { return g.createHostRead("x", x), x; }},
        {"codelet",
         [&] {
           if (!op.text("path").empty())
             g.addCodelets(op.text("path"));
           const auto set = g.addComputeSet();
           g.setTileMapping(g.addVertex(set, "Softplus", {{"x", x}}), 0);
           prog.add(program::Execute(set));
           return x;
         }},
    };
    setOutTensor(0, calls.at(op.text("what"))());
  }
};

// One for each input of Product. They read its inputs, its output and its gradient between them.
struct ProductGradOp : Base<ProductGradOp> {
  ProductGradOp(const Attributes &attributes, int of)
      : Base(gradId, attributes), of(of),
        reads{{0, 0, GradOpInType::GradOut}, {1, of, GradOpInType::In}, {2, 0, GradOpInType::Out}}, gives{{0, of}} {}
  void setup() override {
    outInfo(0) = inInfo(1);
    if (text("fault") == "shape")
      outInfo(0).set(inInfo(1).dataType(), {1});
  }
  const std::vector<popart::GradInOutMapper> &gradInputInfo() const override { return reads; }
  const std::map<int, int> &gradOutToNonGradIn() const override { return gives; }
  int of;
  std::vector<popart::GradInOutMapper> reads;
  std::map<int, int> gives;
};

// a * a * b.
struct ProductOp : Base<ProductOp> {
  using Base::Base;
  std::vector<std::unique_ptr<Op>> getGradOps() override {
    std::vector<std::unique_ptr<Op>> ops;
    for (int of : {0, 1})
      ops.push_back(std::make_unique<ProductGradOp>(attributes, of));
    return ops;
  }
};

struct ProductOpx : popart::popx::Opx {
  using Opx::Opx;
  void grow(Sequence &prog) const override {
    setOutTensor(0, popops::map(graph(), pe::_1 * pe::_1 * pe::_2, {getInTensor(0), getInTensor(1)}, prog));
  }
};

struct ProductGradOpx : popart::popx::Opx {
  using Opx::Opx;
  void grow(Sequence &prog) const override {
    const auto &op = getOp<ProductGradOp>();
    const float power = op.of == 0 && op.text("fault") != "value" ? 2 : 1;
    const std::vector<Tensor> inputs{getInTensor(0), getInTensor(1), getInTensor(2)};
    setOutTensor(0, popops::map(graph(), power * pe::_1 * pe::_3 / pe::_2, inputs, prog));
  }
};

// It has no Opx. The pattern replaces it with what its attribute `what` names.
struct MarkOp : Base<MarkOp> {
  using Base::Base;
};

struct ReplaceMarks : popart::PreAliasPattern {
  bool matches(Op *op) const override { return op->isConvertibleTo<MarkOp>(); }
  std::vector<const popart::Tensor *> touches(Op *) const override { return {}; }

  bool apply(Op *op) const override {
    const auto &mark = static_cast<MarkOp &>(*op);
    const std::string what = mark.text("what");
    const auto kind = static_cast<popart::AccumulationType>(mark.number("n"));
    if (what == "itself")
      return true;
    auto &graph = op->getGraph();
    const auto inputs = op->input->tensors();
    popart::Tensor *x = inputs[0], *y = op->outTensor(0);
    graph.eraseOp(op->id);
    Op *made = nullptr;
    if (what == "its input") {
      for (Op *consumer : y->consumers.getOps()) {
        consumer->disconnectInTensor(y);
        consumer->connectInTensor(0, x->id);
      }
    } else if (what == "accumulate") {
      const popart::OptimizerValue factor(0.75f, inputs.size() == 1);
      made = graph.createOp<popart::AccumulateOp>(kind, factor, Op::Settings(graph, "average"));
      made->settings.executionContext = popart::ExecutionContext::AccumulateOuterFragment;
      if (inputs.size() < 3) { // or the first is where to keep it
        graph.getTensors().addVarInit("kept " + x->id, x->info, x->tensorData()->data());
        made->connectInTensor(0, "kept " + x->id);
      }
    } else if (what == "clip") {
      made = graph.createOp<popart::ClipOp>(popart::Onnx::Operators::Clip_11, -1, 1, Op::Settings(graph, "clip"));
    } else if (what == "product") {
      made = graph.createOp<popart::MatMulOp>(popart::Onnx::Operators::MatMul_9, Op::Settings(graph, "product"));
    }
    if (made) {
      for (const auto *input : inputs)
        made->connectInTensor(made->inTensorCount(), input->id);
      made->connectOutTensor(0, y->id);
      made->setup();
    }
    return true;
  }
};

struct LimitGradients : popart::PreAliasPattern {
  bool matches(Op *op) const override {
    return op->isConvertibleTo<popart::VarUpdateWithUpdaterOp>() &&
           !op->inTensor(1)->getProducer()->isConvertibleTo<popart::ClipOp>();
  }
  std::vector<const popart::Tensor *> touches(Op *) const override { return {}; }

  bool apply(Op *op) const override {
    auto &graph = op->getGraph();
    const auto gradient = op->inId(1), limited = graph.getIr().createIntermediateTensorId(gradient);
    Op *clip = graph.createOp<popart::ClipOp>(popart::Onnx::Operators::Clip_11, -3, 3, Op::Settings(graph, "limit"));
    clip->connectInTensor(0, gradient);
    clip->createAndConnectOutTensor(0, limited);
    clip->setup();
    op->disconnectInTensor(1);
    op->connectInTensor(1, limited);
    return true;
  }
};

template <class T> std::unique_ptr<Op> create(const popart::OpCreatorInfo &info) {
  return std::make_unique<T>(info.opid, info.attributes);
}

const popart::OpCreator<CallOp> call({{callId, {}}}, create<CallOp>, true);
const popart::OpCreator<ProductOp> product({{productId, {}}}, create<ProductOp>, true);
const popart::OpCreator<MarkOp> mark({{markId, {}}}, create<MarkOp>, true);
const popart::popx::OpxCreator<CallOpx> callx(callId);
const popart::popx::OpxCreator<ProductOpx> productx(productId);
const popart::popx::OpxCreator<ProductGradOpx> gradx(gradId);
const popart::PatternCreator<ReplaceMarks> replaceMarks("ReplaceMarks", true);
const popart::PatternCreator<LimitGradients> limitGradients("LimitGradients", false);

} // namespace
