"""Lingvo's `average_precision3d`, quirks included, so that figures from Lingvo can be reproduced."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ipu.errors import ShapeError
from ipu.metrics import matching
from ipu.metrics.arrays import codes, envelope, iou_limit, numbers, ratio, shared_ids
from ipu.metrics.overlap import Pairs, rotated_pairs

MAX_RECALL_POINTS = 10_001


class AveragePrecision3D(NamedTuple):
    ap: float
    pr: np.ndarray  # [num_recall_points, 2] (precision, recall); recall rises for KITTI and falls for VOC
    score_and_hit: np.ndarray  # [predictions, 2] (score, 1 if matched); all -1 for VOC


class Scene(NamedTuple):
    pairs: Pairs
    truth_frame: np.ndarray
    truth_ignore: np.ndarray
    score: np.ndarray
    flagged: np.ndarray


def average_precision3d(
    *,
    iou_threshold: float,
    groundtruth_bbox: ArrayLike,
    groundtruth_imageid: ArrayLike,
    groundtruth_ignore: ArrayLike,
    prediction_bbox: ArrayLike,
    prediction_imageid: ArrayLike,
    prediction_ignore: ArrayLike,
    prediction_score: ArrayLike,
    num_recall_points: int,
    algorithm: str = "KITTI",
) -> AveragePrecision3D:
    """Average precision of one class, as Lingvo's op computes it. For KITTI's own figure, see `kitti_ap`.

    Boxes are as in `pairwise_iou3d`. `groundtruth_ignore` is 0 to count a box, 1 to ignore its first match,
    or 2 to ignore all its matches (VOC) or count it as always missed (KITTI). A prediction whose
    `prediction_ignore` is 1 is neither a hit nor a false positive (KITTI only).

    With "KITTI", a match's IoU must exceed the threshold, and AP is 0 without ground truth. With "VOC" it must reach
    the threshold, and that AP is NaN. `num_recall_points` goes up to 10,001.
    """
    if algorithm not in _ALGORITHMS:
        raise ShapeError(f"average_precision3d: algorithm is {algorithm!r}; expected 'KITTI' or 'VOC'")
    fewest = 2 if algorithm == "KITTI" else 1
    if num_recall_points not in range(fewest, MAX_RECALL_POINTS + 1):
        raise ShapeError(
            f"average_precision3d: num_recall_points is {num_recall_points}; "
            f"expected {fewest} to {MAX_RECALL_POINTS}, such as 41 or 101"
        )
    threshold = iou_limit("iou_threshold", iou_threshold)
    truths = numbers("groundtruth_bbox", groundtruth_bbox, (None, 7))
    predictions = numbers("prediction_bbox", prediction_bbox, (None, 7))
    truth_frame, frame = shared_ids(
        groundtruth_imageid=(groundtruth_imageid, len(truths)),
        prediction_imageid=(prediction_imageid, len(predictions)),
    )
    scene = Scene(
        rotated_pairs(truths, truth_frame, predictions, frame).rounded(),
        truth_frame,
        codes("groundtruth_ignore", groundtruth_ignore, len(truths), range(3)),
        numbers("prediction_score", prediction_score, (len(predictions),)),
        codes("prediction_ignore", prediction_ignore, len(predictions), range(2)) == 1,
    )
    return _ALGORITHMS[algorithm](scene, threshold, int(num_recall_points))


def kitti_algorithm(scene: Scene, threshold: float, points: int) -> AveragePrecision3D:
    pairs, frame, ignore, score, flagged = scene
    pairs = pairs.take(
        (pairs.iou > np.float32(threshold)) & (ignore[pairs.truth] != 2) & (score[pairs.prediction] >= 0)
    )
    first = matching.kitti_first_pass(pairs, frame, score)
    hit = np.zeros_like(score)
    hit[first.prediction] = 1

    recalls = np.arange(points, dtype=np.float32) / np.float32(points - 1)
    counted = first.prediction[(ignore[first.truth] == 0) & ~flagged[first.prediction]]
    cutoffs = matching.kitti_cutoffs(score[counted], int((ignore != 1).sum()), recalls)
    pairs, matched = matching.kitti_second_pass(pairs, frame, score, flagged, cutoffs)
    shielded = ignore[pairs.truth] == 1
    total = matching.count_at_least(score[~flagged], cutoffs) - matched[shielded].sum(axis=0)
    precision = np.zeros(points)
    precision[: len(cutoffs)] = ratio(matched[~shielded].sum(axis=0), total, otherwise=1)
    # Unlike KITTI's, this AP is taken before the running maximum.
    return AveragePrecision3D(float(precision.mean()), _columns(envelope(precision), recalls), _columns(score, hit))


def voc_algorithm(scene: Scene, threshold: float, points: int) -> AveragePrecision3D:
    pairs, frame, ignore, score, _ = scene
    unused = np.full((len(score), 2), -1, np.float32)
    truths = np.count_nonzero(ignore == 0)
    if not truths:
        return AveragePrecision3D(np.nan, _columns(np.zeros(points), np.linspace(0, 1, points)), unused)

    pairs = pairs.take(pairs.iou >= np.float32(threshold))
    priority = -score[pairs.prediction], pairs.prediction, -pairs.iou, pairs.truth
    pairs = matching.by_priority(pairs, frame[pairs.truth], *priority)
    everything = np.ones((len(pairs.iou), 1), bool)
    matched = matching.match_greedily(pairs, frame[pairs.truth], everything, ignore[pairs.truth] == 2)[:, 0]
    outcome = np.full(len(score), -1)  # the flag of the matched truth
    outcome[pairs.prediction[matched]] = ignore[pairs.truth[matched]]
    outcome = outcome[np.argsort(-score, kind="stable")]
    hits = np.cumsum(outcome[outcome <= 0] == 0)

    best = np.append(envelope(hits / np.arange(1, len(hits) + 1)), 0)
    levels = np.arange(points, -1, -1)
    precision = best[np.searchsorted(hits.astype(np.float32) / np.float32(truths) * np.float32(points), levels)]
    return AveragePrecision3D(float(precision.mean()), _columns(precision, levels / points)[:-1], unused)


def _columns(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.stack([left, right], axis=1).astype(np.float32)


_ALGORITHMS = {"KITTI": kitti_algorithm, "VOC": voc_algorithm}
