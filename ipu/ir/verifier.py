"""What must hold of every module, whichever pass made it."""

from __future__ import annotations

from collections import Counter
from typing import Iterator

from ipu.errors import CompileError, ShapeError
from ipu.ir.graph import UNKNOWN, Graph, Module, Node, Value
from ipu.ir.inference import infer
from ipu.ir.record import record_of


def verify(module: Module, *, named: bool = False) -> None:
    """Raise with every fault. With `named`, the values of an entry point must have distinct names too."""
    faults = [f"{value} is listed as a variable and is not one" for value in module.variables if not value.is_variable]
    nodes = {node for graph in module.entries.values() for node in graph.walk()}
    for graph in module.entries.values():
        faults += _graph_faults(graph, set(module.variables))
        values = graph.values()
        faults += (fault for value in values for fault in _value_faults(value, nodes))
        counts = Counter(value.name for value in values) if named else Counter()
        faults += (f"{count} values are named {name!r}" for name, count in counts.items() if count > 1)
    if faults:
        raise CompileError("The module is not valid:\n  " + "\n  ".join(faults[:20]))


def _value_faults(value: Value, nodes: set[Node]) -> Iterator[str]:
    if value.info is UNKNOWN:
        yield f"{value} has no type"
    if value.weight is not None and (value.weight.info != value.info or value.producer):
        yield f"{value} holds {value.weight}, and must have its type and no producer"
    for node in value.uses:
        if node not in nodes or value not in node.inputs:
            yield f"{value} lists {node} among its uses, which is gone or does not read it"


def _graph_faults(graph: Graph, outer: set[Value]) -> Iterator[str]:
    visible = outer.union(graph.inputs)
    for node in graph.nodes:
        for value in filter(None, node.inputs):
            if value not in visible and not value.is_constant:
                yield f"{node} reads {value}, which nothing before it gives"
            if node not in value.uses:
                yield f"{node} is not among the uses of {value}"
        for body in node.bodies.values():
            yield from _graph_faults(body, visible)
        for value in node.outputs:
            if value in visible or value.producer is not node:
                yield f"{node} is not the only producer of {value}"
        visible.update(node.outputs)
        yield from _type_faults(node)
    for value in (*graph.outputs, *graph.effects):
        if value not in visible and not value.is_constant:
            yield f"the graph {graph.name!r} returns {value}, which nothing gives"


def _type_faults(node: Node) -> Iterator[str]:
    record = record_of(node)
    if record.custom:  # its rule needs its library, which a loaded bundle may not have built
        return
    try:
        infos = infer(node)
    except ShapeError as error:
        yield f"{node}: {error}"
        return
    for value, info in zip(node.outputs, infos):
        if value and value.info != info:
            yield f"{node} gives {info}, not {value}"
