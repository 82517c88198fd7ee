"""Following the axis of a batch's rows through a graph, to find an op that combines them.

An op's shape rule tells where an axis goes: stretch it in the operands, and see which axis of the result grows. If
none does, or two do, the op works across the rows. This finds what trials miss, such as a maximum over the batch that
matters only for rare values. Where a rule does not tell, the place of the rows is guessed, and trials decide.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Mapping, Sequence

import numpy as np
import onnx

from ipu.errors import Error
from ipu.ir.dtypes import Info
from ipu.ir.graph import Graph, Node, Value
from ipu.ir.record import record_of
from ipu.serve.program import resized

_STRETCH = 7


@dataclass
class Trace:
    """What was found of a batch of `rows`.

    Attributes:
        strides: element i of a flattened value belongs to row `i // stride % rows`.
        reached: the values that depend on the rows at all.
        combines: the first node that works across the rows.
        looks_up: the first that reads among all the rows, at places which the data decides.
        guessed: whether the rule of some op that computes did not tell.
    """

    rows: int
    strides: dict[Value, int]
    reached: set[Value] = field(default_factory=set)
    combines: Node | None = None
    looks_up: Node | None = None
    guessed: bool = False

    def axis(self, value: Value) -> int | None:
        """The one that holds the rows, perhaps merged with others."""
        shape, stride = value.info.shape, self.strides.get(value, 0)
        for axis in range(len(shape)) if stride else ():
            if stride % _after(shape, axis) == 0 and _after(shape, axis - 1) % (stride * self.rows) == 0:
                return axis
        return None


def _after(shape: Sequence[int], axis: int) -> int:
    return max(math.prod(shape[axis + 1 :]), 1)


def trace(graph: Graph, axes: Mapping[Value, int], rows: int) -> Trace:
    found = Trace(rows, {value: _after(value.info.shape, axis) for value, axis in axes.items()}, set(axes))
    for node in graph.nodes:
        if not found.reached.isdisjoint(node.reads) and record_of(node).reads_values:
            found.reached.update(node.outputs)
            if rows > 1 and not found.combines and not _follow(node, found):
                found.combines = node
    return found


def _follow(node: Node, found: Trace) -> bool:
    """Note where the results have their rows. False if the node combines them."""
    if _reshapes(node):
        if node.inputs[0] in found.strides:
            found.strides[node.outputs[0]] = found.strides[node.inputs[0]]
        return True
    axes = {value: axis for value in node.reads if (axis := found.axis(value)) is not None}
    if _along(node, axes):
        return False
    grown = _grown(node, axes) if axes and not node.bodies else None
    moves = record_of(node).exact  # it copies elements, and trials show whether to another row
    if grown is not None and (any(len(each) > 1 for each in grown.values()) or not (moves or any(grown.values()))):
        return False
    if moves and grown and len(axes) > 1 and (table := node.inputs[0]) in axes:
        alone = _grown(node, {table: axes[table]})
        if alone and not any(alone.values()):  # the other operands choose among its rows
            found.looks_up = found.looks_up or node
            del axes[table]
    found.guessed |= not moves and not (grown and all(grown.values()))
    for result in filter(None, node.outputs):
        shape, strides = result.info.shape, set()
        for value, axis in axes.items():
            own = value.info.shape
            place = grown[result][0] if grown and grown[result] else axis + len(shape) - len(own)  # as it broadcasts
            if 0 <= place < len(shape) and shape[place] == own[axis]:
                strides.add(found.strides[value] // _after(own, axis) * _after(shape, place))
        if len(strides) > 1:
            return False
        if strides or shape[:1] == (found.rows,):
            found.strides[result] = strides.pop() if strides else _after(shape, 0)
    return True


def _reshapes(node: Node) -> bool:
    """Whether it leaves the elements in their order, which its record says by giving back the operand itself."""
    record = record_of(node)
    if not (record.view and record.compute) or node.inputs[0].info.size != node.outputs[0].info.size:
        return False
    operand = np.broadcast_to(0, node.inputs[0].info.shape)
    return record.compute(node, operand, *(value.weight for value in node.inputs[1:])) is operand


def _along(node: Node, axes: Mapping[Value, int]) -> bool:
    """Whether it keeps the shape and works along the rows, as a softmax over the batch does."""
    if not node.inputs or node.inputs[0] not in axes or record_of(node).exact:
        return False
    shape, axis = node.inputs[0].info.shape, node.attrs.get("axis")
    return shape == node.outputs[0].info.shape and axis is not None and axis % len(shape) == axes[node.inputs[0]]


def _grown(node: Node, axes: Mapping[Value, int]) -> dict[Value, list[int]] | None:
    """The axes of each result that grow with these. None if the op takes no such operands."""

    def stretched(value: Value) -> Info:
        shape, dtype = value.info
        return Info(resized(shape, axes[value], shape[axes[value]] * _STRETCH), dtype) if value in axes else value.info

    try:
        infos = record_of(node).shape(node, *map(stretched, filter(None, node.inputs)))
    except (Error, ValueError, onnx.shape_inference.InferenceError):
        return None
    return {
        value: [axis for axis, (old, new) in enumerate(zip(value.info.shape, info.shape)) if old != new]
        for value, info in zip(node.outputs, infos)
        if value
    }
