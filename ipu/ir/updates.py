"""Moving assignments out of branches and loops.

An If cannot change its inputs (op/if.cpp), and a Loop that is read from ONNX never marks one as changed
(op/loop.cpp), so PopART would drop the update. The node returns the new value instead, which is assigned after it.
"""

from __future__ import annotations

from ipu.ir.graph import Graph, Node, Twins, Value
from ipu.ir.record import assignment, assignments, is_assignment, record_of


def assigns(node: Node) -> bool:
    return any(map(is_assignment, node.walk()))


def hoist(graph: Graph) -> None:
    """Make every assignment that is nested in the graph one of its own."""
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        updates = _hoist(node) if node.bodies else ()
        graph.nodes += (node, *updates)
        graph.effects += (update.outputs[0] for update in updates)


def without_effects(node: Node) -> tuple[Node, dict[Value, Value]]:
    """A copy that has the same results and assigns nothing, and for each of the node's results, the copy's."""
    twin = Twins(lambda value: value).node(node)
    results = dict(zip(node.outputs, twin.outputs))
    for update in _hoist(twin):
        update.discard()
    return twin, results


def without_assignments(graph: Graph) -> dict[Value, Value]:
    """Turn each into an Identity of the new contents. Returns each variable's last."""
    lasts = assignments(graph)
    for node in filter(is_assignment, graph.nodes):
        node.op, node.domain, node.inputs = "Identity", "", node.inputs[1:]
    return lasts


def _hoist(node: Node) -> list[Node]:
    for body in node.bodies.values():
        hoist(body)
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
    return updates
