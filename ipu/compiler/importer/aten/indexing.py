"""Gathers, scatters and embeddings."""

from __future__ import annotations

import math
from typing import Any, Optional, Sequence

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.builder.ops.elementwise import widen
from ipu.builder.ops.indexing import wrap_indices
from ipu.compiler.importer.aten.registry import array_of, as_type, aten, ranked
from ipu.compiler.importer.rules import indexing as onnx
from ipu.compiler.importer.rules.elementwise import where
from ipu.compiler.importer.rules.shapes import along, on_axis
from ipu.ir.dtypes import BOOL, Info

Indices = Sequence[Optional[Tensor]]
_REDUCTIONS = {"sum": "add", "add": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}

aten("index_select")(lambda x, axis, indices: bF.gather(ranked(x), indices, axis))
aten("gather")(lambda x, axis, indices: onnx.gather_elements(ranked(x), ranked(indices), axis=axis))
aten("take")(lambda x, indices: bF.gather(x.reshape([-1]), indices))


@aten("one_hot")
def one_hot(indices: Tensor, depth: int, *, out: Info) -> Tensor:
    return bF.one_hot(indices, out.shape[-1], out.dtype)


@aten("embedding")
def embedding(table: Tensor, ids: Tensor, padding: int, by_frequency: bool, sparse: bool) -> Tensor:
    """The options change only the gradient."""
    rows = bF.embedding(table, ids)
    if by_frequency:
        counts = bF.cast(bF.sum(ids[..., None] == ids.reshape([-1]), -1, keepdims=True), rows.dtype)
        rows = bF.detach(rows) + (rows - bF.detach(rows)) / counts
    return rows if padding < 0 else bF.where((ids == padding)[..., None], bF.detach(rows), rows)


@aten("embedding_renorm")
def renormalised(table: Tensor, ids: Tensor, limit: float, order: float) -> Tensor:
    ids = ids.reshape([-1])
    rows = bF.embedding(table, ids)
    norms = bF.max(abs(rows), 1, True) if math.isinf(order) else bF.sum(abs(rows) ** order, 1, True) ** (1 / order)
    return onnx.scatter_rows(table, ids, bF.where(norms > limit, rows * (limit / (norms + 1e-7)), rows), "none")


@aten("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    has_last_offset: bool,
    padding: int,
    *,
    out: Info,
) -> Tensor:
    """`mode` counts sum, mean and max. What belongs to no bag goes to a spare one."""
    count, rows = out.shape[0], embedding(table, ids, padding, by_frequency, sparse)
    bags = bF.where(ids == padding, count, bF.sum(bF.arange(len(ids))[:, None] >= offsets.cast("int32"), 1) - 1)
    sizes = onnx.scatter_rows(bF.zeros([count + 1, 1], out.dtype), bags, bF.ones([len(ids), 1], out.dtype), "add")
    start = bF.full([count + 1, out.shape[1]], -math.inf if mode == 2 else 0, out.dtype)
    y = onnx.scatter_rows(
        start, bags, rows if weights is None else rows * weights[:, None], ("add", "add", "max")[mode]
    )
    return (y, y / bF.maximum(sizes, 1), bF.where(sizes > 0, y, 0))[mode][:count]


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.info.dtype in (BOOL, np.uint8)


def _without_masks(indices: Indices) -> list[Any]:
    """Constant masks as coordinates. The walk has replaced any other."""
    found: list[Any] = []
    for index in indices:
        found += map(bF.constant, np.nonzero(array_of(index))) if is_mask(index) else [index]  # type: ignore[arg-type]
    return found


@aten("index.Tensor _unsafe_index")
def index(x: Tensor, indices: Indices) -> Tensor:
    return x[tuple(slice(None) if item is None else item for item in _without_masks(indices))]


