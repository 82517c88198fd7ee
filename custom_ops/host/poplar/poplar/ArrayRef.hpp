#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>
#include <vector>

namespace poplar {

template <class T> class ArrayRef {
public:
  ArrayRef() = default;
  ArrayRef(const T *first, std::size_t count) : first(first), count(count) {}
  ArrayRef(const std::vector<T> &items) : ArrayRef(items.data(), items.size()) {}
  template <std::size_t N> ArrayRef(const std::array<T, N> &items) : ArrayRef(items.data(), N) {}
  ArrayRef(const std::initializer_list<T> &items) : ArrayRef(items.begin(), items.size()) {}

  const T *data() const { return first; }
  const T *begin() const { return first; }
  const T *end() const { return first + count; }
  const T &operator[](std::size_t i) const { return first[i]; }
  std::size_t size() const { return count; }
  bool empty() const { return count == 0; }

private:
  const T *first = nullptr;
  std::size_t count = 0;
};

} // namespace poplar
