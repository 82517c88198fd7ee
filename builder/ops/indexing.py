"""Gathering, scattering and NumPy's indexing, from the few forms of them that PopART has."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from ipu.builder.graph import op
from ipu.builder.ops.elementwise import align, cast, where, widen
from ipu.builder.ops.shapes import broadcast_to, flatten, flip, reshape, transpose, unsqueeze
from ipu.builder.tensor import Tensor, as_tensor, emit, parameter
from ipu.errors import ShapeError
from ipu.ir.dtypes import INT32
from ipu.ir.graph import GRAPHCORE
from ipu.ir.inference import broadcast_shapes, normalize_axis
from ipu.ir.record import record_of


def wrap_indices(indices: Any, size: int) -> Tensor:
    """int32 indices with negative ones counted from the end, which the device would not do."""
    indices = as_tensor(indices)
    kind = indices.info.dtype.kind
    if kind not in "iu" and indices.size:
        raise ShapeError(f"indices must be integers, not {indices.dtype}")
    if indices.value is not None:
        outside = indices.value[(indices.value < -size) | (indices.value >= size)]
        if outside.size:
            raise ShapeError(f"index {outside.flat[0]} is out of range for an axis of size {size}")
        return as_tensor(indices.value.astype(np.int64) % max(size, 1), INT32)
    indices = cast(indices, INT32)
    producer = indices.ir.producer
    if kind == "u" or (producer and record_of(producer).natural):
        return indices
    return where(indices < 0, indices + size, indices)


def _movable(x: Tensor) -> Tensor:
    """PopLibs gathers and scatters every dtype but the 16-bit integers."""
    return widen(x) if x.info.dtype.itemsize == 2 else x


def _take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    # PopART's first pass over constants takes all indices for a vector, and then fails at the result's next op
    # (willow/src/onnxpasses/nodepatterns/constfoldops.cpp).
    flat = indices if indices.value is None else as_tensor(indices.value.ravel())
    taken = cast(emit("Gather", _movable(x), flat, axis=axis), x.dtype)
    return reshape(taken, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@op
def gather(x: Any, indices: Any, axis: int = 0) -> Tensor:
    """Like numpy.take: `axis` is replaced by the axes of `indices`."""
    x = as_tensor(x)
    axis = normalize_axis(axis, x.ndim)
    return _take(x, wrap_indices(indices, x.shape[axis]), axis)


@op
def embedding(table: Tensor, ids: Tensor) -> Tensor:
    """Rows of `table`. Unlike `gather`, it spends nothing on negative ids, which are an error."""
    if ids.info.dtype.kind not in "iu":
        raise ShapeError("the ids must be integers")
    return _take(table, cast(ids, INT32), 0)


@op
def take_along_axis(x: Tensor, indices: Any, axis: int) -> Tensor:
    """Like NumPy's: one element of `x` for each index, the other axes broadcast."""
    axis = normalize_axis(axis, x.ndim)
    indices = wrap_indices(indices, x.shape[axis])
    if indices.ndim != x.ndim:
        raise ShapeError("the indices need as many dimensions as the tensor")
    # Trailing axes that the indices do not vary over are gathered as whole rows, which is far cheaper.
    rank = x.ndim
    while rank > axis + 1 and indices.shape[rank - 1] == 1:
        rank -= 1
    flat = reshape(indices, indices.shape[:rank])
    stride = math.prod(x.shape[axis + 1 : rank])
    flat = flat if stride == 1 else flat * stride
    for other in range(rank):
        if other != axis and x.shape[other] != 1:
            offsets = np.arange(x.shape[other]) * math.prod(x.shape[other + 1 : rank])
            flat = flat + offsets.reshape([-1] + [1] * (rank - other - 1))
    return _take(flatten(x, 0, rank - 1), flat, 0)


@op
def put_along_axis(x: Tensor, indices: Any, values: Any, axis: int) -> Tensor:
    """A copy of `x` with `values` at `indices`. Which value wins at a repeated index is not defined."""
    axis = normalize_axis(axis, x.ndim)
    indices = wrap_indices(indices, x.shape[axis])
    if indices.ndim != x.ndim:
        raise ShapeError("the indices need as many dimensions as the tensor")
    shape = (*x.shape[:axis], indices.shape[axis], *x.shape[axis + 1 :])
    x, values = align(x, values)
    inputs = _movable(x), broadcast_to(indices, shape), broadcast_to(_movable(values), shape)
    return cast(emit("ScatterElements", *inputs, axis=axis), x.dtype)


@op
def one_hot(indices: Tensor, depth: int, dtype: Any = "float32") -> Tensor:
    """A new last axis of size `depth`. An index outside it gives a row of zeros."""
    return cast(unsqueeze(cast(indices, INT32), -1) == np.arange(depth), dtype)


