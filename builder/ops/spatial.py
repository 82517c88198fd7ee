"""Convolution, pooling and resizing of [N, C, ...] tensors, with torch's arguments and weight layouts."""

from __future__ import annotations

from typing import Any, Sequence, Union

import numpy as np

from ipu.builder.graph import op
from ipu.builder.ops.elementwise import align
from ipu.builder.ops.indexing import gather
from ipu.builder.ops.reductions import mean
from ipu.builder.ops.shapes import flip, pad, swapaxes
from ipu.builder.tensor import Tensor, emit
from ipu.errors import ShapeError

Sizes = Union[int, Sequence[int], np.ndarray]


def _per_axis(x: Tensor, name: str, value: Sizes, least: int = 1) -> list[int]:
    if x.ndim < 3:
        raise ShapeError("needs an input [N, C, ...] with at least one spatial axis")
    sizes = np.atleast_1d(value).tolist()
    sizes = sizes * (x.ndim - 2) if len(sizes) == 1 else sizes
    if len(sizes) != x.ndim - 2 or not all(isinstance(size, int) and size >= least for size in sizes):
        raise ShapeError(f"{name} must be one or {x.ndim - 2} integers of {least} or more, not {value!r}")
    return sizes


def _pads(x: Tensor, padding: Any) -> list[int]:
    """ONNX's order, all befores then all afters, from one size, a size an axis, or a pair an axis."""
    before, after = np.transpose(padding) if np.ndim(padding) == 2 else (padding, padding)
    return _per_axis(x, "padding", before, 0) + _per_axis(x, "padding", after, 0)


def _convolution(
    onnx_op: str,
    x: Tensor,
    weight: Any,
    bias: Any,
    stride: Sizes,
    padding: Any,
    dilation: Sizes,
    **attrs: Any,
) -> Tensor:
    inputs = align(x, weight) if bias is None else align(x, weight, bias)
    strides, dilations = _per_axis(x, "stride", stride), _per_axis(x, "dilation", dilation)
    kernel = list(inputs[1].shape[2:])
    return emit(
        onnx_op,
        *inputs,
        kernel_shape=kernel,
        strides=strides,
        pads=_pads(x, padding),
        dilations=dilations,
        **attrs,
    )


