"""The NMS op on the stand-in, with no graph around it."""

import os

import numpy as np

from ipu import custom_ops
from support.nms import brute_force

NO_CLASS = 2**31 - 1
EXAMPLES = int(os.environ.get("NMS_EXAMPLES", 200))  # Fewer under the sanitizers; more for a long hunt.


def grow(inputs, *, op="Nms", tiles=1472, checks=True, **attributes):
    attributes = {name: value for name, value in attributes.items() if value is not None}
    specs = [(array.shape, array.dtype) for array in inputs]
    return custom_ops.HostOp("ai.graphcore", op, attributes, specs, tiles=tiles, checks=checks)


def run(*inputs, **options):
    return grow(inputs, **options).run(inputs)


def check(inputs, *, threshold=0.5, limit=100, score_threshold=None, sigma=0.0, **options):
    """Compare all five outputs, padding included, with brute force. Returns the op."""
    attributes = {"threshold": threshold, "numDetections": limit, "scoreThreshold": score_threshold, "sigma": sigma}
    op = grow(inputs, **attributes, **options)
    for image, (indices, scores, boxes, classes, count) in enumerate(zip(*op.run(inputs))):
        wanted = brute_force(
            *(x[image] for x in inputs), threshold=threshold, limit=limit, score_threshold=score_threshold, sigma=sigma
        )
        padding = limit - count
        assert indices.tolist() == wanted[0].tolist() + [-1] * padding
        assert classes.tolist() == wanted[2].tolist() + [NO_CLASS] * padding
        np.testing.assert_array_equal(boxes, np.pad(inputs[1][image][wanted[0]], [(0, padding), (0, 0)]))
        tolerance = 10 * np.finfo(scores.dtype).eps if sigma else 0
        np.testing.assert_allclose(scores, np.pad(wanted[1].astype(scores.dtype), (0, padding)), tolerance, 1e-30)
    return op
