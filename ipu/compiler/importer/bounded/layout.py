"""Shapes, and ops that move elements. A gather closes any gap that padding would leave between real ones."""

import itertools
import math
from typing import Any, List, Optional, Sequence, Tuple

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.builder.ops.shapes import normalize_axes
from ipu.compiler.importer.bounded import sizes
from ipu.compiler.importer.bounded.padded import Padded, as_padded, resized, sizes_value, take
from ipu.compiler.importer.bounded.registry import Dims, Step, broadcast_dims, carrying, stretched, unsupported
from ipu.compiler.importer.bounded.sizes import MOST, Dim, Size, high_of, read
from ipu.compiler.importer.problems import DependsOnData
from ipu.compiler.importer.registry import Ints
from ipu.compiler.importer.rules.elementwise import where
from ipu.compiler.importer.rules.shapes import along, iota, on_axis
from ipu.compiler.importer.values import Known, Value
from ipu.ir.inference import normalize_axis


def _room(dims: Sequence[Dim]) -> List[int]:
    return list(map(high_of, dims))


@carrying("Shape", frugal=True)
def shape(step: Step, x: Value, *, start: int = 0, end: Optional[int] = None) -> Any:
    return sizes_value(list(getattr(x, "dims", None) or x.shape)[start:end])  # type: ignore[union-attr]


@carrying("Size", frugal=True)
def size(step: Step, x: Value) -> Any:
    return sizes_value(sizes.product(getattr(x, "dims", None) or x.shape))  # type: ignore[union-attr]


@carrying("ConstantOfShape", frugal=True)
def constant_of_shape(step: Step, dims: Dims, *, value: Optional[np.ndarray] = None) -> Padded:
    dims = list(map(step.length, dims))
    fill = Known(np.asarray(np.float32(0) if value is None else value).reshape(()))
    return Padded(bF.broadcast_to(fill.tensor(), _room(dims)), dims)


def expanded(step: Step, x: Padded, wanted: Sequence[Dim]) -> Padded:
    dims = broadcast_dims(step, [x.dims, wanted])
    return Padded(bF.broadcast_to(stretched(x, dims).tensor, _room(dims)), dims)


@carrying("Expand")
def expand(step: Step, x: Padded, dims: Dims) -> Padded:
    return expanded(step, x, list(map(step.length, dims)))


@carrying("Tile")
def tile(step: Step, x: Padded, repeats: Dims) -> Padded:
    repeats = list(map(step.length, repeats))
    for axis, count in enumerate(repeats):
        before, after = x.dims[:axis], x.dims[axis + 1 :]
        copies = expanded(step, unsqueeze(step, x, [axis]), [*before, count, x.dims[axis], *after])
        x = reshaped(copies, [*before, sizes.multiply(count, x.dims[axis]), *after])
    return x


@carrying("Transpose")
def transpose(step: Step, x: Padded, *, perm: Optional[Ints] = None) -> Padded:
    return Padded(step.plain(), [x.dims[axis] for axis in perm or reversed(range(x.ndim))])


@carrying("Unsqueeze")
def unsqueeze(step: Step, x: Padded, axes: Ints) -> Padded:
    new, supply = normalize_axes(axes, x.ndim + len(axes)), iter(x.dims)
    return Padded(bF.unsqueeze(x.tensor, axes), [1 if a in new else next(supply) for a in range(x.ndim + len(axes))])


@carrying("Squeeze")
def squeeze(step: Step, x: Padded, axes: Optional[Ints] = None) -> Padded:
    if axes is None:
        raise DependsOnData(
            "it drops every axis of length 1, so the rank of its result depends on the data",
            "Name the axis, as in `squeeze(1)`.",
        )
    axes = normalize_axes(axes, x.ndim)
    for axis in axes:
        x = x.with_dim(axis, step.same([1, x.dims[axis]]))
    return Padded(bF.squeeze(x.tensor, axes), [dim for axis, dim in enumerate(x.dims) if axis not in axes])


def _is_compact(dims: Sequence[Dim]) -> bool:
    """Whether, flattened, the real elements come first."""
    return not any(isinstance(dim, Size) for dim in [dim for dim in dims if dim != 1][1:])


