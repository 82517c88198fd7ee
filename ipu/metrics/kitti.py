"""KITTI's object benchmark: the official protocol, and Lingvo's beside it."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from typing import Mapping, NamedTuple, Sequence

import numpy as np

from ipu.data.kitti import DIFFICULTIES, KittiLabels, label_files, labels_from_rows, read_kitti_labels, result_files
from ipu.errors import DataError
from ipu.files import PathLike
from ipu.metrics import lingvo, matching
from ipu.metrics.arrays import envelope, iou_limit, ratio
from ipu.metrics.overlap import Pairs, aligned_pairs, footprints, rotated_pairs

IOU_THRESHOLDS = {"Car": 0.7, "Pedestrian": 0.5, "Cyclist": 0.5}
METRICS = ("2d", "aos", "bev", "3d")
_NEIGHBOURS = {"car": "van", "pedestrian": "person_sitting"}
_STEPS = 40
_NO_ANGLE = -10
# Added up step by step, as in KITTI's development kit, because the rounding decides ties between cutoffs.
_RECALLS = np.append(0, np.full(_STEPS, 1 / _STEPS).cumsum())


class KittiCurve(NamedTuple):
    """One class at one difficulty. AP is a fraction, and NaN where there was nothing to measure."""

    ap: float
    pr: np.ndarray  # [41, 2] (precision, recall)

    @property
    def ap11(self) -> float:
        """The mean over 11 recall points, which KITTI reported until October 2019."""
        return float(self.pr[::4, 0].mean())


@dataclass(frozen=True)
class KittiAP:
    official: dict[tuple[str, str, str], KittiCurve]  # by class, metric and difficulty; 40 recall points
    lingvo: dict[tuple[str, str], KittiCurve]  # 3D, by class and difficulty
    frames: int


class _Objects(NamedTuple):
    """All frames' objects, end to end."""

    labels: KittiLabels
    kind: np.ndarray  # the type, in lower case
    frame: np.ndarray
    region_frame: np.ndarray


def kitti_ap(
    labels: PathLike | Sequence[KittiLabels],
    results: PathLike | Sequence[KittiLabels],
    *,
    frames: Sequence[str] | None = None,
    iou_thresholds: Mapping[str, float] | None = None,
) -> KittiAP:
    """Score a folder of result files against a folder of labels, or two lists with an entry for each frame.

    Of folders, the frames with a result file are scored, as by KITTI's kit. With `frames`, exactly those are,
    and a missing result file means no detections. `iou_thresholds` gives the classes and the IoU that a match
    must exceed; the default is KITTI's: Car 0.7, Pedestrian 0.5 and Cyclist 0.5.

    An `easy` object is over 40 pixels high, with occlusion 0 and truncation up to 0.15. A `moderate` one is over 25
    pixels, with up to 1 and 0.3, and a `hard` one over 25 pixels, with up to 2 and 0.5. A match with a Van (for cars),
    a Person_sitting (for pedestrians) or an object above the difficulty counts neither way, and nor does a detection
    below the difficulty's height.

    The metrics are "2d", "aos" (orientation), "bev" (bird's-eye view) and "3d". AOS is NaN if a result's alpha is -10,
    and the last two are NaN if no result has a 3D box. Both protocols use the files' own boxes, in camera coordinates.
    Lingvo's pipeline works in laser coordinates, which are slightly tilted against those.
    """
    label_list, result_list = _load(labels, results, frames)
    truths, found = _join(label_list), _join(result_list)
    overlaps = _overlaps(truths, found)
    regions = truths.labels.dont_care, truths.region_frame
    in_regions = aligned_pairs(*regions, found.labels.bbox, found.frame, share_of_b=True)
    lacks = _lacking(found.labels)
    nothing = _curve(np.full(_STEPS + 1, np.nan))
    report = KittiAP({}, {}, len(label_list))
    for name, value in (IOU_THRESHOLDS if iou_thresholds is None else iou_thresholds).items():
        threshold = iou_limit(f"kitti_ap: the threshold for {name}", value)
        excused = in_regions.prediction[in_regions.iou > threshold]
        for difficulty in DIFFICULTIES:
            task = _Task(truths, found, name.lower(), difficulty, threshold)
            curves = {}
            if task.counted.any():
                curves["2d"], curves["aos"] = task.official(overlaps["2d"], excused)
                # A DontCare region has no 3D box, so it excuses nothing in space.
                curves.update({key: task.official(overlaps[key], excused[:0])[0] for key in ("bev", "3d")})
                curves["lingvo"] = task.lingvo(overlaps["3d"])
            curves = {key: curve for key, curve in curves.items() if key not in lacks}
            report.official.update({(name, key, difficulty): curves.get(key, nothing) for key in METRICS})
            report.lingvo[name, difficulty] = curves.get("lingvo", nothing)
    return report