def _slice(x: Tensor, slices: list[slice]) -> Tensor:
    """PopART's Slice has no stride, so a stride is a Subsample and a negative one a Reverse first."""
    ranges = [range(*item.indices(dim)) for item, dim in zip(slices, x.shape)]
    if not all(ranges):  # not a constant, since PopART deletes empty ones
        return emit("Slice", x, parameter([0] * x.ndim), parameter([len(r) for r in ranges]))
    bounds = [(min(r[0], r[-1]), max(r[0], r[-1]) + 1, axis) for axis, r in enumerate(ranges)]
    cuts = [cut for cut in bounds if cut[1] - cut[0] < x.shape[cut[2]]]
    if cuts:
        x = emit("Slice", x, *map(parameter, zip(*cuts)))
    x = flip(x, [axis for axis, r in enumerate(ranges) if r.step < 0 and len(r) > 1])
    strides = [abs(r.step) if len(r) > 1 else 1 for r in ranges]
    return emit("Subsample", x, domain=GRAPHCORE, strides=strides) if max(strides, default=1) > 1 else x


def _parse(key: Any, shape: tuple[int, ...]) -> list[Any]:
    """The key as a list of None, one Ellipsis, slices, ints and index tensors or arrays."""
    items: list[Any] = []
    masks: dict[int, int] = {}  # the items that came from a mask, to its length there
    for item in key if isinstance(key, tuple) else (key,):
        if item is None or item is Ellipsis:
            items.append(item)
        elif isinstance(item, slice):
            if any(isinstance(bound, Tensor) for bound in (item.start, item.stop, item.step)) or item.step == 0:
                raise ShapeError("a slice needs fixed bounds and a step other than 0; use bF.gather instead")
            items.append(item)
        elif isinstance(item, Tensor) and item.value is None:
            if item.dtype == bool:
                raise ShapeError("a mask gives a shape that depends on the data; use bF.where instead")
            items.append(item)
        else:
            array = np.asarray(item.value if isinstance(item, Tensor) else item)
            if array.dtype == bool:
                if not array.ndim:
                    raise ShapeError("a mask needs at least one dimension")
                masks.update(enumerate(array.shape, start=len(items)))
                items.extend(array.nonzero())
            else:
                items.append(operator.index(array) if not array.ndim and array.dtype.kind in "iu" else array)
    ellipses = sum(item is Ellipsis for item in items)
    indexing = [i for i, item in enumerate(items) if item is not None and item is not Ellipsis]
    if ellipses > 1 or len(indexing) > len(shape):
        raise ShapeError(f"too many indices for {len(shape)} dimensions")
    for i, length in masks.items():
        size = shape[indexing.index(i) - len(indexing) * any(item is Ellipsis for item in items[:i])]
        if length != size:
            raise ShapeError(f"a mask of length {length} does not match an axis of size {size}")
    return items if ellipses else [*items, Ellipsis]


@op
def getitem(x: Tensor, key: Any) -> Tensor:
    """`x[key]`, with ints, slices, None, Ellipsis, integer arrays and tensors, and constant masks."""
    items = _parse(key, x.shape)
    # Beside an index array, NumPy treats an int as one too, which decides where the result's axes go.
    fancy = any(isinstance(item, (Tensor, np.ndarray)) for item in items)
    spots = [i for i, item in enumerate(items) if isinstance(item, (int, Tensor, np.ndarray))]
    at = next(i for i, item in enumerate(items) if item is Ellipsis)
    items[at : at + 1] = [slice(None)] * (x.ndim - sum(item is not None for item in items) + 1)

    slices: list[slice] = []
    shape: list[int] = []
    arrays: dict[int, Tensor] = {}
    for item in items:
        if item is None:
            shape.append(1)
            continue
        size = x.shape[len(slices)]
        if isinstance(item, slice):
            slices.append(item)
            shape.append(len(range(*item.indices(size))))
        elif fancy:
            arrays[len(shape)] = wrap_indices(item, size)
            slices.append(slice(None))
            shape.append(size)
        elif -size <= item < size:
            slices.append(slice(item % size, item % size + 1))
        else:
            raise ShapeError(f"index {item} is out of range for an axis of size {size}")
    x = reshape(_slice(x, slices), shape)
    return _gather_axes(x, arrays, together=spots[-1] - spots[0] < len(spots)) if fancy else x


def _gather_axes(x: Tensor, arrays: dict[int, Tensor], together: bool) -> Tensor:
    """Index several axes at once. Their result takes their place if they stood together, else goes first."""
    broadcast_shapes(*(indices.shape for indices in arrays.values()))
    first, *rest = arrays
    flat = arrays[first]
    for axis in rest:
        flat = flat * x.shape[axis] + arrays[axis]
    if not together:
        x, first = transpose(x, [*arrays, *(axis for axis in range(x.ndim) if axis not in arrays)]), 0
    return _take(flatten(x, first, first + len(rest)), flat, first)