@op
def conv(
    x: Tensor,
    weight: Any,
    bias: Any = None,
    *,
    stride: Sizes = 1,
    padding: Any = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve over 1, 2 or 3 axes. `weight` is [outputs, inputs / groups, *kernel]."""
    return _convolution("Conv", x, weight, bias, stride, padding, dilation, group=groups)


@op
def conv_transpose(
    x: Tensor,
    weight: Any,
    bias: Any = None,
    *,
    stride: Sizes = 1,
    padding: Any = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """The transpose of `conv`. `weight` is [inputs, outputs / groups, *kernel]."""
    extra = _per_axis(x, "output_padding", output_padding, 0)
    x, weight = align(x, weight)
    gaps = _per_axis(x, "dilation", dilation)
    if all(gap == 1 or size == 1 for gap, size in zip(gaps, weight.shape[2:])):
        return _convolution("ConvTranspose", x, weight, bias, stride, padding, 1, group=groups, output_padding=extra)
    # PopART's ConvTranspose has no dilation, and zeros between the weights would make NaN of an infinite pixel.
    # So the zeros of the stride go between the pixels, and a plain convolution follows with the kernel turned round.
    if weight.ndim != x.ndim or x.shape[1] != len(weight) or len(weight) % groups:
        raise ShapeError(
            f"needs weights [{x.shape[1]}, outputs / groups, *kernel], whose rows divide into {groups} groups"
        )
    reach = np.multiply(gaps, np.subtract(weight.shape[2:], 1))
    widths = (reach - np.reshape(_pads(x, padding), (2, -1)) + [[0] * len(extra), extra]).T
    for axis, step in enumerate(_per_axis(x, "stride", stride), start=2):
        if step > 1:
            after = [(0, (other == axis + 1) * (step - 1)) for other in range(x.ndim + 1)]
            x = pad(x.unsqueeze(axis + 1), after).flatten(axis, axis + 1)[(slice(None),) * axis + (slice(1 - step),)]
    turned = swapaxes(flip(weight, range(2, x.ndim)).reshape(groups, -1, *weight.shape[1:]), 1, 2).flatten(0, 1)
    y = conv(x, turned, bias, padding=np.maximum(widths, 0), dilation=gaps, groups=groups)
    y = y[(..., *(slice(before, -after or None) for before, after in np.maximum(-widths, 0).tolist()))]
    if 0 in y.shape[2:]:
        raise ShapeError("the padding leaves nothing of the result")
    return y


def _pool(onnx_op: str, x: Tensor, kernel: Sizes, stride: Sizes | None, pads: list[int], ceil_mode: bool) -> Tensor:
    kernels, strides = (
        _per_axis(x, "kernel", kernel),
        _per_axis(x, "stride", kernel if stride is None else stride),
    )
    for axis, (size, width, step) in enumerate(zip(x.shape[2:], kernels, strides)):
        after = axis + len(kernels)
        if max(pads[axis], pads[after]) >= width or size + pads[axis] + pads[after] < width:
            raise ShapeError(f"the kernel {kernels} must be larger than the padding and fit the padded input")
        # Libraries disagree on ceil_mode's last window, so it is written as padding, by torch's rule.
        room = size + pads[axis] + pads[after] - width
        if ceil_mode and room % step and room + -room % step < size + pads[axis]:
            pads[after] += -room % step
    return emit(onnx_op, x, kernel_shape=kernels, strides=strides, pads=pads)


@op
def max_pool(
    x: Tensor, kernel: Sizes, *, stride: Sizes | None = None, padding: Any = 0, ceil_mode: bool = False
) -> Tensor:
    """The largest value in each window. `stride` defaults to the kernel's size."""
    return _pool("MaxPool", x, kernel, stride, _pads(x, padding), ceil_mode)


@op
def avg_pool(
    x: Tensor,
    kernel: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window, in which padding counts as zeros unless `count_include_pad` is off."""
    pads = _pads(x, padding)
    if not count_include_pad or not any(pads):
        return _pool("AveragePool", x, kernel, stride, pads, ceil_mode)
    # PopART never counts padding, so the zeros are made part of the input.
    rank = x.ndim - 2
    y = _pool(
        "AveragePool",
        pad(x, [(0, 0), (0, 0), *zip(pads, pads[rank:])]),
        kernel,
        stride,
        [0] * 2 * rank,
        ceil_mode,
    )
    steps = _per_axis(x, "stride", kernel if stride is None else stride)
    starts_inside = [slice(-(-(size + before) // step)) for size, before, step in zip(x.shape[2:], pads, steps)]
    return y[(..., *starts_inside)]


@op
def global_avg_pool(x: Tensor) -> Tensor:
    """The mean of each channel, shaped [N, C]."""
    return mean(x, range(2, x.ndim))


@op
def resize(x: Tensor, size: Sizes, *, mode: str = "nearest", align_corners: bool = False) -> Tensor:
    """Resample the spatial axes to `size`, as torch's `interpolate` does in mode "nearest" or "linear".

    Each axis is a gather at positions fixed now. PopART's own Resize rounds sizes and positions its own way.
    """
    if mode not in ("nearest", "linear", "bilinear"):
        raise ShapeError(f"the mode is 'nearest' or 'linear', not {mode!r}")
    for axis, new in enumerate(_per_axis(x, "size", size), start=2):
        old, steps = x.shape[axis], np.arange(new)
        if new == old:
            continue
        if mode == "nearest":
            source = steps.astype(np.float32) * (np.float32(old) / np.float32(new))
            x = gather(x, np.minimum(source.astype(int), old - 1), axis)
            continue
        position = steps * (old - 1) / max(new - 1, 1) if align_corners else (steps + 0.5) * old / new - 0.5
        position = position.clip(0, old - 1)
        low = position.astype(int)
        taps = np.stack([low, np.minimum(low + 1, old - 1)])
        taps, weights = without_zero_weights(taps, np.stack([1 - (position - low), position - low]), x.info.dtype)
        weights = weights.reshape([2, -1] + [1] * (x.ndim - axis - 1))
        x = gather(x, taps[0], axis) * weights[0] + gather(x, taps[1], axis) * weights[1]
    return x


def without_zero_weights(taps: np.ndarray, weights: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The same blend of [taps, results] places, in which no infinite pixel is multiplied by 0.

    A tap that has no weight in `dtype` reads the heaviest one's place, and shares its weight.
    """
    idle, heaviest = weights.astype(dtype if dtype.kind == "f" else np.float32) == 0, weights.argmax(0)[None]
    sharing = idle | (np.arange(len(taps))[:, None] == heaviest)
    place, weight = (np.take_along_axis(values, heaviest, 0) for values in (taps, weights))
    return np.where(sharing, place, taps), np.where(sharing, weight / sharing.sum(0), weights)
