"""Random boxes, and NMS by brute force and by ONNX Runtime, to compare ours against."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper


def random_boxes(rng, count, *, canvas=800, sides=(5, 500), clusters=None):
    """float32 [count, 4] with uniform centres and sides, or jittered around `clusters` such boxes."""
    if clusters:
        centres = random_boxes(rng, clusters, canvas=canvas, sides=sides)[rng.integers(clusters, size=count)]
        size = np.tile(centres[:, 2:] - centres[:, :2], 2)
        return (centres + size * rng.normal(0, 0.03, (count, 4))).astype(np.float32)
    centres, half = rng.uniform(0, canvas, (count, 2)), rng.uniform(*sides, (count, 2)) / 2
    return np.concatenate([centres - half, centres + half], axis=1).astype(np.float32)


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
