"""NMS of rotated boxes, against polygons that are clipped in float64 and against the overlap in ipu.metrics."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ipu
from ipu import builder as bF
from support.nms import clipped_iou, greedy, metrics_iou, random_boxes, rotated_boxes
from support.nms_op import EXAMPLES, grow, run

ROUNDING = 1e-5  # of an IoU in float32


def kept(scores, boxes, *classes, **options):
    indices, *_, count = run(*(np.asarray(x)[None] for x in (scores, boxes, *classes)), rotated=1, **options)
    return indices[0, : count[0]].tolist()


def measured_iou(pairs):
    """Soft-NMS shows the op's IoU, in what is left of the second score."""
    scores = run(np.tile(np.float32([2, 1]), (len(pairs), 1)), pairs, rotated=1, sigma=0.02, numDetections=2)[1]
    return np.sqrt(-np.float32(0.02) * np.log(scores[:, 1].astype(np.float64)))


@pytest.mark.parametrize("kind", ["any", "far from the origin", "parallel", "nearly parallel", "thin"])
def test_the_iou_equals_both_references(kind):
    rng = np.random.default_rng(0)
    pairs = rotated_boxes(rng, 600, canvas=3).reshape(-1, 2, 5)
    if kind == "far from the origin":
        pairs[..., :2] += 50_000
    elif "parallel" in kind:  # with edges that lie on each other
        pairs[..., :4] = np.ceil(pairs[..., :4])
        pairs[..., 4] = rng.integers(-4, 5, (300, 2)) * np.pi / 2 + (kind != "parallel") * rng.normal(0, 1e-6, (300, 2))
    elif kind == "thin":
        pairs[:, 1] = pairs[:, 0] + rng.normal(0, 0.01, (300, 5))
        pairs[..., 3] /= 20
    clipped = np.array([clipped_iou(*pair) for pair in pairs])
    assert (clipped > 0.05).sum() > 150
    # A score of nearly 1 holds the square of a small IoU more exactly than the IoU.
    for expected in (clipped, metrics_iou(pairs[:, 0], pairs[:, 1]).diagonal()):
        np.testing.assert_allclose(measured_iou(pairs) ** 2, expected**2, atol=3 * ROUNDING if kind == "thin" else 2e-6)


def test_small_inputs_equal_brute_force():
    rng = np.random.default_rng(0)
    scores, boxes = rng.random(150, np.float32), rotated_boxes(rng, 150, canvas=20)
    for threshold in (0.0, 0.1, 0.4):
        expected = greedy(
            scores, lambda i: np.array([clipped_iou(boxes[i], box) for box in boxes]), threshold + 1e-12, 100
        )
        assert kept(scores, boxes, threshold=threshold) == expected


