"""Waymo's and Lingvo's metrics, in cases that need no reference material."""

import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

import ipu
from ipu.metrics import average_precision3d, detection_metrics, read_waymo_objects
from ipu.metrics.matching import match_optimally
from ipu.metrics.overlap import Pairs

# Written by Waymo's own message classes, from made-up boxes.
OBJECTS = [Path(__file__).parents[1] / "data" / f"waymo_{name}.bin" for name in ("ground_truth", "predictions")]


def at(*xs):
    return [[x, 0, 0, 4, 2, 2, 0] for x in xs]


def waymo(**changes):
    """Two vehicles. The better prediction finds the first, a quarter turn off; the other finds nothing."""
    arguments = {
        "ground_truth_bbox": [[5, 0, 0, 2, 2, 2, 0], *at(40)],
        "ground_truth_type": [1, 1],
        "ground_truth_frame_id": [0, 0],
        "ground_truth_difficulty": [1, 2],
        "prediction_bbox": [[5, 0, 0, 2, 2, 2, -2.5 * np.pi], *at(20)],
        "prediction_type": [1, 1],
        "prediction_frame_id": [0, 0],
        "prediction_score": [0.9, 0.3],
    }
    return detection_metrics(**{**arguments, **changes})


def lingvo(**changes):
    """Two boxes and a region. In order of score: a hit, two matches with the region, a miss and a hit."""
    arguments = {
        "iou_threshold": 0.5,
        "groundtruth_bbox": at(0, 10, 20),
        "groundtruth_imageid": [7] * 3,
        "groundtruth_ignore": [0, 0, 2],
        "prediction_bbox": at(0, 20, 20, 50, 10),
        "prediction_imageid": [7] * 5,
        "prediction_ignore": [0] * 5,
        "prediction_score": [0.9, 0.8, 0.7, 0.6, 0.5],
        "num_recall_points": 4,
    }
    return average_precision3d(**{**arguments, **changes})


def test_lingvo_algorithms():
    assert lingvo().ap == pytest.approx((1 + 2 / 5) / 4)
    assert lingvo().score_and_hit[:, 1].tolist() == [1, 0, 0, 0, 1]
    assert lingvo(algorithm="VOC").ap == pytest.approx((3 + 2 * 2 / 3) / 5)


def test_waymo_levels_heading_and_empty_classes():
    result = waymo()
    report = result.report()
    assert report["OBJECT_TYPE_TYPE_VEHICLE_LEVEL_1"] == pytest.approx({"ap": 1, "aph": 0.5})
    assert report["OBJECT_TYPE_TYPE_VEHICLE_LEVEL_2"] == pytest.approx({"ap": 0.5, "aph": 0.25})
    assert report["RANGE_TYPE_VEHICLE_[30, 50)_LEVEL_2"]["ap"] == 0
    assert math.isnan(report["OBJECT_TYPE_TYPE_SIGN_LEVEL_2"]["ap"])
    assert result.ap[result.names.index("OBJECT_TYPE_TYPE_SIGN_LEVEL_2")] == 0
    assert result.counts[1, [0, 30, 31, 91]].tolist() == [[1, 1, 1], [1, 1, 1], [1, 0, 1], [0, 0, 2]]


@pytest.mark.parametrize(
    ("truth", "prediction", "ap"),
    [("a", "a", 1), ("a", "b", 0), (np.uint64(2**60), np.int64(2**60 + 1), 0), (np.uint64(5), 5, 1)],
)
def test_frame_ids_are_compared_exactly(truth, prediction, ap):
    assert waymo(ground_truth_frame_id=[truth] * 2, prediction_frame_id=[prediction] * 2).ap[0] == ap


