"""The NMS op on the stand-in, against brute force and ONNX Runtime."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ipu
from ipu import custom_ops
from support.nms import onnxruntime_nms, random_boxes
from support.nms_op import EXAMPLES, check, grow, run


@st.composite
def problems(draw, most=900):
    """Inputs with ties, duplicates, flipped corners, empty boxes, NaN and infinity, as the draws have it."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    batch = draw(st.integers(1, 3))
    count = draw(st.sampled_from([0, 1, 2, 31, 32, 33, 383, 384, 385, 768]).filter(most.__ge__) | st.integers(0, most))
    form = draw(st.sampled_from(["one class", "int32", "uint32", "multi-class"]))
    shape = (batch, count, draw(st.integers(1, 4))) if form == "multi-class" else (batch, count)
    scores = rng.normal(size=shape)
    boxes = random_boxes(rng, batch * count, clusters=draw(st.sampled_from([None, 3, 60]))).reshape(batch, count, 4)
    if draw(st.booleans()):
        scores = scores.round(0)
    if draw(st.booleans()):
        boxes = (boxes / 150).round(0)
    if draw(st.booleans()):
        boxes = np.where(rng.random((batch, count, 1)) < 0.5, boxes, boxes[..., [2, 1, 0, 3]])
    for array in (scores, boxes) if draw(st.booleans()) else ():
        odd = rng.random(array.shape) < 0.03
        array[odd] = rng.choice([np.nan, np.inf, -np.inf], odd.sum())
    dtype = draw(st.sampled_from([np.float32, np.float16]))
    classes = [rng.choice([0, 7, -1], shape).astype(form)] if "int32" in form else []
    return [scores.astype(dtype), boxes.astype(dtype), *classes]


TILES = st.sampled_from([1, 2, 5, 64, 1216, 1472])
SCORE_THRESHOLDS = st.sampled_from([None, None, 0.0, -1.0, 1.5])


@settings(max_examples=EXAMPLES)
@given(problems(), st.sampled_from([0.0, 0.25, 0.5, 0.7, 1.0]), st.integers(0, 1000), SCORE_THRESHOLDS, TILES)
def test_hard_nms_equals_brute_force(inputs, threshold, limit, score_threshold, tiles):
    check(inputs, threshold=threshold, limit=limit, score_threshold=score_threshold, tiles=tiles)


