// popops' slices and updates at offsets that are known only at run time. Paths in comments are in graphcore/poplibs.
#include "model.hpp"

#include <popart/logging.hpp>
#include <popops/DynamicSlice.hpp>
#include <poputil/TileMapping.hpp>

namespace ipu_host {
namespace {

using Sizes = std::vector<std::size_t>;

std::size_t sizeInBytes(const poplar::Tensor &t) { return t.numElements() * bytesOf(t.elementType()); }

bool isOn(const poplar::OptionFlags &options, const char *name) {
  return std::any_of(options.begin(), options.end(),
                     [&](const auto &option) { return option.first == name && option.second == "true"; });
}

// The windows of a tensor that have `sizes` along `dims`, one for each row of `offsets`.
class Windows {
public:
  static constexpr std::size_t kPadding = SIZE_MAX;

  Windows(const poplar::DebugContext &context, const poplar::Tensor &t, const poplar::Tensor &offsets,
          const Sizes &dims, const Sizes &sizes, const poplar::OptionFlags &options)
      : name(context.getPathName()), shape(t.shape()), tensor(t.view().name()),
        remaps(isOn(options, "remapOutOfBoundIndices")), pads(isOn(options, "paddingIndexUsed")) {
    if (offsets.elementType() != poplar::UNSIGNED_INT || offsets.rank() != 2 || offsets.dim(1) != dims.size() ||
        sizes.size() != dims.size() || dims.empty())
      fail(name, " takes a size and an unsigned offset for each of the dimensions ", shapeText(dims), ", not ",
           shapeText(sizes), " and ", describe(offsets));
    count = offsets.dim(0);
    for (std::size_t i = 0; i < dims.size(); ++i) {
      if (sizes[i] > t.dim(dims[i]))
        fail(name, ": a slice of ", sizes[i], " does not fit dimension ", dims[i], " of ", describe(t));
      axes.push_back({t.dim(dims[i]), t.dim(dims[i]) - sizes[i], product(t.shape(), dims[i] + 1)});
      shape[dims[i]] = sizes[i];
    }
    const std::size_t last = *std::max_element(dims.begin(), dims.end());
    block = product(shape, last);
    for (std::size_t i = 0, total = product(shape, 0, last); i < total; ++i) {
      blocks.push_back(0);
      for (std::size_t d = last, rest = i; d-- > 0; rest /= shape[d])
        blocks.back() += rest % shape[d] * product(t.shape(), d + 1);
    }
  }

  // Calls visit(place in the tensor or kPadding, place among the windows) for each block of consecutive elements.
  template <class Visit> void eachBlock(const char *offsets, Visit visit) const {
    const auto *offset = reinterpret_cast<const unsigned *>(offsets);
    if (axes.size() == 1 && blocks.size() == 1) { // Rows, which most lookups are.
      const Axis axis = axes[0];
      for (std::size_t i = 0, rows = count, width = block; i < rows; ++i)
        visit(start(axis, offset[i]), i * width);
      return;
    }
    for (std::size_t i = 0, at = 0; i < count; ++i) {
      std::size_t first = 0;
      for (const Axis &axis : axes) {
        const std::size_t more = start(axis, *offset++);
        first = more == kPadding || first == kPadding ? kPadding : first + more;
      }
      for (const std::size_t place : blocks)
        visit(first == kPadding ? kPadding : first + place, std::exchange(at, at + block));
    }
  }

  std::string name;
  Sizes shape; // of one
  std::size_t count, block;
  mutable enum { Fails, Warns, HasWarned } pastTheEnd = Fails;

private:
  struct Axis {
    std::size_t extent, lastStart, stride;
  };

  std::size_t start(const Axis &axis, unsigned offset) const {
    return offset <= axis.lastStart ? offset * axis.stride : outside(axis, offset);
  }

  [[gnu::cold]] std::size_t outside(Axis axis, unsigned offset) const {
    if (pads && offset == axis.extent)
      return kPadding;
    if (offset >= axis.extent && (remaps || pastTheEnd == HasWarned))
      return 0;
    const auto fault = text(name, ": offset ", offset, offset < axis.extent ? " starts a slice that ends" : " is",
                            " outside the ", axis.extent, " rows of tensor '", tensor, "'");
    if (offset < axis.extent || pastTheEnd == Fails)
      fail(fault);
    popart::logging::warn("{}. It reads row 0 here, and what it reads on an IPU is not specified.", fault);
    pastTheEnd = HasWarned;
    return 0;
  }

