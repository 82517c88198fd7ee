"""Arithmetic, comparison and logic, with NumPy's broadcasting.

A Python scalar or an array takes the dtype of the tensor beside it. Two tensors must agree: a silent
promotion from float16 would double a model's memory.
"""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from ipu.builder.graph import op
from ipu.builder.tensor import Tensor, as_tensor, emit
from ipu.errors import ShapeError
from ipu.ir.dtypes import BOOL, FLOAT32, INT32, device_dtype, onnx_code
from ipu.ir.graph import GRAPHCORE


@op
def cast(x: Any, dtype: Any) -> Tensor:
    """Convert to `dtype`; a float is truncated toward zero on its way to an integer."""
    x, target = as_tensor(x), device_dtype(dtype)
    return x if x.info.dtype == target else emit("Cast", x, to=onnx_code(target))


def align(*values: Any) -> list[Tensor]:
    """Turn the values that are not tensors into constants that go with those that are."""
    dtypes = [value.info.dtype for value in values if isinstance(value, Tensor)]
    plain = [np.asarray(value).dtype for value in values if not isinstance(value, Tensor)]
    dtype = dtypes[0] if dtypes else device_dtype(np.result_type(*plain))
    # Only a value of a higher kind promotes a tensor, as in `mask * 2` or `indices / 2.5`.
    for kinds, wider in (
        ("iu", INT32 if dtype == BOOL else dtype),
        ("f", dtype if dtype.kind == "f" else FLOAT32),
    ):
        if wider != dtype and any(other.kind in kinds for other in plain):
            dtype = wider
            values = tuple(cast(value, dtype) if isinstance(value, Tensor) else value for value in values)
    return [as_tensor(value, dtype) for value in values]


def as_float(x: Any) -> Tensor:
    x = as_tensor(x)
    return x if x.info.dtype.kind == "f" else cast(x, FLOAT32)


def widen(x: Tensor) -> Tensor:
    """PopART computes on 32-bit integers only, so narrower ones and bool go through int32."""
    return cast(x, INT32) if x.info.dtype.kind != "f" and x.info.dtype.itemsize < 4 else x


def _both_narrow(a: Tensor, b: Tensor) -> bool:
    return a.info.dtype == b.info.dtype and a.info.dtype.kind in "iu" and a.info.dtype.itemsize < 4


def arithmetic(onnx_op: str, a: Any, b: Any, domain: str = "") -> Tensor:
    a, b = align(a, b)
    if a.info.dtype != b.info.dtype or a.info.dtype == BOOL:
        return emit(onnx_op, a, b, domain=domain)  # refused there, with both dtypes
    result = emit(onnx_op, widen(a), widen(b), domain=domain)
    return result if result.info.dtype == BOOL else cast(result, a.dtype)


def _unary(
    name: str, onnx_op: str, prepare: Callable[[Any], Tensor] = as_float, domain: str = ""
) -> Callable[..., Tensor]:
    def function(x: Any) -> Tensor:
        return emit(onnx_op, prepare(x), domain=domain)

    function.__name__, function.__doc__ = name, f"Elementwise {name}."
    return op(function)


def _rounding(name: str, onnx_op: str, domain: str = "") -> Callable[..., Tensor]:
    def function(x: Tensor) -> Tensor:
        return emit(onnx_op, x, domain=domain) if x.info.dtype.kind == "f" else x

    function.__name__, function.__doc__ = name, f"Elementwise {name}; integers are returned as they are."
    return op(function)


sqrt, exp, log, erf = _unary("sqrt", "Sqrt"), _unary("exp", "Exp"), _unary("log", "Log"), _unary("erf", "Erf")
sin, cos, tan = _unary("sin", "Sin"), _unary("cos", "Cos"), _unary("tan", "Tan")
asin, acos, atan = _unary("asin", "Asin"), _unary("acos", "Acos"), _unary("atan", "Atan")
sinh, cosh, tanh = _unary("sinh", "Sinh"), _unary("cosh", "Cosh"), _unary("tanh", "Tanh")
log1p, expm1 = _unary("log1p", "Log1p", domain=GRAPHCORE), _unary("expm1", "Expm1", domain=GRAPHCORE)
reciprocal, isnan = _unary("reciprocal", "Reciprocal"), _unary("isnan", "IsNaN")
isinf = _unary("isinf", "IsInf", lambda x: cast(x, FLOAT32))
logical_not, identity = _unary("logical_not", "Not", as_tensor), _unary("identity", "Identity", as_tensor)
detach = _unary("detach", "Detach", as_tensor, GRAPHCORE)
floor, ceil = _rounding("floor", "Floor"), _rounding("ceil", "Ceil")
# PopART's Round takes halves away from zero; NearbyInt takes them to even, as NumPy and ONNX do.
round = _rounding("round", "NearbyInt", GRAPHCORE)


def _signed(onnx_op: str, x: Tensor) -> Tensor:
    """The only integers that PopLibs has these ops for are int32."""
    if x.info.dtype == BOOL:
        raise ShapeError("needs numbers, so cast bool first")
    return cast(emit(onnx_op, widen(x)), x.dtype)


@op
def neg(x: Any) -> Tensor:
    """Elementwise neg."""
    x = as_tensor(x)
    return 0 - x if x.info.dtype.kind == "u" else _signed("Neg", x)


