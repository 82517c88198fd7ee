// Tries a pattern on a model, to learn whether it would change it.
#include <popart/patterns/patterns.hpp>

#include "../src/instance.hpp"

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

void readTensor(std::istream &words, popart::Graph &graph) {
  auto tensor = std::make_shared<popart::Tensor>();
  std::string dtype;
  int kind;
  words >> tensor->id >> kind >> dtype;
  popart::Shape shape;
  for (int64_t extent; words >> extent;)
    shape.push_back(extent);
  tensor->info = {dataTypeOf(dtype), shape};
  tensor->type = popart::TensorType(kind);
  tensor->inGraph = true;
  graph.tensors.all[tensor->id] = tensor;
}

void readOp(std::istream &words, popart::Graph &graph, Instance *instance) {
  popart::OperatorIdentifier opid("", "", 1);
  std::string name, id;
  int inputs;
  words >> name >> opid.domain >> opid.type >> opid.version >> inputs;
  std::unique_ptr<popart::Op> op(instance ? instance->op->clone().release() : builtIn(opid));
  op->id = graph.ops.size();
  op->settings.name = name;
  op->graph_ = &graph;
  op->input = std::make_shared<popart::TensorIndexMap>("input");
  op->output = std::make_shared<popart::TensorIndexMap>("output");
  for (int i = 0; words >> id; ++i) {
    const auto tensor = graph.tensors.all.find(id);
    if (tensor == graph.tensors.all.end())
      continue; // It is optional, and left out.
    if (i < inputs) {
      op->input->all[i] = tensor->second;
      tensor->second->consumers.ops.push_back(op.get());
    } else {
      op->output->all[i - inputs] = tensor->second;
      tensor->second->producer = op.get();
    }
  }
  graph.ops.emplace(graph.ops.size(), std::move(op));
}

void tryPattern(const popart::PreAliasPattern &pattern, popart::Graph &graph) {
  for (const auto &entry : graph.ops) {
    popart::Op &op = *entry.second;
    try {
      if (pattern.matches(&op) && pattern.apply(&op) && op.settings.executionContext != popart::ExecutionContext::Normal)
        popart::Op::rewrites("settings.executionContext");
    } catch (const std::exception &error) {
      fail("at the ", op.opid.type, " '", op.name(), "', ", error.what());
    }
  }
}

} // namespace
} // namespace ipu_host

void popart::registerPattern(const std::string &name, bool enabled, bool mandatory,
                             std::shared_ptr<PreAliasPattern> pattern) {
  ipu_host::patterns()[name] = {enabled, mandatory, pattern};
}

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
const char *ipu_host_try_pattern(const char *name, const char *model, void *const *instances, int training) {
  return ipu_host::answer([&] {
    popart::Graph graph;
    graph.ir.training = training;
    std::istringstream lines(model);
    for (std::string line, kind; std::getline(lines, line);) {
      std::istringstream words(line);
      words >> kind;
      if (kind == "tensor")
        ipu_host::readTensor(words, graph);
      else
        ipu_host::readOp(words, graph, static_cast<ipu_host::Instance *>(*instances++));
    }
    ipu_host::tryPattern(*ipu_host::patterns().at(name).pattern, graph);
    return "";
  });
}

} // extern "C"
