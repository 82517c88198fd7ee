// The IPU's short vectors. Arithmetic is lane by lane, and a comparison gives -1 or 0 in each lane.
#pragma once

#include <cstddef>
#include <cstdint>
#include <poplar/HalfFloat.hpp>
#include <type_traits>

namespace ipu_host {

// Codelets cast pointers to scalars into pointers to these.
template <class T, unsigned N> struct [[gnu::may_alias]] Lanes {
  using Scalar = T;
  using Mask = Lanes<std::conditional_t<sizeof(T) == 2, short, int>, N>;

  T &operator[](unsigned i) { return lanes[i]; }
  const T &operator[](unsigned i) const { return lanes[i]; }

  T lanes[N];
};

template <class Result, class Lane> Result eachLane(Lane lane) {
  Result result;
  for (unsigned i = 0; i < sizeof(Result) / sizeof(typename Result::Scalar); ++i)
    result[i] = lane(i);
  return result;
}

template <class T, unsigned N> Lanes<T, N> operator-(Lanes<T, N> a) {
  return eachLane<Lanes<T, N>>([&](unsigned i) { return -a[i]; });
}

#define IPU_HOST_LANEWISE(op, Result, sign)                                                                            \
  template <class T, unsigned N, class V = Lanes<T, N>> auto operator op(Lanes<T, N> a, Lanes<T, N> b) {               \
    return eachLane<Result>([&](unsigned i) { return sign(a[i] op b[i]); });                                           \
  }                                                                                                                    \
  template <class T, unsigned N> auto operator op(Lanes<T, N> a, typename Lanes<T, N>::Scalar b) {                     \
    return a op eachLane<Lanes<T, N>>([&](unsigned) { return b; });                                                    \
  }                                                                                                                    \
  template <class T, unsigned N> auto operator op(typename Lanes<T, N>::Scalar a, Lanes<T, N> b) {                     \
    return eachLane<Lanes<T, N>>([&](unsigned) { return a; }) op b;                                                    \
  }
#define IPU_HOST_ARITHMETIC(op)                                                                                        \
  IPU_HOST_LANEWISE(op, V, +)                                                                                          \
  template <class T, unsigned N, class B> Lanes<T, N> &operator op##=(Lanes<T, N> &a, B b) { return a = a op b; }
#define IPU_HOST_COMPARISON(op) IPU_HOST_LANEWISE(op, typename V::Mask, -)

// clang-format off
IPU_HOST_ARITHMETIC(+) IPU_HOST_ARITHMETIC(-) IPU_HOST_ARITHMETIC(*) IPU_HOST_ARITHMETIC(/)
IPU_HOST_ARITHMETIC(&) IPU_HOST_ARITHMETIC(|) IPU_HOST_ARITHMETIC(^)
IPU_HOST_COMPARISON(<) IPU_HOST_COMPARISON(<=) IPU_HOST_COMPARISON(>) IPU_HOST_COMPARISON(>=)
IPU_HOST_COMPARISON(==) IPU_HOST_COMPARISON(!=)
// clang-format on

#undef IPU_HOST_LANEWISE
#undef IPU_HOST_ARITHMETIC
#undef IPU_HOST_COMPARISON

} // namespace ipu_host

using float2 = ipu_host::Lanes<float, 2>;
using float4 = ipu_host::Lanes<float, 4>;
using half2 = ipu_host::Lanes<half, 2>;
using half4 = ipu_host::Lanes<half, 4>;
using half8 = ipu_host::Lanes<half, 8>;
using int2 = ipu_host::Lanes<int, 2>;
using int4 = ipu_host::Lanes<int, 4>;
using uint2 = ipu_host::Lanes<unsigned, 2>;
using uint4 = ipu_host::Lanes<unsigned, 4>;
using short2 = ipu_host::Lanes<short, 2>;
using short4 = ipu_host::Lanes<short, 4>;
using ushort2 = ipu_host::Lanes<unsigned short, 2>;
using ushort4 = ipu_host::Lanes<unsigned short, 4>;
