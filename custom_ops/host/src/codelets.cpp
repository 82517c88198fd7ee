// The vertex classes that a graph may use: those linked into this library, or those of files that it loads.
#include "model.hpp"

#include <cstdlib>
#include <cxxabi.h>
#include <dlfcn.h>
#include <mutex>

namespace ipu_host {
namespace {

// "Add<unsigned int, 2u>" and "Add<unsigned,2>" name one class.
std::string canonicalName(const std::string &name) {
  std::string result;
  for (const char c : name)
    if (c != ' ' && !(c == 'u' && !result.empty() && std::isdigit(result.back())))
      result += c;
  for (std::size_t at; (at = result.find("unsignedint")) != std::string::npos;)
    result.erase(at + 8, 3);
  return result;
}

// Static objects register classes, as this library or a file of codelets is loaded.
struct Registry {
  Codelets linked, *filling = &linked;
  VertexClass *last = nullptr;
  std::map<std::string, Codelets> files;
  std::mutex loading;
};

Registry &registry() {
  static Registry all;
  return all;
}

const Codelets &loadCodelets(const std::string &src, const std::string &flags) {
  const std::string reply = compileCodelets(src.c_str(), flags.c_str()), path = reply.substr(1);
  if (reply[0] != '+')
    fail(path);
  Registry &all = registry();
  const std::lock_guard<std::mutex> lock(all.loading);
  all.filling = &all.files[path];
  if (!dlopen(path.c_str(), RTLD_NOW))
    fail("addCodelets cannot load ", src, ": ", dlerror());
  return *all.filling;
}

} // namespace

CodeletCompiler compileCodelets = nullptr;

void addCodelet(const Codelet &codelet) {
  char *name = abi::__cxa_demangle(codelet.type->name(), nullptr, nullptr, nullptr);
  registry().last = &((*registry().filling)[canonicalName(name)] = {name, codelet, {}});
  std::free(name);
}

void addField(const Field &field) { registry().last->fields.push_back(field); }

const VertexClass *GraphState::findClass(const std::string &name) const {
  const std::string key = canonicalName(name);
  for (const Codelets *file : codelets) {
    const auto found = file->find(key);
    if (found != file->end())
      return &found->second;
  }
  return nullptr;
}

poplar::VertexRef addVertexOf(const VertexClass &type, poplar::ComputeSet cs) {
  if (!cs.set)
    fail("vertex ", type.name, " is added to a compute set that did not come from addComputeSet");
  cs.set->vertices.push_back({&type, cs.set, std::vector<Binding>(type.fields.size()), kUnmapped, 0, {}});
  return {&cs.set->vertices.back()};
}

void estimateVertices(GraphState &graph) {
  for (ComputeSet &set : graph.sets) {
    for (Vertex &vertex : set.vertices) {
      const auto estimator = graph.estimators.find(vertex.type);
      if (!vertex.cycles && estimator != graph.estimators.end())
        vertex.cycles = estimator->second({{&vertex}}, graph.target).cycles;
    }
  }
}

} // namespace ipu_host

namespace poplar {

using namespace ipu_host;

bool Graph::addCodelets(StringRef src, CodeletFileType, StringRef compileFlags) {
  const Codelets *file = compileCodelets ? &loadCodelets(src, compileFlags) : &registry().linked;
  const bool isNew = !std::count(impl->codelets.begin(), impl->codelets.end(), file);
  if (isNew)
    impl->codelets.push_back(file);
  return isNew;
}

bool Graph::hasCodelet(StringRef codeletName) const { return impl->findClass(codeletName); }

void Graph::registerPerfEstimator(StringRef vertexTypeName, PerfEstimateFunc f) {
  impl->estimators[impl->findClass(vertexTypeName)] = f;
}

VertexRef Graph::addVertex(ComputeSet cs, StringRef vertexType) {
  const std::string name = vertexType;
  if (const VertexClass *type = impl->findClass(name))
    return addVertexOf(*type, cs);
  if (impl->codelets.empty())
    fail("vertex ", name, " is added before graph().addCodelets(", compileCodelets ? "path" : "IPU_CODELETS", ")");
  std::string names;
  for (const Codelets *file : impl->codelets)
    for (const auto &entry : *file)
      names += text(names.empty() ? "" : ", ", entry.second.name);
  fail("there is no vertex class ", name, ". A template needs `template class Name<type>;`. The codelets have: ",
       names.empty() ? "none" : names);
}

} // namespace poplar
