"""Computing a node whose inputs are all known, in the model's own dtypes."""

from __future__ import annotations

import functools
import re
from typing import Any, Callable, Sequence

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession  # the public name may be set to ours

from ipu.compiler.importer.exact import in_numpy, runtime_is_right
from ipu.compiler.importer.reading import SourceNode
from ipu.compiler.importer.values import PLAIN_TYPES, Known, Value, check_size, fixed_shape, is_plain, type_of
from ipu.ir.dtypes import Info, onnx_code
from ipu.ir.weights import Absent, Derived, Weight

# A model may be newer than the installed ONNX Runtime, which has at least this opset. These ops, which shape
# arithmetic is made of, have not changed their results since.
_RUNTIME_OPSET = 21
_STABLE = re.compile(
    "Abs|Add|And|Cast|Ceil|Clip|Concat|Cos|CumSum|Div|Equal|Exp|Floor|Gather.*|Greater.*|Less.*|Log|MatMul|Max|Min|"
    "Mod|Mul|Neg|NonZero|Not|Or|Pad|Pow|Range|Reciprocal|Reduce(Max|Min|Prod|Sum)|Round|Sign|Sin|Slice|Split|Sqrt|"
    "Sub|Tile|Trilu|Where|Xor"
)
_SHAPE_DATA = 64  # elements; larger inputs never decide a shape
# Ops that draw random numbers, hold subgraphs, or have rules that do better than a copy.
_NEVER = re.compile("Bernoulli|Multinomial|Random.*|If|Loop|Scan|Dropout|Identity|NonMaxSuppression|Shape|Size")

# Results that share their input's memory, given the result's Info. They keep weights from being copied.
_VIEWS: dict[str, Callable[[SourceNode, Any, Info], Any]] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), lambda node, x, y: x.reshape(y.shape)),
    "Transpose": lambda node, x, y: x.transpose(node.attrs.get("perm")),
}
_REPEATS: dict[str, Callable[[SourceNode, Any, Info], Any]] = {
    "Expand": lambda node, x, y: np.broadcast_to(x, y.shape),
    "ConstantOfShape": lambda node, x, y: np.broadcast_to(node.attrs.get("value", np.float32(0)).reshape(()), y.shape),
}


def infer_outputs(node: SourceNode, inputs: Sequence[Value], opset: int) -> list[Info | None]:
    """What ONNX's own inference says of each output; None where it cannot tell, or the node is not valid."""
    proto = node.numbered()
    try:
        types = {name: type_of(value) for name, value in zip(proto.input, inputs)}
        data = {
            name: numpy_helper.from_array(value.array)
            for name, value in zip(proto.input, inputs)
            if isinstance(value, Known) and value.size <= _SHAPE_DATA and has_values(value)
        }
        schema, imports = onnx.defs.get_schema(node.op, opset, node.domain), [helper.make_opsetid("", opset)]
        found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=imports)
    except (ValueError, onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        found = {}
    return [info_of(found.get(name, onnx.TypeProto())) for name in proto.output]


def info_of(type_proto: onnx.TypeProto) -> Info | None:
    shape, dtype = fixed_shape(type_proto.tensor_type), PLAIN_TYPES.get(type_proto.tensor_type.elem_type)
    return None if shape is None or dtype is None else Info(shape, dtype)


def has_values(value: Known) -> bool:
    return getattr(value.contents, "present", True)


def _origin(weight: Weight) -> str:
    return _origin(weight.source) if isinstance(weight, Derived) else getattr(weight, "name", "")


def fold(node: SourceNode, inputs: Sequence[Value], opset: int, may_read: bool) -> list[Any] | None:
    """The outputs of a standard node, or None if it must be lowered instead.

    A view of a weight in a file stays there. Any other use of one is folded only if it `may_read` it.
    """
    arrays: dict[str, Any] = {f"x{i}": value.contents for i, value in enumerate(inputs) if isinstance(value, Known)}
    if len(arrays) < sum(map(bool, node.inputs)) or not arrays or _NEVER.fullmatch(node.op):
        return None
    if node.op == "Cast" and isinstance(arrays["x0"], Weight):  # its rule reads nothing
        return None
    if not all(map(is_plain, arrays.values())):
        return None
    opset = min(opset, _RUNTIME_OPSET) if _STABLE.fullmatch(node.op) else opset
    infos = infer_outputs(node, inputs, opset)
    given = sum(array.nbytes for array in arrays.values())
    for info in infos:
        if info is not None and info.nbytes > given:
            check_size(info.shape, info.dtype.itemsize)
    first = infos[0]
    # Without a known size, only the ops whose results cannot outgrow their inputs by much are safe to run.
    if None in infos and node.op not in ("Compress", "NonZero", "Unique", "Split", "Slice", "Squeeze"):
        return None
    if first is not None and node.op in _VIEWS:
        return [_VIEWS[node.op](node, arrays["x0"], first)] if first.size == arrays["x0"].size else None
    absent = [x for x in arrays.values() if isinstance(x, Weight) and not x.present]
    if absent:  # its results have no values either, and the graph is the one that values would give
        known = [info for info in infos if info is not None]
        if len(known) < len(infos) or (node.op in _REPEATS and known[0].size > absent[0].size):
            return None
        return [Absent(info, _origin(absent[0])) for info in known]
    if not may_read and any(isinstance(x, Weight) for x in arrays.values()):
        return None
    arrays = {name: np.asarray(x) for name, x in arrays.items()}
    if first is not None and node.op in _REPEATS:
        return [_REPEATS[node.op](node, arrays["x0"], first)]
    if first is not None and (exact := in_numpy(node, arrays)) is not None:
        return [np.asarray(exact).astype(first.dtype, copy=False).reshape(first.shape)]
    if not runtime_is_right(node, arrays):
        return None
    session = _session(node.numbered().SerializeToString(), tuple((k, v.dtype) for k, v in arrays.items()), opset)
    try:
        return session and session.run(None, {name: np.asarray(x, order="C") for name, x in arrays.items()})
    except Exception:  # ONNX Runtime's errors share no base. The op's rule will say what is wrong.
        return None


@functools.lru_cache(maxsize=256)
def _session(node: bytes, inputs: tuple[tuple[str, np.dtype], ...], opset: int) -> Any:
    """A session for one node on inputs of any shape, or None if ONNX Runtime has no kernel for it."""
    proto = onnx.NodeProto.FromString(node)
    declared = [helper.make_tensor_value_info(name, onnx_code(dtype), None) for name, dtype in inputs]
    graph = helper.make_graph([proto], "fold", declared, [onnx.ValueInfoProto(name=name) for name in proto.output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.enable_cpu_mem_arena = 1, 4, False
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception:
        return None
