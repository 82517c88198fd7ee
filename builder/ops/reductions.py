"""Reductions, running sums and top-k. Indices are int32, as on the device."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ipu.builder.graph import op
from ipu.builder.ops.elementwise import (
    as_float,
    cast,
    detach,
    exp,
    isinf,
    isnan,
    keeping_inf,
    log,
    maximum,
    square,
    where,
    widen,
)
from ipu.builder.ops.indexing import take_along_axis
from ipu.builder.ops.shapes import Axes, broadcast_to, flip, normalize_axes, pad, reshape, swapaxes
from ipu.builder.tensor import Tensor, as_tensor, emit, emit_many, parameter
from ipu.errors import ShapeError
from ipu.ir.dtypes import BOOL, FLOAT32
from ipu.ir.inference import normalize_axis


def _reduce(onnx_op: str, x: Tensor, axis: Axes, keepdims: bool, of_nothing: Any = None) -> Tensor:
    axes = sorted(normalize_axes(axis, x.ndim))
    if not axes:
        return x
    if not x.size:
        if of_nothing is None and not math.prod(x.shape[a] for a in axes):
            raise ShapeError("an empty axis has no extreme")
        shape = [1 if a in axes else dim for a, dim in enumerate(x.shape) if keepdims or a not in axes]
        return broadcast_to(as_tensor(of_nothing or 0, x.dtype), shape)
    return emit(onnx_op, x, axes=axes, keepdims=int(keepdims))


@op
def sum(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Bool and narrow integers are summed as int32."""
    return _reduce("ReduceSum", widen(x), axis, keepdims, 0)


@op
def prod(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return _reduce("ReduceProd", widen(x), axis, keepdims, 1)


@op
def mean(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    # PopART holds the sum and the count in the tensor's dtype, which in float16 end at 65504.
    x = as_float(x)
    return cast(_reduce("ReduceMean", cast(x, FLOAT32), axis, keepdims, math.nan), x.dtype)


@op
def var(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The population variance."""
    x = as_float(x)
    wide = cast(x, FLOAT32)  # a square may be out of float16's range though the mean is not
    return cast(mean(square(wide - mean(wide, axis, keepdims=True)), axis, keepdims), x.dtype)


@op
def max(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return cast(_reduce("ReduceMax", widen(x), axis, keepdims), x.dtype)


@op
def min(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return cast(_reduce("ReduceMin", widen(x), axis, keepdims), x.dtype)


@op
def any(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return sum(cast(x, BOOL), axis, keepdims) > 0


@op
def all(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return ~any(~cast(x, BOOL), axis, keepdims)


@op
def logsumexp(x: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))) without overflow."""
    if not x.size:
        return log(sum(x, axis, keepdims))
    peak = detach(max(x, axis, keepdims=True))
    peak = where(isinf(peak), 0, peak)
    total = log(sum(exp(x - peak), axis, keepdims))
    return total + reshape(peak, total.shape)


def _arg(onnx_op: str, x: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    if axis is None:
        return reshape(_arg(onnx_op, reshape(x, [-1]), 0, False), [1] * x.ndim * keepdims)
    axis = normalize_axis(axis, x.ndim)
    if not x.shape[axis]:
        raise ShapeError("an empty axis has no extreme")
    return emit(onnx_op, widen(x), axis=axis, keepdims=int(keepdims))


@op
def argmax(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return _arg("ArgMax", x, axis, keepdims)


@op
def argmin(x: Tensor, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return _arg("ArgMin", x, axis, keepdims)


@op
def cumsum(x: Tensor, axis: int = -1, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Running sums along an axis. Bool and narrow integers are summed as int32."""
    x, axis = widen(x), normalize_axis(axis, x.ndim)
    length = x.shape[axis]

    def shifted(values: Tensor, by: int) -> Tensor:
        widths = [(0, 0)] * x.ndim
        widths[axis] = (0, by) if reverse else (by, 0)
        return pad(values, widths)[(slice(None),) * axis + (slice(by, None) if reverse else slice(length),)]

    total = shifted(x, 1) if exclusive else x
    # PopART's CumSum multiplies by a triangular matrix: floats only, and memory of the length squared. It shares
    # code between two of one shape whatever their axis and attributes (op/cumsum.cpp), so all have the same.
    if x.info.dtype.kind == "f" and length <= 256:
        turned = [axis] if reverse else []
        rows = swapaxes(flip(total, turned), axis, -1)
        summed = keeping_inf(lambda values: emit("CumSum", values, as_tensor(x.ndim - 1)), rows)
        return flip(swapaxes(summed, axis, -1), turned)
    for doubling in range((length - 1).bit_length()):
        total = total + shifted(total, 2**doubling)
    return total


@op
def topk(x: Tensor, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest values along an axis, best first, and their indices. NaN is the largest."""
    axis = normalize_axis(axis, x.ndim)
    if not 0 < k <= x.shape[axis]:
        raise ShapeError(f"k must be from 1 to {x.shape[axis]}, the size of axis {axis}, not {k}")
    # PopART takes two TopK that differ only in `largest` for the same op (op/topk.cpp), so the order is reversed.
    if largest:
        values, indices = emit_many("TopK", [widen(x), parameter([k])], 2, axis=axis)
        return cast(values, x.dtype), indices
    _, indices = emit_many("TopK", [_reverse_order(widen(detach(x))), parameter([k])], 2, axis=axis)
    return take_along_axis(x, indices, axis), indices


def _reverse_order(x: Tensor) -> Tensor:
    """Never out of range. NaN, which counts as the largest value, comes last."""
    dtype = x.info.dtype
    if dtype.kind == "f":
        return where(isnan(x), -math.inf, maximum(-x, np.finfo(dtype).min))
    return (-1 if dtype.kind == "i" else 2**32 - 1) - x
