// Faults that Poplar would refuse, or that would give wrong results on a device and right ones by luck here.
#include "engine.hpp"

#include <tuple>

namespace ipu_host {
namespace {

bool writes(const Field &field) { return field.access == Access::Output || field.access == Access::InOut; }

std::string describeEdge(const BoundVertex &bound, const BoundEdge &edge) {
  return text(bound.vertex->describe(*edge.field), " (tensor '", edge.tensor.view().name(), "')");
}

// The vertex that is running under the costly checks, if any.
thread_local const BoundVertex *running = nullptr;

void runWatched(const BoundVertex &bound, bool reverseWorkers) {
  struct Watch {
    ~Watch() { running = nullptr; }
  } watch;
  running = &bound;
  bound.run(reverseWorkers);
}

// Runs a compute set several times from one starting state, and compares what each run leaves.
class Trials {
public:
  explicit Trials(const std::vector<BoundVertex> &vertices) : vertices(vertices) {
    for (const BoundVertex &bound : vertices) {
      for (const auto &state : bound.state)
        regions.push_back({state.first, state.second, &bound, nullptr});
      for (const BoundEdge &edge : bound.edges)
        if (writes(*edge.field))
          regions.push_back({edge.data(), edge.bytes(), &bound, &edge});
    }
    start = snapshot();
  }

  // The run that the others must match. Also catches a write to an Input.
  void runReference() {
    reset(true);
    for (const BoundVertex &bound : vertices) {
      std::vector<std::pair<const BoundEdge *, std::string>> inputs;
      for (const BoundEdge &edge : bound.edges)
        if (!writes(*edge.field) && !alsoWritten(bound, edge))
          inputs.emplace_back(&edge, std::string(edge.data(), edge.bytes()));
      runWatched(bound, false);
      for (const auto &input : inputs)
        if (std::memcmp(input.first->data(), input.second.data(), input.second.size()) != 0)
          fail(describeEdge(bound, *input.first), " is an Input, and the vertex wrote to it. Declare it InOut");
    }
    expected = snapshot();
  }

  void runVariant(bool junkOutputs, bool reverseVertices, bool reverseWorkers, const char *fault) {
    reset(junkOutputs);
    for (std::size_t i = 0; i < vertices.size(); ++i)
      runWatched(vertices[reverseVertices ? vertices.size() - 1 - i : i], reverseWorkers);
    const char *reference = expected.data();
    for (const Region &region : regions) {
      if (region.edge && std::memcmp(region.data, reference, region.bytes) != 0) {
        const std::size_t byte = std::mismatch(region.data, region.data + region.bytes, reference).first - region.data;
        fail("element ", byte / bytesOf(region.edge->tensor.elementType()), " of ",
             describeEdge(*region.bound, *region.edge), ' ', fault);
      }
      reference += region.bytes;
    }
  }

private:
  struct Region {
    char *data;
    std::size_t bytes;
    const BoundVertex *bound;
    const BoundEdge *edge; // null for the vertex's own state
  };

  static bool overlap(const BoundEdge &a, const BoundEdge &b) {
    return a.data() < b.data() + b.bytes() && b.data() < a.data() + a.bytes();
  }

  // A vertex may work in place, with one tensor as both its Input and its Output.
  static bool alsoWritten(const BoundVertex &bound, const BoundEdge &input) {
    return std::any_of(bound.edges.begin(), bound.edges.end(),
                       [&](const BoundEdge &edge) { return writes(*edge.field) && overlap(edge, input); });
  }

  static bool alsoRead(const BoundVertex &bound, const BoundEdge &output) {
    return std::any_of(bound.edges.begin(), bound.edges.end(),
                       [&](const BoundEdge &edge) { return !writes(*edge.field) && overlap(edge, output); });
  }

  std::string snapshot() const {
    std::string bytes;
    for (const Region &region : regions)
      bytes.append(region.data, region.bytes);
    return bytes;
  }

