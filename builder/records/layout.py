"""Ops that move elements without changing them."""

from __future__ import annotations

import math
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from ipu.builder.autodiff.walk import no_gradient, sum_to_shape
from ipu.builder.ops.creation import zeros_like
from ipu.builder.ops.shapes import concat, flip, normalize_axes, pad, reshape, split, transpose
from ipu.builder.opsets import method
from ipu.builder.records import costs, divisions, ranges
from ipu.builder.records.common import (
    DETACH,
    along,
    by_onnx,
    common_dtype,
    constant_input,
    fixed,
    move_attributes,
    resize_edges,
    same_shape,
    saves_nothing,
)
from ipu.builder.records.kernels import longs
from ipu.builder.records.simulation import Translator, carrier, passed_on, unchanged
from ipu.builder.tensor import Tensor, emit
from ipu.ir.dtypes import FLOAT32, Info
from ipu.ir.graph import GRAPHCORE, Node
from ipu.ir.inference import normalize_axis, require, resolve_shape
from ipu.ir.record import Flow, define


def view(domain: str, name: str, gradient: Any, **facts: Any) -> None:
    family = {
        "shape": by_onnx,
        "cost": costs.view,
        "range": ranges.same,
        "simulate": unchanged,
        "view": True,
        "exact": True,
        "saves": saves_nothing,
    }
    define(domain, name, gradient=gradient, **{**family, **facts})


def _whole(node: Node, x: Any, *shape: Any) -> Any:
    return x  # the caller gives it its shape


def _through(node: Node, dy: Tensor, *rest: Tensor) -> Tensor:
    return dy


_NOTHING: dict[str, Any] = {
    "shape": same_shape,
    "simulate": passed_on,
    "removed": True,
    "divisions": divisions.pointwise,
}
view("", "Identity", _through, compute=_whole, folded=True, **_NOTHING)
view(GRAPHCORE, "Detach", Flow.STOPPED, compute=_whole, folded=True, methods={"detach": method()}, **_NOTHING)
view(GRAPHCORE, "Nop", DETACH, methods={"nop": method()}, **_NOTHING)


def _reshape_shape(node: Node, x: Info, *shape: Info) -> list[Info]:
    dims = constant_input(node, 1).tolist() if shape else node.attrs["shape"]
    kept = [x.shape[axis] if dim == 0 and axis < len(x.shape) else dim for axis, dim in enumerate(dims)]
    return [Info(resolve_shape(kept, x.size), x.dtype)]


def _flatten_shape(node: Node, x: Info) -> list[Info]:
    axis = node.attrs.get("axis", 1)
    require(abs(axis) <= len(x.shape), f"axis {axis} is out of range for {len(x.shape)} dimensions")
    return [Info((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])), x.dtype)]


def _squeeze_shape(node: Node, x: Info) -> list[Info]:
    ones = {axis for axis, dim in enumerate(x.shape) if dim == 1}
    axes = {normalize_axis(axis, len(x.shape)) for axis in node.attrs.get("axes", ())} or ones
    require(axes <= ones, f"the axes {sorted(axes)} do not all have size 1")
    return [Info(tuple(dim for axis, dim in enumerate(x.shape) if axis not in axes), x.dtype)]


def _reshape_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor, *shape: Tensor) -> Tensor:
    return reshape(dy, x.shape)


def _reshape(t: Translator, node: Node, x: str, *shape: str) -> str:
    return t.reshape(x, t.result(node).shape)


_RESHAPE: dict[str, Any] = {"simulate": _reshape, "compute": _whole, "folded": True, "divisions": divisions.reshaped}
view("", "Reshape", _reshape_gradient, shape=_reshape_shape, constant_inputs=(1,), **_RESHAPE)
view(GRAPHCORE, "Reshape", _reshape_gradient, shape=_reshape_shape, methods={"reshape": method("shape")}, **_RESHAPE)
view("", "Flatten", _reshape_gradient, shape=_flatten_shape, **_RESHAPE)
view("", "Squeeze", _reshape_gradient, shape=_squeeze_shape, **_RESHAPE)
view("", "Unsqueeze", _reshape_gradient, **_RESHAPE)


def _transpose_shape(node: Node, x: Info) -> list[Info]:
    axes = list(range(len(x.shape)))
    order = node.attrs.get("perm", axes[::-1])
    require(sorted(order) == axes, f"{order} is not an order of the axes")
    return [Info(tuple(x.shape[axis] for axis in order), x.dtype)]


def _transpose_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return transpose(dy, np.argsort(node.attrs["perm"]).tolist() if "perm" in node.attrs else None)


def _transpose(t: Translator, node: Node, x: str) -> str:
    order = list(node.attrs.get("perm", range(len(t.info(node).shape))[::-1]))
    return x if order == sorted(order) else t("Transpose", x, perm=order)


view(
    "",
    "Transpose",
    _transpose_gradient,
    shape=_transpose_shape,
    divisions=divisions.transposed,
    simulate=_transpose,
    compute=lambda node, x: x.transpose(node.attrs.get("perm")),
    folded=True,
)


