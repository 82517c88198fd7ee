"""Reading an ONNX file and finding its external weights, and putting its nodes in running order."""

from __future__ import annotations

import functools
import heapq
import os
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, NamedTuple, Sequence, Union

import onnx
from google.protobuf.message import DecodeError

from ipu.compiler.planning.execution import ENTRY
from ipu.errors import DataError
from ipu.files import PathLike
from ipu.ir import serde
from ipu.ir.metadata import GROUP_TYPE
from ipu.ir.weight_files import WeightsFile
from ipu.ir.weights import Weight

Source = Union[PathLike, onnx.ModelProto]

OLDEST_OPSET = 7
NEWEST_OPSET = max(29, onnx.defs.onnx_opset_version())
_MAX_FILE_BYTES = 2**31  # protobuf's limit
LAZY_BYTES = 4096  # smaller external data is read at once
_LAZY_TYPES = {
    getattr(onnx.TensorProto, name)
    for name in ("FLOAT", "FLOAT16", "DOUBLE", "INT8", "UINT8", "INT16", "INT32", "INT64")
}
# What people pass by mistake, by the bytes it starts with.
_OTHER_FILES = {
    b"version https://git-lfs": "It is a Git LFS pointer: run `git lfs pull`.",
    b"PK\x03\x04": "It is a zip archive, such as a PyTorch checkpoint: export the model with torch.onnx.export.",
}


class Original(NamedTuple):
    """A model as it came. `weights` stand for those initializers of its graph whose bytes it does not hold."""

    proto: onnx.ModelProto
    name: str
    weights: Mapping[str, Weight] = {}


class SourceNode(NamedTuple):
    """A node of the original. An input of "" is left out."""

    op: str
    domain: str
    name: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attrs: dict[str, Any]
    settings: dict[str, Any]  # the attributes that tell PopART where and how to run it

    @classmethod
    def of(cls, proto: onnx.NodeProto, name: str) -> SourceNode:
        attrs, domain = serde.attributes(proto), "" if proto.domain == "ai.onnx" else proto.domain
        settings = {key: attrs.pop(key) for key in list(attrs) if key.startswith("__")}
        settings.pop(ENTRY, None)  # it numbers the entry points of the program that the node was compiled into
        return cls(proto.op_type, domain, name, list(proto.input), list(proto.output), attrs, settings)

    def numbered(self) -> onnx.NodeProto:
        """The node with inputs x0, x1... and outputs y0, y1..."""
        inputs = [name and f"x{index}" for index, name in enumerate(self.inputs)]
        return serde.node_proto(self.op, inputs, [f"y{index}" for index in range(len(self.outputs))], self.attrs)


def read_model(source: Source) -> Original:
    """Large external weights are left in their files, which stay open. A ModelProto is not changed."""
    name = "The model" if isinstance(source, onnx.ModelProto) else os.fspath(source)
    model = source if isinstance(source, onnx.ModelProto) else _parse(Path(source))
    if not model.graph.output or not model.opset_import:
        raise DataError(f"{name} is not a whole ONNX model: it has no outputs or no opset. It may be cut short.")
    if not all(isinstance(text, str) for text in _names(model)):  # protobuf gives bytes for what is not UTF-8
        raise DataError(f"{name} is damaged: a name in it is not text. Export or download it again.")
    opset = opset_of(model.opset_import)
    if opset > NEWEST_OPSET or (opset < OLDEST_OPSET and not all(_unchanged(n, opset) for n in model.graph.node)):
        raise DataError(
            f"{name} uses opset {opset}, and opsets {OLDEST_OPSET} to {NEWEST_OPSET} are supported. "
            "Export it again with one of those, or use onnx.version_converter."
        )
    for entry in model.metadata_props:
        if entry.key.startswith(f"{GROUP_TYPE}/") and entry.value != "0":
            raise DataError(
                f"{name} has PopART's settings for {entry.key.partition('/')[2]!r} to differ between replicas, which "
                "an import would lose. Give the bundle that it came from, or the model before it was divided."
            )
    opener, weights = functools.partial(_open_beside, source, functools.lru_cache(maxsize=None)(WeightsFile)), {}
    for index, tensor in enumerate(all_tensors(model)):
        if serde.is_external(tensor):
            stored = serde.external_range(tensor, opener, name)
            if index < len(model.graph.initializer) and tensor.data_type in _LAZY_TYPES and stored.size > LAZY_BYTES:
                weights[tensor.name] = serde.read_tensor(tensor, opener)
            else:
                embed(tensor, stored)
    return Original(model, name, weights)


