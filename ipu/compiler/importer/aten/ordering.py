"""Sorting, ranks, searches and counts."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.builder.ops.elementwise import widen
from ipu.compiler.importer.aten.arithmetic import common_type
from ipu.compiler.importer.aten.registry import as_type, aten, ranked, wide
from ipu.compiler.importer.rules.indexing import compacted, coordinates, scatter_rows
from ipu.ir.dtypes import Info


@aten("topk")
def topk(x: Tensor, k: int, axis: int, largest: bool, ordered: bool = True) -> tuple[Tensor, Tensor]:
    """NaN counts as above inf. To make room, inf and the largest number each step down to the float below."""
    x = ranked(x)
    if x.dtype.kind != "f":
        return bF.topk(widen(x), k, axis, largest=largest)
    top = np.finfo(x.dtype).max
    keys = bF.where(x >= top, bF.where(x > top, top, np.nextafter(top, np.zeros_like(top))), x)
    indices = bF.topk(bF.where(bF.isnan(x), math.inf, keys) if largest else keys, k, axis, largest=largest)[1]
    return bF.take_along_axis(x, indices, axis), indices


@aten("sort.default sort.stable")
def sort(x: Tensor, *given: Any, dim: int = -1, descending: bool = False, stable: Any = None) -> tuple[Tensor, Tensor]:
    axis, descending = given or (dim, descending)
    return topk(x, ranked(x).shape[axis], axis, descending)


def _at_rank(x: Tensor, axis: int, rank: Any) -> list[Tensor]:
    """The value and the index at a place in ascending order. `rank` may differ from row to row."""
    places = bF.broadcast_to(rank, getattr(rank, "shape", [1] * ranked(x).ndim))
    return [bF.take_along_axis(part, places, axis) for part in sort(x, axis, False)]


@aten("kthvalue")
def kthvalue(x: Tensor, k: int, axis: int, keep: bool) -> list[Tensor]:
    return _at_rank(x, axis, k - 1)


def _rows(x: Tensor, axis: int | None) -> tuple[Tensor, int, Tensor]:
    """The tensor and the axis to work on, and how many values of each row are numbers."""
    x, axis = (x.reshape([-1]), 0) if axis is None else (ranked(x), axis)
    return x, axis, bF.sum(x == x, axis, keepdims=True)


@aten("median.default median.dim")
def median(x: Tensor, axis: int | None = None, keep: bool = False) -> list[Tensor]:
    x, axis, count = _rows(x, axis)
    return _at_rank(x, axis, bF.where(count < x.shape[axis], count, (x.shape[axis] - 1) // 2))


@aten("nanmedian.default nanmedian.dim")
def nanmedian(x: Tensor, axis: int | None = None, keep: bool = False) -> list[Tensor]:
    x, axis, count = _rows(x, axis)
    return _at_rank(x, axis, bF.maximum(count - 1, 0) // 2)


@aten("mode")
def mode(x: Tensor, axis: int, keep: bool) -> list[Tensor]:
    """The least of the commonest values, at the last of its places."""
    values, indices = sort(bF.moveaxis(ranked(x), axis, -1), -1, False)
    counts = bF.sum(values[..., None] == values[..., None, :], -1)
    last = bF.argmax(counts, -1, keepdims=True) + bF.maximum(bF.max(counts, -1, keepdims=True), 1) - 1
    return [bF.take_along_axis(part, last, -1) for part in (values, indices)]


def _search(bounds: Tensor, values: Any, right: bool) -> Tensor:
    """A binary search in each row of `bounds`, for all of that row's values at once."""
    dtype = common_type(bounds, values)
    bounds, values = widen(as_type(bounds, dtype)), widen(as_type(values, dtype))
    values, length = values.reshape([*bounds.shape[:-1], -1]), bounds.shape[-1]
    passed = bF.zeros(values.shape, "int32")
    for step in (2**n for n in reversed(range(length.bit_length()))):
        bound = bF.take_along_axis(bounds, bF.minimum(passed + step, length) - 1, -1)
        stops = (bound > values if right else bound >= values) | (passed + step > length)
        passed = bF.where(stops, passed, passed + step)
    return passed


@aten("searchsorted")
def searchsorted(
    bounds: Tensor, values: Any, *, out_int32: bool, right: bool, side: str | None, sorter: Tensor | None
) -> Tensor:
    return _search(
        bounds if sorter is None else bF.take_along_axis(bounds, sorter, -1), values, right or side == "right"
    )


aten("bucketize")(lambda values, bounds, *, out_int32, right: _search(bounds, values, right))


@aten("histc")
def histc(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    x = wide(x).reshape([-1])
    start, end = (bF.min(x), bF.max(x)) if low == high and x.size else (wide(bF.constant(v)) for v in (low, high))
    start, end = bF.where(start == end, start - 1, start), bF.where(start == end, end + 1, end)
    places = bF.minimum(bF.floor((x - start) * bins / (end - start)), bins - 1)
    places = bF.cast(bF.where((x >= start) & (x <= end), places, bins), "int32")
    return scatter_rows(bF.zeros([bins + 1, 1]), places, bF.ones([len(x), 1]), "add")[:bins]


@aten("repeat_interleave.Tensor")
def repeated_places(counts: Tensor, *, output_size: int | None, out: Info) -> Tensor:
    return _search(bF.cumsum(counts.reshape([-1])), bF.arange(out.size), True)


@aten("nonzero_static")
def nonzero_static(x: Tensor, *, size: int, fill_value: int) -> Tensor:
    places, count = compacted(x != 0, size)
    return bF.where((bF.arange(size) < count)[:, None], bF.stack(coordinates(places, x.shape), 1), fill_value)
