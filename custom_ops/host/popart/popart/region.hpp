#pragma once

#include <popart/names.hpp>

namespace popart {
namespace view {

class Region {
public:
  static Region getEmpty(int64_t) { return Region(true); }
  static Region getFull(const Shape &) { return Region(false); }
  bool isEmpty() const { return empty; }

private:
  explicit Region(bool empty) : empty(empty) {}
  bool empty;
};

} // namespace view
} // namespace popart
