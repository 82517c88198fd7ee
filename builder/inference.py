"""The shapes and dtypes of one node's outputs, as PopART gives them.

Common ops have a rule here, for speed and for the message. The others go to ONNX's own inference.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Callable, List, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from ipu.builder.dtypes import BOOL, FLOAT16, FLOAT32, INT32, from_onnx_code
from ipu.builder.ir import GRAPHCORE, OPSET, Info, Model, Node
from ipu.builder.popart_ops import CONSTANT_INPUTS, FLOAT_ONLY, POPART_TYPES, REDUCTIONS, is_custom
from ipu.errors import ShapeError

Rule = Callable[..., List[Info]]  # (node, model, *input infos)
_RULES: dict[tuple[str, str], Rule] = {}


class UnknownShape(ShapeError):
    """The node may be valid, but its outputs' shapes depend on something that is not known yet."""


def infer(node: Node, model: Model) -> list[Info]:
    """Raises ShapeError, naming the op and what it was given, if the node is not valid."""
    names = [name for name in node.inputs if name]
    for name in names:
        if name not in model.info:
            raise UnknownShape(f"{node}: its input {name!r} has no known shape")
    inputs = [model.info[name] for name in names]
    try:
        if node.op in FLOAT_ONLY and not is_custom(node):
            _require(inputs[0].dtype.kind == "f", "needs float32 or float16")
        rule = _RULES.get((node.domain, node.op), _custom if is_custom(node) else _by_onnx)
        return rule(node, model, *inputs)[: len(node.outputs)]
    except UnknownShape:
        raise
    except (ValueError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ShapeError(f"{node.op}: {error}; got {', '.join(map(str, inputs))}") from None


def normalize_axis(axis: int, rank: int) -> int:
    _require(-rank <= axis < rank, f"axis {axis} is out of range for {rank} dimensions")
    return int(axis) % rank


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast") from None


def resolve_shape(shape: Sequence[int], size: int) -> tuple[int, ...]:
    """`shape` with its -1 worked out, checked to hold `size` elements."""
    known = math.prod(dim for dim in shape if dim != -1)
    resolved = tuple(size // max(known, 1) if dim == -1 else int(dim) for dim in shape)
    fits = list(shape).count(-1) <= 1 and min(resolved, default=0) >= 0 and math.prod(resolved) == size
    _require(fits, f"{size} elements do not fill the shape {list(shape)}")
    return resolved


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ShapeError(problem)


def _rule(ops: str, domain: str = "") -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update({(domain, op): rule for op in ops.split()})
        return rule

    return register


def _common_dtype(*inputs: Info) -> np.dtype:
    _require(len({info.dtype for info in inputs}) == 1, "the dtypes differ, so cast one of them")
    return inputs[0].dtype


def _constant(node: Node, model: Model, index: int) -> np.ndarray:
    name = node.inputs[index]
    value = model.constants.get(name, model.variables.get(name))
    if value is None:
        raise UnknownShape(f"{node}: PopART needs its input {name!r} to be a constant")
    return value


def _by_onnx(node: Node, model: Model, *inputs: Info) -> list[Info]:
    _require(not node.domain and onnx.defs.has(node.op), f"is not an op that is known here ({node.domain})")
    # An input may be given twice, so each gets a name of its own.
    names = [name and str(index) for index, name in enumerate(node.inputs)]
    types = {alias: model.info[name].to_onnx(alias).type for alias, name in zip(names, node.inputs) if name}
    types[""] = onnx.TypeProto()
    schema = onnx.defs.get_schema(node.op, model.opset)
    if schema.deprecated:  # which PopART's builder does not mind
        schema = onnx.defs.get_schema(node.op, schema.since_version - 1)
    if node.op == "RoiAlign":  # PopART's takes int32 picture numbers
        types[names[2]] = Info(inputs[2].shape, np.dtype(np.int64)).to_onnx("").type
    data = {}
    for index in CONSTANT_INPUTS.get(node.op, ()):
        if index < len(names) and names[index]:
            value = _constant(node, model, index)
            if value.dtype.kind in "iu" and node.op != "Slice":  # PopART takes narrower integers as well
                value = value.astype(np.int64)
                types[names[index]] = Info.of(value).to_onnx("").type
            data[names[index]] = numpy_helper.from_array(value)
    proto = Node(node.op, names, node.outputs, node.own_attrs).to_onnx()
    opsets = [onnx.helper.make_opsetid("", model.opset)]
    found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=opsets)
    results = []
    for name in node.outputs:
        tensor = found.get(name, onnx.TypeProto()).tensor_type
        if not name:
            results.append(Info((), FLOAT32))
        elif tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim):
            shape = tuple(dim.dim_value for dim in tensor.shape.dim)
            _require(min(shape, default=0) >= 0, f"the result would have the shape {list(shape)}")
            results.append(Info(shape, from_onnx_code(tensor.elem_type)))
        else:
            raise UnknownShape(f"{node}: the shape of {name!r} depends on the data")
    return results


