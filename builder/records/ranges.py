"""How the kinds of op change the size of their values, from which follows what must stay in float32.

Strict bounds grow without limit through a deep network, so these follow typical sizes instead. A trained layer is
taken to bring its input back to an ordinary size, and the arithmetic between two layers is followed from there.
"""

from __future__ import annotations

import math
from typing import Callable, Sequence

import numpy as np

from ipu.ir.graph import Node, Value
from ipu.ir.record import LARGEST, SMALLEST, Deviation, Need, Range, record_of
from ipu.ir.weights import Weight

ORDINARY = 256.0  # an activation; the product of two overflows
INPUT = 2048.0  # such as a pixel coordinate, and the last of the whole numbers that float16 holds without a gap
HUGE = 1e30
SMALL_TENSOR = 2**20  # elements
SIGMAS = 16  # how far from their mean the values of a normalised layer reach
_OFFSET = 8192.0  # a sum of this size is rounded to a multiple of 8
_CANCELLING = 32.0  # a mean this many deviations from 0 leaves them 6 bits
_VANISHING = 2.0**-18  # a factor that leaves a value near 1 with 6 bits
OUT_OF_RANGE = "a weight or constant is out of float16's range"

Rule = Callable[[Node, Sequence[Range]], Range]


def is_vector(shape: Sequence[int]) -> bool:
    return sum(dim != 1 for dim in shape) <= 1


def measure(weight: Weight) -> Range:
    """The root mean square, unless the largest value is out of range. float16 has infinity and NaN too."""
    if weight.dtype.kind != "f" or not weight.size:
        return Range(0, fixed=True)
    vector = is_vector(weight.shape)
    if not weight.present:  # as layers and norms are initialised
        return Range(1 if vector else max(weight.shape) ** -0.5, fixed=True, fragile=vector)
    largest = squares = count = 0.0
    for chunk in weight.samples():
        values = chunk.astype(np.float32, copy=False)
        if not math.isfinite(peak := max(float(values.max()), -float(values.min()))):
            values = values[np.isfinite(values)]
            peak = float(np.abs(values).max(initial=0))
        with np.errstate(over="ignore"):
            largest, squares, count = max(largest, peak), squares + float(values @ values), count + values.size
    size = max(math.sqrt(squares / max(count, 1)), SMALLEST * (largest > 0))
    found = Range(size, fixed=True) if Range(largest).fits else Range(largest, True, True)
    if weight.size > SMALL_TENSOR or not (vector or largest >= _OFFSET):
        return found
    sizes = np.abs(np.atleast_1d(weight.stored.read()).astype(np.float32))
    return found._replace(
        fragile=vector,
        offset=largest >= _OFFSET and bool((sizes >= _OFFSET).all(-1).any()),
        extremes=(float(sizes.min(initial=largest, where=sizes > 0)), largest),
    )


def limits(node: Node) -> list[Range]:
    """Of the node's float inputs that are weights."""
    return [measure(value.weight) for value in node.inputs if value.weight is not None and value.is_float]


def derived(size: float, inputs: Sequence[Range], gain: float = 1) -> Range:
    return Range(
        size,
        any(x.precise for x in inputs),
        fragile=any(x.fragile for x in inputs),
        gate=any(x.gate for x in inputs),
        gain=gain,
    )


def same(node: Node, inputs: Sequence[Range]) -> Range:
    result = derived(max(x.size for x in inputs), inputs)
    if len(inputs) == 1:
        return result._replace(offset=inputs[0].offset, extremes=inputs[0].extremes, deviation=inputs[0].deviation)
    return result._replace(offset=any(x.offset for x in inputs))


def activation(node: Node, inputs: Sequence[Range]) -> Range:
    return derived(inputs[0].size, inputs)._replace(gate=True)


def bounded(node: Node, inputs: Sequence[Range]) -> Range:
    return Range(1, fragile=True, gate=True)


def shares(node: Node, inputs: Sequence[Range]) -> Range:
    """Probabilities. A layer that reads them may add up small ones."""
    return Range(1, fragile=True)


def needing(need: Need, rule: Rule) -> Rule:
    return lambda node, inputs: rule(node, inputs)._replace(need=need)


