// Element-wise expressions. Constants take the type of the tensor they meet.
#pragma once

#include <cmath>
#include <poplar/Type.hpp>
#include <vector>

namespace popops {
namespace expr {

class Expr {
public:
  enum class Kind { Const, PlaceHolder, Cast, Arithmetic, Predicate, Select };
  using Function = double (*)(double, double, double);

  Kind kind;
  Function function;
  std::vector<Expr> operands;
  double number = 0; // a constant's value, or a placeholder's index
  poplar::Type type{};
};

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
IPU_HOST_UNARY(Not, Predicate, x == 0)
IPU_HOST_BINARY(Add, Arithmetic, x + y)
IPU_HOST_BINARY(Sub, Arithmetic, x - y)
IPU_HOST_BINARY(Mul, Arithmetic, x * y)
IPU_HOST_BINARY(Divide, Arithmetic, x / y)
IPU_HOST_BINARY(Pow, Arithmetic, std::pow(x, y))
IPU_HOST_BINARY(Min, Arithmetic, std::fmin(x, y))
IPU_HOST_BINARY(Max, Arithmetic, std::fmax(x, y))
IPU_HOST_BINARY(Lt, Predicate, x < y)
IPU_HOST_BINARY(Lte, Predicate, x <= y)
IPU_HOST_BINARY(Gt, Predicate, x > y)
IPU_HOST_BINARY(Gte, Predicate, x >= y)
IPU_HOST_BINARY(Equal, Predicate, x == y)
IPU_HOST_BINARY(NotEqual, Predicate, x != y)
IPU_HOST_BINARY(And, Predicate, x != 0 && y != 0)
IPU_HOST_BINARY(Or, Predicate, x != 0 || y != 0)
// clang-format on

#undef IPU_HOST_UNARY
#undef IPU_HOST_BINARY

} // namespace expr
} // namespace popops
