"""Mean IoU of label maps."""

from __future__ import annotations

from typing import Iterable, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from ipu.errors import DataError, ShapeError
from ipu.metrics.arrays import numbers, ratio

MAX_CLASSES = 1 << 20


class MeanIoUResult(NamedTuple):
    mean: float
    wrong: np.ndarray
    correct: np.ndarray


class _Instances(Protocol):
    def allreduce_sum(self, array: np.ndarray, /) -> np.ndarray: ...


class MeanIoU:
    """Running counts for each class. Elements whose label is `ignore_label` are left out.

    `correct`, `predicted` and `labelled` hold the counts. `mean` covers the classes that occur. An id outside 0 to
    `num_classes - 1` is an error.
    """

    def __init__(self, num_classes: int, *, ignore_label: int | None = None) -> None:
        if num_classes not in range(1, MAX_CLASSES + 1):
            raise ShapeError(f"mean IoU: num_classes is {num_classes}; expected 1 to {MAX_CLASSES}")
        self.num_classes, self.ignore_label = int(num_classes), ignore_label
        self.correct, self.predicted, self.labelled = np.zeros((3, self.num_classes), np.int64)

    def update(self, predictions: ArrayLike, labels: ArrayLike) -> None:
        """Count two arrays of class ids with one shape. If either is refused, nothing is counted."""
        predicted, labelled = np.asarray(predictions), np.asarray(labels)
        if predicted.shape != labelled.shape:
            raise ShapeError(
                f"mean IoU: predictions have shape {predicted.shape} and labels {labelled.shape}; "
                "both must be class ids of one shape (for scores, take the argmax)"
            )
        if self.ignore_label is not None:
            counted = labelled != self.ignore_label
            predicted, labelled = predicted[counted], labelled[counted]
        labelled, predicted = self._ids("labels", labelled), self._ids("predictions", predicted)
        self.correct += np.bincount(labelled[predicted == labelled], minlength=self.num_classes)
        self.predicted += np.bincount(predicted, minlength=self.num_classes)
        self.labelled += np.bincount(labelled, minlength=self.num_classes)

    def merge(self, *others: MeanIoU) -> MeanIoU:
        """Add the counts of `others` to these, and return this accumulator."""
        for other in others:
            if (other.num_classes, other.ignore_label) != (self.num_classes, self.ignore_label):
                raise ShapeError(
                    f"mean IoU: cannot merge {other.num_classes} classes that ignore {other.ignore_label} "
                    f"into {self.num_classes} classes that ignore {self.ignore_label}"
                )
        self.correct += sum(other.correct for other in others)
        self.predicted += sum(other.predicted for other in others)
        self.labelled += sum(other.labelled for other in others)
        return self

    def across(self, instances: _Instances) -> MeanIoU:
        """A new accumulator with the counts of all of `ipu.instances.current()`, which must each call this."""
        total = MeanIoU(self.num_classes, ignore_label=self.ignore_label)
        counts = np.stack([self.correct, self.predicted, self.labelled])
        total.correct, total.predicted, total.labelled = instances.allreduce_sum(counts)
        return total

    @property
    def wrong(self) -> np.ndarray:
        """Each mismatch counts once for the predicted class and once for the true one."""
        return self.predicted + self.labelled - 2 * self.correct

    @property
    def iou(self) -> np.ndarray:
        """By class; NaN for one that was neither predicted nor labelled."""
        return ratio(self.correct, self.correct + self.wrong, otherwise=np.nan)

    @property
    def pr(self) -> np.ndarray:
        """[classes, 2] (precision, recall)."""
        return ratio(self.correct[:, None], np.stack([self.predicted, self.labelled], axis=1), otherwise=np.nan)

    @property
    def mean(self) -> float:
        return _mean(self.wrong, self.correct)

    def _ids(self, name: str, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind not in "biuf":
            raise DataError(f"mean IoU: {name} have dtype {values.dtype}; expected class ids")
        bad = (values < 0) | (values >= self.num_classes)
        if values.dtype.kind == "f":
            bad |= values != np.floor(values)
        if bad.any():
            hint = ", or make it the ignore label" if name == "labels" else ""
            raise DataError(
                f"mean IoU: {name} hold the id {values[bad][0]}, outside 0 to {self.num_classes - 1}. "
                f"Check the number of classes{hint}."
            )
        return values.astype(np.intp).ravel()


def mean_iou(
    predictions: ArrayLike,
    labels: ArrayLike,
    num_classes: int,
    *,
    in_wrongs: Iterable[ArrayLike] = (),
    in_corrects: Iterable[ArrayLike] = (),
    in_mean_iou: Iterable[ArrayLike] = (),
    ignore_label: int | None = None,
) -> MeanIoUResult:
    """(mean, wrong, correct), as PaddlePaddle's operator gives them.

    The counts start from the sums of `in_wrongs` and `in_corrects`, lists of earlier counts. The mean covers
    the classes that occur. Each of `in_mean_iou` is added to it, not averaged with it.
    """
    counts = MeanIoU(num_classes, ignore_label=ignore_label)
    counts.update(predictions, labels)
    wrong = counts.wrong + _carried("in_wrongs", in_wrongs, counts.num_classes)
    correct = counts.correct + _carried("in_corrects", in_corrects, counts.num_classes)
    earlier = sum(numbers("in_mean_iou", np.ravel(mean), (1,), np.float64)[0] for mean in in_mean_iou)
    return MeanIoUResult(_mean(wrong, correct) + float(earlier), wrong, correct)


def _carried(name: str, earlier: Iterable[ArrayLike], classes: int) -> np.ndarray:
    total = np.zeros(classes, np.int64)
    for index, entry in enumerate(earlier):
        counts = numbers(f"{name}[{index}]", entry, (classes,), np.float64)
        if (counts != abs(np.floor(counts))).any():
            raise DataError(
                f"{name}[{index}] must hold whole numbers that are not negative. bF.mean_iou gives -1 "
                "once an id was out of range or a count overflowed."
            )
        total += counts.astype(np.int64)
    return total


def _mean(wrong: np.ndarray, correct: np.ndarray) -> float:
    seen = wrong + correct > 0
    return float((correct[seen] / (wrong + correct)[seen]).mean()) if seen.any() else np.nan