class _Task:
    """One class at one difficulty."""

    def __init__(self, truths: _Objects, found: _Objects, kind: str, difficulty: str, threshold: float) -> None:
        self.truths, self.found, self.difficulty, self.threshold = truths, found, difficulty, threshold
        self.own, self.claimed = truths.kind == kind, found.kind == kind
        self.counted = self.own & truths.labels.meets(difficulty)
        # A match with a harder object, or with one of the neighbouring class, counts neither way.
        self.matchable = self.own | (truths.kind == _NEIGHBOURS.get(kind, kind))
        self.small = abs(found.labels.bbox[:, 3] - found.labels.bbox[:, 1]) < DIFFICULTIES[difficulty][0]

    def official(self, pairs: Pairs, excused: np.ndarray) -> tuple[KittiCurve, KittiCurve]:
        """Precision, and orientation similarity. Unmatched detections among `excused` are not counted."""
        frame, score = self.truths.frame, self.found.labels.score
        candidate = self.claimed | self.small  # the kit lets a small detection of any class take a truth
        pairs = pairs.take((pairs.iou > self.threshold) & self.matchable[pairs.truth] & candidate[pairs.prediction])
        first = matching.kitti_first_pass(pairs, frame, score)
        scores = score[first.prediction[self.counted[first.truth] & ~self.small[first.prediction]]]
        cutoffs = matching.kitti_cutoffs(scores, int(self.counted.sum()), _RECALLS)
        pairs, matched = matching.kitti_second_pass(pairs, frame, score, self.small, cutoffs)

        liable = self.claimed & ~self.small
        liable[excused] = False
        false = matching.count_at_least(score[liable], cutoffs) - matched[liable[pairs.prediction]].sum(axis=0)
        hit = matched & self.counted[pairs.truth, None]
        turn = self.truths.labels.alpha[pairs.truth] - self.found.labels.alpha[pairs.prediction]
        hits, similarity = hit.sum(axis=0), (1 + np.cos(turn)) / 2 @ hit
        return _curve(ratio(hits, hits + false)), _curve(ratio(similarity, hits + false))

    def lingvo(self, pairs: Pairs) -> KittiCurve:
        """Lingvo's op on this class, with the flags that Lingvo's KITTI metric sets."""
        labels = self.truths.labels
        height, occlusion, truncation = DIFFICULTIES[self.difficulty]
        tall = labels.bbox[:, 3] - labels.bbox[:, 1] >= height  # KITTI's kit wants more than this height
        counted = self.own & tall & (labels.occluded <= occlusion) & (labels.truncated <= truncation)
        pairs = pairs.take(self.matchable[pairs.truth] & self.claimed[pairs.prediction]).rounded()
        turns = np.argsort(~self.own, kind="stable")  # the neighbouring class goes last
        scene = lingvo.Scene(
            pairs._replace(truth=np.argsort(turns)[pairs.truth]),
            self.truths.frame[turns],
            np.where(counted & labels.has_3d, 0, 1)[turns],
            self.found.labels.score.astype(np.float32),
            self.small | ~self.claimed,
        )
        return KittiCurve(*lingvo.kitti_algorithm(scene, self.threshold, _STEPS + 1)[:2])


