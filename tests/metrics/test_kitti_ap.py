import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu
from ipu.data import read_kitti_labels
from ipu.metrics import kitti_ap
from ipu.metrics.matching import kitti_cutoffs
from support.kitti_files import line, street, write_frames

RECORDED = json.loads((Path(__file__).parents[1] / "data" / "kitti_ap.json").read_text())["cases"]
LEVELS = ("easy", "moderate", "hard")
ELSEWHERE = {"bbox": (500, 100, 600, 150), "at": (9, 1.5, 30)}


@pytest.fixture
def score(tmp_path):
    def run(labels, results, **options):
        return kitti_ap(write_frames(tmp_path / "label_2", labels), write_frames(tmp_path / "out", results), **options)

    return run


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: f"{case['scene']['frames']} frames")
def test_agrees_with_the_development_kit_and_with_lingvo(score, case, monkeypatch):
    monkeypatch.setattr("ipu.metrics.matching._FRAMES_AT_ONCE", 50)
    result = score(*street(**case["scene"]))
    for figure in ("ap", "ap11"):
        for key, expected in case[figure].items():
            found = [getattr(result.official[(*key.split(), level)], figure) for level in LEVELS]
            assert found == pytest.approx(expected, abs=2e-6), (figure, key)
    for name, expected in case["lingvo"].items():
        assert [result.lingvo[name, level].ap for level in LEVELS] == pytest.approx(expected, abs=2e-6), name


@pytest.mark.parametrize(
    ("other", "in_image", "in_space"),
    [
        (line("Van", **ELSEWHERE), 1, 1),
        (line("Car", occluded=3, **ELSEWHERE), 1, 1),
        (line("Truck", **ELSEWHERE), 0.5, 0.5),
        (line("DontCare", bbox=(400, 50, 700, 300), at=(-1000,) * 3), 1, 0.5),
    ],
)
def test_what_excuses_a_second_detection(score, other, in_image, in_space):
    result = score([[line(), other]] * 41, [[line(score=0.5), line(score=0.9, **ELSEWHERE)]] * 41).official
    assert (result["Car", "2d", "easy"].ap, result["Car", "3d", "easy"].ap) == (in_image, in_space)


def test_no_ground_truth_is_nan_and_no_detection_is_zero(score):
    result = score([[line()]], [[]])
    assert result.official["Car", "3d", "easy"].ap == result.lingvo["Car", "easy"].ap == 0
    assert math.isnan(result.official["Cyclist", "3d", "easy"].ap)
    assert math.isnan(result.lingvo["Cyclist", "easy"].ap)


def test_an_image_detector_gets_only_the_image_metric(score):
    flat = "car -1 -1 -10 100 100 200 150 -1 -1 -1 -1000 -1000 -1000 -10 0.9\n"
    result = score([[line()]] * 41, [[flat]] * 41).official
    assert result["Car", "2d", "easy"].ap == 1
    assert all(math.isnan(result["Car", metric, "easy"].ap) for metric in ("aos", "bev", "3d"))


def test_a_listed_frame_without_results_is_missed(score):
    labels, results = [[line()]] * 80, [[line(score=1)]] * 40
    assert score(labels, results).frames == 40
    result = score(labels, results, frames=[str(number) for number in range(80)])
    assert (result.frames, result.official["Car", "3d", "easy"].ap) == (80, 0.5)


def test_lists_of_labels_score_as_their_files_do(score, tmp_path):
    from_files = score(*street(seed=5, frames=6, score_digits=2))
    lists = ([read_kitti_labels(f) for f in sorted((tmp_path / name).iterdir())] for name in ("label_2", "out"))
    np.testing.assert_equal(kitti_ap(*lists).official, from_files.official)


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ([[line()]], "000000.txt: a result has no score"),
        ([[line(score=1)]] * 2, "no label file for 1 of the frames, such as '000001'"),
        ([[line(score=1, bbox=(0, 0, 0, 0))]], "no result has an image box"),
        ([], "holds no .txt files"),
    ],
)
def test_refusals(score, results, message):
    with pytest.raises(ipu.Error, match=message):
        score([[line()]], results)


@given(st.integers(0, 400), st.integers(0, 400), st.integers(2, 101), st.sampled_from([np.float32, np.float64]))
def test_each_cutoff_is_the_later_score_whose_recall_is_nearest(matches, missed, points, real):
    recalls, expected = np.linspace(0, 1, points).astype(real), []
    later = list(range(1, matches + 1))
    for recall in recalls:
        if later:
            rank = min(later, key=lambda rank, recall=recall: abs(real(rank) / real(matches + missed) - recall))
            expected.append(-rank)
            later = later[later.index(rank) + 1 :]
    assert kitti_cutoffs(-np.arange(1, matches + 1), matches + missed, recalls).tolist() == expected


def test_a_recall_halfway_between_two_scores_takes_the_higher():
    # The scores reach recalls of 1/8 to 5/8. 5/16 is as near to 2/8 as to 3/8, and 1 is never reached.
    assert kitti_cutoffs(np.array([50, 90, 70, 60, 80]), 8, np.array([0, 5 / 16, 1])).tolist() == [90, 80, 50]
