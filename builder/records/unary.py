"""Functions of one element."""

from __future__ import annotations

import math
from typing import Any, Iterator, Sequence

import numpy as np

from ipu.builder.ops import elementwise as F
from ipu.builder.ops.nn import sigmoid
from ipu.builder.opsets import method
from ipu.builder.records import careful, costs, divisions, ranges
from ipu.builder.records.common import by_onnx, move_attributes, same_shape, saves_nothing, saves_result
from ipu.builder.records.kernels import ORT_DOMAIN, floats
from ipu.builder.records.simulation import Translator, carrier, unchanged
from ipu.builder.tensor import Tensor, as_tensor
from ipu.ir.dtypes import BOOL, FLOAT32, Info, from_onnx_code
from ipu.ir.graph import GRAPHCORE, Node
from ipu.ir.record import Flow, Need, Range, define

_SELU_ALPHA, _SELU_GAMMA = 1.6732632423543772, 1.0507009873554805


def unary(domain: str, name: str, passes: int, range: Any, slope: Any = None, **facts: Any) -> None:
    """`slope` gives dy/dx from x, y and the op's attributes. One that divides has a `gradient` that does so last."""
    family = {
        "shape": same_shape,
        "gradient": lambda node, dy, y, x: dy * slope(x, y, **node.own_attrs),
        "cost": costs.elementwise(passes),
        "simulate": unchanged,
        "floats_only": True,
        "methods": {name.lower(): method()} if domain else {},
    }
    define(domain, name, range=range, **{**family, **facts})


def _passing(where: Any) -> Any:
    """The gradient of a slope of 1 or 0. A product would make NaN of an infinite gradient, as from sqrt(relu(x))."""
    return lambda node, dy, y, x: F.where(where(x, y, **node.own_attrs), dy, 0)


def _gelu_slope(x: Tensor) -> Tensor:
    # Beyond 10 the slope is 0 or 1 to float32's precision, and the cube would overflow float16.
    x = F.clip(x, -10.0, 10.0)
    root, cubic = math.sqrt(2 / math.pi), 0.044715
    t = F.tanh(x * (root + root * cubic * (x * x)))
    return 0.5 * (1 + t) * (1 + x * (1 - t) * (root + 3 * root * cubic * (x * x)))


def _selu_slope(x: Tensor, y: Tensor, alpha: float = _SELU_ALPHA, gamma: float = _SELU_GAMMA) -> Tensor:
    return F.where(x > 0, gamma, y + alpha * gamma)


def _gelu_erf_slope(x: Tensor, y: Tensor) -> Tensor:
    return 0.5 + 0.5 * F.erf(x * 0.5**0.5) + x * F.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)


def _swish_slope(x: Tensor, y: Tensor) -> Tensor:
    gate = sigmoid(x)
    return gate + y * (1 - gate)


def _gelu(t: Translator, node: Node, x: str) -> str:
    return t("FastGelu" if node.op == "Gelu" else "Gelu", x, domain=ORT_DOMAIN)


def _swish(t: Translator, node: Node, x: str) -> str:
    return t("Mul", x, _sigmoid(t, node, x))


def _sigmoid(t: Translator, node: Node, x: str) -> str:
    """ONNX Runtime's own has no correct digit below 1e-7, and is 0 from -18 on, so that its logarithm is infinite."""
    return t("Div", floats(1), t("Add", t("Exp", t("Neg", x)), floats(1)))


def _sqrt(t: Translator, node: Node, x: str) -> str:
    """In float32, an older ONNX Runtime gives NaN for inf."""
    return t.cast(t("Sqrt", t.cast(x, np.float64)), FLOAT32)


def _exponential(t: Translator, node: Node, x: str) -> str:
    y = _near_zero(t, node, x) if node.domain else t(node.op, x)
    return t.unbounded(node, y, lambda: t.is_finite(x))


def _near_zero(t: Translator, node: Node, x: str) -> str:
    wide, one = t.cast(x, np.float64), np.array(1.0)
    exact = t("Log", t("Add", wide, one)) if node.op == "Log1p" else t("Sub", t("Exp", wide), one)
    # Below this size both functions equal x in float32, and adding 1 would lose its digits.
    return t("Where", t("Less", t("Abs", x), floats(1e-7)), x, t.cast(exact, FLOAT32))


def _scale(t: Translator, node: Node, x: str) -> str:
    y = t.cast(t("Mul", t.cast(x, FLOAT32), floats(node.attrs["scale"])), carrier(t.result(node).dtype))
    return t.unbounded(node, y, lambda: t.is_finite(x)) if 1e30 < abs(node.attrs["scale"]) < math.inf else y


