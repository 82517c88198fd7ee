"""Slices at an offset that is known only at run time."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ipu.builder.ops.creation import zeros_like
from ipu.builder.opsets import method
from ipu.builder.records import costs, ranges
from ipu.builder.records.common import same_shape
from ipu.builder.records.kernels import longs
from ipu.builder.records.simulation import Machine, Run, Translator, carrier, check_indices
from ipu.builder.tensor import Tensor, emit
from ipu.ir.dtypes import Info
from ipu.ir.graph import GRAPHCORE, Node
from ipu.ir.record import define


def _slice_shape(node: Node, x: Info, offsets: Info, *buffer: Info) -> list[Info]:
    sizes = dict(zip(node.attrs["axes"], node.attrs["sizes"]))
    return list(buffer) or [Info(tuple(sizes.get(axis, dim) for axis, dim in enumerate(x.shape)), x.dtype)]


def _positions(t: Translator, node: Node, offsets: str) -> list[tuple[int, str]]:
    """For each sliced axis, the positions that the slice covers."""
    flat, found = t.reshape(offsets, [-1]), []
    for index, (axis, size) in enumerate(zip(node.attrs["axes"], node.attrs["sizes"])):
        first = t.indices(node, 1, t.info(node).shape[axis] - size, t("Gather", flat, longs(index)))
        found.append((axis, t("Add", t.cast(first, np.int64), longs(range(size)))))
    return found


def _slice(t: Translator, node: Node, x: str, offsets: str, *buffer: str) -> str:
    for axis, positions in _positions(t, node, offsets):
        x = t("Gather", x, positions, axis=axis)
    return t.reshape(x, t.result(node).shape) if buffer else x


def _update(t: Translator, node: Node, x: str, offsets: str, *update: str) -> str:
    """Slices along each axis in turn, and then writes each slice back into the one before it."""
    shape, levels = list(t.info(node).shape), []
    for (axis, positions), size in zip(_positions(t, node, offsets), node.attrs["sizes"]):
        shape[axis] = size
        along = t.reshape(positions, [-1] + [1] * (len(shape) - axis % len(shape) - 1))
        levels.append((x, t("Expand", along, longs(shape)), axis))
        x = t("Gather", x, positions, axis=axis)
    part = (
        t.reshape(update[0], shape) if update else t("Expand", np.zeros(1, carrier(t.info(node).dtype)), longs(shape))
    )
    part = t("Add", x, part) if node.op == "DynamicAdd" else part
    for whole, places, axis in reversed(levels):
        part = t("ScatterElements", whole, places, part, axis=axis)
    return part


def _overwrite(node: Node, machine: Machine) -> Run:
    shape, label = node.inputs[0].info.shape, node.label
    spans = list(zip(node.attrs["axes"], node.attrs["sizes"]))

    def run(arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        key = [slice(None)] * len(shape)
        for (axis, size), first in zip(spans, map(int, arrays[1].flat)):
            check_indices(label, shape[axis] - size, first, first)
            key[axis] = slice(first, first + size)
        part = arrays[0][tuple(key)]
        new = arrays[2].reshape(part.shape) if len(arrays) > 2 else 0
        part[...] = machine.overflows.added(part, np.asarray(new), node) if node.op == "DynamicAdd" else new
        return arrays[:1]

    return run


def _dynamic(op: str, node: Node, *inputs: Tensor) -> Tensor:
    return emit(op, *inputs, domain=GRAPHCORE, axes=node.attrs["axes"], sizes=node.attrs["sizes"])


def _add_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor, at: Tensor, part: Tensor) -> Any:
    return dy, None, _dynamic("DynamicSlice", node, dy, at)


def _update_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor, at: Tensor, part: Tensor) -> Any:
    return _dynamic("DynamicZero", node, dy, at), None, _dynamic("DynamicSlice", node, dy, at)


def writing(name: str, range: Any, gradient: Any, **optional: Any) -> None:
    methods = {name.lower(): method("axes", "sizes", **optional)}
    define(
        GRAPHCORE,
        name,
        shape=same_shape,
        gradient=gradient,
        cost=costs.updating,
        range=range,
        simulate=_update,
        overwrite=_overwrite,
        methods=methods,
    )


writing("DynamicUpdate", ranges.same, _update_gradient, noOverlap=0)
writing("DynamicAdd", ranges.unknown, _add_gradient)
writing("DynamicZero", ranges.unknown, lambda node, dy, y, x, at: _dynamic("DynamicZero", node, dy, at))
define(
    GRAPHCORE,
    "DynamicSlice",
    shape=_slice_shape,
    gradient=lambda node, dy, y, x, at: _dynamic("DynamicUpdate", node, zeros_like(x), at, dy),
    cost=costs.exchanging(picks=True),
    range=ranges.same,
    simulate=_slice,
    saves=lambda node: node.inputs[1:2],
    methods={"dynamicslice": method("axes", "sizes", noOverlap=0)},
)
