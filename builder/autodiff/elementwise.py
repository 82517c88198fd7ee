"""Gradients of arithmetic, activations and reductions."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, Callable

from ipu.builder.autodiff.walk import RULES, fixed, gradient
from ipu.builder.ir import Node
from ipu.builder.ops import elementwise as F
from ipu.builder.ops import reductions
from ipu.builder.ops.nn import sigmoid
from ipu.builder.ops.shapes import broadcast_to, normalize_axes, reshape
from ipu.builder.tensor import Tensor, as_tensor

_SELU_ALPHA, _SELU_GAMMA = 1.6732632423543772, 1.0507009873554805


def indicator(condition: Tensor, like: Tensor) -> Tensor:
    return F.cast(condition, like.dtype)


def _gelu_slope(x: Tensor) -> Tensor:
    # Beyond 10 the slope is 0 or 1 to float32's precision, and the cube would overflow float16.
    x = F.clip(x, -10.0, 10.0)
    root, cubic = math.sqrt(2 / math.pi), 0.044715
    t = F.tanh(x * (root + root * cubic * (x * x)))
    return 0.5 * (1 + t) * (1 + x * (1 - t) * (root + 3 * root * cubic * (x * x)))


def _swish_slope(x: Tensor, y: Tensor) -> Tensor:
    gate = sigmoid(x)
    return gate + y * (1 - gate)


def _selu_slope(x: Tensor, y: Tensor, alpha: float = _SELU_ALPHA, gamma: float = _SELU_GAMMA) -> Tensor:
    return F.where(x > 0, gamma, y + alpha * gamma)


# dy/dx from x, y and the op's attributes.
_SLOPES: dict[str, Callable[..., Any]] = {
    "Abs": lambda x, y: F.sign(x),
    "Acos": lambda x, y: -F.rsqrt((1 - x) * (1 + x)),
    "Acosh": lambda x, y: F.rsqrt(x - 1) * F.rsqrt(x + 1),
    "Asin": lambda x, y: F.rsqrt((1 - x) * (1 + x)),
    "Asinh": lambda x, y: 1 / F.cosh(y),
    "Atan": lambda x, y: 1 / (1 + x * x),
    "Atanh": lambda x, y: 1 / ((1 - x) * (1 + x)),
    "Cos": lambda x, y: -F.sin(x),
    "Cosh": lambda x, y: F.sinh(x),
    "Elu": lambda x, y, alpha=1.0: F.where(x > 0, 1.0, y + alpha),
    "Erf": lambda x, y: 2 / math.sqrt(math.pi) * F.exp(-(x * x)),
    "Exp": lambda x, y: y,
    "Expm1": lambda x, y: y + 1,
    "Gelu": lambda x, y: _gelu_slope(x),
    "GeluErf": lambda x, y: 0.5 + 0.5 * F.erf(x * 0.5**0.5) + x * F.exp(-0.5 * x * x) / math.sqrt(2 * math.pi),
    "HardSigmoid": lambda x, y, alpha=0.2, beta=0.5: indicator((y > 0) & (y < 1), x) * alpha,
    "LeakyRelu": lambda x, y, alpha=0.01: F.where(x > 0, as_tensor(1, x.dtype), alpha),
    "Neg": lambda x, y: -1,
    "Relu": lambda x, y: indicator(y > 0, y),
    "Scale": lambda x, y, scale: scale,
    "Selu": _selu_slope,
    "Shrink": lambda x, y, bias=0.0, lambd=0.5: indicator(abs(x) > lambd, x),
    "Sigmoid": lambda x, y: y * (1 - y),
    "Sin": lambda x, y: F.cos(x),
    "Sinh": lambda x, y: F.cosh(x),
    "Softplus": lambda x, y: sigmoid(x),
    "Softsign": lambda x, y: F.square(1 / (1 + abs(x))),
    "Swish": _swish_slope,
    "Tan": lambda x, y: 1 + y * y,
    "Tanh": lambda x, y: 1 - y * y,
    "ThresholdedRelu": lambda x, y, alpha=1.0: indicator(x > alpha, x),
}


@gradient(" ".join(_SLOPES))
def _by_slope(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return dy * _SLOPES[node.op](x, y, **node.own_attrs)


# Those that divide do so last, since a reciprocal alone may overflow float16.
RULES.update(
    Add=lambda node, dy, y, a, b: (dy, dy),
    Cast=lambda node, dy, y, x: F.cast(dy, x.dtype),
    Div=lambda node, dy, y, a, b: (dy / b, -(dy / b) * y),
    Fmod=lambda node, dy, y, a, b: (dy, dy * F.round((y - a) / b)),
    Identity=lambda node, dy, y, x: dy,
    Log=lambda node, dy, y, x: dy / x,
    Log1p=lambda node, dy, y, x: dy / (1 + x),
    Mean=lambda node, dy, y, *xs: [dy / len(xs)] * len(xs),
    Mul=lambda node, dy, y, a, b: (dy * b, dy * a),
    Reciprocal=lambda node, dy, y, x: -dy * y * y,
    Sqrt=lambda node, dy, y, x: dy / (2 * y),
    Sub=lambda node, dy, y, a, b: (dy, -dy),
    Sum=lambda node, dy, y, *xs: [dy] * len(xs),
    Where=lambda node, dy, y, mask, a, b: (None, F.where(mask, dy, 0), F.where(mask, 0, dy)),
)
RULES["Dropout"] = RULES["Identity"]  # in a training session, it has become a product with its mask
RULES["Mod"] = RULES["Remainder"] = RULES["Fmod"]


@gradient("Atan2")
def _atan2(node: Node, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    share = dy / (a * a + b * b)
    return share * b, -share * a


@gradient("Pow")
def _pow(node: Node, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    # At a = 0, a ** 0 and 0 ** b are constants, where the plain formulas give 0 times infinity.
    return dy * b * a ** F.where(b == 0, b, b - 1), dy * y * F.log(F.where(a == 0, 1, a))


@gradient("Clip")
def _clip(node: Node, dy: Tensor, y: Tensor, x: Tensor, *bounds: Tensor | None) -> Tensor:
    return dy * indicator(x == y, dy)


@gradient("Max Min")
def _extreme(node: Node, dy: Tensor, y: Tensor, *xs: Tensor) -> list[Tensor | None]:
    """Inputs that tie share the gradient. A constant takes no share, so maximum(x, 0) is a clip."""
    wins = [indicator(x == y, dy) if x.value is None else None for x in xs]
    rivals = [win for win in wins if win is not None]
    share = dy / F.maximum(functools.reduce(operator.add, rivals), 1) if len(rivals) > 1 else dy
    return [None if win is None else share * win for win in wins]


def _share_of_extreme(x: Tensor, y: Tensor, axes: list[int]) -> Tensor:
    wins = indicator(x == y, x)
    return wins / reductions.sum(wins, axes, keepdims=True)


def _product_of_others(x: Tensor, y: Tensor, axes: list[int]) -> Tensor:
    """y / x would fail at a zero."""
    zero = indicator(x == 0, x)
    other_zeros = reductions.sum(zero, axes, keepdims=True) - zero
    return F.where(other_zeros > 0, 0, reductions.prod(x + zero, axes, keepdims=True) / (x + zero))


# dy/dx from x, y with its reduced axes kept, and those axes.
_REDUCTION_SLOPES: dict[str, Callable[..., Any]] = {
    "ReduceL1": lambda x, y, axes: F.sign(x),
    "ReduceL2": lambda x, y, axes: x / F.where(y == 0, 1, y),
    "ReduceLogSum": lambda x, y, axes: F.exp(-y),
    "ReduceLogSumExp": lambda x, y, axes: F.exp(x - y),
    "ReduceMax": _share_of_extreme,
    "ReduceMin": _share_of_extreme,
    "ReduceProd": _product_of_others,
    "ReduceSumSquare": lambda x, y, axes: 2 * x,
    "GlobalMaxPool": _share_of_extreme,
}


def _reduced(node: Node, x: Tensor) -> tuple[list[int], list[int]]:
    """The axes that the node reduces, and x's shape with 1 for each."""
    given = range(2, x.ndim) if node.op.startswith("Global") else node.attrs.get("axes") or None
    axes = normalize_axes(given, x.ndim)
    return axes, [1 if axis in axes else dim for axis, dim in enumerate(x.shape)]


@gradient(" ".join(_REDUCTION_SLOPES))
def _reduction(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    axes, kept = _reduced(node, x)
    return broadcast_to(reshape(dy, kept) * _REDUCTION_SLOPES[node.op](x, reshape(y, kept), axes), x.shape)


@gradient("ReduceSum")
def _sum(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return broadcast_to(reshape(dy, _reduced(node, x)[1]), x.shape)


@gradient("ReduceMean GlobalAveragePool")
def _mean(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return _sum(node, divide_by_count(dy, x.size // y.size), y, x)


def divide_by_count(x: Tensor, count: Any) -> Tensor:
    """In float32, because a count may be beyond float16."""
    return F.cast(F.cast(x, "float32") / count, x.dtype)


@gradient("CumSum")
def _cumsum(node: Node, dy: Tensor, y: Tensor, x: Tensor, axis: Tensor) -> Tensor:
    exclusive, reverse = node.attrs.get("exclusive", 0), node.attrs.get("reverse", 0)
    return reductions.cumsum(dy, fixed(axis).item(), exclusive=bool(exclusive), reverse=not reverse)
