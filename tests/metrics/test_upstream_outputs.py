"""Every case recorded from Lingvo, Waymo's op and PaddlePaddle."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ipu import metrics

LINGVO_ARGUMENTS = {
    "groundtruth_bbox": "gt_bbox",
    "groundtruth_imageid": "gt_imageid",
    "groundtruth_ignore": "gt_ignore",
    "prediction_bbox": "pd_bbox",
    "prediction_imageid": "pd_imageid",
    "prediction_ignore": "pd_ignore",
    "prediction_score": "pd_score",
}
WAYMO_ARGUMENTS = {
    "ground_truth_bbox": "gt_bbox",
    "ground_truth_type": "gt_type",
    "ground_truth_frame_id": "gt_frame",
    "ground_truth_difficulty": "gt_difficulty",
    "ground_truth_speed": "gt_speed",
    "prediction_bbox": "pd_bbox",
    "prediction_type": "pd_type",
    "prediction_frame_id": "pd_frame",
    "prediction_score": "pd_score",
    "prediction_overlap_nlz": "pd_overlap_nlz",
}


def load(folder):
    with np.load(folder / "arrays.npz") as arrays:
        return json.loads((folder / "cases.json").read_text()), dict(arrays)


def compare(result, arrays, case, *, close, exact):
    for name in close:
        expected = arrays[f"{case['name']}/{name}"]
        assert np.shape(getattr(result, name)) == expected.shape
        assert_allclose(getattr(result, name), expected, rtol=0, atol=1e-5, err_msg=f"{case['name']}/{name}")
    assert_array_equal(getattr(result, exact), arrays[f"{case['name']}/{exact}"], err_msg=case["name"])


def test_iou(golden):
    index, arrays = load(golden / "kitti_ap")
    for group in index["iou_groups"]:
        iou = metrics.pairwise_iou3d(arrays[f"{group}/a"], arrays[f"{group}/b"])
        assert (iou.dtype, iou.shape) == (np.float32, arrays[f"{group}/iou"].shape)
        assert_allclose(iou, arrays[f"{group}/iou"], rtol=0, atol=1e-5, err_msg=group)


@pytest.mark.parametrize("algorithm", ["KITTI", "VOC"])
def test_lingvo(golden, algorithm):
    index, arrays = load(golden / "kitti_ap")
    cases = [case for case in index["cases"] if case["algorithm"] == algorithm]
    assert cases
    for case in cases:
        result = metrics.average_precision3d(
            **{name: arrays[f"{case['scene']}/{key}"] for name, key in LINGVO_ARGUMENTS.items()},
            **{name: case[name] for name in ("algorithm", "iou_threshold", "num_recall_points")},
        )
        compare(result, arrays, case, close=["ap", "pr"], exact="score_and_hit")


@pytest.mark.parametrize("config", ["one_shard", "full", "bev", "coarse"])
def test_waymo(golden, config):
    index, arrays = load(golden / "waymo_ap")
    cases = [case for case in index["cases"] if case["config"] == config]
    assert cases
    for case in cases:
        result = metrics.detection_metrics(
            **{name: arrays[f"{case['scene']}/{key}"] for name, key in WAYMO_ARGUMENTS.items()},
            config=index["configs"][config],
        )
        assert result.names == index["breakdown_names"][config]
        compare(result, arrays, case, close=["ap", "aph", "pr", "prh"], exact="counts")


def test_mean_iou(golden):
    for case in json.loads((golden / "mean_iou" / "cases.json").read_text())["cases"]:
        mean, wrong, correct = metrics.mean_iou(
            np.array(case["predictions"], case["dtype"]),
            np.array(case["labels"], case["dtype"]),
            case["num_classes"],
            **{name: case[name] for name in ("in_wrongs", "in_corrects", "in_mean_iou")},
        )
        assert mean == pytest.approx(case["out_mean_iou"], abs=1e-6), case["name"]
        assert (wrong.tolist(), correct.tolist()) == (case["out_wrong"], case["out_correct"]), case["name"]
