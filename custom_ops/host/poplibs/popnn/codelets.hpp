#pragma once

#include <poplar/Graph.hpp>

namespace popnn {

inline void addCodelets(poplar::Graph &) {}

} // namespace popnn
