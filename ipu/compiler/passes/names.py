"""Giving every value, node and nested graph a name of its own, as ONNX needs."""

from __future__ import annotations

import itertools
from typing import Any, Iterable

from ipu.compiler.passes.target import Target
from ipu.ir.graph import Module


def make_names_unique(module: Module, target: Target) -> Module:
    """Users know the inputs, the variables and the outputs by name, so those keep theirs."""
    values = {graph: graph.values() for graph in module.entries.values()}
    taken = {value.name for found in values.values() for value in found}
    for graph, found in values.items():
        known = [value for value in (*graph.inputs, *module.variables) if not value.role and not value.origin]
        _rename(dict.fromkeys((*known, *graph.outputs, *found)), taken)
        nodes, bodies = list(graph.walk()), list(graph.graphs())[::-1]
        _rename((node for node in nodes if node.name), {node.name for node in nodes})
        _rename(bodies, {body.name for body in bodies})  # PopART takes two graphs of one name for the same
    return module


def _rename(things: Iterable[Any], taken: set[str]) -> None:
    seen: dict[str, Any] = {}
    for thing in things:
        if thing.name in seen:
            candidates = (f"{thing.name}/{number}" for number in seen[thing.name])
            thing.name = next(name for name in candidates if name not in taken)
            taken.add(thing.name)
        seen[thing.name] = itertools.count(1)
