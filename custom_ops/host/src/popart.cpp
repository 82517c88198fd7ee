// The parts of PopART's Op and Opx that are not in their headers.
#include "model.hpp"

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

int64_t TensorInfo::dim(int i) const {
  if (i < 0 || i >= rank())
    throw error("a tensor of shape {} has no dimension {}", dims, i);
  return dims[i];
}

int64_t TensorInfo::nelms() const { return ipu_host::product(shape_szt()); }

view::Regions Op::modifies(InIndex) const { return {}; }
view::Regions Op::aliases(InIndex, OutIndex) const { return {}; }
void Op::setup() { throw error("the Op has no setup()"); }
const std::vector<GradInOutMapper> &Op::gradInputInfo() const { throw error("the Op is not a gradient op"); }
const std::map<int, int> &Op::gradOutToNonGradIn() const { throw error("the Op is not a gradient op"); }

const TensorInfo &Op::inInfo(InIndex index) const {
  if (!hasInput(index))
    throw error("input {} is read, but the op was given {}", index, inTensorCount());
  return inputInfos[index];
}

const TensorInfo &Op::outInfo(OutIndex index) const {
  if (!outputInfos.count(index))
    throw error("setup() does not describe output {}", index);
  return outputInfos.at(index);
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

const poplar::Tensor &Opx::get(TensorId id) const {
  for (const auto &input : dv_p->inputs)
    if (id == inId(input.first))
      return input.second;
  throw error("get() is given '{}', which is not one of the op's inputs", id);
}

void Opx::insert(TensorId id, const poplar::Tensor &tensor) const {
  for (const auto &output : op_p->outputInfos)
    if (id == outId(output.first))
      return setOutTensor(output.first, tensor);
  throw error("insert() is given '{}', which is not an output that setup() describes", id);
}

poplar::Tensor Opx::cloneNcopy(poplar::program::Sequence &prog, const poplar::Tensor &tensor,
                               const std::string name) const {
  return poputil::duplicate(graph(), tensor, prog, name);
}

} // namespace popx
} // namespace popart
