"""Small graphs whose answers are known, run on a device and on the simulator."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, NamedTuple

import numpy as np
import onnx.parser
import onnxruntime

from ipu import builder as bF
from ipu.nested import leaves
from ipu.runtime.session import Session


class Case(NamedTuple):
    """What to fetch from the open graph, the feeds of each micro-batch, and the right results for each."""

    fetches: dict[str, Any]
    feeds: list[dict[str, np.ndarray]]
    expected: list[dict[str, Any]]
    replicas: int = 1


_APART = [[0, 0, 1, 1], [2, 2, 3, 3], [4, 4, 5, 5]]
# Boxes, scores, the score threshold, and the indices that are kept at an IoU threshold of 0.5.
_NMS_CORNERS: dict[str, Any] = {
    "equal scores": ([[0, 0, 10, 10], [0, 0, 10, 11], [0, 0, 10, 10]], [1, 1, 1], None, [0]),
    "area beyond float16": ([[0, 0, 400, 400], [0, 0, 400, 380]], [0.9, 0.8], None, [0]),
    "swapped corners": ([[0, 0, 10, 10], [10, 9, 0, 0], [20, 20, 30, 30]], [0.9, 0.8, 0.7], None, [0, 2]),
    "no area": ([[0, 0, 2, 2], [4, 4, 4, 6], [8, 8, 9, 9]], [0.9, 0.8, 0.7], None, [0, 1, 2]),
    "IoU at the threshold": ([[0, 0, 2, 2], [0, 0, 2, 1]], [0.9, 0.8], None, [0, 1]),
    "negative scores": (_APART, [-2, 0, -0.5], None, [1, 2, 0]),
    "NaN score": (_APART, [0.5, math.nan, 0.7], None, [2, 0]),
    "all too weak": (_APART, [0.1, 0.15, 0.5], 0.5, []),
}
_ONNX_NMS = """
<ir_version: 7, opset_import: ["" : 11]>
nms (float[1, N, 4] boxes, float[1, 1, N] scores, int64[1] room, float[1] threshold) => (int64[K, 3] kept) {
    kept = NonMaxSuppression(boxes, scores, room, threshold)
}
"""


def _padded(indices: list[int], room: int) -> dict[str, Any]:
    return {"indices": np.array([indices + [-1] * (room - len(indices))]), "count": np.array([len(indices)])}


def _nms_corners(dtype: str) -> Case:
    case = Case({}, [{}], [{}])
    for name, (boxes, scores, score_threshold, indices) in _NMS_CORNERS.items():
        arrays = [np.array([values], dtype) for values in (scores, boxes)]
        inputs = [bF.placeholder(dtype, array.shape) for array in arrays]
        case.fetches[name] = bF.batched_nms(*inputs, max_detections=4, score_threshold=score_threshold)._asdict()
        case.feeds[0].update({x.name: array for x, array in zip(inputs, arrays)})
        case.expected[0][name] = _padded(indices, 4)
    return case


def _nms_random() -> Case:
    """Enough boxes to need many tiles and several blocks. The corners are whole, so the areas are exact."""
    random, count, room = np.random.default_rng(0), 3000, 500
    near = random.integers(0, 100, (1, count, 2))
    boxes = np.concatenate([near, near + random.integers(20, 60, near.shape)], -1).astype("float32")
    scores = (random.permutation(count)[None] / count).astype("float32")
    classes = random.integers(0, 3, (1, count), dtype="int32")
    feeds = {"scores": scores, "boxes": boxes, "classes": classes}
    inputs = [bF.placeholder(array.dtype, array.shape, name) for name, array in feeds.items()]
    kept = bF.batched_nms(*inputs, threshold=0.5, max_detections=room)

    reference = onnxruntime.InferenceSession(onnx.parser.parse_model(_ONNX_NMS).SerializeToString())
    given = {"boxes": boxes + 1000 * classes[..., None].astype("float32"), "scores": scores[None]}
    (found,) = reference.run(None, {**given, "room": np.array([room]), "threshold": np.array([0.5], "float32")})
    return Case(kept._asdict(), [feeds], [_padded(found[:, 2].tolist(), room)])


def _layers(stages: int, replicas: int) -> Case:
    """Seven micro-batches, which fill no whole number of steps."""
    random = np.random.default_rng(0)
    batches = values = random.normal(size=(7, 4, 32)).astype("float32")
    y = bF.placeholder("float32", batches.shape[1:], "x")
    for stage in range(stages):
        weight = random.normal(scale=0.2, size=(32, 32)).astype("float32")
        with bF.stage(stage):
            y = bF.tanh(y @ bF.variable(weight))
        values = np.tanh(values @ weight)
    return Case({"y": y}, [{"x": x} for x in batches], [{"y": value} for value in values], replicas)


CASES: dict[str, Callable[[], Case]] = {
    "NMS corner cases, float32": functools.partial(_nms_corners, "float32"),
    "NMS corner cases, float16": functools.partial(_nms_corners, "float16"),
    "NMS of 3,000 boxes in 3 classes": _nms_random,
    "a pipeline over 2 IPUs": functools.partial(_layers, stages=2, replicas=1),
    "2 replicas": functools.partial(_layers, stages=1, replicas=2),
}


def cases_for(device: str) -> list[str]:
    """The IPU Model does not fully support replication."""
    return [name for name in CASES if device != "ipu-model" or "replicas" not in name]


def check(name: str, device: str) -> str | None:
    """Run a case. Return the first way in which the device is wrong or differs from the simulator, or None."""
    with bF.Graph() as graph:
        case = CASES[name]()

    def results(kind: str) -> list[Any]:
        with Session(graph, case.fetches, device=kind, replicas=case.replicas) as session:
            return list(session.stream(case.feeds))

    found = results(device)
    fault = _difference(found, case.expected, "the right answer")
    return fault or (None if device == "sim" else _difference(found, results("sim"), "the simulator's"))


def _difference(found: Any, wanted: Any, whose: str) -> str | None:
    everything = dict(leaves(found))
    for path, value in leaves(wanted):
        if path not in everything or np.shape(everything[path]) != np.shape(value):
            return f"result {path} is missing, or does not have the shape {list(np.shape(value))}"
        wrong = ~np.isclose(everything[path], value, rtol=0, atol=1e-3, equal_nan=True)
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            return f"result {path} has {everything[path][at]} at {list(at)}, where {whose} is {value[at]}"
    return None
