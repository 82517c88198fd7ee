"""Convolutions and pools.

PopART's `auto_pad` ignores dilation, its `ceil_mode` keeps a window that lies wholly in the padding, and it has
no dilated pool. So all padding is worked out here, and a pool that PopART lacks gathers its windows.
"""

import functools
import math
from dataclasses import dataclass
from typing import List, Optional, Tuple, Union

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.compiler.importer.problems import Refusal
from ipu.compiler.importer.registry import Context, Ints, choose, lowering
from ipu.compiler.importer.rules.indexing import scatter_rows
from ipu.compiler.importer.values import check_size

# The part of a total padding that goes before an axis.
_BEFORE = {"SAME_UPPER": lambda total: total // 2, "SAME_LOWER": lambda total: total - total // 2}


@dataclass
class Window:
    """A kernel's walk over the spatial axes of an input."""

    sizes: np.ndarray
    kernel: np.ndarray
    strides: np.ndarray
    dilations: np.ndarray
    pads: np.ndarray  # [axes, 2]
    ceil_mode: bool = False

    @classmethod
    def over(
        cls,
        sizes: Union[Ints, Tuple[int, ...]],
        kernel_shape: Union[Ints, Tuple[int, ...]],
        strides: Optional[Ints] = None,
        dilations: Optional[Ints] = None,
        pads: Optional[Ints] = None,
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
    ) -> "Window":
        rank = len(sizes)
        steps = [np.reshape(values or [1] * rank, rank) for values in (kernel_shape, strides, dilations)]
        if np.min(steps) < 1:
            raise ValueError("its kernel, strides and dilations must be 1 or more")
        explicit = choose("auto_pad", auto_pad or "NOTSET", {"NOTSET": True, **dict.fromkeys(("VALID", *_BEFORE))})
        widths = np.reshape(pads if pads and explicit else [0] * 2 * rank, (2, rank)).T
        window = cls(np.array(sizes), steps[0], steps[1], steps[2], widths, bool(ceil_mode and auto_pad not in _BEFORE))
        if auto_pad in _BEFORE:
            total = np.maximum((window.sizes - 1) // window.strides * window.strides + window.span - window.sizes, 0)
            window.pads = np.stack([_BEFORE[auto_pad](total), total - _BEFORE[auto_pad](total)], 1)
        return window

    @property
    def span(self) -> np.ndarray:
        return (self.kernel - 1) * self.dilations + 1

    @property
    def counts(self) -> np.ndarray:
        """The result's size along each axis."""
        room = self.sizes + self.pads.sum(1) - self.span
        counts = (-(-room // self.strides) if self.ceil_mode else room // self.strides) + 1
        if self.ceil_mode:
            counts -= (counts - 1) * self.strides >= self.sizes + self.pads[:, 0]
        if counts.min() < 1:
            raise ValueError(f"its kernel spans {self.span.tolist()}, more than the padded input {self.sizes.tolist()}")
        return counts

    @property
    def is_native(self) -> bool:
        """Whether PopART's own pools take it."""
        fits = self.sizes + self.pads.sum(1) >= self.kernel
        return bool((self.dilations == 1).all() and (self.pads.max(1) < self.kernel).all() and fits.all())

    def positions(self) -> List[np.ndarray]:
        """For each axis, [windows, kernel] coordinates in the input; those in the padding lie outside it."""
        check_size([int((self.counts * self.kernel).max())])
        walks = zip(self.counts, self.strides, self.kernel, self.dilations, self.pads[:, 0])
        return [np.arange(n)[:, None] * step + np.arange(k) * gap - before for n, step, k, gap, before in walks]

    def elements(self, x: Tensor, fill: float) -> Tensor:
        """Every window's elements: [N, C, *counts, kernel's size]."""
        rank = len(self.sizes)
        for axis, (places, size) in enumerate(zip(self.positions(), self.sizes)):
            inside, at = (places >= 0) & (places < size), 2 + 2 * axis
            x = bF.pad(x, [(0, int(a == at and not inside.all())) for a in range(x.ndim)], fill)
            x = bF.gather(x, np.where(inside, places, size), at)
        return x.transpose([0, 1, *range(2, x.ndim, 2), *range(3, x.ndim, 2)]).flatten(2 + rank)

    def flat_positions(self, order: str = "C") -> np.ndarray:
        """[*counts, kernel's size] positions in a flattened channel, or -1 in the padding."""
        rank = len(self.sizes)
        check_size([*self.counts.tolist(), *self.kernel.tolist()])
        flat, inside = np.zeros((), np.int64), np.ones((), bool)
        for axis, (places, size) in enumerate(zip(self.positions(), self.sizes)):
            places = np.expand_dims(places, [a for a in range(2 * rank) if a % rank != axis])
            flat = flat + places * np.prod(self.sizes[axis + 1 :] if order == "C" else self.sizes[:axis], dtype=int)
            inside = inside & (places >= 0) & (places < size)
        return np.where(inside, flat, -1).reshape([*self.counts, -1])


@lowering("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Optional[Tensor] = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Optional[Ints] = None,
    group: int = 1,
    kernel_shape: Optional[Ints] = None,
    pads: Optional[Ints] = None,
    strides: Optional[Ints] = None,
) -> Tensor:
    w = Window.over(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    return bF.conv(x, weight, bias, stride=w.strides, padding=w.pads, dilation=w.dilations, groups=group)


@lowering("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Optional[Tensor] = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Optional[Ints] = None,
    group: int = 1,
    kernel_shape: Optional[Ints] = None,
    output_padding: Optional[Ints] = None,
    output_shape: Optional[Ints] = None,
    pads: Optional[Ints] = None,
    strides: Optional[Ints] = None,
) -> Tensor:
    w = Window.over(x.shape[2:], weight.shape[2:], strides, dilations, pads, auto_pad)
    full = (w.sizes - 1) * w.strides + w.span
    extra = np.array(output_padding or 0)
    if output_shape or auto_pad in _BEFORE:
        sizes = np.array(output_shape[-len(full) :]) if output_shape else w.sizes * w.strides
        starts = _BEFORE.get(auto_pad, _BEFORE["SAME_LOWER"])(np.maximum(full + extra - sizes, 0))
    else:
        starts, sizes = w.pads[:, 0], full + extra - w.pads.sum(1)
    beyond = starts + sizes - full
    cuts = np.stack([starts, np.maximum(-beyond, 0)], 1)
    y = bF.conv_transpose(x, weight, stride=w.strides, padding=cuts, dilation=w.dilations, groups=group)
    y = bF.pad(y, [(0, 0), (0, 0), *((0, max(n, 0)) for n in beyond.tolist())])
    return y if bias is None else y + bias.reshape([-1] + [1] * (x.ndim - 2))


@lowering("MaxPool")
def max_pool(
    x: Tensor,
    *,
    context: Context,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Optional[Ints] = None,
    pads: Optional[Ints] = None,
    storage_order: int = 0,
    strides: Optional[Ints] = None,
) -> Tuple[Tensor, ...]:
    w = Window.over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    real = x if x.dtype.kind == "f" else bF.cast(x)  # ONNX pools only floats and bytes
    if w.is_native:
        y = bF.max_pool(real, w.kernel, stride=w.strides, padding=w.pads, ceil_mode=w.ceil_mode)
    else:
        y = bF.max(w.elements(real, -math.inf), -1)
    if context.outputs == 1:
        return (bF.cast(y, x.dtype),)
    best = bF.argmax(w.elements(real, -math.inf), -1, keepdims=True)
    places = bF.constant(w.flat_positions("F" if storage_order else "C")[None, None])
    channels = np.arange(x.shape[0] * x.shape[1]).reshape(x.shape[:2] + (1,) * (x.ndim - 2)) * math.prod(x.shape[2:])
    return bF.cast(y, x.dtype), bF.take_along_axis(places, best, -1)[..., 0] + channels


@lowering("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Optional[Ints] = None,
    pads: Optional[Ints] = None,
    strides: Optional[Ints] = None,
) -> Tensor:
    w = Window.over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if w.is_native:
        options = {"ceil_mode": w.ceil_mode, "count_include_pad": bool(count_include_pad)}
        return bF.avg_pool(x, w.kernel, stride=w.strides, padding=w.pads, **options)
    counted = zip(w.positions(), w.sizes, w.pads * count_include_pad)
    counts = [((places >= -before) & (places < size + after)).sum(1) for places, size, (before, after) in counted]
    if count_include_pad and (w.dilations > 1).any() and any(n[-1] < k for n, k in zip(counts, w.kernel)):
        raise Refusal(
            "ONNX's tests and ONNX Runtime disagree on what a dilated window counts past the padding's end",
            "Pad the input explicitly, and turn ceil_mode off.",
        )
    return bF.sum(w.elements(x, 0), -1) / functools.reduce(np.multiply.outer, counts)


@lowering("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Optional[Ints] = None,
    p: int = 2,
    pads: Optional[Ints] = None,
    strides: Optional[Ints] = None,
) -> Tensor:
    w = Window.over(x.shape[2:], kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return bF.cast(bF.sum(w.elements(abs(bF.cast(x)) ** p, 0), -1) ** (1 / p), x.dtype)


@lowering("GlobalAveragePool GlobalMaxPool")
def global_pool(x: Tensor, *, context: Context) -> Tensor:
    return (bF.max if context.node.op == "GlobalMaxPool" else bF.mean)(x, range(2, x.ndim), keepdims=True)


@lowering("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    return bF.cast(bF.sum(abs(bF.cast(x)) ** p, range(2, x.ndim), keepdims=True) ** (1 / p), x.dtype)


@lowering("MaxUnpool")
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Optional[Ints] = None,
    *,
    kernel_shape: Ints,
    pads: Optional[Ints] = None,
    strides: Optional[Ints] = None,
) -> Tensor:
    w = Window.over(x.shape[2:], kernel_shape, strides, None, pads)
    shape = output_shape or [*x.shape[:2], *((w.sizes - 1) * w.strides + w.kernel - w.pads.sum(1)).tolist()]
    return scatter_rows(bF.zeros([math.prod(shape), 1], x.dtype), indices, x.reshape([-1, 1]), "none").reshape(shape)


@lowering("Col2Im")
def col2im(
    x: Tensor,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: Optional[Ints] = None,
    pads: Optional[Ints] = None,
    strides: Optional[Ints] = None,
) -> Tensor:
    area, block = math.prod(image_shape), math.prod(block_shape)
    places = Window.over(image_shape, block_shape, strides, dilations, pads).flat_positions().reshape(-1, block).T
    updates = x.reshape([-1, places.size]).T
    # What falls in the padding goes to a spare row.
    image = scatter_rows(
        bF.zeros([area + 1, updates.shape[1]], x.dtype), bF.constant(places % (area + 1)), updates, "add"
    )
    return image[:area].T.reshape([len(x), -1, *image_shape])
