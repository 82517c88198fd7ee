"""Reading ONNX of opset 11 or lower the way PopART does: fold the constants, then work out every shape."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Callable, Mapping, Sequence

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from ipu.builder.inference import infer
from ipu.builder.ir import GRAPHCORE, OPSET, Info, Model, Node
from ipu.builder.popart_ops import CONSTANT_INPUTS, FOLDED, is_custom
from ipu.errors import DataError, ShapeError
from ipu.ir.dtypes import convert, from_onnx_code


def parse(source: onnx.ModelProto | bytes | str) -> onnx.ModelProto:
    """A ModelProto from itself, its bytes or its path."""
    if isinstance(source, onnx.ModelProto):
        return source
    try:
        return onnx.load_model_from_string(source) if isinstance(source, bytes) else onnx.load(source)
    except (DecodeError, OSError) as error:
        raise DataError(
            f"{'The model' if isinstance(source, bytes) else source} is not readable ONNX: {error}"
        ) from None


def read_model(proto: onnx.ModelProto, shapes: Mapping[str, Info] | None = None) -> Model:
    """The model as written, with shapes only for its weights, constants and inputs of fixed size."""
    graph = proto.graph
    model = Model(opset=next((o.version for o in proto.opset_import if o.domain in ("", "ai.onnx")), OPSET))
    model.outputs = [output.name for output in graph.output]
    model.variables = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in map(Node.from_onnx, graph.node):
        if node.op == "Constant":
            model.constants[node.outputs[0]] = node.attrs["value"]
        else:
            model.nodes.append(node)
    model.info = {name: Info.of(array) for name, array in {**model.variables, **model.constants}.items()}
    for declared in graph.input:
        if declared.name not in model.variables:
            model.inputs.append(declared.name)
            tensor = declared.type.tensor_type
            if shapes and declared.name in shapes:
                model.info[declared.name] = shapes[declared.name]
            elif tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim):
                shape = tuple(dim.dim_value for dim in tensor.shape.dim)
                model.info[declared.name] = Info(shape, from_onnx_code(tensor.elem_type))
    return model


def load_model(source: onnx.ModelProto | bytes | str) -> Model:
    """The model with every shape known and its constants left unfolded, as the builder made it."""
    return resolve(read_model(parse(source)), fold=False)


def resolve(model: Model, *, fold: bool = True) -> Model:
    """Bring `model` to opset 11 and give every tensor its shape, in place. Returns it."""
    for name in model.inputs:
        if name not in model.info:
            raise ShapeError(f"The input {name!r} has no fixed shape. Give one with InputShapeInfo or --shape.")
    nodes, model.nodes = model.nodes, []
    old, model.opset = model.opset, OPSET
    for node in nodes:
        if (old < OPSET and not node.domain) or (node.domain, node.op) == (GRAPHCORE, "Slice"):
            node = _upgrade(node, model)
        value = _fold(node, model) if fold or node.op in ("Shape", "ConstantOfShape") else None
        if value is not None:
            model.constants[node.outputs[0]], model.info[node.outputs[0]] = value, Info.of(value)
            continue
        _narrow_constants(node, model)
        try:
            model.info.update((name, info) for name, info in zip(node.outputs, infer(node, model)) if name)
        except ShapeError as error:
            raise type(error)(str(error) if str(node) in str(error) else f"{node}: {error}") from None
        model.nodes.append(node)
    return model


def _narrow_constants(node: Node, model: Model) -> None:
    """64-bit constants that a node computes with become 32-bit. Those that only set its shape stay."""
    fixed = () if node.domain else CONSTANT_INPUTS.get(node.op, ())
    wide = [
        n for i, n in enumerate(node.inputs) if i not in fixed and n in model.info and model.info[n].dtype.itemsize > 4
    ]
    if all(name in model.constants or name in model.variables for name in wide):
        for name in wide:
            table = model.constants if name in model.constants else model.variables
            table[name] = convert(table[name], what=f"the constant {name!r}")
            model.info[name] = Info.of(table[name])


# Attributes that became inputs on the way to opset 11, with the dtypes that PopART reads them in.
_MOVED: dict[str, dict[str, Any]] = {
    "Clip": {"min": np.float32, "max": np.float32},
    "Pad": {"pads": np.int64, "value": np.float32},
    "Slice": {"starts": np.int64, "ends": np.int64, "axes": np.int64},
    "TopK": {"k": np.int64},
    "Upsample": {"scales": np.float32},
}
_DROPPED = ("broadcast", "consumed_inputs", "is_test", "output_sequence")


def _upgrade(node: Node, model: Model) -> Node:
    attrs = {key: value for key, value in node.attrs.items() if key not in _DROPPED}
    inputs = list(node.inputs)

    def constant(label: str, value: np.ndarray) -> str:
        name = f"{node.outputs[0]}/{label}"
        model.constants[name], model.info[name] = value, Info.of(value)
        return name

    moved = _MOVED.get(node.op, {}) if len(inputs) == 1 else {}
    for key, dtype in moved.items():
        if key in attrs:
            inputs.append(constant(key, np.array(attrs.pop(key), dtype, ndmin=int(key == "k"))))
        else:
            inputs.append("")
    if node.op in ("Resize", "Upsample"):
        attrs.setdefault("nearest_mode", "pytorch")  # PopART's own mode, which rounds down from asymmetric positions
        inputs.insert(1, constant("roi", np.zeros(0, np.float32)))
        return replace(node, op="Resize", inputs=inputs, attrs=attrs)
    return replace(node, inputs=inputs, attrs=attrs)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _slice(
    x: np.ndarray, starts: Sequence[int], ends: Sequence[int], axes: Any = None, steps: Any = None
) -> np.ndarray:
    key = [slice(None)] * x.ndim
    for i, (start, end) in enumerate(zip(starts, ends)):
        key[i if axes is None else axes[i]] = slice(start, end, 1 if steps is None else steps[i])
    return x[tuple(key)]


# Each takes the attributes, then the inputs. Ops that only change the shape need no entry.
_FOLDS: dict[str, Callable[..., Any]] = {
    "Add": lambda attrs, a, b: a + b,
    "Sub": lambda attrs, a, b: a - b,
    "Mul": lambda attrs, a, b: a * b,
    "Div": lambda attrs, a, b: _divide(a, b),
    "Fmod": lambda attrs, a, b: np.fmod(a, b),
    "Floor": lambda attrs, x: np.floor(x),
    "Scale": lambda attrs, x: x * attrs["scale"],
    "Concat": lambda attrs, *parts: np.concatenate(parts, attrs["axis"]),
    "Gather": lambda attrs, x, indices: np.take(x, indices, attrs.get("axis", 0)),
    "ReduceProd": lambda attrs, x: np.prod(x, tuple(attrs.get("axes", range(x.ndim)))),
    "Slice": lambda attrs, *inputs: _slice(*inputs),
    "Transpose": lambda attrs, x: np.transpose(x, attrs.get("perm")),
}


def _fold(node: Node, model: Model) -> np.ndarray | None:
    """The node's value, if PopART would compute it on the host."""
    if is_custom(node):
        return None
    if node.op == "Shape" and node.inputs[0] in model.info:
        return np.array(model.info[node.inputs[0]].shape, np.int64)
    if node.op not in FOLDED | {"ConstantOfShape"} or not all(n in model.constants for n in node.inputs if n):
        return None
    values: list[Any] = [model.constants[name] if name else None for name in node.inputs]
    shape, dtype = infer(node, model)[0]
    if node.op == "ConstantOfShape":
        return np.full(shape, node.attrs.get("value", np.zeros(1)).flat[0], dtype)
    with np.errstate(all="ignore"):
        result = _FOLDS[node.op](node.attrs, *values) if node.op in _FOLDS else values[0]
        return np.asarray(result).astype(dtype, copy=False).reshape(shape)
