"""Applies the PopART patterns of loaded libraries to a copy of a graph, and says what they changed."""

from __future__ import annotations

import ctypes
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Container, Iterator, NamedTuple, Sequence

import numpy as np
import onnx.defs

from ipu.custom_ops import library, native
from ipu.custom_ops.host_op import Instance, c_array
from ipu.errors import CompileError
from ipu.ir.dtypes import Info
from ipu.ir.graph import OPSET, Node, Value

_COMPUTED, _CONSTANT, _STREAM, _VARIABLE = range(4)  # popart::TensorType
NORMAL, OUTER = range(2)  # popart::ExecutionContext
_Contents = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
_Report = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p)


class Pattern(NamedTuple):
    name: str
    by_default: bool
    mandatory: bool
    library: Path


class Edited(NamedTuple):
    """An op as the patterns left it. `node` is what it was, unless they made it."""

    node: Node | None
    type: str
    built_in: bool
    context: int
    parameters: list[float]
    inputs: list[Value]
    outputs: list[Value]


@dataclass
class Changes:
    erased: list[Node] = field(default_factory=list)
    edited: list[Edited] = field(default_factory=list)
    variables: list[Value] = field(default_factory=list)


def loaded() -> list[Pattern]:
    return [Pattern(*found, path) for path in library.with_patterns() for found in native.registered_patterns(path)]


def apply(
    patterns: Sequence[Pattern], nodes: Sequence[Node], updates: Sequence[Node], fixed: Container[str]
) -> Changes:
    """What some patterns of one library do. `updates` are the optimizer's nodes; `fixed` names the anchors and loss."""
    home, everything, changes = patterns[0].library, [*nodes, *updates], Changes()
    # The model's own come last, since an update reads a twin of its weight.
    values = {value.name: value for node in (*updates, *nodes) for value in (*node.inputs, *node.outputs) if value}
    lines = [
        *(f"pattern {_quoted(pattern.name)}" for pattern in patterns),
        *(_tensor_line(value, value.name in fixed) for value in values.values()),
        *(_op_line(node, index >= len(nodes)) for index, node in enumerate(everything)),
    ]
    lent: dict[bytes, np.ndarray] = {}
    reports: list[dict[str, Any]] = []
    failures: list[BaseException] = []  # none can pass through C++

    @_Contents
    def contents(name: bytes) -> int | None:
        try:
            if name not in lent:
                lent[name] = np.array(values[name.decode()].weight.read(), order="C")
            return lent[name].ctypes.data
        except BaseException as error:
            failures.append(error)
            return None

    @_Report
    def report(line: bytes, address: int | None) -> None:
        try:
            change = json.loads(line, strict=False)
            if "weight" not in change:
                reports.append(change)
                return
            array = np.empty(*_info(change))
            ctypes.memmove(array.ctypes.data, address or 0, array.nbytes)
            values[change["weight"]] = value = Value.holding(change["weight"], array, bool(change["variable"]))
            changes.variables += [value] * value.is_variable
        except BaseException as error:
            failures.append(error)

    instances = [_instance(node, home) for node in everything]
    handles = c_array(ctypes.c_void_p, [instance and instance.handle for instance in instances])
    host = native.open_host_library(home)
    reply = host.ipu_host_apply_patterns("\n".join(lines).encode(), handles, bool(updates), contents, report)
    if failures:
        raise failures[0]
    if reply is None:
        raise CompileError(f"While patterns were applied: {host.ipu_host_error().decode(errors='replace')}.")
    for change in reports:
        if "erased" in change:
            changes.erased.append(everything[change["erased"]])
            continue
        node = everything[change["id"]] if change["id"] < len(everything) else None
        facts = change["type"], bool(change["built_in"]), change["context"], list(map(float, change["parameters"]))
        inputs, outputs = (list(_connected(change[side], values)) for side in ("inputs", "outputs"))
        changes.edited.append(Edited(node, *facts, inputs, outputs))
    return changes


def _info(described: dict[str, Any]) -> Info:
    return Info(tuple(described["shape"]), np.dtype(described["dtype"]))


def _connected(tensors: Sequence[dict[str, Any]], values: dict[str, Value]) -> Iterator[Value]:
    by_index = {tensor["index"]: tensor for tensor in tensors}
    for tensor in map(by_index.get, range(max(by_index, default=-1) + 1)):
        if tensor and not tensor["dtype"]:
            raise CompileError(f"A pattern made the tensor {tensor['name']!r}, and did not call setup() on its op.")
        yield values.setdefault(tensor["name"], Value(tensor["name"], _info(tensor))) if tensor else Value("")


def _instance(node: Node, home: Path) -> Instance | None:
    if not library.has(node.domain, node.op) or library.host_library(node.domain, node.op) != home:
        return None
    return Instance(node.domain, node.op, node.own_attrs, [value.info for value in node.inputs])


def _quoted(name: str) -> str:
    """As std::quoted reads it."""
    return '"' + name.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _tensor_line(value: Value, is_fixed: bool) -> str:
    held = _VARIABLE if value.is_variable else _CONSTANT if value.is_constant else _STREAM
    kind = _COMPUTED if value.producer else held
    shape, dtype = value.info
    return " ".join(map(str, ["tensor", _quoted(value.name), kind, int(is_fixed), dtype, len(shape), *shape]))


def _op_line(node: Node, is_outer: bool) -> str:
    version = 1 if node.domain or not onnx.defs.has(node.op) else onnx.defs.get_schema(node.op, OPSET).since_version
    numbers = [version, int(is_outer), len(node.inputs), len(node.outputs)]
    names = [_quoted(value.name) for value in (*node.inputs, *node.outputs)]
    return " ".join(["op", *map(_quoted, (node.label, node.domain or "ai.onnx", node.op)), *map(str, numbers), *names])
