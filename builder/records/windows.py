"""How a kernel slides over an image, for the records of convolutions and pools."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np

from ipu.builder.ops.spatial import conv_transpose
from ipu.builder.records.common import resize_edges
from ipu.builder.tensor import Tensor
from ipu.ir.dtypes import Info
from ipu.ir.graph import Node


class Window(NamedTuple):
    """How a kernel slides over a wide image to give a narrow one. Each field has a number for each spatial axis."""

    wide: np.ndarray
    narrow: np.ndarray
    kernel: np.ndarray
    strides: np.ndarray
    dilations: np.ndarray
    before: np.ndarray

    @classmethod
    def of(cls, node: Node, wide: Tensor | Info, narrow: Tensor | Info, kernel: Sequence[int]) -> Window:
        rank = len(kernel)
        steps = [node.attrs.get(key, [1] * rank) for key in ("strides", "dilations")]
        pads = node.attrs.get("pads", [0] * rank)[:rank]
        window = cls(*map(np.array, (wide.shape[2:], narrow.shape[2:], kernel, *steps, pads)))
        mode = node.attrs.get("auto_pad", "")
        if mode.startswith("SAME") or "output_shape" in node.attrs:
            total = np.maximum(window.before + window.after + node.attrs.get("output_padding", 0), 0)
            return window._replace(before=(total + (mode != "SAME_UPPER")) // 2)
        return window

    @property
    def after(self) -> np.ndarray:
        """How far the last window reaches past the image; negative if it stops short."""
        return (self.narrow - 1) * self.strides + (self.kernel - 1) * self.dilations + 1 - self.before - self.wide

    @property
    def padding(self) -> np.ndarray:
        return np.stack([self.before, np.maximum(self.after, 0)], axis=1)

    def positions(self) -> tuple[np.ndarray, np.ndarray]:
        """For each [output, kernel element], the nearest flat position in the image, and whether it is inside."""
        outputs, offsets = (
            np.indices(shape.tolist()).reshape(len(shape), -1).T for shape in (self.narrow, self.kernel)
        )
        places = outputs[:, None] * self.strides + offsets * self.dilations - self.before
        nearest = places.clip(0, self.wide - 1)
        return np.ravel_multi_index(tuple(np.moveaxis(nearest, -1, 0)), self.wide), (nearest == places).all(-1)


def widen(narrow: Tensor, weight: Any, window: Window, groups: int) -> Tensor:
    """The transposed convolution that undoes the window's change of shape."""
    short = np.maximum(-window.after, 0)
    # ONNX wants output_padding below the stride; what is beyond that is plain zeros.
    extra = np.minimum(short, window.strides - 1)
    options: Any = {"stride": window.strides, "padding": window.padding, "dilation": window.dilations, "groups": groups}
    wide = conv_transpose(narrow, weight, output_padding=extra, **options)
    return resize_edges(wide, [(0, 0), (0, 0), *((0, rest) for rest in short - extra)])