def _round_away_from_zero(t: Translator, node: Node, x: str) -> str:
    size = t("Abs", x)
    whole = t("Floor", size)
    up = t.cast(t("GreaterOrEqual", t("Sub", size, whole), floats(0.5)), FLOAT32)
    return t("Mul", t("Sign", x), t("Add", whole, up))


def _softplus_range(node: Node, inputs: Sequence[Range]) -> Range:
    return ranges.activation(node, inputs)._replace(fragile=True)


def _root(node: Node, inputs: Sequence[Range]) -> Range:
    return ranges.power(node, inputs, 0.5)


same, bounded, unknown, activation = ranges.same, ranges.bounded, ranges.unknown, ranges.activation
whole, inverse = (ranges.needing(Need.DIGITS, rule) for rule in (same, bounded))
periodic = ranges.needing(Need.ANGLE, bounded)
_SIGNED: dict[str, Any] = {"floats_only": False, "narrowest": 4}
_STEPS: dict[str, Any] = {"gradient": Flow.ZERO}

unary("", "Abs", 1, same, lambda x, y: F.sign(x), compute=lambda node, x: np.abs(x), **_SIGNED)
unary("", "Neg", 1, same, lambda x, y: -1, compute=lambda node, x: np.negative(x), saves=saves_nothing, **_SIGNED)
unary("", "Sign", 1, bounded, **_STEPS, **_SIGNED)
unary("", "Ceil", 1, whole, **_STEPS)
unary("", "Floor", 1, whole, compute=lambda node, x: np.floor(x), folded=True, **_STEPS)
unary("", "Round", 1, whole, simulate=_round_away_from_zero, **_STEPS)
unary(GRAPHCORE, "Round", 1, whole, simulate=_round_away_from_zero, **_STEPS)
unary(GRAPHCORE, "NearbyInt", 1, whole, simulate=lambda t, node, x: t("Round", x), floats_only=False, **_STEPS)
unary("", "IsNaN", 1, same, shape=by_onnx, **_STEPS)
unary("", "IsInf", 1, unknown, shape=by_onnx, floats_only=False, **_STEPS)
unary(
    GRAPHCORE,
    "Scale",
    1,
    ranges.product,
    lambda x, y, scale: scale,
    simulate=_scale,
    floats_only=False,
    saves=saves_nothing,
    compute=lambda node, x: np.multiply(x, node.attrs["scale"]),
    folded=True,
    methods={"scale": method("scale")},
)

unary("", "Reciprocal", 2, ranges.quotient, gradient=lambda node, dy, y, x: -dy * y * y)
unary("", "Sqrt", 2, _root, gradient=lambda node, dy, y, x: dy / (2 * y), simulate=_sqrt, saves=saves_result)
unary("", "Exp", 2, ranges.exponential, lambda x, y: y, simulate=_exponential, saves=saves_result)
unary("", "Log", 2, ranges.logarithm, gradient=lambda node, dy, y, x: dy / x)
unary(GRAPHCORE, "Expm1", 4, ranges.exponential, lambda x, y: y + 1, simulate=_exponential)
unary(GRAPHCORE, "Log1p", 4, ranges.logarithm, gradient=lambda node, dy, y, x: dy / (1 + x), simulate=_near_zero)
unary(
    "",
    "Erf",
    4,
    bounded,
    lambda x, y: 2 / math.sqrt(math.pi) * F.exp(-(x * x)),
    simulate=lambda t, node, x: t("Erf", x, guard=careful.KEEPS_NAN),
)

unary("", "Sin", 4, periodic, lambda x, y: F.cos(x))
unary("", "Cos", 4, periodic, lambda x, y: -F.sin(x))
unary("", "Tan", 4, ranges.needing(Need.ANGLE, unknown), lambda x, y: 1 + y * y)
unary("", "Asin", 4, inverse, lambda x, y: F.rsqrt((1 - x) * (1 + x)))
unary("", "Acos", 4, inverse, lambda x, y: -F.rsqrt((1 - x) * (1 + x)))
unary("", "Atan", 4, bounded, lambda x, y: 1 / (1 + x * x))
unary("", "Sinh", 4, ranges.exponential, lambda x, y: F.cosh(x), simulate=_exponential)
unary("", "Cosh", 4, ranges.exponential, lambda x, y: F.sinh(x), simulate=_exponential)
unary("", "Tanh", 2, bounded, lambda x, y: 1 - y * y, saves=saves_result)
unary("", "Asinh", 4, unknown, lambda x, y: 1 / F.cosh(y))
unary("", "Acosh", 4, unknown, lambda x, y: F.rsqrt(x - 1) * F.rsqrt(x + 1))
unary("", "Atanh", 4, unknown, lambda x, y: 1 / ((1 - x) * (1 + x)))

