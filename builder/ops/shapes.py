"""Ops that move elements without changing them."""

from __future__ import annotations

import math
from typing import Any, Sequence, Union

import numpy as np

from ipu.builder.graph import op
from ipu.builder.ops.elementwise import align, cast, where, widen
from ipu.builder.tensor import Tensor, as_tensor, emit, emit_many, parameter
from ipu.errors import ShapeError
from ipu.ir.graph import GRAPHCORE
from ipu.ir.inference import broadcast_shapes, normalize_axis, resolve_shape

Axes = Union[int, Sequence[int], None]


def normalize_axes(axes: Axes, rank: int) -> list[int]:
    """Distinct axes counted from 0; None means all of them."""
    if axes is None:
        return list(range(rank))
    found = [normalize_axis(axis, rank) for axis in np.atleast_1d(axes).tolist()]
    if len(set(found)) != len(found):
        raise ShapeError(f"the axes {axes} repeat one")
    return found


@op
def reshape(x: Tensor, shape: int | Sequence[int]) -> Tensor:
    """The same elements in another shape, in which one size may be -1."""
    target = resolve_shape(np.atleast_1d(shape).tolist(), x.size)
    if target == x.shape:
        return x
    if not x.size:  # to ONNX's Reshape, a size of 0 means "as it was"
        return as_tensor(np.zeros(target, x.info.dtype))
    return emit("Reshape", x, parameter(target))


@op
def flatten(x: Tensor, start: int = 0, end: int = -1) -> Tensor:
    """Merge the axes from `start` to `end`, both included."""
    start, end = (normalize_axis(axis, max(x.ndim, 1)) for axis in (start, end))
    if start > end:
        raise ShapeError(f"axis {start} comes after axis {end}")
    return reshape(x, (*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :]))


@op
def squeeze(x: Tensor, axis: Axes = None) -> Tensor:
    axes = [a for a, dim in enumerate(x.shape) if dim == 1] if axis is None else normalize_axes(axis, x.ndim)
    if any(x.shape[a] != 1 for a in axes):
        raise ShapeError(f"axis {axis} does not have size 1")
    return reshape(x, [dim for a, dim in enumerate(x.shape) if a not in axes])


@op
def unsqueeze(x: Tensor, axis: int | Sequence[int]) -> Tensor:
    shape = list(x.shape)
    for position in sorted(normalize_axes(axis, x.ndim + np.size(axis))):
        shape.insert(position, 1)
    return reshape(x, shape)


@op
def transpose(x: Tensor, order: Sequence[int] | None = None) -> Tensor:
    """Put the axes in `order`, or reverse them."""
    axes = list(range(x.ndim))
    perm = axes[::-1] if order is None else normalize_axes(order, x.ndim)
    return x if perm == axes else emit("Transpose", x, perm=perm)


@op
def swapaxes(x: Tensor, a: int, b: int) -> Tensor:
    order = list(range(x.ndim))
    a, b = normalize_axis(a, x.ndim), normalize_axis(b, x.ndim)
    order[a], order[b] = b, a
    return transpose(x, order)


@op
def moveaxis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.ndim))
    order.insert(normalize_axis(destination, x.ndim), order.pop(normalize_axis(source, x.ndim)))
    return transpose(x, order)


@op
def broadcast_to(x: Any, shape: Sequence[int]) -> Tensor:
    x = as_tensor(x)
    if broadcast_shapes(x.shape, shape) != tuple(shape):
        raise ShapeError(f"cannot broadcast to {list(shape)}")
    return x if x.shape == tuple(shape) else emit("Expand", x, parameter(shape))


@op
def concat(tensors: Sequence[Any], axis: int = 0) -> Tensor:
    if not len(tensors):
        raise ShapeError("needs at least one tensor")
    parts = align(*tensors)
    axis = normalize_axis(axis, parts[0].ndim)
    # PopART drops empty constants from a graph, so nothing may use one.
    parts = [x for x in parts if x.size or x.ndim != parts[0].ndim] or parts
    return parts[0] if len(parts) == 1 else emit("Concat", *parts, axis=axis)


@op
def stack(tensors: Sequence[Any], axis: int = 0) -> Tensor:
    return concat([unsqueeze(x, axis) for x in align(*tensors)] if len(tensors) else [], axis)


@op
def split(x: Tensor, sizes: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Cut an axis into `sizes` equal parts, or into parts of the listed sizes."""
    axis = normalize_axis(axis, x.ndim)
    parts = (
        [x.shape[axis] // max(int(sizes), 1)] * int(sizes)
        if isinstance(sizes, (int, np.integer))
        else [int(n) for n in sizes]
    )
    if not parts or sum(parts) != x.shape[axis] or min(parts) < 0:
        raise ShapeError(f"axis {axis} does not divide into {sizes}")
    return [x] if len(parts) == 1 else emit_many("Split", [x], len(parts), axis=axis, split=parts)


@op
def tile(x: Tensor, repeats: Sequence[int]) -> Tensor:
    x = reshape(x, (1,) * (len(repeats) - x.ndim) + x.shape)
    repeats = [1] * (x.ndim - len(repeats)) + list(repeats)
    if min(repeats, default=1) == 0:  # which PopART refuses
        return as_tensor(np.zeros(np.multiply(x.shape, repeats), x.info.dtype))
    return emit("Tile", x, parameter(repeats))


@op
def flip(x: Tensor, axis: Axes = None) -> Tensor:
    axes = normalize_axes(axis, x.ndim)
    return emit("Reverse", x, domain=GRAPHCORE, dimensions=axes) if axes else x


@op
def pad(x: Tensor, widths: Sequence[Sequence[int]], value: float = 0, mode: str = "constant") -> Tensor:
    """Add (before, after) elements on every axis. `mode` is "constant", "reflect" or "edge"."""
    if np.shape(widths) != (x.ndim, 2) or np.any(np.less(widths, 0)):
        raise ShapeError(f"needs a (before, after) pair of 0 or more for each axis, not {widths}")
    if mode not in ("constant", "reflect", "edge"):
        raise ShapeError(f"the mode is 'constant', 'reflect' or 'edge', not {mode!r}")
    if mode == "reflect" and any(max(pair) >= max(dim, 1) for pair, dim in zip(widths, x.shape)):
        raise ShapeError(f"a reflection must be shorter than its axis, and {widths} is not")
    if not np.any(widths):
        return x
    fill = as_tensor(value, x.dtype) if mode == "constant" and value != 0 else None
    if fill is not None and x.dtype != np.float32:  # PopART reads the value as float32, which ONNX forbids here
        return where(pad(broadcast_to(True, x.shape), widths), pad(x, widths), fill)
    return cast(emit("Pad", widen(x), parameter(np.transpose(widths).ravel()), fill, mode=mode), x.dtype)
