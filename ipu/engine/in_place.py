"""Finding the variables that a graph changes a part of, so that the engine need not copy the rest.

A variable's trail is the nodes that hand its memory on, from the variable to its assignment: ops that overwrite a
part, Identity, and loops that carry it. Whatever else reads a value on the trail has to run before the next of them.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Dict, List, Mapping, Sequence

from ipu.ir.graph import Graph, Node, Value
from ipu.ir.record import assignments, is_assignment, record_of

Trail = Dict[Node, List[Node]]  # each node on it, and those that it must wait for


def trails(graph: Graph) -> dict[Value, Trail]:
    finder, found = _Finder(), {}
    for variable, result in assignments(graph).items():
        trail = None if result in graph.outputs else finder.follow(graph, variable, result)
        if trail and any(record_of(node).overwrite for node in trail):
            found[variable] = trail
    waits = joined(list(found.values()))
    possible = all(len(in_order(each.nodes, waits)) == len(each.nodes) for each in (graph.graphs() if found else ()))
    return found if possible else {}


def joined(many: Sequence[Trail]) -> Trail:
    waits: Trail = defaultdict(list)
    for node, readers in (item for trail in many for item in trail.items()):
        waits[node] += readers
    return dict(waits)


def in_order(nodes: Sequence[Node], waits: Mapping[Node, Sequence[Node]]) -> list[Node]:
    """The nodes, each put off until those that it waits for have run. Any that wait for each other are left out."""
    left, ordered, blocked = set(nodes), [], defaultdict(list)
    pending = list(reversed(nodes))
    while pending:
        node = pending.pop()
        needed = (*(value.producer for value in node.reads), *waits.get(node, ()))
        first = next((other for other in needed if other in left), None)
        if first:
            blocked[first].append(node)
        else:
            left.remove(node)
            ordered.append(node)
            pending += reversed(blocked.pop(node, ()))
    return ordered


class _Finder:
    def __init__(self) -> None:
        self._readers: dict[Graph, dict[Value, list[Node]]] = {}

    def readers(self, graph: Graph, value: Value) -> list[Node]:
        """A node stands once for each time that it reads the value. An assignment does not read its variable."""
        if graph not in self._readers:
            self._readers[graph] = defaultdict(list)
            for node in graph.nodes:
                for each in node.reads[is_assignment(node) :]:
                    self._readers[graph][each].append(node)
        return self._readers[graph][value]

    def follow(self, graph: Graph, value: Value, end: Value) -> Trail | None:
        trail: Trail = {}
        while True:
            links = [node for node in self.readers(graph, value) if _may_share(node)]
            if value is end:
                return None if links or graph.outputs.count(end) > 1 else trail
            if len(links) != 1 or value in graph.outputs:
                return None
            (node,) = links
            trail[node] = [other for other in self.readers(graph, value) if other is not node]
            if node.bodies:
                inside = self._through_loop(node, value)
                if inside is None:
                    return None
                trail.update(inside[0])
                value = inside[1]
            elif record_of(node).host or value is not node.inputs[is_assignment(node)]:
                return None
            else:
                value = node.outputs[0]

    def _through_loop(self, node: Node, value: Value) -> tuple[Trail, Value] | None:
        control: Any = record_of(node).control
        if not control.hands_on or value not in node.inputs[control.state[0] :]:
            return None
        (body,), (first, first_result) = node.bodies.values(), control.state
        number = node.inputs.index(value) - first
        trail = self.follow(body, body.inputs[first + number], body.outputs[first_result + number])
        return None if trail is None else (trail, node.outputs[number])


def _may_share(node: Node) -> bool:
    """Whether a result may be the very array of an input. ONNX Runtime's never is."""
    record = record_of(node)
    return bool(record.overwrite or record.removed or record.host or is_assignment(node))