@settings(max_examples=EXAMPLES // 8)
@given(
    st.integers(0, 2**32),
    st.sampled_from([1, 33, 500, 2500]),
    st.sampled_from([None, 10, 100]),
    st.sampled_from([0.0, 0.01, 0.25, 0.7]),
    st.sampled_from([np.float32, np.float16]),
    st.sampled_from([2, 64, 1472]),
)
def test_a_box_is_kept_unless_a_kept_one_overlaps_it(seed, count, clusters, threshold, dtype, tiles):
    """That defines greedy NMS, and leaves room for an IoU within rounding of the threshold."""
    rng = np.random.default_rng(seed)
    boxes, classes = rotated_boxes(rng, count, clusters=clusters).astype(dtype), rng.integers(2, size=count, dtype="i")
    scores = (boxes[:, 0] // 10 if seed % 2 else rng.random(count)).astype(dtype)
    indices = kept(scores, boxes, classes, threshold=threshold, numDetections=400, tiles=tiles)
    ranks = np.argsort(np.argsort(-scores, kind="stable"))
    rivals = (ranks[indices, None] < ranks) & (classes[indices, None] == classes)
    most = (metrics_iou(boxes[indices], boxes) * rivals).max(axis=0)
    dropped = np.setdiff1d(np.flatnonzero(ranks <= (ranks[indices[-1]] if len(indices) == 400 else count)), indices)
    assert (np.diff(ranks[indices]) > 0).all()
    assert (most[indices] <= threshold + ROUNDING).all()
    assert (most[dropped] > max(threshold - ROUNDING, 0)).all()


def test_sweeps_and_scouts_equal_the_metrics_overlap():
    boxes = rotated_boxes(np.random.default_rng(0), 5000, clusters=25)
    inputs = [boxes[None, :, 0].copy(), boxes[None]]
    op = grow(inputs, rotated=1, threshold=0.1)
    indices, *_, count = op.run(inputs)
    assert indices[0, : count[0]].tolist() == greedy(boxes[:, 0], lambda i: metrics_iou(boxes[[i]], boxes)[0], 0.1, 100)
    assert {step["name"]: step["compute_sets"] for step in op.steps()}["nms/prune"] > 0


@pytest.mark.parametrize("quarter_turns", [0, 1, -2])
def test_boxes_along_the_axes_give_what_upright_ones_do(quarter_turns):
    rng = np.random.default_rng(0)
    scores, corners = rng.random((1, 600, 3), np.float32), random_boxes(rng, 600)[None]
    sides = np.roll(corners[..., 2:] - corners[..., :2], quarter_turns, -1)
    heading = np.full((1, 600, 1), quarter_turns * np.pi / 2, np.float32)
    boxes = np.concatenate([(corners[..., :2] + corners[..., 2:]) / 2, sides, heading], -1)
    for sigma in (0.0, 0.5):
        ours, upright = run(scores, boxes, rotated=1, sigma=sigma), run(scores, corners, sigma=sigma)
        np.testing.assert_equal([ours[0], ours[3]], [upright[0], upright[3]])
        np.testing.assert_array_equal(ours[2][0], boxes[0, ours[0][0]])


CAR, DIAGONAL = [0, 0, 4, 2, 0.3], [0, 0, 10, 1, math.pi / 4]
EDGE_CASES = {
    "a half turn is the same box": ([CAR, [0, 0, 4, 2, 0.3 - math.pi]], 0.999, [0]),
    "nothing is above 1": ([CAR, CAR], 1.0, [0, 1]),
    "the heading turns towards +y": ([DIAGONAL, [3, 3, 1, 1, 0], [3, -3, 1, 1, 0]], 0.0, [0, 2]),
    "side by side": ([DIAGONAL, [1, -1, 10, 1, math.pi / 4]], 0.0, [0, 1]),
    "touching": ([[0, 0, 2, 2, 0], [2, 0, 2, 2, 0]], 0.0, [0, 1]),
    "at the threshold": ([[0, 0, 4, 2, 0], [0, 0, 2, 2, 0]], 0.5, [0, 1]),
    "no area": ([CAR, [0, 0, 4, 0, 0.3], [0, 0, 4, 0, 0.3]], 0.0, [0, 1, 2]),
    "negative sides": ([CAR, [0, 0, -4, 2, 0.3]], 0.9, [0]),
    "not finite": ([[0, 0, 4, 2, math.inf], [math.nan, 0, 4, 2, 0], [0, 0, math.inf, 2, 0], CAR], 0.0, [3]),
}


@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_cases(case):
    boxes, threshold, expected = EDGE_CASES[case]
    assert kept(-np.arange(len(boxes), dtype=np.float32), np.float32(boxes), threshold=threshold) == expected


def test_a_bundle_keeps_the_option_and_the_plan_counts_it(tmp_path):
    rng = np.random.default_rng(0)
    scores, boxes = rng.random(300, np.float32), rotated_boxes(rng, 300, clusters=20)
    with bF.Graph() as graph:
        inputs = bF.placeholder("float32", [300], "s"), bF.placeholder("float32", [300, 5], "b")
        found = bF.batched_nms(*inputs, threshold=0.1, max_detections=50, rotated=True)
    assert found.boxes.shape == (1, 50, 5)
    ipu.compile(graph, found._asdict()).save(tmp_path / "bundle")
    with ipu.Session(ipu.load(tmp_path / "bundle"), device="sim") as session:
        result = session.run({"s": scores, "b": boxes})
    expected = greedy(scores, metrics_iou(boxes).__getitem__, 0.1, 50)
    np.testing.assert_array_equal(result.boxes[0], np.pad(boxes[expected], [(0, 50 - len(expected)), (0, 0)]))
    upright, turned = (
        ipu.custom_ops.estimate("ai.graphcore", "Nms", {"rotated": n - 4}, [((1, 300), "f"), ((1, 300, n), "f")])
        for n in (4, 5)
    )
    assert all(upright[key] < turned[key] for key in ("cycles", "peak_tile_bytes"))


@pytest.mark.parametrize(("width", "message"), [(4, r"boxes \[B,N,5\]"), (5, r"boxes \[B,N,4\], or rotated=True")])
def test_the_wrong_kind_of_box_is_refused(width, message):
    with bF.Graph(), pytest.raises(ipu.Error, match=message):
        bF.batched_nms(bF.placeholder("float32", [3]), bF.placeholder("float32", [3, width]), rotated=width == 4)
