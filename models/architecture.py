"""What a detection model gives the Detector, and how a photograph is fitted to a fixed shape."""

from __future__ import annotations

import math
from typing import Mapping, NamedTuple, Protocol

from ipu import builder as bF

# Long side over short side. One square canvas would cost up to 10 AP; with these, most photographs fill theirs.
CANVAS_RATIOS = (1.0, 1.36, 1.68)
_SHRINK_ALLOWED = 0.97  # a photograph may lose this much of its scale to stay on a smaller canvas
_STRIDE = 32


class Found(NamedTuple):
    """Detections on the device, best first. Rows from `count` on are padding."""

    boxes: bF.Tensor  # [1, K, 4]: (x1, y1, x2, y2) as fractions of the photograph
    scores: bF.Tensor  # [1, K]
    categories: bF.Tensor  # [1, K]: keys of the architecture's `categories`
    count: bF.Tensor  # type: ignore[assignment]  # [1]


class Architecture(Protocol):
    categories: Mapping[int, str]
    size: int  # the short side that the weights were trained at

    def fit(self, height: int, width: int, size: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The canvas for a photograph and the part of it to fill, as from the function `fit`."""

    def detect(self, pixels: bF.Tensor, filled: bF.Tensor) -> Found:
        """Build the graph for a canvas, uint8 [1, H, W, 3], whose top left `filled` [1, 2] is the photograph."""


def fit(height: int, width: int, size: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The canvas for a photograph and the part of it to fill, each as (height, width), for a short side of `size`."""
    short, long = sorted((height, width))
    across, *_ = lengths = [math.ceil(round(size * ratio) / _STRIDE) * _STRIDE for ratio in CANVAS_RATIOS]
    along = next((length for length in lengths if length >= _SHRINK_ALLOWED * size * long / short), lengths[-1])
    scale = min(size / short, along / long)
    canvas = (across, along) if height <= width else (along, across)
    return canvas, (max(1, round(height * scale)), max(1, round(width * scale)))


def pixel_mask(filled: bF.Tensor, height: int, width: int) -> bF.Tensor:
    """Bool [B, height, width], true where the photograph is."""
    rows, columns = bF.arange(height) < filled[:, :1], bF.arange(width) < filled[:, 1:]
    return rows[:, :, None] & columns[:, None, :]