def reshaped(x: Padded, dims: Sequence[Dim]) -> Padded:
    """The axes that stay are left alone, and those between them are taken through one flat axis."""
    old, new = ([dim for dim in each if dim != 1] for each in (x.dims, dims))
    first = _common(old, new)
    last = _common(old[first:][::-1], new[first:][::-1])
    outer = math.prod(_room(old[:first])), math.prod(_room(old[len(old) - last :]))
    old, new = old[first : len(old) - last], new[first : len(new) - last]
    if not (x.tensor.size and math.prod(_room(dims))):
        return Padded(bF.zeros(_room(dims), x.dtype), dims)
    flat = x.tensor.reshape([outer[0], -1, outer[1]])
    if not _is_compact(old):
        left, places = iota(flat.shape[1]), []
        for axis in reversed(range(len(old))):
            length = read(sizes.maximum(old[axis], 1))
            places.append((left % length if axis else left) * math.prod(_room(old[axis + 1 :])))
            left = left // length
        flat = take(flat, sum(places[1:], places[0]), 1)
    if not _is_compact(new):
        strides = (read(sizes.product(new[axis + 1 :])) for axis in range(len(new)))
        places = [on_axis(iota(high_of(new[a])) * stride, a, len(new)) for a, stride in enumerate(strides)]
        flat = take(flat, sum(places[1:], places[0]).reshape([-1]), 1)
    return Padded(resized(flat, 1, math.prod(_room(new))).reshape(_room(dims)), dims)


def _common(a: Sequence[Dim], b: Sequence[Dim]) -> int:
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a, b))))


@carrying("Reshape")
def reshape(step: Step, x: Padded, dims: Dims, *, allowzero: int = 0) -> Padded:
    dims = [x.dims[axis] if dim == 0 and not allowzero else dim for axis, dim in enumerate(dims)]
    dims = [sizes.minimum(sizes.maximum(dim, 0), x.tensor.size) if isinstance(dim, Size) else dim for dim in dims]
    have, given = list(x.dims), []
    for dim in (dim for dim in dims if dim != -1):
        have.remove(dim) if dim in have else given.append(dim)
    count, rest = sizes.product(have), sizes.product(given)
    if -1 in dims:
        dims[dims.index(-1)] = missing = sizes.divide(count, rest)
        rest = sizes.multiply(rest, missing)
    has_elements = sizes.less(0, sizes.add(sizes.product(x.dims), sizes.product(dims)))
    step.forbid(sizes.select(sizes.equal(count, rest), 0, has_elements), "the two shapes differ in size")
    return reshaped(x, dims)


@carrying("Flatten")
def flatten(step: Step, x: Padded, *, axis: int = 1) -> Padded:
    return reshaped(x, [sizes.product(x.dims[:axis]), sizes.product(x.dims[axis:])])


@carrying("Concat")
def concat(step: Step, *inputs: Padded, axis: int) -> Padded:
    axis = normalize_axis(axis, max(x.ndim for x in inputs))
    parts = [x for x in inputs if x.dims[min(axis, x.ndim - 1)] != 0] or inputs[:1]
    lengths = tuple(x.dims[axis] for x in parts)
    dims = [step.same(each) if a != axis else sizes.total(each) for a, each in enumerate(zip(*(x.dims for x in parts)))]
    y = bF.concat([Padded(x.tensor, [*dims[:axis], x.dims[axis], *dims[axis + 1 :]]).tensor for x in parts], axis)
    if any(isinstance(length, Size) for length in lengths[:-1]):
        y = take(y, step.origins.once(("concat", lengths), lambda: _without_gaps(lengths)), axis)
    return Padded(y, dims)


def _without_gaps(lengths: Sequence[Dim]) -> Tensor:
    """For each place in the result, its place among the padded parts."""
    places, real = iota(high_of(sizes.total(lengths))), bF.stack(list(map(read, lengths[:-1])))
    is_past = bF.cast(places[:, None] >= bF.cumsum(real), "int32")
    return places + bF.sum(is_past * (np.array(_room(lengths[:-1])) - real), 1)


@carrying("ConcatFromSequence")
def concat_sequence(step: Step, sequence: Value, *, axis: int, new_axis: int = 0) -> Padded:
    parts = [as_padded(x) for x in sequence]  # type: ignore[union-attr]
    return concat(step, *(unsqueeze(step, x, [axis]) if new_axis else x for x in parts), axis=axis)


def _from_start(index: Dim, length: Dim) -> Dim:
    index = index if isinstance(index, Size) else max(min(index, MOST), -MOST)
    return sizes.select(sizes.less(index, 0), sizes.add(index, length), index)


