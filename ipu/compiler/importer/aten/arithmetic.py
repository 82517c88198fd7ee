"""Arithmetic, comparison and logic, with torch's type promotion."""

from __future__ import annotations

import math
import operator
from typing import Any, Callable

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.builder.ops.elementwise import arithmetic, widen
from ipu.builder.tensor import emit
from ipu.compiler.importer.aten.registry import as_type, aten, promoted, wide
from ipu.compiler.importer.rules import elementwise as onnx
from ipu.ir.dtypes import BOOL, FLOAT32, INT32, Info
from ipu.ir.graph import GRAPHCORE


def pointwise(names: str, function: Callable[..., Tensor]) -> None:
    """A rule whose operands all take the type of its result."""
    aten(names)(lambda *values, out: function(*promoted(out.dtype, *values)))


for _name in "abs neg sqrt rsqrt reciprocal exp expm1 log log1p erf sin cos tan asin acos atan sinh cosh tanh".split():
    pointwise(f"{_name} prims::{_name}", getattr(bF, _name))
for _name in ("floor", "ceil", "minimum", "maximum"):
    pointwise(f"{_name} prims::{_name}", getattr(bF, _name))
pointwise("round.default prims::round", bF.round)
pointwise("asinh", onnx.asinh)
pointwise("acosh", lambda x: emit("Acosh", x))
pointwise("atanh", lambda x: emit("Atanh", x))
pointwise("log2", lambda x: bF.log(x) / math.log(2))
pointwise("log10", lambda x: bF.log(x) / math.log(10))
pointwise("exp2", lambda x: bF.pow(2.0, x))
pointwise("mul prims::mul", bF.mul)
pointwise("floor_divide", bF.floor_divide)
pointwise("remainder", bF.mod)
pointwise("fmod prims::fmod", lambda a, b: arithmetic("Fmod", a, b, GRAPHCORE))


def _any_nan(x: Tensor) -> Any:
    return bF.isnan(x) if x.dtype.kind == "f" else False


def _truncated(x: Tensor) -> Tensor:
    return bF.where(x < 0, bF.ceil(x), bF.floor(x)) if x.dtype.kind == "f" else x


def _sign_bit(x: Tensor) -> Tensor:
    return (x < 0) | (bF.reciprocal(x) < 0) if x.dtype.kind == "f" else widen(x) < 0


def _with_sign(x: Tensor, like: Tensor) -> Tensor:
    return bF.abs(x) * bF.where(_sign_bit(like), bF.constant(-1, x.dtype), 1)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    """The angle of the smaller over the larger, moved to its octant."""
    a, b = bF.abs(x), bF.abs(y)
    steep, undefined = b > a, (a == b) & ((a == 0) | bF.isinf(a))
    small, large = bF.where(steep, a, b), bF.where(steep, b, a)
    angle = bF.atan(bF.where(undefined, bF.cast(a > 0, a.dtype), small) / bF.where(undefined, 1, large))
    angle = bF.where(steep, math.pi / 2 - angle, angle)
    return _with_sign(bF.where(_sign_bit(x), math.pi - angle, angle), y)


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    large = bF.detach(bF.maximum(abs(a), abs(b)))
    scale = bF.where((large == 0) | bF.isinf(large), 1, large)
    length = bF.sqrt(bF.square(a / scale) + bF.square(b / scale)) * scale
    return bF.where(bF.isinf(a) | bF.isinf(b), math.inf, length)


def _gcd(a: Tensor, b: Tensor) -> Tensor:
    a, b = bF.abs(a), bF.abs(b)
    shape = np.broadcast_shapes(a.shape, b.shape)

    def step(pair: list[Tensor]) -> list[Tensor]:
        done = pair[1] == 0
        return [bF.where(done, *pair), bF.where(done, 0, bF.mod(pair[0], bF.where(done, 1, pair[1])))]

    start = [bF.broadcast_to(x, shape) for x in (a, b)]
    return bF.while_loop(lambda pair: bF.any(pair[1]), step, start, max_iterations=47)[0]  # Fibonacci's, to 2**31


pointwise("trunc prims::trunc", _truncated)
pointwise("sign sgn prims::sign", lambda x: bF.cast(x > 0, x.dtype) - bF.cast(x < 0, x.dtype))  # 0 for NaN
pointwise("fmax", lambda a, b: bF.where((b > a) | _any_nan(a), b, a))
pointwise("fmin", lambda a, b: bF.where((b < a) | _any_nan(a), b, a))
pointwise("copysign", _with_sign)
pointwise("atan2 prims::atan2", _atan2)
pointwise("angle", lambda x: bF.where(bF.isnan(x), x, bF.cast(x < 0, x.dtype) * math.pi))
pointwise("hypot", _hypot)
pointwise("gcd prims::gcd", _gcd)
aten("signbit prims::signbit")(_sign_bit)
aten("isnan")(lambda x: bF.isnan(x) if x.dtype.kind == "f" else bF.zeros(x.shape, bool))
aten("isinf")(bF.isinf)


