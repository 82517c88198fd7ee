"""Finding the few nodes whose rounding to float16 takes a graph's results out of tolerance.

An error often shows far from its cause, so a node is blamed only if keeping it in float32 is seen to help. Where
errors grow decides the order in which nodes are tried, which keeps the trials few.
"""

from __future__ import annotations

from typing import AbstractSet, Callable, Sequence

from ipu.builder.records.ranges import is_vector
from ipu.compiler.passes.halving import is_convertible
from ipu.compiler.passes.trials import Trials
from ipu.compiler.planning.order import static_nodes
from ipu.ir.graph import Node
from ipu.ir.record import operands, record_of

MARGIN = 0.8  # of the tolerance, so that the remedy does not rest on one lucky rounding
_PRUNING_TRIALS = 48  # a small model gets more, until they have handled _PRUNING_WORK elements
_PRUNING_WORK = 2**29
_NODE_WORK = 2**14  # elements that take as long as setting up a node
_DECAY = 0.6  # of a node's suspicion, which passes to those before it


def find_causes(trials: Trials, kept: AbstractSet[Node], tolerance: float) -> list[Node] | None:
    """The nodes to keep in float32 beside `kept`, in running order. None if not even all of them are enough."""
    if trials.error(kept) <= tolerance:
        return []

    def mends(nodes: Sequence[Node]) -> bool:
        return trials.error({*kept, *nodes}) <= MARGIN * tolerance

    suspects, count = _suspects(trials, kept), 2
    while not mends(suspects[:count]):
        if count >= len(suspects):
            return None
        count *= 4
    work = sum(_NODE_WORK + len(trials.samples) * value.info.size for value in trials.graph.values())
    causes, last = suspects[:count], trials.runs + max(_PRUNING_TRIALS, _PRUNING_WORK // work)
    static = static_nodes(trials.graph)
    heavy = [node for node in causes if _matrix_bytes(node, static)]
    for group in (heavy, [node for node in causes if node not in heavy]):  # a weight in float32 costs the most
        causes = _pruned(causes, group, mends, lambda: trials.runs < last)
    return list(filter(set(causes).__contains__, trials.graph.walk()))


def _matrix_bytes(node: Node, static: AbstractSet[Node]) -> int:
    weights = (x for x in operands(node) if x.is_float and (x.weight is not None or x.producer in static))
    return sum(value.info.nbytes for value in weights if not is_vector(value.info.shape))


def _suspects(trials: Trials, kept: AbstractSet[Node]) -> list[Node]:
    """Every node in float16, first those at which the error grows the most and those shortly before them."""
    graph = trials.graph
    static, needed = static_nodes(graph), graph.needed(trials.results)
    values = [value for node in needed if node not in static for value in node.outputs if value and value.info.size]
    errors = {value: min(error, 1.0) for value, (_, error) in trials.errors_inside(kept, values).items()}
    suspicion: dict[Node, float] = {}
    for node in reversed(needed):
        before, after = (max((errors.get(x, 0.0) for x in side), default=0.0) for side in (node.reads, node.outputs))
        own = suspicion[node] = max(suspicion.get(node, 0.0), after - before)
        passed = own if record_of(node).exact or node in kept else own * _DECAY
        for source in filter(None, (value.producer for value in node.reads)):
            suspicion[source] = max(suspicion.get(source, 0.0), passed)
    ranked = sorted(graph.nodes, key=lambda node: -suspicion.get(node, -1.0))
    return [inner for node in ranked for inner in node.walk() if inner not in kept and is_convertible(inner)]


def _pruned(
    causes: list[Node], group: list[Node], mends: Callable[[Sequence[Node]], bool], may_try: Callable[[], bool]
) -> list[Node]:
    """Let go of as much of the group as can be spared: large parts first, and the least suspect first."""
    parts = [group] if group else []
    for part in parts:
        if not may_try():
            break
        spared = set(part)
        rest = [node for node in causes if node not in spared]
        if mends(rest):
            causes = rest
        elif len(part) > 1:
            parts += (part[len(part) // 2 :], part[: len(part) // 2])
    return causes
