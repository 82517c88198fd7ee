"""NonZero, Compress, Unique and Range, whose results have as many items as the data says."""

from typing import Any, Optional, Tuple

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.compiler.importer.bounded import sizes
from ipu.compiler.importer.bounded.arithmetic import dims_of
from ipu.compiler.importer.bounded.layout import reshaped
from ipu.compiler.importer.bounded.padded import Padded, as_padded, extreme, take
from ipu.compiler.importer.bounded.registry import Step, carrying, unsupported
from ipu.compiler.importer.bounded.sizes import MOST, Dim, Size, high_of
from ipu.compiler.importer.problems import Refusal
from ipu.compiler.importer.rules.indexing import compacted, coordinates, scatter_rows
from ipu.compiler.importer.rules.shapes import along, iota
from ipu.compiler.importer.values import Known, Value
from ipu.ir.inference import normalize_axis

_MOST_COLUMNS = 64  # of the rows that Unique compares, since it sorts once for each


def chosen_by(x: Padded) -> Tensor:
    return Padded(x.tensor if x.dtype == bool else x.tensor != 0, x.dims).filled(False)


def _places(step: Step, mask: Tensor) -> Tuple[Tensor, Dim]:
    room = step.bounds.enough(step.context, mask.size)
    count = bF.sum(mask)
    size = step.bounds.found(step.context, count if room == mask.size else bF.minimum(count, room), room, room)
    return compacted(mask, high_of(size))[0], size


@carrying("NonZero", always=True)
def nonzero(step: Step, x: Padded) -> Padded:
    def select() -> Padded:
        places, size = _places(step, chosen_by(x))
        return Padded(bF.stack(coordinates(places, x.tensor.shape or (1,))), [max(x.ndim, 1), size])

    return step.origins.once(("NonZero", x.tensor.ir, x.dims), select)  # exporters repeat it for each use of a mask


@carrying("Compress", always=True)
def compress(step: Step, x: Padded, condition: Padded, *, axis: Optional[int] = None) -> Padded:
    if isinstance(condition.origin, Known) and not x.open_axes:
        return as_padded(step.plain())
    x, axis = (reshaped(x, [sizes.product(x.dims)]), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    if not sizes.at_most(condition.dims[0], x.dims[axis]):
        is_past = iota(condition.tensor.size) >= sizes.read(x.dims[axis])
        step.forbid(bF.any(chosen_by(condition) & is_past), "its condition chooses an item past the last")
    key = ("Compress", condition.tensor.ir, condition.dims)
    places, size = step.origins.once(key, lambda: _places(step, chosen_by(condition)))
    return x.with_dim(axis, size, take(x.tensor, places, axis))


def _ascending(keys: Tensor) -> Tensor:
    return bF.topk(keys, len(keys), largest=False)[1]


@carrying("Unique", always=True)
def unique(step: Step, x: Padded, *, axis: Optional[int] = None, sorted: int = 1) -> Tuple[Padded, ...]:
    """The items, where each first stands, which item stands at each place, and how often each occurs."""
    x, axis = (reshaped(x, [sizes.product(x.dims)]), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    if set(x.open_axes) - {axis}:
        raise unsupported("another axis than its own")
    length, room = x.dims[axis], x.tensor.shape[axis]
    last = np.nan if x.dtype.kind == "f" else extreme(x.dtype, largest=True)
    rows = bF.moveaxis(x.filled(last), axis, 0).reshape([room, -1])
    if rows.shape[1] > _MOST_COLUMNS:
        raise Refusal(
            f"it compares items of over {_MOST_COLUMNS} numbers", "Cut the model here, and finish on the host."
        )
    rows, order = bF.cast(rows, "int32") if x.dtype == bool else rows, iota(room)
    for column in reversed(range(rows.shape[1])):  # each sort keeps equal keys in order
        order = order[_ascending(rows[:, column][order])]
    rows, real = rows[order], iota(room) < sizes.read(length)
    is_new = bF.concat([[True], *([bF.any(rows[1:] != rows[:-1], 1)] if room > 1 else [])]) & real
    groups = bF.cumsum(is_new) - 1
    first = order[compacted(is_new, room)[0]]
    counts = scatter_rows(bF.zeros([room + 1, 1], "int32"), bF.where(real, groups, room), _ones(room), "add")[:room, 0]
    inverse, count = _scattered(order, groups), bF.sum(is_new)
    if not sorted:
        turn = _ascending(bF.where(iota(room) < count, first, room))
        first, counts, inverse = first[turn], counts[turn], take(_scattered(turn, iota(room)), inverse, 0)
    size = step.length(sizes.measured(count, min(sizes.low_of(length), 1), room, step.context.label))
    items = x.with_dim(axis, size, x.tensor[along(axis, first)])
    return items, Padded(first, [size]), Padded(inverse, [length]), Padded(counts, [size])


def _ones(count: int) -> Tensor:
    return bF.ones([count, 1], "int32")


def _scattered(places: Tensor, values: Tensor) -> Tensor:
    return scatter_rows(bF.zeros([len(places), 1], "int32"), places, values[:, None], "none")[:, 0]


@carrying("Range", always=True, frugal=True)
def arange(step: Step, start: Value, limit: Value, delta: Value) -> Any:
    if all(isinstance(x, Known) for x in step.inputs):
        return step.ordinary(list(step.inputs))[0]
    first, stride = (as_padded(x).tensor.reshape([]) for x in (start, delta))
    if first.dtype.kind != "f" and isinstance(delta, Known):
        ends = [dims_of(step.origins, x, step.context.label, step.context.opset)[0] for x in (limit, start)]
        count = sizes.steps(sizes.subtract(*ends), delta.array.item())
    else:
        distance = bF.cast(as_padded(limit).tensor.reshape([]) - first, "float32")
        steps = bF.cast(bF.clip(bF.ceil(distance / bF.cast(stride, "float32")), 0, 2**30), "int32")
        count = Size(0, MOST, lambda: steps, site=step.context.label)
    count = step.bounds.by_place(step.length(count))
    return Padded(first + bF.cast(iota(high_of(count)), first.dtype) * stride, [count])
