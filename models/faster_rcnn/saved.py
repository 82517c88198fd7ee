"""A detector in a file: the weights, and what else it takes to run them."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Mapping

from safetensors import SafetensorError, safe_open

from ipu.errors import DataError
from ipu.models.faster_rcnn.settings import Settings
from ipu.models.faster_rcnn.weights import class_count, detector_weights
from ipu.models.schema import fill
from ipu.models.weights import Weights, is_safetensors, load_weights

VERSION = 1
STATE = "state/"  # before the names of a checkpoint's tensors that are not the model's
_KEY = "ipu-deploy"
# The start of the SHA-256 of torchvision's COCO_V1 file, which was trained with no epsilon in its norms.
_COCO_V1 = "258fb6c6"


@dataclass(frozen=True)
class Saved:
    weights: Weights
    settings: Settings
    categories: Mapping[int, str]  # id to name, in the order of the classes

    def metadata(self, **more: Any) -> dict[str, str]:
        """For the header of a safetensors file."""
        described = {"settings": asdict(self.settings), "categories": list(self.categories.items())}
        return {_KEY: json.dumps({"version": VERSION, "architecture": "faster_rcnn", **described, **more})}


def read_metadata(path: Path) -> dict[str, Any]:
    """What `Saved.metadata` wrote; nothing for a file from elsewhere."""
    if not is_safetensors(path):
        return {}
    try:
        with safe_open(path, "numpy") as file:
            metadata = json.loads((file.metadata() or {}).get(_KEY, "{}"))
    except (SafetensorError, ValueError) as error:
        raise DataError(f"{path} is damaged: {error}") from error
    if metadata and metadata.get("version") != VERSION:
        raise DataError(
            f"{path} has format version {metadata.get('version')}, and this release reads {VERSION}. Upgrade ipu-deploy."
        )
    return metadata


def read_saved(path: Path) -> Saved:
    """A model or a checkpoint from `ipu train`, or a state dict of torchvision's."""
    tensors, metadata = load_weights(path), read_metadata(path)
    for name in [name for name in tensors if name.startswith(STATE)]:
        del tensors[name]
    weights = detector_weights(tensors)
    if metadata:
        return Saved(weights, fill(Settings, metadata["settings"], str(path)), dict(metadata["categories"]))
    published = hashlib.sha256(path.read_bytes()).hexdigest().startswith(_COCO_V1)
    categories = {label: str(label) for label in range(1, class_count(weights) + 1)}
    return Saved(weights, Settings(norm_epsilon=0.0) if published else Settings(), categories)
