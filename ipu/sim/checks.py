"""The ops, versions and types that PopART refuses. Each check reports every offender at once."""

from __future__ import annotations

from typing import Iterable, Iterator, Mapping

import numpy as np

from ipu.builder.ir import GRAPHCORE, Model, Node
from ipu.builder.popart_ops import CONSTANT_INPUTS, ONNX_OPS, is_custom
from ipu.sim.errors import NotSimulated, require
from ipu.sim.options import Patterns, SessionOptions
from ipu.sim.spatial_ops import POSITIONS, ROUNDINGS
from ipu.sim.translate import simulates

_DEVICE_TYPES = {
    np.dtype(name) for name in ["float32", "float16", "bool", "int8", "int16", "int32", "uint8", "uint16", "uint32"]
}
# The opsets at which PopART has no class for the op's version of that opset.
_WRONG_VERSION = {"Less": (6,), "PRelu": (6, 7, 8), "RNN": (6,), "Upsample": (6, 7, 8, 10, 11)}
# PopLibs has no vertex of these ops for integers narrower than this many bytes (lib/popops/codelets).
_NARROWEST = {
    **dict.fromkeys(["Abs", "Add", "Div", "Greater", "Less", "Mul", "Neg", "Sign", "Sub", "TopK", "Where"], 4),
    "Equal": 2,
}
_RECURRENT = {"activation_alpha": (), "activation_beta": (), "clip": (), "direction": ("forward",)}
# Attributes of which PopART takes only some values, or none.
_ATTRIBUTES: dict[str, Mapping[str, tuple]] = {
    "GRU": {**_RECURRENT, "activations": ()},
    "LSTM": {**_RECURRENT, "input_forget": (0,)},
    "RNN": _RECURRENT,
    "Resize": {
        "exclude_outside": (0,),
        "mode": ("nearest", "linear", "cubic"),
        "nearest_mode": tuple(ROUNDINGS),
        "coordinate_transformation_mode": tuple(POSITIONS),
    },
    **{op: {"seed": ()} for op in ONNX_OPS if op.startswith("Random")},
}


def check_opset(version: int) -> None:
    require(
        6 <= version <= 11, f"PopART has ai.onnx opsets 6 to 11, not {version}. `ipu compile` lowers a model to 11."
    )


def _refuse(problems: Iterable[str]) -> None:
    listed = list(problems)
    require(not listed, "\n".join(listed))


def check_ops(model: Model, options: SessionOptions) -> None:
    """Before shapes are known: does PopART have a class for every op?"""
    from ipu import custom_ops

    check_opset(model.opset)

    def has_class(node: Node) -> bool:
        if is_custom(node):
            ours = node.domain == GRAPHCORE and node.op in ("nms", "Nms")
            return ours or custom_ops.folder_of(node.domain, node.op) is not None
        wrong_version = options.strictOpVersions and model.opset in _WRONG_VERSION.get(node.op, ())
        return bool(node.domain) or (node.op in ONNX_OPS and not wrong_version)

    _refuse(
        f"No class for {node.domain or 'ai.onnx'}.{node.op} at opset {1 if node.domain else model.opset} ({node}). "
        + ("Load it with ipu.custom_ops.load(folder)." if node.domain else "`ipu compile` may be able to lower it.")
        for node in model.nodes
        if not has_class(node)
    )
    missing = sorted({node.op for node in model.nodes if not is_custom(node) and not simulates(node)})
    if missing:
        raise NotSimulated(f"PopART has these ops, but the simulator does not: {', '.join(missing)}")


def _limits(node: Node, model: Model, patterns: Patterns) -> Iterator[str]:
    attrs = node.attrs
    for index in CONSTANT_INPUTS.get(node.op, ()):
        if node.inputs[index:] and node.inputs[index] and node.inputs[index] not in model.constants:
            yield f"its input {node.inputs[index]!r} must be a constant"
            return
    if node.op == "Slice" and node.inputs[4:] and node.inputs[4]:
        steps = model.constants[node.inputs[4]]
        if np.any(abs(steps) != 1) and not patterns.isPatternEnabled("Slice2SliceSubsample"):
            yield f"the steps {steps.tolist()} must be 1 or -1, unless the Slice2SliceSubsample pattern is enabled"
    for name in node.inputs[{"Clip": 1, "Pad": 2}.get(node.op, len(node.inputs)) :]:
        if name and model.info[name].dtype != np.float32:
            yield f"its input {name!r} must be float32, whatever the tensor's dtype"
    if node.op == "ConvTranspose" and set(attrs.get("dilations", [1])) != {1}:
        yield "dilations must be 1"
    if node.op == "MaxPool" and (set(attrs.get("dilations", [1])) != {1} or attrs.get("storage_order")):
        yield "dilations must be 1 and storage_order 0"
    if node.op == "AveragePool" and attrs.get("count_include_pad"):
        yield "count_include_pad is not supported; pad the input first"
    for name, allowed in _ATTRIBUTES.get(node.op, {}).items():
        if name in attrs and attrs[name] not in allowed:
            yield f"{name} must be left out{''.join(f' or {value!r}' for value in allowed)}, not {attrs[name]!r}"
    if node.op == "LSTM" and any(node.inputs[7:]):
        yield "peepholes are not supported"
    if node.op in ("LSTM", "RNN"):
        names = [name.lower() for name in attrs.get("activations", [])]
        if not set(names) <= {"relu", "sigmoid", "tanh"} or len(names) > (3 if node.op == "LSTM" else 1):
            yield f"the activations {names} must be Relu, Sigmoid or Tanh, and no more than one direction takes"
        elif names[2:] not in ([], names[1:2]):
            yield "the second and third activations must be the same"
    if node.op == "RoiAlign" and attrs.get("sampling_ratio", 1) < 1:
        yield "sampling_ratio must be 1 or more; bF.roi_align has the adaptive form"


def check_limits(model: Model, patterns: Patterns) -> None:
    """Once constants are folded: is every op within what PopART's version of it can do?"""
    _refuse(f"{n}: {problem}" for n in model.nodes if not n.domain for problem in _limits(n, model, patterns))


def check_device_types(model: Model) -> None:
    """At lowering, as in PopART: has every tensor that is left a Poplar type?"""
    tensors = [*model.inputs, *(name for node in model.nodes for name in node.outputs if name)]
    _refuse(
        f"The tensor {name!r} is {model.info[name].dtype}, for which Poplar has no type. Use 32 bits or fewer."
        for name in tensors
        if model.info[name].dtype not in _DEVICE_TYPES
    )
    _refuse(
        f"{node}: PopLibs does not have this op for {dtype}. Cast to int32 first."
        for node in model.nodes
        if not node.domain and node.op in _NARROWEST
        for dtype in [model.info[node.inputs[node.op == "Where"]].dtype]
        if dtype.kind in "iu" and dtype.itemsize < _NARROWEST[node.op]
    )
