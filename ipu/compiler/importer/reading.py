"""Reading an ONNX file with its external weights, and putting its nodes in running order."""

from __future__ import annotations

import heapq
import os
from pathlib import Path
from typing import Iterable, Iterator, Sequence, Union

import onnx
from google.protobuf.message import DecodeError

from ipu.errors import DataError
from ipu.files import PathLike

Source = Union[PathLike, onnx.ModelProto]

OLDEST_OPSET = 7
NEWEST_OPSET = max(29, onnx.defs.onnx_opset_version())
_MAX_FILE_BYTES = 2**31  # protobuf's limit
# What people pass by mistake, by the bytes it starts with.
_OTHER_FILES = {
    b"version https://git-lfs": "It is a Git LFS pointer: run `git lfs pull`.",
    b"PK\x03\x04": "It is a zip archive, such as a PyTorch checkpoint: export the model with torch.onnx.export.",
}


def name_of(source: Source) -> str:
    return "The model" if isinstance(source, onnx.ModelProto) else os.fspath(source)


def read_model(source: Source) -> onnx.ModelProto:
    """The model with all its weights in memory. A ModelProto is returned itself, unchanged."""
    name = name_of(source)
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
    for tensor in _tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            if isinstance(source, onnx.ModelProto):
                raise DataError(f"The weight {tensor.name!r} is in an external file. Pass the model's path instead.")
            _load_external(tensor, Path(source))
    return model


def _unchanged(node: onnx.NodeProto, opset: int) -> bool:
    """Whether an op of an older opset is the same in the oldest one supported."""
    try:
        return onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version <= opset
    except onnx.defs.SchemaError:
        return bool(node.domain)


def opset_of(imports: Iterable[onnx.OperatorSetIdProto], default: int = NEWEST_OPSET) -> int:
    return next((entry.version for entry in imports if entry.domain in ("", "ai.onnx")), default)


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


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    for node in all_nodes(model):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        yield from (tensor for graph in subgraphs(node) for tensor in graph.initializer)


def _load_external(tensor: onnx.TensorProto, model: Path) -> None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset, length = entries.get("location", ""), entries.get("offset", "0"), entries.get("length", "0")
    where = f"{model} keeps the weight {tensor.name!r} in {location!r}"
    if "\0" in location or not offset.isdecimal() or not length.isdecimal():
        raise DataError(f"{where}, at an offset {offset!r} and a length {length!r} that cannot be read.")
    path = Path(os.path.realpath(model.parent / location))
    # Hugging Face's cache links the model and its weights into one other folder, which counts as the model's.
    if not {model.parent.resolve(), model.resolve().parent} & set(path.parents):
        raise DataError(f"{where}, which is outside the model's folder. Save the model with its weights beside it.")
    if not path.is_file():
        raise DataError(f"{where}, which is missing. Copy that file beside the model.")
    size, end = path.stat().st_size, int(offset) + int(length)
    if size < end:
        raise DataError(f"{where}, which is cut short: it has {size:,} bytes and needs {end:,}.")
    with path.open("rb") as file:
        file.seek(int(offset))
        tensor.raw_data = file.read(int(length) if "length" in entries else -1)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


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
