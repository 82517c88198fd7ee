// Applies patterns to a copy of a model's graph, and reports what they changed.
#include <popart/patterns/patterns.hpp>

#include "../src/instance.hpp"

#include <iomanip>
#include <popart/graph.hpp>
#include <popart/op/accumulate.hpp>
#include <popart/op/add.hpp>
#include <popart/op/clip.hpp>
#include <popart/op/dropout.hpp>
#include <popart/op/gather.hpp>
#include <popart/op/groupnorm.hpp>
#include <popart/op/identity.hpp>
#include <popart/op/l1.hpp>
#include <popart/op/matmul.hpp>
#include <popart/op/reshape.hpp>
#include <popart/op/sgd0varupdate.hpp>

namespace ipu_host {
namespace {

struct Registered {
  bool enabled, mandatory;
  std::shared_ptr<popart::PreAliasPattern> pattern;
};

std::map<std::string, Registered> &patterns() {
  static std::map<std::string, Registered> all;
  return all;
}

template <class OP> popart::Op *make(const popart::OperatorIdentifier &opid) { return new OP(opid, {}); }

// Each class that the headers declare is here, so a pattern that compiles meets the ops it looks for.
popart::Op *builtIn(const popart::OperatorIdentifier &opid) {
  using namespace popart;
  static const std::map<std::string, Op *(*)(const OperatorIdentifier &)> classes{
      {"Accumulate", make<AccumulateOp>},
      {"Add", make<AddOp>},
      {"Clip", make<ClipOp>},
      {"Dropout", make<DropoutOp>},
      {"Gather", make<GatherOp>},
      {"GroupNormalization", make<GroupNormOp>},
      {"Identity", make<IdentityOp>},
      {"L1", make<L1Op>},
      {"MatMul", make<MatMulOp>},
      {"Reshape", make<ReshapeOp>},
      {"SGD0VarUpdate", make<SGD0VarUpdateOp>},
      {"VarUpdate", make<VarUpdateWithUpdaterOp>},
  };
  const auto found = classes.find(opid.type);
  return found == classes.end() ? make<BuiltInOp>(opid) : found->second(opid);
}

// The caller's side. `contents` gives a weight's bytes, or null. `report` takes a line of JSON, and a new weight's bytes.
struct Caller {
  void *(*contents)(const char *id);
  void (*report)(const char *change, const void *bytes);
};

thread_local Caller caller;

popart::Tensor &addTensor(popart::Tensors &tensors, const std::string &id, popart::TensorType type) {
  auto &tensor = tensors.all[id];
  if (tensor)
    fail("the graph already has a tensor '", id, "'");
  tensor = std::make_shared<popart::Tensor>();
  tensor->id = id;
  tensor->type = type;
  tensor->inGraph = true;
  return *tensor;
}

std::string typeJson(const popart::TensorInfo &info) {
  return text(R"("dtype": ")", numpyName(info.dataType()), R"(", "shape": )", shapeText(info.shape_szt()));
}

void addWeight(popart::Tensors &tensors, const std::string &id, popart::TensorType type, const popart::TensorInfo &info,
               const void *bytes) {
  if (!bytes)
    fail("the new tensor '", id, "' is given no data");
  addTensor(tensors, id, type).info = info;
  const bool variable = type == popart::TensorType::Variable;
  caller.report(text(R"({"weight": )", std::quoted(id), R"(, "variable": )", variable, ", ", typeJson(info), '}').c_str(),
                bytes);
}

void readTensor(std::istream &words, popart::Graph &graph, std::set<std::string> &fixed) {
  std::string id, dtype;
  int kind, isFixed, rank;
  words >> std::quoted(id) >> kind >> isFixed >> dtype >> rank;
  popart::Shape shape(rank);
  for (auto &extent : shape)
    words >> extent;
  addTensor(graph.tensors, id, popart::TensorType(kind)).info = {dataTypeOf(dtype), shape};
  if (isFixed)
    fixed.insert(id);
}

void readOp(std::istream &words, popart::Graph &graph, Instance *instance) {
  popart::OperatorIdentifier opid("", "", 1);
  std::string name, id;
  int outer, inputs, outputs;
  words >> std::quoted(name) >> std::quoted(opid.domain) >> std::quoted(opid.type) >> opid.version >> outer >> inputs >>
      outputs;
  std::unique_ptr<popart::Op> made(instance ? instance->op->clone().release() : builtIn(opid));
  popart::Op &op = *graph.getOp(graph.moveIntoGraph(std::move(made)));
  op.settings.name = name;
  if (outer)
    op.settings.executionContext = popart::ExecutionContext::AccumulateOuterFragment;
  for (int i = 0; i < inputs + outputs && words >> std::quoted(id); ++i)
    if (!id.empty()) // or it is optional, and left out
      i < inputs ? op.connectInTensor(i, id) : op.connectOutTensor(i - inputs, id);
}

std::string tensorsJson(const popart::TensorIndexMap &tensors) {
  std::string items;
  for (const auto &entry : tensors.all)
    items += text(items.empty() ? "" : ", ", R"({"index": )", entry.first, R"(, "name": )", std::quoted(entry.second->id),
                  ", ", entry.second->info.dataType() == popart::DataType::UNDEFINED ? R"("dtype": null)"
                                                                                     : typeJson(entry.second->info), '}');
  return '[' + items + ']';
}

// All that decides what an op computes. A parameter is text, since JSON has no infinity.
std::string opJson(const popart::Op &op) {
  std::string parameters;
  const auto *own = dynamic_cast<const popart::BuiltInOp *>(&op);
  for (std::size_t i = 0; own && i < own->parameters.size(); ++i)
    parameters += text(i ? ", \"" : "\"", std::setprecision(17), own->parameters[i], '"');
  return text(R"({"id": )", op.id, R"(, "type": )", std::quoted(op.opid.type), R"(, "built_in": )", own != nullptr,
              R"(, "context": )", int(op.settings.executionContext), R"(, "parameters": [)", parameters,
              R"(], "inputs": )", tensorsJson(*op.input), R"(, "outputs": )", tensorsJson(*op.output), '}');
}

// As Ir::applyPreAliasPattern in graphcore/popart, which leaves alone what touches an anchor or the loss.
bool applyOnce(const std::string &name, popart::Graph &graph, const std::set<std::string> &fixed) {
  const auto &pattern = *patterns().at(name).pattern;
  const auto isFixed = [&](const popart::Tensor *t) { return fixed.count(t->id) != 0; };
  bool changed = false;
  for (popart::OpId id = 0, end = graph.nextId; id < end; ++id) {
    if (!graph.ops.count(id))
      continue;
    popart::Op *op = graph.getOp(id);
    const auto where = text("the pattern ", name, ", at the ", op->opid.type, " '", op->name(), "': ");
    try {
      if (!pattern.matches(op))
        continue;
      const auto touched = pattern.touches(op);
      changed |= std::none_of(touched.begin(), touched.end(), isFixed) && pattern.apply(op);
    } catch (const std::exception &error) {
      fail(where, error.what());
    }
  }
  return changed;
}

void applyAll(const std::vector<std::string> &names, popart::Graph &graph, const std::set<std::string> &fixed) {
  constexpr int kMostRounds = 100;
  std::map<popart::OpId, std::string> before;
  for (const auto &entry : graph.ops)
    before[entry.first] = opJson(*entry.second);
  for (int round = 0;; ++round) {
    std::string active;
    for (const auto &name : names)
      active = applyOnce(name, graph, fixed) ? name : active;
    if (active.empty())
      break;
    if (round == kMostRounds)
      fail("the pattern ", active, " still matches after ", kMostRounds, " rounds, so PopART would never finish");
  }
  for (const auto &entry : before)
    if (!graph.ops.count(entry.first))
      caller.report(text(R"({"erased": )", entry.first, '}').c_str(), nullptr);
  for (const auto &entry : graph.ops) {
    const auto now = opJson(*entry.second);
    if (now != before[entry.first])
      caller.report(now.c_str(), nullptr);
  }
}

} // namespace
} // namespace ipu_host

