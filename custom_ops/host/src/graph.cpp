// poplar::Graph: variables, their tiles, and vertices with their connections.
#include "engine.hpp"

#include <poputil/TileMapping.hpp>

namespace ipu_host {
namespace {

template <class Items> std::string namesOf(const Items &items) {
  std::string names;
  for (const auto &item : items)
    names += text(names.empty() ? "" : ", ", item.name);
  return names.empty() ? "none" : names;
}

struct FieldOfVertex {
  const Field &field;
  Binding &binding;
  const Vertex &vertex;

  template <class... Parts> [[noreturn]] void refuse(const Parts &...parts) const {
    fail(vertex.describe(field), ' ', parts...);
  }
};

FieldOfVertex findField(const poplar::FieldRef &ref) {
  const auto &fields = ref.vertex->type->fields;
  for (std::size_t i = 0; i < fields.size(); ++i)
    if (ref.name == fields[i].name)
      return {fields[i], ref.vertex->bindings[i], *ref.vertex};
  fail(ref.vertex->describe(), " has no field '", ref.name, "'. Its fields: ", namesOf(fields));
}

const poplar::Tensor &checkedEdge(const FieldOfVertex &to, const poplar::Tensor &t) {
  const poplar::Type wanted(to.field.scalar);
  if (to.field.access == Access::State)
    to.refuse("is not an Input, Output or InOut; give it a value with setInitialValue");
  if (t.elementType() != wanted)
    to.refuse("holds ", wanted, ", but tensor '", t.view().name(), "' is ", t.elementType());
  if (t.rank() != (to.field.vector ? 1u : 0u))
    to.refuse("takes ", to.field.vector ? "a vector" : "a scalar", ", but tensor '", t.view().name(), "' has shape ",
              shapeText(t.shape()));
  return t;
}

Tile checkedTile(const poplar::Target &target, unsigned tile, const std::string &what) {
  if (tile >= target.getNumTiles())
    fail(what, " is mapped to tile ", tile, ", but there are ", target.getNumTiles(), " tiles");
  return tile;
}

} // namespace

std::string Vertex::describe() const {
  return text("vertex ", type->name, tile == kUnmapped ? "" : text(" on tile ", tile), " in compute set '", set->name,
              "'");
}

} // namespace ipu_host

