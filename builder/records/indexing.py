"""Gathers and scatters. The device reads indices as unsigned, so a negative one is out of range."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ipu.builder.ops.creation import ones_like, zeros_like
from ipu.builder.ops.elementwise import cast, maximum, where
from ipu.builder.ops.indexing import gather, take_along_axis
from ipu.builder.ops.shapes import pad, reshape, stack
from ipu.builder.opsets import ScatterReduction, method
from ipu.builder.records import careful, costs, divisions, ranges
from ipu.builder.records.common import along, by_onnx, common_dtype, constant_input, scatter_sum
from ipu.builder.records.kernels import longs
from ipu.builder.records.simulation import Machine, Translator, carrier
from ipu.builder.tensor import Tensor, as_tensor, emit
from ipu.errors import ShapeError
from ipu.ir.dtypes import Info
from ipu.ir.graph import GRAPHCORE, Node
from ipu.ir.inference import normalize_axis, require
from ipu.ir.record import define

_SMALL_TABLE, _MOST_READERS = 2**20, 9
_MANY_ELEMENTS = 2**16


def _gather_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor, indices: Tensor) -> Tensor:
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


def _gather(t: Translator, node: Node, x: str, indices: str) -> str:
    axis = node.attrs.get("axis", 0)
    return t("Gather", t.shared(node, 0), t.indices(node, 1, t.info(node).shape[axis] - 1), axis=axis)


def _take(node: Node, x: Any, indices: Any) -> Any:
    axis, places = node.attrs.get("axis", 0) % x.ndim, np.asarray(indices)
    if places.size == 1 and 0 <= places.item() < x.shape[axis]:  # a slice, which leaves a weight unread
        return x[(slice(None),) * axis + (slice(places.item(), places.item() + 1),)]
    inside = not places.size or -x.shape[axis] <= places.min() <= places.max() < x.shape[axis]
    if not inside:
        raise ShapeError(f"{node}: an index is out of range for an axis of size {x.shape[axis]}")
    return np.take(np.asarray(x), places, axis)


define(
    "",
    "Gather",
    shape=by_onnx,
    gradient=_gather_gradient,
    cost=costs.gather,
    has_proportion=True,
    range=ranges.same,
    simulate=_gather,
    compute=_take,
    folded=True,
    exact=True,
    saves=lambda node: node.inputs[1:],
    sparse_gradient=True,
    divisions=divisions.gather,
)


def _scatter_shape(node: Node, x: Info, indices: Info, values: Info) -> list[Info]:
    normalize_axis(node.attrs.get("axis", 0), len(x.shape))
    require(len(indices.shape) == len(values.shape) == len(x.shape), "needs three tensors of one rank")
    enough = all(np.less_equal(indices.shape, values.shape))
    require(indices.dtype.kind in "iu" and enough, "needs integer indices, and a value for each")
    return [Info(x.shape, common_dtype(x, values))]


def _scatter_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor, indices: Tensor, values: Tensor) -> Any:
    axis = node.attrs.get("axis", 0) % x.ndim
    kept = emit("ScatterElements", dy, indices, zeros_like(values), axis=axis)
    reached = dy[tuple(slice(None if other == axis else dim) for other, dim in enumerate(indices.shape))]
    return kept, None, take_along_axis(reached, indices, axis)


def _scatter(t: Translator, node: Node, x: str, indices: str, values: str) -> str:
    shape = t.info(node, 1).shape
    if t.info(node, 2).shape != shape:  # as in torch, values beyond the indices are left out
        values = t("Slice", values, longs([0] * len(shape)), longs(shape))
    axis = node.attrs.get("axis", 0)
    return t("ScatterElements", x, t.indices(node, 1, t.info(node).shape[axis] - 1), values, axis=axis)


for name in ("Scatter", "ScatterElements"):
    define(
        "",
        name,
        shape=_scatter_shape,
        gradient=_scatter_gradient,
        cost=costs.scatter,
        has_proportion=True,
        range=ranges.same,
        simulate=_scatter,
    )


def scatter_index_shape(node: Node, values: Info, indices: Info) -> tuple[int, ...]:
    """A ScatterReduce's indices at the rank of its values. A vector, or one for each group, lies along the axis."""
    rank, groups = len(values.shape), int(node.attrs.get("group_size", 1) > 1)
    before = normalize_axis(node.attrs.get("axis", -1), rank) - groups if len(indices.shape) == groups + 1 else 0
    shape = (*indices.shape[:groups], *[1] * before, *indices.shape[groups:])
    require(len(shape) <= rank, "the indices have more dimensions than the values")
    return shape + (1,) * (rank - len(shape))


def _scatter_reduce_shape(node: Node, values: Info, indices: Info, *initial: Info) -> list[Info]:
    places, axis = (
        scatter_index_shape(node, values, indices),
        normalize_axis(node.attrs.get("axis", -1), len(values.shape)),
    )
    require(node.attrs["axis_size"] > 0, "axis_size must be above 0")
    shape = list(places)
    if node.attrs.get("enable_index_broadcast", 1):
        shape = list(values.shape)
        along = places[axis] == shape[axis] and indices.size == shape[axis] * node.attrs.get("group_size", 1)
        require(places == values.shape or along, "the indices must be shaped like the values, or lie along the axis")
    shape[axis] = node.attrs["axis_size"]
    return list(initial) or [Info(tuple(shape), values.dtype)]