namespace popart {

void registerPattern(const std::string &name, bool enabled, bool mandatory, std::shared_ptr<PreAliasPattern> pattern) {
  ipu_host::patterns()[name] = {enabled, mandatory, pattern};
}

TensorData *Tensor::tensorData() {
  if (tensorType() == TensorType::Const || type == TensorType::Variable)
    contents.bytes = ipu_host::caller.contents(id.c_str());
  if (!contents.bytes)
    throw error("tensor '{}' has no data", id);
  return &contents;
}

void Tensors::addActGrad(const TensorId &id) { ipu_host::addTensor(*this, id, TensorType::ActGrad); }

void Tensors::addVarInit(const TensorId &id, const TensorInfo &info, const void *bytes) {
  ipu_host::addWeight(*this, id, TensorType::Variable, info, bytes);
}

void Tensors::addConstInit(const TensorId &id, const TensorInfo &info, const void *bytes) {
  ipu_host::addWeight(*this, id, TensorType::Const, info, bytes);
}

OpId Graph::moveIntoGraph(std::unique_ptr<Op> op) {
  op->id = nextId;
  op->graph_ = this;
  // A clone shares its tensors with the original.
  op->input = std::make_shared<TensorIndexMap>("input");
  op->output = std::make_shared<TensorIndexMap>("output");
  ops[nextId] = std::move(op);
  return nextId++;
}

void Graph::eraseOp(OpId id) {
  getOp(id)->disconnectAllInputs();
  getOp(id)->disconnectAllOutputs();
  ops.erase(id);
}

void Op::connectInTensor(InIndex index, TensorId id) {
  if (hasInput(index))
    throw error("input {} of {} is already connected", index, opid);
  getGraph().tensors.get(id)->consumers.ops.push_back(this);
  input->all[index] = getGraph().tensors.all[id];
}

void Op::connectOutTensor(OutIndex index, TensorId id) {
  Tensor &tensor = *getGraph().tensors.get(id);
  if (tensor.producer || tensor.type != TensorType::ActGrad)
    throw error("tensor '{}' already has a source", id);
  tensor.producer = this;
  output->all[index] = getGraph().tensors.all[id];
}

void Op::createAndConnectOutTensor(OutIndex index, TensorId id) {
  getGraph().tensors.addActGrad(id);
  connectOutTensor(index, id);
}

void Op::disconnectInTensor(InIndex index, Tensor *) {
  auto &consumers = inTensor(index)->consumers.ops;
  consumers.erase(std::find(consumers.begin(), consumers.end(), this));
  input->all.erase(index);
}

void Op::disconnectInTensor(Tensor *tensor) {
  for (const auto &entry : decltype(input->all)(input->all))
    if (entry.second.get() == tensor)
      disconnectInTensor(entry.first);
}

void Op::disconnectOutTensor(Tensor *tensor) {
  for (const auto &entry : decltype(output->all)(output->all)) {
    if (entry.second.get() == tensor) {
      tensor->producer = nullptr;
      output->all.erase(entry.first);
    }
  }
}

void Op::disconnectAllInputs() {
  for (Tensor *tensor : input->tensors())
    disconnectInTensor(tensor);
}

void Op::disconnectAllOutputs() {
  for (Tensor *tensor : output->tensors())
    disconnectOutTensor(tensor);
}

} // namespace popart

