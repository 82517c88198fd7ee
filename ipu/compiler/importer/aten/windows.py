"""Convolutions, pools and windows."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Sequence

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.compiler.importer.aten.registry import aten, wide
from ipu.compiler.importer.rules import windows as onnx
from ipu.compiler.importer.rules.indexing import scatter_rows
from ipu.compiler.importer.rules.shapes import on_axis
from ipu.compiler.importer.rules.windows import Window
from ipu.ir.dtypes import Info

Sizes = Sequence[int]


def _each(values: int | Sizes, rank: int) -> list[int]:
    return np.broadcast_to(values, rank).tolist()


def spatial(names: str, ranks: str = "123") -> Callable[[Any], Any]:
    """Register a rule for each rank, which stands for # in its names. Its input has a batch axis, given or not."""

    def register(function: Any) -> Any:
        for rank in map(int, ranks):

            def rule(x: Tensor, *arguments: Any, out: Info, rank: int = rank) -> Any:
                return function(x.reshape([-1, *x.shape[-rank - 1 :]]), out.shape[-rank:], *arguments)

            aten(names.replace("#", str(rank)))(rule)
        return function

    return register


@aten("convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
) -> Tensor:
    strides, pads, dilations, extra = (_each(values, x.ndim - 2) for values in (stride, padding, dilation, extra))
    options: dict[str, Any] = {"strides": strides, "pads": pads * 2, "dilations": dilations, "group": groups}
    if transposed:
        return onnx.conv_transpose(x, weight, bias, output_padding=extra, **options)
    return onnx.conv(x, weight, bias, **options)


def _window(sizes: Sizes, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Any, ceil_mode: bool) -> Window:
    kernel, stride, padding, dilation = (_each(v, len(sizes)) for v in (kernel, stride or kernel, padding, dilation))
    return Window.over(tuple(sizes), kernel, stride, dilation, padding * 2, ceil_mode=ceil_mode)


@spatial("max_pool#d max_pool#d_with_indices")
def max_pool(x: Tensor, sizes: Sizes, *options: Any) -> list[Tensor]:
    w, x = _window(x.shape[2:], *options), x if x.dtype.kind == "f" else wide(x)
    largest = _largest(x, w.positions())
    if w.is_native:
        largest[0] = bF.max_pool(x, w.kernel, stride=w.strides, padding=w.pads, ceil_mode=w.ceil_mode)
    return largest


def _largest(x: Tensor, positions: Sequence[np.ndarray]) -> list[Tensor]:
    """The largest value of each window, and its first place in the flattened channel.

    For each axis, `positions` are [windows, kernel] coordinates. One outside the input stands for the window's first
    that is inside.
    """
    places, stride = None, 1
    for axis, at in reversed(list(enumerate(positions, 2))):
        inside = (at >= 0) & (at < x.shape[axis])
        at, size = np.where(inside, at, np.take_along_axis(at, inside.argmax(1)[:, None], 1)), x.shape[axis]
        windows = bF.gather(x, at, axis)
        best = bF.argmax(windows, axis + 1, keepdims=True)
        here = bF.constant(at.reshape([1] * axis + [*at.shape] + [1] * (x.ndim - axis - 1)) * stride)
        here = here if places is None else bF.gather(places, at, axis) + here
        x, places = (bF.take_along_axis(part, best, axis + 1).squeeze(axis + 1) for part in (windows, here))
        stride *= size
    return [x, places]  # type: ignore[list-item]


@spatial("avg_pool#d")
def avg_pool(
    x: Tensor,
    sizes: Sizes,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    padded: bool,
    divisor: Any = None,
) -> Tensor:
    w = _window(x.shape[2:], kernel, stride, padding, 1, ceil_mode)
    if x.dtype.kind == "f" and w.is_native and not divisor:
        return bF.avg_pool(x, w.kernel, stride=w.strides, padding=w.pads, ceil_mode=ceil_mode, count_include_pad=padded)
    limits = zip(w.positions(), w.sizes, w.pads[:, 0] * padded)
    counts = [((places >= -more) & (places < size + more)).sum(1) for places, size, more in limits]
    return bF.sum(w.elements(wide(x), 0), -1) / (divisor or functools.reduce(np.multiply.outer, counts))


