"""Giving an imported module the mode in which it trains."""

from __future__ import annotations

import warnings

from ipu.builder.graph import Graph, Imported
from ipu.errors import CompileError, Error
from ipu.ir import graph as ir


def in_training(graph: Graph) -> Graph:
    """A copy in which the module's outputs come from its training mode. Tensors of the graph are found in it too."""
    other = graph.imported.in_training
    if isinstance(other, Error):
        raise other
    if other is None:
        return graph
    if other.imported.warning:
        warnings.warn(other.imported.warning, stacklevel=4)
    twin = graph.copy()
    module, whole, twins = twin.module, twin.module.graph, ir.Twins()
    known = {value.name: value for value in (*whole.inputs, *module.variables)}
    for value in (*other.module.graph.inputs, *other.module.variables):
        if value.name not in known:
            module.variables.append(twins[value])
            twin.frozen.update(other.frozen & {value.name})
        elif value.is_variable:
            known[value.name].hold(value.weight)
        twins[value] = known.get(value.name) or twins[value]
    nodes = [twins.node(node) for node in other.module.graph.nodes]
    taken = {value.name for value in whole.values()}
    for value in set(twins.values()).difference(known.values()):
        value.name += "/training" * (value.name in taken)
    for old, name in _paired(graph, other).items():
        output, source = twin.builder.typed(old), twins[other.builder.typed(name)]
        if producer := output.producer:
            producer.outputs[producer.outputs.index(output)] = unused = output.twin("/evaluated")
            unused.producer = producer
            nodes.append(ir.Node("Identity", [source], [output], name=output.name))
    whole.nodes[:0], whole.effects = nodes, [twins[value] for value in other.module.graph.effects]
    result = Graph(module)
    result.frozen, result.infeeds, result.layers, result.subgraphs = (
        twin.frozen,
        twin.infeeds,
        twin.layers,
        twin.subgraphs,
    )
    result.imported = Imported(graph.imported.outputs)
    return result


def _paired(graph: Graph, other: Graph) -> dict[str, str]:
    """Each output's tensor, to its twin's. In training, a module may give further outputs after its own."""
    ours, theirs = graph.imported.outputs, other.imported.outputs
    pairs = {}
    for key, nearest in zip(ours, [*theirs.values(), *[""] * len(ours)]):
        name = theirs.get(key, nearest)
        if not name or graph.builder.info(ours[key]) != other.builder.info(name):
            raise CompileError(
                f"In training mode the module has no output like its {key!r} ({graph.builder.info(ours[key])}). "
                "Wrap it in one that gives the same outputs in both modes, or call its eval() before the import."
            )
        pairs[ours[key]] = name
    return pairs
