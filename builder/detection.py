"""Non-maximum suppression, through the `ai.graphcore.Nms` op in custom_ops/nms."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ipu.builder.graph import op
from ipu.builder.ops.elementwise import cast, detach
from ipu.builder.tensor import Tensor, as_tensor, emit_many
from ipu.errors import ShapeError
from ipu.ir.dtypes import FLOAT16, FLOAT32, INT32
from ipu.ir.graph import GRAPHCORE


class Detections(NamedTuple):
    """The kept boxes, best first. Rows past `count` are padding: index -1, score and box 0, class 2**31 - 1."""

    indices: Tensor
    scores: Tensor
    boxes: Tensor
    classes: Tensor
    count: Tensor  # type: ignore[assignment]


@op
def batched_nms(
    scores: Any,
    boxes: Any,
    classes: Any = None,
    *,
    threshold: float = 0.5,
    max_detections: int = 100,
    score_threshold: float | None = None,
    sigma: float = 0.0,
    rotated: bool = False,
) -> Detections:
    """Keep the best boxes that no better box of their class overlaps by an IoU above `threshold`.

    Args:
        scores: [B, N], or [B, N, C] to let every box stand for every class. Without B, one image.
        boxes: [B, N, 4] as (x1, y1, x2, y2), with the corners in either order.
        classes: [B, N] integers; without them all boxes are of one class.
        score_threshold: only scores strictly above it count.
        sigma: above 0, Gaussian soft-NMS: a score is multiplied by exp(-IoU² / sigma) instead.
        rotated: boxes are [B, N, 5] as (x, y, length, width, heading). x and y are the centre, and the heading turns
            the length from +x towards +y, in radians.

    Returns the named tuple `indices, scores, boxes, classes, count`, best first. Rows past `count` hold index -1, score
    0, box 0 and class 2**31 - 1. `max_detections` may exceed N, and N may be 0. In soft-NMS `threshold` is not used,
    the scores returned are the decayed ones, and a box drops out once its score is no longer above `score_threshold`.

    A rotated box is columns 0, 1, 3, 4 and 6 of a 3D box of `ipu.metrics`. The sign of its length or width is ignored,
    and one with an infinite number is never kept. Their IoU is within about 1e-5 of the float64 value, so a pair that
    close to `threshold` may fall on either side. Boxes with a gap between them have an IoU of exactly 0.
    """
    inputs = [as_tensor(value) for value in (scores, boxes, classes) if value is not None]
    return _suppress(inputs, threshold, max_detections, score_threshold, sigma, rotated=1 if rotated else None)


def _suppress(
    inputs: list[Tensor],
    threshold: float,
    max_detections: int,
    score_threshold: float | None,
    sigma: float,
    **flags: Any,
) -> Detections:
    if inputs[1].ndim == 2:
        inputs = [x[None] for x in inputs]
    if not 0 <= threshold <= 1 or not sigma >= 0 or max_detections < 1 or math.isnan(score_threshold or 0):
        raise ShapeError(
            "needs a threshold from 0 to 1, a sigma of 0 or more, room for a detection and a score threshold "
            f"that is a number, not {threshold}, {sigma}, {max_detections} and {score_threshold}"
        )
    if len(inputs) > 2 and inputs[2].info.dtype.kind == "f":
        raise ShapeError("the classes must be integers")
    dtype = FLOAT16 if inputs[0].info.dtype == inputs[1].info.dtype == FLOAT16 else FLOAT32
    outputs = emit_many(
        "Nms",
        [*(detach(cast(x, dtype)) for x in inputs[:2]), *(cast(x, INT32) for x in inputs[2:])],
        len(Detections._fields),
        GRAPHCORE,
        threshold=float(threshold),
        numDetections=int(max_detections),
        scoreThreshold=None if score_threshold is None else float(score_threshold),
        sigma=float(sigma),
        **flags,
    )
    return Detections(*outputs)


@op
def nms(
    input_scores: Any,
    input_boxes: Any,
    threshold: float = 0.7,
    numDetections: int = 300,
    score_threshold: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """One-class NMS with Graphcore's signature: (boxes [B,K,4], keep [B,K], num_valids [B]).

    Takes scores [B, N] and boxes [B, N, 4], or one image without B. Boxes without area are dropped. Rows
    past `num_valids` hold zeros and -1.
    """
    scores, boxes = as_tensor(input_scores), as_tensor(input_boxes)
    scores, boxes = scores[None] if scores.ndim == 1 else scores, boxes[None] if boxes.ndim == 2 else boxes
    if scores.ndim != 2 or boxes.shape != (*scores.shape, 4):
        raise ShapeError("needs scores [B,N] and boxes [B,N,4]")
    kept = _suppress([scores, boxes], threshold, numDetections, score_threshold, 0.0, needsArea=1)
    return kept.boxes, kept.indices, kept.count