@op
def abs(x: Any) -> Tensor:
    """Elementwise abs."""
    x = as_tensor(x)
    return x if x.info.dtype.kind in "ub" else _signed("Abs", x)


@op
def sign(x: Any) -> Tensor:
    """Elementwise sign."""
    x = as_tensor(x)
    return cast(x != 0, x.dtype) if x.info.dtype.kind in "ub" else _signed("Sign", x)


@op
def add(a: Any, b: Any) -> Tensor:
    return arithmetic("Add", a, b)


@op
def sub(a: Any, b: Any) -> Tensor:
    return arithmetic("Sub", a, b)


@op
def mul(a: Any, b: Any) -> Tensor:
    return arithmetic("Mul", a, b)


@op
def div(a: Any, b: Any) -> Tensor:
    """True division: integers give float32."""
    a, b = map(as_float, align(*(as_float(x) if isinstance(x, Tensor) else x for x in (a, b))))
    return arithmetic("Div", a, b)


@op
def mod(a: Any, b: Any) -> Tensor:
    """The remainder with the sign of `b`, as in Python."""
    a, b = align(a, b)
    remainder = arithmetic("Fmod", a, b, GRAPHCORE)
    return where((remainder != 0) & ((remainder < 0) ^ (b < 0)), remainder + b, remainder)


@op
def floor_divide(a: Any, b: Any) -> Tensor:
    a, b = align(a, b)
    if a.info.dtype.kind == "f":
        rest = where(b == 0, 0, arithmetic("Fmod", a, b, GRAPHCORE))  # `mod` would be infinite with `b`
        quotient = round((a - rest) / b)
        return where((rest != 0) & ((rest < 0) ^ (b < 0)), quotient - 1, quotient)
    quotient = arithmetic("Div", a, b)  # truncates toward zero
    return where((quotient * b != a) & ((a < 0) ^ (b < 0)), quotient - 1, quotient)


@op
def pow(a: Any, b: Any) -> Tensor:
    a, b = align(a, b)
    if a.info.dtype.kind == "f":
        return emit("Pow", a, b)
    if b.value is None or b.ndim or b.value < 0:
        raise ShapeError("an integer tensor can only be raised to one constant power of 0 or more; cast it first")
    exponent = int(b.value)
    if exponent < 2:
        return a if exponent else a * 0 + 1
    return pow(a * a, exponent // 2) * a if exponent % 2 else pow(a * a, exponent // 2)


@op
def square(x: Any) -> Tensor:
    return mul(x, x)


@op
def rsqrt(x: Any) -> Tensor:
    return reciprocal(sqrt(x))


@op
def maximum(a: Any, b: Any) -> Tensor:
    a, b = align(a, b)
    return emit("Max", a, b) if a.info.dtype.kind == "f" else where(a < b, b, a)


@op
def minimum(a: Any, b: Any) -> Tensor:
    a, b = align(a, b)
    return emit("Min", a, b) if a.info.dtype.kind == "f" else where(b < a, b, a)


@op
def clip(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    """Limit `x` from below, above or both. The bounds may be numbers, arrays or tensors."""
    if x.info.dtype == FLOAT32 and np.isscalar(low) and np.isscalar(high):  # PopART reads the limits as float32
        return emit("Clip", *align(x, low, high))
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@op
def where(condition: Any, a: Any, b: Any) -> Tensor:
    a, b = align(a, b)
    if _both_narrow(a, b):
        return cast(where(condition, widen(a), widen(b)), a.dtype)
    return emit("Where", as_tensor(condition), a, b)


def keeping_inf(blend: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`blend(x)`, for a product with weights of 0 or more. An inf or a NaN reaches only the results that weigh it."""
    below, above = x < np.inf, x > -np.inf
    y = blend(where(below & above, x, 0))
    for within, infinity in ((below, np.inf), (above, -np.inf)):  # NaN is within neither, and their sum is NaN
        y = where(blend(cast(~within, x.dtype)) > 0, y + infinity, y)
    return y


@op
def equal(a: Any, b: Any) -> Tensor:
    a, b = align(a, b)
    return emit("Equal", widen(a), widen(b)) if _both_narrow(a, b) else emit("Equal", a, b)


@op
def not_equal(a: Any, b: Any) -> Tensor:
    return ~equal(a, b)


@op
def less(a: Any, b: Any) -> Tensor:
    return arithmetic("Less", a, b)


@op
def greater(a: Any, b: Any) -> Tensor:
    return arithmetic("Greater", a, b)


@op
def less_equal(a: Any, b: Any) -> Tensor:
    # Not `~greater`, which would be true for NaN.
    return less(a, b) | equal(a, b)


@op
def greater_equal(a: Any, b: Any) -> Tensor:
    return greater(a, b) | equal(a, b)


@op
def logical_and(a: Any, b: Any) -> Tensor:
    return emit("And", as_tensor(a), as_tensor(b))


@op
def logical_or(a: Any, b: Any) -> Tensor:
    return emit("Or", as_tensor(a), as_tensor(b))


@op
def logical_xor(a: Any, b: Any) -> Tensor:
    return logical_or(a, b) & ~logical_and(a, b)  # PopART has no Xor
