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
from ipu.builder.records import careful, costs, ranges
from ipu.builder.records.common import (
    axes_from,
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
from ipu.builder.records.kernels import floats, longs
from ipu.builder.records.simulation import Machine, Translator, carrier, unchanged
from ipu.builder.tensor import Tensor
from ipu.ir.dtypes import BOOL, INT32, Info
from ipu.ir.graph import Node
from ipu.ir.inference import normalize_axis, require
from ipu.ir.record import Flow, Need, Range, define

_EXACT_TERMS = 2**21  # float64 holds the sum of this many integers of 32 bits


def reduced_shape(node: Node, x: Info) -> list[Info]:
    """To PopART an empty list of axes means none, where to ONNX it means all."""
    require(x.dtype != BOOL, "needs numbers, so cast bool first")
    axes = {normalize_axis(axis, len(x.shape)) for axis in node.attrs.get("axes", range(len(x.shape)))}
    kept = [axis for axis in range(len(x.shape)) if node.attrs.get("keepdims", 1) or axis not in axes]
    return [Info(tuple(1 if axis in axes else x.shape[axis] for axis in kept), x.dtype)]


def _axes(node: Node) -> tuple[int, ...]:
    return tuple(node.attrs.get("axes", range(len(node.inputs[0].info.shape))))


def _over_axes(t: Translator, node: Node, op: str, x: str, **options: Any) -> str:
    axes, keepdims = _axes(node), options.pop("keepdims", node.attrs.get("keepdims", 1))
    if not axes:  # each element is reduced by itself
        x, axes, keepdims = t("Unsqueeze", x, longs([0])), (0,), 0
    axes = tuple(axis % max(len(t.info(node).shape), 1) for axis in axes)
    if op == "ReduceSum":
        return t(op, x, longs(axes), keepdims=keepdims)
    return t(op, x, axes=axes, keepdims=keepdims, **options)


def _simulate(t: Translator, node: Node, x: str) -> str:
    return _over_axes(t, node, node.op, x)


def _sum(t: Translator, node: Node, x: str) -> str:
    """ONNX Runtime sums integers in float64 and saturates them, so they get room and are then cut."""
    dtype = carrier(t.info(node).dtype)
    return _simulate(t, node, x) if dtype.kind == "f" else t.cast(_simulate(t, node, t.cast(x, np.int64)), dtype)


def _extreme(sign: int) -> Callable[..., str]:
    def simulate(t: Translator, node: Node, x: str) -> str:
        dtype = carrier(t.info(node).dtype)
        if dtype == np.int64:  # whose kernels may compare only the lower halves, as if they were signed
            return t.cast(_simulate(t, node, t.cast(x, np.float64)), dtype)
        return _over_axes(t, node, node.op, x, guard=careful.extreme(sign) if dtype.kind == "f" else None)

    return simulate


def _multiply(t: Translator, node: Node, x: str) -> str:
    def finite() -> str:
        return t("Equal", _over_axes(t, node, "ReduceSum", t("Sub", x, x)), floats(0))

    return t.unbounded(node, _simulate(t, node, x), finite)


def _log_sum_exp(t: Translator, node: Node, x: str) -> str:
    peak = _over_axes(t, node, "ReduceMax", x, keepdims=1, guard=careful.extreme(1))
    peak = t("Where", t.is_finite(peak), peak, floats(0))
    total = _over_axes(t, node, "ReduceSum", t("Exp", t("Sub", x, peak)))
    return t("Add", t("Log", total), t.reshape(peak, t.result(node).shape))


def _wrapping(combine: np.ufunc, each: Any = np.asarray, from_terms: int = 0) -> Callable[[Node, Machine], Any]:
    """The `host` rule of a reduction of integers, which wraps around."""

    def host(node: Node, machine: Machine) -> Any:
        shape, dtype = node.outputs[0].info
        if dtype.kind == "f" or _terms(node) < from_terms:
            return None
        return lambda inputs: [np.asarray(combine.reduce(each(inputs[0]), _axes(node), dtype)).reshape(shape)]

    return host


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


def _to_extremes(over: Any = _listed) -> Callable[..., Tensor]:
    """Values that tie share the gradient."""

    def gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
        axes, kept = _reduced(node, x, over)
        wins = x == reshape(y, kept)
        return F.where(wins, reshape(dy, kept) / reductions.sum(indicator(wins, x), axes, keepdims=True), 0)

    return gradient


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
    return np.prod(np.asarray(x), _axes(node))


def reduction(name: str, range: Any, gradient: Any, **facts: Any) -> None:
    family = {"shape": reduced_shape, "cost": costs.reduction, "simulate": _simulate}
    define("", name, range=range, gradient=gradient, **{**family, **facts})


reduction(
    "ReduceSum",
    _total(1),
    _spread(mean=False),
    saves=saves_nothing,
    simulate=_sum,
    host=_wrapping(np.add, from_terms=_EXACT_TERMS),
)
reduction("ReduceMean", _mean_range, _spread(mean=True), saves=saves_nothing)
reduction("ReduceMax", ranges.same, _to_extremes(), simulate=_extreme(1))
reduction("ReduceMin", ranges.same, _to_extremes(), simulate=_extreme(-1))
reduction(
    "ReduceProd",
    ranges.unknown,
    _by_slope(_product_of_others),
    simulate=_multiply,
    host=_wrapping(np.multiply),
    compute=_product,
    folded=True,
)
reduction("ReduceL1", _total(1), _by_slope(lambda x, y, axes: F.sign(x)), host=_wrapping(np.add, np.abs))
reduction("ReduceL2", ranges.unknown, _by_slope(lambda x, y, axes: x / F.where(y == 0, 1, y)))
reduction("ReduceSumSquare", _total(2), _by_slope(lambda x, y, axes: 2 * x), host=_wrapping(np.add, np.square))
reduction("ReduceLogSum", ranges.logarithm, _by_slope(lambda x, y, axes: F.exp(-y)))
reduction("ReduceLogSumExp", ranges.unknown, _by_slope(lambda x, y, axes: F.exp(x - y)), simulate=_log_sum_exp)


def _spatial(node: Node, rank: int) -> range:
    return range(2, rank)


_ONNX: dict[str, Any] = {"shape": by_onnx, "simulate": unchanged, "floats_only": True}
reduction("GlobalAveragePool", ranges.same, _spread(True, _spatial), saves=saves_nothing, **_ONNX)
reduction(
    "GlobalMaxPool",
    ranges.same,
    _to_extremes(_spatial),
    **{**_ONNX, "simulate": lambda t, node, x: t(node.op, x, guard=careful.extreme(1))},
)


def _with_indices(node: Node, *inputs: Info) -> list[Info]:
    *values, indices = by_onnx(node, *inputs)
    return [*values, Info(indices.shape, INT32)]


def _arg_extreme(t: Translator, node: Node, x: str) -> str:
    dtype, axis = carrier(t.info(node).dtype), node.attrs.get("axis", 0) % len(t.info(node).shape)
    guard = careful.position(1 if node.op == "ArgMax" else -1) if dtype.kind == "f" else None
    x = t.cast(x, np.float64) if dtype == np.int64 else x  # for which an older ONNX Runtime has no kernel
    return t.cast(t(node.op, x, guard=guard, **{**node.own_attrs, "axis": axis}), INT32)


_ranking = ranges.needing(Need.DIGITS, ranges.same)  # probabilities near 0 or 1 would tie
reduction("ArgMax", _ranking, Flow.ZERO, shape=_with_indices, simulate=_arg_extreme, natural=True)
reduction("ArgMin", _ranking, Flow.ZERO, shape=_with_indices, simulate=_arg_extreme, natural=True)


def _topk_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor, k: Tensor) -> Tensor:
    return put_along_axis(zeros_like(x), Tensor(node.outputs[1]), dy, node.attrs.get("axis", -1))


def _topk(t: Translator, node: Node, x: str, k: str) -> list[str]:
    guard = careful.top(node.attrs.get("axis", -1)) if node.inputs[0].is_float else None
    values, indices = t.many("TopK", [x, longs(constant_input(node, 1)).reshape(1)], 2, guard=guard, **node.own_attrs)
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
    has_proportion=True,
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
    cost=costs.running_sum,
    along=lambda node: constant_input(node, 1).ravel().tolist(),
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


def _softmax_rows(node: Node) -> int:
    return math.prod(node.inputs[0].info.shape[: node.attrs.get("axis", 1)])


_SOFTMAX: dict[str, Any] = {
    **_ONNX,
    "simulate": _softmax,
    "along": lambda node: axes_from(node, node.attrs.get("axis", 1)),
    "cost": costs.normalising(_softmax_rows, 2),
    "saves": saves_result,
}
reduction("Softmax", ranges.shares, _softmax_gradient, **_SOFTMAX)
reduction("LogSoftmax", ranges.same, _softmax_gradient, **_SOFTMAX)
