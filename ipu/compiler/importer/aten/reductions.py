"""Reductions, norms, distances and running totals."""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.builder.ops.elementwise import widen
from ipu.compiler.importer.aten.registry import as_type, aten, ranked, wide
from ipu.compiler.importer.rules.shapes import along
from ipu.ir.dtypes import Info


def _axes(x: Tensor, axes: Any) -> Any:
    """To torch, no axes mean all."""
    return None if axes in (None, []) or not x.ndim else axes


def _reduction(names: str, function: Callable[..., Tensor], neutral: float) -> None:
    """`neutral` stands in for the padding of a selection."""

    @aten(names)
    def reduce(x: Tensor, axes: Any = None, keep: bool = False, *, out: Info, valid: Tensor | None = None) -> Tensor:
        x = as_type(x, out.dtype)
        if valid is not None:
            x = widen(x)
            limits = (-math.inf, math.inf) if x.dtype.kind == "f" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
            x = bF.where(valid, x, min(max(neutral, limits[0]), limits[1]))
        return function(x, _axes(x, axes), keep)


@aten("mean")
def mean(x: Tensor, axes: Any = None, keep: bool = False, *, out: Info, valid: Tensor | None = None) -> Tensor:
    x, axes = as_type(x, out.dtype), _axes(x, axes)
    if valid is None:
        return bF.mean(x, axes, keep)
    return bF.mean(bF.where(valid, wide(x), 0), axes, keep) / bF.mean(wide(valid))


_reduction("sum prims::sum", bF.sum, 0)
_reduction("prod prims::prod", bF.prod, 1)
_reduction("amax max.default prims::amax", bF.max, -math.inf)
_reduction("amin min.default prims::amin", bF.min, math.inf)
aten("any")(lambda x, axes=None, keep=False: bF.any(x != 0, axes if x.ndim else None, keep))
aten("all")(lambda x, axes=None, keep=False: bF.all(x != 0, axes if x.ndim else None, keep))
aten("logsumexp")(lambda x, axes, keep: bF.logsumexp(wide(x), _axes(x, axes), keep))
aten("argmax")(lambda x, axis, keep: bF.argmax(ranked(x), axis, keep))
aten("argmin")(lambda x, axis, keep: bF.argmin(ranked(x), axis, keep))
aten("max.dim")(lambda x, *over: [f(ranked(x), *over) for f in (bF.max, bF.argmax)])
aten("min.dim")(lambda x, *over: [f(ranked(x), *over) for f in (bF.min, bF.argmin)])


@aten("var.correction")
def var(x: Tensor, axes: Any, *, correction: float | None, keepdim: bool = False) -> Tensor:
    variance = bF.var(wide(x), _axes(x, axes), keepdim)
    count = x.size // variance.size
    free = count - (1 if correction is None else correction)
    return variance if free == count else variance * (count / free if free > 0 else math.inf)


@aten("std.correction")
def std(x: Tensor, axes: Any, *, correction: float | None, keepdim: bool = False) -> Tensor:
    variance = var(x, axes, correction=correction, keepdim=keepdim)
    return bF.where(variance == 0, 0, bF.sqrt(bF.where(variance == 0, 1, variance)))  # torch's gradient there is 0


aten("std_mean.correction")(lambda x, axes, **how: [std(x, axes, **how), bF.mean(wide(x), _axes(x, axes))])
aten("prims::var")(lambda x, axes, correction: var(x, axes, correction=correction))


@aten("linalg_vector_norm")
def norm(x: Tensor, order: float, axes: Any, keep: bool) -> Tensor:
    x, axes = wide(x), _axes(x, axes)
    if math.isinf(order):
        return (bF.max if order > 0 else bF.min)(abs(x), axes, keep)
    if order in (0, 1):
        return bF.sum(abs(x) if order else x != 0, axes, keep)
    powers = bF.sum(x * x if order == 2 else abs(x) ** order, axes, keep)
    if order < 0:
        return powers ** (1 / order)
    some = bF.where(powers == 0, 1, powers)  # torch gives a zero vector the gradient 0, where a root's is infinite
    return bF.where(powers == 0, 0, bF.sqrt(some) if order == 2 else some ** (1 / order))


@aten("cdist _cdist_forward")
def cdist(a: Tensor, b: Tensor, order: float, mode: int | None) -> Tensor:
    """Beyond 25 rows torch itself takes Euclid's distance from a matrix product, unless `mode` says otherwise."""
    if order == 2 and (mode == 1 or (not mode and max(a.shape[-2], b.shape[-2]) > 25)):
        a, b = wide(a), bF.swapaxes(wide(b), -1, -2)
        squares = bF.sum(a * a, -1, True) + bF.sum(b * b, -2, True) - 2 * (a @ b)
        return bF.where(squares <= 0, 0, bF.sqrt(bF.where(squares <= 0, 1, squares)))
    return norm(a[..., None, :] - b[..., None, :, :], order, -1, False)


@aten("pdist _pdist_forward")
def pdist(x: Tensor, order: float) -> Tensor:
    first, second = np.triu_indices(len(x), 1)
    return norm(x[first] - x[second], order, -1, False)


aten("cumsum")(lambda x, axis, *, out: bF.cumsum(ranked(as_type(x, out.dtype)), axis))


def _running(combine: Callable[..., Sequence[Tensor]], axis: int, *parts: Tensor) -> Sequence[Tensor]:
    """Each element combined with all before it, in rounds that double the reach."""
    axis %= parts[0].ndim
    for step in (2**n for n in range((parts[0].shape[axis] - 1).bit_length())):
        earlier, later = ([x[along(axis, span)] for x in parts] for span in (slice(-step), slice(step, None)))
        joined = combine(*earlier, *later)
        parts = tuple(bF.concat([x[along(axis, slice(step))], new], axis) for x, new in zip(parts, joined))
    return parts


@aten("cumprod")
def cumprod(x: Tensor, axis: int, *, out: Info) -> Tensor:
    return _running(lambda a, b: [a * b], axis, widen(ranked(as_type(x, out.dtype))))[0]


@aten("logcumsumexp _logcumsumexp")
def logcumsumexp(x: Tensor, axis: int) -> Tensor:
    return _running(lambda a, b: [bF.logsumexp(bF.stack([a, b]), 0)], axis, wide(ranked(x)))[0]


def _running_extreme(beats: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Sequence[Tensor]]:
    def combine(a: Tensor, i: Tensor, b: Tensor, j: Tensor) -> list[Tensor]:
        later = beats(b, a) | (b != b)
        return [bF.where(later, b, a), bF.where(later, j, i)]

    def rule(x: Tensor, axis: int) -> Sequence[Tensor]:
        x = widen(ranked(x))
        places = np.arange(x.shape[axis]).reshape([-1] + [1] * (x.ndim - 1 - axis % x.ndim))
        return _running(combine, axis, x, bF.broadcast_to(places, x.shape))

    return rule


aten("cummax")(_running_extreme(bF.greater_equal))
aten("cummin")(_running_extreme(bF.less_equal))
