"""Shape rules for ONNX's ops, where PopART differs from ONNX or a rule is quicker or has a better message."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ipu.builder.inference.core import (
    broadcast_shapes,
    by_onnx,
    common_dtype,
    constant_input,
    normalize_axis,
    require,
    resolve_shape,
    shape_rule,
)
from ipu.builder.ir import GRAPHCORE, Info, Model, Node
from ipu.builder.popart_ops import REDUCTIONS
from ipu.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT32, from_onnx_code


@shape_rule(
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Clip Cos Cosh CumSum Elu Erf Exp Floor HardSigmoid Identity "
    "LeakyRelu Log Neg PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt "
    "Tan Tanh ThresholdedRelu"
)
@shape_rule(
    "Detach DynamicAdd DynamicUpdate DynamicZero Expm1 Gelu GeluErf Log1p NearbyInt Nop Round Scale ScaledAdd Swish",
    GRAPHCORE,
)
def _same(node: Node, model: Model, x: Info, *rest: Info) -> list[Info]:
    return [x]


@shape_rule("Add Sub Mul Div Mod Pow Max Min Sum Mean And Or Xor Equal Less Greater Not")
@shape_rule("Atan2 BitwiseAnd BitwiseNot BitwiseOr BitwiseXnor BitwiseXor Fmod Remainder", GRAPHCORE)
def _elementwise(node: Node, model: Model, *inputs: Info) -> list[Info]:
    halves = [info for info in inputs if info.dtype == FLOAT16]
    scalars = [info for info in inputs if info.dtype == FLOAT32 and info.size == 1]
    dtype = FLOAT16 if node.op == "Mul" and halves and scalars else common_dtype(*inputs)
    if node.op in ("And", "Or", "Xor", "Not"):
        require(dtype == BOOL, "needs bool")
    elif node.op != "Equal":
        require(dtype != BOOL, "needs numbers, so cast bool first")
    shape = broadcast_shapes(*(info.shape for info in inputs))
    return [Info(shape, BOOL if node.op in ("Equal", "Less", "Greater") else dtype)]


@shape_rule("Where")
def _where(node: Node, model: Model, condition: Info, a: Info, b: Info) -> list[Info]:
    require(condition.dtype == BOOL, "the condition must be bool")
    return [Info(broadcast_shapes(condition.shape, a.shape, b.shape), common_dtype(a, b))]


@shape_rule("Cast")
def _cast(node: Node, model: Model, x: Info) -> list[Info]:
    return [Info(x.shape, from_onnx_code(node.attrs["to"]))]


@shape_rule("MatMul")
def _matmul(node: Node, model: Model, a: Info, b: Info) -> list[Info]:
    require(bool(a.shape and b.shape), "needs at least one dimension on each side")
    inner = b.shape[-2:][0]
    require(a.shape[-1] == inner, f"the inner sizes {a.shape[-1]} and {inner} differ")
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    return [Info((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns), common_dtype(a, b))]


@shape_rule("Reshape")
@shape_rule("Reshape", GRAPHCORE)
def _reshape(node: Node, model: Model, x: Info, *shape: Info) -> list[Info]:
    dims = constant_input(node, model, 1).tolist() if shape else node.attrs["shape"]
    kept = [x.shape[axis] if dim == 0 and axis < len(x.shape) else dim for axis, dim in enumerate(dims)]
    return [Info(resolve_shape(kept, x.size), x.dtype)]


@shape_rule("Flatten")
def _flatten(node: Node, model: Model, x: Info) -> list[Info]:
    axis = node.attrs.get("axis", 1)
    require(abs(axis) <= len(x.shape), f"axis {axis} is out of range for {len(x.shape)} dimensions")
    return [Info((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])), x.dtype)]


@shape_rule("Squeeze")
def _squeeze(node: Node, model: Model, x: Info) -> list[Info]:
    ones = {axis for axis, dim in enumerate(x.shape) if dim == 1}
    axes = {normalize_axis(axis, len(x.shape)) for axis in node.attrs.get("axes", ())} or ones
    require(axes <= ones, f"the axes {sorted(axes)} do not all have size 1")
    return [Info(tuple(dim for axis, dim in enumerate(x.shape) if axis not in axes), x.dtype)]


@shape_rule(REDUCTIONS)
def _reduce(node: Node, model: Model, x: Info) -> list[Info]:
    """To PopART an empty list of axes means none, where to ONNX it means all."""
    require(x.dtype != BOOL, "needs numbers, so cast bool first")
    axes = {normalize_axis(axis, len(x.shape)) for axis in node.attrs.get("axes", range(len(x.shape)))}
    kept = [axis for axis in range(len(x.shape)) if node.attrs.get("keepdims", 1) or axis not in axes]
    return [Info(tuple(1 if axis in axes else x.shape[axis] for axis in kept), x.dtype)]


@shape_rule("Slice")
@shape_rule("Slice", GRAPHCORE)
def _slice(node: Node, model: Model, x: Info, *bounds: Info) -> list[Info]:
    """Before opset 10, and in Graphcore's form, the bounds are attributes."""
    if bounds:
        return by_onnx(replace(node, domain=""), model)
    shape = list(x.shape)
    for axis, start, end in zip(node.attrs.get("axes") or range(len(shape)), node.attrs["starts"], node.attrs["ends"]):
        shape[axis] = len(range(shape[normalize_axis(axis, len(shape))])[start:end])
    return [Info(tuple(shape), x.dtype)]


