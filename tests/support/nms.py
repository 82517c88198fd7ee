"""Random boxes, and NMS by brute force and by ONNX Runtime, to compare ours against."""

import cmath

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

from ipu.metrics import pairwise_iou3d

# The sizes that detectors run: boxes in, boxes out, threshold.
GRID = [(1000, 100, 0.5), (3000, 1000, 0.7), (8400, 300, 0.45), (18_000, 2000, 0.7), (100_000, 1000, 0.6)]


def random_boxes(rng, count, *, canvas=800, sides=(5, 500), clusters=None):
    """float32 [count, 4] with uniform centres and sides, or jittered around `clusters` such boxes."""
    if clusters:
        centres = random_boxes(rng, clusters, canvas=canvas, sides=sides)[rng.integers(clusters, size=count)]
        size = np.tile(centres[:, 2:] - centres[:, :2], 2)
        return (centres + size * rng.normal(0, 0.03, (count, 4))).astype(np.float32)
    centres, half = rng.uniform(0, canvas, (count, 2)), rng.uniform(*sides, (count, 2)) / 2
    return np.concatenate([centres - half, centres + half], axis=1).astype(np.float32)


def banded_boxes(rng, count, clusters):
    """Scores and clustered boxes, where the boxes of a cluster have nearly the same score."""
    owners = rng.integers(clusters, size=count)
    centres = random_boxes(rng, clusters)[owners]
    boxes = centres + np.tile(centres[:, 2:] - centres[:, :2], 2) * rng.normal(0, 0.03, (count, 4))
    return (rng.random(clusters)[owners] + rng.normal(0, 0.003, count)).astype(np.float32), boxes.astype(np.float32)


def brute_force(scores, boxes, classes=None, *, threshold=0.5, limit=100, score_threshold=None, sigma=0.0):
    """Greedy NMS of one image, a detection at a time. Scores are [N] or [N, C].

    Returns the indices, scores and classes of the detections.
    """
    columns = scores.shape[1] if scores.ndim == 2 else 1
    index, label = np.divmod(np.arange(scores.size), max(columns, 1))
    label = label if classes is None else classes
    corners = boxes.astype(np.float32)[index]
    low, high = np.minimum(corners[:, :2], corners[:, 2:]), np.maximum(corners[:, :2], corners[:, 2:])
    current = scores.astype(np.float32).ravel()
    floor = np.finfo(np.float32).min if score_threshold is None else np.float32(score_threshold)
    kept = []
    with np.errstate(all="ignore"):
        area = (high - low).prod(axis=1)
        alive = (current > floor) & ~np.isnan(corners).any(axis=1)
        while alive.any() and len(kept) < limit:
            best = np.flatnonzero(alive)[current[alive].argmax()]
            kept.append(best)
            alive[best] = False
            overlap = (np.minimum(high, high[best]) - np.maximum(low, low[best])).clip(0).prod(axis=1)
            iou = np.nan_to_num(overlap / (area + area[best] - overlap)) * (label == label[best])
            if sigma:
                weight = np.exp((-(iou * iou) / np.float32(sigma)).astype(np.float64)).astype(np.float32)
                current = np.where(alive, current * weight, current)
                alive &= current > floor
            else:
                alive &= ~(iou > np.float32(threshold))
    return index[kept], current[kept], label[kept]


def onnxruntime_nms(*, threshold, limit, score_threshold=None):
    """A function from scores [N] or [N, C] and boxes to the (index, class) rows that ONNX Runtime keeps.

    It runs on one thread, and `limit` is for each class.
    """
    constants = [
        helper.make_tensor("limit", TensorProto.INT64, [1], [limit]),
        helper.make_tensor("threshold", TensorProto.FLOAT, [1], [threshold]),
    ]
    if score_threshold is not None:
        constants.append(helper.make_tensor("floor", TensorProto.FLOAT, [1], [score_threshold]))
    node = helper.make_node("NonMaxSuppression", ["boxes", "scores", *(c.name for c in constants)], ["kept"])
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("boxes", "scores")]
    outputs = [helper.make_tensor_value_info("kept", TensorProto.INT64, None)]
    graph = helper.make_graph([node], "nms", inputs, outputs, constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=6)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def run(scores, boxes):
        by_class = np.ascontiguousarray(scores.reshape(len(boxes), -1).T)
        return session.run(None, {"boxes": boxes[None], "scores": by_class[None]})[0][:, [2, 1]]

    return run


def rotated_boxes(rng, count, *, canvas=100, clusters=None):
    """float32 [count, 5] of about the size of road users, or jittered around `clusters` such boxes."""
    if clusters:
        centres = rotated_boxes(rng, clusters, canvas=canvas)[rng.integers(clusters, size=count)]
        return (centres + rng.normal(0, [0.3, 0.3, 0.2, 0.1, 0.15], (count, 5))).astype(np.float32)
    low, high = [-canvas / 2, -canvas / 2, 1, 0.6, -7], [canvas / 2, canvas / 2, 12, 3, 7]
    return rng.uniform(low, high, (count, 5)).astype(np.float32)


def clipped_iou(a, b):
    """The IoU of two rotated boxes in float64, by cutting the outline of one with each side of the other."""

    def outline(x, y, length, width, heading):
        signs = ((1, 1), (-1, 1), (-1, -1), (1, -1))
        return [complex(x, y) + complex(u * abs(length), v * abs(width)) / 2 * cmath.rect(1, heading) for u, v in signs]

    def sides(points):
        return zip(points, points[1:] + points[:1])

    a, b = [float(x) for x in a], [float(x) for x in b]
    areas, polygon = (abs(a[2] * a[3]), abs(b[2] * b[3])), outline(*a)
    for start, end in sides(outline(*b)):
        cut = []
        for p, q in sides(polygon):
            left_p, left_q = (((end - start).conjugate() * (point - start)).imag for point in (p, q))
            cut += [p] * (left_p >= 0)
            if left_p * left_q < 0:
                cut.append(p + (q - p) * left_p / (left_p - left_q))
        polygon = cut
    shared = sum((p.conjugate() * q).imag for p, q in sides(polygon)) / 2
    return shared / (sum(areas) - shared) if min(areas) else 0.0


def metrics_iou(boxes, others=None):
    """The IoU matrix of rotated boxes by `ipu.metrics`, as solids of one height."""
    solids = [
        np.insert(x.astype(np.float64), [2, 4], [0, 1], axis=1) for x in (boxes, boxes if others is None else others)
    ]
    return pairwise_iou3d(*solids)


def greedy(scores, iou_with, threshold, limit):
    """The indices that greedy NMS keeps. `iou_with(i)` is the IoU of box i with each box."""
    kept, alive = [], np.ones(len(scores), bool)
    for index in np.argsort(-scores, kind="stable").tolist():
        if alive[index] and len(kept) < limit:
            kept.append(index)
            alive &= iou_with(index) <= threshold
    return kept
