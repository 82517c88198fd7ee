"""How the kinds of op change the size of their values, from which follows what must stay in float32.

Strict bounds grow without limit through a deep network, so these follow typical sizes instead. A trained layer is
taken to bring its input back to an ordinary size, and the arithmetic between two layers is followed from there.
"""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np

from ipu.ir.graph import Node
from ipu.ir.record import SMALLEST, Range
from ipu.ir.weights import Weight

ORDINARY = 256.0  # an activation; the product of two overflows
INPUT = 2048.0  # such as a pixel coordinate
HUGE = 1e30


def measure(weight: Weight) -> Range:
    """The root mean square, unless the largest value is out of range. float16 has infinity and NaN too."""
    if weight.dtype.kind != "f" or not weight.size:
        return Range(0, fixed=True)
    if not weight.present:  # as layers and norms are initialised
        return Range(max(weight.shape) ** -0.5 if weight.ndim > 1 else 1, fixed=True)
    largest = squares = count = 0.0
    for chunk in weight.samples():
        values = chunk.astype(np.float32, copy=False)
        if not math.isfinite(peak := max(float(values.max()), -float(values.min()))):
            values = values[np.isfinite(values)]
            peak = float(np.abs(values).max(initial=0))
        with np.errstate(over="ignore"):
            largest, squares, count = max(largest, peak), squares + float(values @ values), count + values.size
    if not Range(largest).fits:
        return Range(largest, True, True)
    return Range(max(math.sqrt(squares / max(count, 1)), SMALLEST * (largest > 0)), fixed=True)


def limits(node: Node) -> list[Range]:
    """Of the node's float inputs that are weights."""
    return [measure(value.weight) for value in node.inputs if value.weight is not None and value.is_float]


def derived(size: float, inputs: Sequence[Range]) -> Range:
    return Range(size, any(x.precise for x in inputs))


def same(node: Node, inputs: Sequence[Range]) -> Range:
    return derived(max(x.size for x in inputs), inputs)


def bounded(node: Node, inputs: Sequence[Range]) -> Range:
    return Range(1)


def unknown(node: Node, inputs: Sequence[Range]) -> Range:
    """For an op that stays in float32."""
    return Range(max([ORDINARY, *(x.size for x in inputs)]), True)


def exponential(node: Node, inputs: Sequence[Range]) -> Range:
    return Range(math.exp(min(inputs[0].size, math.log(HUGE))), True)


def logarithm(node: Node, inputs: Sequence[Range]) -> Range:
    return Range(math.log(HUGE), True)


def product(node: Node, inputs: Sequence[Range]) -> Range:
    return derived(math.prod(x.size for x in inputs) * abs(node.attrs.get("scale", 1)), inputs)


def quotient(node: Node, inputs: Sequence[Range]) -> Range:
    """Dividing a tensor by its own norm gives 1. A divisor that is not fixed may be nearly 0, hence float32."""
    size = (inputs[0].size if len(inputs) > 1 else 1) / (inputs[-1].size or 1)
    return derived(size, inputs) if inputs[-1].fixed else Range(size, True)


def layer(node: Node, inputs: Sequence[Range], flops: float) -> Range:
    """A convolution or a matrix product."""
    terms = flops / max(2 * node.outputs[0].info.size, 1)
    a, b = inputs[:2]
    scale = math.sqrt(terms) * abs(node.attrs.get("alpha", 1))
    bias = inputs[2].size if len(inputs) > 2 else 0
    if not (a.fits and b.fits) or (a.precise and b.precise):  # out of range already, or raw data on both sides
        return Range(math.hypot(a.size * b.size * scale, bias))
    # With no weight, as in attention, training is trusted to have kept the product in range.
    gain = min((x.size * scale for x in (a, b) if x.fixed), default=1)
    raw = max((x.size for x in (a, b) if x.precise), default=0)  # no layer has brought it to an ordinary size yet
    return Range(math.hypot(max(ORDINARY, raw) * max(gain, 1), bias))
