// popops::fill and zero.
#include "model.hpp"

#include <popops/Fill.hpp>

namespace ipu_host {
namespace {

struct FillVertex {
  Edge out;
  char value[4];
};

template <std::size_t Width> bool runFill(void *memory, bool) {
  const auto &vertex = *static_cast<const FillVertex *>(memory);
  for (unsigned i = 0; i < vertex.out.count; ++i)
    std::memcpy(static_cast<char *>(vertex.out.first) + i * Width, vertex.value, Width);
  return true;
}

const VertexClass &addFillClass(GraphState &graph, poplar::Type type) {
  const std::size_t width = bytesOf(type);
  const auto run = width == 1 ? runFill<1> : width == 2 ? runFill<2> : runFill<4>;
  graph.libraryClasses.push_back(
      {text("popops::Fill<", type, ">"),
       {&typeid(FillVertex), sizeof(FillVertex), true, run},
       {{"out", offsetof(FillVertex, out), Access::Output, type.scalar, false, true, false},
        {"value", offsetof(FillVertex, value), Access::State, type.scalar, false, false, true}}});
  return graph.libraryClasses.back();
}

} // namespace

void fill(poplar::Graph &graph, const poplar::Tensor &t, poplar::program::Sequence &prog, double value,
          const poplar::DebugContext &debugContext) {
  const auto run = [value, type = t.elementType(), count = t.numElements()](const auto &, const auto &writes) {
    const std::size_t width = bytesOf(type), bytes = count * width;
    if (count)
      storeNumber(type, value, writes[0]);
    for (std::size_t done = width; done < bytes; done *= 2)
      std::memcpy(writes[0] + done, writes[0], std::min(done, bytes - done));
  };
  prog.add(libraryProgram(debugContext.getPathName(), {{}, {t}, run, elementWiseCost(graph, t), 0}));
}

void fill(poplar::Graph &graph, const poplar::Tensor &t, const poplar::Graph::TileToTensorMapping &mapping,
          poplar::ComputeSet set, double value) {
  const VertexClass &type = addFillClass(graph.state(), t.elementType());
  for (unsigned tile = 0; tile < mapping.size(); ++tile) {
    if (mapping[tile].empty())
      continue;
    const auto vertex = addVertexOf(type, set);
    graph.connect(vertex["out"], poplar::concat(t.flatten().slices(mapping[tile])));
    graph.setInitialValue(vertex["value"], value);
    graph.setTileMapping(vertex, tile);
  }
}

} // namespace ipu_host
