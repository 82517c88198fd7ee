"""A Faster R-CNN in a file: ours, with its settings in the header, or torchvision's."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ipu.errors import DataError
from ipu.jobs.validation import fill
from ipu.models.faster_rcnn.coco_names import COCO_NAMES
from ipu.models.faster_rcnn.detector import FasterRcnn
from ipu.models.faster_rcnn.settings import Settings
from ipu.models.faster_rcnn.weights import class_count, detector_weights
from ipu.weights.loading import Weights, header_metadata, open_weights

VERSION = 1
STATE = "state/"  # before the names of a checkpoint's tensors that are not the model's
_KEY = "ipu-deploy"
# The start of the SHA-256 of torchvision's COCO_V1 file, which was trained with no epsilon in its norms.
_COCO_V1 = "258fb6c6"


def describe(model: FasterRcnn, **more: Any) -> dict[str, str]:
    """The metadata for the header of a safetensors file."""
    described = {"settings": asdict(model.settings), "categories": list(model.categories.items())}
    return {_KEY: json.dumps({"version": VERSION, "architecture": "faster_rcnn", **described, **more})}


def is_ours(path: Path) -> bool:
    """Whether a file starts as one with `describe`'s metadata does, even if the rest is cut off."""
    with path.open("rb") as file:
        return f'"{_KEY}"'.encode() in file.read(64)


def read_metadata(path: Path) -> dict[str, Any]:
    """What `describe` wrote; nothing for a file from elsewhere."""
    text = header_metadata(path).get(_KEY, "{}")
    try:
        metadata = dict(json.loads(text))
    except (TypeError, ValueError) as error:
        raise DataError(f"{path} is damaged: its {_KEY!r} metadata is not a JSON table ({error}).") from error
    if metadata and metadata.get("version") != VERSION:
        raise DataError(
            f"{path} has format version {metadata.get('version')}, and this release reads version {VERSION}. "
            "Upgrade ipu-deploy."
        )
    return metadata


def read_weights(path: Path) -> Weights:
    """The tensors in a file, without a checkpoint's optimizer state."""
    tensors = Weights({name: x.read() for name, x in open_weights(path).items() if not name.startswith(STATE)})
    tensors.source = str(path)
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