def _adaptive(old: int, new: int) -> np.ndarray:
    """Each window's coordinates. A shorter window is filled with -1."""
    starts, ends = np.arange(new) * old // new, -(np.arange(1, new + 1) * -old // new)
    places = starts[:, None] + np.arange((ends - starts).max())
    return np.where(places < ends[:, None], places, -1)


@spatial("adaptive_max_pool#d")
def adaptive_max_pool(x: Tensor, sizes: Sizes, given: Any) -> list[Tensor]:
    largest = _largest(x, list(map(_adaptive, x.shape[2:], sizes)))
    if not np.remainder(x.shape[2:], sizes).any():
        largest[0] = bF.max_pool(x, np.floor_divide(x.shape[2:], sizes))
    return largest


@spatial("adaptive_avg_pool#d _adaptive_avg_pool#d")
def adaptive_avg_pool(x: Tensor, sizes: Sizes, given: Any) -> Tensor:
    if math.prod(sizes) == 1:
        return bF.global_avg_pool(x)
    if not np.remainder(x.shape[2:], sizes).any():
        return x if x.shape[2:] == sizes else bF.avg_pool(x, np.floor_divide(x.shape[2:], sizes))
    for axis, places in enumerate(map(_adaptive, x.shape[2:], sizes), 2):
        padded = bF.pad(x, [(0, int(other == axis)) for other in range(x.ndim)])
        x = bF.sum(bF.gather(padded, places, axis), axis + 1) / on_axis((places >= 0).sum(1), axis, x.ndim)
    return x


@spatial("fractional_max_pool#d", "23")
def fractional_max_pool(x: Tensor, sizes: Sizes, kernel: Sizes, given: Any, samples: Tensor) -> list[Tensor]:
    """Each channel has its own windows, placed by a sample for each axis. In 2-D, the width's comes first."""
    rank, kernel = len(sizes), _each(kernel, len(sizes))
    samples, places = wide(samples).reshape([*x.shape[:2], rank]), bF.constant(0)
    for axis, (old, new, width) in enumerate(zip(x.shape[2:], sizes, kernel)):
        sample, step = samples[..., 1 - axis if rank == 2 else axis, None], (old - width) / max(new - 1, 1)
        starts = bF.cast((sample + np.arange(new)) * step, "int32") - bF.cast(sample * step, "int32")
        at = bF.where(np.arange(new) < new - 1, starts, old - width)[..., None] + np.arange(width)
        places = places * old + bF.unsqueeze(at, [2 + other for other in range(2 * rank) if other % rank != axis])
    places = places.reshape([*x.shape[:2], -1, math.prod(kernel)])
    windows = bF.take_along_axis(x.flatten(2)[..., None], places, 2)
    best = bF.argmax(windows, -1, keepdims=True)
    return [bF.take_along_axis(part, best, -1) for part in (windows, places)]


@spatial("max_unpool#d", "23")
def max_unpool(x: Tensor, sizes: Sizes, places: Tensor, *options: Any) -> Tensor:
    channels, area = math.prod(x.shape[:2]), math.prod(sizes)
    rows = places.reshape([channels, -1]) + np.arange(channels)[:, None] * area
    return scatter_rows(bF.zeros([channels * area, 1], x.dtype), rows, x.reshape([-1, 1]), "none")


@aten("im2col")
def im2col(x: Tensor, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Tensor:
    window = _window(x.shape[-2:], kernel, stride, padding, dilation, False)
    return bF.moveaxis(window.elements(x.reshape([-1, *x.shape[-3:]]), 0), -1, 2)


@aten("col2im")
def col2im(x: Tensor, sizes: Sizes, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Tensor:
    sizes, kernel, dilation, padding, stride = (_each(v, 2) for v in (sizes, kernel, dilation, padding, stride))
    x = x.reshape([-1, *x.shape[-2:]])
    return onnx.col2im(x, sizes, kernel, dilations=dilation, pads=padding * 2, strides=stride)
