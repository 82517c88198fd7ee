"""Views, copies and casts."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.compiler.importer.aten.registry import as_type, aten, ranked
from ipu.compiler.importer.problems import Refusal
from ipu.compiler.importer.rules import shapes as onnx
from ipu.compiler.importer.rules.indexing import scatter_rows
from ipu.compiler.importer.rules.shapes import along
from ipu.compiler.importer.values import check_size
from ipu.ir.dtypes import Info


@aten("alias clone _to_copy lift_fresh_copy contiguous resolve_conj resolve_neg prims::convert_element_type")
@aten("view.default _unsafe_view reshape squeeze unsqueeze flatten.using_ints unflatten.int prims::view_of")
@aten("prims::squeeze prims::collapse_view prims::split_dim prims::reshape prims::clone")
def same_elements(x: Tensor, *arguments: Any, out: Info) -> Tensor:
    return x.reshape(out.shape)


@aten("detach")
def detach(x: Tensor) -> Tensor:
    return bF.detach(x) if x.dtype.kind == "f" else x


aten("expand")(lambda x, size, *, out: bF.broadcast_to(x, out.shape))
aten("copy fill.Tensor fill.Scalar")(lambda x, new, *_, out: bF.broadcast_to(as_type(new, out.dtype), out.shape))
aten("full full_like")(lambda _, value, *, out: bF.broadcast_to(as_type(value, out.dtype), out.shape))
aten("scalar_tensor")(lambda value, *, out: as_type(value, out.dtype))
aten("_local_scalar_dense item")(lambda x: detach(x.reshape([])))
aten("permute prims::transpose")(bF.transpose)
aten("transpose.int")(lambda x, a, b: bF.swapaxes(ranked(x), a, b))
aten("t")(lambda x: x.T)
aten("flip prims::rev")(lambda x, axes: bF.flip(ranked(x), axes))
aten("repeat")(lambda x, repeats: bF.tile(x, repeats) if set(repeats) - {1} else x)
aten("triu")(lambda x, k: onnx.trilu(x, bF.constant(k)))
aten("tril")(lambda x, k: onnx.trilu(x, bF.constant(k), upper=0))


@aten("prims::broadcast_in_dim")
def broadcast_in_dim(x: Tensor, shape: Sequence[int], axes: Sequence[int]) -> Tensor:
    sizes = dict(zip(axes, x.shape))
    return bF.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


@aten("cat prims::cat")
def cat(parts: Sequence[Tensor], axis: int, *, out: Info) -> Tensor:
    return bF.concat([as_type(x, out.dtype) for x in parts if x.size], axis)


@aten("split_with_sizes")
def split_with_sizes(x: Tensor, sizes: list[int], axis: int) -> list[Tensor]:
    return onnx.cut(x, sizes, axis)


@aten("select.int")
def select(x: Tensor, axis: int, index: Any) -> Tensor:
    return bF.gather(x, index, axis) if isinstance(index, Tensor) else x[along(axis % x.ndim, index)]


@aten("slice.Tensor")
def cut(x: Tensor, axis: int, start: Any, end: Any, step: int, *, out: Info) -> Tensor:
    if isinstance(start, Tensor):
        return bF.gather(x, start + np.arange(out.shape[axis]) * step, axis)
    return x[along(axis % x.ndim, slice(start, None, step))][along(axis % x.ndim, slice(out.shape[axis]))]


@aten("slice_scatter")
def slice_scatter(x: Tensor, new: Tensor, axis: int, start: int | None, end: int | None, step: int) -> Tensor:
    axis, new = axis % x.ndim, as_type(new, x.info.dtype)
    places = range(x.shape[axis])[start:end:step]
    if not places:
        return x
    if step == 1:
        return bF.concat([x[along(axis, slice(places.start))], new, x[along(axis, slice(places.stop, None))]], axis)
    sources = np.arange(x.shape[axis])
    sources[start:end:step] = x.shape[axis] + np.arange(len(places))
    return bF.gather(bF.concat([x, new], axis), sources, axis)


@aten("select_scatter")
def select_scatter(x: Tensor, new: Tensor, axis: int, index: Any) -> Tensor:
    new = bF.unsqueeze(as_type(new, x.info.dtype), axis % x.ndim)
    if isinstance(index, Tensor):
        return bF.put_along_axis(x, index.reshape([1] * x.ndim), new, axis)
    return slice_scatter(x, new, axis, index, index + 1 or None, 1)


def _places(x: Tensor) -> np.ndarray:
    check_size(x.shape)
    return np.arange(x.size).reshape(x.shape)


def _written(x: Tensor, places: np.ndarray, new: Tensor) -> Tensor:
    rows = as_type(new, x.info.dtype).reshape([places.size, 1])
    return scatter_rows(x.reshape([-1, 1]), bF.constant(places.ravel()), rows, "none").reshape(x.shape)


aten("diagonal")(lambda x, *which: bF.gather(x.reshape([-1]), np.diagonal(_places(x), *which)))
aten("diagonal_scatter")(lambda x, new, *which: _written(x, np.diagonal(_places(x), *which), new))


@aten("unfold")
def unfold(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    x = ranked(x)
    axis %= x.ndim
    starts = np.arange(0, x.shape[axis] - size + 1, step)
    return bF.moveaxis(bF.gather(x, starts[:, None] + np.arange(size), axis), axis + 1, -1)


def _memory(shape: Sequence[int], strides: Sequence[int], offset: int) -> np.ndarray:
    """Where each element of a view lies in its storage."""
    check_size(shape)
    return np.asarray(sum((index * step for index, step in zip(np.indices(shape, sparse=True), strides)), offset))


def _strided(x: Tensor, layout: tuple[Sequence[int], int], *view: Any) -> np.ndarray:
    """For each element of a view of x's storage, which of x's own it is."""
    own = _memory(x.shape, *layout).ravel()
    wanted = _memory(view[0], view[1], layout[1] if view[2] is None else view[2])
    table = np.full(max(own.max(), wanted.max()) + 1, -1)
    table[own] = np.arange(own.size)
    if (table[wanted] < 0).any():
        raise Refusal("it reads memory that lies outside its input", "Take the view from the whole tensor.")
    return table[wanted]


@aten("as_strided as_strided_copy")
def as_strided(x: Tensor, *view: Any, layout: tuple[Sequence[int], int]) -> Tensor:
    places = _strided(x, layout, *view)
    return x if np.array_equal(places.ravel(), np.arange(x.size)) else bF.gather(x.reshape([-1]), places)


@aten("as_strided_scatter")
def as_strided_scatter(x: Tensor, new: Tensor, *view: Any, layout: tuple[Sequence[int], int]) -> Tensor:
    return _written(x, _strided(x, layout, *view), new)


@aten("pad")
def pad(x: Tensor, widths: Sequence[int], mode: str, value: Any) -> Tensor:
    axes = [x.ndim - 1 - n for n in range(len(widths) // 2)]
    pads = [*widths[::2], *widths[1::2]]
    if mode == "constant":
        return onnx.pad(x, pads, as_type(0 if value is None else value, x.info.dtype), axes)
    if mode == "circular":
        return onnx.pad(x, pads, None, axes, mode="wrap")
    # Unlike ONNX, torch reflects before it crops.
    mode, wider = {"replicate": "edge"}.get(mode, mode), [max(n, 0) for n in pads]
    for axis, before, after in zip(axes, wider, wider[len(axes) :]):
        x = _with_borders(x, axis, before, after, mode)
    return onnx.pad(x, [min(n, 0) for n in pads], None, axes)


def _with_borders(x: Tensor, axis: int, before: int, after: int, mode: Any) -> Tensor:
    """By gathers, since PopART's Pad has no gradient in these modes."""
    places = np.pad(np.arange(x.shape[axis]), (before, after), mode)
    first, last = (
        [bF.gather(x, side, axis)] if len(side) else [] for side in (places[:before], places[len(places) - after :])
    )
    return bF.concat([*first, x, *last], axis)


aten("constant_pad_nd")(lambda x, widths, value: pad(x, widths, "constant", value))


@aten("roll")
def roll(x: Tensor, shifts: Sequence[int], axes: Sequence[int]) -> Tensor:
    x = ranked(x) if axes else x.reshape([math.prod(x.shape)])
    for shift, axis in zip(shifts, axes or [0]):
        if moved := shift % x.shape[axis]:
            x = bF.concat(bF.split(x, [x.shape[axis] - moved, moved], axis)[::-1], axis)
    return x