@shape_rule("Scatter ScatterElements")
def _scatter(node: Node, model: Model, x: Info, indices: Info, values: Info) -> list[Info]:
    normalize_axis(node.attrs.get("axis", 0), len(x.shape))
    require(len(indices.shape) == len(values.shape) == len(x.shape), "needs three tensors of one rank")
    enough = all(np.less_equal(indices.shape, values.shape))
    require(indices.dtype.kind in "iu" and enough, "needs integer indices, and a value for each")
    return [Info(x.shape, common_dtype(x, values))]


@shape_rule("OneHot")
def _one_hot(node: Node, model: Model, indices: Info, depth: Info, values: Info) -> list[Info]:
    shape = list(indices.shape)
    shape.insert(normalize_axis(node.attrs.get("axis", -1), len(shape) + 1), int(constant_input(node, model, 1).item()))
    return [Info(tuple(shape), values.dtype)]


@shape_rule("GRU LSTM RNN")
def _recurrent(node: Node, model: Model, x: Info, weights: Info, recurrences: Info, *rest: Info) -> list[Info]:
    require(len(x.shape) == len(weights.shape) == len(recurrences.shape) == 3, "needs three dimensions in X, W and R")
    directions, _, size = recurrences.shape
    require(node.attrs.get("hidden_size", size) == size, f"hidden_size does not match the weights' {size}")
    state = Info((directions, x.shape[1], size), common_dtype(x, weights, recurrences))
    return [Info((x.shape[0], *state.shape), x.dtype), state, state]


def resize_scales(node: Node, model: Model) -> np.ndarray:
    """PopART turns sizes into float32 scales, and those back into sizes."""
    shape, first = model.info[node.inputs[0]].shape, 1 if len(node.inputs) == 2 else 2
    given = {
        index: constant_input(node, model, index) for index in range(first, len(node.inputs)) if node.inputs[index]
    }
    used = [(index, value.astype(np.float32)) for index, value in given.items() if value.size]
    require([value.shape for _, value in used] == [(len(shape),)], "needs either a scale or a size for each axis")
    index, value = used[0]
    return value / np.array(shape, np.float32) if index == 3 else value


@shape_rule("Resize")
def _resize(node: Node, model: Model, x: Info, *rest: Info) -> list[Info]:
    return [Info(tuple(map(int, np.array(x.shape, np.float32) * resize_scales(node, model))), x.dtype)]


@shape_rule("Transpose")
def _transpose(node: Node, model: Model, x: Info) -> list[Info]:
    axes = list(range(len(x.shape)))
    order = node.attrs.get("perm", axes[::-1])
    require(sorted(order) == axes, f"{order} is not an order of the axes")
    return [Info(tuple(x.shape[axis] for axis in order), x.dtype)]


