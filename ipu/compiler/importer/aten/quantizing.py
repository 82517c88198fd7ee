"""Fake quantization: values are rounded to a grid, and the gradient passes straight through within its range."""

from __future__ import annotations

from typing import Any

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.compiler.importer.aten.registry import as_type, aten, wide
from ipu.compiler.importer.rules.shapes import on_axis
from ipu.ir.dtypes import FLOAT32


@aten("fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine_cachemask")
def per_tensor(x: Tensor, scale: Any, zero: Any, low: int, high: int) -> list[Tensor]:
    """The values, and which lie within the range. A zero point that is a float is added before the rounding."""
    is_real = isinstance(zero, Tensor) and zero.dtype.kind == "f"
    x, (scale, zero) = wide(x), (bF.detach(as_type(value, FLOAT32)) for value in (scale, zero))
    fixed = bF.detach(x)
    steps = bF.round(fixed * (1 / scale) + zero) if is_real else bF.round(fixed * (1 / scale)) + zero
    inside = (steps >= low) & (steps <= high)
    y = (bF.where(inside, steps, bF.where(steps > high, float(high), float(low))) - zero) * scale
    return [y + bF.where(inside, x - fixed, 0), inside]


@aten("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def if_enabled(x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, low: int, high: int) -> list[Tensor]:
    y, inside = per_tensor(x, scale, zero, low, high)
    return [bF.where(enabled != 0, y, wide(x)), inside | (enabled == 0)]


@aten("fake_quantize_per_channel_affine fake_quantize_per_channel_affine_cachemask")
def per_channel(x: Tensor, scale: Any, zero: Any, axis: int, low: int, high: int) -> list[Tensor]:
    scale, zero = (on_axis(value, axis % x.ndim, x.ndim) for value in (scale, zero))
    return per_tensor(x, scale, zero, low, high)
