"""Box arithmetic in the graph. Boxes are float32 (x1, y1, x2, y2) on the last axis."""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np

from ipu import builder as bF

_MOST_GROWTH = math.log(1000 / 16)  # keeps exp() of an untrained prediction in range
_TINY = 1e-12  # stands in for the size of a padding box, which nothing may be divided by


def anchors(image_size: Sequence[int], grid: Sequence[int], size: float, ratios: Sequence[float]) -> np.ndarray:
    """One level's anchors, [rows x columns x ratios, 4]. A ratio is height over width."""
    tall = np.sqrt(np.array(ratios, np.float32))
    half = np.stack([1 / tall, tall], axis=1) * np.float32(size) / 2
    y, x = np.meshgrid(*(np.arange(cells) * (side // cells) for side, cells in zip(image_size, grid)), indexing="ij")
    centres = np.stack([x, y, x, y], axis=-1).reshape(-1, 1, 4)
    return (centres + np.hstack([-half, half]).round()).reshape(-1, 4).astype(np.float32)


def sides(boxes: bF.Tensor) -> bF.Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def area(boxes: bF.Tensor) -> bF.Tensor:
    size = sides(boxes)
    return size[..., 0] * size[..., 1]


def iou(a: bF.Tensor, b: bF.Tensor) -> bF.Tensor:
    """[B, M, 4] and [B, N, 4] to [B, M, N]. It is 0 for padding."""
    a, b = a[:, :, None], b[:, None]
    width, height = (
        bF.relu(bF.minimum(a[..., axis + 2], b[..., axis + 2]) - bF.maximum(a[..., axis], b[..., axis]))
        for axis in (0, 1)
    )
    shared = width * height
    return shared / bF.maximum(area(a) + area(b) - shared, _TINY)


def encode(targets: bF.Tensor, references: bF.Tensor, weights: Sequence[float]) -> bF.Tensor:
    """The offsets that `decode` turns `references` into `targets` with."""
    new, old = (bF.maximum(sides(boxes), _TINY) for boxes in (targets, references))
    shift = (targets[..., :2] + 0.5 * new) - (references[..., :2] + 0.5 * old)
    return bF.concat([shift / old, bF.log(new / old)], axis=-1) * list(weights)


def decode(offsets: bF.Tensor, references: bF.Tensor, weights: Sequence[float]) -> bF.Tensor:
    offsets, size = offsets / list(weights), sides(references)
    centre = offsets[..., :2] * size + (references[..., :2] + 0.5 * size)
    half = bF.exp(bF.minimum(offsets[..., 2:], _MOST_GROWTH)) * size * 0.5
    return bF.concat([centre - half, centre + half], axis=-1)


def extent(filled: bF.Tensor) -> bF.Tensor:
    """Pictures' (height, width), [B, 2], as (width, height, width, height), [B, 1, 4]."""
    return filled.cast("float32")[:, None, [1, 0, 1, 0]]


def clip(boxes: bF.Tensor, filled: bF.Tensor) -> bF.Tensor:
    return bF.minimum(bF.relu(boxes), extent(filled))


def smaller_than(boxes: bF.Tensor, least: float) -> bF.Tensor:
    return bF.min(sides(boxes), axis=-1) < least


def take(values: bF.Tensor, indices: bF.Tensor) -> bF.Tensor:
    """Each picture's rows `indices` [B, K] of `values` [B, N, ...]."""
    return bF.take_along_axis(values, indices.reshape(*indices.shape, *[1] * (values.ndim - 2)), axis=1)
