// Estimates of exchange, cycles and memory. Tiles run in lock step, so a step takes as long as its slowest tile.
#include "engine.hpp"

#include <numeric>
#include <set>
#include <tuple>

namespace ipu_host {
namespace {

using PerTile = std::vector<std::size_t>;

std::size_t largest(const PerTile &values) { return *std::max_element(values.begin(), values.end()); }

class Exchange {
public:
  explicit Exchange(const poplar::Target &target)
      : sent(target.getNumTiles()), received(sent), bytesPerCycle(target.getExchangeBytesPerCycle()) {}

  // What is broadcast is sent once, however many tiles receive it.
  void add(Tile from, Tile to, std::size_t bytes, bool alreadySent = false) {
    if (from != to) {
      sent[from] += alreadySent ? 0 : bytes;
      received[to] += bytes;
    }
  }

  void charge(Cost &cost) const {
    const std::size_t total = std::accumulate(received.begin(), received.end(), std::size_t{0});
    cost.exchangedBytes += total;
    cost.cycles += total ? kSyncCycles + std::max(largest(sent), largest(received)) / bytesPerCycle : 0;
  }

private:
  PerTile sent, received;
  unsigned bytesPerCycle;
};

std::size_t connectedElements(const Vertex &vertex) {
  std::size_t elements = 0;
  for (const Binding &binding : vertex.bindings)
    for (const auto &t : binding.edges)
      elements += t.numElements();
  return elements;
}

// Six workers share a tile's cycles in turn. Without an estimate, a vertex takes a cycle for each element.
PerTile computeCycles(const ComputeSet &set, unsigned tiles) {
  PerTile cycles(tiles), workerTotal(tiles), workerLongest(tiles);
  for (const Vertex &vertex : set.vertices) {
    const std::size_t own = vertex.cycles ? vertex.cycles : connectedElements(vertex);
    if (vertex.type->codelet.multi) {
      cycles[vertex.tile] += own;
    } else {
      workerTotal[vertex.tile] += own;
      workerLongest[vertex.tile] = std::max(workerLongest[vertex.tile], own);
    }
  }
  for (unsigned tile = 0; tile < tiles; ++tile)
    cycles[tile] += std::max(workerTotal[tile], workerLongest[tile] * kWorkers);
  return cycles;
}

// A pointer is 4 bytes on the device, and a vector has a 4-byte size as well.
std::size_t stateBytes(const Vertex &vertex) {
  std::size_t bytes = 0;
  for (std::size_t f = 0; f < vertex.bindings.size(); ++f) {
    const Field &field = vertex.type->fields[f];
    bytes += vertex.bindings[f].edges.size() * (field.vector ? 8 : 4) + (field.list ? 8 : 0) +
             vertex.bindings[f].state.size() * bytesOf(poplar::Type(field.scalar));
  }
  return bytes;
}

std::string largestTensorOn(const GraphState &graph, std::size_t tile) {
  std::pair<std::size_t, std::string> best;
  for (const Variable &variable : graph.variables)
    best = std::max(
        best, {std::count(variable.tiles.begin(), variable.tiles.end(), tile) * bytesOf(variable.type), variable.name});
  return text("Tensor '", best.second, "' has ", best.first, " bytes there");
}

} // namespace

Cost elementWiseCost(const poplar::Graph &graph, const poplar::Tensor &t) {
  std::vector<std::size_t> elements(graph.getTarget().getNumTiles());
  t.view().eachStretch([&](Tile tile, std::size_t offset, std::size_t count) {
    if (tile == kUnmapped)
      fail("element ", offset, " of tensor '", t.view().name(),
           "' is not mapped to a tile, and PopLibs needs it to be");
    elements[tile] += count;
  });
  return {1, 0, kSyncCycles + *std::max_element(elements.begin(), elements.end())};
}

std::string Step::culprit(std::size_t tile) const {
  if (set)
    for (const Vertex &vertex : set->vertices)
      if (vertex.tile == tile)
        return ", for vertex " + vertex.type->name;
  return "";
}

Step costOf(const ComputeSet &set, const poplar::Target &target) {
  Step step{set.name, {1, 0, 0}, PerTile(target.getNumTiles())};
  step.set = &set;
  Exchange before(target), after(target);
  std::set<std::tuple<const Variable *, std::size_t, std::size_t>> broadcast;
  std::set<std::tuple<Tile, const Variable *, std::size_t, std::size_t>> delivered;
  for (const Vertex &vertex : set.vertices) {
    for (std::size_t f = 0; f < vertex.bindings.size(); ++f) {
      const Access access = vertex.type->fields[f].access;
      for (const auto &t : vertex.bindings[f].edges) {
        const View &view = t.view();
        if (view.runs.empty())
          continue;
        const bool sent = !broadcast.emplace(view.runs[0].variable, view.runs[0].begin, view.size).second;
        // The vertices of a tile share one copy of an input.
        if (access == Access::Input && view.runs.size() == 1 &&
            !delivered.emplace(vertex.tile, view.runs[0].variable, view.runs[0].begin, view.size).second)
          continue;
        const std::size_t width = bytesOf(view.type);
        bool inPlace = t.isContiguous();
        view.eachStretch([&](Tile home, std::size_t, std::size_t count) {
          inPlace &= home == vertex.tile;
          if (access != Access::Output)
            before.add(home, vertex.tile, count * width, sent);
          if (access != Access::Input)
            after.add(vertex.tile, home, count * width);
        });
        step.scratch[vertex.tile] += inPlace ? 0 : view.size * width;
      }
    }
  }
  before.charge(step.cost);
  after.charge(step.cost);
  const PerTile cycles = computeCycles(set, target.getNumTiles());
  step.cost.cycles += largest(cycles);
  step.busiestShare = largest(cycles) / std::max(1.0, std::accumulate(cycles.begin(), cycles.end(), 0.0));
  return step;
}

Step costOfCopy(const Node &copy, const poplar::Target &target) {
  Step step{copy.name, {}, PerTile(target.getNumTiles())};
  std::vector<Tile> sources;
  for (const Run &run : copy.tensors[0].view().runs)
    sources.insert(sources.end(), run.tiles(), run.tiles() + run.count);
  Exchange exchange(target);
  PerTile local(target.getNumTiles());
  const std::size_t width = bytesOf(copy.tensors[0].elementType());
  copy.tensors[1].view().eachStretch([&](Tile to, std::size_t offset, std::size_t count) {
    for (std::size_t i = offset; i < offset + count; ++i) {
      exchange.add(sources[i], to, width);
      local[to] += sources[i] == to ? width : 0;
    }
  });
  exchange.charge(step.cost);
  step.cost.cycles += largest(local) / (target.getDataPathWidth() / 8);
  return step;
}

// Counts every variable as always live, which is an upper bound, and leaves out code.
std::size_t peakTileBytes(const GraphState &graph, const std::deque<Step> &steps) {
  PerTile live(graph.target.getNumTiles());
  for (const Variable &variable : graph.variables) {
    const std::size_t width = bytesOf(variable.type);
    for (const Tile tile : variable.tiles)
      live[tile] += width;
  }
  for (const ComputeSet &set : graph.sets)
    for (const Vertex &vertex : set.vertices)
      live[vertex.tile] += stateBytes(vertex);

  std::size_t peak = largest(live), fullest = std::find(live.begin(), live.end(), peak) - live.begin();
  const Step *busiest = nullptr;
  for (const Step &step : steps)
    for (std::size_t tile = 0; tile < live.size(); ++tile)
      if (live[tile] + step.scratch[tile] > peak)
        std::tie(peak, fullest, busiest) = std::make_tuple(live[tile] + step.scratch[tile], tile, &step);
  if (peak > graph.target.getBytesPerTile())
    fail("tile ", fullest, " needs ", peak, " bytes, but has ", graph.target.getBytesPerTile(), ". ",
         largestTensorOn(graph, fullest),
         busiest ? text(", and '", busiest->name, "' brings in ", busiest->scratch[fullest], " more",
                        busiest->culprit(fullest))
                 : "",
         ". Spread the work over more tiles");
  return peak;
}

} // namespace ipu_host
