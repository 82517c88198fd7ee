"""Unrolling the loops that a gradient or a cut between stages must cross."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Iterator

from ipu.builder.autodiff.walk import untrainable_loops
from ipu.builder.ops.control import MAX_NODES
from ipu.builder.rewriting import rewrite
from ipu.compiler.passes.target import Target
from ipu.compiler.planning.cuts import free_cuts
from ipu.compiler.planning.estimates import Layout
from ipu.compiler.planning.execution import execution_of
from ipu.compiler.planning.order import tied_variables
from ipu.compiler.planning.stages import places_within
from ipu.compiler.planning.workload import Workload
from ipu.ir.graph import Graph, Module, Node
from ipu.ir.record import record_of

_UNEVEN = 1.25  # times its share of the pipeline's time that a loop may take, before it is cut for speed alone
_NODES_FOR_SPEED = 10_000


def unroll_loops(module: Module, target: Target) -> Module:
    while crossed := {node for graph in module.entries.values() for node in _crossed(graph, target)}:
        rewrite(module, lambda node: _control(node).expand(node, {}) if node in crossed else None)
        module.prune()
    return module


def _control(node: Node) -> Any:
    return record_of(node).control


def _crossed(graph: Graph, target: Target) -> Iterator[Node]:
    if not any(node.bodies for node in graph.nodes):
        return
    loss = target.training and graph.find(target.training.loss)
    if target.training and loss:
        yield from untrainable_loops(
            graph, [loss], filter(target.training.changes, tied_variables(graph, target.training))
        )
    loops = [node for node in graph.nodes if node.bodies and _control(node).expand]
    if any(map(places_within, graph.nodes)):
        for node in (node for node in loops if len(places_within(node)) > 1 and _size(node) <= MAX_NODES):
            node.attrs = {key: value for key, value in node.attrs.items() if key not in node.place}
            yield node
    elif loops and target.ipus not in (None, 1) and target.layers_per_ipu is None:
        yield from _too_large(graph, target)


def _size(node: Node) -> int:
    """Its nodes once it is unrolled."""
    count, control = sum(1 for _ in node.walk()), _control(node)
    counted = control.counted(node, MAX_NODES // count + 1)
    return count * (control.runs(node) if counted is None else counted)


def _too_large(graph: Graph, target: Target) -> Iterator[Node]:
    """The loops that one IPU cannot hold, and those of a fixed count that would leave the other IPUs idle."""
    execution = execution_of(graph, pipelined=target.ipus != "auto", training=target.training is not None)
    work = Workload(graph, graph.nodes, replace(target.conditions, execution=execution))
    ipus = 1 if isinstance(target.ipus, str) else target.ipus or 1
    proportion = target.settings.proportions(0)[-1]
    seconds, cuts = work.prices(proportion).seconds, len(free_cuts(work)[0].positions)
    for index, node in enumerate(graph.nodes):
        if node.bodies and _control(node).expand:
            memory = Layout(work, [index, index + 1], [0]).load(0, proportion).memory.total
            slow = (seconds[index + 1] - seconds[index]) * ipus > _UNEVEN * seconds[-1]
            if memory > target.chip.memory:
                most = MAX_NODES
            else:
                wanted = slow or cuts <= ipus
                most = _NODES_FOR_SPEED if wanted and _control(node).counted(node, _NODES_FOR_SPEED) is not None else -1
            if most > 0 and _size(node) <= most:
                yield node