@_rule(
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Clip Cos Cosh CumSum Elu Erf Exp Floor HardSigmoid Identity "
    "LeakyRelu Log Neg PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt "
    "Tan Tanh ThresholdedRelu"
)
@_rule(
    "Detach DynamicAdd DynamicUpdate DynamicZero Expm1 Gelu GeluErf Log1p NearbyInt Nop Round Scale ScaledAdd Swish",
    GRAPHCORE,
)
def _same(node: Node, model: Model, x: Info, *rest: Info) -> list[Info]:
    return [x]


@_rule("Add Sub Mul Div Mod Pow Max Min Sum Mean And Or Xor Equal Less Greater Not")
@_rule("Atan2 BitwiseAnd BitwiseNot BitwiseOr BitwiseXnor BitwiseXor Fmod Remainder", GRAPHCORE)
def _elementwise(node: Node, model: Model, *inputs: Info) -> list[Info]:
    halves = [info for info in inputs if info.dtype == FLOAT16]
    scalars = [info for info in inputs if info.dtype == FLOAT32 and info.size == 1]
    dtype = FLOAT16 if node.op == "Mul" and halves and scalars else _common_dtype(*inputs)
    if node.op in ("And", "Or", "Xor", "Not"):
        _require(dtype == BOOL, "needs bool")
    elif node.op != "Equal":
        _require(dtype != BOOL, "needs numbers, so cast bool first")
    shape = broadcast_shapes(*(info.shape for info in inputs))
    return [Info(shape, BOOL if node.op in ("Equal", "Less", "Greater") else dtype)]


@_rule("Where")
def _where(node: Node, model: Model, condition: Info, a: Info, b: Info) -> list[Info]:
    _require(condition.dtype == BOOL, "the condition must be bool")
    return [Info(broadcast_shapes(condition.shape, a.shape, b.shape), _common_dtype(a, b))]


@_rule("Cast")
def _cast(node: Node, model: Model, x: Info) -> list[Info]:
    return [Info(x.shape, from_onnx_code(node.attrs["to"]))]


@_rule("MatMul")
def _matmul(node: Node, model: Model, a: Info, b: Info) -> list[Info]:
    _require(bool(a.shape and b.shape), "needs at least one dimension on each side")
    inner = b.shape[-2:][0]
    _require(a.shape[-1] == inner, f"the inner sizes {a.shape[-1]} and {inner} differ")
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    return [Info((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns), _common_dtype(a, b))]


@_rule("Reshape")
@_rule("Reshape", GRAPHCORE)
def _reshape(node: Node, model: Model, x: Info, *shape: Info) -> list[Info]:
    dims = _constant(node, model, 1).tolist() if shape else node.attrs["shape"]
    kept = [x.shape[axis] if dim == 0 and axis < len(x.shape) else dim for axis, dim in enumerate(dims)]
    return [Info(resolve_shape(kept, x.size), x.dtype)]


@_rule("Flatten")
def _flatten(node: Node, model: Model, x: Info) -> list[Info]:
    axis = node.attrs.get("axis", 1)
    _require(abs(axis) <= len(x.shape), f"axis {axis} is out of range for {len(x.shape)} dimensions")
    return [Info((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])), x.dtype)]


@_rule("Squeeze")
def _squeeze(node: Node, model: Model, x: Info) -> list[Info]:
    ones = {axis for axis, dim in enumerate(x.shape) if dim == 1}
    axes = {normalize_axis(axis, len(x.shape)) for axis in node.attrs.get("axes", ())} or ones
    _require(axes <= ones, f"the axes {sorted(axes)} do not all have size 1")
    return [Info(tuple(dim for axis, dim in enumerate(x.shape) if axis not in axes), x.dtype)]


