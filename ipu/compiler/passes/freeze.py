"""Keeping PopART's TrainingSession from the variables that are not to be trained."""

from __future__ import annotations

from typing import AbstractSet

from ipu.compiler.passes.target import Target
from ipu.errors import CompileError
from ipu.ir.graph import GRAPHCORE, PIPELINE_STAGE, Graph, Module, Node, Value
from ipu.ir.record import assignments, record_of


def freeze(module: Module, target: Target) -> Module:
    """PopART trains every variable that a gradient reaches, and refuses one that is not a float."""
    if not (target.optimizer and target.training) or target.trains_in_graph:
        return module
    for variable in (value for value in assignments(module.graph) if not value.is_float):
        raise CompileError(
            f"{variable.name!r} is assigned to, and PopART trains only models whose variables are floats. "
            "Make it float32."
        )
    for variable in module.variables:
        variable.is_variable = variable.is_float
    module.variables = [value for value in module.variables if value.is_variable]
    detach(module.graph, {value for value in module.variables if not target.training.changes(value)})
    return module


def detach(graph: Graph, frozen: AbstractSet[Value]) -> None:
    """Have every op but one that writes them read these variables through a Detach, of which each stage has its own."""
    detached: dict[tuple[Value, int | None], Value] = {}
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        written, stage = record_of(node).writes(node), node.attrs.get(PIPELINE_STAGE)
        read = [value for index, value in enumerate(node.reads) if value in frozen and index not in written]
        for value in (value for value in read if (value, stage) not in detached):
            result = detached[value, stage] = Value(f"{value.name}/frozen", value.info)
            graph.nodes.append(Node("Detach", [value], [result], node.place, GRAPHCORE, result.name))
        before = node.inputs
        node.substitute({value: detached[value, stage] for value in read})
        if written:
            node.inputs = [before[index] if index in written else value for index, value in enumerate(node.inputs)]
        graph.nodes.append(node)
