"""Converting a float32 module to float16. The inputs and outputs of every graph keep their dtypes."""

from __future__ import annotations

import functools
from fnmatch import fnmatchcase
from typing import AbstractSet, Callable

from ipu.builder.records import ranges
from ipu.compiler.passes.target import Target
from ipu.compiler.planning.order import tied_variables
from ipu.compiler.planning.stages import stage_of
from ipu.errors import CompileError
from ipu.ir.dtypes import FLOAT16, FLOAT32, onnx_code
from ipu.ir.graph import Graph, Module, Node, Value
from ipu.ir.record import Range, changing, operands, record_of
from ipu.ir.weights import Weight


def to_float16(module: Module, target: Target) -> Module:
    if not target.float16:
        return module
    entries, keep = list(module.entries.values()), target.keep_float32
    nodes = [node for graph in entries for node in graph.walk()]
    kept = {node for node in nodes if record_of(node).writes(node)}
    for pattern in [keep] if isinstance(keep, str) else keep:
        found = {inner for node in nodes if _matches(node, pattern) for inner in node.walk()}
        if not found:
            raise CompileError(f"keep_float32: no node is named {pattern!r} or lies in a scope of that name.")
        kept |= found
    measure, state = functools.lru_cache(maxsize=None)(ranges.measure), set().union(*map(changing, entries))
    for graph in entries:
        _keep_what_needs_it(graph, dict.fromkeys(graph.inputs, Range(ranges.INPUT, True)), kept, measure, state)
        for each in graph.graphs():
            each.nodes = [new for node in each.nodes for new in _without_scalars(node, kept)]
    # Small updates would be lost in a float16 weight, so one that changes is kept and cast as it is read.
    tied = set().union(*(tied_variables(graph, target.training) for graph in entries))
    rewriter = _Rewriter(module, kept)
    for value in module.weights():
        if value.info.dtype == FLOAT32 and value not in tied and all(rewriter.halves(x, value) for x in value.uses):
            value.hold(rewriter.halved(value.weight))
    for graph in entries:
        loss = target.training and graph.find(target.training.loss)
        rewriter.convert(graph, {*graph.outputs, *([loss] if loss else [])})
    return module


def _matches(node: Node, pattern: str) -> bool:
    scope = pattern.strip("/")  # the importer drops the slash that exporters begin a name with
    names, globs = (node.name, *(value.name for value in node.outputs)), (scope, f"{scope}[./]*")
    return pattern in names or any(fnmatchcase(node.name, glob) for glob in globs)


def _keep_what_needs_it(
    graph: Graph,
    known: dict[Value, Range],
    kept: set[Node],
    measure: Callable[[Weight], Range],
    state: AbstractSet[Value],
) -> None:
    """Add to `kept` the nodes without a rule for their range, and those whose values need float32."""

    def range_of(value: Value) -> Range:
        return known[value] if value.weight is None else measure(value.weight)

    for node in graph.nodes:
        record, values = record_of(node), operands(node)
        inputs = [range_of(value) for value in values if value.is_float]
        if len(values) < len(node.inputs):  # such as x * x
            inputs = [range_of(value) for value in node.inputs if value.is_float and value in values]
        for body in node.bodies.values():  # state builds up over the iterations, so its digits matter
            known.update(dict.fromkeys(body.inputs, Range(max([ranges.INPUT, *(x.size for x in inputs)]), True)))
            _keep_what_needs_it(body, known, kept, measure, state)
        inputs += [range_of(value) for body in node.bodies.values() for value in body.outputs if value.is_float]
        result = record.range(node, inputs or [Range(1)])
        precise = not record.rounds and any(x.precise for x in inputs)
        if precise or result.precise or not all(x.fits for x in (*inputs, result)):
            kept.add(node)
        # What is computed from weights alone is rounded once, like a weight.
        fixed = (known[x].fixed if x.weight is None else x not in state for x in node.reads if x)
        static = bool(node.inputs) and not record.random and all(fixed)
        precise = (result.precise and not static) or not result.fits
        known.update(dict.fromkeys(node.outputs, Range(min(result.size, ranges.HUGE), precise, static)))


def _without_scalars(node: Node, kept: set[Node]) -> list[Node]:
    """The nodes that stand for it, if PopART reads some of its inputs only as float32."""
    rule = record_of(node).in_float16
    nodes = [node] if node in kept or rule is None else rule(node)
    if nodes is None:
        kept.add(node)
    elif node not in nodes:
        node.discard()
    return nodes or [node]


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
