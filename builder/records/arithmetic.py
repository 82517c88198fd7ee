"""Arithmetic, comparison and logic between tensors that broadcast."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, Callable, Sequence

import numpy as np

from ipu.builder.ops import elementwise as F
from ipu.builder.opsets import method
from ipu.builder.records import careful, costs, divisions, ranges
from ipu.builder.records.common import DETACH, common_dtype, indicator, same_shape, saves_nothing
from ipu.builder.records.kernels import Operand, floats, longs
from ipu.builder.records.simulation import Translator, carrier, unchanged
from ipu.builder.tensor import Tensor
from ipu.errors import ShapeError
from ipu.ir.dtypes import BOOL, FLOAT16, FLOAT32, Info
from ipu.ir.graph import GRAPHCORE, Node
from ipu.ir.inference import broadcast_shapes, require
from ipu.ir.record import Flow, Lacking, Range, define

_MANY_ELEMENTS = 2**15


class DividedByZero(ShapeError):
    """Among integer constants."""


def _shape(node: Node, *inputs: Info) -> list[Info]:
    dtype = common_dtype(*inputs)
    require(dtype != BOOL, "needs numbers, so cast bool first")
    return [Info(broadcast_shapes(*(info.shape for info in inputs)), dtype)]


def _product_shape(node: Node, a: Info, b: Info) -> list[Info]:
    """PopART multiplies float16 by a float32 scalar."""
    mixed = any(x.dtype == FLOAT16 and y.dtype == FLOAT32 and y.size == 1 for x, y in ((a, b), (b, a)))
    return [Info(broadcast_shapes(a.shape, b.shape), FLOAT16)] if mixed else _shape(node, a, b)


def _order_shape(node: Node, *inputs: Info) -> list[Info]:
    return [_shape(node, *inputs)[0]._replace(dtype=BOOL)]


def _equality_shape(node: Node, *inputs: Info) -> list[Info]:
    common_dtype(*inputs)
    return [Info(broadcast_shapes(*(info.shape for info in inputs)), BOOL)]


def _logic_shape(node: Node, *inputs: Info) -> list[Info]:
    require(common_dtype(*inputs) == BOOL, "needs bool")
    return _equality_shape(node, *inputs)


def binary(domain: str, name: str, passes: int, range: Any, gradient: Any, function: Any = None, **facts: Any) -> None:
    """`function` is the op in NumPy."""
    family = {
        "shape": _shape,
        "cost": costs.elementwise(passes),
        "simulate": unchanged,
        "compute": function and (lambda node, *inputs: function(*inputs)),
        "methods": {name.lower(): method()} if domain else {},
    }
    define(domain, name, range=range, gradient=gradient, **{**family, **facts})


def _remainder(a: Any, b: Any) -> np.ndarray:
    if a.dtype.kind == "f":
        return np.fmod(a, b)
    if a.size and not np.asarray(b).all():
        raise DividedByZero("a constant integer is divided by zero")
    return np.fmod(a, b, dtype=np.int64)  # an older NumPy dies of the least int32 over -1


def _divide(a: Any, b: Any) -> np.ndarray:
    return np.divide(a, b) if a.dtype.kind == "f" else np.floor_divide(np.subtract(a, _remainder(a, b)), b)


def _quotient(t: Translator, node: Node, a: str, b: str) -> str:
    dtype = t.result(node).dtype
    if dtype.kind == "f":
        return t("Div", a, b)
    # In 32 bits, the least integer over -1 would end the process.
    return t.cast(t("Div", t.cast(a, np.int64), t.cast(t.divisor(node), np.int64)), carrier(dtype))


def _multiply(t: Translator, node: Node, a: str, b: str) -> str:
    if t.info(node).dtype == t.info(node, 1).dtype:
        return t("Mul", a, b)
    return t.unbounded(node, t("Mul", a, b), lambda: t("And", t.is_finite(a), t.is_finite(b)))


_PLAIN: dict[str, Any] = {"folded": True, "narrowest": 4, "divisions": divisions.pointwise}
binary("", "Add", 1, ranges.total, lambda node, dy, y, a, b: (dy, dy), np.add, saves=saves_nothing, **_PLAIN)
binary("", "Sub", 1, ranges.total, lambda node, dy, y, a, b: (dy, -dy), np.subtract, saves=saves_nothing, **_PLAIN)
binary(
    "",
    "Mul",
    1,
    ranges.product,
    lambda node, dy, y, a, b: (dy * b, dy * a),
    np.multiply,
    shape=_product_shape,
    simulate=_multiply,
    **_PLAIN,
)
# It divides last, since a reciprocal alone may overflow float16.
binary(
    "",
    "Div",
    2,
    ranges.quotient,
    lambda node, dy, y, a, b: (dy / b, -(dy / b) * y),
    _divide,
    simulate=_quotient,
    **_PLAIN,
)
binary("", "Sum", 1, ranges.total, lambda node, dy, y, *xs: [dy] * len(xs), floats_only=True, saves=saves_nothing)
binary("", "Mean", 1, ranges.same, lambda node, dy, y, *xs: [dy / len(xs)] * len(xs), floats_only=True)
binary(
    "",
    "PRelu",
    1,
    ranges.same,
    Lacking("Write it as where(x > 0, x, slope * x)"),
    shape=same_shape,
    lacking_opsets=(6, 7, 8),
)


def _scaled_add(t: Translator, node: Node, a: str, b: str, *scales: str) -> str:
    factors: list[Operand] = [*scales, *(floats(node.attrs.get(key, 1)) for key in ("scale0", "scale1")[len(scales) :])]
    return t("Add", t("Mul", a, factors[0]), t("Mul", b, factors[1]))


binary(
    GRAPHCORE,
    "ScaledAdd",
    1,
    ranges.unknown,
    DETACH,
    shape=same_shape,
    simulate=_scaled_add,
    methods={"scaledadd": method(scale0=1.0, scale1=1.0)},
)


def _extreme_gradient(node: Node, dy: Tensor, y: Tensor, *xs: Tensor) -> list[Tensor | None]:
    """Inputs that tie share the gradient. A constant takes no share, so maximum(x, 0) is a clip."""
    wins = [x == y if x.value is None else None for x in xs]
    rivals = [indicator(win, dy) for win in wins if win is not None]
    share = dy / F.maximum(functools.reduce(operator.add, rivals), 1) if len(rivals) > 1 else dy
    return [None if win is None else F.where(win, share, 0) for win in wins]


def _least_range(node: Node, inputs: Sequence[Range]) -> Range:
    size, limits = max(x.size for x in inputs), [x.size for x in ranges.limits(node)]
    return ranges.derived(min(size, max(*limits, ranges.ORDINARY)) if limits else size, inputs)


binary("", "Max", 1, ranges.same, _extreme_gradient, exact=True)
binary("", "Min", 1, _least_range, _extreme_gradient, exact=True)


def _power_gradient(node: Node, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    # At a = 0, a ** 0 and 0 ** b are constants, where the plain formulas give 0 times infinity.
    return dy * b * a ** F.where(b == 0, b, b - 1), dy * y * F.log(F.where((a == 0) & (b >= 0), 1, a))


def _power_range(node: Node, inputs: Sequence[Range]) -> Range:
    exponent = node.inputs[1].weight
    known = exponent is not None and exponent.present
    power = float(exponent.read().max(initial=-math.inf)) if known else inputs[-1].size
    return ranges.power(node, inputs, power)._replace(precise=True)


def _power(t: Translator, node: Node, a: str, b: str) -> str:
    def finite() -> str:
        return t("And", t("And", t.is_finite(a), t("Not", t("Equal", a, floats(0)))), t.is_finite(b))

    return t.unbounded(node, t("Pow", a, b), finite)


binary("", "Pow", 4, _power_range, _power_gradient, simulate=_power)


def _mod(t: Translator, node: Node, a: str, b: str) -> str:
    """The result has the sign of `a` with `fmod`, and otherwise that of `b`."""
    dtype = carrier(t.result(node).dtype)
    if dtype.kind == "f":
        rest = t("Mod", a, b, fmod=1)
    else:
        rest = t.cast(t("Mod", t.cast(a, np.int64), t.cast(t.divisor(node), np.int64), fmod=1), dtype)
    if node.op == "Fmod" or node.attrs.get("fmod"):
        return rest
    zero = np.zeros((), dtype)
    opposed = t("Less", t("Mul", t("Sign", rest), t("Sign", b)), zero)
    return t("Where", opposed, t("Add", rest, b), rest)


def _mod_gradient(node: Node, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return dy, dy * F.round((y - a) / b)


binary("", "Mod", 4, ranges.unknown, _mod_gradient, simulate=_mod)
binary(GRAPHCORE, "Remainder", 4, ranges.unknown, _mod_gradient, simulate=_mod)
binary(GRAPHCORE, "Fmod", 4, ranges.unknown, _mod_gradient, _remainder, simulate=_mod, folded=True)


def _atan2_gradient(node: Node, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    share = dy / (a * a + b * b)
    return share * b, -share * a


def _atan2(t: Translator, node: Node, y: str, x: str) -> str:
    zero = floats(0)
    corner = t("And", t("IsInf", y), t("IsInf", x))
    slope = t("Where", corner, t("Mul", t("Sign", y), t("Sign", x)), t("Div", y, x))
    angle = t("Where", t("And", t("Equal", y, zero), t("Equal", x, zero)), zero, t("Atan", slope))
    half_turn = t("Where", t("Less", y, zero), floats(-np.pi), floats(np.pi))
    return t("Where", t("Less", x, zero), t("Add", angle, half_turn), angle)


binary(GRAPHCORE, "Atan2", 4, ranges.unknown, _atan2_gradient, simulate=_atan2)

binary("", "Less", 1, ranges.same, Flow.ZERO, np.less, shape=_order_shape, narrowest=4, lacking_opsets=(6,))
binary("", "Greater", 1, ranges.same, Flow.ZERO, np.greater, shape=_order_shape, narrowest=4)
binary("", "Equal", 1, ranges.same, Flow.ZERO, np.equal, shape=_equality_shape, narrowest=2)
binary("", "And", 1, ranges.unknown, Flow.ZERO, np.logical_and, shape=_logic_shape)
binary("", "Or", 1, ranges.unknown, Flow.ZERO, np.logical_or, shape=_logic_shape)
binary("", "Not", 1, ranges.unknown, Flow.ZERO, np.logical_not, shape=_logic_shape)


def _where_shape(node: Node, condition: Info, a: Info, b: Info) -> list[Info]:
    require(condition.dtype == BOOL, "the condition must be bool")
    return [Info(broadcast_shapes(condition.shape, a.shape, b.shape), common_dtype(a, b))]


def _where(t: Translator, node: Node, condition: str, a: str, b: str) -> str:
    other = node.inputs[2]
    is_zero = other.is_constant and not other.info.shape and not other.weight.read().any()
    if is_zero and other.is_float and t.result(node).size >= _MANY_ELEMENTS:
        # As in the gradient of every Relu. A product takes half the time, and adding 0 takes the sign off a zero.
        return t("Add", t("Mul", a, t.cast(condition, FLOAT32), guard=careful.MASKING), floats(0))
    if t.result(node).dtype != BOOL:
        return t("Where", condition, a, b)
    return t("Or", t("And", condition, a), t("And", t("Not", condition), b))


def _where_gradient(node: Node, dy: Tensor, y: Tensor, mask: Tensor, a: Tensor, b: Tensor) -> Any:
    return None, F.where(mask, dy, 0), F.where(mask, 0, dy)


binary(
    "", "Where", 1, ranges.same, _where_gradient, np.where, shape=_where_shape, simulate=_where, exact=True, narrowest=4
)


def _bitwise_not(t: Translator, node: Node, x: str) -> str:
    return t("Sub", np.array(-1, carrier(t.result(node).dtype)), x)


def _bitwise(logic: str) -> Callable[..., str]:
    """Bit by bit along a new last axis, since ONNX has these ops only after the opset used here."""

    def simulate(t: Translator, node: Node, *inputs: str) -> str:
        powers = longs(2 ** np.arange(32, dtype=np.int64))
        wide = (t("Unsqueeze", t.cast(x, np.int64), longs([-1])) for x in inputs)
        bits = t(logic, *(t("GreaterOrEqual", t("Mod", x, powers * 2), powers) for x in wide))
        return t.cast(t("MatMul", t.cast(bits, np.int64), powers), carrier(t.result(node).dtype))

    return simulate


def _bitwise_xnor(t: Translator, node: Node, *inputs: str) -> str:
    return _bitwise_not(t, node, _bitwise("Xor")(t, node, *inputs))


binary(GRAPHCORE, "BitwiseNot", 1, ranges.unknown, Flow.ZERO, simulate=_bitwise_not)
binary(GRAPHCORE, "BitwiseAnd", 1, ranges.unknown, Flow.ZERO, simulate=_bitwise("And"))
binary(GRAPHCORE, "BitwiseOr", 1, ranges.unknown, Flow.ZERO, simulate=_bitwise("Or"))
binary(GRAPHCORE, "BitwiseXor", 1, ranges.unknown, Flow.ZERO, simulate=_bitwise("Xor"))
binary(GRAPHCORE, "BitwiseXnor", 1, ranges.unknown, Flow.ZERO, simulate=_bitwise_xnor)
