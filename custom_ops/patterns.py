"""The PopART patterns of loaded libraries, and whether one would change a model."""

from __future__ import annotations

import ctypes
import re
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

import onnx.defs

from ipu.custom_ops import library, native
from ipu.custom_ops.host_op import Instance, c_array
from ipu.ir.graph import Graph, Node, Value

_COMPUTED, _CONSTANT, _STREAM, _VARIABLE = range(4)  # popart::TensorType


class Pattern(NamedTuple):
    name: str
    by_default: bool
    mandatory: bool
    library: Path


def loaded() -> list[Pattern]:
    return [Pattern(*found, path) for path in library.with_patterns() for found in native.registered_patterns(path)]


def objection(pattern: Pattern, graph: Graph, updates: Sequence[Node], opset: int) -> str | None:
    """Where and how the pattern would change the graph, if it would. `updates` are the optimizer's nodes."""
    nodes = [*graph.walk(), *updates]
    instances = [_instance(node, pattern.library) for node in nodes]
    handles = c_array(ctypes.c_void_p, [instance and instance.handle for instance in instances])
    model = "\n".join(_describe(nodes, opset)).encode()
    host = native.open_host_library(pattern.library)
    if host.ipu_host_try_pattern(pattern.name.encode(), model, handles, bool(updates)) is not None:
        return None
    return host.ipu_host_error().decode(errors="replace")


def _instance(node: Node, home: Path) -> Instance | None:
    if not library.has(node.domain, node.op) or library.host_library(node.domain, node.op) != home:
        return None
    return Instance(node.domain, node.op, node.own_attrs, [value.info for value in node.inputs])


def _word(name: str) -> str:
    return re.sub(r"\s", "_", name) or "-"


def _kind(value: Value) -> int:
    return _COMPUTED if value.producer else _VARIABLE if value.is_variable else _CONSTANT if value.weight else _STREAM


def _describe(nodes: Sequence[Node], opset: int) -> Iterator[str]:
    """The lines that host/lib/patterns.cpp reads."""
    for value in dict.fromkeys(value for node in nodes for value in (*node.inputs, *node.outputs) if value):
        yield " ".join(map(str, ["tensor", _word(value.name), _kind(value), value.info.dtype, *value.info.shape]))
    for node in nodes:
        version = 1 if node.domain else onnx.defs.get_schema(node.op, opset).since_version
        head = ["op", _word(node.label), node.domain or "ai.onnx", node.op, version, len(node.inputs)]
        yield " ".join([*map(str, head), *(_word(value.name) for value in (*node.inputs, *node.outputs))])
