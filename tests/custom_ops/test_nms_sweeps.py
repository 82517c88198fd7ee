"""Hard NMS on inputs that are large and crowded enough for sweeps, scouts and several windows."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.nms import GRID, banded_boxes, brute_force, onnxruntime_nms, random_boxes
from support.nms_op import EXAMPLES, check, grow


def ran(op):
    return {step["name"].split("/")[1] for step in op.steps() if step["compute_sets"]}


@st.composite
def crowds(draw):
    """Each image of a batch has crowds of its own, so that they want different sweeps."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    batch, count = draw(st.integers(1, 3)), draw(st.sampled_from([1537, 2304, 2305]) | st.integers(1537, 6000))
    scores, boxes = map(np.stack, zip(*(banded_boxes(rng, count, rng.choice([1, 8, 40, 300])) for _ in range(batch))))
    scores += rng.choice([0, 1], (batch, 1)) * rng.random(scores.shape)
    form = draw(st.sampled_from(["one class", "classes", "multi-class"]))
    if form == "multi-class":
        scores = np.stack([scores, 1 - scores], -1)
    for array in (scores, boxes) if draw(st.booleans()) else ():
        odd = rng.random(array.shape) < 0.03
        array[odd] = rng.choice([np.nan, np.inf, -np.inf, 0], odd.sum())
    dtype = draw(st.sampled_from([np.float32, np.float16]))
    classes = [rng.choice([0, 7, -1], scores.shape).astype(np.int32)] if form == "classes" else []
    return [scores.astype(dtype), boxes.astype(dtype), *classes]


@settings(max_examples=EXAMPLES // 5)
@given(
    crowds(),
    st.sampled_from([0.0, 0.5, 0.7, 0.8]),
    st.sampled_from([30, 150, 700]),
    st.sampled_from([None, 0.3]),
    st.sampled_from([6, 20, 1472]),
)
def test_crowds_equal_brute_force(inputs, threshold, limit, score_threshold, tiles):
    check(inputs, threshold=threshold, limit=limit, score_threshold=score_threshold, tiles=tiles)


@pytest.mark.parametrize(("tiles", "steps"), [(1472, {"strike", "prune"}), (12, {"strike", "prune", "nextWindow"})])
def test_sweeps_scouts_and_windows_pass_the_costly_checks(tiles, steps):
    inputs = [x[None] for x in banded_boxes(np.random.default_rng(0), 6001, 30)]
    assert steps <= ran(check(inputs, threshold=0.7, limit=300, tiles=tiles))


def test_a_sweep_takes_several_passes_when_many_are_kept():
    rng = np.random.default_rng(0)
    inputs = [rng.random((1, 12_000), np.float32), random_boxes(rng, 12_000, clusters=1300)[None]]
    op = check(inputs, threshold=0.7, limit=1500, checks=False)
    counts = {step["name"]: step["compute_sets"] for step in op.steps()}
    assert counts["nms/strike"] >= counts["nms/settle"]  # The last round has no sweep.


def test_a_sweep_leaves_nothing_for_the_next_run():
    rng = np.random.default_rng(0)
    cases = [banded_boxes(rng, 5000, clusters) for clusters in (5, 4000, 60, 5)]
    op, peer = grow([x[None] for x in cases[0]], checks=False), onnxruntime_nms(threshold=0.5, limit=100)
    for scores, boxes in cases:
        indices, *_, count = op.run([scores[None], boxes[None]])
        np.testing.assert_array_equal(indices[0, : count[0]], peer(scores, boxes)[:, 0])


def test_a_box_without_area_can_be_dropped_by_a_sweep():
    scores, boxes = banded_boxes(np.random.default_rng(0), 5000, 30)
    boxes[::3, 2] = boxes[::3, 0]
    inputs = [scores[None], boxes[None]]
    op = grow(inputs, needsArea=1)
    indices, *_, count = op.run(inputs)
    scores[::3] = np.nan
    assert indices[0, : count[0]].tolist() == brute_force(scores, boxes)[0].tolist()
    assert "strike" in ran(op)


def test_a_tile_without_room_for_a_sweep_does_without():
    scores, boxes = banded_boxes(np.random.default_rng(0), 4400, 30)
    inputs = [scores[None], boxes[None], np.zeros((1, 4400), np.int32)]
    assert "strike" not in ran(check(inputs, limit=700, tiles=1))


def test_boxes_that_are_all_nan_are_swept_at_once():
    inputs = [np.ones((1, 50_000), np.float32), np.full((1, 50_000, 4), np.nan, np.float32)]
    counts = {step["name"]: step["compute_sets"] for step in check(inputs, checks=False).steps()}
    assert counts["nms/settle"] <= 3


@pytest.mark.parametrize(("count", "limit", "threshold"), GRID)
def test_crowds_take_at_most_twice_the_compute_sets_of_uniform_boxes(count, limit, threshold):
    rng = np.random.default_rng(count)
    scores = rng.permutation(count).astype(np.float32)
    cases = [(scores, random_boxes(rng, count, clusters=clusters)) for clusters in (None, 5, 50, 500)]
    cases += [banded_boxes(rng, count, clusters) for clusters in (5, 50)]
    op = grow([x[None] for x in cases[0]], threshold=threshold, numDetections=limit, checks=False)
    peer, compute_sets = onnxruntime_nms(threshold=threshold, limit=limit), []
    for case in cases:
        indices, *_, kept = op.run([x[None] for x in case])
        np.testing.assert_array_equal(indices[0, : kept[0]], peer(*case)[:, 0])
        compute_sets.append(op.profile()["compute_sets"])
    assert max(compute_sets) <= 2 * compute_sets[0]