namespace poplar {

using namespace ipu_host;

Graph::Graph(const Target &target) : impl(new GraphState(target)) {}
Graph::~Graph() = default;
const Target &Graph::getTarget() const { return impl->target; }

Tensor Graph::addVariable(const Type &type, ArrayRef<std::size_t> shape, const DebugContext &debugContext) {
  const std::vector<std::size_t> dims(shape.begin(), shape.end());
  const auto given = debugContext.getPathName();
  const auto name = given.empty() ? text("variable ", impl->variables.size()) : given;
  const std::size_t count = product(dims);
  const std::size_t room = std::size_t{getTarget().getNumTiles()} * getTarget().getBytesPerTile();
  if (count > room / bytesOf(type))
    fail("tensor '", name, "' of shape ", shapeText(dims), " is larger than all ", getTarget().getNumTiles(),
         " tiles together (", room, " bytes)");
  impl->variables.push_back({name, type, std::vector<Tile>(count, kUnmapped), {}, {}});
  auto view = std::make_shared<View>(type);
  view->append({&impl->variables.back(), 0, count});
  return {dims, view};
}

Tensor Graph::addVariable(const Type &type, ArrayRef<std::size_t> shape, VariableMappingMethod mappingMethod,
                          const DebugContext &debugContext) {
  const auto t = addVariable(type, shape, debugContext);
  if (mappingMethod == VariableMappingMethod::LINEAR)
    poputil::mapTensorLinearly(*this, t);
  return t;
}

Tensor Graph::constant(const Type &type, ArrayRef<std::size_t> shape, const std::vector<double> &values,
                       const DebugContext &debugContext) {
  const auto t = addVariable(type, shape, debugContext);
  initialise(t, values);
  impl->variables.back().readOnly = "a constant";
  return t;
}

void Graph::initialise(const Tensor &t, const std::vector<double> &values) {
  if (values.size() != 1 && values.size() != t.numElements())
    fail(describe(t), " is given ", values.size(), " values");
  const Type type = t.elementType();
  std::size_t done = 0;
  for (const Run &run : t.view().runs) {
    if (!std::exchange(run.variable->allocated, true))
      run.variable->memory = Buffer(run.variable->tiles.size() * bytesOf(type), junkFor(type));
    for (std::size_t i = 0; i < run.count; ++i)
      storeNumber(type, values[done++ % values.size()], run.data() + i * bytesOf(type));
  }
}

Tensor Graph::clone(const Type &type, const Tensor &t, const DebugContext &debugContext, TensorCloneMethod) {
  const auto copy = addVariable(type, t.shape(), debugContext);
  auto &tiles = impl->variables.back().tiles;
  t.view().eachStretch(
      [&](Tile tile, std::size_t offset, std::size_t count) { std::fill_n(&tiles[offset], count, tile); });
  return copy;
}

Tensor Graph::clone(const Tensor &t, const DebugContext &debugContext, TensorCloneMethod method) {
  return clone(t.elementType(), t, debugContext, method);
}

void Graph::setTileMapping(VertexRef v, unsigned tileNum) {
  v.vertex->tile = checkedTile(getTarget(), tileNum, v.vertex->type->name);
  for (const auto &literal : v.vertex->literals)
    setTileMapping(literal, tileNum);
}

void Graph::setTileMapping(const Tensor &t, unsigned tileNum) {
  const Tile tile = checkedTile(getTarget(), tileNum, "tensor '" + t.view().name() + "'");
  for (const Run &run : t.view().runs)
    std::fill_n(&run.variable->tiles[run.begin], run.count, tile);
}

void Graph::setTileMapping(const Tensor &t, const TileToTensorMapping &mapping) {
  const auto flat = t.flatten();
  for (unsigned tile = 0; tile < mapping.size(); ++tile)
    for (const auto &interval : mapping[tile])
      setTileMapping(flat.slice(interval), tile);
}

Graph::TileToTensorMapping Graph::getTileMapping(const Tensor &t, bool requireComplete) const {
  TileToTensorMapping mapping(getTarget().getNumTiles());
  t.view().eachStretch([&](Tile tile, std::size_t offset, std::size_t count) {
    if (tile != kUnmapped && !mapping[tile].empty() && mapping[tile].back().end() == offset)
      mapping[tile].back() = {mapping[tile].back().begin(), offset + count};
    else if (tile != kUnmapped)
      mapping[tile].emplace_back(offset, offset + count);
    else if (requireComplete)
      fail("getTileMapping: element ", offset, " of tensor '", t.view().name(), "' is not mapped to a tile");
  });
  return mapping;
}

std::vector<std::vector<Interval>> Graph::getSortedContiguousRegions(const Tensor &t,
                                                                     ArrayRef<Interval> regions) const {
  std::vector<std::vector<Interval>> contiguous;
  for (const auto &region : regions) {
    const auto part = t.flatten().slice(region);
    for (std::size_t r = 0; r < part.view().runs.size(); ++r) {
      const std::size_t begin = region.begin() + part.view().starts[r];
      contiguous.push_back({Interval(begin, begin + part.view().runs[r].count)});
    }
  }
  return contiguous;
}

ComputeSet Graph::addComputeSet(const DebugContext &debugContext) {
  impl->sets.push_back({debugContext.getPathName(), {}});
  return {&impl->sets.back()};
}

VertexRef Graph::addVertex(ComputeSet cs, StringRef vertexType, ArrayRef<ConnectionDesc> connections) {
  const auto v = addVertex(cs, vertexType);
  for (const auto &connection : connections) {
    if (!connection.number.empty())
      connectNumber(v[connection.field], connection.number[0]);
    else if (connection.list)
      connect(v[connection.field], connection.tensors);
    else
      connect(v[connection.field], connection.tensors[0]);
  }
  return v;
}

void Graph::connect(FieldRef ref, const Tensor &tensor) {
  const auto to = findField(ref);
  if (ref.index >= 0) {
    if (!to.field.list || std::size_t(ref.index) >= to.binding.edges.size())
      to.refuse("has no element ", ref.index, "; a Vector of edges is sized with setFieldSize");
    to.binding.edges[ref.index] = checkedEdge(to, tensor);
  } else if (to.field.list) {
    std::vector<Tensor> rows;
    for (std::size_t i = 0; i < tensor.dim(0); ++i)
      rows.push_back(tensor[i]);
    connect(ref, rows);
  } else {
    to.binding = {{checkedEdge(to, tensor)}, {}, true};
  }
}

void Graph::connect(FieldRef ref, ArrayRef<Tensor> tensors) {
  const auto to = findField(ref);
  if (!to.field.list)
    to.refuse("takes one tensor, not a list");
  to.binding = {{}, {}, true};
  for (const auto &t : tensors)
    to.binding.edges.push_back(checkedEdge(to, t));
}

void Graph::connectNumber(const FieldRef &ref, double value) {
  const auto literal = constant(Type(findField(ref).field.scalar), {}, {value}, ref.name);
  ref.vertex->literals.push_back(literal);
  if (ref.vertex->tile != kUnmapped)
    setTileMapping(literal, ref.vertex->tile);
  connect(ref, literal);
}

void Graph::setFieldSize(FieldRef ref, std::size_t size) {
  const auto to = findField(ref);
  if (to.field.list)
    to.binding.edges.resize(size);
  else if (to.field.access == Access::State && to.field.vector)
    to.binding.state.resize(size);
  else
    to.refuse("is not a Vector that setFieldSize can size");
  to.binding.set = true;
}

void Graph::setState(const FieldRef &ref, const std::vector<double> &values) {
  const auto to = findField(ref);
  if (to.field.access != Access::State)
    to.refuse("is an edge: use connect, not setInitialValue");
  if (values.size() != 1 && (!to.field.vector || ref.index >= 0))
    to.refuse("takes one value, not ", values.size());
  if (ref.index < 0)
    to.binding = {{}, values, true};
  else if (std::size_t(ref.index) < to.binding.state.size())
    to.binding.state[ref.index] = values[0];
  else
    to.refuse("has no element ", ref.index, "; size it with setFieldSize");
}

std::size_t FieldData::size() const {
  const auto of = findField(field);
  if (of.field.access == Access::State)
    return of.binding.state.size();
  return of.field.list && field.index < 0 ? of.binding.edges.size()
                                          : of.binding.edges.at(std::max(0L, field.index)).numElements();
}

void Graph::setPerfEstimate(const VertexRef &v, std::uint64_t cycles, std::uint64_t) { v.vertex->cycles = cycles; }

} // namespace poplar
