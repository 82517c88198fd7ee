#pragma once

#include <cstdint>
#include <cstring>
#include <limits>

// IEEE binary16. Arithmetic goes through float, and storing rounds to nearest even.
class half {
public:
  half() = default;
  half(float value) : bits(narrow(value)) {}
  // A scalar field converts both to half and to float, which would make `half(field)` ambiguous.
  template <class Field, class = typename Field::HalfField> explicit half(const Field &field) : half(*field) {}

  operator float() const {
    // Moved into place, the bits are the value times 2^-112, subnormals included.
    const std::uint32_t magnitude = (bits & 0x7fffu) << 13;
    const std::uint32_t finite = cast<std::uint32_t>(cast<float>(magnitude) * cast<float>(0x77800000u));
    const std::uint32_t special = magnitude >= (0x7c00u << 13) ? 0x7f800000u : 0u;
    return cast<float>(finite | special | (bits & 0x8000u) << 16);
  }
  half &operator+=(float other) { return *this = *this + other; }
  half &operator-=(float other) { return *this = *this - other; }
  half &operator*=(float other) { return *this = *this * other; }
  half &operator/=(float other) { return *this = *this / other; }

private:
  template <class To, class From> static To cast(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
  }

  static std::uint16_t narrow(float value) {
    const std::uint32_t all = cast<std::uint32_t>(value), sign = all >> 16 & 0x8000u, rest = all & 0x7fffffffu;
    if (rest >= 0x47800000u) // 65536 and above, infinity, NaN
      return sign | (rest > 0x7f800000u ? 0x7e00u : 0x7c00u);
    if (rest < 0x38800000u) // Below 2^-14: adding 0.5 rounds to a multiple of 2^-24.
      return sign | (cast<std::uint32_t>(cast<float>(rest) + 0.5f) - 0x3f000000u);
    return sign | (rest - 0x38000000u + 0xfffu + (rest >> 13 & 1u)) >> 13;
  }

  std::uint16_t bits;
};

namespace std {

template <> struct numeric_limits<half> {
  static constexpr bool is_specialized = true, is_signed = true, is_integer = false, has_infinity = true;
  static constexpr int digits = 11;
  static half min() { return 1.0f / (1 << 14); }
  static half max() { return 65504.0f; }
  static half lowest() { return -65504.0f; }
  static half epsilon() { return 1.0f / (1 << 10); }
  static half infinity() { return numeric_limits<float>::infinity(); }
  static half quiet_NaN() { return numeric_limits<float>::quiet_NaN(); }
};

} // namespace std
