"""Waymo's AP and heading-weighted APH.

Waymo's op matches anew for every frame, shard and score cutoff. Here each IoU is computed once, each match
is found once with the span of cutoffs at which it holds, and every count is a sum over those spans.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Mapping, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ipu.errors import DataError
from ipu.metrics.arrays import codes, numbers, ratio, run_starts, shared_ids
from ipu.metrics.matching import match_optimally
from ipu.metrics.overlap import Pairs, footprints, rotated_pairs
from ipu.metrics.waymo_config import RANGE_CUTS, SHARDS, SPEED_CUTS, TYPES, Config, parse_config

_MIN_SIZE = 0.01  # a box this thin overlaps nothing
_NEARBY_IOU = np.float32(0.01)  # a false positive that overlaps a truth this much takes on its speed
_SPEEDS = len(SPEED_CUTS) + 1


@dataclass(frozen=True)
class DetectionMetrics:
    """One row for each breakdown, shard and level, and S score cutoffs."""

    names: list[str]
    ap: np.ndarray  # [rows]; 0 for a row with no ground truth, as in Waymo's op
    aph: np.ndarray
    pr: np.ndarray  # [rows, S, 2] (precision, recall)
    prh: np.ndarray
    counts: np.ndarray  # [rows, S, 3] (true positives, false positives, false negatives)

    def report(self) -> dict[str, dict[str, float]]:
        """AP and APH by row name. A row with no ground truth to find is NaN."""
        has_data = self.counts[:, 0, 0] + self.counts[:, 0, 2] > 0
        ap, aph = (np.where(has_data, values, np.nan).tolist() for values in (self.ap, self.aph))
        return {name: {"ap": ap[row], "aph": aph[row]} for row, name in enumerate(self.names)}


class _Boxes(NamedTuple):
    bbox: np.ndarray
    kind: np.ndarray  # the type, from 0
    frame: np.ndarray


class _Matches(NamedTuple):
    truth: np.ndarray
    prediction: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    heading_accuracy: np.ndarray


def detection_metrics(
    *,
    prediction_bbox: ArrayLike,
    prediction_type: ArrayLike,
    prediction_score: ArrayLike,
    prediction_frame_id: ArrayLike,
    prediction_overlap_nlz: ArrayLike | None = None,
    ground_truth_bbox: ArrayLike,
    ground_truth_type: ArrayLike,
    ground_truth_frame_id: ArrayLike,
    ground_truth_difficulty: ArrayLike,
    ground_truth_speed: ArrayLike | None = None,
    config: Mapping[str, Any] | None = None,
) -> DetectionMetrics:
    """AP and APH with their curves, as Waymo's op computes them.

    Boxes are as in `pairwise_iou3d`. Types are 1 vehicle, 2 pedestrian, 3 sign and 4 cyclist. Difficulty is
    0, 1 or 2. `prediction_overlap_nlz` marks boxes that touch a no-label zone. `ground_truth_speed` is [N, 2]
    in m/s, and only the VELOCITY breakdown needs it. `config` is Waymo's Config message as a dict; a field
    left out takes the value that Waymo's command-line tool uses.

    Frame ids are numbers or text. These are the fields of `config`; any other is an error:

    - `breakdown_generator_ids`: of "ONE_SHARD", "OBJECT_TYPE", "RANGE" and "VELOCITY". By default the middle two.
    - `difficulties`: one `{"levels": ["LEVEL_1", "LEVEL_2"]}` for each breakdown, as by default. No levels means level
      2.
    - `iou_thresholds`: one for each type, of which the first is unused; `[0, 0.7, 0.5, 0.5, 0.5]`.
    - `box_type`: "TYPE_3D", or "TYPE_2D" for the view from above.
    - `score_cutoffs`: rising scores; 0, 0.01, ..., 1.
    - `desired_recall_delta`: from 0.0001 to 1; 0.05.
    - `matcher_type`: only "TYPE_HUNGARIAN".
    """
    settings = parse_config({} if config is None else config)
    truth_bbox = numbers("ground_truth_bbox", ground_truth_bbox, (None, 7))
    bbox = numbers("prediction_bbox", prediction_bbox, (None, 7))
    n, m, types = len(truth_bbox), len(bbox), range(1, len(TYPES) + 1)
    truth_frame, frame = shared_ids(
        ground_truth_frame_id=(ground_truth_frame_id, n), prediction_frame_id=(prediction_frame_id, m)
    )
    if ground_truth_speed is None and "VELOCITY" in dict(settings.breakdowns):
        raise DataError("detection_metrics: the VELOCITY breakdown needs ground_truth_speed")
    speed = np.zeros((n, 2)) if ground_truth_speed is None else ground_truth_speed
    in_zone = np.zeros(m) if prediction_overlap_nlz is None else prediction_overlap_nlz
    evaluation = _Evaluation(
        settings,
        _Boxes(truth_bbox, codes("ground_truth_type", ground_truth_type, n, types) - 1, truth_frame),
        _Boxes(bbox, codes("prediction_type", prediction_type, m, types) - 1, frame),
        difficulty=codes("ground_truth_difficulty", ground_truth_difficulty, n, range(3)),
        speed=numbers("ground_truth_speed", speed, (n, 2)),
        score=numbers("prediction_score", prediction_score, (m,)),
        in_zone=codes("prediction_overlap_nlz", in_zone, m, range(2)) == 1,
    )
    names = [
        f"{shard}_LEVEL_{level}"
        for generator, levels in settings.breakdowns
        for shard in SHARDS[generator]
        for level in levels
    ]
    sums = np.concatenate([evaluation.sums(*breakdown) for breakdown in settings.breakdowns])
    return _summarise(names, sums, settings.recall_delta)


class _Evaluation:
    def __init__(
        self,
        config: Config,
        truths: _Boxes,
        predictions: _Boxes,
        *,
        difficulty: np.ndarray,
        speed: np.ndarray,
        score: np.ndarray,
        in_zone: np.ndarray,
    ) -> None:
        self.config, self.truths, self.predictions = config, truths, predictions
        self.difficulty, self.speed, self.in_zone = difficulty, speed, in_zone
        self.passes = np.searchsorted(config.cutoffs, score, side="right")
        self.pairs = rotated_pairs(*self._grouped(truths), *self._grouped(predictions)).rounded()
        self.allowed = self.pairs.take(self.pairs.iou >= config.iou_thresholds[1:][truths.kind[self.pairs.truth]])
        self.matches = self._match(self.allowed)

    def sums(self, generator: str, levels: list[int]) -> np.ndarray:
        """[shards * levels, cutoffs, 4]: true positives, false positives, misses and heading accuracy."""
        truth_shard, shard = self._shards(generator)
        shards, matches = len(SHARDS[generator]), self.matches
        if generator == "RANGE":  # a pair on opposite sides of a cut cannot match
            allowed = self.allowed
            matches = self._match(allowed.take(truth_shard[allowed.truth] == shard[allowed.prediction]))

        def tally(where: np.ndarray, start: np.ndarray, stop: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
            width = len(self.config.cutoffs) + 1
            size = (shards + len(TYPES)) * width
            steps = np.bincount(where * width + start, weight, size) - np.bincount(where * width + stop, weight, size)
            return steps.reshape(-1, width).cumsum(axis=1)[:, :-1]

        def matched(where: np.ndarray, weight: np.ndarray | None = None) -> np.ndarray:
            return tally(where, matches.start, matches.stop, weight)

        false = tally(shard, np.zeros_like(shard), self.passes, ~self.in_zone)
        false = false - matched(shard[matches.prediction], ~self.in_zone[matches.prediction])
        if generator == "VELOCITY":
            false[:shards] += np.repeat(false[shards:], _SPEEDS, axis=0)
        where = truth_shard[matches.truth]
        hits, heading = matched(where), matched(where, matches.heading_accuracy)
        by_level = []
        for level in levels:
            counted = self.difficulty <= level
            missed = np.bincount(truth_shard, counted, len(hits))[:, None] - matched(where, counted[matches.truth])
            by_level.append(np.stack([hits, false, missed, heading], axis=-1)[:shards])
        return np.stack(by_level, axis=1).reshape(shards * len(levels), -1, 4)

    def _shards(self, generator: str) -> tuple[np.ndarray, np.ndarray]:
        """The shard of each truth, and the one in which each prediction would be a false positive."""
        truths, predictions = self.truths, self.predictions
        if generator == "ONE_SHARD":
            return np.zeros_like(truths.kind), np.zeros_like(predictions.kind)
        if generator == "OBJECT_TYPE":
            return truths.kind, predictions.kind
        if generator == "RANGE":
            return (
                _band(truths.kind, truths.bbox[:, :3], RANGE_CUTS),
                _band(predictions.kind, predictions.bbox[:, :3], RANGE_CUTS),
            )
        # A prediction near no truth has no speed. It goes in a spare shard, later added to all of its type.
        truth_shard, shard = (
            _band(truths.kind, self.speed, SPEED_CUTS),
            len(SHARDS[generator]) + predictions.kind,
        )
        nearby = self.pairs.take(self.pairs.iou >= _NEARBY_IOU)
        nearby = nearby.take(np.lexsort((-nearby.truth, -nearby.iou, nearby.prediction)))
        nearest = nearby.take(run_starts(nearby.prediction))
        shard[nearest.prediction] = truth_shard[nearest.truth]
        return truth_shard, shard

    def _grouped(self, boxes: _Boxes) -> tuple[np.ndarray, np.ndarray]:
        bbox = footprints(boxes.bbox) if self.config.from_above else boxes.bbox
        solid = (bbox[:, 3:6].astype(np.float64) > _MIN_SIZE).all(axis=1, keepdims=True)
        return bbox * solid, boxes.frame * len(TYPES) + boxes.kind

    def _match(self, pairs: Pairs) -> _Matches:
        spans = match_optimally(pairs, self.passes)
        truth, prediction = pairs.truth[spans.pair], pairs.prediction[spans.pair]
        turn = self.truths.bbox[truth, 6].astype(np.float64) - self.predictions.bbox[prediction, 6]
        return _Matches(truth, prediction, spans.start, spans.stop, abs(turn % (2 * np.pi) / np.pi - 1))


def _band(kind: np.ndarray, vectors: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    norm = np.linalg.norm(vectors.astype(np.float64), axis=1).astype(np.float32)
    return kind * (len(cuts) + 1) + np.searchsorted(cuts, norm, side="right")


def _summarise(names: list[str], sums: np.ndarray, recall_delta: float) -> DetectionMetrics:
    hits, false, missed, heading = np.moveaxis(sums, -1, 0)
    recall = ratio(hits, hits + missed)
    pr, prh = (
        np.stack([np.where(recall == 0, 1, ratio(good, hits + false)), recall], axis=-1).astype(np.float32)
        for good in (hits, heading)
    )
    ap, aph = (np.array([_area(curve, recall_delta) for curve in rows], np.float32) for rows in (pr, prh))
    return DetectionMetrics(names, ap, aph, pr, prh, sums[..., :3].astype(np.int64))


def _area(curve: np.ndarray, delta: float) -> float:
    """The area under the running maximum of precision, with a point added every `delta` across wider gaps."""
    precision, recall = curve[curve[:, 1] > 0].T.astype(np.float64)
    if not len(recall):
        return 0.0
    order = np.lexsort((-precision, -recall))
    order = order[run_starts(recall[order])]
    best, recall = np.maximum.accumulate(precision[order]), recall[order]
    gap, rise = -np.diff(recall, append=0), np.diff(best, append=best[-1])
    # Added points hold the precision level, so only what is left of a gap slopes up to the next point.
    sloped = gap - delta * np.maximum(np.ceil((gap - 1e-6) / delta) - 1, 0)
    return float((gap * best + sloped * rise / 2).sum())