def unknown(node: Node, inputs: Sequence[Range]) -> Range:
    """For an op that stays in float32."""
    size = max([ORDINARY, *(x.size for x in inputs)])
    return Range(size, True, fragile=True, need=Need.DIGITS, stays="the op is never converted")


def exponential(node: Node, inputs: Sequence[Range]) -> Range:
    return Range(math.exp(min(inputs[0].size, math.log(HUGE))), True, fragile=True)


def logarithm(node: Node, inputs: Sequence[Range]) -> Range:
    return Range(math.log(HUGE), True, fragile=True, need=Need.DIGITS)


def power(node: Node, inputs: Sequence[Range], exponent: float) -> Range:
    x = inputs[0]
    size = math.exp(min(exponent * math.log(x.size or 1), math.log(HUGE)))
    result = derived(size, [x], size / (x.size or 1))._replace(fragile=True, need=Need.DIGITS if exponent < 1 else None)
    if x.fixed and abs(exponent) == 0.5 and node.inputs[0].info.shape:  # of a norm's stored variances
        least, most = x.extremes or (x.size, x.size)
        return result._replace(deviation=Deviation(math.sqrt(least), math.sqrt(most), exponent < 0))
    return result


def total(node: Node, inputs: Sequence[Range]) -> Range:
    """A sum of tensors. One that is rounded already leaves the others no small differences to keep."""
    result, live = derived(math.hypot(*(x.size for x in inputs)), inputs), [x for x in inputs if not x.fixed]
    shift = max((x.extremes[1] for x in inputs if x.fixed and x.extremes and len(live) == 1), default=0)
    centres = shift > _CANCELLING and (
        live[0].deviation or (shift > ORDINARY and any(x.producer and _is_folded_norm(x.producer) for x in node.inputs))
    )
    tiny = [x for x in inputs if x.fixed and 0 < (x.extremes[0] if x.extremes else x.size) < SMALLEST]
    is_bias = all(value.info.size > 1 for value in node.inputs)  # a tiny one is as good as 0, unlike an epsilon
    precise = any(x.precise for x in inputs if not (is_bias and x in tiny and x.size < SMALLEST))
    return result._replace(
        precise=precise or (bool(live) and any(x.offset for x in inputs)),
        fragile=bool(tiny) or (result.fragile and all(x.fragile or x.precise for x in live)),
        gate=result.gate and len(live) == 1,
        shift=shift,
        need=Need.LAYER if centres else None,
    )


def _readers(value: Value) -> list[Node]:
    """Those that read it, or a view of it."""
    found = list(value.uses)
    for node in found:
        found += (use for result in node.outputs if record_of(node).view for use in result.uses)
    return [node for node in found if not record_of(node).view]


def _normalised(x: Range, deviation: Deviation) -> Range:
    """`x` divided by the deviations that were measured on it, which tell how large it is."""
    result = derived(max(ORDINARY, SIGMAS * deviation.scale), [x], 0)
    return result._replace(
        deviation=deviation,
        need=Need.LAYER if x.shift > _CANCELLING * deviation.most else None,
        expects=(deviation.least, SIGMAS * deviation.most),
    )


def _scaled(node: Node, x: Range, factor: Range, size: float) -> Range:
    """`x` times a fixed factor of this size."""
    if factor.deviation and factor.deviation.divides and not x.fixed:
        return _normalised(x, factor.deviation)
    vanishes = not x.fixed and x.size <= INPUT and size < _VANISHING
    result = derived(size if vanishes else x.size * size, [x, factor], size)
    result = result._replace(fragile=x.fragile or not x.fixed, offset=factor.offset and size >= _OFFSET)
    if size > LARGEST:
        result = result._replace(need=Need.DIGITS)  # what had underflowed comes back into sight
    if x.fixed:
        for one, other in ((x, factor), (factor, x)):
            if one.deviation and not other.deviation:
                return result._replace(deviation=one.deviation._replace(scale=one.deviation.scale * other.size))
        return result
    if size and factor.extremes and _is_folded_norm(node):
        widest = min(SIGMAS / factor.extremes[0], ORDINARY)  # the least factor may be a dead channel's
        return result._replace(expects=(1 / size, max(SIGMAS / size, widest)))
    return result


