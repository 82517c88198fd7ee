"""Mean IoU in the graph, so that counts are summed on the device and label maps never leave it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

from ipu.builder.graph import op
from ipu.builder.ops import reductions
from ipu.builder.ops.elementwise import cast, detach, maximum, where
from ipu.builder.ops.indexing import one_hot
from ipu.builder.ops.shapes import flatten, reshape, transpose
from ipu.builder.tensor import Tensor, as_tensor
from ipu.errors import ShapeError
from ipu.ir.dtypes import FLOAT32, INT32

_EXACT = 1 << 24  # float32 counts this far without rounding


class MeanIoU(NamedTuple):
    mean: Tensor
    wrong: Tensor
    correct: Tensor


@op
def mean_iou(
    predictions: Any,
    labels: Any,
    num_classes: int,
    *,
    in_wrongs: Sequence[Any] = (),
    in_corrects: Sequence[Any] = (),
    in_mean_iou: Sequence[Any] = (),
    ignore_label: int | None = None,
) -> MeanIoU:
    """`ipu.metrics.mean_iou` as an op: a float32 scalar and two int32 [num_classes] counts.

    A device cannot raise an error. If an id is out of range or a count overflows, the mean is NaN and every
    wrong count is -1, and they stay so when carried into the next step.

    Keep the counts in variables to add them up on the device. For runs that outgrow int32, fetch each step's counts and
    pass them to `ipu.metrics.mean_iou`, which sums in 64 bits and refuses -1.
    """
    predicted, labelled = as_tensor(predictions), as_tensor(labels)
    if predicted.shape != labelled.shape or not labelled.size or num_classes < 1:
        raise ShapeError("needs predictions and labels of one shape, not empty, and at least one class")
    _check_ids(predicted, labelled, num_classes, ignore_label)
    predicted, labelled = flatten(cast(predicted, INT32)), flatten(cast(labelled, INT32))

    broken = _outside(predicted, num_classes) | _outside(labelled, num_classes)
    if ignore_label is not None:
        counted = labelled != ignore_label
        broken = broken & counted
        predicted, labelled = where(counted, predicted, -1), where(counted, labelled, -1)
    correct = _histogram(where(predicted == labelled, labelled, -1), num_classes)
    wrong = _histogram(predicted, num_classes) + _histogram(labelled, num_classes) - 2 * correct

    wrongs, corrects = _carried("in_wrongs", in_wrongs, num_classes), _carried("in_corrects", in_corrects, num_classes)
    wrong, correct = sum(wrongs, wrong), sum(corrects, correct)
    broken = reductions.any(broken)
    for counts in (wrong, correct, *wrongs):
        broken = broken | reductions.any(counts < 0)

    hits = cast(correct, FLOAT32)
    union = hits + cast(wrong, FLOAT32)
    mean = reductions.sum(hits / maximum(union, 1)) / reductions.sum(cast(union > 0, FLOAT32))
    mean = sum((reshape(as_tensor(earlier, FLOAT32), ()) for earlier in in_mean_iou), mean)
    return MeanIoU(detach(where(broken, math.nan, mean)), where(broken, -1, wrong), correct)


def _check_ids(predicted: Tensor, labelled: Tensor, classes: int, ignore_label: int | None) -> None:
    """Refuse now what can be known now."""
    for name, ids in (("predictions", predicted), ("labels", labelled)):
        if ids.info.dtype.kind not in "iub":
            raise ShapeError(f"{name} must be integer class ids (for scores, take the argmax)")
        if ids.value is not None:
            outside = ids.value[((ids.value < 0) | (ids.value >= classes)) & (ids.value != ignore_label)]
            if outside.size:
                raise ShapeError(f"{name} hold the id {outside[0]}, outside 0 to {classes - 1}")


def _outside(ids: Tensor, classes: int) -> Tensor:
    return (ids < 0) | (ids > classes - 1)


def _carried(name: str, earlier: Sequence[Any], classes: int) -> list[Tensor]:
    counts = [as_tensor(entry) for entry in earlier]
    if any(entry.shape != (classes,) or entry.info.dtype.kind not in "iu" for entry in counts):
        raise ShapeError(f"{name} must be a list of integer tensors of shape [{classes}]")
    return [cast(entry, INT32) for entry in counts]


def _histogram(ids: Tensor, classes: int) -> Tensor:
    """How often each class occurs in [N] ids. Other ids, such as -1, are not counted.

    Each id is split into two digits, and the product of their one-hot matrices counts every pair of digits.
    That takes 2 * sqrt(classes) numbers an element, where one-hot ids would take `classes`.
    """
    base = math.ceil(math.sqrt(classes))
    totals = []
    for start in range(0, ids.size, _EXACT):
        part = ids[start : start + _EXACT]
        high = part // base
        pairs = transpose(one_hot(high, base)) @ one_hot(part - high * base, base)
        totals.append(cast(flatten(pairs)[:classes], INT32))
    return sum(totals[1:], totals[0])
