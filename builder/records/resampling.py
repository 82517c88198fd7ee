"""Resize and RoiAlign, where PopART's results are not ONNX's."""

from __future__ import annotations

from typing import Any, Callable, Iterator

import numpy as np

from ipu.builder.autodiff.walk import no_rule, through
from ipu.builder.ops.shapes import split, swapaxes
from ipu.builder.records import costs, ranges
from ipu.builder.records.common import by_onnx, constant_input, fixed, move_attributes, only
from ipu.builder.records.kernels import floats, longs
from ipu.builder.records.simulation import Translator
from ipu.builder.roi_align import pyramid_align
from ipu.builder.tensor import Tensor, as_tensor, emit, parameter
from ipu.ir.dtypes import FLOAT32, Info
from ipu.ir.graph import Node, Value
from ipu.ir.inference import require
from ipu.ir.record import define

_HALF, _CUBIC = np.float32(0.5), np.float32(-0.75)  # PopART does not read cubic_coeff_a
# From the places of an output axis, its scale and the input's size, to places in the input. All in float32.
_POSITIONS: dict[str, Callable[[np.ndarray, Any, Any], np.ndarray]] = {
    "half_pixel": lambda at, scale, size: (at + _HALF) / scale - _HALF,
    "pytorch_half_pixel": lambda at, scale, size: ((at + _HALF) / scale - _HALF) * (size * scale > 1),
    "asymmetric": lambda at, scale, size: at / scale,
    "align_corners": lambda at, scale, size: at * (size - 1) / np.float32(size * scale - 1 or 1),
}
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda at: np.floor(at) + (at - np.floor(at) > _HALF),
    "round_prefer_ceil": lambda at: np.floor(at) + (at - np.floor(at) >= _HALF),
    "floor": np.floor,
    "ceil": np.ceil,
    "pytorch": np.floor,
}


def _scales(node: Node) -> np.ndarray:
    """PopART turns sizes into float32 scales, and those back into sizes."""
    shape, first = node.inputs[0].info.shape, 1 if len(node.inputs) == 2 else 2
    given = {index: constant_input(node, index) for index in range(first, len(node.inputs)) if node.inputs[index]}
    used = [(index, value.astype(np.float32)) for index, value in given.items() if value.size]
    require([value.shape for _, value in used] == [(len(shape),)], "needs either a scale or a size for each axis")
    index, value = used[0]
    return value / np.array(shape, np.float32) if index == 3 else value


def _resize_shape(node: Node, x: Info, *rest: Info) -> list[Info]:
    return [Info(tuple(map(int, np.array(x.shape, np.float32) * _scales(node))), x.dtype)]


def _resize_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor, roi: Any, scales: Any, sizes: Any = None) -> Tensor:
    """Each axis is resized by a matrix, which is what the same op makes of an identity matrix."""
    if node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise no_rule(node)
    nothing = as_tensor([], "float32")
    for axis, (old, new) in enumerate(zip(x.shape, y.shape)):
        if sizes is not None and sizes.size:
            same, target = old == new, [nothing, parameter([old, new])]
        else:
            same, target = fixed(scales)[axis] == 1, [as_tensor([1, fixed(scales)[axis]], "float32")]
        if not same:
            matrix = emit("Resize", as_tensor(np.eye(old), x.dtype), nothing, *target, **node.own_attrs)
            dy = swapaxes(swapaxes(dy, axis, -1) @ matrix.T, axis, -1)
    return dy


