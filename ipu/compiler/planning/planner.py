"""Choosing the stages of a model and each IPU's memory proportion, and estimating the finished program."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from dataclasses import replace
from typing import Iterator, Sequence

from ipu.builder.attributes import PROPORTION
from ipu.compiler.planning.cuts import Cuts, free_cuts
from ipu.compiler.planning.estimates import Layout
from ipu.compiler.planning.execution import execution_of
from ipu.compiler.planning.order import running_order, static_nodes
from ipu.compiler.planning.plan import Plan
from ipu.compiler.planning.search import Found, Need, best_split, floor, likely_most
from ipu.compiler.planning.settings import Conditions
from ipu.compiler.planning.stages import Split, marked_split
from ipu.compiler.planning.workload import Workload
from ipu.ir.graph import Graph


def choose_split(graph: Graph, ipus: int | str, conditions: Conditions) -> Split:
    """The fastest split over `ipus` IPUs that fits, or else the nearest. Over fewer if there are too few cuts."""
    nodes, capacity = running_order(graph, static_nodes(graph)), conditions.chip.memory
    has_bodies = any(node.bodies for node in nodes)

    @functools.lru_cache(maxsize=None)
    def workload(pipelined: bool) -> tuple[Workload, list[Cuts]]:
        execution = execution_of(graph, pipelined=pipelined, training=conditions.training is not None)
        work = Workload(graph, nodes, replace(conditions, execution=execution))
        return work, free_cuts(work)

    @functools.lru_cache(maxsize=None)
    def search(count: int, need: Need) -> Found:
        work, choices = workload(has_bodies and count > 1)  # only what bodies copy depends on it
        found = (best_split(work, cuts, count, need) for cuts in usable(choices, count, conditions))
        return min(filter(None, found), key=lambda each: each.cost, default=None) or search(count - 1, need)

    def attempts(counts: Sequence[int]) -> Iterator[Found]:
        """In the order in which they are preferred."""
        for wanted in ("fits", "tight"):
            yield from (x for x in (search(count, likely_most) for count in counts) if x.verdict(capacity) == wanted)
        for count, need in itertools.product(counts, (likely_most, floor)):
            if max(map(floor, search(count, need).loads)) <= capacity:
                yield search(count, need)

    if ipus == 1:
        return Split([nodes], [0])
    work, choices = workload(has_bodies)
    most = min(max(len(cuts.positions) for cuts in choices) - 1, conditions.most_ipus if ipus == "auto" else int(ipus))
    # IPUs are acquired in powers of two, so a count in between would only leave some of them idle.
    counts = [*(2**power for power in range((most - 1).bit_length()) if ipus == "auto"), most]
    least = work.residents[0].sum() / capacity
    counts = [count for count in counts if count >= least]
    steps = conditions.training.accumulation if conditions.training else None
    filled = [count for count in counts if 2 * count - 1 <= (steps or 2 * count)]  # PopART refuses the others
    found = next(attempts(filled), None) or next(attempts(counts), None) or search(most, likely_most)
    return Split([nodes[start:stop] for start, stop in zip(found.bounds, found.bounds[1:])], found.ipus)


def usable(choices: Sequence[Cuts], count: int, conditions: Conditions) -> list[Cuts]:
    """A pipeline that returns to its first IPU has a stage more, and needs the accumulation for it."""
    accumulation = conditions.training and conditions.training.accumulation
    return [cuts for cuts in choices if not cuts.returns or 1 < count <= ((accumulation or 2 * count + 1) - 1) // 2]


def layout_of(graph: Graph, conditions: Conditions) -> Layout:
    """Of a graph whose nodes are marked with their stages, and in order."""
    split, work = marked_split(graph), Workload(graph, graph.nodes, conditions)
    takes_turns = len(split.stages) > 1 and not conditions.execution.pipelined
    return Layout(work, [0, *itertools.accumulate(map(len, split.stages))], split.ipus, takes_turns=takes_turns)


def choose_proportion(layout: Layout, ipu: int) -> float:
    """The highest at which the IPU fits, or else the one at which it is least full."""
    needs = {}
    for proportion in layout.work.conditions.settings.proportions(ipu):
        needs[proportion] = likely_most(layout.load(ipu, proportion))
        if needs[proportion] <= layout.work.chip.memory:
            break
    return min(needs, key=needs.__getitem__)


def estimate(graph: Graph, conditions: Conditions) -> Plan:
    """The plan of a finished program, whose nodes have their settings."""
    layout, proportions = layout_of(graph, conditions), {}
    for ipu in set(layout.ipus):
        nodes = (node for (a, b), home in zip(layout.spans, layout.ipus) if home == ipu for node in graph.nodes[a:b])
        written = Counter(each.attrs[PROPORTION] for node in nodes for each in node.walk() if PROPORTION in each.attrs)
        proportions[ipu] = max(written, key=written.__getitem__, default=conditions.settings.proportions(ipu)[0])
    return layout.plan(proportions)
