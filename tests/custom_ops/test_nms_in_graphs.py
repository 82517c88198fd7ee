"""NMS as users reach it: bF and Session.run."""

import numpy as np
import pytest

import ipu
from ipu import builder as bF
from ipu import custom_ops
from support.nms import onnxruntime_nms, random_boxes


def session_for(function, *arrays, **options):
    with bF.Graph() as graph:
        inputs = [bF.placeholder(array.dtype, shape=array.shape, name=f"x{i}") for i, array in enumerate(arrays)]
        outputs = function(*inputs, **options)
    return ipu.Session(graph, {f"y{i}": y for i, y in enumerate(outputs)}, device="sim")


def run(function, *arrays, **options):
    with session_for(function, *arrays, **options) as session:
        result = session.run({f"x{i}": array for i, array in enumerate(arrays)})
    return [result[f"y{i}"] for i in range(len(result))]


SQUARE, APART = [0, 0, 10, 10], [[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]]
EDGE_CASES = {
    "ties": ([1, 1, 1], [SQUARE, [0, 0, 10, 11], SQUARE], {}, [0]),
    "an area past float16": (np.float16([0.9, 0.8]), [[0, 0, 400, 400], [0, 0, 400, 380]], {}, [0]),
    "flipped corners": ([0.9, 0.8, 0.7], [SQUARE, [10, 9, 0, 0], [20, 20, 30, 30]], {}, [0, 2]),
    "no area": ([0.9, 0.8, 0.7], [[0, 0, 2, 2], [4, 4, 4, 6], [8, 8, 9, 9]], {}, [0, 1, 2]),
    "zero and negative scores": ([-2, 0, -0.5], APART, {}, [1, 2, 0]),
    "both zeros are equal": ([-0.0, 0.0, -0.0], APART, {}, [0, 1, 2]),
    "no boxes": ([], [], {}, []),
    "all below the threshold": ([0.1, 0.15], APART[:2], {"score_threshold": 0.5}, []),
    "at the threshold": ([0.5, 0.75], APART[:2], {"score_threshold": 0.5}, [1]),
    "NaN": ([np.nan, 0.9, 0.5], [SQUARE, [0, 0, 10, np.nan], SQUARE], {}, [2]),
}


@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_cases(case, monkeypatch):
    monkeypatch.setenv("IPU_CHECK_OPS", "1")
    scores, boxes, options, kept = EDGE_CASES[case]
    dtype = getattr(scores, "dtype", np.float32)
    inputs = np.array([scores], dtype), np.array(boxes, dtype).reshape(1, -1, 4)
    indices, *_, count = run(bF.batched_nms, *inputs, threshold=0.5, max_detections=8, **options)
    assert indices.tolist() == [kept + [-1] * (8 - len(kept))]
    assert count.tolist() == [len(kept)]


@pytest.mark.parametrize(
    ("count", "limit", "clusters"),
    [(1000, 100, None), (6000, 300, None), (18000, 2000, None), (18000, 2000, 50), (200_000, 2000, None)],
)
def test_indices_equal_onnxruntimes(count, limit, clusters):
    rng = np.random.default_rng(count)
    scores, boxes = rng.random(count, np.float32), random_boxes(rng, count, clusters=clusters)
    expected = onnxruntime_nms(threshold=0.7, limit=limit)(scores, boxes)[:, 0]
    before = scores.copy(), boxes.copy()
    kept_boxes, keep, valid = run(bF.nms, scores, boxes, threshold=0.7, numDetections=limit)
    np.testing.assert_array_equal(keep[0, : valid[0]], expected)
    np.testing.assert_array_equal(kept_boxes[0, : valid[0]], boxes[expected])
    np.testing.assert_equal((scores, boxes), before)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32])
def test_nms_drops_boxes_without_area_and_keeps_any_score(dtype):
    boxes = dtype([[0, 0, 2, 2], [4, 4, 4, 6], [8, 8, 9, 9]])
    _, keep, valid = run(bF.nms, dtype([-1, 5, 0]), boxes, numDetections=3)
    assert (keep.tolist(), valid.tolist()) == ([[2, 0, -1]], [2])


def test_inputs_reach_the_op_whether_or_not_they_are_also_fetched():
    scores, boxes = np.float32([[1, 3, 2]]), np.float32([APART])
    scores.flags.writeable = False

    def fetch_both(scores, boxes):
        passed_on = bF.detach(scores)
        return bF.batched_nms(passed_on, bF.constant([APART], "float32"), max_detections=3).indices, passed_on

    np.testing.assert_equal(run(fetch_both, scores, boxes), [[[1, 2, 0]], scores])
    assert run(bF.batched_nms, scores, boxes, max_detections=3)[0].tolist() == [[1, 2, 0]]


def test_the_profile_is_of_the_last_run():
    rng = np.random.default_rng(0)
    scores, boxes = rng.random((1, 2000), np.float32), random_boxes(rng, 2000)[None]
    with session_for(bF.batched_nms, scores, boxes) as session:
        profiles = []
        for fed in (boxes, np.tile(boxes[:, :1], (1, 2000, 1)), boxes):
            session.run({"x0": scores, "x1": fed})
            profiles += session.profile()["custom_ops"]
    quick, slow, again = profiles
    assert quick == again
    assert all(0 < quick[key] < slow[key] for key in ("compute_sets", "exchanged_bytes", "cycles"))
    assert 0 < quick["peak_tile_bytes"] == slow["peak_tile_bytes"]


@pytest.mark.parametrize("attributes", [{}, {"numDetections": 7}])
@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("nms", [((2, 5), "float16"), ((2, 5, 4), "float16")]),
        ("Nms", [((2, 5), "float32"), ((2, 5, 4), "float32")]),
        ("Nms", [((2, 5, 3), "float16"), ((2, 5, 4), "float16")]),
        ("Nms", [((2, 5), "float32"), ((2, 5, 4), "float32"), ((2, 5), "uint32")]),
    ],
)
def test_the_builder_infers_what_the_op_sets_up(op, inputs, attributes):
    expected = custom_ops.infer("ai.graphcore", op, attributes, inputs)
    with bF.Graph():
        builder = bF.get_builder()
        ids = [bF.placeholder(dtype, shape=shape).getIpuIndex() for shape, dtype in inputs]
        outputs = builder.customOp(op, 1, "ai.graphcore", ids, attributes, len(expected))
        assert [(tuple(builder.getTensorShape(y)), builder.getTensorDtypeString(y)) for y in outputs] == expected
