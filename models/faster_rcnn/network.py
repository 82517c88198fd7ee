"""The network: a pyramid of features, proposals, the box head and the final NMS."""

from __future__ import annotations

import math
from typing import Mapping, NamedTuple, Sequence

import numpy as np

from ipu import builder as bF
from ipu.builder.detection import Detections
from ipu.builder.roi_align import pyramid_align
from ipu.models.architecture import pixel_mask
from ipu.models.faster_rcnn import boxes as geometry
from ipu.models.faster_rcnn.settings import STRIDES, Settings
from ipu.models.faster_rcnn.weights import BODY, POOLED_SIDE, head_names
from ipu.models.resnet import IMAGENET_MEAN, IMAGENET_STD, STAGES, resnet_features

ANCHOR_WEIGHTS, BOX_WEIGHTS = (1.0, 1.0, 1.0, 1.0), (10.0, 10.0, 5.0, 5.0)  # of the offsets in each stage
_PROPOSAL_IOU = 0.7
_SMALLEST_PROPOSAL, _SMALLEST_DETECTION = 1e-3, 1e-2
# The areas from which a box is pooled from the second, third and fourth level (the FPN paper's equation 1).
_LEVEL_AREAS = (np.array([112, 224, 448]) * 2**-1e-6) ** 2


class Level(NamedTuple):
    """The proposal network's view of one level of the pyramid."""

    anchors: np.ndarray  # [A, 4]
    logits: bF.Tensor  # [B, A]
    offsets: bF.Tensor  # [B, A, 4]


class Proposals(NamedTuple):
    boxes: bF.Tensor  # [B, R, 4], best first
    valid: bF.Tensor  # [B, R]; false for padding


