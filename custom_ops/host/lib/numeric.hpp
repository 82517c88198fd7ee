// What the optional libraries share. A call reads its tensors as doubles, and its results are rounded once.
#pragma once

#include "../src/model.hpp"

#include <cmath>

namespace ipu_host {

using Numbers = std::vector<double>;
using Kernel = std::function<void(const std::vector<Numbers> &in, std::vector<Numbers> &out)>;

// Work that is spread evenly over the tiles, each of `steps` compute sets bringing in a share of `read`.
inline Cost evenCost(const poplar::Graph &graph, const std::vector<poplar::Tensor> &read, std::size_t cycles,
                     unsigned steps) {
  std::size_t bytes = 0;
  for (const auto &t : read)
    bytes += t.numElements() * bytesOf(t.elementType());
  const auto &target = graph.getTarget();
  const std::size_t total = cycles + bytes / target.getExchangeBytesPerCycle();
  return {steps, bytes, steps * kSyncCycles + ceilDiv(total, target.getNumTiles())};
}

inline void addKernel(poplar::program::Sequence &prog, const poplar::DebugContext &name,
                      const std::vector<poplar::Tensor> &reads, const std::vector<poplar::Tensor> &writes, Cost cost,
                      Kernel kernel) {
  const auto run = [=](const LibraryCall::Arguments &from, const LibraryCall::Arguments &to) {
    std::vector<Numbers> in, out;
    for (std::size_t r = 0; r < reads.size(); ++r) {
      in.emplace_back(reads[r].numElements());
      const auto type = reads[r].elementType();
      for (std::size_t i = 0, width = bytesOf(type); i < in[r].size(); ++i)
        in[r][i] = loadNumber(type, from[r] + i * width);
    }
    for (const auto &t : writes)
      out.emplace_back(t.numElements());
    kernel(in, out);
    for (std::size_t w = 0; w < writes.size(); ++w) {
      const auto type = writes[w].elementType();
      for (std::size_t i = 0, width = bytesOf(type); i < out[w].size(); ++i)
        storeNumber(type, out[w][i], to[w] + i * width);
    }
  };
  prog.add(libraryProgram(name.getPathName(), {reads, writes, run, cost, 0}));
}

inline poplar::Tensor addResult(poplar::Graph &graph, poplar::Type type, const std::vector<std::size_t> &shape,
                                const poplar::DebugContext &name) {
  return graph.addVariable(type, shape, poplar::VariableMappingMethod::LINEAR, name);
}

inline void requireFloats(const poplar::DebugContext &name, const poplar::Tensor &t) {
  if (!t.elementType().isFloatingPoint())
    fail(name.getPathName(), " takes half or float, not ", describe(t));
}

} // namespace ipu_host
