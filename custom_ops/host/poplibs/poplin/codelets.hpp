#pragma once

#include <poplar/Graph.hpp>

namespace poplin {

inline void addCodelets(poplar::Graph &) {}

} // namespace poplin
