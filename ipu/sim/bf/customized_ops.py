"""`cOps`: the example's two custom ops, as this package's NMS op and its RoIAlign."""

from __future__ import annotations

from ipu import builder
from ipu.builder import load_lib
from ipu.engine.errors import as_popart_exception, require
from ipu.ir.graph import GRAPHCORE
from ipu.sim.bf import basic_func as bF
from ipu.sim.bf.tensors import TTensor, ids


def get_valid_area_mask(boxes: TTensor) -> TTensor:
    """From boxes [1, n, 4] to [n, 1] in their dtype: 1 where width times height is above 0."""
    sides = boxes[:, :, 2:] - boxes[:, :, :2]
    return bF.greater(sides[:, :, 0] * sides[:, :, 1], 0).cast(boxes.dtype).transpose([1, 0])


def nms(
    input_scores: TTensor,
    input_boxes: TTensor,
    threshold: float = 0.7,
    numDetections: int = 300,
    score_threshold: float | None = None,
    debugContext: str = "",
) -> tuple[TTensor, TTensor, TTensor]:
    """The kept boxes padded with zeros, their indices padded with -1, and their number. Empty boxes are dropped."""
    require(len(input_boxes.pureShape) == 3 and len(input_boxes) == 1, f"nms takes boxes [1, n, 4], not {input_boxes}")
    load_lib()
    boxes = input_boxes.cast("FLOAT").detach()
    # To this op a score of 0 means no box, so real ones are moved off it.
    scores = (input_scores.cast("FLOAT").detach() + 1e-6) * get_valid_area_mask(boxes).transpose([1, 0])
    if score_threshold is not None:
        scores = scores * bF.greater(scores, score_threshold)
    attributes = {"threshold": float(threshold), "numDetections": int(numDetections)}
    with bF.name_scope("nms"):
        results = bF.get_builder().customOp("nms", 1, GRAPHCORE, ids(scores, boxes), attributes, 3, debugContext)
        _, kept, indices = map(TTensor, results)
        real = bF.greater(indices, -1).cast("INT32")
        return kept * real.unsqueeze(-1), indices, bF.reduceSum(real, [1])


def roi_align(
    x: TTensor,
    rois: TTensor,
    spatial_scale: float = 1 / 16.0,
    num_rois: int = 300,
    aligned_height: int = 7,
    aligned_width: int = 7,
) -> TTensor:
    """[B, C, H, W] and [B, num_rois, 4] to [B, num_rois, C, height, width], with one sample in each bin."""
    require(list(rois.pureShape[1:]) == [num_rois, 4], f"roi_align takes boxes [B, {num_rois}, 4], not {rois}")
    graph = builder.Graph()
    graph.builder = bF.get_builder()
    with graph, as_popart_exception(), bF.name_scope("roiAlign"):
        inputs, size = map(builder.Tensor, ids(x, rois)), (aligned_height, aligned_width)
        return TTensor(builder.roi_align(*inputs, output_size=size, spatial_scale=spatial_scale, sampling_ratio=1).name)
