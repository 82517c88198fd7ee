// The parts of PopART's Op and Opx that are not in their headers.
#include "model.hpp"

#include <cstdio>
#include <popart/graph.hpp>
#include <popart/op/identity.hpp>
#include <popart/opmanager.hpp>
#include <popart/popx/devicex.hpp>
#include <popart/popx/opx.hpp>
#include <popart/popx/opxmanager.hpp>
#include <popart/region.hpp>
#include <popart/shapeinference.hpp>
#include <popart/util.hpp>
#include <poputil/Util.hpp>

namespace popart {

std::ostream &operator<<(std::ostream &stream, const DataType &type) {
  static const char *names[] = {"UINT8",  "INT8", "UINT16", "INT16",   "INT32",    "INT64",  "UINT32",
                                "UINT64", "BOOL", "FLOAT",  "FLOAT16", "BFLOAT16", "DOUBLE", "UNDEFINED"};
  return stream << names[static_cast<int>(type)];
}

std::ostream &operator<<(std::ostream &stream, const TensorInfo &info) {
  return stream << info.dataType() << ' ' << info.shape();
}

std::ostream &operator<<(std::ostream &stream, const OperatorIdentifier &opid) {
  return stream << opid.domain << '.' << opid.type << ':' << opid.version;
}

TensorInfo::TensorInfo(const std::string &name, const Shape &shape) : type(DataType::UINT8), dims(shape) {
  while (data_type() != name) {
    if (type == DataType::UNDEFINED)
      throw error("there is no data type '{}'", name);
    type = DataType(int(type) + 1);
  }
}

int64_t TensorInfo::dim(int i) const {
  if (i < 0 || i >= rank())
    throw error("a tensor of shape {} has no dimension {}", dims, i);
  return dims[i];
}

int64_t TensorInfo::nelms() const { return ipu_host::product(shape_szt()); }

namespace logging {
namespace {
constexpr const char *kLevels[] = {"TRACE", "DEBUG", "INFO", "WARN", "ERR", "CRITICAL"};
}

bool isEnabled(Level level) {
  const char *least = std::getenv("POPART_LOG_LEVEL");
  return std::count(kLevels, kLevels + int(level) + (level != Level::Off), std::string(least ? least : "WARN")) != 0;
}

void write(Level level, const std::string &message) {
  std::fprintf(stderr, "popart %s: %s\n", kLevels[int(level)], message.c_str());
}

} // namespace logging

TensorType Tensor::tensorType() const {
  if (!inGraph)
    ipu_host::lacks("the neighbours and the kind of a popart::Tensor, except in a pattern");
  return type;
}

bool Tensor::hasProducer() const { return tensorType() == TensorType::ActGrad && producer; }

Op *Tensor::getProducer() const {
  if (!hasProducer())
    throw error("tensor '{}' has no producer", id);
  return producer;
}

Tensor *TensorIndexMap::tensor(int index) const {
  if (!hasIndex(index))
    throw role == std::string("input") ? error("input {} is read, but the op was given {}", index, n())
                                       : error("setup() does not describe output {}", index);
  return all.at(index).get();
}

std::vector<Tensor *> TensorIndexMap::tensors() const {
  std::vector<Tensor *> found;
  for (const auto &entry : all)
    found.push_back(entry.second.get());
  return found;
}

Tensor &TensorIndexMap::operator[](int index) {
  if (!hasIndex(index))
    all[index] = std::make_shared<Tensor>(Tensor{ipu_host::text(role, ' ', index), {}});
  return *all[index];
}

Op::Op(const OperatorIdentifier &opid, const Settings &settings)
    : opid(opid), settings(settings), input(new TensorIndexMap("input")), output(new TensorIndexMap("output")) {}
Op::Op(const Op &) = default;
Op::~Op() = default;

void Op::setup() { throw error("the Op has no setup()"); }
view::Regions Op::modifies(InIndex) const { return {}; }
view::Regions Op::uses(InIndex index) const { return {view::Region::getFull(inShape(index))}; }
view::Regions Op::aliases(InIndex, OutIndex) const { return {}; }
ReplicatedTensorShardingIndices Op::getReplicatedTensorShardingIndices() const { return {}; }
std::vector<std::tuple<OperatorIdentifier, float>> Op::inplacePriorityDefault() const { return {}; }
std::unique_ptr<Op> Op::getInplaceVariant(const OperatorIdentifier &) const { throw error("the Op has no variant"); }
std::vector<std::unique_ptr<Op>> Op::getGradOps() { throw error("the Op has no getGradOps()"); }
const std::vector<GradInOutMapper> &Op::gradInputInfo() const { throw error("{} has no gradInputInfo()", opid); }
const std::map<int, int> &Op::gradOutToNonGradIn() const { throw error("{} has no gradOutToNonGradIn()", opid); }
Ir &Op::getIr() const { return getGraph().getIr(); }

Graph &Op::getGraph() const {
  if (!graph_)
    ipu_host::lacks("popart::Op::getGraph and getIr, except in a pattern");
  return *graph_;
}

const std::vector<GradInOutMapper> &IdentityGradOp::gradInputInfo() const {
  static const std::vector<GradInOutMapper> inputs{{0, 0, GradOpInType::GradOut}};
  return inputs;
}

const std::map<int, int> &IdentityGradOp::gradOutToNonGradIn() const {
  static const std::map<int, int> outputs{{0, 0}};
  return outputs;
}

std::map<OperatorIdentifier, OpManager::OpFactoryFunc> &OpManager::factories() {
  static std::map<OperatorIdentifier, OpFactoryFunc> all;
  return all;
}

std::map<OperatorIdentifier, ShapeInferenceFunction> &RegisterShapeInferenceFunction::functions() {
  static std::map<OperatorIdentifier, ShapeInferenceFunction> all;
  return all;
}

namespace popx {

std::map<OperatorIdentifier, OpxManager::OpxFactoryFunc> &OpxManager::factories() {
  static std::map<OperatorIdentifier, OpxFactoryFunc> all;
  return all;
}

void Opx::grow(poplar::program::Sequence &) const { throw error("the Opx has no grow()"); }
poplar::Graph &Opx::graph() const { return dv_p->graph; }

const poplar::Tensor &Opx::getInTensor(InIndex index) const {
  inInfo(index); // Throws if there is none.
  return dv_p->inputs.at(index);
}

void Opx::setOutTensor(OutIndex index, const poplar::Tensor &tensor) const {
  outInfo(index); // Throws if there is none.
  dv_p->outputs[index] = tensor;
}

const poplar::Tensor &Opx::getOutTensor(OutIndex index) const {
  if (!dv_p->outputs.count(index))
    throw error("output {} is read before setOutTensor", index);
  return dv_p->outputs.at(index);
}

poplar::Tensor Opx::getScalarVariable(const poplar::Type &type, const std::string &name) const {
  return graph().addVariable(type, {}, poplar::VariableMappingMethod::LINEAR, name);
}

poplar::Tensor Opx::getConst(const poplar::Type &type, const std::vector<size_t> &shape, double val,
                             const std::string &name) const {
  const auto t = graph().addConstant(type, shape, val, name);
  graph().setTileMapping(t, 0);
  return t;
}

const poplar::Tensor &Opx::get(TensorId id) const {
  for (const auto &input : dv_p->inputs)
    if (id == inId(input.first))
      return input.second;
  throw error("get() is given '{}', which is not one of the op's inputs", id);
}

void Opx::insert(TensorId id, const poplar::Tensor &tensor) const {
  for (const auto &output : op_p->output->all)
    if (id == outId(output.first))
      return setOutTensor(output.first, tensor);
  throw error("insert() is given '{}', which is not an output that setup() describes", id);
}

poplar::Tensor Opx::cloneNcopy(poplar::program::Sequence &prog, const poplar::Tensor &tensor,
                               const std::string name) const {
  return poputil::duplicate(graph(), tensor, prog, name);
}

namespace {

struct IdentityGradOpx : Opx {
  using Opx::Opx;
  void grow(poplar::program::Sequence &prog) const override { setOutTensor(0, cloneNcopy(prog, getInTensor(0))); }
};

const OpxCreator<IdentityGradOpx> identityGradCreator(OperatorIdentifier(Domain::ai_graphcore, "IdentityGrad", 1));

} // namespace
} // namespace popx
} // namespace popart