@settings(max_examples=EXAMPLES // 2)
@given(problems(most=200), st.sampled_from([0.1, 0.5, 2.0]), st.integers(0, 150), SCORE_THRESHOLDS, TILES)
def test_soft_nms_equals_brute_force(inputs, sigma, limit, score_threshold, tiles):
    check(inputs, sigma=sigma, limit=limit, score_threshold=score_threshold, tiles=tiles)


def test_soft_nms_decays_by_the_papers_gaussian():
    boxes = np.float32([[[0, 0, 10, 10], [0, 0, 10, 5], [20, 20, 30, 30]]])
    indices, scores, *_ = run(np.float32([[0.9, 0.8, 0.5]]), boxes, sigma=0.5, numDetections=3)
    assert indices.tolist() == [[0, 2, 1]]
    np.testing.assert_allclose(scores, [[0.9, 0.5, 0.8 * np.exp(-(0.5**2) / 0.5)]], rtol=1e-6)


def test_a_chain_of_overlaps_keeps_every_other_box_across_blocks():
    left = np.arange(1001, dtype=np.float32)
    boxes = np.stack([left, 0 * left, left + 4, 0 * left + 1], axis=1)
    assert run(-left[None], boxes[None], numDetections=501)[0].tolist() == [list(range(0, 1001, 2))]


def test_an_iou_equal_to_the_threshold_does_not_suppress():
    inputs = np.float32([[2, 1]]), np.float32([[[0, 0, 10, 10], [0, 0, 10, 7]]])
    assert run(*inputs, threshold=0.7)[4] == 2
    assert run(*inputs, threshold=float(np.nextafter(np.float32(0.7), np.float32(0))))[4] == 1


def test_multi_class_equals_onnxruntime():
    rng = np.random.default_rng(0)
    scores, boxes = rng.random((8400, 80), np.float32), random_boxes(rng, 8400)
    rows = onnxruntime_nms(threshold=0.5, limit=1000, score_threshold=0.99)(scores, boxes)
    rows = rows[np.lexsort((rows[:, 1], rows[:, 0], -scores[rows[:, 0], rows[:, 1]]))][:1000]
    indices, _, _, classes, _ = run(scores[None], boxes[None], numDetections=1000, scoreThreshold=0.99, checks=False)
    np.testing.assert_array_equal(np.stack([indices[0], classes[0]], axis=1), rows)


def test_images_of_a_batch_finish_at_different_times():
    rng = np.random.default_rng(0)
    boxes = np.stack([random_boxes(rng, 2000, clusters=clusters) for clusters in (None, 5, None)])
    scores = rng.random((3, 2000), np.float32)
    scores[2] = np.nan
    check([scores, boxes], limit=50)


def test_more_images_than_tiles():
    rng = np.random.default_rng(0)
    check([rng.random((40, 50), np.float32), random_boxes(rng, 2000).reshape(40, 50, 4)], limit=20, tiles=16)


@pytest.mark.parametrize("shape", [(0, 5), (2, 0), (2, 5, 0)])
def test_nothing_in(shape):
    indices, *_, counts = run(np.ones(shape, np.float32), np.ones((*shape[:2], 4), np.float32), numDetections=3)
    assert (indices.tolist(), counts.tolist()) == ([[-1] * 3] * shape[0], [0] * shape[0])


def test_a_run_leaves_nothing_for_the_next():
    rng = np.random.default_rng(0)
    full = [rng.random((1, 900), np.float32), random_boxes(rng, 900)[None]]
    for sigma in (0.0, 0.5):
        op = grow(full, sigma=sigma, checks=False)
        first = op.run(full)
        assert op.run([full[0] * np.nan, full[1]])[0].tolist() == [[-1] * 100]
        np.testing.assert_equal(op.run(full), first)


def test_threads_share_an_op_or_have_their_own():
    rng = np.random.default_rng(0)
    cases = [[rng.random((1, 3000), np.float32), random_boxes(rng, 3000)[None]] for _ in range(8)]
    shared = grow(cases[0], checks=False)
    expected = [shared.run(case) for case in cases]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(shared.run, cases)), expected)
        np.testing.assert_equal(list(pool.map(lambda case: run(*case), cases)), expected)


@pytest.mark.parametrize("limit", [2, 4, 6])
def test_the_faster_rcnn_op(limit):
    scores = np.float32([[0.1, 0.0, 0.8, 0.9], [-1, 0.5, 0, 0]])
    boxes = np.float32([[[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 9, 9], [4, 4, 9, 8]]] * 2)
    kept_scores, kept_boxes, keep = run(scores, boxes, op="nms", threshold=0.7, numDetections=limit)
    assert keep.tolist() == [[3, 0] + [-1] * (limit - 2), [1] + [-1] * (limit - 1)]
    np.testing.assert_array_equal(kept_scores[..., 0], np.float32([[0.9, 0.1, 0, 0], [0.5, 0, 0, 0]]))
    np.testing.assert_array_equal(kept_boxes, boxes[0][keep] * (keep >= 0)[..., None])


def profile(boxes, limit=2000):
    inputs = [np.random.default_rng(1).random((1, len(boxes)), np.float32), boxes[None]]
    op = grow(inputs, threshold=0.7, numDetections=limit, checks=False)
    op.run(inputs)
    return op


def test_the_budget_for_faster_rcnns_proposals():
    op = profile(random_boxes(np.random.default_rng(0), 18000))
    assert op.profile()["compute_sets"] <= 400
    assert op.profile()["peak_tile_bytes"] <= 64 * 1024
    shares = {step["name"]: step["busiest_tile_share"] for step in op.steps()}
    assert 0 < shares["nms/testKept"] + shares["nms/findRivals"] <= 0.01  # The two steps that compute IoUs.


def test_one_box_over_and_over_takes_two_rounds():
    inputs = [np.ones((1, 18000), np.float32), np.tile(np.float32([0, 0, 1, 1]), (1, 18000, 1))]
    inputs.append(np.zeros((1, 18000), np.int32))
    op = grow(inputs, numDetections=2000, checks=False)
    assert op.run(inputs)[4] == 1
    assert {step["name"]: step["compute_sets"] for step in op.steps()}["nms/settle"] == 2
    assert op.profile()["peak_tile_bytes"] <= 64 * 1024


