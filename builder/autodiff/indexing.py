"""Gradients of the ops that move elements: each moves the gradient back."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from ipu.builder.autodiff.walk import RULES, fixed, gradient, no_gradient, sum_to_shape
from ipu.builder.inference import scatter_index_shape
from ipu.builder.ir import GRAPHCORE, Node
from ipu.builder.ops.creation import ones_like, zeros_like
from ipu.builder.ops.elementwise import cast, maximum, where
from ipu.builder.ops.indexing import gather, put_along_axis, take_along_axis
from ipu.builder.ops.shapes import concat, flip, pad, reshape, split, stack, transpose
from ipu.builder.tensor import Tensor, as_tensor, emit

_SMALL_TABLE, _MOST_READERS = 2**20, 9

RULES.update(
    Concat=lambda node, dy, y, *xs: split(dy, [x.shape[node.attrs["axis"]] for x in xs], node.attrs["axis"]),
    Expand=lambda node, dy, y, x, shape: dy,
    Reverse=lambda node, dy, y, x: flip(dy, node.attrs["dimensions"]),
)


def along(x: Tensor, axis: int, size: int) -> tuple[int, ...]:
    """x's shape with another size on one axis."""
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


def scatter_sum(values: Tensor, indices: Tensor, axis: int, size: int) -> Tensor:
    """Add `values` into zeros with `size` on `axis`. `indices` is shaped like `values`, or a vector along the axis."""
    if indices.ndim != values.ndim:
        indices = reshape(indices, [-1 if other == axis else 1 for other in range(values.ndim)])
    attrs = {"axis": axis, "axis_size": size, "reduction": "sum", "group_size": 1, "enable_index_broadcast": 1}
    if indices.size == 1 < values.size:  # PopART takes a single index for a partial broadcast, which it refuses
        return values * cast(indices == np.arange(size).reshape(along(indices, axis, size)), values.dtype)
    return emit("ScatterReduce", values, indices, domain=GRAPHCORE, **attrs)


@gradient("Flatten Reshape Squeeze Unsqueeze")
def _reshape(node: Node, dy: Tensor, y: Tensor, x: Tensor, *shape: Tensor) -> Tensor:
    return reshape(dy, x.shape)


@gradient("Transpose")
def _transpose(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return transpose(dy, np.argsort(node.attrs["perm"]).tolist() if "perm" in node.attrs else None)


@gradient("Split")
def _split(node: Node, dys: list[Tensor | None], ys: list[Tensor], x: Tensor) -> Tensor:
    return concat([zeros_like(y) if dy is None else dy for dy, y in zip(dys, ys)], node.attrs.get("axis", 0))


@gradient("Tile")
def _tile(node: Node, dy: Tensor, y: Tensor, x: Tensor, repeats: Tensor) -> Tensor:
    copies = reshape(dy, [size for pair in zip(fixed(repeats).tolist(), x.shape) for size in pair])
    return reshape(sum_to_shape(copies, [size for dim in x.shape for size in (1, dim)]), x.shape)


def _unslice(dy: Tensor, shape: Sequence[int], slices: Sequence[slice]) -> Tensor:
    """Zeros of `shape`, with `dy` at `slices`."""
    taken = [range(*item.indices(dim)) for item, dim in zip(slices, shape)]
    dy = flip(dy, [axis for axis, places in enumerate(taken) if places.step < 0])
    for axis, places in enumerate(taken):
        step = abs(places.step)
        if step > 1 and len(places) > 1:
            blocks = reshape(dy, [-1, 1, math.prod(dy.shape[axis + 1 :])])
            spread = reshape(pad(blocks, [(0, 0), (0, step - 1), (0, 0)]), along(dy, axis, len(places) * step))
            dy = spread[(slice(None),) * axis + (slice(1 - step),)]
    return pad(dy, [(min(r[0], r[-1]), dim - max(r[0], r[-1]) - 1) for r, dim in zip(taken, shape)])


@gradient("Slice")
def _slice(node: Node, dy: Tensor, y: Tensor, x: Tensor, *parameters: Tensor | None) -> Tensor:
    given: list[list[int]] = [[] if p is None else fixed(p).tolist() for p in (*parameters, None, None)]
    starts, ends, axes, steps = given[:4]
    slices = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes or range(x.ndim), starts, ends, steps or [1] * len(starts)):
        slices[axis] = slice(*bounds)
    return _unslice(dy, x.shape, slices)