def _taps(node: Node, old: int, new: int, scale: np.float32) -> list[tuple[np.ndarray, np.ndarray | None]]:
    """The input places that make up each output place, with their weights."""
    mode, rounding = node.attrs.get("mode", "nearest"), node.attrs.get("nearest_mode", "round_prefer_floor")
    position = node.attrs.get("coordinate_transformation_mode", "half_pixel")
    position = "asymmetric" if (mode, rounding) == ("nearest", "pytorch") else position
    at = _POSITIONS[position](np.arange(new, dtype=np.float32), scale, np.float32(old))
    if mode == "nearest":
        return [(np.arange(old) if rounding == "pytorch" and old == new else _ROUNDINGS[rounding](at), None)]
    below, part = np.floor(at), at - np.floor(at)
    if mode == "linear":
        return [(below, 1 - part), (below + 1, part)]
    near = [((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1 for d in (part, 1 - part)]
    far = [((_CUBIC * d - 5 * _CUBIC) * d + 8 * _CUBIC) * d - 4 * _CUBIC for d in (part + 1, 1 - part + 1)]
    return [(below + offset, weight) for offset, weight in enumerate([far[0], *near, far[1]], start=-1)]


def _resize(t: Translator, node: Node, x: str, *parameters: str) -> str:
    shape, result = t.info(node).shape, t.result(node).shape
    for axis, scale in reversed(list(enumerate(_scales(node)))):
        if scale == 1:
            continue
        terms = []
        for places, weights in _taps(node, shape[axis], result[axis], scale):
            term = t("Gather", x, longs(places).clip(0, shape[axis] - 1), axis=axis)
            along = [-1] + [1] * (len(shape) - axis - 1)
            terms.append(term if weights is None else t("Mul", t.cast(term, FLOAT32), floats(weights).reshape(along)))
        x = t("Sum", *terms) if terms[1:] else terms[0]
    return x


def _resize_limits(node: Node, patterns: Any) -> Iterator[str]:
    modes = {"nearest_mode": tuple(_ROUNDINGS), "coordinate_transformation_mode": tuple(_POSITIONS)}
    return only(node, exclude_outside=(0,), mode=("nearest", "linear", "cubic"), **modes)


def _upgrade(node: Node) -> None:
    """Upsample, and the Resize of opset 10, use PopART's own mode, which rounds down from asymmetric positions."""
    move_attributes(scales=np.float32)(node)
    node.attrs.setdefault("nearest_mode", "pytorch")
    roi = Value.holding(f"{node.outputs[0].name}/roi", np.zeros(0, np.float32))
    node.op, node.inputs = "Resize", [node.inputs[0], roi, *node.inputs[1:]]


_RESIZE: dict[str, Any] = {
    "gradient": _resize_gradient,
    "cost": costs.exchanging(),
    "range": ranges.same,
    "simulate": _resize,
    "gradient_inputs": 1,
    "upgrade": _upgrade,
}
define("", "Resize", shape=_resize_shape, constant_inputs=(1, 2, 3), limits=_resize_limits, **_RESIZE)
define("", "Upsample", shape=by_onnx, constant_inputs=(1,), lacking_opsets=(6, 7, 8, 10, 11), **_RESIZE)


def _roi_align_shape(node: Node, x: Info, rois: Info, images: Info) -> list[Info]:
    return by_onnx(node, x, rois, Info(images.shape, np.dtype(np.int64)))  # PopART's takes int32 picture numbers


def _roi_align_gradient(
    node: Node, dy: Tensor, y: Tensor, x: Tensor, rois: Tensor, images: Tensor
) -> list[Tensor | None]:
    scales, ratio = [node.attrs.get("spatial_scale", 1.0)] * len(x), node.attrs.get("sampling_ratio", 1)

    def pooled(x: Tensor) -> list[Tensor]:
        return [pyramid_align(split(x, len(x)), scales, rois[None], images[None], y.shape[2:], ratio, False)]

    return through(pooled, [dy], x)


def _roi_align(t: Translator, node: Node, x: str, rois: str, images: str) -> str:
    attrs = {"sampling_ratio": 1, "output_height": 7, "output_width": 7, **node.own_attrs, "mode": "avg"}
    return t("RoiAlign", x, rois, t.cast(images, np.int64), coordinate_transformation_mode="output_half_pixel", **attrs)


def _roi_align_limits(node: Node, patterns: Any) -> Iterator[str]:
    if node.attrs.get("sampling_ratio", 1) < 1:
        yield "sampling_ratio must be 1 or more; bF.roi_align has the adaptive form"


define(
    "",
    "RoiAlign",
    shape=_roi_align_shape,
    gradient=_roi_align_gradient,
    cost=costs.exchanging(),
    range=ranges.unknown,
    simulate=_roi_align,
    floats_only=True,
    gradient_inputs=1,
    limits=_roi_align_limits,
)
