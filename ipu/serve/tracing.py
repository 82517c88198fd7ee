"""Following the axis of a batch's rows through a graph, to find an op that combines them.

An op's shape rule tells where an axis goes: stretch it in the operands, and see which axis of the result grows. If
none does, or two do, the op works across the rows. This finds what trials miss, such as a maximum over the batch that
matters only for rare values. Where a rule does not tell, the place of the rows is guessed, and trials decide.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, Mapping, Sequence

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
        shifts: the first that takes rows apart, or moves them to other places.
        guessed: whether the rule of some op that computes did not tell.
    """

    rows: int
    strides: dict[Value, int]
    reached: set[Value] = field(default_factory=set)
    combines: Node | None = None
    looks_up: Node | None = None
    shifts: Node | None = None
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
    _walk(graph, found)
    return found


def _walk(graph: Graph, found: Trace) -> None:
    for node in graph.nodes:
        if not found.reached.isdisjoint(node.reads) and record_of(node).reads_values:
            found.reached.update(node.outputs)
            if found.rows > 1 and not found.combines and not _follow(node, found):
                found.combines = node
            for body in node.bodies.values():
                _enter(node, body, found)


def _enter(node: Node, body: Graph, found: Trace) -> None:
    """A loop's body is walked twice, since its state may get its rows only from the first iteration."""

    def hand_over(sources: Sequence[Value], targets: Sequence[Value]) -> None:
        for source, target in zip(sources, targets):
            if source in found.reached:
                found.reached.add(target)
                if source in found.strides and source.info == target.info:
                    found.strides[target] = found.strides[source]

    control: Any = record_of(node).control
    hand_over(node.inputs, body.inputs)
    _walk(body, found)
    if control.state:
        hand_over(body.outputs[control.state[1] :], body.inputs[control.state[0] :])
        _walk(body, found)
    hand_over(body.outputs[len(body.outputs) - len(node.outputs) :], node.outputs)


def _follow(node: Node, found: Trace) -> bool:
    """Note where the results have their rows. False if the node combines them."""
    if _reshapes(node):
        if node.inputs[0] in found.strides:
            found.strides[node.outputs[0]] = found.strides[node.inputs[0]]
        return True
    axes = {value: axis for value in node.reads if (axis := found.axis(value)) is not None}
    regrouped = any(value in found.strides and value not in axes for value in node.reads)  # over several axes
    if _along(node, axes):
        return False
    grown = (_grown(node, axes) or _grown_with_a_constant(node, axes, found)) if axes and not node.bodies else None
    moves = record_of(node).exact  # it copies elements, and trials show whether to another row
    if grown is not None and (any(len(each) > 1 for each in grown.values()) or not (moves or any(grown.values()))):
        return False
    if moves and grown and len(axes) > 1 and (table := node.inputs[0]) in axes:
        alone = _grown(node, {table: axes[table]})
        if alone and not any(alone.values()):  # the other operands choose among its rows
            found.looks_up = found.looks_up or node
            del axes[table]
    if not found.shifts and (regrouped or (axes and _shifts(node, axes, grown, found))):
        found.shifts = node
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
    """Whether it works along the rows, as a softmax over the batch does."""
    if not node.inputs or node.inputs[0] not in axes:
        return False
    return axes[node.inputs[0]] in (axis % len(node.inputs[0].info.shape) for axis in record_of(node).along(node))


def _shifts(node: Node, axes: Mapping[Value, int], grown: Mapping[Value, list[int]] | None, found: Trace) -> bool:
    """Whether it cuts, pads or reorders the axis of the rows. If it can be computed, it is, on the rows' numbers."""
    record, lengths = record_of(node), {value.info.shape[axis] for value, axis in axes.items()}
    result, longer = next(iter(grown.items())) if grown else (node.outputs[0], [])  # later ones may be statistics
    if longer and result.info.shape[longer[0]] in lengths:
        return False
    if not (record.exact and record.compute):
        return bool(longer) and node.inputs[0] in axes

    def numbers(shape: Sequence[int], stride: int) -> np.ndarray:
        cycle = np.arange(1, found.rows + 1, dtype=np.min_scalar_type(found.rows)).repeat(stride)
        return np.resize(cycle, shape)

    if any(value not in axes and value.weight is None for value in filter(None, node.inputs)):
        return False
    operands = [x and (numbers(x.info.shape, found.strides[x]) if x in axes else x.weight) for x in node.inputs]
    if node.inputs[0] not in axes:  # constants are joined to them, or the rows are what chooses among the constants
        return bool(longer)
    owners = np.ravel(record.compute(node, *operands))
    stride = int(np.argmax(owners != 1)) if owners.size else 0
    return not (stride and owners.size % (stride * found.rows) == 0 and (owners == numbers(owners.shape, stride)).all())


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


def _grown_with_a_constant(node: Node, axes: Mapping[Value, int], found: Trace) -> dict[Value, list[int]] | None:
    """Another operand may be as long as the rows, as a matrix that mixes them is."""
    lengths = {value.info.shape[axis] for value, axis in axes.items()}
    others = (value for value in filter(None, node.inputs) if value not in found.reached)
    wider = ({**axes, x: axis} for x in others for axis, size in enumerate(x.info.shape) if size in lengths)
    return next(filter(None, (_grown(node, each) for each in wider)), None)
