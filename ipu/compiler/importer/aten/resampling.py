"""Interpolation and sampling."""

from __future__ import annotations

import functools
from typing import Any, Iterator, Sequence

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.compiler.importer.aten.registry import aten, wide
from ipu.compiler.importer.rules import resampling as onnx
from ipu.ir.dtypes import Info


def _steps(x: Tensor, out: Info, scales: Sequence[Any]) -> Iterator[tuple[int, int, int, np.float32]]:
    """Each axis with its sizes and the distance between samples, which follows the scale if one was asked for."""
    scales = [*(scales[0] if isinstance(scales[0], list) else scales), None, None]
    for axis, (old, new, scale) in enumerate(zip(x.shape[2:], out.shape[2:], scales), 2):
        yield axis, old, new, np.float32(1 / scale) if scale else np.float32(old) / np.float32(new)


def _nearest(offset: float, x: Tensor, size: Any, *scales: Any, out: Info) -> Tensor:
    for axis, old, new, step in _steps(x, out, scales):
        step = np.float32(old / new) if not offset and new in (old, 2 * old) else step
        places = (np.arange(new, dtype=np.float32) + np.float32(offset)) * step
        x = onnx.pick_along(x, axis, np.minimum(places.astype(int), old - 1))
    return x


def _blended(cubic: float | None, smooth: bool, x: Tensor, size: Any, corners: bool, *scales: Any, out: Info) -> Tensor:
    x = x if x.dtype.kind == "f" else wide(x)
    for axis, old, new, step in _steps(x, out, scales):
        if old == new and (step == 1 or corners or smooth or cubic is None):
            continue
        distance = (old - 1) / (new - 1) if corners and new > 1 else 0.0 if corners else float(step)
        at = np.arange(new) * distance if corners and not smooth else (np.arange(new) + 0.5) * distance - 0.5
        indices, weights = onnx.filter_taps(at, cubic, 1 / max(distance, 1) if smooth else 1)
        x = onnx.blend(x, axis, indices, weights * ((indices >= 0) & (indices < old)) if smooth else weights)
    return x if out.dtype.kind == "f" else bF.round(bF.clip(x, 0.0, 255.0))


for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    aten(f"upsample_nearest{_rank}d")(functools.partial(_nearest, 0))
    aten(f"_upsample_nearest_exact{_rank}d")(functools.partial(_nearest, 0.5))
    aten(f"upsample_{_linear}{_rank}d")(functools.partial(_blended, None, False))
aten("upsample_bicubic2d")(functools.partial(_blended, -0.75, False))
aten("_upsample_bilinear2d_aa")(functools.partial(_blended, None, True))
aten("_upsample_bicubic2d_aa")(functools.partial(_blended, -0.5, True))


@aten("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    how, outside = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    return onnx.grid_sample(x, grid, align_corners=corners, mode=how, padding_mode=outside)