@aten("round.decimals")
def round_to(x: Tensor, *, decimals: int) -> Tensor:
    power = 10.0 ** abs(decimals)
    return bF.round(wide(x) * power) / power if decimals >= 0 else bF.round(wide(x) / power) * power


def _operands(out: Info, a: Any, b: Any, alpha: Any) -> list[Tensor]:
    a, b, factor = promoted(out.dtype, a, b, None if not isinstance(alpha, Tensor) and alpha == 1 else alpha)
    return [a, b if factor is None else b * factor]


@aten("add prims::add")
def add(a: Any, b: Any, times: Any = 1, *, alpha: Any = None, out: Info) -> Tensor:
    return bF.add(*_operands(out, a, b, times if alpha is None else alpha))


@aten("sub prims::sub")
def sub(a: Any, b: Any, times: Any = 1, *, alpha: Any = None, out: Info) -> Tensor:
    return bF.sub(*_operands(out, a, b, times if alpha is None else alpha))


@aten("div")
def div(a: Any, b: Any, *, rounding_mode: str | None = None, out: Info) -> Tensor:
    a, b = promoted(out.dtype, a, b)
    if rounding_mode == "floor":
        return bF.floor_divide(a, b)
    return _truncated(arithmetic("Div", a, b)) if rounding_mode else a / b


pointwise("prims::div", lambda a, b: arithmetic("Div", a, b))


@aten("pow prims::pow")
def power(x: Any, exponent: Any, *, out: Info) -> Tensor:
    number = None if isinstance(exponent, Tensor) else exponent
    x, exponent = promoted(out.dtype, x, exponent)
    if number in (1, 2, 3):
        return x if number == 1 else x * x if number == 2 else x * x * x
    if number in (0.5, -0.5):
        return bF.sqrt(x) if number == 0.5 else bF.rsqrt(x)
    return onnx.power(x, exponent)


def common_type(*values: Any) -> np.dtype:
    """Within a kind, torch lets tensors with axes decide the type, then those without, and numbers last."""

    def priority(x: Any) -> tuple[int, int]:
        kind = (x.info.dtype if isinstance(x, Tensor) else np.asarray(x).dtype).kind
        return {"b": 0, "f": 2}.get(kind, 1), 1 + bool(x.ndim) if isinstance(x, Tensor) else 0

    kind, rank = max(map(priority, values))
    if not rank:
        return (BOOL, INT32, FLOAT32)[kind]
    return np.result_type(*(x.info.dtype for x in values if priority(x) == (kind, rank)))


def _comparison(function: Callable[[Any, Any], Any]) -> Callable[..., Tensor]:
    def compare(a: Tensor, b: Any) -> Tensor:
        dtype = common_type(a, b)
        if dtype.kind != "f" and not isinstance(b, Tensor) and abs(b) >= 2**31:  # beyond every integer here
            return bF.full(a.shape, function(0, b), bool)
        return function(*(widen(as_type(x, dtype if dtype.kind == "f" else INT32)) for x in (a, b)))

    return compare


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    aten(f"{_name} prims::{_name}")(_comparison(getattr(operator, _name)))


def _logical(name: str) -> None:
    function = getattr(bF, f"logical_{name}")
    aten(f"logical_{name}")(lambda *values: function(*(as_type(x, BOOL) for x in values)))

    @aten(f"bitwise_{name} prims::bitwise_{name}")
    def bitwise(*values: Any, out: Info) -> Tensor:
        if out.dtype == BOOL:
            return function(*(as_type(x, BOOL) for x in values))
        return emit(f"Bitwise{name.title()}", *promoted(out.dtype, *values), domain=GRAPHCORE)


for _name in ("and", "or", "xor", "not"):
    _logical(_name)
pointwise("bitwise_left_shift __lshift__", lambda x, by: onnx.bit_shift(x, by, direction="LEFT"))
pointwise("bitwise_right_shift __rshift__", lambda x, by: onnx.bit_shift(x, by, direction="RIGHT"))


@aten("where.self where.ScalarSelf where.ScalarOther where.Scalar prims::where")
def where(condition: Tensor, a: Any, b: Any, *, out: Info) -> Tensor:
    return onnx.where(as_type(condition, BOOL), as_type(a, out.dtype), as_type(b, out.dtype))


@aten("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Any, *, out: Info) -> Tensor:
    return where(mask, value, x, out=out)


@aten("clamp clamp_min hardtanh")
def clamp(x: Tensor, low: Any, high: Any = None, *, out: Info) -> Tensor:
    if out.dtype.kind == "f" and all(isinstance(bound, (int, float)) for bound in (low, high)) and low <= high:
        return bF.clip(as_type(x, out.dtype), float(low), float(high))
    if out.dtype.kind != "f":
        low, high = (np.clip(b, -(2**31), 2**31 - 1).item() if isinstance(b, int) else b for b in (low, high))
    x, low, high = promoted(out.dtype, x, low, high)
    # Not Max, which would halve the gradient at the limit itself.
    x = x if low is None else bF.where((x < low) | _any_nan(low), low, x)
    return x if high is None else bF.where((x > high) | _any_nan(high), high, x)


aten("clamp_max")(lambda x, high, *, out: clamp(x, None, high, out=out))