  void reset(bool junkOutputs) {
    const char *saved = start.data();
    for (const Region &region : regions) {
      if (region.edge && region.edge->field->access == Access::Output && !alsoRead(*region.bound, *region.edge))
        std::memset(region.data, junkOutputs ? junkFor(region.edge->tensor.elementType()) : 0, region.bytes);
      else
        std::memcpy(region.data, saved, region.bytes);
      saved += region.bytes;
    }
  }

  const std::vector<BoundVertex> &vertices;
  std::vector<Region> regions;
  std::string start, expected;
};

} // namespace

void indexOutOfRange(const Edge *edge, unsigned index) {
  if (!running)
    return;
  const auto found = std::find_if(running->edges.begin(), running->edges.end(),
                                  [&](const BoundEdge &bound) { return bound.edge->first == edge->first; });
  fail(found == running->edges.end() ? "a Vector of " + running->vertex->describe() : describeEdge(*running, *found),
       " has ", edge->count, " elements, and is indexed at ", index);
}

void runChecked(const std::vector<BoundVertex> &vertices) {
  Trials trials(vertices);
  trials.runReference();
  trials.runVariant(false, false, false,
                    "depends on what an Output held before: the vertex reads an Output, or leaves part of one "
                    "unwritten. Declare it InOut");
  trials.runVariant(true, true, false,
                    "depends on the order in which vertices run: one reads what another writes. Use two compute sets");
  trials.runVariant(true, false, true,
                    "depends on the order in which workers run. Give each worker elements of its own");
}

void requireMapped(const Variable &variable) {
  const auto gap = std::find(variable.tiles.begin(), variable.tiles.end(), kUnmapped);
  if (gap != variable.tiles.end())
    fail("element ", gap - variable.tiles.begin(), " of tensor '", variable.name,
         "' is not mapped to a tile. Call setTileMapping or poputil::mapTensorLinearly");
}

void requireConnected(const ComputeSet &set) {
  for (const Vertex &vertex : set.vertices) {
    if (vertex.tile == kUnmapped)
      fail(vertex.describe(), " is not mapped to a tile. Call setTileMapping");
    for (std::size_t f = 0; f < vertex.bindings.size(); ++f) {
      const Field &field = vertex.type->fields[f];
      const Binding &binding = vertex.bindings[f];
      const bool gaps =
          std::any_of(binding.edges.begin(), binding.edges.end(), [](const poplar::Tensor &t) { return !t.valid(); });
      if (field.access != Access::State && (!binding.set || gaps))
        fail(vertex.describe(field), " is not connected");
      if (field.constant && !binding.set)
        fail(vertex.describe(field), " is const and has no value. Call setInitialValue");
    }
  }
}

void requireWritable(const poplar::Tensor &t, const std::string &writer) {
  for (const Run &run : t.view().runs)
    if (!run.variable->readOnly.empty())
      fail(writer, " writes to tensor '", run.variable->name, "', which is ", run.variable->readOnly);
}

void requireOneWriter(const ComputeSet &set) {
  struct Write {
    Run run;
    const Vertex *vertex;
    const Field *field;
  };
  std::vector<Write> all;
  for (const Vertex &vertex : set.vertices)
    for (std::size_t f = 0; f < vertex.bindings.size(); ++f)
      if (writes(vertex.type->fields[f]))
        for (const auto &t : vertex.bindings[f].edges)
          for (const Run &run : t.view().runs) {
            if (!run.variable->readOnly.empty())
              requireWritable(t, vertex.describe(vertex.type->fields[f]));
            all.push_back({run, &vertex, &vertex.type->fields[f]});
          }
  std::sort(all.begin(), all.end(), [](const Write &a, const Write &b) {
    return std::tie(a.run.variable, a.run.begin) < std::tie(b.run.variable, b.run.begin);
  });
  for (std::size_t i = 1; i < all.size(); ++i) {
    const Write &a = all[i - 1], &b = all[i];
    if (a.run.variable == b.run.variable && b.run.begin < a.run.begin + a.run.count)
      fail("element ", b.run.begin, " of tensor '", b.run.variable->name, "' is written by both ",
           a.vertex->describe(*a.field), " and ", b.vertex->describe(*b.field));
  }
}

} // namespace ipu_host