unary("", "Relu", 1, activation, gradient=_passing(lambda x, y: y > 0), saves=saves_result, exact=True)
unary("", "LeakyRelu", 1, activation, lambda x, y, alpha=0.01: F.where(x > 0, as_tensor(1, x.dtype), alpha))
unary("", "ThresholdedRelu", 1, same, gradient=_passing(lambda x, y, alpha=1.0: x > alpha), floats_only=False)
unary("", "Shrink", 1, same, gradient=_passing(lambda x, y, bias=0.0, lambd=0.5: abs(x) > lambd), floats_only=False)
unary("", "Elu", 4, activation, lambda x, y, alpha=1.0: F.where(x > 0, 1.0, y + alpha))
unary("", "Selu", 4, activation, _selu_slope, floats_only=False)
unary("", "Sigmoid", 2, bounded, lambda x, y: y * (1 - y), simulate=_sigmoid, saves=saves_result)
unary(
    "",
    "HardSigmoid",
    1,
    bounded,
    gradient=lambda node, dy, y, x: F.where((y > 0) & (y < 1), dy * node.attrs.get("alpha", 0.2), 0),
    floats_only=False,
)
unary("", "Softplus", 4, _softplus_range, lambda x, y: sigmoid(x))
unary("", "Softsign", 4, bounded, lambda x, y: F.square(1 / (1 + abs(x))), floats_only=False)
unary(GRAPHCORE, "Gelu", 4, activation, lambda x, y: _gelu_slope(x), simulate=_gelu)
unary(GRAPHCORE, "GeluErf", 4, activation, _gelu_erf_slope, simulate=_gelu)
unary(GRAPHCORE, "Swish", 4, activation, _swish_slope, simulate=_swish)


def _cast_range(node: Node, inputs: Sequence[Range]) -> Range:
    """float16 holds whole numbers only up to 2,048, and a model's own cast to float32 has its reason."""
    source = node.inputs[0].info.dtype
    if source.kind == "f":
        return Range(inputs[0].size, True, fragile=inputs[0].fragile, need=Need.DIGITS)
    # 16-bit integers are samples that use their whole range. 32-bit ones are mostly indices and masks.
    size = 1 if source == BOOL else 2.0**15 if source.itemsize == 2 else ranges.ORDINARY
    return Range(size, source.itemsize > 1, fragile=True)


unary(
    "",
    "Cast",
    1,
    _cast_range,
    shape=lambda node, x: [Info(x.shape, from_onnx_code(node.attrs["to"]))],
    gradient=lambda node, dy, y, x: F.cast(dy, x.dtype),
    simulate=lambda t, node, x: t.cast(x, carrier(t.result(node).dtype)),
    compute=lambda node, x: x,
    folded=True,
    floats_only=False,
    saves=saves_nothing,
    result_type="to",
    cost=costs.casting,
    divisions=divisions.pointwise,
)


def _clip_range(node: Node, inputs: Sequence[Range]) -> Range:
    limits = ranges.limits(node)
    size = max(x.size for x in (*inputs, *limits))
    result = ranges.derived(min(size, max(x.size for x in limits)) if len(limits) == 2 else size, [*inputs, *limits])
    return result._replace(stays="" if all(x.fits for x in limits) else ranges.OUT_OF_RANGE)


def _clip(t: Translator, node: Node, x: str, low: str = "", high: str = "") -> str:
    """ONNX Runtime takes the largest finite value for a bound that is left out."""
    return t("Clip", x, low or floats(-np.inf), high or floats(np.inf))


def _clip_limits(node: Node, patterns: Any) -> Iterator[str]:
    for value in filter(None, node.inputs[1:]):
        if value.info.dtype != FLOAT32:
            yield f"its input {value.name!r} must be float32, whatever the tensor's dtype"


def _clip_in_float16(node: Node) -> list[Node]:
    """PopART reads the limits as float32, while ONNX wants them in the type of the data. Max and Min have neither."""
    x, (y,), nodes = node.inputs[0], node.outputs, []
    steps = [(op, limit) for op, limit in zip(("Max", "Min"), node.inputs[1:]) if limit]
    for op, limit in steps:
        result, name = (y, node.name) if op == steps[-1][0] else (y.twin("/Max"), f"{node.name}:Max")
        nodes.append(Node(op, [x, limit], [result], node.settings, name=name))
        x = result
    return nodes or [node]


unary(
    "",
    "Clip",
    1,
    _clip_range,
    gradient=lambda node, dy, y, x, *bounds: F.where(x == y, dy, 0),
    simulate=_clip,
    constant_inputs=(1, 2),
    gradient_inputs=1,
    limits=_clip_limits,
    upgrade=move_attributes(min=np.float32, max=np.float32),
    in_float16=_clip_in_float16,
)