extern "C" {

// One line for each: whether it is on by default, whether it is mandatory, and its name.
const char *ipu_host_patterns() {
  return ipu_host::answer([] {
    std::string lines;
    for (const auto &entry : ipu_host::patterns())
      lines += ipu_host::text(entry.second.enabled, ' ', entry.second.mandatory, ' ', entry.first, '\n');
    return lines;
  });
}

// patterns.py writes `model`. `instances` has an item for each op: null, unless it is one of this library's.
const char *ipu_host_apply_patterns(const char *model, void *const *instances, int training,
                                    decltype(ipu_host::Caller::contents) contents,
                                    decltype(ipu_host::Caller::report) report) {
  return ipu_host::answer([&] {
    ipu_host::caller = {contents, report};
    popart::Graph graph;
    graph.ir.training = training;
    std::set<std::string> fixed;
    std::vector<std::string> names;
    std::istringstream words(model);
    for (std::string kind, name; words >> kind;) {
      if (kind == "tensor")
        ipu_host::readTensor(words, graph, fixed);
      else if (kind == "op")
        ipu_host::readOp(words, graph, static_cast<ipu_host::Instance *>(*instances++));
      else if (words >> std::quoted(name))
        names.push_back(name);
    }
    ipu_host::applyAll(names, graph, fixed);
    return "";
  });
}

} // extern "C"
