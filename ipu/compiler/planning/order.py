"""Which nodes depend on data, which variables change, and the order in which the planner takes a graph."""

from __future__ import annotations

from typing import AbstractSet, Any

import numpy as np

from ipu.compiler.planning.training import Training
from ipu.ir.graph import Graph, Node, Value
from ipu.ir.record import changing, operands, record_of


def tied_variables(graph: Graph, training: Training | None) -> set[Value]:
    """The variables that change as the model runs, and so cannot be copied to a second IPU."""
    trained = (value for node in graph.walk() for value in node.inputs if training.changes(value)) if training else ()
    return changing(graph).union(trained)


def static_nodes(graph: Graph) -> set[Node]:
    """The nodes that depend on no input and no state, such as the transpose of a weight."""
    found, state = set(), changing(graph)
    for node in graph.nodes:
        for value in node.reads:
            if (value.producer not in found if value.weight is None else value in state) and value.name:
                break
        else:
            if node.inputs and not any(record_of(each).random for each in node.walk()):
                found.add(node)
    return found


def running_order(graph: Graph, static: AbstractSet[Node]) -> list[Node]:
    """The graph's order, with each static node moved to just before its first use, so that they share an IPU."""
    if not static:
        return list(graph.nodes)
    needed_at: dict[Value, int] = {}
    position = {}
    for index, node in reversed(list(enumerate(graph.nodes))):
        uses = [needed_at[value] for value in node.outputs if value in needed_at]
        position[node] = min(uses, default=len(graph.nodes)) if node in static else index
        for value in node.reads:
            needed_at[value] = min(needed_at.get(value, position[node]), position[node])
    return sorted(graph.nodes, key=position.__getitem__)


def running_total(values: Any) -> np.ndarray:
    """For each position, from before the first node to after the last, the sum of the values before it."""
    return np.concatenate([[0], np.cumsum(values)])


def root_of(value: Value) -> Value:
    """The value whose memory it shares, if it is a view."""
    while (node := value.producer) and record_of(node).view and len(operands(node)) == 1:
        value = node.inputs[0]
    return value
