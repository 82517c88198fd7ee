"""Replacing a module's nodes by what bF builds."""

from __future__ import annotations

from typing import Callable, Optional, Sequence

from ipu.builder.graph import Graph, current_graph
from ipu.builder.tensor import Tensor
from ipu.ir import graph as ir

Replacement = Callable[[ir.Node], Optional[Sequence[Tensor]]]


def rewrite(module: ir.Module, replacement: Replacement) -> None:
    """Offer each node, nested ones first. Tensors that `replacement` builds for it take the place of its results."""
    for entry in module.entries.values():
        with Graph(ir.Module({"": entry}, module.variables)):
            for graph in list(entry.graphs()):
                _rewrite(graph, replacement)


def _rewrite(graph: ir.Graph, replacement: Replacement) -> None:
    builder = current_graph().builder
    nodes, graph.nodes = graph.nodes, []
    with builder.adding_to(graph):
        for node in nodes:
            with builder.settings(node.settings):
                results = replacement(node)
            if results is None:
                graph.nodes.append(node)
                continue
            node.discard()
            # Through an Identity, which PopART removes, so that each result stays the value that others know.
            for value, result in zip(node.outputs, results):
                settings = result.ir.producer.settings if result.ir.producer else node.settings
                graph.nodes.append(
                    ir.Node("Identity", [result.ir], [value], {**node.settings, **settings}, name=node.name)
                )