@aten("index_put _unsafe_index_put _index_put_impl")
def index_put(
    x: Tensor, indices: Indices, values: Tensor, accumulate: bool, unsafe: bool = False, *, valid: Tensor | None = None
) -> Tensor:
    """`valid` marks the indices that count, if some only pad them."""
    values = as_type(values, x.info.dtype)
    given = [(axis, item) for axis, item in enumerate(indices) if item is not None]
    if len(given) == 1 and is_mask(given[0][1]) and array_of(given[0][1]) is None:
        axis, mask = given[0]  # every chosen element gets the same values
        mask = as_type(mask, BOOL).reshape([*mask.shape, *[1] * (x.ndim - axis - mask.ndim)])
        if (after := x.ndim - axis - given[0][1].ndim) < values.ndim:
            values = values.reshape(
                [*values.shape[: -after - 1], *[1] * given[0][1].ndim, *values.shape[-after:][:after]]
            )
        return where(mask, as_type(widen(x) + widen(values), x.info.dtype) if accumulate else values, x)
    chosen = {
        axis: wrap_indices(item, x.shape[axis]) for axis, item in enumerate(_without_masks(indices)) if item is not None
    }
    axes, others = list(chosen), [axis for axis in range(x.ndim) if axis not in chosen]
    rows: Any = 0
    for axis, item in chosen.items():
        rows = item if axis == axes[0] else rows * x.shape[axis] + item
    if not rows.size:
        return x
    # The indices' own axes take the place of those that they index if these are neighbours, and else come first.
    first, rest = axes[0] if axes[-1] - axes[0] < len(axes) else 0, [x.shape[axis] for axis in others]
    shape = [*rest[:first], *rows.shape, *rest[first:]]
    values = bF.broadcast_to(values.reshape(values.shape[max(values.ndim - len(shape), 0) :]), shape)
    values = values.transpose([*range(first, first + rows.ndim), *range(first), *range(first + rows.ndim, len(shape))])
    moved = x.transpose(axes + others)
    table = moved.reshape([-1, math.prod(rest)])
    length = len(table)
    if valid is not None:
        rows, table = bF.where(valid, rows, length), bF.pad(table, [(0, 1), (0, 0)])
    table = onnx.scatter_rows(table, rows, values.reshape([rows.size, -1]), "add" if accumulate else "none")
    return table[:length].reshape(moved.shape).transpose(np.argsort(axes + others).tolist())


@aten("put")
def put(x: Tensor, indices: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    return index_put(x.reshape([-1]), [indices.reshape([-1])], values.reshape([-1]), accumulate)


@aten("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(
    x: Tensor, axis: int, indices: Tensor, values: Any, *, reduce: str | None = None, valid: Tensor | None = None
) -> Tensor:
    x, indices = ranked(x), ranked(indices)
    if not indices.size:
        return x
    if valid is not None:  # the padding goes to a spare row
        longer = bF.concat([x, x[along(axis % x.ndim, slice(1))]], axis)
        longer = scatter(longer, axis, bF.where(valid, indices, x.shape[axis]), values, reduce=reduce)
        return longer[along(axis % x.ndim, slice(-1))]
    values = as_type(values, x.info.dtype)
    values = values[tuple(map(slice, indices.shape))] if values.ndim else bF.broadcast_to(values, indices.shape)
    return onnx.scatter_elements(x, indices, values, axis=axis, reduction=_REDUCTIONS[reduce] if reduce else "none")


@aten("scatter_add")
def scatter_add(x: Tensor, axis: int, indices: Tensor, values: Tensor, *, valid: Tensor | None = None) -> Tensor:
    return scatter(x, axis, indices, values, reduce="add", valid=valid)


@aten("scatter_reduce")
def scatter_reduce(x: Tensor, axis: int, indices: Tensor, values: Tensor, how: str, *, include_self: bool) -> Tensor:
    x = widen(x)
    limit = math.inf if x.dtype.kind == "f" else 2**31 - 1
    neutral = {"prod": 1, "amax": -limit, "amin": limit}.get(how, 0)
    start = x if include_self else scatter(x, axis, indices, neutral)
    if how != "mean":
        return scatter(start, axis, indices, values, reduce=how)
    counts = bF.maximum(scatter(bF.full(x.shape, int(include_self), x.dtype), axis, indices, 1, reduce="add"), 1)
    total = scatter(start, axis, indices, values, reduce="add")
    return total / counts if x.dtype.kind == "f" else total // counts


@aten("index_reduce")
def index_reduce(x: Tensor, axis: int, indices: Tensor, values: Tensor, how: str, *, include_self: bool) -> Tensor:
    x, values = ranked(x), ranked(values)
    spread = bF.broadcast_to(on_axis(indices, axis % x.ndim, x.ndim), values.shape)  # type: ignore[arg-type]
    return scatter_reduce(x, axis, spread, values, how, include_self=include_self)


@aten("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    shape = np.broadcast_shapes(x.shape, mask.shape)
    mask = bF.broadcast_to(mask, shape)
    places = bF.clip(bF.cumsum(mask.reshape([-1])) - 1, 0, source.size - 1)
    return where(mask, bF.gather(source.reshape([-1]), places.reshape(shape)), x) if source.size else x
