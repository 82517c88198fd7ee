"""Shape rules for the ops of the ai.graphcore domain."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ipu.builder.inference.core import (
    by_onnx,
    common_dtype,
    normalize_axis,
    require,
    shape_rule,
)
from ipu.builder.ir import GRAPHCORE, OPSET, Info, Model, Node
from ipu.builder.popart_ops import POPART_TYPES
from ipu.ir.dtypes import INT32


@shape_rule("Reverse", GRAPHCORE)
def _reverse(node: Node, model: Model, x: Info) -> list[Info]:
    axes = node.attrs["dimensions"]
    require(len(set(axes) & set(range(len(x.shape)))) == len(axes), f"{axes} are not distinct axes counted from 0")
    return [x]


@shape_rule("DepthToSpace", GRAPHCORE)
def _depth_to_space(node: Node, model: Model, x: Info) -> list[Info]:
    return by_onnx(replace(node, domain=""), replace(model, opset=OPSET))


@shape_rule("Init", GRAPHCORE)
def _init(node: Node, model: Model) -> list[Info]:
    return [Info(tuple(node.attrs["shape"]), np.dtype(POPART_TYPES[node.attrs["data_type"]]))]


def scatter_index_shape(node: Node, values: Info, indices: Info) -> tuple[int, ...]:
    """A ScatterReduce's indices at the rank of its values. A vector, or one for each group, lies along the axis."""
    rank, groups = len(values.shape), int(node.attrs.get("group_size", 1) > 1)
    before = normalize_axis(node.attrs.get("axis", -1), rank) - groups if len(indices.shape) == groups + 1 else 0
    shape = (*indices.shape[:groups], *[1] * before, *indices.shape[groups:])
    require(len(shape) <= rank, "the indices have more dimensions than the values")
    return shape + (1,) * (rank - len(shape))


@shape_rule("ScatterReduce", GRAPHCORE)
def _scatter_reduce(node: Node, model: Model, values: Info, indices: Info, *initial: Info) -> list[Info]:
    places, axis = (
        scatter_index_shape(node, values, indices),
        normalize_axis(node.attrs.get("axis", -1), len(values.shape)),
    )
    require(node.attrs["axis_size"] > 0, "axis_size must be above 0")
    shape = list(places)
    if node.attrs.get("enable_index_broadcast", 1):
        shape = list(values.shape)
        along = places[axis] == shape[axis] and indices.size == shape[axis] * node.attrs.get("group_size", 1)
        require(places == values.shape or along, "the indices must be shaped like the values, or lie along the axis")
    shape[axis] = node.attrs["axis_size"]
    return list(initial) or [Info(tuple(shape), values.dtype)]


@shape_rule("ReplicatedAllReduce", GRAPHCORE)
def _all_reduce(node: Node, model: Model, x: Info) -> list[Info]:
    return [x]


@shape_rule("CopyVarUpdate", GRAPHCORE)
def _copy_var_update(node: Node, model: Model, variable: Info, value: Info) -> list[Info]:
    require(variable == value, "the variable and its new value must have one shape and dtype")
    return [variable]


@shape_rule("GroupNormalization", GRAPHCORE)
def _group_norm(node: Node, model: Model, x: Info, scale: Info, bias: Info) -> list[Info]:
    groups = node.attrs["num_groups"]
    require(scale.shape == bias.shape == x.shape[1:2] != (), "needs a scale and a bias for each channel")
    require(groups > 0 and x.shape[1] % groups == 0, f"the channels do not divide into {groups} groups")
    statistic = Info((x.shape[0] * groups,), common_dtype(x, scale, bias))
    return [x, statistic, statistic]


@shape_rule("Subsample", GRAPHCORE)
def _subsample(node: Node, model: Model, x: Info) -> list[Info]:
    strides = node.attrs["strides"]
    require(len(strides) == len(x.shape) and min(strides) > 0, "needs a positive stride for each axis")
    return [Info(tuple(-(-dim // stride) for dim, stride in zip(x.shape, strides)), x.dtype)]


@shape_rule("DynamicSlice", GRAPHCORE)
def _dynamic_slice(node: Node, model: Model, x: Info, offsets: Info, *buffer: Info) -> list[Info]:
    sizes = dict(zip(node.attrs["axes"], node.attrs["sizes"]))
    return list(buffer) or [Info(tuple(sizes.get(axis, dim) for axis, dim in enumerate(x.shape)), x.dtype)]


@shape_rule("IdentityLoss L1 Nll", GRAPHCORE)
def _loss(node: Node, model: Model, x: Info, *labels: Info) -> list[Info]:
    each = labels[0].shape if labels else x.shape
    return [Info(each if node.attrs["reduction"] == "None" else (), x.dtype)]


@shape_rule("Nms nms", GRAPHCORE)
def _nms(node: Node, model: Model, scores: Info, boxes: Info, *classes: Info) -> list[Info]:
    """Known here so that building a graph needs no compiler. A test holds it equal to the op's own."""
    ranks = (2, 3) if node.op == "Nms" and not classes else (2,)
    valid = len(scores.shape) in ranks and boxes.shape == (*scores.shape[:2], 4)
    require(valid and all(c.shape == scores.shape for c in classes), "needs scores [B,N] and boxes [B,N,4]")
    require(common_dtype(scores, boxes).kind == "f", "needs float32 or float16")
    rows = (scores.shape[0], node.attrs.get("numDetections", 100 if node.op == "Nms" else 300))
    indices, kept_boxes = Info(rows, INT32), Info((*rows, 4), boxes.dtype)
    if node.op == "nms":
        return [Info((*scores.shape, 1), scores.dtype), kept_boxes, indices]
    kept_classes = Info(rows, classes[0].dtype if classes else INT32)
    return [indices, Info(rows, scores.dtype), kept_boxes, kept_classes, Info(rows[:1], INT32)]
