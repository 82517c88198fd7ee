"""Marking the tensors from which the backward pass computes the others again.

PopART recomputes all that lies between two checkpoints at once. So they are placed where the checkpoints and the
largest stretch between two take the least memory together.
"""

from __future__ import annotations

import collections
from typing import Sequence

import numpy as np

from ipu.builder.attributes import checkpoint
from ipu.compiler.passes.target import Target
from ipu.compiler.planning.backward import Backward, is_checkpoint
from ipu.compiler.planning.order import running_order, static_nodes
from ipu.compiler.planning.stages import layer_ends
from ipu.ir.graph import Module, Node, Value
from ipu.ir.record import record_of

_FOR_LAYERS = 1.25  # times the least memory that a checkpoint after each layer may take. PopTorch can be told those.


def add_checkpoints(module: Module, target: Target) -> Module:
    """Checkpoints that the user set stand."""
    graph, training = module.graph, target.training
    if not (training and training.recompute) or target.trains_in_graph or any(map(is_checkpoint, graph.walk())):
        return module
    static = static_nodes(graph)
    nodes = running_order(graph, static)
    held, spans = Backward(graph, nodes, training, True).held, _spans(nodes, static)
    change = np.zeros(len(nodes) + 2)
    for value, (first, last) in spans.items():
        change[first + 1] += value.info.nbytes
        change[last + 1] -= value.info.nbytes
    sizes = np.cumsum(change)[:-1]
    allowed = [0, *(index + 1 for index, node in enumerate(nodes[:-1]) if node not in static), len(nodes)]

    def memory(places: Sequence[int]) -> float:
        return sizes[list(places)].sum() + np.diff(held[[0, *places, len(nodes)]]).max()

    least = max(np.diff(held[allowed]).max(), held[-1] / len(allowed), 1)
    limits = np.geomspace(max(least, held[-1]), least, 12)
    places = min((_cheapest(allowed, held.tolist(), sizes.tolist(), limit * 1.000001) for limit in limits), key=memory)
    by_layer = [end for end in layer_ends(nodes, static, target.layers) if end < len(nodes)]
    graph.nodes = _marked(
        nodes, by_layer if by_layer and memory(by_layer) <= _FOR_LAYERS * memory(places) else places, spans
    )
    return module


def _spans(nodes: Sequence[Node], static: set[Node]) -> dict[Value, tuple[int, int]]:
    """From the producer to the last reader of each activation."""
    spans: dict[Value, tuple[int, int]] = {}
    for index, node in enumerate(nodes):
        spans.update((value, (spans[value][0], index)) for value in node.reads if value in spans)
        if node not in static and not record_of(node).writes(node):
            spans.update(dict.fromkeys(filter(None, node.outputs), (index, index)))
    return spans


def _cheapest(allowed: Sequence[int], held: list[float], sizes: list[float], limit: float) -> list[int]:
    """The smallest checkpoints between two of which at most `limit` bytes are kept."""
    window, before = collections.deque([(0.0, 0)]), {}  # the cheapest ways to reach recent positions, in rising order
    for place in allowed[1:]:
        while held[place] - held[window[0][1]] > limit:
            window.popleft()
        cost, before[place] = window[0][0] + sizes[place] + 1, window[0][1]
        while window and window[-1][0] >= cost:
            window.pop()
        window.append((cost, place))
    places = [allowed[-1]]
    while before[places[-1]]:
        places.append(before[places[-1]])
    return places[:0:-1]


def _marked(nodes: Sequence[Node], places: Sequence[int], spans: dict[Value, tuple[int, int]]) -> list[Node]:
    result: list[Node] = []
    waiting: list[Value] = []
    stored: dict[Value, Value] = {}
    wanted = set(places)
    for index, node in enumerate(nodes):
        node.substitute({value: stored[value] for value in node.reads if value in stored})
        result.append(node)
        waiting += filter(spans.__contains__, node.outputs)
        if index + 1 in wanted:
            for value in (value for value in waiting if spans[value][1] > index):
                stored[value] = value.twin("/checkpoint")
                attrs = {**value.producer.place, **checkpoint()}  # type: ignore[union-attr]
                name = f"{node.name}:Checkpoint{len(stored)}"  # in the same layer
                result.append(Node("Identity", [value], [stored[value]], attrs, name=name))
            waiting = []
    return result
