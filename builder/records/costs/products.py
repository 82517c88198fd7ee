"""Matrix products, convolutions and recurrent layers, as problems for the planner."""

from __future__ import annotations

import math
from itertools import zip_longest
from typing import Callable

from ipu.builder.attributes import PARTIALS, SERIAL_FACTOR, SERIAL_MODE, SERIAL_MODES
from ipu.builder.records.costs.partition import Axis, Problem, plan
from ipu.builder.records.costs.tiles import allowance, ceil_div, in_turn, repeated
from ipu.builder.records.costs.vectors import over, summing
from ipu.ir.dtypes import Info
from ipu.ir.graph import Node
from ipu.ir.record import Cost

_SERIAL_DIMENSIONS = {mode: number for number, mode in enumerate(SERIAL_MODES)}
_CELL_STEPS = 8  # compute sets for the activations and the state of one time step


def _sizes(node: Node) -> tuple[int, int]:
    """Of an operand's element and of a partial sum. Only float16 can have sums of 16 bits."""
    if node.inputs[0].info.dtype.itemsize != 2:
        return 4, 4
    return 2, 2 if "half" in str(node.attrs.get(PARTIALS)).lower() else 4


def _dimensions(node: Node) -> tuple[int, int, int, int]:
    """Groups, rows, inner size and columns. An axis that only one operand has joins its rows or its columns."""
    a, b = (value.info.shape for value in node.inputs[:2])
    a = (1, *a) if len(a) == 1 else a[::-1] if node.attrs.get("transA") else a
    b = (*b, 1) if len(b) == 1 else b[::-1] if node.attrs.get("transB") else b
    pairs = list(zip_longest(a[-3::-1], b[-3::-1], fillvalue=1))
    rows = a[-2] * math.prod(left for left, right in pairs if right == 1)
    columns = b[-1] * math.prod(right for left, right in pairs if left == 1)
    return math.prod(left for left, right in pairs if left == right), rows, a[-1], columns


def product(node: Node) -> Cost:
    groups, *dimensions = _dimensions(node)
    sizes, limit, dtype = _sizes(node), allowance(node), node.outputs[0].info.dtype
    cut = _SERIAL_DIMENSIONS.get(node.attrs.get(SERIAL_MODE, ""))
    factor = max(node.attrs.get(SERIAL_FACTOR, 1), 1) if cut is not None else 1

    def multiply(*order: int, flipped: bool = False) -> Cost:
        """Which of the three dimensions are the rows, the inner one and the columns."""
        rows, inner, columns = (ceil_div(dimensions[i], factor if i == cut else 1) for i in order)
        cost = plan(Problem(groups, rows, inner, columns, *sizes, flipped=flipped), limit)
        if factor > 1 and order[1] == cut:  # each product is added to the sum of those before it
            part = Info((groups, rows, columns), dtype)
            cost = in_turn(cost, over(part, 2))
            cost = cost._replace(scratch=cost.scratch + part.nbytes)
        return repeated(cost, factor)

    def gradients() -> Cost:
        """Each multiplies the result's gradient by the other operand, transposed."""
        return in_turn(multiply(0, 2, 1, flipped=True), multiply(2, 0, 1, flipped=True))

    return _layer(node, multiply(0, 1, 2), gradients)


def running_sum(node: Node) -> Cost:
    """PopART multiplies by a triangle of ones, which it first writes out."""
    x, axis = node.inputs[0].info, node.inputs[1].weight
    length = x.shape[axis.read().item()] if axis is not None else max(x.shape, default=1)
    cost = plan(Problem(1, x.size // max(length, 1), length, length, *_sizes(node)), allowance(node))
    cost = cost._replace(scratch=max(cost.scratch, length * length * x.dtype.itemsize))
    return cost._replace(gradients=lambda: cost)


def convolution(node: Node) -> Cost:
    """A transposed convolution is the gradient of a plain one, so either has the other's three problems."""
    transposed, groups = node.op == "ConvTranspose", node.attrs.get("group", 1)
    x, w, y = node.inputs[0].info.shape, node.inputs[1].info.shape, node.outputs[0].info.shape
    wide, narrow = (y, x) if transposed else (x, y)
    steps = (node.attrs.get(key, [1] * len(x)) for key in ("strides", "dilations"))
    axes = list(zip(wide[2:], narrow[2:], w[2:], *steps))
    batch, inputs, outputs, sizes, limit = x[0], w[1], w[0] // groups, _sizes(node), allowance(node)
    narrowing = Problem(groups, batch, inputs, outputs, *sizes, tuple(Axis(n, k, s, d) for _, n, k, s, d in axes))
    widening = Problem(
        groups, batch, outputs, inputs, *sizes, tuple(Axis(m, k, 1, d, s) for m, _, k, s, d in axes), True
    )
    weights = Problem(groups, inputs, batch, outputs, *sizes, tuple(Axis(k, n, d, s) for _, n, k, s, d in axes))
    forward, backward = (widening, narrowing) if transposed else (narrowing, widening)
    return _layer(node, plan(forward, limit), lambda: in_turn(plan(backward, limit), plan(weights, limit)))


def _layer(node: Node, forward: Cost, gradients: Callable[[], Cost]) -> Cost:
    """With its bias, if it has one."""
    if not any(value.name for value in node.inputs[2:]):
        return forward._replace(gradients=gradients)
    y, bias = node.outputs[0].info, node.inputs[2].info
    return in_turn(forward, over(y))._replace(gradients=lambda: in_turn(gradients(), summing(y, bias.size)))


def recurrent(node: Node) -> Cost:
    """Each time step multiplies its input and its state by the weights. A GRU's last gate waits for the other two."""
    x, (directions, gates, hidden) = node.inputs[0].info, node.inputs[2].info.shape
    (steps, batch, inputs), sizes, limit = x.shape, _sizes(node), allowance(node)
    widths = [2 * hidden, hidden] if node.op == "GRU" else [gates]
    cell = [over(Info((batch, hidden), x.dtype), 2)] * _CELL_STEPS

    def multiply(rows: int, inner: int, columns: int) -> Cost:
        return plan(Problem(1, rows, inner, columns, *sizes), limit)

    def gradients() -> Cost:
        states = [multiply(batch, width, inputs + hidden) for width in widths]
        weights = [multiply(inputs + hidden, batch, width) for width in widths]
        total = over(Info((inputs + hidden, gates), x.dtype), 2)
        cost = repeated(in_turn(*cell, *states, *weights, total), steps * directions)
        return cost._replace(scratch=cost.scratch + steps * batch * (gates + 2 * hidden) * x.dtype.itemsize)

    forward = in_turn(*(multiply(batch, inputs + hidden, width) for width in widths), *cell)
    return repeated(forward, steps * directions)._replace(gradients=gradients)
