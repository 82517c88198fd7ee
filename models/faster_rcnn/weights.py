"""A Faster R-CNN's weights under torchvision's names: checked from a file, or made ready for training."""

from __future__ import annotations

import math
import re
from typing import Mapping

import numpy as np

from ipu.errors import DataError
from ipu.models.resnet import STAGES, stage_depths
from ipu.weights.loading import Weights

BODY = "backbone.body."
POOLED_SIDE = 7
CLASSIFIER = "roi_heads.box_predictor.cls_score"
# torchvision's published file has the names of before its release 0.13.
_OLD_NAMES = {
    r"^(backbone\.fpn\.\w+_blocks\.\d)\.(weight|bias)$": r"\1.0.\2",
    r"^(rpn\.head\.conv)\.(weight|bias)$": r"\1.0.0.\2",
}


def _shapes(stages: list[int], channels: int, hidden: int, anchors: int, classes: int) -> dict[str, tuple[int, ...]]:
    """The weight of each layer after the ResNet, whose `stages` have these many channels."""
    return {
        **{f"backbone.fpn.inner_blocks.{i}.0": (channels, width, 1, 1) for i, width in enumerate(stages)},
        **{f"backbone.fpn.layer_blocks.{i}.0": (channels, channels, 3, 3) for i in range(len(stages))},
        "rpn.head.conv.0.0": (channels, channels, 3, 3),
        "rpn.head.cls_logits": (anchors, channels, 1, 1),
        "rpn.head.bbox_pred": (4 * anchors, channels, 1, 1),
        "roi_heads.box_head.fc6": (hidden, channels * POOLED_SIDE**2),
        "roi_heads.box_head.fc7": (hidden, hidden),
        CLASSIFIER: (classes + 1, hidden),
        "roi_heads.box_predictor.bbox_pred": (4 * (classes + 1), hidden),
    }


def head_names() -> list[str]:
    """The names of the tensors after the ResNet."""
    return [f"{layer}.{kind}" for layer in _shapes([0] * 4, 0, 0, 0, 0) for kind in ("weight", "bias")]


def is_detector(weights: Mapping[str, np.ndarray]) -> bool:
    return f"{CLASSIFIER}.weight" in weights


def class_count(weights: Mapping[str, np.ndarray]) -> int:
    """Without the background."""
    return len(weights[f"{CLASSIFIER}.weight"]) - 1


def detector_weights(saved: Weights) -> Weights:
    """`saved` in float32 and under today's names. A layer that this model would leave out is refused."""
    weights: Weights[np.ndarray] = Weights()
    known = set(head_names())
    weights.source = saved.source
    for name, value in saved.items():
        for pattern, new in _OLD_NAMES.items():
            name = re.sub(pattern, new, name)
        if name not in known and not name.startswith(BODY):
            raise DataError(
                f"{saved.source} has a tensor {name!r}, which torchvision's fasterrcnn_resnet50_fpn does not. "
                "Other detectors, such as its _v2, are not supported."
            )
        if value.dtype.kind == "f":  # not the norms' counts of batches
            weights[name] = value.astype(np.float32, copy=False)
    return weights


def _fresh(layer: str, shape: tuple[int, ...], rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Drawn as torchvision draws them."""
    bound = 1 / math.sqrt(math.prod(shape[1:]))
    if layer.startswith("rpn."):
        weight, bias = rng.normal(0, 0.01, shape), np.zeros(shape[0])
    elif layer.startswith("backbone."):
        weight, bias = rng.uniform(-bound, bound, shape) * math.sqrt(3), np.zeros(shape[0])
    else:
        weight, bias = rng.uniform(-bound, bound, shape), rng.uniform(-bound, bound, shape[0])
    return {f"{layer}.weight": weight.astype(np.float32), f"{layer}.bias": bias.astype(np.float32)}


def initial_weights(start: Weights, *, channels: int, hidden: int, anchors: int, classes: int, seed: int) -> Weights:
    """Weights to train from. `start` is a ResNet, or a detector whose layers are kept where their shapes fit."""
    if not is_detector(start):
        stage_depths(start)
        body = Weights({BODY + name: value for name, value in start.items() if not name.startswith("fc.")})
        body.source, start = start.source, body
    weights = detector_weights(start)
    last = "conv3" if f"{BODY}layer1.0.conv3.weight" in weights else "conv2"
    stages = [len(weights[f"{BODY}{stage}.0.{last}.weight"]) for stage in STAGES[1:]]
    rng = np.random.default_rng(seed)
    for layer, shape in _shapes(stages, channels, hidden, anchors, classes).items():
        if np.shape(weights.get(f"{layer}.weight", ())) != shape:
            weights.update(_fresh(layer, shape, rng))
    return weights
