// What a poplar::Graph and its programs are made of.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <ipu_host/codelet.hpp>
#include <map>
#include <poplar/Graph.hpp>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

namespace ipu_host {

template <class... Parts> std::string text(const Parts &...parts) {
  std::ostringstream stream;
  const bool each[] = {(stream << parts, true)...};
  static_cast<void>(each);
  return stream.str();
}

template <class... Parts> [[noreturn]] void fail(const Parts &...parts) { throw poplar::poplar_error(text(parts...)); }

constexpr std::size_t ceilDiv(std::size_t a, std::size_t b) { return (a + b - 1) / b; }
std::size_t product(const std::vector<std::size_t> &shape, std::size_t begin = 0, std::size_t end = SIZE_MAX);
std::string shapeText(const std::vector<std::size_t> &shape);
std::string describe(const poplar::Tensor &t); // Its name, type and shape.

std::size_t bytesOf(poplar::Type type);
double loadNumber(poplar::Type type, const char *from);
void storeNumber(poplar::Type type, double value, char *to);
double rounded(poplar::Type type, double value);

// Words and boxes are what gathers mostly move, and they move far quicker when the compiler knows their size.
inline void copyBytes(char *to, const char *from, std::size_t bytes) {
  if (bytes == 4)
    std::memcpy(to, from, 4);
  else if (bytes == 16)
    std::memcpy(to, from, 16);
  else
    std::memcpy(to, from, bytes);
}

// Memory that starts on a cache line, so that the host's vector loads do not straddle two.
class Buffer {
public:
  Buffer() = default;
  Buffer(std::size_t bytes, char fill) : storage(bytes + kLine, fill) {}
  char *data() { return storage.data() + -reinterpret_cast<std::uintptr_t>(storage.data()) % kLine; }

private:
  static constexpr std::size_t kLine = 64;
  std::vector<char> storage;
};

using Tile = std::uint16_t;
constexpr Tile kUnmapped = UINT16_MAX;

struct Variable {
  std::string name;
  poplar::Type type;
  std::vector<Tile> tiles; // one for each element
  std::string readOnly;    // why it may not be written, if so
  Buffer memory;
  bool allocated = false;
};

// Consecutive elements of one variable.
struct Run {
  Variable *variable;
  std::size_t begin, count;

  const Tile *tiles() const { return variable->tiles.data() + begin; }
  char *data() const { return variable->memory.data() + begin * bytesOf(variable->type); }
};

// The elements of a tensor, in row-major order.
struct View {
  explicit View(poplar::Type type) : type(type) {}
  void append(Run run);
  void append(const View &from, std::size_t begin, std::size_t count);
  std::string name() const { return runs.empty() ? "" : runs.front().variable->name; }

  // Calls visit(tile, offset, count) for each stretch of elements on one tile.
  template <class Visit> void eachStretch(Visit visit) const {
    for (std::size_t r = 0; r < runs.size(); ++r) {
      const Tile *tiles = runs[r].tiles();
      for (std::size_t i = 0, end = 0; i < runs[r].count; i = end) {
        while (end < runs[r].count && tiles[end] == tiles[i])
          ++end;
        visit(tiles[i], starts[r] + i, end - i);
      }
    }
  }

  poplar::Type type;
  std::vector<Run> runs;
  std::vector<std::size_t> starts; // each run's offset in the view
  std::size_t size = 0;

  // If set, the runs are not listed yet: they are those of `whole` from `first` on. Tensor::view() lists them.
  std::shared_ptr<const View> whole;
  std::size_t first = 0;
};

struct VertexClass {
  std::string name;
  Codelet codelet;
  std::vector<Field> fields;
};

struct Binding {
  std::vector<poplar::Tensor> edges;
  std::vector<double> state;
  bool set = false;
};

struct Vertex {
  const VertexClass *type;
  const ComputeSet *set;
  std::vector<Binding> bindings; // one for each field
  Tile tile = kUnmapped;
  std::uint64_t cycles = 0;
  std::vector<poplar::Tensor> literals; // numbers connected to fields, which live on the vertex's tile

  std::string describe() const;
  std::string describe(const Field &field) const { return text("field '", field.name, "' of ", describe()); }
};

struct ComputeSet {
  std::string name;
  std::deque<Vertex> vertices;
};

using Codelets = std::map<std::string, VertexClass>;

struct GraphState {
  explicit GraphState(const poplar::Target &target) : target(target) {}
  const VertexClass *findClass(const std::string &name) const;

  poplar::Target target;
  std::deque<Variable> variables;
  std::deque<ComputeSet> sets;
  std::vector<const Codelets *> codelets;
  std::deque<VertexClass> libraryClasses;
  std::map<const VertexClass *, poplar::PerfEstimateFunc> estimators;
  bool checked = false; // whether the costly checks are on
};

// From what addCodelets is given, to "+" and a library to load or "-" and an error. Null if the codelets are linked in.
using CodeletCompiler = const char *(*)(const char *src, const char *flags);
extern CodeletCompiler compileCodelets;

poplar::VertexRef addVertexOf(const VertexClass &type, poplar::ComputeSet cs);
void estimateVertices(GraphState &graph); // With the registered estimators.

// What one execution of a step is estimated to take on the device.
struct Cost {
  std::uint64_t computeSets = 0, exchangedBytes = 0, cycles = 0;
};

constexpr std::uint64_t kSyncCycles = 150;

// A PopLibs call: computed directly on the host, and charged what PopLibs' algorithm would cost.
struct LibraryCall {
  using Arguments = std::vector<char *>;
  std::vector<poplar::Tensor> reads, writes;
  std::function<void(const Arguments &reads, const Arguments &writes)> run;
  Cost cost;
  std::size_t scratchBytes; // on each tile
};

// One compute set that works on `t` where it lies.
Cost elementWiseCost(const poplar::Graph &graph, const poplar::Tensor &t);

struct Node {
  enum class Kind { Sequence, Execute, Copy, Repeat, While, If, Undefine, Library };
  Kind kind;
  std::string name;
  std::vector<poplar::program::Program> children;
  std::vector<poplar::Tensor> tensors;
  ComputeSet *set = nullptr;
  unsigned count = 0;
  LibraryCall call{};
};

poplar::program::Program libraryProgram(const std::string &name, LibraryCall call);

} // namespace ipu_host
