"""Which ops must stay in float32, judged from the weights and from how each op changes the size of its values.

Strict bounds grow without limit through a deep network, so this follows typical sizes instead. A trained layer is
taken to bring its input back to an ordinary size, and the arithmetic between two layers is followed from there.
"""

from __future__ import annotations

import math
from typing import AbstractSet, Callable, NamedTuple, Sequence

import numpy as np

from ipu.builder.ir import Model, Node
from ipu.builder.popart_ops import is_custom
from ipu.compiler.costs import MATRIX_OPS, VIEWS, flops, names, operands
from ipu.compiler.workload import static_nodes
from ipu.ir.dtypes import BOOL, FLOAT16

LARGEST, SMALLEST = float(np.finfo(FLOAT16).max), float(np.finfo(FLOAT16).tiny)
ORDINARY = 256.0  # an activation; the product of two overflows
INPUT = 2048.0  # such as a pixel coordinate
_HUGE = 1e30


class Range(NamedTuple):
    size: float
    precise: bool = False  # its float32 digits matter, until a layer or a bounded function has taken it
    fixed: bool = False  # a weight, or computed from weights alone

    @property
    def fits(self) -> bool:
        return self.size == 0 or SMALLEST <= self.size <= LARGEST


Rule = Callable[[Node, Model, Sequence[Range]], Range]
_RULES: dict[str, Rule] = {}
# These round their inputs to float16 if the values fit, however precise they are.
_LAYERS = MATRIX_OPS | names("BatchNormalization GroupNormalization InstanceNormalization")


def float32_nodes(model: Model, forced: AbstractSet[Node]) -> set[Node]:
    """The nodes that stay in float32: `forced`, those without a rule, and those whose values need it."""
    ranges = {name: Range(INPUT, True) for name in model.inputs}
    for name, array in (*model.variables.items(), *model.constants.items()):
        ranges[name] = _measure(array)._replace(fixed=True)
    kept, static = set(), static_nodes(model)
    for node in model.nodes:
        inputs = [ranges[name] for name in float_inputs(node, model)]
        if is_custom(node) or node.op not in _RULES:
            result = Range(max([ORDINARY, *(x.size for x in inputs)]), True)
        else:
            result = _RULES[node.op](node, model, inputs or [Range(1)])
        precise = node.op not in _LAYERS and any(x.precise for x in inputs)
        if node in forced or precise or result.precise or not all(x.fits for x in (*inputs, result)):
            kept.add(node)
        # What is computed from weights alone is rounded once, like a weight.
        precise = (result.precise and node not in static) or not result.fits
        ranges.update(dict.fromkeys(node.outputs, Range(min(result.size, _HUGE), precise, node in static)))
    return kept


def float_inputs(node: Node, model: Model) -> list[str]:
    """The inputs that have the op's own float type. A Resize's scales, say, are always float32."""
    typed = operands(node) if node.op in ("OneHot", "Resize", "Upsample") else node.inputs
    return [name for name in typed if name and model.info[name].dtype.kind == "f"]


def _measure(array: np.ndarray) -> Range:
    """The root mean square, unless the largest value is out of range. float16 has infinity and NaN too."""
    if array.dtype.kind != "f" or not array.size:
        return Range(0)
    values = array.ravel("K").astype(np.float32, copy=False)
    largest = max(float(values.max()), -float(values.min()))
    if not math.isfinite(largest):
        return _measure(values[np.isfinite(values)])
    if not Range(largest).fits:
        return Range(largest, True)
    return Range(max(math.sqrt(float(values @ values) / values.size), SMALLEST * (largest > 0)))


def _rule(ops: str | AbstractSet[str]) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names(ops) if isinstance(ops, str) else ops, rule))
        return rule

    return register


def _derived(size: float, inputs: Sequence[Range]) -> Range:
    return Range(size, any(x.precise for x in inputs))


def _fixed(model: Model, name: str) -> np.ndarray | None:
    return model.constants.get(name, model.variables.get(name))


@_rule(VIEWS)
@_rule(
    "Abs ArgMax ArgMin AveragePool Ceil Dropout DynamicSlice DynamicUpdate Elu Equal Floor Gather Gelu GeluErf "
    "GlobalAveragePool GlobalMaxPool Greater IsNaN LeakyRelu Less LogSoftmax Max MaxPool Mean NearbyInt Neg "
    "OneHot PRelu Pad ReduceMax ReduceMin Relu Resize Round Scatter ScatterElements Selu Shrink Softplus "
    "Swish ThresholdedRelu Tile TopK Upsample Where"
)
def _same(node: Node, model: Model, inputs: Sequence[Range]) -> Range:
    return _derived(max(x.size for x in inputs), inputs)


@_rule("Acos Asin Atan Cos Erf HardSigmoid Sigmoid Sign Sin Softmax Softsign Tanh")
def _bounded(node: Node, model: Model, inputs: Sequence[Range]) -> Range:
    return Range(1)