@shape_rule("Pad")
def _pad(node: Node, model: Model, x: Info, *rest: Info) -> list[Info]:
    pads = node.attrs["pads"] if "pads" in node.attrs else constant_input(node, model, 1).tolist()
    require(len(pads) == 2 * len(x.shape), "needs two pads for each axis")
    return [Info(tuple(map(sum, zip(x.shape, pads, pads[len(x.shape) :]))), x.dtype)]


@shape_rule("Concat")
def _concat(node: Node, model: Model, *inputs: Info) -> list[Info]:
    first = inputs[0].shape
    axis = normalize_axis(node.attrs["axis"], len(first))
    others = {(len(info.shape), info.shape[:axis], info.shape[axis + 1 :]) for info in inputs}
    require(len(others) == 1, f"the shapes may differ only on axis {axis}")
    length = sum(info.shape[axis] for info in inputs)
    return [Info((*first[:axis], length, *first[axis + 1 :]), common_dtype(*inputs))]


@shape_rule("Conv ConvTranspose")
def _conv(node: Node, model: Model, x: Info, w: Info, *bias: Info) -> list[Info]:
    require(len(x.shape) == len(w.shape) > 2, "needs an input [N, C, ...] and weights of the same rank")
    groups = node.attrs.get("group", 1)
    channels = w.shape[1] * groups if node.op == "Conv" else w.shape[0]
    require(x.shape[1] == channels, f"the input has {x.shape[1]} channels and the weights expect {channels}")
    require(w.shape[0] % groups == 0, f"{w.shape[0]} channels do not divide into {groups} groups")
    dtype = common_dtype(x, w, *bias)
    if node.op == "Conv":
        (y,) = by_onnx(node, model)
    else:
        y = Info((x.shape[0], w.shape[1] * groups, *transposed_pads(node, x, w)[1]), dtype)
    require(min(y.shape[2:]) > 0, "the kernel is larger than the padded input")
    require(all(b.shape == y.shape[1:2] for b in bias), f"the bias must have {y.shape[1]} values")
    return [Info(y.shape, dtype)]


def transposed_pads(node: Node, x: Info, w: Info) -> tuple[list[int], list[int]]:
    """The pads of a ConvTranspose, and the sizes of its result. Only a spatial `output_shape` overrides `pads`."""
    rank, attrs = len(x.shape) - 2, node.attrs
    strides, gaps = (np.array(attrs.get(key, 1)) for key in ("strides", "dilations"))
    full = (
        strides * np.subtract(x.shape[2:], 1) + gaps * np.subtract(w.shape[2:], 1) + 1 + attrs.get("output_padding", 0)
    )
    pads = np.reshape(attrs.get("pads", [0] * 2 * rank), (2, rank))
    if len(attrs.get("output_shape", ())) == rank:
        total = full - attrs["output_shape"]
        before = (total + (attrs.get("auto_pad") == "SAME_UPPER")) // 2
        pads = np.stack([before, total - before])
    return pads.ravel().tolist(), (full - pads.sum(0)).tolist()


@shape_rule("ArgMax ArgMin TopK")
def _with_indices(node: Node, model: Model, *inputs: Info) -> list[Info]:
    *values, indices = by_onnx(node, model)
    return [*values, Info(indices.shape, INT32)]


@shape_rule("BatchNormalization")
@shape_rule("BatchNormalization", GRAPHCORE)
def _batch_norm(node: Node, model: Model, x: Info, *statistics: Info) -> list[Info]:
    require(len(x.shape) >= 3, "needs at least three dimensions")
    if node.attrs.get("spatial", 1):
        require(all(s.shape == x.shape[1:2] for s in statistics), "needs one value for each channel")
    return [x, *statistics[2:], *statistics[2:]]


@shape_rule("Dropout")
def _dropout(node: Node, model: Model, x: Info) -> list[Info]:
    return [x, Info(x.shape, BOOL)]
