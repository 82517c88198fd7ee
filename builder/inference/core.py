"""Finding an op's shape rule, and what the rules share. An op without one goes to ONNX's own inference."""

from __future__ import annotations

import math
from typing import Callable, List, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from ipu.builder.ir import Info, Model, Node
from ipu.builder.popart_ops import CONSTANT_INPUTS, FLOAT_ONLY, is_custom
from ipu.errors import ShapeError
from ipu.ir.dtypes import FLOAT32, from_onnx_code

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
            require(inputs[0].dtype.kind == "f", "needs float32 or float16")
        rule = _RULES.get((node.domain, node.op), _custom if is_custom(node) else by_onnx)
        return rule(node, model, *inputs)[: len(node.outputs)]
    except UnknownShape:
        raise
    except (ValueError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ShapeError(f"{node.op}: {error}; got {', '.join(map(str, inputs))}") from None


def normalize_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for {rank} dimensions")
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
    require(fits, f"{size} elements do not fill the shape {list(shape)}")
    return resolved


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ShapeError(problem)


def shape_rule(ops: str, domain: str = "") -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update({(domain, op): rule for op in ops.split()})
        return rule

    return register


def common_dtype(*inputs: Info) -> np.dtype:
    require(len({info.dtype for info in inputs}) == 1, "the dtypes differ, so cast one of them")
    return inputs[0].dtype


def constant_input(node: Node, model: Model, index: int) -> np.ndarray:
    name = node.inputs[index]
    value = model.constants.get(name, model.variables.get(name))
    if value is None:
        raise UnknownShape(f"{node}: PopART needs its input {name!r} to be a constant")
    return value


def by_onnx(node: Node, model: Model, *inputs: Info) -> list[Info]:
    require(not node.domain and onnx.defs.has(node.op), f"is not an op that is known here ({node.domain})")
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
            value = constant_input(node, model, index)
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
            require(min(shape, default=0) >= 0, f"the result would have the shape {list(shape)}")
            results.append(Info(shape, from_onnx_code(tensor.elem_type)))
        else:
            raise UnknownShape(f"{node}: the shape of {name!r} depends on the data")
    return results


def _custom(node: Node, model: Model, *inputs: Info) -> list[Info]:
    from ipu import custom_ops

    if custom_ops.folder_of(node.domain, node.op) is None:
        raise UnknownShape(
            f"{node}: no loaded library has the op {node.domain}.{node.op}. Call ipu.custom_ops.load(folder) first."
        )
    outputs = custom_ops.infer(node.domain, node.op, node.own_attrs, list(inputs), outputs=len(node.outputs))
    return [Info(tuple(shape), np.dtype(dtype)) for shape, dtype in outputs]
