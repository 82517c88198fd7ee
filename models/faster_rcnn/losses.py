"""Matching boxes to objects, sampling them, and the four losses, all in the graph.

The graph draws no random numbers. Its samples follow `ranks`, permutations fed by the host, so a resumed run
takes the same samples on any device.
"""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

from ipu import builder as bF
from ipu.models.faster_rcnn import boxes as geometry
from ipu.models.faster_rcnn.network import ANCHOR_WEIGHTS, BOX_WEIGHTS, Level, Network, Proposals, propose

_ANCHOR_IOU = (0.3, 0.7)  # below the first is background, from the second an object, and between is ignored
_BOX_IOU = 0.5
_ANCHOR_POSITIVES, _BOX_POSITIVES = 0.5, 0.25  # the largest share of a picture's samples
_BETA = 1 / 9  # where the smooth L1 loss turns from a parabola into a line


class Objects(NamedTuple):
    """The ground truth. Padding has an empty box and the label 0."""

    boxes: bF.Tensor  # [B, G, 4]
    labels: bF.Tensor  # [B, G], from 1


class Samples(NamedTuple):
    """[B, count] each. A picture with too few candidates is padded with rows that are not `valid`."""

    indices: bF.Tensor
    positive: bF.Tensor
    valid: bF.Tensor


def sample(positive: bF.Tensor, negative: bF.Tensor, ranks: bF.Tensor, count: int, share: float) -> Samples:
    """The positives of the highest ranks, up to `share` of `count`, and then negatives likewise."""
    candidates = ranks.shape[1]
    lowest = bF.topk(bF.where(positive, ranks, -1.0), min(int(count * share), candidates))[0][:, -1:]
    priority = bF.where(positive & ~(ranks < lowest), ranks + candidates, bF.where(negative, ranks, -1.0))
    priority, indices = bF.topk(priority, min(count, candidates))
    return Samples(indices, priority > candidates - 0.5, priority > -0.5)


def _ranks(name: str, like: bF.Tensor) -> bF.Tensor:
    return bF.placeholder("float32", like.shape, f"{name}_ranks")


def _mean_over(samples: Samples, values: bF.Tensor, counted: bF.Tensor) -> bF.Tensor:
    """The sum of the `counted` values, over the number of samples in the whole micro-batch."""
    total = bF.maximum(bF.sum(samples.valid.cast("float32")), 1.0)
    return bF.sum(values * bF.detach(counted.cast("float32") / total))


def _offset_loss(samples: Samples, offsets: bF.Tensor, targets: bF.Tensor) -> bF.Tensor:
    error = abs(offsets - bF.detach(bF.where(samples.positive[..., None], targets, 0.0)))
    near = bF.clip(error, 0.0, _BETA)
    return _mean_over(samples, bF.sum(near * near * (0.5 / _BETA) + (error - near), axis=-1), samples.positive)


def _anchor_losses(levels: Sequence[Level], objects: Objects, count: int) -> tuple[bF.Tensor, bF.Tensor]:
    anchors = bF.constant(np.concatenate([level.anchors for level in levels]))
    overlap = geometry.iou(objects.boxes, anchors[None])
    best, best_for_object = bF.max(overlap, axis=1), bF.max(overlap, axis=2, keepdims=True)
    # An object's best anchors are positive however poor they are, unless none touches it, as with padding.
    favourite = bF.max(overlap - bF.where(best_for_object > 0.0, best_for_object, 2.0), axis=1) == 0.0
    positive = favourite | ~(best < _ANCHOR_IOU[1])
    samples = sample(positive, ~positive & (best < _ANCHOR_IOU[0]), _ranks("anchor", best), count, _ANCHOR_POSITIVES)

    chosen = bF.embedding(anchors, samples.indices)
    matched = geometry.take(objects.boxes, bF.argmax(geometry.iou(chosen, objects.boxes), axis=2))
    logits = geometry.take(bF.concat([level.logits for level in levels], axis=1), samples.indices)
    offsets = geometry.take(bF.concat([level.offsets for level in levels], axis=1), samples.indices)
    entropy = bF.softplus(logits * bF.detach(1.0 - 2.0 * samples.positive.cast("float32")))
    targets = geometry.encode(matched, chosen, ANCHOR_WEIGHTS)
    return _mean_over(samples, entropy, samples.valid), _offset_loss(samples, offsets, targets)


def _sample_boxes(proposals: Proposals, objects: Objects, count: int) -> tuple[Samples, bF.Tensor, Objects]:
    """The samples, their boxes, and the object for each. The objects' own boxes are candidates too."""
    boxes = bF.concat([proposals.boxes, objects.boxes], axis=1)
    valid = bF.concat([proposals.valid, objects.labels > 0], axis=1)
    overlap = geometry.iou(boxes, objects.boxes)
    background = bF.max(overlap, axis=2) < _BOX_IOU
    samples = sample(valid & ~background, valid & background, _ranks("box", valid), count, _BOX_POSITIVES)
    nearest = geometry.take(bF.argmax(overlap, axis=2), samples.indices)
    labels = bF.where(samples.positive, geometry.take(objects.labels, nearest), 0)
    return samples, geometry.take(boxes, samples.indices), Objects(geometry.take(objects.boxes, nearest), labels)


def build_losses(network: Network, batch: int, max_objects: int) -> dict[str, bF.Tensor]:
    """The losses under torchvision's names, and their sum as "loss".

    Adds the placeholders "pixels", "filled", "boxes", "labels", "rpn/anchor_ranks" and "rpn/box_ranks".
    """
    settings = network.settings
    pixels = bF.placeholder("uint8", [batch, *settings.image_size, 3], "pixels")
    filled = bF.placeholder("int32", [batch, 2], "filled")
    objects = Objects(
        bF.placeholder("float32", [batch, max_objects, 4], "boxes"),
        bF.placeholder("int32", [batch, max_objects], "labels"),
    )
    maps, losses = network.pyramid(pixels, filled), {}
    with bF.layer("rpn"):
        levels = network.score_anchors(maps)
        losses["loss_objectness"], losses["loss_rpn_box_reg"] = _anchor_losses(levels, objects, settings.anchor_samples)
        proposals = propose(levels, filled, settings.training_proposals)
        samples, boxes, matched = _sample_boxes(proposals, objects, settings.box_samples)
        targets = geometry.encode(matched.boxes, boxes, BOX_WEIGHTS)
    logits, offsets = network.classify(maps, boxes)
    with bF.layer("losses"):
        wanted = bF.one_hot(matched.labels, logits.shape[-1])
        entropy = -bF.sum(bF.log_softmax(logits) * wanted, axis=-1)
        losses["loss_classifier"] = _mean_over(samples, entropy, samples.valid)
        losses["loss_box_reg"] = _offset_loss(samples, bF.sum(offsets * wanted[..., None], axis=2), targets)
        return {**losses, "loss": bF.sum(bF.stack(list(losses.values())))}
