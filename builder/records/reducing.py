"""Reductions, running sums, extremes and softmax."""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

import numpy as np

from ipu.builder.ops import elementwise as F
from ipu.builder.ops import reductions
from ipu.builder.ops.creation import zeros_like
from ipu.builder.ops.indexing import put_along_axis
from ipu.builder.ops.shapes import broadcast_to, normalize_axes, reshape
from ipu.builder.records import costs, ranges
from ipu.builder.records.common import (
    by_onnx,
    constant_input,
    divide_by_count,
    fixed,
    indicator,
    move_attributes,
    same_shape,
    saves_nothing,
    saves_result,
)
from ipu.builder.records.simulation import Translator, longs, unchanged
from ipu.builder.tensor import Tensor
from ipu.ir.dtypes import BOOL, INT32, Info
from ipu.ir.graph import Node
from ipu.ir.inference import normalize_axis, require
from ipu.ir.record import Flow, Need, Range, define


def _shape(node: Node, x: Info) -> list[Info]:
    """To PopART an empty list of axes means none, where to ONNX it means all."""
    require(x.dtype != BOOL, "needs numbers, so cast bool first")
    axes = {normalize_axis(axis, len(x.shape)) for axis in node.attrs.get("axes", range(len(x.shape)))}
    kept = [axis for axis in range(len(x.shape)) if node.attrs.get("keepdims", 1) or axis not in axes]
    return [Info(tuple(1 if axis in axes else x.shape[axis] for axis in kept), x.dtype)]


def _simulate(t: Translator, node: Node, x: str) -> str:
    axes, keepdims = node.attrs.get("axes"), node.attrs.get("keepdims", 1)
    if axes is None:
        return t(node.op, x, keepdims=keepdims)
    if not axes:  # each element is reduced by itself
        x, axes, keepdims = t("Unsqueeze", x, longs([0])), [0], 0
    if node.op == "ReduceSum":
        return t(node.op, x, longs(axes), keepdims=keepdims)
    return t(node.op, x, axes=axes, keepdims=keepdims)


def _reduced(node: Node, x: Tensor, axes: Any) -> tuple[list[int], list[int]]:
    """The axes that the node reduces, and x's shape with 1 for each."""
    axes = normalize_axes(axes(node, x.ndim), x.ndim)
    return axes, [1 if axis in axes else dim for axis, dim in enumerate(x.shape)]


def _listed(node: Node, rank: int) -> Any:
    return node.attrs.get("axes") or None


def _by_slope(slope: Callable[..., Any], over: Any = _listed) -> Callable[..., Tensor]:
    """`slope` gives dy/dx from x, y with its reduced axes kept, and those axes."""

    def gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
        axes, kept = _reduced(node, x, over)
        return broadcast_to(reshape(dy, kept) * slope(x, reshape(y, kept), axes), x.shape)

    return gradient


