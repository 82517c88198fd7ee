"""Pasting the masks of a Mask R-CNN into the picture, as torchvision does."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ipu.errors import ShapeError


def paste_masks(masks: Any, boxes: Any, size: Sequence[int]) -> np.ndarray:
    """From masks [N, 1, M, M] and their boxes [N, 4] to float32 [N, 1, height, width], which is 0 outside each box."""
    masks, boxes = np.asarray(masks, np.float32), np.asarray(boxes, np.float32)
    if masks.ndim != 4 or masks.shape[1] != 1 or boxes.shape != (len(masks), 4) or len(size) != 2:
        raise ShapeError(
            "paste_masks needs masks [N, 1, M, M], boxes [N, 4] and (height, width), not "
            f"{list(masks.shape)}, {list(boxes.shape)} and {size}"
        )
    if not np.isfinite(boxes).all():
        raise ShapeError("paste_masks: a box is not finite")
    # A border of zeros lets a mask fade out, and the box grows by as much.
    bordered = np.pad(masks[:, 0], [(0, 0), (1, 1), (1, 1)])
    growth = np.divide(bordered.shape[:0:-1], masks.shape[:1:-1]).astype(np.float32)
    centres, halves = (boxes[:, 2:] + boxes[:, :2]) * 0.5, (boxes[:, 2:] - boxes[:, :2]) * 0.5 * growth
    corners = np.concatenate([centres - halves, centres + halves], 1).astype(np.int64).tolist()
    pasted = np.zeros((len(masks), 1, *size), np.float32)
    for picture, mask, (left, top, right, bottom) in zip(pasted[:, 0], bordered, corners):
        rows, down = _weights(top, bottom, size[0], mask.shape[0])
        columns, across = _weights(left, right, size[1], mask.shape[1])
        picture[np.ix_(rows, columns)] = down @ mask @ across.T
    return pasted


def _weights(first: int, last: int, limit: int, cells: int) -> tuple[np.ndarray, np.ndarray]:
    """The picture's pixels from `first` to `last`, and how much each takes of each of the mask's cells."""
    pixels = np.arange(max(first, 0), min(last + 1, limit))
    places = ((pixels - first + 0.5) * cells / max(last - first + 1, 1) - 0.5).clip(0, cells - 1)
    return pixels, (1 - np.abs(places[:, None] - np.arange(cells))).clip(0).astype(np.float32)
