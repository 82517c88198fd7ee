"""RoIAlign with torchvision's values, from ops that PopART has. PopART's own RoiAlign gives other values.

A bin's mean is separable: a weight for each row of the map times a weight for each column. That gives two ways.

- Products multiply the map by both matrices of weights. Their cost grows with the map but not with the number of
  samples, so they alone can follow the adaptive count, which depends on the data.
- Gathers fetch the four neighbours of each sample. Their cost does not grow with the map, and they read all the
  levels of a pyramid in one pass.

Both take the boxes a few at a time, so that no intermediate tensor is much larger than `_CHUNK_BYTES`.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

import numpy as np

from ipu.builder.graph import op
from ipu.builder.ops import elementwise as ew
from ipu.builder.ops.indexing import embedding
from ipu.builder.ops.nn import relu
from ipu.builder.ops.shapes import concat, pad, split
from ipu.builder.ops.spatial import Sizes, _per_axis
from ipu.builder.tensor import Tensor, as_tensor
from ipu.errors import ShapeError
from ipu.ir.dtypes import FLOAT32, INT32

_CHUNK_BYTES = 2**25
_GATHER_COST = 40  # the multiply-adds of a matrix product that take as long as gathering one number
# Adaptive samples lie over half a pixel apart, so at most four reach a pixel; the search starts one early.
_CANDIDATES = 5


class _Bins(NamedTuple):
    """The bins of each box along one axis, in pixels of the map."""

    starts: Tensor  # [B, R, bins, 1]
    length: Tensor  # [B, R, 1, 1]

    def position(self, sample: Any, count: Any) -> Tensor:
        # In torchvision's order of operations, so that a sample on the map's edge falls on the same side.
        return self.starts + (sample + 0.5) * self.length / count


def _bins(rois: Tensor, scale: Any, output_size: Sequence[int], aligned: bool) -> list[_Bins]:
    """The rows' bins, then the columns'."""
    x1, y1, x2, y2 = split((rois * scale - (0.5 if aligned else 0.0))[..., None], 4, axis=2)
    found = []
    for low, high, count in zip((y1, x1), (y2, x2), output_size):
        length = (high - low if aligned else ew.maximum(high - low, 1.0)) / float(count)
        found.append(_Bins(low + length * np.arange(count)[:, None], length))
    return found


def _clamp(position: Tensor, size: Any) -> tuple[Tensor, Tensor]:
    """Positions moved onto the map, and 1 for those that count: up to a pixel outside it, and not NaN."""
    inside = (position >= -1.0) & (position <= size)
    return ew.minimum(relu(ew.where(inside, position, 0.0)), size - 1.0), ew.cast(inside, FLOAT32)


def _matrix(bins: _Bins, size: int, ratio: int) -> Tensor:
    """The weight of each of `size` pixels in each bin: [B, R, bins, size]."""
    pixels = np.arange(size, dtype=np.float32)

    def share(sample: Any, count: Any) -> Tensor:
        position, inside = _clamp(bins.position(sample, count), float(size))
        return relu(inside - abs(position - pixels))

    if ratio:
        return sum((share(sample, ratio) for sample in range(1, ratio)), share(0, ratio)) / ratio
    # A box may hold any number of samples, so each pixel looks only at those that could reach it.
    count = ew.ceil(bins.length)
    divisor = ew.where(count > 1.0, count, 1.0)
    spacing = ew.maximum(bins.length / divisor, 0.5)
    first = ew.minimum(relu(ew.floor((pixels - 1 - bins.starts) / spacing - 0.5)), divisor - 1)
    samples = [first + step for step in range(_CANDIDATES)]
    shares = [ew.where(sample < count, share(sample, divisor), 0.0) for sample in samples]
    return sum(shares[1:], shares[0]) / divisor


def _chunks(tensors: Sequence[Tensor], bytes_per_box: int) -> list[tuple[Tensor, ...]]:
    """Cut [B, R, ...] tensors alike along R."""
    boxes, step = tensors[0].shape[1], max(1, _CHUNK_BYTES // bytes_per_box)
    sizes = [min(step, boxes - start) for start in range(0, boxes, step)]
    return list(zip(*(split(tensor, sizes, axis=1) for tensor in tensors)))


def _by_products(x: Tensor, bins: list[_Bins], ratio: int, wanted: Tensor | None, finite: bool) -> Tensor:
    """[B, R, PH, PW, C] from one map. Boxes that are not `wanted` [B, R] give zeros."""
    batch, channels, height, width = x.shape
    rows, columns = (ew.cast(_matrix(axis, size, ratio), x.dtype) for axis, size in zip(bins, (height, width)))
    if wanted is not None:
        rows = rows * ew.cast(wanted, x.dtype)[..., None, None]
    chunks = _chunks([rows, columns], batch * rows.shape[2] * width * channels * x.dtype.itemsize)

    def pooled(table: Tensor) -> Tensor:
        parts = []
        for down, across in chunks:
            strips = (down.flatten(1, 2) @ table).reshape(*down.shape[:3], width, channels)
            parts.append(across[:, :, None] @ strips)
        return concat(parts, axis=1)

    table = x.transpose(0, 2, 3, 1).flatten(2)
    return pooled(table) if finite else ew.keeping_inf(pooled, table)


def _neighbours(bins: _Bins, size: Tensor, ratio: int) -> tuple[Tensor, Tensor]:
    """The two pixels beside each sample, and their weights in the bin's mean: [B, R, bins, 2 * ratio] each."""
    position, inside = _clamp(bins.position(np.arange(ratio), ratio), size)
    low = ew.floor(position)
    pixels = concat([low, ew.minimum(low + 1, size - 1)], axis=-1)
    return ew.cast(pixels, INT32), concat([(low + 1 - position) * inside, (position - low) * inside], axis=-1) / ratio