def _curve(precision: np.ndarray) -> KittiCurve:
    best = envelope(np.pad(precision, (0, _STEPS + 1 - len(precision))))
    return KittiCurve(float(best[1:].mean()), np.stack([best, np.linspace(0, 1, _STEPS + 1)], axis=1))


def _lacking(results: KittiLabels) -> set[str]:
    """The metrics that the results hold no data for."""
    lacks = {"aos"} if (results.alpha == _NO_ANGLE).any() else set()
    if len(results) and not results.has_3d.any():
        lacks |= {"bev", "3d", "lingvo"}
    if len(results) and (results.bbox[:, 1] == results.bbox[:, 3]).all():
        raise DataError(
            "kitti_ap: no result has an image box. KITTI ignores detections under 25 pixels high, in 3D too, "
            "so project each 3D box into the image and write its bounds in fields 5 to 8."
        )
    return lacks


def _overlaps(truths: _Objects, found: _Objects) -> dict[str, Pairs]:
    a, b = _upright(truths.labels), _upright(found.labels)
    return {
        "2d": aligned_pairs(truths.labels.bbox, truths.frame, found.labels.bbox, found.frame),
        "bev": rotated_pairs(footprints(a), truths.frame, footprints(b), found.frame),
        "3d": rotated_pairs(a, truths.frame, b, found.frame),
    }


def _upright(labels: KittiLabels) -> np.ndarray:
    """Boxes on the camera's axes, turned so that z is up. Overlap needs no calibration."""
    right, down, forward = labels.location.T
    height, width, length = labels.dimensions.T
    return np.stack([right, forward, height / 2 - down, length, width, height, -labels.rotation_y], axis=1)


def _join(frames: Sequence[KittiLabels]) -> _Objects:
    names = [field.name for field in dataclasses.fields(KittiLabels)]
    labels = KittiLabels(*(np.concatenate([getattr(frame, name) for frame in frames]) for name in names))
    numbers = np.arange(len(frames))
    return _Objects(
        labels,
        np.char.lower(labels.type),
        np.repeat(numbers, [len(frame) for frame in frames]),
        np.repeat(numbers, [len(frame.dont_care) for frame in frames]),
    )


def _load(
    labels: PathLike | Sequence[KittiLabels],
    results: PathLike | Sequence[KittiLabels],
    frames: Sequence[str] | None,
) -> tuple[Sequence[KittiLabels], Sequence[KittiLabels]]:
    if isinstance(labels, (str, os.PathLike)) and isinstance(results, (str, os.PathLike)):
        answers = result_files(results, labels)
        files = label_files(labels, list(answers) if frames is None else frames)
        if not files.keys() & answers.keys():
            raise DataError(f"{results} has a result file for none of the frames, such as {next(iter(files))}.txt")
        return [read_kitti_labels(file) for file in files.values()], [
            _scored(read_kitti_labels(answers[name]), answers[name]) if name in answers else labels_from_rows([], [])
            for name in files
        ]
    if isinstance(labels, (str, os.PathLike)) or isinstance(results, (str, os.PathLike)) or frames is not None:
        raise DataError("kitti_ap: give two folders, or two lists of KittiLabels and no `frames`")
    if not labels or len(labels) != len(results):
        raise DataError(f"kitti_ap: {len(labels)} frames of labels and {len(results)} of results; they must pair up")
    return labels, [_scored(frame, f"results[{index}]") for index, frame in enumerate(results)]


def _scored(results: KittiLabels, source: object) -> KittiLabels:
    if np.isnan(results.score).any():
        raise DataError(f"{source}: a result has no score, its 16th field. Labels come first, and results second.")
    return results
