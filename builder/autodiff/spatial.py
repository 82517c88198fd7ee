"""Gradients of convolution and pooling."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

import numpy as np

from ipu.builder.autodiff.elementwise import divide_by_count
from ipu.builder.autodiff.indexing import resize_edges, scatter_sum
from ipu.builder.autodiff.walk import gradient
from ipu.builder.ir import Info, Node
from ipu.builder.ops.elementwise import cast
from ipu.builder.ops.indexing import gather
from ipu.builder.ops.reductions import argmax, sum
from ipu.builder.ops.shapes import flatten, reshape, swapaxes, transpose
from ipu.builder.ops.spatial import conv, conv_transpose
from ipu.builder.tensor import Tensor, as_tensor, emit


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


def _widen(narrow: Tensor, weight: Any, window: Window, groups: int) -> Tensor:
    """The transposed convolution that undoes the window's change of shape."""
    short = np.maximum(-window.after, 0)
    # ONNX wants output_padding below the stride; what is beyond that is plain zeros.
    extra = np.minimum(short, window.strides - 1)
    options: Any = {"stride": window.strides, "padding": window.padding, "dilation": window.dilations, "groups": groups}
    wide = conv_transpose(narrow, weight, output_padding=extra, **options)
    return resize_edges(wide, [(0, 0), (0, 0), *((0, rest) for rest in short - extra)])


def _weight_gradient(wide: Tensor, narrow: Tensor, window: Window, groups: int) -> Tensor:
    """A convolution that sums over the batch, with `narrow` as its kernel."""
    batch, channels, *space = wide.shape
    # A group's channels become the batch, and (group, sample) the channels.
    image = transpose(reshape(wide, [batch, groups, channels // groups, -1]), [2, 1, 0, 3])
    image = reshape(image, [channels // groups, groups * batch, *space])
    image = resize_edges(image, [(0, 0), (0, 0), *((0, min(after, 0)) for after in window.after)])
    options: Any = {"stride": window.dilations, "padding": window.padding, "dilation": window.strides, "groups": groups}
    return swapaxes(conv(image, swapaxes(narrow, 0, 1), **options), 0, 1)


def _bias_gradient(dy: Tensor) -> Tensor:
    return sum(sum(flatten(dy, 2), 2), 0)


@gradient("Conv")
def _conv(node: Node, dy: Tensor, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    window, groups = Window.of(node, x, y, weight.shape[2:]), node.attrs.get("group", 1)
    return _widen(dy, weight, window, groups), _weight_gradient(x, dy, window, groups), _bias_gradient(dy)


@gradient("ConvTranspose")
def _conv_transpose(node: Node, dy: Tensor, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    window, groups = Window.of(node, y, x, weight.shape[2:]), node.attrs.get("group", 1)
    used = resize_edges(dy, [(0, 0), (0, 0), *((0, min(after, 0)) for after in window.after)])
    dx = conv(used, weight, stride=window.strides, padding=window.padding, dilation=window.dilations, groups=groups)
    return dx, _weight_gradient(dy, x, window, groups), _bias_gradient(dy)


@gradient("AveragePool")
def _average_pool(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    window = Window.of(node, x, y, node.attrs["kernel_shape"])
    shares = divide_by_count(dy, window.positions()[1].sum(1).reshape(y.shape[2:]))
    planes = reshape(shares, [-1, 1, *y.shape[2:]])
    return reshape(_widen(planes, np.ones([1, 1, *window.kernel]), window, 1), x.shape)


@gradient("MaxPool")
def _max_pool(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """The first maximum of each window takes its gradient."""
    # Padding is read as the nearest element, which is in the same window and so changes no maximum.
    positions, _ = Window.of(node, x, y, node.attrs["kernel_shape"]).positions()
    planes = x.shape[0] * x.shape[1]
    winners = argmax(gather(reshape(x, [planes, -1]).T, positions), 1)  # [outputs, planes]
    rows = np.arange(0, positions.size, positions.shape[1])[:, None]
    sources = emit("Gather", as_tensor(positions.ravel()), cast(winners, "int32") + rows, axis=0)
    return reshape(scatter_sum(reshape(dy, [planes, -1]), sources.T, 1, math.prod(x.shape[2:])), x.shape)