def embed(tensor: onnx.TensorProto, weight: Weight) -> None:
    """Give a tensor of external data these bytes as its own."""
    tensor.raw_data = weight.read().tobytes()
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _unchanged(node: onnx.NodeProto, opset: int) -> bool:
    """Whether an op of an older opset is the same in the oldest one supported."""
    try:
        return onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version <= opset
    except onnx.defs.SchemaError:
        return bool(node.domain)


def opset_of(imports: Iterable[onnx.OperatorSetIdProto], default: int = NEWEST_OPSET) -> int:
    return serde.opset_of(imports, default)


def _parse(path: Path) -> onnx.ModelProto:
    if not path.is_file():
        raise DataError(f"{path} is {'a folder' if path.is_dir() else 'missing'}. Name an .onnx file.")
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise DataError(f"{path} is not an ONNX model: one holds at most 2 GiB, with further weights beside it.")
    content = path.read_bytes()
    try:
        return onnx.ModelProto.FromString(content)
    except DecodeError:
        hints = (hint for start, hint in _OTHER_FILES.items() if content.startswith(start))
        hint = next(hints, "Export or download it again.")
        raise DataError(f"{path} is not an ONNX model, or is cut short ({len(content):,} bytes). {hint}") from None


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """The nodes of the graph, of the functions, and of every subgraph in either."""
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    while nodes:
        node = nodes.pop()
        nodes += (inner for graph in subgraphs(node) for inner in graph.node)
        yield node


def _names(model: onnx.ModelProto) -> Iterator[str]:
    yield from (value.name for value in (*model.graph.input, *model.graph.output, *model.graph.initializer))
    for node in all_nodes(model):
        yield from (node.name, node.domain, node.op_type, *node.input, *node.output)
        yield from (attribute.name for attribute in node.attribute)


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    for node in all_nodes(model):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        yield from (tensor for graph in subgraphs(node) for tensor in graph.initializer)


def _open_beside(source: Source, open_file: Any, tensor: onnx.TensorProto, location: str) -> WeightsFile:
    if isinstance(source, onnx.ModelProto):
        raise DataError(f"The weight {tensor.name!r} is in an external file. Pass the model's path instead.")
    model = Path(source)
    where, path = (
        f"{model} keeps the weight {tensor.name!r} in {location!r}",
        Path(os.path.realpath(model.parent / location)),
    )
    # Hugging Face's cache links the model and its weights into one other folder, which counts as the model's.
    if not {model.parent.resolve(), model.resolve().parent} & set(path.parents):
        raise DataError(f"{where}, which is outside the model's folder. Save the model with its weights beside it.")
    if not path.is_file():
        raise DataError(f"{where}, which is missing. Copy that file beside the model.")
    return open_file(path)


def reads(node: onnx.NodeProto) -> set[str]:
    """The names a node reads, with those that its subgraphs take from outside."""
    names = set(node.input)
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        names |= {value.name for value in graph.output}.union(*map(reads, graph.node)) - own
    return names - {""}


def running_order(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """The nodes that `outputs` need, each after its inputs, and otherwise in the file's order."""
    producer: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producer.setdefault(name, index) != index:
                raise DataError(f"two nodes write the tensor {name!r}")
    waits: dict[int, set[int]] = {}
    users: dict[int, list[int]] = {}
    stack = [producer[name] for name in outputs if name in producer]
    while stack:
        index = stack.pop()
        if index not in waits:
            waits[index] = {producer[name] for name in reads(nodes[index]) if name in producer}
            stack += waits[index]
            for earlier in waits[index]:
                users.setdefault(earlier, []).append(index)
    ready, order = sorted(index for index in waits if not waits[index]), []
    while ready:
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for user in users.get(index, ()):
            waits[user].remove(index)
            if not waits[user]:
                heapq.heappush(ready, user)
    if len(order) < len(waits):
        cycle = (nodes[index].name or nodes[index].output[0] for index in _cycle(waits)[:10])
        raise DataError(f"the graph has a cycle, through the nodes {', '.join(map(repr, cycle))}")
    return order


def _cycle(waits: dict[int, set[int]]) -> list[int]:
    path: dict[int, int] = {}
    index = next(index for index in waits if waits[index])
    while index not in path:
        path[index] = len(path)
        index = min(waits[index])
    return list(path)[path[index] :][::-1]