def _with_long_parameters(t: Translator, node: Node, x: str, *parameters: str) -> str:
    given = [name and longs(constant_input(node, index)) for index, name in enumerate(parameters, start=1)]
    return t(node.op, x, *given, **node.own_attrs)


def _tile_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor, repeats: Tensor) -> Tensor:
    copies = reshape(dy, [size for pair in zip(fixed(repeats).tolist(), x.shape) for size in pair])
    return reshape(sum_to_shape(copies, [size for dim in x.shape for size in (1, dim)]), x.shape)


view("", "Expand", _through, simulate=_with_long_parameters, constant_inputs=(1,))
view(
    "",
    "Tile",
    _tile_gradient,
    simulate=_with_long_parameters,
    constant_inputs=(1,),
    view=False,
    cost=costs.exchanging(),
)


def _concat_shape(node: Node, *inputs: Info) -> list[Info]:
    first = inputs[0].shape
    axis = normalize_axis(node.attrs["axis"], len(first))
    others = {(len(info.shape), info.shape[:axis], info.shape[axis + 1 :]) for info in inputs}
    require(len(others) == 1, f"the shapes may differ only on axis {axis}")
    length = sum(info.shape[axis] for info in inputs)
    return [Info((*first[:axis], length, *first[axis + 1 :]), common_dtype(*inputs))]


def _concat_gradient(node: Node, dy: Tensor, y: Tensor, *xs: Tensor) -> list[Tensor]:
    return split(dy, [x.shape[node.attrs["axis"]] for x in xs], node.attrs["axis"])


def _split_gradient(node: Node, dys: list[Tensor | None], ys: list[Tensor], x: Tensor) -> Tensor:
    return concat([zeros_like(y) if dy is None else dy for dy, y in zip(dys, ys)], node.attrs.get("axis", 0))


def _split(t: Translator, node: Node, x: str) -> list[str]:
    axis = node.attrs.get("axis", 0)
    sizes = longs([value.info.shape[axis] for value in node.outputs])
    return t.many("Split", [x, sizes], len(node.outputs), axis=axis)


view(
    "",
    "Concat",
    _concat_gradient,
    shape=_concat_shape,
    compute=lambda node, *parts: np.concatenate([np.asarray(part) for part in parts], node.attrs["axis"]),
    folded=True,
)
view("", "Split", _split_gradient, simulate=_split, gradient_of_all=True)


def _key(node: Node, rank: int) -> tuple[slice, ...]:
    """Before opset 10, and in Graphcore's form, the bounds are attributes."""
    given = [
        constant_input(node, index).tolist() if value else None for index, value in enumerate(node.inputs) if index
    ]
    bounds: list[Any] = [*(given or map(node.attrs.get, ("starts", "ends", "axes"))), None, None]
    starts, ends, axes, steps = bounds[:4]
    axes = normalize_axes(axes or range(len(starts)), rank)
    require(len(starts) == len(ends) == len(axes) == len(steps or axes), "needs as many starts as ends, axes and steps")
    key = [slice(None)] * rank
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(axes)):
        # Going backwards from before the first element, ONNX still takes that one, where Python takes none.
        key[axis] = slice(max(start, -node.inputs[0].info.shape[axis]), end, step)
    return tuple(key)


def _slice_shape(node: Node, x: Info, *bounds: Info) -> list[Info]:
    return [Info(tuple(len(range(size)[item]) for size, item in zip(x.shape, _key(node, len(x.shape)))), x.dtype)]


def _unslice(dy: Tensor, shape: Sequence[int], slices: Sequence[slice]) -> Tensor:
    """Zeros of `shape`, with `dy` at `slices`."""
    taken = [range(*item.indices(dim)) for item, dim in zip(slices, shape)]
    dy = flip(dy, [axis for axis, places in enumerate(taken) if places.step < 0])
    for axis, places in enumerate(taken):
        step = abs(places.step)
        if step > 1 and len(places) > 1:
            blocks = reshape(dy, [-1, 1, math.prod(dy.shape[axis + 1 :])])
            spread = reshape(pad(blocks, [(0, 0), (0, step - 1), (0, 0)]), along(dy, axis, len(places) * step))
            dy = spread[(slice(None),) * axis + (slice(1 - step),)]
    return pad(dy, [(min(r[0], r[-1]), dim - max(r[0], r[-1]) - 1) for r, dim in zip(taken, shape)])


def _slice_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor, *bounds: Tensor | None) -> Tensor:
    return _unslice(dy, x.shape, _key(node, x.ndim))


def _slice_limits(node: Node, is_enabled: Callable[[str], bool]) -> Iterator[str]:
    steps = constant_input(node, 4) if any(node.inputs[4:]) else np.ones(1)
    if np.any(abs(steps) != 1) and not is_enabled("Slice2SliceSubsample"):
        yield f"the steps {steps.tolist()} must be 1 or -1, unless the Slice2SliceSubsample pattern is enabled"


