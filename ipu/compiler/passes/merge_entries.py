"""Joining several entry points into one graph, in which each node is marked with its own.

They are interleaved so that their uses of a weight stand together. A cut between stages then serves them all, and
the weight stays on one IPU. `switch_entries` parts them again within each stage.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Iterator, Sequence

from ipu.compiler.passes.target import SHARED_CONSTANT, Target
from ipu.compiler.planning.execution import ENTRY
from ipu.compiler.planning.order import running_order, static_nodes
from ipu.ir.graph import Graph, Module, Node, Value
from ipu.ir.record import operands
from ipu.ir.weights import Weight

_SHARED_BYTES = 4096  # a smaller constant is not worth sharing


def merge_entries(module: Module, target: Target) -> Module:
    """The outputs are those of each entry point in turn."""
    if len(module.entries) < 2:
        return module
    merged, inputs = Graph(), {}  # type: ignore[var-annotated]
    constants = _share_constants(module)
    for index, graph in enumerate(module.entries.values()):
        graph.substitute({**constants, **{value: inputs.setdefault(value.name, value) for value in graph.inputs}})
        for node in graph.nodes:
            node.attrs[ENTRY] = index
        merged.nodes = _interleave(merged.nodes, running_order(graph, static_nodes(graph)))
        merged.outputs += graph.outputs
        merged.effects += graph.effects
    merged.inputs = list(inputs.values())
    return Module({"default": merged}, [*module.variables, *dict.fromkeys(constants.values())])


def _share_constants(module: Module) -> dict[Value, Value]:
    """A variable for each large constant that several entry points use. PopART would copy a constant for each."""
    users: dict[Weight, dict[Value, set[Graph]]] = defaultdict(lambda: defaultdict(set))
    for graph in module.entries.values():
        for value in (value for node in graph.walk() for value in operands(node)):
            if value.is_constant and value.info.nbytes >= _SHARED_BYTES:
                users[value.weight][value].add(graph)
    shared = {}
    for weight, values in users.items():
        if len(set().union(*values.values())) > 1:
            variable = Value(next(iter(values)).name, weight.info, weight, is_variable=True, role=SHARED_CONSTANT)
            shared.update(dict.fromkeys(values, variable))
    return shared


def _uses(nodes: Sequence[Node]) -> Iterator[list[tuple[Value, int]]]:
    """For each node, its variables, each with the number of times that its entry point has used it so far."""
    counts: Counter[tuple[Value, int]] = Counter()
    for node in nodes:
        keys = [(value, node.attrs[ENTRY]) for value in operands(node) if value.is_variable]
        counts.update(keys)
        yield [(key[0], counts[key]) for key in keys]


def _interleave(merged: list[Node], nodes: list[Node]) -> list[Node]:
    """Both keep their order. A node goes after the one that uses its variable alike, and those before it, before."""
    positions = {use: index for index, uses in enumerate(_uses(merged)) for use in uses}
    result, waiting, taken = [], [], 0
    for node, uses in zip(nodes, _uses(nodes)):
        match = min((positions[use] for use in uses if positions.get(use, -1) >= taken), default=None)
        if match is None:
            waiting.append(node)
        else:
            result += [*merged[taken:match], *waiting, merged[match], node]
            waiting, taken = [], match + 1
    return [*result, *merged[taken:], *waiting]
