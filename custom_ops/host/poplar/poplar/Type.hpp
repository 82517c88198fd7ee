#pragma once

#include <ipu_host/scalar.hpp>
#include <ostream>
#include <poplar/StringRef.hpp>

namespace poplar {

class Type {
public:
  constexpr Type() = default;
  constexpr explicit Type(ipu_host::Scalar scalar) : scalar(scalar) {}
  StringRef toString() const;
  bool isFloatingPoint() const { return scalar == ipu_host::Scalar::Half || scalar == ipu_host::Scalar::Float; }
  bool operator==(const Type &other) const { return scalar == other.scalar; }
  bool operator!=(const Type &other) const { return scalar != other.scalar; }

  ipu_host::Scalar scalar = ipu_host::Scalar::Float;
};

std::ostream &operator<<(std::ostream &stream, const Type &type);

constexpr Type BOOL{ipu_host::Scalar::Bool};
constexpr Type CHAR{ipu_host::Scalar::Char};
constexpr Type SIGNED_CHAR{ipu_host::Scalar::SignedChar};
constexpr Type UNSIGNED_CHAR{ipu_host::Scalar::UnsignedChar};
constexpr Type SHORT{ipu_host::Scalar::Short};
constexpr Type UNSIGNED_SHORT{ipu_host::Scalar::UnsignedShort};
constexpr Type INT{ipu_host::Scalar::Int};
constexpr Type UNSIGNED_INT{ipu_host::Scalar::Unsigned};
constexpr Type HALF{ipu_host::Scalar::Half};
constexpr Type FLOAT{ipu_host::Scalar::Float};

} // namespace poplar
