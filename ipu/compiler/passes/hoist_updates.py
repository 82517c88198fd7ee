"""Moving assignments out of branches and loops.

An If cannot change its inputs (op/if.cpp), and a Loop that is read from ONNX never marks one as changed
(op/loop.cpp), so PopART would drop the update. The node returns the new value instead, which is assigned after it.
"""

from __future__ import annotations

from collections import Counter

from ipu.compiler.passes.target import Target
from ipu.errors import CompileError
from ipu.ir.graph import Graph, Module, Node, Value
from ipu.ir.record import assignment, assignments, is_assignment, record_of


def hoist_updates(module: Module, target: Target) -> Module:
    for graph in (graph for entry in module.entries.values() for graph in entry.graphs()):
        graph.nodes = [new for node in graph.nodes for new in (node, *_hoist(node, graph))]
        counts = Counter(node.inputs[0] for node in graph.nodes if is_assignment(node))
        for value in (value for value, count in counts.items() if count > 1):
            raise CompileError(
                f"{value.name!r} is assigned more than once, in no fixed order. Assign its last value only."
            )
    return module


def without_assignments(graph: Graph) -> dict[Value, Value]:
    """Turn each into an Identity of the new contents. Returns each variable's last."""
    lasts = assignments(graph)
    for node in filter(is_assignment, graph.nodes):
        node.op, node.domain, node.inputs = "Identity", "", node.inputs[1:]
    return lasts


def _hoist(node: Node, graph: Graph) -> list[Node]:
    lasts = {body: without_assignments(body) for body in node.bodies.values()}
    updates = []
    for variable in dict.fromkeys(variable for found in lasts.values() for variable in found):
        result, state = Value(f"{variable.name}/new", variable.info), record_of(node).control.state  # type: ignore[union-attr]
        for body, found in lasts.items():
            if state is None:
                body.outputs.append(found.get(variable, variable))
            else:  # each iteration sees what the one before it assigned
                body.inputs.insert(state[0], Value(f"{variable.name}/carried", variable.info))
                body.substitute({variable: body.inputs[state[0]]})
                body.outputs.insert(state[1], found[variable])
                node.inputs = [*node.inputs[: state[0]], variable, *node.inputs[state[0] :]]
            body.own_outputs(node.settings)
        node.outputs.insert(len(node.outputs) if state is None else 0, result)
        result.producer = node
        updates.append(assignment(variable, result, node.settings))
        graph.effects += updates[-1].outputs
    return updates