  std::string tensor;
  bool remaps, pads;
  std::vector<Axis> axes;
  Sizes blocks; // where each lies in the first window
};

// PopLibs lets a read past the end go, unless it is asked to validate, and ops drop what they read there.
bool isLenient(const poplar::Graph &graph, const poplar::OptionFlags &options) {
  return !graph.state().checked && !isOn(options, "validateIndices");
}

LibraryCall lookup(Windows windows, const poplar::Tensor &t, const poplar::Tensor &offsets,
                   const poplar::Tensor &result, bool lenient) {
  windows.pastTheEnd = lenient ? Windows::Warns : Windows::Fails;
  const std::size_t width = bytesOf(t.elementType()), bytes = windows.block * width;
  const auto run = [=](const LibraryCall::Arguments &reads, const LibraryCall::Arguments &writes) {
    windows.eachBlock(reads[1], [width, bytes, from = reads[0], to = writes[0]](std::size_t place, std::size_t at) {
      if (place == Windows::kPadding)
        std::memset(to + at * width, 0, bytes);
      else
        copyBytes(to + at * width, from + place * width, bytes);
    });
  };
  return {{t, offsets}, {result}, run, {}, 0};
}

// lib/popops/DynamicSlice.cpp, multiSlicePlanned: each of `parts` tiles looks for every offset among its rows; the
// offsets are remapped; and a second slice picks each row from the part that had it. The real planner chooses the
// split. Here it is the fewest parts that hold 16 KiB each.
void chargeLookups(LibraryCall &call, const poplar::Graph &graph, const poplar::Tensor &t,
                   const poplar::Tensor &offsets, const poplar::Tensor &windows) {
  const std::size_t tiles = graph.getTarget().getNumTiles();
  const std::size_t parts = std::min(tiles, std::max<std::size_t>(1, ceilDiv(sizeInBytes(t), 16 << 10)));
  const std::size_t offsetParts = std::max<std::size_t>(1, std::min(tiles / parts, offsets.dim(0) / 32));
  const std::size_t moved = ceilDiv(sizeInBytes(offsets) + sizeInBytes(windows), offsetParts), held = sizeInBytes(t) / parts;
  call.cost = {3, parts * offsetParts * (moved + held), 3 * kSyncCycles + (held + 2 * moved) / 4 + moved};
  call.scratchBytes = held + std::min<std::size_t>(2 * moved, 16 << 10); // Beyond that, lookups are serialised.
}

// Writes `s` to the windows of `t`, or adds it times `scale` if there is one.
void addUpdate(poplar::Graph &graph, const Windows &windows, const poplar::Tensor &t, const poplar::Tensor &s,
               const poplar::Tensor &offsets, const poplar::Tensor &scale, poplar::program::Sequence &prog) {
  const auto type = t.elementType();
  if (s.elementType() != type || s.numElements() != windows.count * product(windows.shape))
    fail(windows.name, ": ", describe(s), " is not ", windows.count, " slices of ", type, ' ', shapeText(windows.shape));
  if (scale.valid() && scale.numElements() != 1)
    fail(windows.name, ": the scale must be one number, not ", describe(scale));
  const auto run = [=, width = bytesOf(type)](const auto &reads, const auto &writes) {
    std::memmove(writes[0], reads[0], sizeInBytes(t));
    const double factor = scale.valid() ? loadNumber(scale.elementType(), reads[3]) : 1;
    windows.eachBlock(reads[2], [&](std::size_t place, std::size_t at) {
      for (std::size_t i = 0; place != Windows::kPadding && i < windows.block; ++i) {
        char *to = writes[0] + (place + i) * width;
        const double held = scale.valid() ? loadNumber(type, to) : -0.0;
        storeNumber(type, held + factor * loadNumber(type, reads[1] + (at + i) * width), to);
      }
    });
  };
  LibraryCall call{{t, s, offsets}, {t}, run, {}, 0};
  if (scale.valid())
    call.reads.push_back(scale);
  chargeLookups(call, graph, t, offsets, s);
  prog.add(libraryProgram(windows.name, call));
}

} // namespace
} // namespace ipu_host

