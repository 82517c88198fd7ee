// The C interface that host_op.py calls. A call that fails returns null, and leaves its message for ipu_host_error.
#include "instance.hpp"

#include <popart/opmanager.hpp>

namespace ipu_host {
namespace {
thread_local std::string reply;
}

const char *answer(const std::function<std::string()> &call) {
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

} // namespace ipu_host

using ipu_host::answer;
using ipu_host::Instance;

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

void ipu_host_set_compiler(ipu_host::CodeletCompiler compiler) { ipu_host::compileCodelets = compiler; }
void ipu_host_add_codelets(void *op, const char *path) { static_cast<Instance *>(op)->codelets.push_back(path); }

const char *ipu_host_add_input(void *op, int index, const char *dtype, const int64_t *shape, int rank) {
  return answer([&] {
    static_cast<Instance *>(op)->inputs[index] = {ipu_host::deviceDataTypeOf(dtype), {shape, shape + rank}};
    return "";
  });
}

const char *ipu_host_modified(void *op) {
  return answer([&] { return static_cast<Instance *>(op)->modified(); });
}

const char *ipu_host_gradients(void *op) {
  return answer([&] { return static_cast<Instance *>(op)->gradients(); });
}

const char *ipu_host_become_gradient(void *op, int which) {
  return answer([&] { return static_cast<Instance *>(op)->becomeGradient(which), ""; });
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
