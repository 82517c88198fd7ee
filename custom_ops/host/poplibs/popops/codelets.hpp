#pragma once

#include <poplar/Graph.hpp>

namespace popops {

inline void addCodelets(poplar::Graph &) {}

} // namespace popops
