// Element-wise expressions. Constants take the type of the tensor they meet.
#pragma once

#include <cmath>
#include <cstdint>
#include <memory>
#include <poplar/Type.hpp>
#include <type_traits>
#include <vector>

namespace popops {
namespace expr {

class Expr {
public:
  enum class Kind { Const, PlaceHolder, Cast, Arithmetic, Predicate, Select };
  using Function = double (*)(double, double, double);

  std::unique_ptr<Expr> clone() const { return std::make_unique<Expr>(*this); }

  Kind kind;
  Function function;
  std::vector<Expr> operands;
  double number = 0; // a constant's value, or a placeholder's index
  poplar::Type type{};
};

using Any = Expr;

struct Const : Expr {
  template <class T> Const(T x) : Expr{Kind::Const, nullptr, {}, static_cast<double>(x)} {}
};

struct PlaceHolder : Expr {
  PlaceHolder(unsigned index) : Expr{Kind::PlaceHolder, nullptr, {}, static_cast<double>(index)} {}
};

const PlaceHolder _1(1), _2(2), _3(3), _4(4), _5(5), _6(6);

struct Cast : Expr {
  Cast(const Expr &a, poplar::Type to) : Expr{Kind::Cast, [](double x, double, double) { return x; }, {a}, 0, to} {}
};

// The first where the third is true, and the second elsewhere.
struct Select : Expr {
  Select(const Expr &a, const Expr &b, const Expr &c)
      : Expr{Kind::Select, [](double x, double y, double z) { return z != 0 ? x : y; }, {a, b, c}} {}
};

struct Clamp : Expr {
  Clamp(const Expr &a, const Expr &b, const Expr &c)
      : Expr{Kind::Arithmetic, [](double x, double y, double z) { return x < y   ? y
                                                                         : x > z ? z
                                                                                 : x; }, {a, b, c}} {}
};

#define IPU_HOST_UNARY(Name, kind, value)                                                                              \
  struct Name : Expr {                                                                                                 \
    Name(const Expr &a) : Expr{Kind::kind, [](double x, double, double) -> double { return value; }, {a}} {}           \
  };
#define IPU_HOST_BINARY(Name, kind, value)                                                                             \
  struct Name : Expr {                                                                                                 \
    Name(const Expr &a, const Expr &b)                                                                                 \
        : Expr{Kind::kind, [](double x, double y, double) -> double { return value; }, {a, b}} {}                      \
  };

// clang-format off
IPU_HOST_UNARY(Abs, Arithmetic, std::fabs(x))
IPU_HOST_UNARY(Neg, Arithmetic, -x)
IPU_HOST_UNARY(Square, Arithmetic, x * x)
IPU_HOST_UNARY(Sqrt, Arithmetic, std::sqrt(x))
IPU_HOST_UNARY(Exp, Arithmetic, std::exp(x))
IPU_HOST_UNARY(Log, Arithmetic, std::log(x))
IPU_HOST_UNARY(Tanh, Arithmetic, std::tanh(x))
IPU_HOST_UNARY(Sigmoid, Arithmetic, 1 / (1 + std::exp(-x)))
IPU_HOST_UNARY(Floor, Arithmetic, std::floor(x))
IPU_HOST_UNARY(Asin, Arithmetic, std::asin(x))
IPU_HOST_UNARY(Cbrt, Arithmetic, std::cbrt(x))
IPU_HOST_UNARY(Ceil, Arithmetic, std::ceil(x))
IPU_HOST_UNARY(Cos, Arithmetic, std::cos(x))
IPU_HOST_UNARY(Erf, Arithmetic, std::erf(x))
IPU_HOST_UNARY(Exp2, Arithmetic, std::exp2(x))
IPU_HOST_UNARY(Expm1, Arithmetic, std::expm1(x))
IPU_HOST_UNARY(GeluErf, Arithmetic, x * std::erfc(-x / std::sqrt(2.0)) / 2)
IPU_HOST_UNARY(Inv, Arithmetic, 1 / x)
IPU_HOST_UNARY(Log1p, Arithmetic, std::log1p(x))
IPU_HOST_UNARY(NearbyInt, Arithmetic, std::nearbyint(x))
IPU_HOST_UNARY(Round, Arithmetic, std::round(x))
IPU_HOST_UNARY(Rsqrt, Arithmetic, 1 / std::sqrt(x))
IPU_HOST_UNARY(Signum, Arithmetic, (x > 0) - (x < 0))
IPU_HOST_UNARY(Sin, Arithmetic, std::sin(x))
IPU_HOST_UNARY(Tan, Arithmetic, std::tan(x))
IPU_HOST_UNARY(Trunc, Arithmetic, std::trunc(x))
IPU_HOST_UNARY(BitwiseNot, Arithmetic, ~std::int64_t(x))
IPU_HOST_UNARY(IsFinite, Predicate, std::isfinite(x))
IPU_HOST_UNARY(IsInf, Predicate, std::isinf(x))
IPU_HOST_UNARY(IsNaN, Predicate, std::isnan(x))
IPU_HOST_UNARY(Not, Predicate, x == 0)
IPU_HOST_BINARY(Add, Arithmetic, x + y)
IPU_HOST_BINARY(Sub, Arithmetic, x - y)
IPU_HOST_BINARY(Mul, Arithmetic, x * y)
IPU_HOST_BINARY(Divide, Arithmetic, x / y)
IPU_HOST_BINARY(Pow, Arithmetic, std::pow(x, y))
IPU_HOST_BINARY(Min, Arithmetic, std::fmin(x, y))
IPU_HOST_BINARY(Max, Arithmetic, std::fmax(x, y))
IPU_HOST_BINARY(Atan2, Arithmetic, std::atan2(x, y))
IPU_HOST_BINARY(Rem, Arithmetic, std::fmod(x, y))
IPU_HOST_BINARY(BitwiseAnd, Arithmetic, std::int64_t(x) & std::int64_t(y))
IPU_HOST_BINARY(BitwiseOr, Arithmetic, std::int64_t(x) | std::int64_t(y))
IPU_HOST_BINARY(BitwiseXor, Arithmetic, std::int64_t(x) ^ std::int64_t(y))
IPU_HOST_BINARY(BitwiseXnor, Arithmetic, ~(std::int64_t(x) ^ std::int64_t(y)))
IPU_HOST_BINARY(Shl, Arithmetic, std::uint32_t(std::int64_t(x)) << (std::int64_t(y) & 31))
IPU_HOST_BINARY(Shr, Arithmetic, std::uint32_t(std::int64_t(x)) >> (std::int64_t(y) & 31))
IPU_HOST_BINARY(ShrSE, Arithmetic, std::int32_t(std::int64_t(x)) >> (std::int64_t(y) & 31))
IPU_HOST_BINARY(Lt, Predicate, x < y)
IPU_HOST_BINARY(Lte, Predicate, x <= y)
IPU_HOST_BINARY(Gt, Predicate, x > y)
IPU_HOST_BINARY(Gte, Predicate, x >= y)
IPU_HOST_BINARY(Equal, Predicate, x == y)
IPU_HOST_BINARY(NotEqual, Predicate, x != y)
IPU_HOST_BINARY(And, Predicate, x != 0 && y != 0)
IPU_HOST_BINARY(Or, Predicate, x != 0 || y != 0)
// clang-format on

inline Neg operator-(const Expr &a) { return Neg(a); }
inline Not operator!(const Expr &a) { return Not(a); }
inline BitwiseNot operator~(const Expr &a) { return BitwiseNot(a); }

template <class T> using IfNumber = std::enable_if_t<std::is_arithmetic<T>::value>;

#define IPU_HOST_OPERATOR(Name, op)                                                                                    \
  inline Name operator op(const Expr &a, const Expr &b) { return {a, b}; }                                             \
  template <class T, class = IfNumber<T>> Name operator op(const Expr &a, T b) { return {a, Const(b)}; }               \
  template <class T, class = IfNumber<T>> Name operator op(T a, const Expr &b) { return {Const(a), b}; }

IPU_HOST_OPERATOR(Add, +)
IPU_HOST_OPERATOR(Sub, -)
IPU_HOST_OPERATOR(Mul, *)
IPU_HOST_OPERATOR(Divide, /)
IPU_HOST_OPERATOR(Rem, %)
IPU_HOST_OPERATOR(BitwiseAnd, &)
IPU_HOST_OPERATOR(BitwiseOr, |)
IPU_HOST_OPERATOR(BitwiseXor, ^)
IPU_HOST_OPERATOR(Shl, <<)
IPU_HOST_OPERATOR(Shr, >>)
IPU_HOST_OPERATOR(Lt, <)
IPU_HOST_OPERATOR(Lte, <=)
IPU_HOST_OPERATOR(Gt, >)
IPU_HOST_OPERATOR(Gte, >=)
IPU_HOST_OPERATOR(Equal, ==)
IPU_HOST_OPERATOR(NotEqual, !=)
IPU_HOST_OPERATOR(And, &&)
IPU_HOST_OPERATOR(Or, ||)

#undef IPU_HOST_OPERATOR
#undef IPU_HOST_UNARY
#undef IPU_HOST_BINARY

} // namespace expr
} // namespace popops
