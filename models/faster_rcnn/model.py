"""A Faster R-CNN as the Detector runs it, and as it is stored."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, Mapping

import numpy as np
from safetensors import SafetensorError, safe_open

from ipu import builder as bF
from ipu.errors import DataError
from ipu.models import architecture
from ipu.models.faster_rcnn.boxes import extent
from ipu.models.faster_rcnn.coco_names import COCO_NAMES
from ipu.models.faster_rcnn.network import Network
from ipu.models.faster_rcnn.settings import STRIDES, Settings
from ipu.models.faster_rcnn.weights import class_count, detector_weights
from ipu.models.schema import fill
from ipu.models.weights import Weights, is_safetensors, load_weights

VERSION = 1
STATE = "state/"  # before the names of a checkpoint's tensors that are not the model's
_KEY = "ipu-deploy"
# The start of the SHA-256 of torchvision's COCO_V1 file, which was trained with no epsilon in its norms.
_COCO_V1 = "258fb6c6"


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

    def metadata(self, **more: Any) -> dict[str, str]:
        """For the header of a safetensors file."""
        described = {"settings": asdict(self.settings), "categories": list(self.categories.items())}
        return {_KEY: json.dumps({"version": VERSION, "architecture": "faster_rcnn", **described, **more})}


def read_metadata(path: Path) -> dict[str, Any]:
    """What `FasterRcnn.metadata` wrote; nothing for a file from elsewhere."""
    if not is_safetensors(path):
        return {}
    try:
        with safe_open(path, "numpy") as file:
            metadata = json.loads((file.metadata() or {}).get(_KEY, "{}"))
    except (SafetensorError, ValueError) as error:
        raise DataError(f"{path} is damaged: {error}") from error
    if metadata and metadata.get("version") != VERSION:
        raise DataError(
            f"{path} has format version {metadata.get('version')}, and this release reads version {VERSION}. "
            "Upgrade ipu-deploy."
        )
    return metadata


def read_weights(path: Path) -> Weights:
    """The tensors in a file, without a checkpoint's optimizer state."""
    tensors = load_weights(path)
    for name in [name for name in tensors if name.startswith(STATE)]:
        del tensors[name]
    return tensors


def load_faster_rcnn(path: Path) -> FasterRcnn:
    """From a model or a checkpoint of `ipu train`, or from a state dict of torchvision's."""
    metadata, weights = read_metadata(path), read_weights(path)
    classes, weights = class_count(weights), detector_weights(weights)
    if metadata:
        return FasterRcnn(weights, fill(Settings, metadata["settings"], str(path)), dict(metadata["categories"]))
    names = COCO_NAMES if classes == max(COCO_NAMES) else {}
    categories = {number: names.get(number, f"class {number}") for number in range(1, classes + 1)}
    published = hashlib.sha256(path.read_bytes()).hexdigest().startswith(_COCO_V1)
    return FasterRcnn(weights, Settings(norm_epsilon=0.0) if published else Settings(), categories, one_canvas=False)