@settings(max_examples=100)
@given(st.integers(0, 10_000), st.floats(0, 0.6))
def test_spans_hold_the_best_assignment_at_every_cutoff(seed, density):
    rng = np.random.RandomState(seed)
    iou = rng.randint(1, 9, (7, 9)) / 8 * (rng.rand(7, 9) < density)
    pairs, passes = Pairs(*np.nonzero(iou), iou[iou > 0]).rounded(), rng.randint(6, size=9)
    spans = match_optimally(pairs, passes)
    for cutoff in range(6):
        matched = pairs.take(spans.pair[(spans.start <= cutoff) & (cutoff < spans.stop)])
        present = iou[:, passes > cutoff]
        assert len(set(matched.truth)) == len(set(matched.prediction)) == len(matched.iou)
        assert (passes[matched.prediction] > cutoff).all()
        assert matched.iou.sum() == present[linear_sum_assignment(present, maximize=True)].sum()


def test_objects_files():
    arrays = {name: values.tolist() for name, values in read_waymo_objects(*OBJECTS).items()}
    assert arrays["ground_truth_bbox"] == [[x, 2, 3, 4, 2, 1.5, 0.25] for x in (10, 40, 20)]  # 60 has no points
    assert arrays["ground_truth_type"] == arrays["prediction_type"] == [1, 1, 2]
    assert arrays["ground_truth_difficulty"] == [1, 2, 2]  # 100 points, 5 points, and rated
    assert arrays["ground_truth_speed"] == [[0, 0], [5, -2.5], [0.5, -0.25]]
    assert (arrays["ground_truth_frame_id"], arrays["prediction_frame_id"]) == ([0, 1, 2], [0, 0, 2])
    assert arrays["prediction_score"] == [1, 0.5, 0.75]
    assert arrays["prediction_overlap_nlz"] == [False, True, False]


def test_ground_truth_without_any_point_counts_is_kept():
    assert len(read_waymo_objects(OBJECTS[1], OBJECTS[1])["ground_truth_bbox"]) == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [(OBJECTS[0].read_bytes()[:50], "cut short"), (b"", "holds no objects"), (b"\n\0", "object 0: expected a box")],
    ids=["cut", "empty", "boxless"],
)
def test_damaged_objects_files(tmp_path, content, message):
    (tmp_path / "gt.bin").write_bytes(content)
    with pytest.raises(ipu.Error, match=f"gt.bin.*{message}"):
        read_waymo_objects(tmp_path / "gt.bin", OBJECTS[1])


@pytest.mark.parametrize(
    ("metric", "changes", "message"),
    [
        (waymo, {"prediction_type": [1, 0]}, r"prediction_type\[1\] is 0; expected one of \[1, 2, 3, 4\]"),
        (waymo, {"prediction_score": [1]}, r"prediction_score has shape \[1\]; expected \[2\]"),
        (waymo, {"prediction_score": [1, np.nan]}, r"prediction_score\[1\] is nan"),
        (waymo, {"prediction_frame_id": ["0", "0"]}, "mix text with numbers"),
        (waymo, {"config": {"breakdown_generator_ids": ["VELOCITY"]}}, "needs ground_truth_speed"),
        (waymo, {"config": {"breakdown_generator_ids": ["SIZE"]}}, "'SIZE' is not supported"),
        (waymo, {"config": {"min_precision": 0.5}}, "'min_precision' is not supported"),
        (waymo, {"config": {"matcher_type": "TYPE_SCORE_FIRST"}}, "not supported"),
        (waymo, {"config": {"difficulties": [{}]}}, "as many of each"),
        (waymo, {"config": {"difficulties": [1, 2]}}, "expected lists"),
        (waymo, {"config": {"score_cutoffs": [1, 0]}}, "rising order"),
        (waymo, {"config": {"desired_recall_delta": 0}}, "desired_recall_delta is 0"),
        (lingvo, {"algorithm": "COCO"}, "expected 'KITTI' or 'VOC'"),
        (lingvo, {"iou_threshold": 70}, "iou_threshold is 70"),
        (lingvo, {"num_recall_points": 1}, "num_recall_points is 1"),
        (lingvo, {"groundtruth_ignore": [0, 0, 3]}, r"groundtruth_ignore\[2\] is 3"),
    ],
)
def test_refusals(metric, changes, message):
    with pytest.raises(ipu.Error, match=message):
        metric(**changes)