def _by_gathers(maps: Sequence[Tensor], level: Tensor, bins: list[_Bins], ratio: int, finite: bool) -> Tensor:
    """[B, R, PH, PW, C], each box from the map of its `level` [B, R]."""
    table = concat([x.flatten(2).swapaxes(1, 2) for x in maps], axis=1)
    batch, length, channels = table.shape
    sizes = np.array([x.shape[2:] for x in maps])
    layout = np.column_stack([sizes, np.cumsum(sizes.prod(1)) - sizes.prod(1)])
    height, width, offset = split(embedding(as_tensor(layout), level)[..., None], 3, axis=2)
    rows, row_weights = _neighbours(bins[0], ew.cast(height, FLOAT32), ratio)
    columns, column_weights = _neighbours(bins[1], ew.cast(width, FLOAT32), ratio)
    rows = rows * width + offset + (np.arange(batch) * length).reshape(-1, 1, 1, 1)
    down, across = np.s_[:, :, :, None, :, None], np.s_[:, :, None, :, None, :]
    indices = (rows[down] + columns[across]).flatten(4)
    weights = ew.cast(row_weights[down] * column_weights[across], table.dtype).flatten(4)[..., None, :]
    table, per_box = table.flatten(0, 1), batch * math.prod(indices.shape[2:]) * channels * table.dtype.itemsize
    if not finite:  # a pixel that has no weight is not read
        table, indices = pad(table, [(0, 1), (0, 0)]), ew.where(weights.squeeze(4) == 0, len(table), indices)
    parts = [share @ embedding(table, where) for where, share in _chunks([indices, weights], per_box)]
    return concat(parts, axis=1).squeeze(4)


def pyramid_align(
    maps: Sequence[Tensor],
    scales: Sequence[float],
    rois: Tensor,
    level: Tensor,
    output_size: Sequence[int],
    sampling_ratio: int,
    aligned: bool,
    *,
    finite: bool = True,
) -> Tensor:
    """`roi_align` of each box on the map that `level` [B, R] names.

    If the maps are taken to be `finite`, products cost a third, and one inf makes NaN of every box.
    """
    scale = embedding(as_tensor(scales, FLOAT32), level)[..., None]
    bins = _bins(ew.detach(ew.cast(rois, FLOAT32)), scale, output_size, aligned)
    product_cost = sum(x.shape[3] * (x.shape[2] / output_size[1] + 1) for x in maps)
    if sampling_ratio and _GATHER_COST * (2 * sampling_ratio) ** 2 < product_cost:
        pooled = _by_gathers(maps, level, bins, sampling_ratio, finite)
    else:
        parts = [
            _by_products(x, bins, sampling_ratio, level == i if len(maps) > 1 else None, finite)
            for i, x in enumerate(maps)
        ]
        pooled = sum(parts[1:], parts[0])
    return pooled.transpose(0, 1, 4, 2, 3)


@op
def roi_align(
    x: Any, rois: Any, *, output_size: Sizes, spatial_scale: float = 1.0, sampling_ratio: int = 0, aligned: bool = True
) -> Tensor:
    """Pool each box of a feature map to a fixed size: [B, C, H, W] and [B, R, 4] to [B, R, C, PH, PW].

    Gradients flow to `x`, and not to the boxes. An inf or a NaN reaches only the bins that sample it.

    Args:
        rois: (x1, y1, x2, y2) in pixels of the picture; `spatial_scale` turns them into pixels of the map.
        sampling_ratio: samples along each side of a bin. With 0 or less, its length in pixels, rounded up.
        aligned: put pixel centres at halves (ONNX's "half_pixel"). Otherwise a box is also at least 1 x 1.

    The values are those of `torchvision.ops.roi_align`. PopART's own op has no half-pixel shift and no adaptive
    sampling, so it is not used. With `sampling_ratio=0` the cost grows with the area of the map, so prefer a fixed
    ratio on large maps.
    """
    x, rois = as_tensor(x), as_tensor(rois)
    if x.ndim != 4 or rois.ndim != 3 or rois.shape[::2] != (x.shape[0], 4) or x.dtype.kind != "f" or 0 in x.shape[2:]:
        raise ShapeError("needs a float map [B,C,H,W] and boxes [B,R,4]")
    if not isinstance(sampling_ratio, (int, np.integer)) or not 0 < spatial_scale < math.inf:
        raise ShapeError(
            f"needs a whole sampling_ratio and a spatial_scale above 0, not {sampling_ratio} and {spatial_scale}"
        )
    size = _per_axis(x, "output_size", output_size)
    if not (rois.size and x.size):
        return as_tensor(np.zeros((*rois.shape[:2], x.shape[1], *size)), x.dtype)
    level = as_tensor(np.zeros(rois.shape[:2], INT32))
    return pyramid_align([x], [spatial_scale], rois, level, size, max(int(sampling_ratio), 0), aligned, finite=False)
