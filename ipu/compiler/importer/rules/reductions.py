"""Reductions, running totals, extremes and softmax."""

import math
from typing import Callable, Dict, Optional, Tuple

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.builder.ops.elementwise import arithmetic, widen
from ipu.compiler.importer.registry import Context, Ints, lowering
from ipu.compiler.importer.rules.shapes import along, flatten
from ipu.ir.inference import normalize_axis


def _mean(x: Tensor, axes: Ints, keep: bool) -> Tensor:
    if x.dtype.kind == "f":
        return bF.mean(x, axes, keep)
    return arithmetic("Div", bF.sum(x, axes, keep), math.prod(x.shape[axis] for axis in axes))


_REDUCTIONS: Dict[str, Callable[[Tensor, Ints, bool], Tensor]] = {
    "ReduceSum": bF.sum,
    "ReduceProd": bF.prod,
    "ReduceMax": lambda x, *over: (bF.any if x.dtype == bool else bF.max)(x, *over),
    "ReduceMin": lambda x, *over: (bF.all if x.dtype == bool else bF.min)(x, *over),
    "ReduceMean": _mean,
    "ReduceL1": lambda x, *over: bF.sum(bF.abs(x), *over),
    "ReduceL2": lambda x, *over: bF.sqrt(bF.sum(bF.square(bF.cast(x)), *over)),
    "ReduceSumSquare": lambda x, *over: bF.sum(bF.square(x), *over),
    "ReduceLogSum": lambda x, *over: bF.log(bF.sum(bF.cast(x), *over)),
    "ReduceLogSumExp": lambda x, *over: bF.logsumexp(bF.cast(x), *over),
}


@lowering(" ".join(_REDUCTIONS))
def reduce(
    x: Tensor, axes: Optional[Ints] = None, *, context: Context, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    axes = axes or ([] if noop_with_empty_axes else list(range(x.ndim)))
    if context.node.op in ("ReduceMax", "ReduceMin") and x.dtype.kind == "f" and not x.size:
        return bF.full(
            bF.sum(x, axes, bool(keepdims)).shape, math.inf if "Min" in context.node.op else -math.inf, x.dtype
        )
    return bF.cast(_REDUCTIONS[context.node.op](x, axes, bool(keepdims)), x.dtype)


@lowering("ArgMax ArgMin")
def arg_extreme(x: Tensor, *, context: Context, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    find = bF.argmax if context.node.op == "ArgMax" else bF.argmin
    if select_last_index:
        return x.shape[axis] - 1 - find(bF.flip(x, axis), axis, bool(keepdims))
    return find(x, axis, bool(keepdims))


@lowering("TopK")
def top_k(x: Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Tuple[Tensor, Tensor]:
    if not k:
        nothing = x[along(normalize_axis(axis, x.ndim), slice(0))]
        return nothing, bF.cast(nothing, "int32")
    return bF.topk(x, k, axis, largest=bool(largest))


@lowering("CumSum")
def cumulative_sum(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return bF.cast(bF.cumsum(x, axis, exclusive=bool(exclusive), reverse=bool(reverse)), x.dtype)


@lowering("CumProd")
def cumulative_product(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    total = bF.moveaxis(widen(bF.flip(x, axis) if reverse else x), axis, 0)

    def shifted(values: Tensor, by: int) -> Tensor:
        return bF.concat([bF.ones([by, *values.shape[1:]], values.dtype), values[:-by]])

    total = shifted(total, 1) if exclusive else total
    for doubling in range((len(total) - 1).bit_length()):
        total = total * shifted(total, 2**doubling)
    total = bF.cast(bF.moveaxis(total, 0, axis), x.dtype)
    return bF.flip(total, axis) if reverse else total


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return bF.moveaxis(bF.one_hot(bF.argmax(x, axis), x.shape[axis], x.dtype), -1, axis)


_OVER_AN_AXIS = {"Softmax": bF.softmax, "LogSoftmax": bF.log_softmax, "Hardmax": _hardmax}


@lowering(" ".join(_OVER_AN_AXIS))
def softmax(x: Tensor, *, context: Context, axis: Optional[int] = None) -> Tensor:
    function = _OVER_AN_AXIS[context.node.op]
    if context.opset < 13:  # these work over `axis` and every axis after it
        axis = normalize_axis(1 if axis is None else axis, x.ndim)
        if axis < x.ndim - 1:
            return function(flatten(x, axis=axis), 1).reshape(x.shape)
    return function(x, -1 if axis is None else axis)
