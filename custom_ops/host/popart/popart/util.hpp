#pragma once

#include <ostream>
#include <vector>

// In std, as PopART has it, so that popart::error finds it.
namespace std {

template <class T> std::ostream &operator<<(std::ostream &stream, const std::vector<T> &items) {
  stream << '[';
  for (std::size_t i = 0; i < items.size(); ++i)
    stream << (i ? " " : "") << items[i];
  return stream << ']';
}

} // namespace std
