"""Gathers and scatters. PopART reads indices as unsigned, so negative ones are wrapped first."""

import math
from typing import List, Optional, Tuple

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.builder.ops.elementwise import widen
from ipu.builder.ops.indexing import wrap_indices
from ipu.builder.tensor import emit
from ipu.compiler.importer.registry import Context, choose, lowering
from ipu.compiler.importer.rules.elementwise import where
from ipu.compiler.importer.rules.shapes import along, iota, on_axis
from ipu.compiler.importer.values import check_size
from ipu.ir.graph import GRAPHCORE
from ipu.ir.inference import normalize_axis


@lowering("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, x.ndim)
    if indices.value is not None and not indices.ndim:
        return x[along(axis, indices.value.item())]  # a slice, which costs an IPU nothing
    return bF.gather(x, indices, axis)


@lowering("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis = normalize_axis(axis, x.ndim)
    # Along the other axes the indices may be shorter than x, and are not broadcast.
    x = x[tuple(slice(None if a == axis else size) for a, size in enumerate(indices.shape))]
    return bF.take_along_axis(x, indices, axis)


@lowering("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    depth = batch_dims + indices.shape[-1]
    rows = _row_numbers(indices, x.shape[batch_dims:depth])
    if batch_dims:
        batches = np.arange(math.prod(x.shape[:batch_dims])) * math.prod(x.shape[batch_dims:depth])
        rows = rows + batches.reshape(x.shape[:batch_dims] + (1,) * (rows.ndim - batch_dims))
    return emit("Gather", bF.flatten(x, 0, depth - 1), rows, axis=0)


def _row_numbers(indices: Tensor, sizes: Tuple[int, ...]) -> Tensor:
    """From coordinates [..., k] to positions in the first k axes, flattened."""
    if len(sizes) != indices.shape[-1]:
        raise ValueError(f"its indices have {indices.shape[-1]} coordinates, for {len(sizes)} axes")
    if indices.value is not None and sizes:
        columns = [np.asarray(wrap_indices(indices.value[..., axis], size).value) for axis, size in enumerate(sizes)]
        return bF.constant(np.ravel_multi_index(columns, sizes))
    rows = None
    for axis, size in enumerate(sizes):
        position = wrap_indices(indices[..., axis], size)
        rows = position if rows is None else rows * size + position
    return bF.zeros(indices.shape[:-1], "int32") if rows is None else rows


def scatter_rows(x: Tensor, rows: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """Write or combine `updates` [n, width] into the `rows` [n] of `x` [length, width]."""
    if not updates.size:
        return x
    if reduction == "mean":
        ones = [bF.ones([tensor.shape[0], 1], widen(x).dtype) for tensor in (x, updates)]
        total, count = scatter_rows(widen(x), rows, widen(updates), "add"), scatter_rows(ones[0], rows, ones[1], "add")
        return bF.cast(total / count if x.dtype.kind == "f" else total // count, x.dtype)
    name = choose("reduction", reduction, {"none": "", "add": "sum", "mul": "mul", "max": "max", "min": "min"})
    indices = bF.broadcast_to(bF.reshape(rows, [-1, 1]), updates.shape)
    if not name:
        return bF.cast(emit("ScatterElements", widen(x), indices, widen(updates), axis=0), x.dtype)
    inputs = widen(updates), indices, widen(x)
    combined = emit("ScatterReduce", *inputs, domain=GRAPHCORE, axis=0, axis_size=x.shape[0], reduction=name)
    return bF.cast(combined, x.dtype)


def compacted(mask: Tensor, length: int) -> Tuple[Tensor, Tensor]:
    """The places of the first `length` true elements of a flattened mask, padded with 0, and how many are true."""
    mask = mask.reshape([-1])
    counts = bF.cumsum(mask)
    rows = bF.where(mask & (counts <= length), counts - 1, length)
    places = scatter_rows(bF.zeros([length + 1, 1], "int32"), rows, iota(mask.size)[:, None], "add")
    return places[:length, 0], counts[-1]


def coordinates(places: Tensor, shape: Tuple[int, ...]) -> List[Tensor]:
    found: List[Tensor] = []
    for size in shape[:0:-1]:
        places, found = places // size, [places % size, *found]
    return [places, *found]


@lowering("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    depth = indices.shape[-1]
    rows, width = _row_numbers(indices, x.shape[:depth]), math.prod(x.shape[depth:])
    updates = bF.reshape(updates, [rows.size, width])
    return scatter_rows(bF.reshape(x, [-1, width]), rows, updates, reduction).reshape(x.shape)


@lowering("Scatter ScatterElements")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none") -> Tensor:
    axis = normalize_axis(axis, x.ndim)
    if indices.ndim != x.ndim or any(a != axis and size > x.shape[a] for a, size in enumerate(indices.shape)):
        raise ValueError(f"its indices {list(indices.shape)} do not fit within the data {list(x.shape)}")
    rows = wrap_indices(indices, x.shape[axis]) * math.prod(x.shape[axis + 1 :])
    for other, size in enumerate(indices.shape):
        if other != axis and size > 1:
            rows = rows + on_axis(np.arange(size) * math.prod(x.shape[other + 1 :]), other, x.ndim)
    return scatter_rows(x.reshape([-1, 1]), rows, updates.reshape([indices.size, 1]), reduction).reshape(x.shape)


@lowering("TensorScatter")
def tensor_scatter(
    cache: Tensor, update: Tensor, write_indices: Optional[Tensor] = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    axis = normalize_axis(axis, cache.ndim)
    starts = bF.zeros([1], "int32") if write_indices is None else write_indices
    positions = bF.reshape(starts, [-1] + [1] * (cache.ndim - 1)) + on_axis(
        np.arange(update.shape[axis]), axis, cache.ndim
    )
    if choose("mode", mode, {"linear": False, "circular": True}):
        positions = positions % cache.shape[axis]
    return bF.put_along_axis(cache, positions, update, axis)


@lowering("OneHot")
def one_hot(indices: Tensor, depth: int, values: Tensor, *, context: Context, axis: int = -1) -> Tensor:
    check_size([int(depth)])
    indices = bF.cast(indices, "int32")
    if context.opset >= 11:
        indices = bF.where(indices < 0, indices + int(depth), indices)
    return where(bF.moveaxis(bF.one_hot(indices, int(depth), bool), -1, axis), values[1], values[0])


@lowering("Compress")
def compress(x: Tensor, condition: np.ndarray, *, axis: Optional[int] = None) -> Tensor:
    return bF.gather(bF.reshape(x, [-1]) if axis is None else x, np.flatnonzero(condition), axis or 0)


@lowering("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    lengths = bF.reshape(lengths, [1] * batch_axis + [-1] + [1] * (x.ndim - batch_axis - 1))
    steps = on_axis(np.arange(x.shape[time_axis]), time_axis, x.ndim)
    return bF.take_along_axis(x, bF.where(lengths > steps, lengths - 1 - steps, steps), time_axis)