@_rule("Clip Min")
def _capped(node: Node, model: Model, inputs: Sequence[Range]) -> Range:
    limits = [_measure(value).size for value in (_fixed(model, name) for name in node.inputs) if value is not None]
    size = max(x.size for x in inputs)
    if node.op == "Clip" and len(limits) == 2:
        size = min(size, max(limits))
    elif node.op == "Min" and limits:
        size = min(size, max(*limits, ORDINARY))
    return _derived(size, inputs)


@_rule("Add Sub Sum")
def _sum(node: Node, model: Model, inputs: Sequence[Range]) -> Range:
    return _derived(math.hypot(*(x.size for x in inputs)), inputs)


@_rule("Mul Scale")
def _product(node: Node, model: Model, inputs: Sequence[Range]) -> Range:
    return _derived(math.prod(x.size for x in inputs) * abs(node.attrs.get("scale", 1)), inputs)


@_rule("Div Reciprocal")
def _quotient(node: Node, model: Model, inputs: Sequence[Range]) -> Range:
    """Dividing a tensor by its own norm gives 1. A divisor that is not fixed may be nearly 0, hence float32."""
    size = (inputs[0].size if len(inputs) > 1 else 1) / (inputs[-1].size or 1)
    return _derived(size, inputs) if inputs[-1].fixed else Range(size, True)


@_rule("Sqrt")
def _root(node: Node, model: Model, inputs: Sequence[Range]) -> Range:
    return _derived(math.sqrt(inputs[0].size), inputs)


@_rule("Pow")
def _power(node: Node, model: Model, inputs: Sequence[Range]) -> Range:
    exponent = _fixed(model, node.inputs[1])
    power = float(exponent.max(initial=-math.inf)) if exponent is not None else inputs[-1].size
    return Range(math.exp(min(power * math.log(inputs[0].size or 1), math.log(_HUGE))), True)


@_rule("Cosh Exp Expm1 Sinh")
def _exponential(node: Node, model: Model, inputs: Sequence[Range]) -> Range:
    return Range(math.exp(min(inputs[0].size, math.log(_HUGE))), True)


@_rule("Log Log1p ReduceLogSum")
def _logarithm(node: Node, model: Model, inputs: Sequence[Range]) -> Range:
    return Range(math.log(_HUGE), True)


@_rule("CumSum ReduceL1 ReduceSum ReduceSumSquare")
def _total(node: Node, model: Model, inputs: Sequence[Range]) -> Range:
    terms = model.info[node.inputs[0]].size / max(model.info[node.outputs[0]].size, 1)
    size = inputs[0].size ** (2 if node.op == "ReduceSumSquare" else 1) * terms
    return Range(size, True) if node.op == "CumSum" else _derived(size, inputs)


@_rule("ReduceMean")
def _mean(node: Node, model: Model, inputs: Sequence[Range]) -> Range:
    """PopART holds the sum and the count in the tensor's dtype (popx/op/reducemeanx.cpp)."""
    x = inputs[0]
    return Range(x.size, x.precise or not _total(node, model, [Range(max(x.size, 1))]).fits)


@_rule("Cast")
def _cast(node: Node, model: Model, inputs: Sequence[Range]) -> Range:
    """float16 holds whole numbers only up to 2,048, and a model's own cast to float32 has its reason."""
    source = model.info[node.inputs[0]].dtype
    if source.kind == "f":
        return Range(inputs[0].size, True)
    # 16-bit integers are samples that use their whole range. 32-bit ones are mostly indices and masks.
    return Range(1 if source == BOOL else 2.0**15 if source.itemsize == 2 else ORDINARY, source.itemsize > 1)


@_rule("BatchNormalization GroupNormalization InstanceNormalization")
def _norm(node: Node, model: Model, inputs: Sequence[Range]) -> Range:
    return Range(max(ORDINARY, 16 * inputs[1].size))


@_rule(MATRIX_OPS)
def _matrix(node: Node, model: Model, inputs: Sequence[Range]) -> Range:
    if node.op in ("GRU", "LSTM", "RNN"):
        return Range(1)
    result = model.info[node.outputs[0]]
    terms = flops(node, [model.info[name] for name in node.inputs[:2]], result) / max(2 * result.size, 1)
    a, b = inputs[:2]
    scale = math.sqrt(terms) * abs(node.attrs.get("alpha", 1))
    bias = inputs[2].size if len(inputs) > 2 else 0
    if not (a.fits and b.fits) or (a.precise and b.precise):  # out of range already, or raw data on both sides
        return Range(math.hypot(a.size * b.size * scale, bias))
    # With no weight, as in attention, training is trusted to have kept the product in range.
    gain = min((x.size * scale for x in (a, b) if x.fixed), default=1)
    raw = max((x.size for x in (a, b) if x.precise), default=0)  # no layer has brought it to an ordinary size yet
    return Range(math.hypot(max(ORDINARY, raw) * max(gain, 1), bias))