def _is_folded_norm(node: Node) -> bool:
    """Whether it scales each channel by a constant, and a constant for each channel is applied next."""

    def by_channel(each: Node) -> bool:
        return any(
            x.is_constant and x.is_float and len(x.info.shape) > 1 and is_vector(x.info.shape) for x in each.inputs
        )

    return by_channel(node) and any(by_channel(use) and not record_of(use).rounds for use in node.outputs[0].uses)


def product(node: Node, inputs: Sequence[Range]) -> Range:
    if len(inputs) == 1:
        scale = abs(node.attrs.get("scale", 1))
        return _scaled(node, inputs[0], Range(scale, fixed=True, offset=True), scale)
    a, b = sorted(inputs, key=lambda x: x.fixed)
    if b.fixed:
        return _scaled(node, a, b, b.size)
    result = derived(a.size * b.size, inputs)._replace(fragile=True)
    if result.gate and not result.precise and node.inputs[0] is not node.inputs[1]:
        readers = _readers(node.outputs[0])
        if readers and all(record_of(reader).rounds for reader in readers):  # a gated layer, which training keeps tame
            return result._replace(size=min(result.size, max(a.size, b.size)))
    return result


def quotient(node: Node, inputs: Sequence[Range]) -> Range:
    """Dividing a tensor by its own norm gives 1. A divisor that is not fixed may be nearly 0, hence float32."""
    x, divisor = inputs[0] if len(inputs) > 1 else Range(1, fixed=True), inputs[-1]
    size, deviation = 1 / (divisor.size or 1), divisor.deviation
    if not divisor.fixed:
        return Range(x.size * size, True, fragile=True, need=Need.DIGITS)
    deviation = deviation and deviation._replace(divides=not deviation.divides, scale=1 / (deviation.scale or 1))
    return _scaled(node, x, divisor._replace(size=size, offset=False, deviation=deviation), size)


def layer(node: Node, inputs: Sequence[Range], flops: float) -> Range:
    """A convolution or a matrix product."""
    terms = flops / max(2 * node.outputs[0].info.size, 1)
    a, b = inputs[:2]
    scale = math.sqrt(terms) * abs(node.attrs.get("alpha", 1))
    bias = inputs[2].size if len(inputs) > 2 else 0
    # With no weight, as in attention, training is trusted to have kept the product in range.
    gain = min((x.size * scale for x in (a, b) if x.fixed), default=1)
    if 0 < gain < _VANISHING and all(x.size <= INPUT for x in (a, b)):
        return Range(math.hypot(gain, bias), gain=gain)
    if not (a.fits and b.fits) or (a.precise and b.precise):  # out of range already, or raw data on both sides
        return Range(math.hypot(a.size * b.size * scale, bias), gain=gain)
    raw = max((x.size for x in (a, b) if x.precise), default=0)  # no layer has brought it to an ordinary size yet
    reach = max(raw, min(ORDINARY, SIGMAS * raw)) or ORDINARY  # a norm leaves less than an ordinary size
    sums_shares = any(x.size == 1 and x.fragile and not (x.gate or x.precise or x.fixed) for x in (a, b))
    return Range(math.hypot(max(ORDINARY, raw, reach * gain), bias), fragile=sums_shares, gain=gain)


def norm(node: Node, inputs: Sequence[Range]) -> Range:
    """After the tensor come a scale and a bias, and then any stored means and variances."""
    result = Range(max(ORDINARY, SIGMAS * inputs[1].size))
    if len(inputs) < 5:
        return result
    (_, mean), variances = (x.extremes or (x.size, x.size) for x in inputs[3:5])
    least, most = (math.sqrt(variance + node.attrs.get("epsilon", 1e-5)) for variance in variances)
    return result._replace(
        need=Need.LAYER if mean > _CANCELLING * most else None,
        expects=(least, mean + SIGMAS * most),
        stays="its smallest variance is out of float16's range" if least**2 < _VANISHING else "",
    )