@_rule(REDUCTIONS)
def _reduce(node: Node, model: Model, x: Info) -> list[Info]:
    """To PopART an empty list of axes means none, where to ONNX it means all."""
    _require(x.dtype != BOOL, "needs numbers, so cast bool first")
    axes = {normalize_axis(axis, len(x.shape)) for axis in node.attrs.get("axes", range(len(x.shape)))}
    kept = [axis for axis in range(len(x.shape)) if node.attrs.get("keepdims", 1) or axis not in axes]
    return [Info(tuple(1 if axis in axes else x.shape[axis] for axis in kept), x.dtype)]


@_rule("Reverse", GRAPHCORE)
def _reverse(node: Node, model: Model, x: Info) -> list[Info]:
    axes = node.attrs["dimensions"]
    _require(len(set(axes) & set(range(len(x.shape)))) == len(axes), f"{axes} are not distinct axes counted from 0")
    return [x]


@_rule("DepthToSpace", GRAPHCORE)
def _depth_to_space(node: Node, model: Model, x: Info) -> list[Info]:
    return _by_onnx(replace(node, domain=""), replace(model, opset=OPSET))


@_rule("Slice")
@_rule("Slice", GRAPHCORE)
def _slice(node: Node, model: Model, x: Info, *bounds: Info) -> list[Info]:
    """Before opset 10, and in Graphcore's form, the bounds are attributes."""
    if bounds:
        return _by_onnx(replace(node, domain=""), model)
    shape = list(x.shape)
    for axis, start, end in zip(node.attrs.get("axes") or range(len(shape)), node.attrs["starts"], node.attrs["ends"]):
        shape[axis] = len(range(shape[normalize_axis(axis, len(shape))])[start:end])
    return [Info(tuple(shape), x.dtype)]


@_rule("Init", GRAPHCORE)
def _init(node: Node, model: Model) -> list[Info]:
    return [Info(tuple(node.attrs["shape"]), np.dtype(POPART_TYPES[node.attrs["data_type"]]))]


@_rule("Scatter ScatterElements")
def _scatter(node: Node, model: Model, x: Info, indices: Info, values: Info) -> list[Info]:
    normalize_axis(node.attrs.get("axis", 0), len(x.shape))
    _require(len(indices.shape) == len(values.shape) == len(x.shape), "needs three tensors of one rank")
    enough = all(np.less_equal(indices.shape, values.shape))
    _require(indices.dtype.kind in "iu" and enough, "needs integer indices, and a value for each")
    return [Info(x.shape, _common_dtype(x, values))]


@_rule("OneHot")
def _one_hot(node: Node, model: Model, indices: Info, depth: Info, values: Info) -> list[Info]:
    shape = list(indices.shape)
    shape.insert(normalize_axis(node.attrs.get("axis", -1), len(shape) + 1), int(_constant(node, model, 1).item()))
    return [Info(tuple(shape), values.dtype)]


@_rule("GRU LSTM RNN")
def _recurrent(node: Node, model: Model, x: Info, weights: Info, recurrences: Info, *rest: Info) -> list[Info]:
    _require(len(x.shape) == len(weights.shape) == len(recurrences.shape) == 3, "needs three dimensions in X, W and R")
    directions, _, size = recurrences.shape
    _require(node.attrs.get("hidden_size", size) == size, f"hidden_size does not match the weights' {size}")
    state = Info((directions, x.shape[1], size), _common_dtype(x, weights, recurrences))
    return [Info((x.shape[0], *state.shape), x.dtype), state, state]


def resize_scales(node: Node, model: Model) -> np.ndarray:
    """PopART turns sizes into float32 scales, and those back into sizes."""
    shape, first = model.info[node.inputs[0]].shape, 1 if len(node.inputs) == 2 else 2
    given = {index: _constant(node, model, index) for index in range(first, len(node.inputs)) if node.inputs[index]}
    used = [(index, value.astype(np.float32)) for index, value in given.items() if value.size]
    _require([value.shape for _, value in used] == [(len(shape),)], "needs either a scale or a size for each axis")
    index, value = used[0]
    return value / np.array(shape, np.float32) if index == 3 else value


