"""Resize, LRN and ConvTranspose, where PopART's are not ONNX Runtime's. Importing this registers them."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from ipu.builder.inference import resize_scales, transposed_pads
from ipu.builder.ir import Node
from ipu.ir.dtypes import FLOAT32
from ipu.sim.translate import Translator, floats, longs, rule

_HALF, _CUBIC = np.float32(0.5), np.float32(-0.75)  # PopART does not read cubic_coeff_a
# From the places of an output axis, its scale and the input's size, to places in the input. All in float32.
POSITIONS: dict[str, Callable[[np.ndarray, Any, Any], np.ndarray]] = {
    "half_pixel": lambda at, scale, size: (at + _HALF) / scale - _HALF,
    "pytorch_half_pixel": lambda at, scale, size: ((at + _HALF) / scale - _HALF) * (size * scale > 1),
    "asymmetric": lambda at, scale, size: at / scale,
    "align_corners": lambda at, scale, size: at * (size - 1) / np.float32(size * scale - 1 or 1),
}
ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda at: np.floor(at) + (at - np.floor(at) > _HALF),
    "round_prefer_ceil": lambda at: np.floor(at) + (at - np.floor(at) >= _HALF),
    "floor": np.floor,
    "ceil": np.ceil,
    "pytorch": np.floor,
}


def _taps(node: Node, old: int, new: int, scale: np.float32) -> list[tuple[np.ndarray, np.ndarray | None]]:
    """The input places that make up each output place, with their weights."""
    mode, rounding = node.attrs.get("mode", "nearest"), node.attrs.get("nearest_mode", "round_prefer_floor")
    position = node.attrs.get("coordinate_transformation_mode", "half_pixel")
    position = "asymmetric" if (mode, rounding) == ("nearest", "pytorch") else position
    at = POSITIONS[position](np.arange(new, dtype=np.float32), scale, np.float32(old))
    if mode == "nearest":
        return [(np.arange(old) if rounding == "pytorch" and old == new else ROUNDINGS[rounding](at), None)]
    below, part = np.floor(at), at - np.floor(at)
    if mode == "linear":
        return [(below, 1 - part), (below + 1, part)]
    near = [((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1 for d in (part, 1 - part)]
    far = [((_CUBIC * d - 5 * _CUBIC) * d + 8 * _CUBIC) * d - 4 * _CUBIC for d in (part + 1, 1 - part + 1)]
    return [(below + offset, weight) for offset, weight in enumerate([far[0], *near, far[1]], start=-1)]


@rule("Resize")
def _resize(t: Translator, node: Node, x: str, *parameters: str) -> str:
    shape, result = t.info(node).shape, t.result(node).shape
    for axis, scale in reversed(list(enumerate(resize_scales(node, t.model)))):
        if scale == 1:
            continue
        terms = []
        for places, weights in _taps(node, shape[axis], result[axis], scale):
            term = t("Gather", x, longs(places).clip(0, shape[axis] - 1), axis=axis)
            along = [-1] + [1] * (len(shape) - axis - 1)
            terms.append(term if weights is None else t("Mul", t.cast(term, FLOAT32), floats(weights).reshape(along)))
        x = t("Sum", *terms) if terms[1:] else terms[0]
    return x


@rule("LRN")
def _lrn(t: Translator, node: Node, x: str) -> str:
    """ONNX Runtime's takes only odd sizes and four dimensions."""
    shape, attrs = t.info(node).shape, {"alpha": 1e-4, "beta": 0.75, "bias": 1.0, **node.attrs}
    size = attrs["size"]
    squares = t.reshape(t("Mul", x, x), [shape[0], 1, shape[1], -1])
    weights = np.full((1, 1, size, 1), attrs["alpha"] / size, np.float32)
    scale = t("Conv", squares, weights, floats([attrs["bias"]]), pads=[(size - 1) // 2, 0, size // 2, 0])
    return t("Mul", x, t("Pow", t.reshape(scale, shape), floats(-attrs["beta"])))


@rule("ConvTranspose")
def _conv_transpose(t: Translator, node: Node, *inputs: str) -> str:
    attrs = {key: value for key, value in node.own_attrs.items() if key not in ("auto_pad", "output_shape")}
    return t("ConvTranspose", *inputs, **{**attrs, "pads": transposed_pads(node, t.info(node), t.info(node, 1))[0]})
