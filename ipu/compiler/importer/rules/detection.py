"""RoiAlign and NonMaxSuppression."""

from typing import Optional, Tuple, Union

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.builder.roi_align import pyramid_align
from ipu.compiler.importer.problems import BOUNDED, Problem
from ipu.compiler.importer.registry import Context, choose, lowering
from ipu.compiler.importer.rules.indexing import scatter_rows


@lowering("RoiAlign")
def roi_align(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    context: Context,
    coordinate_transformation_mode: Optional[str] = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Union[Tensor, np.ndarray]:
    """PopART's own op never shifts by half a pixel, and has other defaults."""
    choose("mode", mode, {"avg": None})
    shift = coordinate_transformation_mode or ("half_pixel" if context.opset >= 16 else "output_half_pixel")
    aligned = choose("coordinate_transformation_mode", shift, {"half_pixel": True, "output_half_pixel": False})
    size = (output_height, output_width)
    if not rois.size:
        return np.zeros([0, x.shape[1], *size], x.info.dtype)
    if len(x) == 1:
        options = {"spatial_scale": spatial_scale, "sampling_ratio": sampling_ratio, "aligned": aligned}
        return bF.roi_align(x, rois[None], output_size=size, **options)[0]
    pictures, scales = bF.split(x, len(x)), [spatial_scale] * len(x)
    return pyramid_align(
        pictures, scales, rois[None], batch_indices[None], size, sampling_ratio, aligned, finite=False
    )[0]


@lowering("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: int = 0,
    iou_threshold: float = 0.0,
    score_threshold: Optional[float] = None,
    *,
    context: Context,
    center_point_box: int = 0,
) -> Union[Tensor, np.ndarray]:
    """ONNX's rows of (batch, class, box) in ONNX's order, then rows of -1 up to the most there could be."""
    most = min(max_output_boxes_per_class, scores.shape[2])
    if most < 1:
        return np.zeros([0, 3], np.int64)
    rows, _ = selected_rows(boxes, scores, most, iou_threshold, score_threshold, center_point_box)
    reason = f"its result is padded with rows of -1 to the fixed shape [{len(rows)}, 3]"
    remedy = f"Drop those rows, and whatever the model gathers with them, on the host. Or: {BOUNDED}"
    context.scope.ledger.notes.append(Problem("NonMaxSuppression", reason, remedy, (context.label,)))
    return rows


def selected_rows(
    boxes: Tensor,
    scores: Tensor,
    most: int,
    threshold: float,
    score_threshold: Optional[float],
    has_centres: int,
    groups: Optional[Tensor] = None,
    limit: Optional[Tensor] = None,
) -> Tuple[Tensor, Tensor]:
    """The rows, and how many are real. Only boxes of one of the `groups` [batch, boxes] suppress each other.

    A class keeps at most `limit` boxes, which the graph computes.
    """
    batch, classes, _ = scores.shape
    if has_centres:
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        boxes = bF.concat([centres - halves, centres + halves], -1)

    def for_each_class(x: Tensor) -> Tensor:
        return bF.broadcast_to(x[:, None], [batch, classes, *x.shape[1:]]).flatten(0, 1)

    kept = bF.batched_nms(
        bF.flatten(scores, 0, 1),
        for_each_class(boxes),
        None if groups is None else for_each_class(groups),
        threshold=threshold,
        max_detections=most,
        score_threshold=score_threshold,
    )
    total = batch * classes * most
    owners = np.stack(np.unravel_index(np.arange(total) // most, (batch, classes)), 1)
    rows = bF.concat([owners, kept.indices.reshape([total, 1])], 1)
    # Each kept row moves up to follow the one before it, and all others go to a spare row.
    counts = kept.count if limit is None else bF.minimum(kept.count, limit)
    targets = bF.cumsum(counts, exclusive=True)[:, None] + np.arange(most)
    rows = scatter_rows(
        bF.full([total + 1, 3], -1), bF.where(counts[:, None] > np.arange(most), targets, total), rows, "none"
    )
    return rows[:total], bF.sum(counts)
