"""NonMaxSuppression and RoiAlign."""

import itertools
import math
from typing import Any, Optional, Tuple

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.compiler.importer.bounded import sizes
from ipu.compiler.importer.bounded.origins import Origins
from ipu.compiler.importer.bounded.padded import Padded, as_padded
from ipu.compiler.importer.bounded.registry import Dims, Step, carrying, unsupported
from ipu.compiler.importer.bounded.sizes import Size
from ipu.compiler.importer.rules.detection import selected_rows
from ipu.compiler.importer.values import Known, Value


@carrying("RoiAlign")
def roi_align(step: Step, x: Padded, rois: Padded, batch_indices: Padded) -> Padded:
    if any(x.open_axes):
        raise unsupported("another axis than the batch")
    count = step.same([rois.dims[0], batch_indices.dims[0]])
    y = step.plain(x, *(each.with_dim(0, count).filled(0, peeks=True) for each in (rois, batch_indices)))
    return Padded(y, [count, *y.shape[1:]])


@carrying("NonMaxSuppression", always=True)
def non_max_suppression(
    step: Step,
    boxes: Padded,
    scores: Padded,
    max_output_boxes_per_class: Optional[Dims] = None,
    iou_threshold: float = 0.0,
    score_threshold: Value = None,
    *,
    center_point_box: int = 0,
    as_torchvision: int = 0,
) -> Any:
    """The import of a module sets `as_torchvision`. There, a box whose corners are swapped overlaps nothing."""
    (wanted,) = max_output_boxes_per_class or [0]
    most = min(sizes.high_of(wanted), scores.tensor.shape[2])
    if most < 1 or not scores.tensor.size:
        return Known(np.zeros([0, 3], np.int64))
    batch, count = step.same([boxes.dims[0], scores.dims[0]]), step.same([boxes.dims[1], scores.dims[2]])
    corners, classes = (None if center_point_box else _class_offsets(step.origins, boxes)) or (boxes.tensor, None)
    corners = Padded(corners, [batch, count, 4]).tensor
    if as_torchvision:
        corners = bF.concat([corners[..., :2], bF.maximum(corners[..., :2], corners[..., 2:])], -1)
    classes = None if classes is None else Padded(classes, [batch, count]).tensor
    values = scores.tensor if score_threshold is not None else _above_padding(scores.tensor)
    values = Padded(values, [batch, scores.dims[1], count]).filled(-math.inf)
    most = step.bounds.enough(step.context, min(most, values.shape[2]))
    least = score_threshold.array.item() if isinstance(score_threshold, Known) else None
    if least is None and score_threshold is not None:
        values = bF.where(values > as_padded(score_threshold).tensor.reshape([]), values, -math.inf)
    is_limited = isinstance(wanted, Size) and not sizes.at_most(count, wanted)
    limit = sizes.read(sizes.maximum(wanted, 0)) if is_limited else None
    rows, kept = selected_rows(corners, values, most, iou_threshold, least, center_point_box, classes, limit)
    length = step.bounds.found(step.context, kept, len(rows), most)
    if len(rows) > most:
        step.bounds.joined.add(length)
    return Padded(rows, [length, 3])


def _above_padding(scores: Tensor) -> Tensor:
    """Our op takes the lowest scores for padding, and ONNX's keeps them."""
    lowest = np.finfo(scores.info.dtype).min
    floor = bF.constant(np.nextafter(lowest, -lowest), scores.dtype)
    return bF.where(scores < floor, floor, scores)


def _operands(origins: Origins, value: Any, op: str) -> Any:
    origin = origins.made_by(value, op)
    return itertools.permutations(origin.inputs) if origin else ()


def _class_offsets(origins: Origins, boxes: Padded) -> Optional[Tuple[Tensor, Tensor]]:
    """The boxes and the classes, if these are `boxes + classes[:, None] * (boxes.max() + 1)`.

    That keeps classes apart for an NMS that has none, at the cost of the coordinates' low bits. It fails to if a
    coordinate is below -1, and for such an input the shifted boxes are taken as one class, as the model takes them.
    """
    for corners, offsets in _operands(origins, boxes.origin, "Add"):
        for classes, spacing in _operands(origins, offsets, "Mul"):
            cast = origins.made_by(classes, "Cast")
            if not cast or cast.inputs[0].dtype.kind not in "iu" or not _is_beyond(origins, spacing, corners):
                continue
            plain, shifts, numbers = map(as_padded, (corners, offsets, cast.inputs[0]))
            rows = boxes.dims[1]
            is_by_row = plain.dims[-2:] == (rows, 4) and shifts.dims[-2:] == (rows, 1)
            if is_by_row and boxes.dims[0] == 1 and numbers.tensor.size == shifts.tensor.size:
                mixes = bF.any(Padded(plain.tensor < -1, plain.dims).filled(False))
                corners = bF.where(mixes, boxes.tensor, plain.tensor.reshape([1, -1, 4]))
                return corners, bF.where(mixes, 0, bF.cast(numbers.tensor, "int32").reshape([1, -1]))
    return None


def _is_beyond(origins: Origins, spacing: Any, corners: Any) -> bool:
    for largest, margin in _operands(origins, spacing, "Add"):
        origin = origins.made_by(largest, "ReduceMax")
        if origin and isinstance(margin, Known) and all(dim == 1 for dim in spacing.shape):
            return origins.source(origin.inputs[0]) is origins.source(corners) and margin.array.item() >= 1
    return False