_SLICE: dict[str, Any] = {
    "shape": _slice_shape,
    "simulate": _with_long_parameters,
    "compute": lambda node, x, *bounds: x[_key(node, x.ndim)],
    "folded": True,
    "constant_inputs": (1, 2, 3, 4),
    "limits": _slice_limits,
    "upgrade": move_attributes(starts=np.int64, ends=np.int64, axes=np.int64),
}
view("", "Slice", _slice_gradient, **_SLICE)
view(GRAPHCORE, "Slice", _slice_gradient, methods={"slice": method("ends", "starts", "axes")}, **_SLICE)


def _subsample_shape(node: Node, x: Info) -> list[Info]:
    strides = node.attrs["strides"]
    require(len(strides) == len(x.shape) and min(strides) > 0, "needs a positive stride for each axis")
    return [Info(tuple(-(-dim // stride) for dim, stride in zip(x.shape, strides)), x.dtype)]


def _subsample_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return _unslice(dy, x.shape, [slice(None, None, stride) for stride in node.attrs["strides"]])


def _subsample(t: Translator, node: Node, x: str) -> str:
    shape = t.info(node).shape
    return t("Slice", x, longs([0] * len(shape)), longs(shape), longs(range(len(shape))), longs(node.attrs["strides"]))


view(
    GRAPHCORE,
    "Subsample",
    _subsample_gradient,
    shape=_subsample_shape,
    simulate=_subsample,
    methods={"subsample": method("strides")},
)


def _reverse_shape(node: Node, x: Info) -> list[Info]:
    axes = node.attrs["dimensions"]
    require(len(set(axes) & set(range(len(x.shape)))) == len(axes), f"{axes} are not distinct axes counted from 0")
    return [x]


def _reverse(t: Translator, node: Node, x: str) -> str:
    axes = node.attrs["dimensions"]
    back = longs([-1] * len(axes))
    return t("Slice", x, back, back * 2**62, longs(axes), back)


view(
    GRAPHCORE,
    "Reverse",
    lambda node, dy, y, x: flip(dy, node.attrs["dimensions"]),
    shape=_reverse_shape,
    simulate=_reverse,
    along=lambda node: node.attrs["dimensions"],
    methods={"reverse": method("dimensions")},
)


def _blocks_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    block = node.attrs["blocksize"]
    if node.op == "SpaceToDepth":
        return emit("DepthToSpace", dy, blocksize=block)
    batch, _, height, width = x.shape
    order = [0, 1, 3, 5, 2, 4] if node.attrs.get("mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    return reshape(transpose(reshape(dy, [batch, -1, height, block, width, block]), order), x.shape)


view("", "DepthToSpace", _blocks_gradient)
view(GRAPHCORE, "DepthToSpace", _blocks_gradient, methods={"depthtospace": method("blocksize", "mode")})
view("", "SpaceToDepth", _blocks_gradient)


def _pad_shape(node: Node, x: Info, *rest: Info) -> list[Info]:
    pads = node.attrs["pads"] if "pads" in node.attrs else constant_input(node, 1).tolist()
    require(len(pads) == 2 * len(x.shape), "needs two pads for each axis")
    return [Info(tuple(map(sum, zip(x.shape, pads, pads[len(x.shape) :]))), x.dtype)]


def _pad_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor, pads: Tensor, *value: Tensor) -> Tensor:
    mode = node.attrs.get("mode", "constant")
    if mode != "constant":
        raise no_gradient(node, f"padding in mode {mode!r}", "Pad with a constant, or concatenate slices")
    return resize_edges(dy, -fixed(pads).reshape(2, -1).T)


def _pad(t: Translator, node: Node, x: str, pads: str, *value: str) -> str:
    fill = [t.cast(name, carrier(t.info(node).dtype)) for name in value if name]
    return t("Pad", x, longs(constant_input(node, 1)), *fill, **node.own_attrs)


def _pad_limits(node: Node, patterns: Any) -> Iterator[str]:
    if any(node.inputs[2:]) and node.inputs[2].info.dtype != FLOAT32:
        yield f"its input {node.inputs[2].name!r} must be float32, whatever the tensor's dtype"


def _pad_in_float16(node: Node) -> list[Node] | None:
    """PopART reads the value as float32, while ONNX wants it in the type of the data. 0 needs none."""
    if any(node.inputs[2:]) and not (node.inputs[2].is_constant and not constant_input(node, 2).any()):
        return None
    node.inputs = node.inputs[:2]
    return [node]


view(
    "",
    "Pad",
    _pad_gradient,
    shape=_pad_shape,
    simulate=_pad,
    cost=costs.exchanging(),
    view=False,
    exact=False,
    range=lambda node, inputs: ranges.same(node, [*inputs, *ranges.limits(node)]),
    constant_inputs=(1, 2),
    gradient_inputs=1,
    limits=_pad_limits,
    upgrade=move_attributes(pads=np.int64, value=np.float32),
    in_float16=_pad_in_float16,
)
