"""ONNX in and out, as PopART's builder writes it: IR version 4, with the variables listed among the inputs."""

from __future__ import annotations

from collections import ChainMap
from typing import Any, Callable, Iterable, Mapping, MutableMapping, Tuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from ipu.errors import CompileError, DataError
from ipu.ir import metadata
from ipu.ir.dtypes import Info, from_onnx_code, onnx_code
from ipu.ir.graph import OPSET, UNKNOWN, Graph, Module, Node, Value
from ipu.ir.weight_files import WeightsFile
from ipu.ir.weights import InFile, InMemory, Weight

MAX_MODEL_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the nodes
Places = Mapping[Weight, Tuple[str, int]]  # the file and the offset of each weight that is external data
Opener = Callable[[onnx.TensorProto, str], WeightsFile]  # a tensor and its location, to that file


def to_onnx(module: Module, places: Places | None = None) -> onnx.ModelProto:
    """The module's one entry point. Its names must be unique."""
    places = places or {}
    total = sum(value.weight.stored.nbytes for value in module.weights() if value.weight not in places)
    if total > MAX_MODEL_BYTES:
        raise CompileError(
            f"The weights take {total / 2**20:,.0f} MiB, and one ONNX file holds at most "
            f"{MAX_MODEL_BYTES / 2**20:,.0f} MiB. `ipu.compile` keeps them as external data."
        )
    proto = onnx.ModelProto(ir_version=4, producer_name="ipu-deploy")
    proto.opset_import.add(domain="", version=module.opset)
    for domain in sorted({node.domain for node in module.graph.walk()} - {""}):
        proto.opset_import.add(domain=domain, version=1)
    _write_graph(module.graph, proto.graph, places, set())
    for key, text in metadata.of(module).items():
        proto.metadata_props.add(key=key, value=text)
    for value in module.variables:
        proto.graph.input.append(value.weight.stored.info.to_onnx(value.name))
        write_tensor(value.weight.stored, proto.graph.initializer.add(name=value.name), places.get(value.weight))
    return proto


def _declaration(value: Value) -> onnx.ValueInfoProto:
    return onnx.ValueInfoProto(name=value.name) if value.info is UNKNOWN else value.info.to_onnx(value.name)


def _write_graph(graph: Graph, proto: onnx.GraphProto, places: Places, outer: set[Value]) -> None:
    proto.name = graph.name
    proto.input.extend(map(_declaration, graph.inputs))
    proto.output.extend(map(_declaration, graph.outputs))
    constants = [value for value in graph.own_constants() if value not in outer]
    for value in constants:
        attribute = proto.node.add(op_type="Constant", output=[value.name]).attribute
        write_tensor(
            value.weight, attribute.add(name="value", type=onnx.AttributeProto.TENSOR).t, places.get(value.weight)
        )
    visible = outer.union(constants)
    for node in graph.nodes:
        inputs, outputs = ([value.name for value in values] for values in (node.inputs, node.outputs))
        proto.node.append(node_proto(node.op, inputs, outputs, node.attrs, node.domain, node.name))
        for key, body in sorted(node.bodies.items()):
            _write_graph(
                body, proto.node[-1].attribute.add(name=key, type=onnx.AttributeProto.GRAPH).g, places, visible
            )


def node_proto(
    op: str, inputs: Iterable[str], outputs: Iterable[str], attrs: Mapping[str, Any], domain: str = "", name: str = ""
) -> onnx.NodeProto:
    proto = onnx.NodeProto(op_type=op, input=inputs, output=outputs, name=name, domain=domain or None)
    for key, value in sorted(attrs.items()):
        if isinstance(value, (list, tuple)) and not value:
            proto.attribute.add(name=key, type=onnx.AttributeProto.INTS)
        else:
            value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            proto.attribute.append(helper.make_attribute(key, value))
    return proto


def write_tensor(weight: Weight, tensor: onnx.TensorProto, place: tuple[str, int] | None = None) -> None:
    """Fill a TensorProto in place, which saves the copy that appending a finished one makes."""
    tensor.data_type = onnx_code(weight.dtype)
    tensor.dims.extend(weight.shape)
    if place is None:
        tensor.raw_data = weight.read().tobytes()
    else:
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in zip(("location", "offset", "length"), (*place, weight.nbytes)):
            tensor.external_data.add(key=key, value=str(value))


def parse(source: onnx.ModelProto | bytes | str) -> onnx.ModelProto:
    """A ModelProto from itself, its bytes or its path. External data is not read."""
    if isinstance(source, onnx.ModelProto):
        return source
    try:
        if isinstance(source, bytes):
            return onnx.load_model_from_string(source)
        return onnx.load(source, load_external_data=False)
    except (DecodeError, OSError) as error:
        name = "The model" if isinstance(source, bytes) else source
        raise DataError(f"{name} is not readable ONNX: {error}") from None


def opset_of(imports: Iterable[onnx.OperatorSetIdProto], default: int = OPSET) -> int:
    return next((entry.version for entry in imports if entry.domain in ("", "ai.onnx")), default)


