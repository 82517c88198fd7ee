"""A Faster R-CNN as the Detector runs it."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np

from ipu import builder as bF
from ipu.models import architecture
from ipu.models.faster_rcnn.boxes import extent
from ipu.models.faster_rcnn.network import Network
from ipu.models.faster_rcnn.settings import STRIDES, Settings
from ipu.weights.loading import Weights


def fit_inside(size: Any, room: Any) -> tuple[int, int]:
    """The largest (height, width) with the proportions of `size` that fits `room`."""
    scale = min(np.divide(room, size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


class FasterRcnn:
    """`categories` are in the order of the classes. With `one_canvas`, pictures are scaled as in `ipu train`."""

    def __init__(
        self, weights: Weights, settings: Settings, categories: Mapping[int, str], one_canvas: bool = True
    ) -> None:
        self.weights, self.settings, self.categories, self.one_canvas = weights, settings, categories, one_canvas
        self.size = min(settings.image_size)

    def fit(self, height: int, width: int, size: int) -> tuple[tuple[int, int], tuple[int, int]]:
        if not self.one_canvas:
            return architecture.fit(height, width, size)
        room = np.multiply(self.settings.image_size, size) // self.size
        rows, columns = (room + -room % STRIDES[-1]).tolist()
        return (rows, columns), fit_inside((height, width), room)

    def detect(self, pixels: bF.Tensor, filled: bF.Tensor) -> architecture.Found:
        _, kept = Network(self.weights, self.settings).detect(pixels, filled)
        with bF.name_scope("detections"):
            ids = bF.embedding(bF.constant(list(self.categories)), bF.where(kept.indices < 0, 0, kept.classes))
            return architecture.Found(kept.boxes / extent(filled), kept.scores, ids, kept.count)