@_rule("Resize")
def _resize(node: Node, model: Model, x: Info, *rest: Info) -> list[Info]:
    return [Info(tuple(map(int, np.array(x.shape, np.float32) * resize_scales(node, model))), x.dtype)]


@_rule("Transpose")
def _transpose(node: Node, model: Model, x: Info) -> list[Info]:
    axes = list(range(len(x.shape)))
    order = node.attrs.get("perm", axes[::-1])
    _require(sorted(order) == axes, f"{order} is not an order of the axes")
    return [Info(tuple(x.shape[axis] for axis in order), x.dtype)]


@_rule("Pad")
def _pad(node: Node, model: Model, x: Info, *rest: Info) -> list[Info]:
    pads = node.attrs["pads"] if "pads" in node.attrs else _constant(node, model, 1).tolist()
    _require(len(pads) == 2 * len(x.shape), "needs two pads for each axis")
    return [Info(tuple(map(sum, zip(x.shape, pads, pads[len(x.shape) :]))), x.dtype)]


@_rule("Concat")
def _concat(node: Node, model: Model, *inputs: Info) -> list[Info]:
    first = inputs[0].shape
    axis = normalize_axis(node.attrs["axis"], len(first))
    others = {(len(info.shape), info.shape[:axis], info.shape[axis + 1 :]) for info in inputs}
    _require(len(others) == 1, f"the shapes may differ only on axis {axis}")
    length = sum(info.shape[axis] for info in inputs)
    return [Info((*first[:axis], length, *first[axis + 1 :]), _common_dtype(*inputs))]


@_rule("Conv ConvTranspose")
def _conv(node: Node, model: Model, x: Info, w: Info, *bias: Info) -> list[Info]:
    _require(len(x.shape) == len(w.shape) > 2, "needs an input [N, C, ...] and weights of the same rank")
    groups = node.attrs.get("group", 1)
    channels = w.shape[1] * groups if node.op == "Conv" else w.shape[0]
    _require(x.shape[1] == channels, f"the input has {x.shape[1]} channels and the weights expect {channels}")
    _require(w.shape[0] % groups == 0, f"{w.shape[0]} channels do not divide into {groups} groups")
    dtype = _common_dtype(x, w, *bias)
    if node.op == "Conv":
        (y,) = _by_onnx(node, model)
    else:
        y = Info((x.shape[0], w.shape[1] * groups, *transposed_pads(node, x, w)[1]), dtype)
    _require(min(y.shape[2:]) > 0, "the kernel is larger than the padded input")
    _require(all(b.shape == y.shape[1:2] for b in bias), f"the bias must have {y.shape[1]} values")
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


@_rule("ArgMax ArgMin TopK")
def _with_indices(node: Node, model: Model, *inputs: Info) -> list[Info]:
    *values, indices = _by_onnx(node, model)
    return [*values, Info(indices.shape, INT32)]


def scatter_index_shape(node: Node, values: Info, indices: Info) -> tuple[int, ...]:
    """A ScatterReduce's indices at the rank of its values. A vector, or one for each group, lies along the axis."""
    rank, groups = len(values.shape), int(node.attrs.get("group_size", 1) > 1)
    before = normalize_axis(node.attrs.get("axis", -1), rank) - groups if len(indices.shape) == groups + 1 else 0
    shape = (*indices.shape[:groups], *[1] * before, *indices.shape[groups:])
    _require(len(shape) <= rank, "the indices have more dimensions than the values")
    return shape + (1,) * (rank - len(shape))


@_rule("ScatterReduce", GRAPHCORE)
def _scatter_reduce(node: Node, model: Model, values: Info, indices: Info, *initial: Info) -> list[Info]:
    places, axis = (
        scatter_index_shape(node, values, indices),
        normalize_axis(node.attrs.get("axis", -1), len(values.shape)),
    )
    _require(node.attrs["axis_size"] > 0, "axis_size must be above 0")
    shape = list(places)
    if node.attrs.get("enable_index_broadcast", 1):
        shape = list(values.shape)
        along = places[axis] == shape[axis] and indices.size == shape[axis] * node.attrs.get("group_size", 1)
        _require(places == values.shape or along, "the indices must be shaped like the values, or lie along the axis")
    shape[axis] = node.attrs["axis_size"]
    return list(initial) or [Info(tuple(shape), values.dtype)]