@gradient("Subsample")
def _subsample(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return _unslice(dy, x.shape, [slice(None, None, stride) for stride in node.attrs["strides"]])


@gradient("Pad")
def _pad(node: Node, dy: Tensor, y: Tensor, x: Tensor, pads: Tensor, *value: Tensor) -> Tensor:
    mode = node.attrs.get("mode", "constant")
    if mode != "constant":
        raise no_gradient(node, f"padding in mode {mode!r}", "Pad with a constant, or concatenate slices")
    return resize_edges(dy, -fixed(pads).reshape(2, -1).T)


def resize_edges(x: Tensor, widths: Any) -> Tensor:
    """Pad each axis with (before, after) zeros, where a negative number cuts instead."""
    cuts = np.maximum(np.negative(widths), 0).tolist()
    kept = x[tuple(slice(before, dim - after) for (before, after), dim in zip(cuts, x.shape))]
    return pad(kept, np.maximum(widths, 0).tolist())


@gradient("Gather")
def _gather(node: Node, dy: Tensor, y: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    axis = node.attrs.get("axis", 0) % x.ndim
    dy, size = reshape(dy, along(x, axis, indices.size)), x.shape[axis]
    if indices.value is not None and size * indices.size <= _SMALL_TABLE:
        # Small fixed tables, as in `resize`, are mostly on the inner axes, where scattering is slowest.
        readers = _readers(indices.value.ravel(), size)
        if len(readers) <= _MOST_READERS:
            if (readers == indices.size).any():
                dy = pad(dy, [(0, int(other == axis)) for other in range(x.ndim)])
            return sum((gather(dy, row, axis) for row in readers[1:]), gather(dy, readers[0], axis))
    return scatter_sum(dy, reshape(cast(indices, "int32"), [-1]), axis, size)


def _readers(indices: np.ndarray, size: int) -> np.ndarray:
    """Row k holds, for each of `size` places, the k-th position that reads it, or else len(indices)."""
    reads = indices[:, None] == np.arange(size)
    positions = np.sort(np.where(reads, np.arange(len(indices))[:, None], len(indices)), axis=0)
    return positions[: max(reads.sum(0).max(), 1)]


@gradient("ScatterReduce")
def _scatter_reduce(node: Node, dy: Tensor, y: Tensor, given: Tensor, places: Tensor, start: Any = None) -> Any:
    axis, reduction = node.attrs.get("axis", -1) % given.ndim, node.attrs.get("reduction", "sum").lower()
    indices = reshape(places, scatter_index_shape(node, given.info, places.info))
    values = given if node.attrs.get("enable_index_broadcast", 1) else given[tuple(map(slice, indices.shape))]

    def taken(x: Tensor) -> Tensor:
        reached = x[tuple(slice(None if other == axis else dim) for other, dim in enumerate(values.shape))]
        return take_along_axis(reached, indices, axis)

    def combined(parts: Tensor, first: Tensor, how: str = "sum") -> Tensor:
        return emit("ScatterReduce", parts, places, first, domain=GRAPHCORE, **{**node.own_attrs, "reduction": how})

    if reduction in ("max", "min"):  # equal extremes share
        wins = cast(values == taken(y), dy.dtype)
        kept = zeros_like(y) if start is None else cast(start == y, dy.dtype)
        share = dy / maximum(combined(wins, kept), 1)
        dvalues, dstart = taken(share) * wins, share * kept
    elif reduction == "mul":  # each factor gets the product of the others, which y / x would lose at a zero
        first = ones_like(y) if start is None else start
        zero, first_zero = cast(values == 0, dy.dtype), cast(first == 0, dy.dtype)
        zeros, rest = combined(zero, first_zero), dy * combined(values + zero, first + first_zero, "mul")
        dvalues = where(taken(zeros) > zero, 0, taken(rest) / (values + zero))
        dstart = where(zeros > first_zero, 0, rest / (first + first_zero))
    else:
        dvalues, dstart = taken(dy), dy if reduction == "sum" else combined(zeros_like(values), dy, reduction)
    return pad(dvalues, [(0, whole - used) for whole, used in zip(given.shape, values.shape)]), None, dstart


@gradient("Scatter ScatterElements")
def _scatter(node: Node, dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, values: Tensor) -> Any:
    axis = node.attrs.get("axis", 0) % x.ndim
    kept = emit("ScatterElements", dy, indices, zeros_like(values), axis=axis)
    reached = dy[tuple(slice(None if other == axis else dim) for other, dim in enumerate(indices.shape))]
    return kept, None, take_along_axis(reached, indices, axis)


@gradient("OneHot")
def _one_hot(node: Node, dy: Tensor, y: Tensor, indices: Tensor, depth: Tensor, values: Tensor) -> Any:
    hot = emit("OneHot", indices, depth, as_tensor([0, 1], dy.dtype), **node.own_attrs)
    return None, None, stack([(dy * (1 - hot)).sum(), (dy * hot).sum()])


@gradient("TopK")
def _topk(node: Node, dy: Tensor, y: Tensor, x: Tensor, k: Tensor) -> Tensor:
    return put_along_axis(zeros_like(x), Tensor(node.outputs[1]), dy, node.attrs.get("axis", -1))


def _dynamic(op: str, node: Node, *inputs: Tensor) -> Tensor:
    return emit(op, *inputs, domain=GRAPHCORE, axes=node.attrs["axes"], sizes=node.attrs["sizes"])


RULES.update(
    DynamicAdd=lambda node, dy, y, x, at, part: (dy, None, _dynamic("DynamicSlice", node, dy, at)),
    DynamicSlice=lambda node, dy, y, x, at: _dynamic("DynamicUpdate", node, zeros_like(x), at, dy),
    DynamicUpdate=lambda node, dy, y, x, at, part: (
        _dynamic("DynamicZero", node, dy, at),
        None,
        _dynamic("DynamicSlice", node, dy, at),
    ),
    DynamicZero=lambda node, dy, y, x, at: _dynamic("DynamicZero", node, dy, at),
)


@gradient("DepthToSpace SpaceToDepth")
def _blocks(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    block = node.attrs["blocksize"]
    if node.op == "SpaceToDepth":
        return emit("DepthToSpace", dy, blocksize=block)
    batch, _, height, width = x.shape
    order = [0, 1, 3, 5, 2, 4] if node.attrs.get("mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    return reshape(transpose(reshape(dy, [batch, -1, height, block, width, block]), order), x.shape)