def _scatter_reduce_gradient(
    node: Node, dy: Tensor, y: Tensor, given: Tensor, places: Tensor, start: Any = None
) -> Any:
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
        count, rest = combined(zero, first_zero), dy * combined(values + zero, first + first_zero, "mul")
        dvalues = where(taken(count) > zero, 0, taken(rest) / (values + zero))
        dstart = where(count > first_zero, 0, rest / (first + first_zero))
    else:
        dvalues, dstart = taken(dy), dy if reduction == "sum" else combined(zeros_like(values), dy, reduction)
    return pad(dvalues, [(0, whole - used) for whole, used in zip(given.shape, values.shape)]), None, dstart


def _scatter_reduce(t: Translator, node: Node, values: str, indices: str, *initial: str) -> str:
    reduction = node.attrs.get("reduction", "sum").lower().replace("sum", "add")
    (shape, dtype), axis = t.info(node), node.attrs.get("axis", -1)
    places = scatter_index_shape(node, t.info(node), t.info(node, 1))
    indices = t.reshape(t.indices(node, 1, t.result(node).shape[axis] - 1), places)
    if places != shape and node.attrs.get("enable_index_broadcast", 1):
        indices = t("Expand", indices, longs(shape))
    elif places != shape:
        values = t("Slice", values, longs([0] * len(shape)), longs(places))
    extreme = reduction in ("max", "min")
    start = (
        initial[0]
        if initial
        else t("Expand", np.full(1, reduction == "mul", carrier(dtype)), longs(t.result(node).shape))
    )
    if extreme and not initial:  # a place that gets no value is 0, and any other starts from one of its own
        start = t("ScatterElements", start, indices, values, axis=axis)
    guard = careful.scattered_extreme(axis) if extreme and dtype.kind == "f" else None
    y = t("ScatterElements", start, indices, values, axis=axis, reduction=reduction, guard=guard)

    def finite() -> str:
        zeros = [t("Sub", x, x) for x in (start, values)]
        return t.is_finite(t("ScatterElements", zeros[0], indices, zeros[1], axis=axis, reduction="add"))

    return t.unbounded(node, y, finite) if reduction == "mul" else y


def _sum_rows(node: Node, machine: Machine) -> Any:
    """A large sum of whole rows, as a sparse matrix product.

    ONNX Runtime's ScatterElements goes element by element, and its ScatterND races on a repeated index.
    """
    (shape, dtype), values, indices = node.outputs[0].info, node.inputs[0].info, node.inputs[1].info
    plain = [node.attrs.get(key) for key in ("axis", "reduction", "group_size")] == [0, "sum", 1] and not node.inputs[
        2:
    ]
    if not (plain and dtype.kind == "f" and values.size >= _MANY_ELEMENTS and indices.size == values.shape[0]):
        return None
    from scipy.sparse import csc_matrix

    def run(inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        rows = inputs[1].reshape(-1)
        if not 0 <= rows.min() <= rows.max() < shape[0]:
            raise IndexError(f"{node} was given an index outside 0 to {shape[0] - 1}")
        picks = csc_matrix((np.ones(len(rows), np.float32), rows, np.arange(len(rows) + 1)), (shape[0], len(rows)))
        sums = picks @ inputs[0].reshape(len(rows), -1).astype(np.float32, copy=False)
        return [machine.overflows.rounded(sums.reshape(shape), dtype, node)]

    return run


_SCATTER: dict[str, Any] = {"axis": -1, "reduction": ScatterReduction.Sum}
define(
    GRAPHCORE,
    "ScatterReduce",
    shape=_scatter_reduce_shape,
    gradient=_scatter_reduce_gradient,
    cost=costs.scatter,
    has_proportion=True,
    range=ranges.unknown,
    simulate=_scatter_reduce,
    host=_sum_rows,
    methods={
        "scatterreduce": method("axis_size", **_SCATTER, enable_index_broadcast=1),
        "groupedscatterreduce": method("axis_size", **_SCATTER, group_size=1, enable_index_broadcast=1),
    },
)


def _one_hot_shape(node: Node, indices: Info, depth: Info, values: Info) -> list[Info]:
    shape = list(indices.shape)
    shape.insert(normalize_axis(node.attrs.get("axis", -1), len(shape) + 1), int(constant_input(node, 1).item()))
    return [Info(tuple(shape), values.dtype)]


def _one_hot_gradient(node: Node, dy: Tensor, y: Tensor, indices: Tensor, depth: Tensor, values: Tensor) -> Any:
    hot = emit("OneHot", indices, depth, as_tensor([0, 1], dy.dtype), **node.own_attrs)
    return None, None, stack([where(hot == value, dy, 0).sum() for value in (0, 1)])


def _one_hot(t: Translator, node: Node, indices: str, depth: str, values: str) -> str:
    shape = t.result(node).shape
    axis = node.attrs.get("axis", -1) % len(shape)
    classes = np.arange(shape[axis]).reshape([-1] + [1] * (len(shape) - axis - 1))
    hot = t("Equal", t("Unsqueeze", t.cast(indices, np.int64), longs([axis])), longs(classes))
    return t("Gather", values, t.cast(hot, np.int64))


define(
    "",
    "OneHot",
    shape=_one_hot_shape,
    gradient=_one_hot_gradient,
    cost=costs.exchanging(),
    range=ranges.same,
    simulate=_one_hot,
    constant_inputs=(1,),
)