def sliced(x: Padded, axis: int, start: Dim, end: Dim, stride: int = 1) -> Padded:
    length, span = x.dims[axis], sizes.subtract(end, start)
    first, stop = _from_start(start, length), _from_start(end, length)
    if stride > 0:
        first, stop = sizes.maximum(first, 0), sizes.minimum(stop, length)
    else:
        top = sizes.subtract(length, 1)
        first, stop = sizes.minimum(sizes.maximum(first, 0), top), sizes.maximum(stop, -1)
    count = sizes.minimum(sizes.steps(sizes.subtract(stop, first), stride), x.tensor.shape[axis])
    if isinstance(start, Size) and not isinstance(span, Size) and span > 0 < stride:  # a window that moves
        count = sizes.minimum(count, sizes.steps(span, stride))
    if not isinstance(first, Size) or not high_of(count):
        return x.with_dim(axis, count, x.tensor[along(axis, slice(high_of(first), None, stride))])
    return x.with_dim(axis, count, take(x.tensor, read(first) + iota(high_of(count)) * stride, axis))


@carrying("Slice", frugal=True)
def strided_slice(
    step: Step, x: Padded, starts: Dims, ends: Dims, axes: Optional[Ints] = None, steps: Optional[Ints] = None
) -> Padded:
    chosen = normalize_axes(range(len(starts)) if axes is None else axes, x.ndim)
    for axis, start, end, stride in zip(chosen, starts, ends, steps or [1] * len(starts)):
        length, x = x.dims[axis], sliced(x, axis, start, end, stride)
        if x.dims[axis] != length:
            step.bounds.by_place(x.dims[axis])
    return x


def _cut(step: Step, x: Padded, lengths: Sequence[Dim], axis: int) -> List[Padded]:
    step.same([x.dims[axis], sizes.total(lengths)])
    parts, start = [], 0
    for length in lengths:
        length = sizes.minimum(sizes.maximum(length, 0), x.tensor.shape[axis])
        if isinstance(start, Size):
            parts.append(x.with_dim(axis, length, take(x.tensor, read(start) + iota(high_of(length)), axis)))
        else:
            parts.append(x.with_dim(axis, length, x.tensor[along(axis, slice(start, None))]))
        start = sizes.add(start, length)  # type: ignore[assignment]
    return parts


@carrying("Split")
def split(step: Step, x: Padded, split: Optional[Dims] = None, *, axis: int = 0) -> Tuple[Padded, ...]:
    axis, count = normalize_axis(axis, x.ndim), step.context.outputs
    if not split:
        each = sizes.steps(x.dims[axis], count)
        left = (sizes.subtract(x.dims[axis], sizes.multiply(each, part)) for part in range(count))
        split = [sizes.minimum(each, sizes.maximum(length, 0)) for length in left]
    return tuple(_cut(step, x, split, axis))


@carrying("SplitToSequence")
def split_to_sequence(step: Step, x: Padded, split: Optional[Dims] = None, *, axis: int = 0, keepdims: int = 1) -> Any:
    axis, length = normalize_axis(axis, x.ndim), x.dims[axis]
    if split is not None and step.inputs[1].shape:
        return _cut(step, x, split, axis)
    (each,) = split or [1]
    if isinstance(length, Size) or isinstance(each, Size):
        raise DependsOnData("the number of its parts depends on the data", "Work on the whole tensor, not row by row.")
    parts = _cut(step, x, [min(each, length - start) for start in range(0, length, each)], axis)
    return parts if keepdims or split else [squeeze(step, part, [axis]) for part in parts]


@carrying("Pad")
def pad(
    step: Step,
    x: Padded,
    pads: Dims,
    constant_value: Optional[Tensor] = None,
    axes: Optional[Ints] = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Padded:
    chosen, dims = normalize_axes(axes, x.ndim), list(x.dims)
    widths = dict(zip(chosen, zip(pads, pads[len(chosen) :])))
    for axis, pair in widths.items():
        dims[axis] = step.length(sizes.total([dims[axis], *pair]))
    moving = [a for a, pair in widths.items() if any(pair) and any(isinstance(d, Size) for d in (x.dims[a], *pair))]
    if not moving:
        return Padded(step.plain(x, *[Known(np.array(pads))] * (len(step.inputs) > 1)), dims)
    if mode != "constant":
        raise unsupported()
    fill = bF.constant(value, x.dtype) if constant_value is None else constant_value.reshape([])
    for axis, (before, _) in ((axis, pair) for axis, pair in widths.items() if any(pair)):
        places = iota(high_of(dims[axis])) - read(before)
        inside = on_axis((places >= 0) & (places < read(x.dims[axis])), axis, x.ndim)
        x = x.with_dim(axis, dims[axis], where(inside, take(x.tensor, places, axis), fill))
    return x
