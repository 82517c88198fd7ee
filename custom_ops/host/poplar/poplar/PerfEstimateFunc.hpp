#pragma once

#include <cstdint>
#include <functional>
#include <poplar/Target.hpp>
#include <poplar/VertexIntrospector.hpp>

namespace poplar {

struct VertexPerfEstimate {
  VertexPerfEstimate(std::uint64_t cycles = 0, std::uint64_t flops = 0) : cycles(cycles), flops(flops) {}
  std::uint64_t cycles, flops;
};

using PerfEstimateFunc = std::function<VertexPerfEstimate(const VertexIntrospector &, const Target &)>;

} // namespace poplar
