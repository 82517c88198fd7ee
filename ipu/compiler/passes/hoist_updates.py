"""Moving assignments out of branches and loops, where PopART would drop them."""

from __future__ import annotations

from collections import Counter

from ipu.compiler.passes.target import Target
from ipu.errors import CompileError
from ipu.ir.graph import Graph, Module
from ipu.ir.record import is_assignment
from ipu.ir.updates import hoist


def hoist_updates(module: Module, target: Target) -> Module:
    for entry in module.entries.values():
        for graph in entry.graphs():
            _check_once(graph)
        hoist(entry)
    return module


def _check_once(graph: Graph) -> None:
    targets = ({each.inputs[0] for each in filter(is_assignment, node.walk())} for node in graph.nodes)
    for value, count in Counter(value for values in targets for value in values if value.is_variable).items():
        if count > 1:
            raise CompileError(
                f"{value.name!r} is assigned more than once, in no fixed order. Assign its last value only."
            )