def from_onnx(proto: onnx.ModelProto, opener: Opener) -> Module:
    """The model as written, with types only for its weights and for inputs of a fixed size."""
    module = Module({}, opset=opset_of(proto.opset_import))
    module.metadata = {entry.key: entry.value for entry in proto.metadata_props}
    module.entries["default"] = _read_graph(proto.graph, ChainMap(), module, opener)
    return module


def _read_graph(proto: onnx.GraphProto, scope: ChainMap[str, Value], module: Module, opener: Opener) -> Graph:
    graph, own = Graph(proto.name), scope.maps[0]
    for tensor in proto.initializer:
        own[tensor.name] = Value.holding(tensor.name, read_tensor(tensor, opener), is_variable=True)
        module.variables.append(own[tensor.name])
    for declared in proto.input:
        if declared.name not in own:
            own[declared.name] = Value(declared.name, declared_info(declared.type) or UNKNOWN)
            graph.inputs.append(own[declared.name])
    for node in proto.node:
        if node.op_type == "Constant" and node.domain in ("", "ai.onnx"):
            tensor = next((item.t for item in node.attribute if item.name == "value"), None)
            if tensor is None:
                raise DataError(f"The Constant {node.output[0]!r} has no dense `value`")
            own[node.output[0]] = Value.holding(node.output[0], read_tensor(tensor, opener))
            graph.constants.append(own[node.output[0]])
            continue
        nested = (item for item in node.attribute if item.type == onnx.AttributeProto.GRAPH)
        bodies = {item.name: _read_graph(item.g, scope.new_child(), module, opener) for item in nested}
        if node.op_type == "If":
            bind_by_name(bodies.values(), scope)
        inputs, outputs = [_find(scope, name) for name in node.input], [Value(name) for name in node.output]
        own.update(zip(node.output, outputs))
        domain = "" if node.domain == "ai.onnx" else node.domain
        attrs = {key: value for key, value in attributes(node).items() if key not in bodies}
        graph.nodes.append(Node(node.op_type, inputs, outputs, attrs, domain, node.name, bodies))
    graph.outputs = [_find(scope, value.name) for value in proto.output]
    results = set(graph.outputs)
    unread = (node for node in graph.nodes if not any(value.uses or value in results for value in node.outputs))
    graph.effects = [node.outputs[0] for node in unread]
    return graph


def bind_by_name(branches: Iterable[Graph], scope: MutableMapping[str, Value]) -> None:
    """To PopART, an input of an If's branch is the outer tensor of that name."""
    for branch in branches:
        branch.substitute({value: _find(scope, value.name) for value in branch.inputs})
        branch.inputs = []


def _find(scope: Mapping[str, Value], name: str) -> Value:
    try:
        return scope[name] if name else Value("")
    except KeyError:
        raise DataError(f"The tensor {name!r} is used, but no earlier node, input or weight gives it") from None


def attributes(proto: onnx.NodeProto) -> dict[str, Any]:
    return {item.name: _plain(helper.get_attribute_value(item)) for item in proto.attribute}


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value


def declared_info(declared: onnx.TypeProto) -> Info | None:
    """None unless it is a tensor with every size fixed."""
    tensor = declared.tensor_type
    fixed = all(dim.HasField("dim_value") for dim in tensor.shape.dim)
    if not (tensor.elem_type and tensor.HasField("shape") and fixed):
        return None
    return Info(tuple(dim.dim_value for dim in tensor.shape.dim), from_onnx_code(tensor.elem_type))


def is_external(tensor: onnx.TensorProto) -> bool:
    return tensor.data_location == onnx.TensorProto.EXTERNAL


def external_range(tensor: onnx.TensorProto, opener: Opener, model: str = "The model") -> InFile:
    """The bytes of external data. Without a length, they reach to the end of the file."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset, length = entries.get("location", ""), entries.get("offset", "0"), entries.get("length", "0")
    where = f"{model} keeps the weight {tensor.name!r} in {location!r}"
    if "\0" in location or not offset.isdecimal() or not length.isdecimal():
        raise DataError(f"{where}, at an offset {offset!r} and a length {length!r} that cannot be read.")
    file, end = opener(tensor, location), int(offset) + int(length)
    if file.size < end:
        raise DataError(f"{where}, which is cut short: it has {file.size:,} bytes and needs {end:,}.")
    count = int(length) if "length" in entries else file.size - end
    return InFile(file, int(offset), Info((count,), np.dtype(np.uint8)))


def read_tensor(tensor: onnx.TensorProto, opener: Opener) -> Weight:
    if not is_external(tensor):
        return InMemory(numpy_helper.to_array(tensor))
    stored, info = external_range(tensor, opener), Info(tuple(tensor.dims), from_onnx_code(tensor.data_type))
    if stored.size != info.nbytes or min(info.shape, default=0) < 0:
        raise DataError(
            f"The weight {tensor.name!r} is {info}, but {stored.file.path} has {stored.size:,} bytes for it instead "
            f"of {info.nbytes:,}. The file is cut short, or belongs to another model."
        )
    return InFile(stored.file, stored.offset, info)
