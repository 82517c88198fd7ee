// The C interface that host_op.py calls: all that a host library exports. It does for one op what a PopART session
// does for a model. A call that fails returns 0 or null, and leaves its message for ipu_host_error.
#include "engine.hpp"

#include <popart/opmanager.hpp>
#include <popart/popx/devicex.hpp>
#include <popart/popx/opx.hpp>
#include <popart/popx/opxmanager.hpp>
#include <popart/region.hpp>
#include <popart/shapeinference.hpp>

#include <set>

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

class Instance {
public:
  Instance(const char *domain, const char *type) : opid(domain, type, 1) {}

  // One line for each output: its dtype, then its dimensions.
  std::string setup() {
    const auto factory = popart::OpManager::factories().find(opid);
    if (factory == popart::OpManager::factories().end())
      fail("no OpCreator registers version 1, the only one that customOp can reach");
    op = factory->second({opid, {}, attributes});
    op->inputInfos = inputs;
    op->setup();
    requireSameInference();
    std::string lines;
    for (int i = 0; i < int(op->outputInfos.size()); ++i) {
      const auto &info = static_cast<const popart::Op &>(*op).outInfo(i);
      lines += deviceType(info.dataType()).numpy;
      for (const auto extent : info.shape())
        lines += text(' ', extent);
      lines += '\n';
    }
    return lines;
  }

  void grow(unsigned tiles, bool checked) {
    const auto factory = popart::popx::OpxManager::factories().find(opid);
    if (factory == popart::popx::OpxManager::factories().end())
      fail("no OpxCreator is registered for it");
    device = std::make_unique<popart::popx::Devicex>(tiles);
    for (int i = 0; i < op->inTensorCount(); ++i)
      addInput(i, checked);
    poplar::program::Sequence program;
    factory->second(op.get(), device.get())->grow(program);
    for (const auto &output : op->outputInfos)
      requireOutput(output.first, output.second);
    engine = std::make_unique<Engine>(device->graph.state(), program, checked);
  }

  void run(const char *const *from, char *const *to) {
    for (const auto &input : device->inputs) {
      moves.clear();
      addScatter(moves, from[input.first], input.second);
      apply(moves);
    }
    engine->run();
    for (const auto &output : device->outputs) {
      moves.clear();
      addGather(moves, output.second, to[output.first]);
      apply(moves);
    }
  }

  // The peak bytes on a tile, the steps in the code and the kinds of vertex.
  // Then a line for each step: totals over the last run, and its name.
  std::string profile() const {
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

  popart::Attributes attributes;
  std::vector<popart::TensorInfo> inputs;

private:
  void requireSameInference() const {
    const auto function = popart::RegisterShapeInferenceFunction::functions().find(opid);
    if (function == popart::RegisterShapeInferenceFunction::functions().end())
      return;
    std::map<int, popart::TensorInfo> byIndex;
    for (const auto &input : inputs)
      byIndex.emplace(byIndex.size(), input);
    popart::ShapeInferenceContext context(byIndex, attributes, op->outputInfos.size());
    function->second(context);
    for (const auto &output : context.getOutputInfos())
      if (output.second != op->outputInfos[output.first])
        fail("output ", output.first, " is ", op->outputInfos[output.first], " in setup(), but ", output.second,
             " in the shape inference function");
  }

  // PopART lets an op overwrite an input without saying so, unless opxModifyChecking is on.
  void addInput(int i, bool checked) {
    auto &graph = device->graph;
    device->inputs[i] = graph.addVariable(deviceType(inputs[i].dataType()).poplar, inputs[i].shape_szt(),
                                          poplar::VariableMappingMethod::LINEAR, text("input ", i));
    const auto modified = op->modifies(i);
    if (checked && std::all_of(modified.begin(), modified.end(), [](const auto &region) { return region.isEmpty(); }))
      graph.state().variables.back().readOnly =
          "an input that Op::modifies does not declare, so other ops may still read it. Work on a cloneNcopy";
  }

  void requireOutput(int i, const popart::TensorInfo &info) const {
    if (!device->outputs.count(i))
      fail("grow() does not call setOutTensor for output ", i);
    const auto &t = device->outputs.at(i);
    if (t.elementType() != deviceType(info.dataType()).poplar ||
        withoutLeadingOnes(t.shape()) != withoutLeadingOnes(info.shape_szt()))
      fail("output ", i, " is ", info, " in setup(), but grow() gives tensor '", t.view().name(), "', ",
           t.elementType(), ' ', shapeText(t.shape()));
  }

  popart::OperatorIdentifier opid;
  std::unique_ptr<popart::Op> op;
  std::unique_ptr<popart::popx::Devicex> device;
  std::unique_ptr<Engine> engine;
  std::vector<Move> moves;
};

thread_local std::string reply; // Valid until the thread's next call.

template <class Call> const char *answer(Call call) {
  try {
    reply = call();
    return reply.c_str();
  } catch (const std::exception &error) {
    reply = error.what();
  } catch (...) {
    reply = "the op threw something other than a std::exception";
  }
  return nullptr;
}

} // namespace
} // namespace ipu_host

using ipu_host::answer;
using ipu_host::Instance;

#pragma GCC visibility push(default)
extern "C" {

const char *ipu_host_error() { return ipu_host::reply.c_str(); }

// One line for each op: its domain, a tab, and its type.
const char *ipu_host_ops() {
  return answer([] {
    std::string lines;
    for (const auto &entry : popart::OpManager::factories())
      lines += entry.first.domain + '\t' + entry.first.type + '\n';
    return lines;
  });
}

void *ipu_host_new(const char *domain, const char *type) { return new Instance(domain, type); }
void ipu_host_delete(void *op) { delete static_cast<Instance *>(op); }

// A negative count means one value, not a list.
void ipu_host_set_ints(void *op, const char *name, const int64_t *values, int count) {
  auto &attributes = static_cast<Instance *>(op)->attributes;
  count < 0 ? attributes.setAttribute(name, *values)
            : attributes.setAttribute(name, popart::Attributes::Ints(values, values + count));
}

void ipu_host_set_floats(void *op, const char *name, const float *values, int count) {
  auto &attributes = static_cast<Instance *>(op)->attributes;
  count < 0 ? attributes.setAttribute(name, *values)
            : attributes.setAttribute(name, popart::Attributes::Floats(values, values + count));
}

void ipu_host_set_string(void *op, const char *name, const char *value, int count) {
  static_cast<Instance *>(op)->attributes.setAttribute(name, std::string(value, count));
}

const char *ipu_host_add_input(void *op, const char *dtype, const int64_t *shape, int rank) {
  return answer([&] {
    static_cast<Instance *>(op)->inputs.emplace_back(ipu_host::deviceType(dtype).popart,
                                                     popart::Shape(shape, shape + rank));
    return "";
  });
}

const char *ipu_host_setup(void *op) {
  return answer([&] { return static_cast<Instance *>(op)->setup(); });
}

const char *ipu_host_grow(void *op, int tiles, int checked) {
  return answer([&] { return static_cast<Instance *>(op)->grow(tiles, checked), ""; });
}

const char *ipu_host_run(void *op, const char *const *inputs, char *const *outputs) {
  return answer([&] { return static_cast<Instance *>(op)->run(inputs, outputs), ""; });
}

const char *ipu_host_profile(void *op) {
  return answer([&] { return static_cast<Instance *>(op)->profile(); });
}

} // extern "C"
#pragma GCC visibility pop
