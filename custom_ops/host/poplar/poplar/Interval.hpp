#pragma once

#include <cstddef>

namespace poplar {

class Interval {
public:
  Interval() = default;
  Interval(std::size_t begin, std::size_t end) : first(begin), last(end) {}
  std::size_t begin() const { return first; }
  std::size_t end() const { return last; }
  std::size_t lower() const { return first; }
  std::size_t upper() const { return last; }
  std::size_t size() const { return last - first; }
  bool operator==(const Interval &other) const { return first == other.first && last == other.last; }
  bool operator!=(const Interval &other) const { return !(*this == other); }
  bool operator<(const Interval &other) const { return first != other.first ? first < other.first : last < other.last; }

private:
  std::size_t first = 0, last = 0;
};

} // namespace poplar
