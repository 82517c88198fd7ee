"""Code in the style of Graphcore's Faster R-CNN example."""

import numpy as np

import ipu
from ipu import builder as bF
from support.graphs import assert_matches, evaluate, normal

BOXES = np.array([[[0, 0, 10, 10], [0, 0, 10, 11], [5, 5, 5, 9], [20, 20, 30, 30], [40, 40, 50, 50]]], np.float32)
SCORES = np.array([[0.5, 0.9, 0.95, 0.7, 0.0]], np.float32)


def test_the_raw_op_through_the_builder():
    with bF.Graph() as graph:
        bF.load_lib()
        scores, boxes = bF.add_input_tensor("FLOAT", [5]), bF.add_input_tensor(np.float32, [1, 5, 4])
        has_area = bF.transpose(bF.get_valid_area_mask(boxes.cast("FLOAT")), [1, 0])
        masked = bF.identity(scores.unsqueeze(0) * has_area, debugContext="masked").detach()
        assert (masked.shape.ndims, masked.pureShape) == (2, [1, 5])
        with bF.name_scope("nms"):
            ids = bF.get_builder().customOp(
                opName="nms",
                opVersion=1,
                domain="ai.graphcore",
                inputs=[masked.getIpuIndex(), boxes.getIpuIndex()],
                attributes={"threshold": 0.7, "numDetections": 4},
                numOutputs=3,
                name="op",
            )
            kept, keep = bF.TTensor(ids[1]), bF.TTensor(ids[2])
            real = bF.cast(bF.greater(keep, bF.constant(np.asarray(-1, np.int32))), target_type="INT32")
            kept = bF.mul([kept, bF.unsqueeze(bF.cast(real, target_type=kept.dtype), [-1])])
            count = bF.reduceSum(real, axes=[1])
    with ipu.Session(graph, [kept, keep, count], device="sim") as session:
        kept, keep, count = session.run({scores: SCORES[0], boxes: BOXES})
    assert (keep.tolist(), count.tolist()) == ([[1, 3, -1, -1]], [2])  # a score of 0 is no box here
    np.testing.assert_array_equal(kept[0], [BOXES[0, 1], BOXES[0, 3], [0] * 4, [0] * 4])


def test_nms_drops_boxes_without_area_and_keeps_a_score_of_zero():
    boxes, keep, count = evaluate(lambda s, b: bF.nms(s, b, 0.7, 4, debugContext="rpn"), SCORES[0], BOXES[0])
    assert (keep.tolist(), count.tolist()) == ([[1, 3, 4, -1]], [3])
    np.testing.assert_array_equal(boxes[0], [*BOXES[0, [1, 3, 4]], [0] * 4])


def test_lists_of_operands_and_dtype_names():
    def spelled(a, b):
        half = bF.constant(np.asarray(0.5, bF.mappin_gc2npy[a.dtype]))
        inside = bF.logical_and(bF.greater_equal(a, b), bF.less_equal(a, bF.to_tensor(1, dtype=a.dtype)))
        either = bF.logical_or(bF.less(a, half, debugContext="low"), bF.equal(a, b))
        return bF.add([a, b]), bF.sub([a, half]), bF.div([a, b], debugContext="ratio"), inside, either

    def reference(a, b):
        return a + b, a - 0.5, a / b, (a >= b) & (a <= 1), (a < 0.5) | (a == b)

    assert_matches(spelled, reference, normal(3, 4), normal(4))
