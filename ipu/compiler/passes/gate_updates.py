"""Keeping a step's padding from changing variables, and a variable's update from overtaking its readers."""

from __future__ import annotations

from ipu.builder import graph as bF
from ipu.builder.ops.elementwise import where
from ipu.builder.tensor import Tensor
from ipu.compiler.passes.target import NOT_PADDING, Target
from ipu.compiler.planning.execution import ENTRY
from ipu.ir.dtypes import BOOL, Info
from ipu.ir.graph import Module, Value
from ipu.ir.record import assignments, is_assignment


def gate_updates(module: Module, target: Target) -> Module:
    """Each update gets an input that says whether it is real.

    Only in training does PopART put an update after the variable's readers (ir.cpp). So they read a copy, which the
    update waits for. A training session undoes its padding instead, and merged entry points run none.
    """
    graph = module.graph
    assigned = assignments(graph)
    if not assigned or target.optimizer or any(ENTRY in node.attrs for node in graph.nodes):
        return module
    gates: dict[Value, Tensor] = {}
    copies: dict[Value, Value] = {}
    with bF.Graph(module) as scope:
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            with scope.builder.settings(node.settings):
                for variable in (value for value in node.reads if value in assigned and value not in copies):
                    graph.inputs.append(Value("not_padding", Info((), BOOL), role=NOT_PADDING))
                    gates[variable] = Tensor(graph.inputs[-1])
                    copies[variable] = where(gates[variable], Tensor(variable), Tensor(variable)).ir
                written = node.inputs[0] if is_assignment(node) else None
                node.substitute(copies)
                if written:
                    gate = gates[node.outputs[0]] = gates[written]  # the result may be assigned to again
                    node.inputs = [written, where(gate, *map(Tensor, node.inputs[::-1])).ir]
            graph.nodes.append(node)
    graph.constants = []
    return module