namespace popops {

using namespace ipu_host;

SlicePlan embedding::plan(const poplar::Graph &, const poplar::Type &, const std::size_t, const std::size_t,
                          const Sizes &, const poplar::OptionFlags &) {
  return {true};
}

// Without a plan, each tile holds the same few elements of every slice, and slices them with no exchange.
poplar::Tensor createSliceableTensor(poplar::Graph &graph, const poplar::Type &type, const Sizes &shape,
                                     const Sizes &dims, const Sizes &, std::size_t minGrainSize,
                                     const poplar::DebugContext &debugContext) {
  const auto t = graph.addVariable(type, shape, debugContext);
  const auto rows = t.dimRoll(dims.at(0));
  const std::size_t columns = product(rows.shape(), 1), inner = product(shape, dims[0] + 1);
  const std::size_t share = std::max(minGrainSize, ceilDiv(columns, graph.getTarget().getNumTiles()));
  auto &tiles = graph.state().variables.back().tiles;
  for (std::size_t i = 0; i < tiles.size(); ++i)
    tiles[i] = (i / (inner * rows.dim(0)) * inner + i % inner) / share;
  return t;
}

// With a plan, the rows are spread over the tiles.
poplar::Tensor createSliceableTensor(poplar::Graph &graph, const poplar::Type &type, const Sizes &shape, const Sizes &,
                                     const Sizes &, const SlicePlan &, const poplar::OptionFlags &,
                                     const poplar::DebugContext &debugContext) {
  const auto t = graph.addVariable(type, shape, debugContext);
  poputil::mapTensorLinearly(graph, t, 0, product(shape, 1));
  return t;
}

poplar::Tensor createSliceableTensorFromSlice(poplar::Graph &graph, const poplar::Tensor &s, const Sizes &dims,
                                              const Sizes &numSlices, const poplar::DebugContext &debugContext) {
  auto repeated = s;
  for (std::size_t i = 0; i < dims.size(); ++i)
    repeated = repeated.broadcast(numSlices.at(i), dims[i]);
  return graph.clone(repeated, debugContext);
}

poplar::Tensor dynamicSlice(poplar::Graph &graph, const poplar::Tensor &t, const poplar::Tensor &offset,
                            const Sizes &dims, const Sizes &sizes, poplar::program::Sequence &prog,
                            const poplar::DebugContext &debugContext, const poplar::OptionFlags &options) {
  const Windows windows({debugContext, "dynamicSlice"}, t, offset.expand({0}), dims, sizes, options);
  const auto result = graph.clone(t.slice(Sizes(t.rank()), windows.shape), windows.name);
  auto call = lookup(windows, t, offset, result, isLenient(graph, options));
  call.cost = elementWiseCost(graph, result);
  call.cost.exchangedBytes = 4 * std::min<std::size_t>(result.numElements(), graph.getTarget().getNumTiles());
  prog.add(libraryProgram(windows.name, call));
  return result;
}

poplar::Tensor multiSlice(poplar::Graph &graph, const poplar::Tensor &t, const poplar::Tensor &offsets,
                          const Sizes &dims, const Sizes &sizes, poplar::program::Sequence &prog, const SlicePlan &plan,
                          const poplar::OptionFlags &options, const poplar::DebugContext &debugContext) {
  const Windows windows({debugContext, "multiSlice"}, t, offsets, dims, sizes, options);
  if (plan.planned && (t.rank() != 2 || sizes != Sizes{1}))
    fail(windows.name, " with a plan takes single rows of a matrix, not ", shapeText(sizes), " of ", describe(t));
  auto shape = windows.shape;
  shape.insert(shape.begin(), windows.count);
  const auto result = graph.addVariable(t.elementType(), shape, poplar::VariableMappingMethod::LINEAR, windows.name);
  auto call = lookup(windows, t, offsets, result, isLenient(graph, options));
  chargeLookups(call, graph, t, offsets, result);
  prog.add(libraryProgram(windows.name, call));
  return result;
}

void dynamicUpdate(poplar::Graph &graph, const poplar::Tensor &t, const poplar::Tensor &s, const poplar::Tensor &offset,
                   const Sizes &dims, const Sizes &sizes, poplar::program::Sequence &prog,
                   const poplar::DebugContext &debugContext, const poplar::OptionFlags &options) {
  const auto offsets = offset.expand({0});
  addUpdate(graph, {{debugContext, "dynamicUpdate"}, t, offsets, dims, sizes, options}, t, s, offsets, {}, prog);
}

void multiUpdate(poplar::Graph &graph, const poplar::Tensor &t, const poplar::Tensor &s, const poplar::Tensor &offsets,
                 const Sizes &dims, const Sizes &sizes, poplar::program::Sequence &prog, const SlicePlan &,
                 const poplar::OptionFlags &options, const poplar::DebugContext &debugContext) {
  addUpdate(graph, {{debugContext, "multiUpdate"}, t, offsets, dims, sizes, options}, t, s, offsets, {}, prog);
}

void multiUpdateAdd(poplar::Graph &graph, const poplar::Tensor &t, const poplar::Tensor &s,
                    const poplar::Tensor &offsets, const poplar::Tensor &scale, const Sizes &dims, const Sizes &sizes,
                    poplar::program::Sequence &prog, const SlicePlan &, const poplar::OptionFlags &options,
                    const poplar::DebugContext &debugContext) {
  addUpdate(graph, {{debugContext, "multiUpdateAdd"}, t, offsets, dims, sizes, options}, t, s, offsets, scale, prog);
}

} // namespace popops
