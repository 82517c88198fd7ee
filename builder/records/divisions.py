"""The ways to run an op in parts, each of which reads only a slice of some of its inputs."""

from __future__ import annotations

import math
from typing import Iterator, Sequence

from ipu.builder.ops.elementwise import cast, where
from ipu.builder.ops.shapes import reshape
from ipu.builder.tensor import Tensor, emit
from ipu.ir.graph import Node, Value
from ipu.ir.record import Division


def _broadcast_axis(shape: Sequence[int], result: Sequence[int], axis: int) -> int | None:
    """The axis of an operand that runs along one of the result's."""
    own = axis - len(result) + len(shape)
    return own if own >= 0 and shape[own] == result[axis] else None


def _shape(value: Value) -> tuple[int, ...]:
    return value.info.shape if value else ()


def pointwise(node: Node) -> Iterator[Division]:
    result = _shape(node.outputs[0])
    for axis in range(len(result)):
        yield Division([_broadcast_axis(_shape(value), result, axis) for value in node.inputs], axis)


def transposed(node: Node) -> Iterator[Division]:
    order = node.attrs.get("perm", range(len(_shape(node.inputs[0])))[::-1])
    return (Division([source], axis) for axis, source in enumerate(order))


def reshaped(node: Node) -> Iterator[Division]:
    """Along the axes that it leaves whole."""
    before, after = _shape(node.inputs[0]), _shape(node.outputs[0])
    sources = {(math.prod(before[:axis]), size): axis for axis, size in enumerate(before)}
    for axis, size in enumerate(after):
        if (source := sources.get((math.prod(after[:axis]), size))) is not None:
            shape = [*after[:axis], -1, *after[axis + 1 :]]
            yield Division([source, None], axis, lambda span, x, *_, shape=shape: reshape(x, shape))


def matmul(node: Node) -> Iterator[Division]:
    (a, b), result = map(_shape, node.inputs), _shape(node.outputs[0])
    rows, columns = len(a) > 1, len(b) > 1
    batch = result[: len(result) - rows - columns]
    for axis in range(len(batch)):
        yield Division([_broadcast_axis(shape[:-2], batch, axis) for shape in (a, b)], axis)
    if rows:
        yield Division([len(a) - 2, None], len(batch))
    if columns:
        yield Division([None, len(b) - 1], len(result) - 1)
    yield Division([len(a) - 1, len(b) - 1 - columns], None)


def gemm(node: Node) -> Iterator[Division]:
    rows, columns = node.attrs.get("transA", 0), 1 - node.attrs.get("transB", 0)
    result, bias = _shape(node.outputs[0]), [value for value in node.inputs[2:] if value]
    for axis, axes in enumerate([(rows, None), (None, columns)]):
        yield Division([*axes, _broadcast_axis(_shape(bias[0]), result, axis) if bias else None], axis)
    if not bias:  # every part would add it
        yield Division([1 - rows, 1 - columns, None], None)


def convolution(node: Node) -> Iterator[Division]:
    """By the channels of its result."""
    if node.attrs.get("group", 1) == 1:
        yield Division([None, int(node.op == "ConvTranspose"), 0], 1)


def gather(node: Node) -> Iterator[Division]:
    table, indices = map(_shape, node.inputs)
    along = node.attrs.get("axis", 0) % len(table)

    def look_up(span: range, part: Tensor, wanted: Tensor) -> Tensor:
        """Another part's index becomes 0. One that is outside the whole table stays outside its first or last part."""
        wanted = cast(wanted, "int32")
        if span.stop < table[along]:
            wanted = where(wanted < span.stop, wanted, span.start)
        if span.start:
            wanted = where(wanted < span.start, 0, wanted - span.start)
        return emit("Gather", part, wanted, **node.attrs)

    def choose(span: range, earlier: Tensor, found: Tensor) -> Tensor:
        wanted = reshape(cast(Tensor(node.inputs[1]), "int32"), [*indices, *[1] * (len(table) - along - 1)])
        return where(wanted < span.start, earlier, found)

    for axis in range(len(table)):
        if axis == along:
            yield Division([axis, None], None, look_up, choose)
        else:
            yield Division([axis, None], axis if axis < along else axis + len(indices) - 1)
