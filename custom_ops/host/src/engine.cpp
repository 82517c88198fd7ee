#include "engine.hpp"

namespace ipu_host {
namespace {

const void *identity(const Node &node) { return node.set ? static_cast<const void *>(node.set) : &node; }

bool isTrue(const poplar::Tensor &predicate) {
  return loadNumber(predicate.elementType(), predicate.view().runs[0].data()) != 0;
}

bool shareVariable(const View &a, const View &b) {
  std::vector<const Variable *> variables;
  for (const Run &run : a.runs)
    if (variables.empty() || variables.back() != run.variable)
      variables.push_back(run.variable);
  std::sort(variables.begin(), variables.end());
  return std::any_of(b.runs.begin(), b.runs.end(), [&](const Run &run) {
    return std::binary_search(variables.begin(), variables.end(), run.variable);
  });
}

// Makes the piece part of the last move if it continues its steps.
void addMove(std::vector<Move> &moves, char *to, const char *from, std::size_t bytes) {
  const auto distance = [](const char *a, const char *b) {
    return static_cast<std::ptrdiff_t>(reinterpret_cast<std::uintptr_t>(b) - reinterpret_cast<std::uintptr_t>(a));
  };
  if (!moves.empty() && moves.back().bytes == bytes) {
    Move &last = moves.back();
    const std::ptrdiff_t toStep = distance(last.to, to), fromStep = distance(last.from, from), count = last.count;
    if (count == 1)
      last.toStep = toStep, last.fromStep = fromStep;
    if (toStep == count * last.toStep && fromStep == count * last.fromStep)
      return static_cast<void>(++last.count);
  }
  moves.push_back({to, from, bytes});
}

// With `bytes` as a constant, a piece is one load and one store.
template <class Size> void applyPieces(const Move move, Size bytes) {
  for (std::ptrdiff_t i = 0, count = move.count; i < count; ++i)
    std::memcpy(move.to + i * move.toStep, move.from + i * move.fromStep, bytes);
}

// Pairs off the runs of two views of one size.
std::vector<Move> directMoves(const View &from, const View &to) {
  std::vector<Move> moves;
  const std::size_t width = bytesOf(from.type);
  for (std::size_t done = 0, f = 0, t = 0; done < from.size;) {
    const std::size_t fromEnd = from.starts[f] + from.runs[f].count, toEnd = to.starts[t] + to.runs[t].count;
    const std::size_t end = std::min(fromEnd, toEnd);
    addMove(moves, to.runs[t].data() + (done - to.starts[t]) * width,
            from.runs[f].data() + (done - from.starts[f]) * width, (end - done) * width);
    f += end == fromEnd;
    t += end == toEnd;
    done = end;
  }
  return moves;
}

std::function<void()> lowerCopy(const poplar::Tensor &from, const poplar::Tensor &to) {
  if (!shareVariable(from.view(), to.view()))
    return [moves = directMoves(from.view(), to.view())] { apply(moves); };
  // All of the source is read before any of it is overwritten.
  auto buffer = std::make_shared<Buffer>(from.numElements() * bytesOf(from.elementType()), 0);
  std::vector<Move> moves;
  addGather(moves, from, buffer->data());
  addScatter(moves, buffer->data(), to);
  return [buffer, moves] { apply(moves); };
}

std::function<void()> lowerCall(const LibraryCall &call) {
  auto staging = std::make_shared<Staging>();
  LibraryCall::Arguments reads, writes;
  for (const auto &t : call.reads)
    reads.push_back(staging->place(t, Access::Input));
  for (const auto &t : call.writes)
    writes.push_back(staging->place(t, Access::Output));
  return [staging, reads, writes, run = call.run] {
    staging->gather();
    run(reads, writes);
    staging->scatter();
  };
}

[[noreturn]] void failStopped(const Vertex &vertex) {
  fail(vertex.describe(), " returned false, which stops the device");
}

void fillWithJunk(const poplar::Tensor &t) {
  for (const Run &run : t.view().runs)
    std::memset(run.data(), junkFor(t.elementType()), run.count * bytesOf(t.elementType()));
}

} // namespace

void apply(const std::vector<Move> &moves) {
  for (const Move &move : moves) {
    if (move.bytes == 4)
      applyPieces(move, std::integral_constant<std::size_t, 4>());
    else if (move.bytes == 16)
      applyPieces(move, std::integral_constant<std::size_t, 16>());
    else
      applyPieces(move, move.bytes);
  }
}

void addGather(std::vector<Move> &moves, const poplar::Tensor &from, char *to) {
  const View &view = from.view();
  const std::size_t width = bytesOf(view.type);
  for (std::size_t r = 0; r < view.runs.size(); ++r)
    addMove(moves, to + view.starts[r] * width, view.runs[r].data(), view.runs[r].count * width);
}

void addScatter(std::vector<Move> &moves, const char *from, const poplar::Tensor &to) {
  const View &view = to.view();
  const std::size_t width = bytesOf(view.type);
  for (std::size_t r = 0; r < view.runs.size(); ++r)
    addMove(moves, view.runs[r].data(), from + view.starts[r] * width, view.runs[r].count * width);
}

char *Staging::place(const poplar::Tensor &t, Access access) {
  if (t.view().runs.size() == 1)
    return t.view().runs[0].data();
  buffers.emplace_back(t.numElements() * bytesOf(t.elementType()), junkFor(t.elementType()));
  char *memory = buffers.back().data();
  if (access != Access::Output)
    addGather(before, t, memory);
  if (access != Access::Input)
    addScatter(after, memory, t);
  return memory;
}

void BoundVertex::run(bool reverseWorkers) const {
  if (!vertex->type->codelet.run(object, reverseWorkers))
    failStopped(*vertex);
}

BoundSet::BoundSet(const ComputeSet &set) {
  const auto slot = [](const Vertex &vertex) { return ceilDiv(vertex.type->codelet.bytes, 8) * 8; };
  const auto allocate = [&](std::size_t bytes) {
    vectors.emplace_back(bytes, 0);
    return vectors.back().data();
  };
  std::size_t total = 0;
  for (const Vertex &vertex : set.vertices)
    total += slot(vertex);
  objects = Buffer(total, 0);

  char *object = objects.data();
  for (const Vertex &vertex : set.vertices) {
    BoundVertex bound{&vertex, object, {}, {{object, vertex.type->codelet.bytes}}};
    for (std::size_t f = 0; f < vertex.bindings.size(); ++f) {
      const Field &field = vertex.type->fields[f];
      const Binding &binding = vertex.bindings[f];
      const poplar::Type type(field.scalar);
      char *memory = object + field.offset;
      // A Vector of state or of edges points at its items.
      if (field.list || (field.access == Access::State && field.vector)) {
        const unsigned count = binding.edges.size() + binding.state.size();
        const std::size_t bytes = count * (field.list ? sizeof(Edge) : bytesOf(type));
        memory = static_cast<char *>((new (memory) Edge{allocate(bytes), count})->first);
        bound.state.emplace_back(memory, bytes);
      }
      for (std::size_t i = 0; i < binding.state.size(); ++i)
        storeNumber(type, binding.state[i], memory + i * bytesOf(type));
      for (const auto &t : binding.edges) {
        bound.edges.push_back(
            {&field, t, new (memory) Edge{staging.place(t, field.access), unsigned(t.numElements())}});
        memory += sizeof(Edge);
      }
    }
    vertices.push_back(std::move(bound));
    calls.emplace_back(vertex.type->codelet.run, object);
    object += slot(vertex);
  }
}

void BoundSet::run(bool checked) const {
  staging.gather();
  if (checked)
    runChecked(vertices);
  else
    for (const auto &call : calls)
      if (!call.first(call.second, false))
        failStopped(*vertices[&call - calls.data()].vertex);
  staging.scatter();
}

Engine::Engine(GraphState &graph, const poplar::program::Program &program, bool checked)
    : graph(graph), checked(checked) {
  for (const ComputeSet &set : graph.sets)
    requireConnected(set);
  for (const Variable &variable : graph.variables)
    requireMapped(variable);
  survey(*program.node);
  peak = peakTileBytes(graph, allSteps);
  for (Variable &variable : graph.variables)
    if (!variable.allocated)
      variable.memory = Buffer(variable.tiles.size() * bytesOf(variable.type), junkFor(variable.type));
  main = lower(*program.node);
}

void Engine::run() {
  for (Step &step : allSteps)
    step.executions = 0;
  main();
}

// Checks and costs each step, before any memory is given out.
void Engine::survey(const Node &node) {
  for (const auto &child : node.children) {
    if (!child.node)
      fail("a default-constructed poplar::program::Program is used");
    survey(*child.node);
  }
  if (stepOf.count(identity(node)))
    return;
  if (node.kind == Node::Kind::Execute) {
    requireOneWriter(*node.set);
    allSteps.push_back(costOf(*node.set, graph.target));
  } else if (node.kind == Node::Kind::Copy) {
    requireWritable(node.tensors[1], node.name);
    allSteps.push_back(costOfCopy(node, graph.target));
  } else if (node.kind == Node::Kind::Library) {
    for (const auto &t : node.call.writes)
      requireWritable(t, node.name);
    allSteps.push_back(
        {node.name, node.call.cost, std::vector<std::size_t>(graph.target.getNumTiles(), node.call.scratchBytes)});
  } else {
    return;
  }
  stepOf[identity(node)] = &allSteps.back();
}

Engine::Action Engine::lower(const Node &node) {
  const auto step = stepOf.find(identity(node));
  if (step == stepOf.end())
    return lowerControl(node);
  return [executions = &step->second->executions, action = lowerStep(node)] {
    ++*executions;
    action();
  };
}

Engine::Action Engine::lowerStep(const Node &node) {
  if (node.kind == Node::Kind::Copy)
    return lowerCopy(node.tensors[0], node.tensors[1]);
  if (node.kind == Node::Kind::Library)
    return lowerCall(node.call);
  if (!boundSets.count(node.set))
    boundSets.emplace(node.set, *node.set);
  return [set = &boundSets.at(node.set), this] { set->run(checked); };
}

Engine::Action Engine::lowerControl(const Node &node) {
  std::vector<Action> parts;
  for (const auto &child : node.children)
    parts.push_back(lower(*child.node));
  const auto tensor = node.tensors.empty() ? poplar::Tensor() : node.tensors[0];
  switch (node.kind) {
  case Node::Kind::Repeat:
    return [parts = std::move(parts), count = node.count] {
      for (unsigned i = 0; i < count; ++i)
        parts[0]();
    };
  case Node::Kind::While:
    return [parts = std::move(parts), tensor] {
      for (parts[0](); isTrue(tensor); parts[0]())
        parts[1]();
    };
  case Node::Kind::If:
    return [parts = std::move(parts), tensor] { parts[isTrue(tensor) ? 0 : 1](); };
  case Node::Kind::Undefine:
    return [tensor, this] {
      if (checked)
        fillWithJunk(tensor);
    };
  default:
    return [parts = std::move(parts)] {
      for (const Action &part : parts)
        part();
    };
  }
}

} // namespace ipu_host