def _spread(mean: bool, over: Any = _listed) -> Callable[..., Tensor]:
    def gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
        share = divide_by_count(dy, x.size // y.size) if mean else dy
        return broadcast_to(reshape(share, _reduced(node, x, over)[1]), x.shape)

    return gradient


def _share_of_extreme(x: Tensor, y: Tensor, axes: list[int]) -> Tensor:
    wins = indicator(x == y, x)
    return wins / reductions.sum(wins, axes, keepdims=True)


def _product_of_others(x: Tensor, y: Tensor, axes: list[int]) -> Tensor:
    """y / x would fail at a zero."""
    zero = indicator(x == 0, x)
    other_zeros = reductions.sum(zero, axes, keepdims=True) - zero
    return F.where(other_zeros > 0, 0, reductions.prod(x + zero, axes, keepdims=True) / (x + zero))


def _terms(node: Node) -> float:
    return node.inputs[0].info.size / max(node.outputs[0].info.size, 1)


def _total(power: int) -> Callable[[Node, Sequence[Range]], Range]:
    def rule(node: Node, inputs: Sequence[Range]) -> Range:
        x, terms = inputs[0], _terms(node)
        counts_far = terms > ranges.INPUT
        return Range(x.size**power * terms, x.precise or counts_far, fragile=True, gain=terms)

    return rule


def _mean_range(node: Node, inputs: Sequence[Range]) -> Range:
    """PopART holds the sum and the count in the tensor's dtype (popx/op/reducemeanx.cpp)."""
    result = ranges.derived(inputs[0].size, inputs)
    if Range(max(result.size, 1) * _terms(node)).fits:
        return result
    return result._replace(precise=True, stays="the sum inside a mean may leave float16's range")


def _product(node: Node, x: Any) -> np.ndarray:
    return np.prod(np.asarray(x), tuple(node.attrs.get("axes", range(x.ndim))))


def reduction(name: str, range: Any, gradient: Any, **facts: Any) -> None:
    family = {"shape": _shape, "cost": costs.exchanging(), "simulate": _simulate}
    define("", name, range=range, gradient=gradient, **{**family, **facts})


reduction("ReduceSum", _total(1), _spread(mean=False), saves=saves_nothing)
reduction("ReduceMean", _mean_range, _spread(mean=True), saves=saves_nothing)
reduction("ReduceMax", ranges.same, _by_slope(_share_of_extreme))
reduction("ReduceMin", ranges.same, _by_slope(_share_of_extreme))
reduction("ReduceProd", ranges.unknown, _by_slope(_product_of_others), compute=_product, folded=True)
reduction("ReduceL1", _total(1), _by_slope(lambda x, y, axes: F.sign(x)))
reduction("ReduceL2", ranges.unknown, _by_slope(lambda x, y, axes: x / F.where(y == 0, 1, y)))
reduction("ReduceSumSquare", _total(2), _by_slope(lambda x, y, axes: 2 * x))
reduction("ReduceLogSum", ranges.logarithm, _by_slope(lambda x, y, axes: F.exp(-y)))
reduction("ReduceLogSumExp", ranges.unknown, _by_slope(lambda x, y, axes: F.exp(x - y)))


def _spatial(node: Node, rank: int) -> range:
    return range(2, rank)


_ONNX: dict[str, Any] = {"shape": by_onnx, "simulate": unchanged, "floats_only": True}
reduction("GlobalAveragePool", ranges.same, _spread(True, _spatial), saves=saves_nothing, **_ONNX)
reduction("GlobalMaxPool", ranges.same, _by_slope(_share_of_extreme, _spatial), **_ONNX)


def _with_indices(node: Node, *inputs: Info) -> list[Info]:
    *values, indices = by_onnx(node, *inputs)
    return [*values, Info(indices.shape, INT32)]


def _arg_extreme(t: Translator, node: Node, x: str) -> str:
    return t.cast(t(node.op, x, **node.own_attrs), INT32)


_ranking = ranges.needing(Need.DIGITS, ranges.same)  # probabilities near 0 or 1 would tie
reduction("ArgMax", _ranking, Flow.ZERO, shape=_with_indices, simulate=_arg_extreme, natural=True)
reduction("ArgMin", _ranking, Flow.ZERO, shape=_with_indices, simulate=_arg_extreme, natural=True)


def _topk_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor, k: Tensor) -> Tensor:
    return put_along_axis(zeros_like(x), Tensor(node.outputs[1]), dy, node.attrs.get("axis", -1))


def _topk(t: Translator, node: Node, x: str, k: str) -> list[str]:
    values, indices = t.many("TopK", [x, longs(constant_input(node, 1)).reshape(1)], 2, **node.own_attrs)
    return [values, t.cast(indices, INT32)]


def _upgrade_topk(node: Node) -> None:
    if "k" in node.attrs:
        node.attrs["k"] = [node.attrs["k"]]
        move_attributes(k=np.int64)(node)


reduction(
    "TopK",
    _ranking,
    _topk_gradient,
    shape=_with_indices,
    simulate=_topk,
    cost=costs.sorting,
    constant_inputs=(1,),
    narrowest=4,
    upgrade=_upgrade_topk,
)


def _cumsum_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor, axis: Tensor) -> Tensor:
    exclusive, reverse = node.attrs.get("exclusive", 0), node.attrs.get("reverse", 0)
    return reductions.cumsum(dy, fixed(axis).item(), exclusive=bool(exclusive), reverse=not reverse)


reduction(
    "CumSum",
    lambda node, inputs: Range(inputs[0].size, True, fragile=True, gain=1),
    _cumsum_gradient,
    shape=same_shape,
    cost=costs.exchanging(8),
    simulate=lambda t, node, x, axis: t("CumSum", x, longs(constant_input(node, 1)), **node.own_attrs),
    constant_inputs=(1,),
)


def _softmax_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    axes = range(node.attrs.get("axis", 1) % x.ndim, x.ndim)
    if node.op == "Softmax":
        return y * (dy - reductions.sum(dy * y, axes, keepdims=True))
    return dy - F.exp(y) * reductions.sum(dy, axes, keepdims=True)


def _softmax(t: Translator, node: Node, x: str) -> str:
    shape, axis = t.info(node).shape, node.attrs.get("axis", 1)
    if axis in (-1, len(shape) - 1):
        return t(node.op, x, axis=-1)
    return t.reshape(t(node.op, t.reshape(x, [math.prod(shape[:axis]), math.prod(shape[axis:])]), axis=-1), shape)


_SOFTMAX: dict[str, Any] = {**_ONNX, "simulate": _softmax, "cost": costs.exchanging(5), "saves": saves_result}
reduction("Softmax", ranges.shares, _softmax_gradient, **_SOFTMAX)
reduction("LogSoftmax", ranges.same, _softmax_gradient, **_SOFTMAX)
