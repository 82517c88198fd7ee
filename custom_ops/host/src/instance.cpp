#include "instance.hpp"

#include <popart/opmanager.hpp>
#include <popart/popx/opx.hpp>
#include <popart/popx/opxmanager.hpp>
#include <popart/shapeinference.hpp>

namespace ipu_host {
namespace {

using popart::DataType;

struct DeviceType {
  const char *numpy;
  DataType popart;
  poplar::Type poplar;
};

constexpr DeviceType kDeviceTypes[] = {
    {"float32", DataType::FLOAT, poplar::FLOAT},   {"float16", DataType::FLOAT16, poplar::HALF},
    {"int32", DataType::INT32, poplar::INT},       {"uint32", DataType::UINT32, poplar::UNSIGNED_INT},
    {"int16", DataType::INT16, poplar::SHORT},     {"uint16", DataType::UINT16, poplar::UNSIGNED_SHORT},
    {"int8", DataType::INT8, poplar::SIGNED_CHAR}, {"uint8", DataType::UINT8, poplar::UNSIGNED_CHAR},
    {"bool", DataType::BOOL, poplar::BOOL},
};

const DeviceType &deviceType(const std::string &numpy) {
  for (const auto &type : kDeviceTypes)
    if (numpy == type.numpy)
      return type;
  fail("an IPU has no ", numpy, " tensors");
}

const DeviceType &deviceType(DataType wanted) {
  for (const auto &type : kDeviceTypes)
    if (wanted == type.popart)
      return type;
  fail("an IPU has no ", wanted, " tensors");
}

std::vector<std::size_t> withoutLeadingOnes(std::vector<std::size_t> shape) {
  shape.erase(shape.begin(), std::find_if(shape.begin(), shape.end(), [](std::size_t n) { return n != 1; }));
  return shape;
}

bool modifies(const popart::Op &op, int input) {
  const auto regions = op.modifies(input);
  return std::any_of(regions.begin(), regions.end(), [](const auto &region) { return !region.isEmpty(); });
}

// PopART lets an op overwrite an input without saying so, unless opxModifyChecking is on.
void addInput(const popart::Op &op, popart::popx::Devicex &device, int i, bool checked) {
  const auto &info = op.inInfo(i);
  device.inputs[i] = device.graph.addVariable(deviceType(info.dataType()).poplar, info.shape_szt(),
                                              poplar::VariableMappingMethod::LINEAR, text("input ", i));
  if (checked && !modifies(op, i))
    device.graph.state().variables.back().readOnly =
        "an input that Op::modifies does not declare, so other ops may still read it. Work on a cloneNcopy";
}

void requireOutput(const popart::popx::Devicex &device, int i, const popart::TensorInfo &info) {
  if (!device.outputs.count(i))
    fail("grow() does not call setOutTensor for output ", i);
  const auto &t = device.outputs.at(i);
  if (t.elementType() != deviceType(info.dataType()).poplar ||
      withoutLeadingOnes(t.shape()) != withoutLeadingOnes(info.shape_szt()))
    fail("output ", i, " is ", info, " in setup(), but grow() gives tensor '", t.view().name(), "', ",
         t.elementType(), ' ', shapeText(t.shape()));
}

poplar::program::Sequence growInto(popart::popx::Devicex &device, popart::Op &op, bool checked) {
  const auto factory = popart::popx::OpxManager::factories().find(op.opid);
  if (factory == popart::popx::OpxManager::factories().end())
    fail("no OpxCreator is registered for ", op.opid);
  for (const auto &input : op.input->all)
    addInput(op, device, input.first, checked);
  poplar::program::Sequence program;
  factory->second(&op, &device)->grow(program);
  for (const auto &output : op.output->all)
    requireOutput(device, output.first, output.second->info);
  return program;
}

} // namespace

DataType deviceDataTypeOf(const std::string &numpy) { return deviceType(numpy).popart; }

DataType dataTypeOf(const std::string &numpy) {
  return numpy == "int64" ? DataType::INT64 : numpy == "float64" ? DataType::DOUBLE : deviceType(numpy).popart;
}

const char *numpyName(DataType type) {
  return type == DataType::INT64 ? "int64" : type == DataType::DOUBLE ? "float64" : deviceType(type).numpy;
}

std::string Instance::setup() {
  if (!forward) {
    const auto factory = popart::OpManager::factories().find(opid);
    if (factory == popart::OpManager::factories().end())
      fail("no OpCreator registers version 1, the only one that customOp can reach");
    op = factory->second({opid, {}, attributes});
  }
  if (op->requiresRandomSeed())
    lacks("the seed that Op::requiresRandomSeed asks for");
  for (const auto &input : inputs)
    (*op->input)[input.first].info = input.second;
  op->setup();
  if (!forward)
    requireSameInference();
  std::string lines;
  for (int i = 0; !forward && i < op->outTensorCount(); ++i)
    op->outTensor(i); // Throws if there is a gap.
  for (const auto &output : op->output->all) {
    lines += text(output.first, ' ', deviceType(output.second->info.dataType()).numpy);
    for (const auto extent : output.second->info.shape())
      lines += text(' ', extent);
    lines += '\n';
  }
  return lines;
}

std::string Instance::modified() const {
  std::string indices;
  for (const auto &input : inputs)
    indices += modifies(*op, input.first) ? text(input.first, ' ') : "";
  return indices;
}

std::string Instance::gradients() {
  std::string lines;
  for (const auto &gradient : op->getGradOps()) {
    for (const auto &input : gradient->gradInputInfo())
      lines += text(input.iGrad, ' ', int(input.type), ' ', input.iNonGrad, ' ');
    lines += '\n';
    for (const auto &output : gradient->gradOutToNonGradIn())
      lines += text(output.first, ' ', output.second, ' ');
    lines += '\n';
  }
  return lines;
}

void Instance::becomeGradient(unsigned which) {
  auto gradient = std::move(op->getGradOps().at(which));
  // It may be a copy of the forward op, whose tensors it then shares.
  gradient->input = std::make_shared<popart::TensorIndexMap>("input");
  gradient->output = std::make_shared<popart::TensorIndexMap>("output");
  forward = std::exchange(op, std::move(gradient));
  inputs.clear();
}

std::unique_ptr<popart::popx::Devicex> Instance::withCodelets(unsigned tiles) const {
  auto fresh = std::make_unique<popart::popx::Devicex>(tiles);
  for (const auto &path : codelets)
    fresh->graph.addCodelets(path);
  return fresh;
}

void Instance::grow(unsigned tiles, bool checked) {
  device = withCodelets(tiles);
  GraphState &graph = device->graph.state();
  graph.checked = checked;
  if (forward) { // In PopART the two share a graph, so the gradient finds the codelets that the forward op added.
    const auto before = withCodelets(tiles);
    growInto(*before, *forward, false);
    graph.codelets = before->graph.state().codelets;
    graph.estimators = before->graph.state().estimators;
  }
  const auto program = growInto(*device, *op, checked);
  estimateVertices(graph);
  engine = std::make_unique<Engine>(graph, program, checked);
}

void Instance::run(const char *const *from, char *const *to) {
  for (const auto &input : device->inputs) {
    moves.clear();
    addScatter(moves, *from++, input.second);
    apply(moves);
  }
  engine->run();
  for (const auto &output : device->outputs) {
    moves.clear();
    addGather(moves, output.second, *to++);
    apply(moves);
  }
}

std::string Instance::profile() const {
  std::size_t written = 0;
  std::set<std::string> codelets;
  for (const Step &step : engine->steps()) {
    written += std::max<std::size_t>(step.cost.computeSets, 1);
    if (step.set)
      for (const Vertex &vertex : step.set->vertices)
        codelets.insert(vertex.type->name);
  }
  std::string lines = text(engine->peakBytes(), ' ', written, ' ', codelets.size(), '\n');
  for (const Step &step : engine->steps()) {
    const auto times = step.executions;
    std::string name = step.name;
    std::replace(name.begin(), name.end(), '\n', ' ');
    lines += text(times * step.cost.computeSets, ' ', times * step.cost.exchangedBytes, ' ', times * step.cost.cycles,
                  ' ', step.busiestShare, ' ', name, '\n');
  }
  return lines;
}

void Instance::requireSameInference() const {
  const auto function = popart::RegisterShapeInferenceFunction::functions().find(opid);
  if (function == popart::RegisterShapeInferenceFunction::functions().end())
    return;
  popart::ShapeInferenceContext context(inputs, attributes, op->outTensorCount());
  function->second(context);
  for (const auto &output : context.getOutputInfos())
    if (output.second != op->outInfo(output.first))
      fail("output ", output.first, " is ", op->outInfo(output.first), " in setup(), but ", output.second,
           " in the shape inference function");
}

} // namespace ipu_host

poplar::Type popart::popx::popType(DataType type) { return ipu_host::deviceType(type).poplar; }