class Network:
    """The parts of the model, added to the current graph. Variables keep torchvision's names.

    `train` names the stages of the ResNet that train; the rest of the network always can.
    """

    def __init__(self, weights: Mapping[str, np.ndarray], settings: Settings, train: Sequence[str] = ()) -> None:
        self.weights, self.settings, self.train = weights, settings, train
        self.watched: dict[str, bF.Tensor] = {}  # a scalar for each part, in order, finite if its output is
        self._variables = {name: bF.variable(weights[name], name) for name in head_names()}

    def _parameters(self, name: str) -> list[bF.Tensor]:
        return [self._variables[f"{name}.{kind}"] for kind in ("weight", "bias")]

    def _watch(self, name: str, *tensors: bF.Tensor) -> None:
        self.watched[name] = bF.sum(bF.stack([bF.mean(bF.detach(x)) for x in tensors]))

    def _conv(self, name: str, x: bF.Tensor) -> bF.Tensor:
        weight, bias = self._parameters(name)
        return bF.conv(x, weight, bias, padding=weight.shape[-1] // 2)

    def _linear(self, name: str, x: bF.Tensor) -> bF.Tensor:
        weight, bias = self._parameters(name)
        return bF.linear(x, weight.T, bias)

    def pyramid(self, pixels: bF.Tensor, filled: bF.Tensor) -> list[bF.Tensor]:
        """The feature maps at `STRIDES` of uint8 canvases [B, H, W, 3], with pictures in their top left `filled`."""
        mean, deviation = (255 * np.reshape(values, (3, 1, 1)) for values in (IMAGENET_MEAN, IMAGENET_STD))
        images = (pixels.transpose(0, 3, 1, 2).cast("float32") - mean) * (1 / deviation)
        images = images * pixel_mask(filled, *pixels.shape[1:3])[:, None].cast("float32")
        stages = resnet_features(images, self.weights, BODY, train=self.train, epsilon=self.settings.norm_epsilon)
        with bF.layer("backbone.fpn"):
            for stage, x in zip(STAGES[1:], stages):
                self._watch(BODY + stage, x)
            merged = [self._conv(f"backbone.fpn.inner_blocks.{i}.0", x) for i, x in enumerate(stages)]
            for i in reversed(range(len(merged) - 1)):
                merged[i] = _add_doubled(merged[i], merged[i + 1])
            maps = [self._conv(f"backbone.fpn.layer_blocks.{i}.0", x) for i, x in enumerate(merged)]
            self._watch("backbone.fpn", *maps)
        return maps

    def score_anchors(self, maps: Sequence[bF.Tensor]) -> list[Level]:
        levels, settings = [], self.settings
        canvas = [side * STRIDES[0] for side in maps[0].shape[2:]]
        for x, size in zip([*maps, maps[-1][:, :, ::2, ::2]], settings.anchor_sizes):
            hidden = bF.relu(self._conv("rpn.head.conv.0.0", x))
            logits = self._conv("rpn.head.cls_logits", hidden).transpose(0, 2, 3, 1).flatten(1)
            offsets = self._conv("rpn.head.bbox_pred", hidden).transpose(0, 2, 3, 1).reshape(*logits.shape, 4)
            anchors = geometry.anchors(canvas, x.shape[2:], size, settings.aspect_ratios)
            levels.append(Level(anchors, logits, offsets))
        self._watch("rpn.head.cls_logits", *(level.logits for level in levels))
        self._watch("rpn.head.bbox_pred", *(level.offsets for level in levels))
        return levels

    def classify(self, maps: Sequence[bF.Tensor], boxes: bF.Tensor) -> tuple[bF.Tensor, bF.Tensor]:
        """Logits [B, R, classes] and offsets [B, R, classes, 4] for `boxes`. Class 0 is the background."""
        with bF.layer("roi_heads.box_roi_pool"):
            level = bF.sum(geometry.area(boxes)[..., None] > _LEVEL_AREAS, axis=-1)
            scales = [1 / stride for stride in STRIDES]
            pooled = pyramid_align(maps, scales, boxes, level, [POOLED_SIDE] * 2, sampling_ratio=2, aligned=False)
        with bF.layer("roi_heads.box_head"):
            x = bF.relu(self._linear("roi_heads.box_head.fc6", pooled.flatten(2).flatten(0, 1)))
            x = bF.relu(self._linear("roi_heads.box_head.fc7", x))
            logits, offsets = (
                self._linear(f"roi_heads.box_predictor.{name}", x) for name in ("cls_score", "bbox_pred")
            )
            self._watch("roi_heads.box_head", x)
            self._watch("roi_heads.box_predictor", logits, offsets)
            return logits.reshape(*boxes.shape[:2], -1), offsets.reshape(*boxes.shape[:2], -1, 4)

    def detect(self, pixels: bF.Tensor, filled: bF.Tensor) -> tuple[Proposals, Detections]:
        """Boxes in pixels of the canvas. The detections' classes count from 0, without the background."""
        maps = self.pyramid(pixels, filled)
        with bF.layer("rpn"):
            proposals = propose(self.score_anchors(maps), filled, self.settings.proposals)
        logits, offsets = self.classify(maps, proposals.boxes)
        with bF.layer("detections"):
            return proposals, _select(logits, offsets, proposals, filled, self.settings)


def _add_doubled(fine: bF.Tensor, coarse: bF.Tensor) -> bF.Tensor:
    """`fine` plus `coarse` enlarged twice. As a broadcast, it has a sum for a gradient and not a scatter."""
    batch, channels, height, width = coarse.shape
    rows = bF.stack([coarse, coarse], axis=-1).reshape(batch * channels, height, 1, 2 * width)
    return (fine.reshape(batch * channels, height, 2, 2 * width) + rows).reshape(fine.shape)


def propose(levels: Sequence[Level], filled: bF.Tensor, count: int) -> Proposals:
    """The best `count` anchors of each level, moved by their offsets, and thinned to `count` by NMS in each level."""
    best = []
    for level in levels:
        scores, indices = bF.topk(bF.detach(level.logits), min(count, len(level.anchors)))
        offsets = geometry.take(bF.detach(level.offsets), indices)
        best.append((scores, offsets, bF.embedding(bF.constant(level.anchors), indices)))
    scores, offsets, anchors = (bF.concat(parts, axis=1) for parts in zip(*best))
    boxes = geometry.clip(geometry.decode(offsets, anchors, ANCHOR_WEIGHTS), filled)
    origin = np.repeat(np.arange(len(levels)), [min(count, len(level.anchors)) for level in levels])
    kept = bF.batched_nms(
        bF.where(geometry.smaller_than(boxes, _SMALLEST_PROPOSAL), math.nan, scores),  # NMS never keeps a NaN
        boxes,
        np.broadcast_to(origin, scores.shape),
        threshold=_PROPOSAL_IOU,
        max_detections=min(count, len(origin)),
    )
    return Proposals(bF.detach(kept.boxes), kept.indices > -1)


def _select(
    logits: bF.Tensor, offsets: bF.Tensor, proposals: Proposals, filled: bF.Tensor, settings: Settings
) -> Detections:
    """Every proposal stands for every class, with that class's own box."""
    scores = bF.where(proposals.valid[..., None], bF.softmax(logits)[..., 1:], math.nan)
    boxes = geometry.decode(offsets[:, :, 1:], proposals.boxes[:, :, None], BOX_WEIGHTS)
    boxes = geometry.clip(boxes.flatten(1, 2), filled)
    return bF.batched_nms(
        bF.where(geometry.smaller_than(boxes, _SMALLEST_DETECTION), math.nan, scores.flatten(1)),
        boxes,
        np.broadcast_to(np.arange(scores.shape[2]), scores.shape).reshape(len(scores), -1),
        threshold=settings.nms_threshold,
        max_detections=settings.max_detections,
        score_threshold=settings.score_threshold,
    )