def test_the_size_of_the_code_does_not_depend_on_how_often_it_runs():
    specs = [((1, 4000), np.float32), ((1, 4000, 4), np.float32)]
    quick, slow = (
        custom_ops.estimate("ai.graphcore", "Nms", {"threshold": threshold, "numDetections": 2000}, specs)
        for threshold in (0.01, 1.0)
    )
    assert quick["compute_sets"] < slow["compute_sets"]
    assert quick["program_steps"] == slow["program_steps"] > 12 * 13 / 2  # a bitonic sort of 4,096 is written out
    assert quick["codelets"] == slow["codelets"] == 21  # all but Advance, soft-NMS's and the other kinds of box


def test_an_estimate_needs_no_data():
    specs = [((1, 18000), np.float32), ((1, 18000, 4), np.float32)]
    estimate = custom_ops.estimate("ai.graphcore", "Nms", {"threshold": 0.7, "numDetections": 2000}, specs)
    measured = profile(random_boxes(np.random.default_rng(0), 18000)).profile()
    assert estimate.keys() == measured.keys()
    for key, value in measured.items():
        assert value / 2 <= estimate[key] <= value * 2, key
    assert estimate["cycles"] >= measured["cycles"]


F4, I4 = np.float32, np.int32
FITTING = [((1, 5), F4), ((1, 5, 4), F4)]


@pytest.mark.parametrize(
    ("op", "attributes", "inputs", "message"),
    [
        ("Nms", {}, [((1, 5), F4), ((1, 6, 4), F4)], r"scores \[1, 5\] and boxes \[1, 6, 4\] do not fit"),
        ("Nms", {"rotated": 1}, FITTING, r"do not fit; expected .* \[B, N, 5\]"),
        ("Nms", {}, [((5,), F4), ((5, 4), F4)], "do not fit"),
        ("nms", {}, [((1, 5, 2), F4), ((1, 5, 4), F4)], "do not fit"),
        ("Nms", {}, [((1, 5), F4), ((1, 5, 4), np.float16)], "both must be FLOAT or both FLOAT16"),
        ("Nms", {}, [((1, 5), np.float64), ((1, 5, 4), F4)], "an IPU has no float64 tensors"),
        ("Nms", {}, [*FITTING, ((1, 5), F4)], "classes are FLOAT"),
        ("nms", {}, [*FITTING, ((1, 5), I4)], "has 3 inputs"),
        ("Nms", {}, [((1, -1), F4), ((1, -1, 4), F4)], "every dimension must be known"),
        ("Nms", {"threshold": 1}, FITTING, "'threshold' must be a float, but is an int"),
        ("Nms", {"threshold": 50.0}, FITTING, "threshold is 50; an IoU is from 0 to 1"),
        ("Nms", {"sigma": -1.0}, FITTING, "sigma is -1"),
        ("Nms", {"scoreThreshold": float("nan")}, FITTING, "scoreThreshold is NaN"),
        ("Nms", {"numDetections": -1}, FITTING, "numDetections is -1"),
        ("Nms", {}, [((1, 10**9), F4), ((1, 10**9, 4), F4)], "too many. A batch may have"),
        ("Nms", {}, [((2**32, 2**32), F4), ((2**32, 2**32, 4), F4)], "too many"),
        ("Nms", {}, [((1, 200_000, 91), F4), ((1, 200_000, 4), F4)], "too many"),
        ("NMS", {}, FITTING, "No loaded library has the op ai.graphcore.NMS"),
    ],
)
def test_refusals(op, attributes, inputs, message):
    with pytest.raises(ipu.Error, match=message):
        custom_ops.infer("ai.graphcore", op, attributes, inputs)


def test_arrays_must_be_those_it_was_grown_for():
    op = custom_ops.HostOp("ai.graphcore", "Nms", {"useGather": 1, "inPlace": 0}, FITTING)
    with pytest.raises(ipu.Error, match=r"built for float32 \[1, 5\], float32 \[1, 5, 4\], not float32 \[1, 4\]"):
        op.run([np.zeros((1, 4), F4), np.zeros((1, 5, 4), F4)])
