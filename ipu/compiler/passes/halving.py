"""Rewriting a float32 module in float16, but for some nodes. Every graph's inputs and outputs keep their dtypes."""

from __future__ import annotations

import functools
from typing import AbstractSet, Iterable

from ipu.compiler.planning.order import tied_variables
from ipu.compiler.planning.stages import stage_of
from ipu.compiler.planning.training import Training
from ipu.ir.dtypes import FLOAT16, FLOAT32, onnx_code
from ipu.ir.graph import Graph, Module, Node, Value
from ipu.ir.record import operands, record_of

_VIEW = "it passes float32 on to a node that stays in float32"
_TABLE = "it picks rows of a trained table, and casting those costs less than casting the table"
_SCALARS = "PopART reads its constants only as float32"


def is_convertible(node: Node) -> bool:
    """Whether there is any float32 in it."""
    return any(value.info.dtype == FLOAT32 for value in (*operands(node), *node.outputs))


def results_of(graph: Graph, training: Training | None) -> list[Value]:
    loss = training and graph.find(training.loss)
    return list(dict.fromkeys([*graph.outputs, *([loss] if loss else [])]))


def halve(module: Module, keep: Iterable[Node], training: Training | None = None) -> dict[Node, str]:
    """Returns the other nodes that had to stay in float32, each with the reason."""
    entries, kept = list(module.entries.values()), set(keep)
    tables = (x for graph in entries for x in tied_variables(graph, training) if training and training.changes(x))
    others = {
        node: _TABLE
        for table in tables
        for node in table.uses
        if record_of(node).sparse_gradient and is_convertible(node)
    }
    others.update({node: _VIEW for graph in entries for node in _views_between(graph, kept)})
    kept.update(others)
    for graph in (each for entry in entries for each in entry.graphs()):
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            rule = record_of(node).in_float16
            replacements = [node] if node in kept or rule is None or not is_convertible(node) else rule(node)
            if replacements is None:
                others[node] = _SCALARS
            elif node not in replacements:
                node.discard()
            graph.nodes += replacements or [node]
    # Small updates would be lost in a float16 weight, so one that changes is kept and cast as it is read.
    tied = set().union(*(tied_variables(graph, training) for graph in entries))
    rewriter = _Rewriter(module, kept.union(others))
    for value in module.weights():
        if value.info.dtype == FLOAT32 and value not in tied and all(rewriter.halves(x, value) for x in value.uses):
            value.hold(rewriter.halved(value.weight))
    for graph in entries:
        rewriter.convert(graph, set(results_of(graph, training)))
    return others


def _views_between(graph: Graph, kept: AbstractSet[Node]) -> list[Node]:
    """The views that would round a weight, an input or a kept node's result on its way to a kept node or an output."""
    lossless: dict[Node, bool] = {}  # each view of such values, to whether any is a kept node's result
    for node in graph.walk():
        sources = [value.producer for value in operands(node) if value.is_float and value.producer]
        if record_of(node).view and node not in kept and all(x in kept or x in lossless for x in sources):
            lossless[node] = any(x in kept or lossless[x] for x in sources)
    outputs, found = {value for each in graph.graphs() for value in each.outputs}, set(kept)
    for node, computed in reversed(lossless.items()):
        if any((computed and value in outputs) or not found.isdisjoint(value.uses) for value in node.outputs):
            found.add(node)
    return [node for node in lossless if node in found]


class _Rewriter:
    def __init__(self, module: Module, kept: AbstractSet[Node]) -> None:
        self.kept = kept
        self.wide = {
            value for graph in module.entries.values() for value in graph.values() if value.info.dtype == FLOAT32
        }
        self.made: dict[Value, Value] = {}  # a result, to the float16 value that it is cast from
        self.casts: dict[tuple[Value, Graph, int | None], Value] = {}
        self.halved = functools.lru_cache(maxsize=None)(lambda weight: weight.astype(FLOAT16))

    def halves(self, node: Node, value: Value) -> bool:
        return node not in self.kept and value in operands(node)

    def convert(self, graph: Graph, results: AbstractSet[Value]) -> None:
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            for body in node.bodies.values():
                self.convert(body, set(body.outputs))
            settled = record_of(node).constant_inputs
            node.inputs = [
                self._read(value, graph, node) if value in self.wide and index not in settled else value
                for index, value in enumerate(node.inputs)
            ]
            graph.nodes.append(node)
            for index, value in enumerate(node.outputs):
                if value in self.wide and node not in self.kept:
                    self._halve_result(graph, node, index, value in results)

    def _halve_result(self, graph: Graph, node: Node, index: int, is_result: bool) -> None:
        half = value = node.outputs[index]
        if is_result:
            half = self.made[value] = node.outputs[index] = value.twin("/float16")
            half.producer = node
            _cast(graph, half, value, node)
        half.info = value.info._replace(dtype=FLOAT16)
        if record_of(node).result_type:
            node.attrs[record_of(node).result_type] = onnx_code(FLOAT16)

    def _read(self, value: Value, graph: Graph, reader: Node) -> Value:
        dtype = FLOAT32 if reader in self.kept else FLOAT16
        if value.info.dtype == dtype:
            return value
        if value in self.made:
            return self.made[value]
        key = (value, graph, stage_of(reader))
        if key not in self.casts:
            twin = self.casts[key] = Value(f"{value.name}/{dtype}", value.info._replace(dtype=dtype))
            if value.is_constant:
                twin.hold(self.halved(value.weight))
            else:
                _cast(graph, value, twin, reader)
        return self.casts[key]


def _cast(graph: Graph, source: Value, result: Value, beside: Node) -> None:
    name = f"{beside.name}:Cast{len(graph.nodes)}"  # in the same layer
    graph.nodes.append(
        Node("Cast", [source], [result], {**beside.place, "to": onnx_code(result.info.dtype)}, name=name)
    )
