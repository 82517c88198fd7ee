import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu
from ipu.data import Pose, frame_dropout, optical_flow, prepare_pose

STEMS = ["openpose", "hand", "holistic"]


def recorded_pose(golden, stem):
    arrays = np.load(golden / "pose" / f"{stem}.npz")
    return Pose(arrays["data"], arrays["confidence"], float(arrays["fps"])), arrays


def steady(frames, fps=25):
    """One point that moves 5 units a frame."""
    return Pose(np.arange(frames).reshape(-1, 1, 1, 1) * [3.0, 4.0], np.ones((frames, 1, 1)), fps)


@pytest.mark.parametrize("stem", STEMS)
def test_flow_matches_pose_format(golden, stem):
    pose, arrays = recorded_pose(golden, stem)
    np.testing.assert_allclose(optical_flow(pose), arrays["flow_numpy"], rtol=1e-5)


@pytest.mark.parametrize("version", ["0.0.4", "0.15.0"])
@pytest.mark.parametrize("stem", STEMS)
def test_preparation_matches_the_upstream_detector(golden, stem, version):
    pose, _ = recorded_pose(golden, stem)
    recorded = np.load(golden / "pose" / f"process_datum_{version}.npz")
    plain = prepare_pose(pose, recorded[f"{stem}.tags"])
    np.testing.assert_allclose(plain.src, recorded[f"{stem}.plain.src"], rtol=1e-5)
    np.testing.assert_array_equal(plain.tgt, recorded[f"{stem}.plain.tgt"])
    for draw in (f"{stem}.augment{index}" for index in range(3)):
        flow = optical_flow(pose.select(recorded[f"{draw}.indexes"]))[:, 0]
        np.testing.assert_allclose(flow, recorded[f"{draw}.src"], rtol=1e-5)


@given(st.integers(0, 50), st.floats(0, 1e6), st.integers(0, 2**32))
def test_dropout_keeps_two_distinct_frames_in_order_and_repeats(frames, std, seed):
    kept = frame_dropout(frames, std, seed=seed).tolist()
    assert kept == sorted(set(kept) & set(range(frames))) == frame_dropout(frames, std, seed=seed).tolist()
    assert len(kept) >= min(frames, 2)


@pytest.mark.parametrize("std", [0, 0.05, 0.3])
def test_dropout_honours_its_deviation_and_favours_no_frame(std):
    rng = np.random.default_rng(0)
    draws = [frame_dropout(400, std, seed=rng) for _ in range(2000)]
    dropped = np.array([1 - len(kept) / 400 for kept in draws])
    assert math.sqrt(np.mean(dropped**2)) == pytest.approx(std, rel=0.06)
    np.testing.assert_allclose(np.bincount(np.concatenate(draws)) / 2000, 1 - dropped.mean(), atol=0.04)


@given(st.integers(2, 60), st.integers(0, 999))
def test_tags_follow_their_frames_and_the_clip_lasts_as_long_as_before(frames, seed):
    """Frame n is at (n + 1) ** 2 and has the tag n, so a speed tells which two frames it is between."""
    places = np.arange(1.0, frames + 1) ** 2
    pose = Pose(places.reshape(-1, 1, 1, 1), np.ones((frames, 1, 1)), 50)
    example = prepare_pose(pose, np.arange(frames), dropout_std=0.6, seed=seed)
    seconds_a_frame = np.diff(places[example.tgt]) / example.src[1:, 0]
    np.testing.assert_allclose(seconds_a_frame * (len(example.tgt) + 1), frames / 50, rtol=1e-6)


@pytest.mark.parametrize(("min_fps", "speeds"), [(1, [50, 150, 250]), (20, [100, 300, 500])])
def test_speeds_after_dropout_worked_out_by_hand(monkeypatch, min_fps, speeds):
    # Four frames are left of 0.4 seconds, which is 10 a second. The point moves 5, 15 and 25 units between them.
    monkeypatch.setattr("ipu.data.poses.frame_dropout", lambda *args, **options: np.array([0, 1, 4, 9]))
    example = prepare_pose(steady(10), list("abcdefghij"), dropout_std=0.6, min_fps=min_fps)
    assert (example.src[:, 0].tolist(), example.tgt.tolist()) == (speeds, ["b", "e", "j"])


@pytest.mark.parametrize(
    ("pose", "tags", "options", "message"),
    [
        (steady(1), [0], {}, "needs 2 frames"),
        (steady(3), [0, 1], {}, "3 frames, so it needs as many tags"),
        (steady(2), [0, 1], {"dropout_std": -1}, "deviation"),
        (steady(2)._replace(data=np.full((2, 1, 1, 2), np.nan)), [0, 1], {}, "point 0 is present but not finite"),
    ],
)
def test_what_cannot_be_prepared_is_explained(pose, tags, options, message):
    with pytest.raises(ipu.Error, match=message):
        prepare_pose(pose, tags, **options)
