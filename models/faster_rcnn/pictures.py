"""The host's part: pictures and their objects as the graph's fixed-size inputs, and detections back again."""

from __future__ import annotations

from typing import Sequence

import numpy as np
from PIL import Image

from ipu.models.resnet import IMAGENET_MEAN, IMAGENET_STD

_GAIN = np.float32(1 / (255 * np.array(IMAGENET_STD))).reshape(3, 1, 1)
_OFFSET = np.float32(np.divide(IMAGENET_MEAN, IMAGENET_STD)).reshape(3, 1, 1)


def place(picture: np.ndarray, image_size: Sequence[int], zoom: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
    """Scale a uint8 [h, w, 3] picture to fit `image_size`, times `zoom`, and normalise it into the top left corner.

    Returns the input [3, H, W] and the (width, height) that the picture takes of it.
    """
    scale = zoom * min(np.divide(image_size, picture.shape[:2]))
    height, width = (max(1, round(side * scale)) for side in picture.shape[:2])
    resized = np.asarray(Image.fromarray(picture).resize((width, height), Image.Resampling.BILINEAR))
    canvas = np.zeros((3, *image_size), np.float32)
    canvas[:, :height, :width] = resized.transpose(2, 0, 1) * _GAIN - _OFFSET
    return canvas, np.array([width, height], np.float32)


def box_scale(picture: np.ndarray, size: np.ndarray) -> np.ndarray:
    """What takes (x1, y1, x2, y2) from a picture's own pixels to those of the `size` that `place` gave it."""
    return np.tile(size / picture.shape[1::-1], 2)
