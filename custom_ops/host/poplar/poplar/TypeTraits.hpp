// Only named by PopLibs' own headers, against which an op can then be checked.
#pragma once

#include <cstddef>
#include <limits>
#include <poplar/Type.hpp>
#include <type_traits>

namespace poplar {

struct TypeTraits {
  std::size_t size;
  template <class T> static TypeTraits make();
  template <class T> static constexpr bool isSimpleType() { return std::is_arithmetic<T>::value; }
};

template <class T> struct equivalent_device_type {
  static const Type &value;
};

} // namespace poplar