@_rule("ReplicatedAllReduce", GRAPHCORE)
def _all_reduce(node: Node, model: Model, x: Info) -> list[Info]:
    return [x]


@_rule("BatchNormalization")
@_rule("BatchNormalization", GRAPHCORE)
def _batch_norm(node: Node, model: Model, x: Info, *statistics: Info) -> list[Info]:
    _require(len(x.shape) >= 3, "needs at least three dimensions")
    if node.attrs.get("spatial", 1):
        _require(all(s.shape == x.shape[1:2] for s in statistics), "needs one value for each channel")
    return [x, *statistics[2:], *statistics[2:]]


@_rule("Dropout")
def _dropout(node: Node, model: Model, x: Info) -> list[Info]:
    return [x, Info(x.shape, BOOL)]


@_rule("CopyVarUpdate", GRAPHCORE)
def _copy_var_update(node: Node, model: Model, variable: Info, value: Info) -> list[Info]:
    _require(variable == value, "the variable and its new value must have one shape and dtype")
    return [variable]


@_rule("GroupNormalization", GRAPHCORE)
def _group_norm(node: Node, model: Model, x: Info, scale: Info, bias: Info) -> list[Info]:
    groups = node.attrs["num_groups"]
    _require(scale.shape == bias.shape == x.shape[1:2] != (), "needs a scale and a bias for each channel")
    _require(groups > 0 and x.shape[1] % groups == 0, f"the channels do not divide into {groups} groups")
    statistic = Info((x.shape[0] * groups,), _common_dtype(x, scale, bias))
    return [x, statistic, statistic]


@_rule("Subsample", GRAPHCORE)
def _subsample(node: Node, model: Model, x: Info) -> list[Info]:
    strides = node.attrs["strides"]
    _require(len(strides) == len(x.shape) and min(strides) > 0, "needs a positive stride for each axis")
    return [Info(tuple(-(-dim // stride) for dim, stride in zip(x.shape, strides)), x.dtype)]


@_rule("DynamicSlice", GRAPHCORE)
def _dynamic_slice(node: Node, model: Model, x: Info, offsets: Info, *buffer: Info) -> list[Info]:
    sizes = dict(zip(node.attrs["axes"], node.attrs["sizes"]))
    return list(buffer) or [Info(tuple(sizes.get(axis, dim) for axis, dim in enumerate(x.shape)), x.dtype)]


@_rule("IdentityLoss L1 Nll", GRAPHCORE)
def _loss(node: Node, model: Model, x: Info, *labels: Info) -> list[Info]:
    each = labels[0].shape if labels else x.shape
    return [Info(each if node.attrs["reduction"] == "None" else (), x.dtype)]


@_rule("Nms nms", GRAPHCORE)
def _nms(node: Node, model: Model, scores: Info, boxes: Info, *classes: Info) -> list[Info]:
    """Known here so that building a graph needs no compiler. A test holds it equal to the op's own."""
    ranks = (2, 3) if node.op == "Nms" and not classes else (2,)
    valid = len(scores.shape) in ranks and boxes.shape == (*scores.shape[:2], 4)
    _require(valid and all(c.shape == scores.shape for c in classes), "needs scores [B,N] and boxes [B,N,4]")
    _require(_common_dtype(scores, boxes).kind == "f", "needs float32 or float16")
    rows = (scores.shape[0], node.attrs.get("numDetections", 100 if node.op == "Nms" else 300))
    indices, kept_boxes = Info(rows, INT32), Info((*rows, 4), boxes.dtype)
    if node.op == "nms":
        return [Info((*scores.shape, 1), scores.dtype), kept_boxes, indices]
    kept_classes = Info(rows, classes[0].dtype if classes else INT32)
    return [indices, Info(rows, scores.dtype), kept_boxes, kept_classes, Info(rows[:1], INT32)]


def _custom(node: Node, model: Model, *inputs: Info) -> list[Info]:
    from ipu import custom_ops

    if custom_ops.folder_of(node.domain, node.op) is None:
        raise UnknownShape(
            f"{node}: no loaded library has the op {node.domain}.{node.op}. Call ipu.custom_ops.load(folder) first."
        )
    outputs = custom_ops.infer(node.domain, node.op, node.own_attrs, list(inputs), outputs=len(node.outputs))
    return [Info(tuple(shape), np.dtype(dtype)) for shape, dtype in outputs]
