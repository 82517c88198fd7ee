"""Where a workload may be cut into stages."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple, Sequence

import numpy as np

from ipu.compiler.planning.execution import ENTRY
from ipu.compiler.planning.order import running_total, static_nodes
from ipu.compiler.planning.stages import layer_ends
from ipu.compiler.planning.workload import Workload
from ipu.ir.graph import Value
from ipu.ir.record import record_of


class Cuts(NamedTuple):
    """The positions at which a stage may start or stop, from 0 on.

    If the last is not the model's end, the rest is one more stage on the first IPU, since it shares a weight with the
    first stage. That is how a tied embedding trains in a pipeline.
    """

    positions: np.ndarray
    returns: bool = False


def tied_spans(work: Workload) -> list[tuple[Value, int, int]]:
    """The first and last user of each weight that must be on one IPU. So must the users in different entry points."""
    spans = {(value, 0): span for value, span in work.spans.items() if value in work.tied}
    seen: Counter[tuple[Value, int]] = Counter()
    for index, node in enumerate(work.nodes):
        for value in work.operands[index] if ENTRY in node.attrs else ():
            if value.is_variable and value not in work.tied:
                seen[value, node.attrs[ENTRY]] += 1
                key = (value, seen[value, node.attrs[ENTRY]])
                spans[key] = (spans.get(key, (index,))[0], index)
    return [(value, first, last) for (value, _), (first, last) in spans.items()]


def _far_apart(work: Workload) -> dict[Value, tuple[int, int]]:
    """The trained weights with most of the model between two of their users, and those two."""
    users, trained = defaultdict(list), work.backward.trained if work.backward else set()
    for index, values in enumerate(work.operands if trained else ()):
        for value in filter(trained.__contains__, values):
            users[value].append(index)
    gaps = ((value, pair) for value, places in users.items() for pair in zip(places, places[1:]))
    return {value: (a, b) for value, (a, b) in gaps if b - a > len(work.nodes) / 2}


def _choices(work: Workload, wanted: np.ndarray, end: int | None = None) -> list[Cuts]:
    """Of the `wanted` positions: those that part no weight's users, and those of a model that returns, if it can."""
    count, apart = len(work.nodes), _far_apart(work)
    allowed = wanted.copy()
    if work.loss:  # which is in the last stage
        allowed[work.spans[work.loss][0] + 1 :] = False
    for value, first, last in tied_spans(work):
        if value not in apart:
            allowed[first + 1 : last + 1] = False
    allowed[0] = allowed[count] = True
    places = np.flatnonzero(allowed)
    if not apart:
        return [Cuts(places)]
    head, tail = max(a for a, _ in apart.values()), min(b for _, b in apart.values())
    last = max(work.spans[value][1] for value in apart)
    choices = [Cuts(places[(places <= min(work.spans[value][0] for value in apart)) | (places > last)])]
    inner = places[(places > head) & (places <= (tail if end is None else min(tail, end)))]
    if len(inner) > 1 and (end is None or inner[-1] == end):
        if end is None:  # the latest that sends little
            sent = work.crossing[inner]
            inner = inner[: np.flatnonzero(sent <= 1.5 * np.median(sent))[-1] + 1]
        choices.append(Cuts(np.append(0, inner), returns=True))
    return choices


def free_cuts(work: Workload) -> list[Cuts]:
    """A stage ends with a node that PopART does not fold or remove, since an empty stage would be a gap."""
    static = static_nodes(work.graph)
    wanted = np.array([True, *(node not in static and not record_of(node).removed for node in work.nodes)])
    wanted[max(np.flatnonzero(wanted)[-1], 1) :] = False  # the last stage needs such a node as well
    return _choices(work, wanted)


def layer_cuts(work: Workload, layers: Sequence[str]) -> tuple[list[Cuts], dict[int, int]]:
    """The cuts that `layers_per_ipu` can name, and the number of layers before each."""
    ends, wanted = layer_ends(work.nodes, static_nodes(work.graph), layers), np.zeros(len(work.nodes) + 1, bool)
    wanted[list(ends)] = True
    return _choices(work, wanted, max(ends, default=0)), ends


def thinned(work: Workload, positions: np.ndarray, most: int) -> np.ndarray:
    """The first, the last, and about `most` between them: of each equal share of the work, the one that sends least."""
    if len(positions) <= most:
        return positions
    seconds = work.prices(work.conditions.settings.proportions(0)[0]).seconds
    weights = running_total(
        [
            sum(x.info.nbytes for x in values if x.weight is not None)
            for values in work.operands[positions[0] : positions[-1]]
        ]
    )
    measures = (seconds[positions], weights[positions - positions[0]], np.arange(len(positions)))
    progress = np.sum([(x - x[0]) / (x[-1] - x[0] or 1) for x in measures], axis=0)
    shares = (progress * (most / progress[-1])).astype(int)
    order = np.lexsort((work.crossing[positions], shares))
    return np.union1d(positions[order[np.unique(shares[order], return_index=True)[1]]], positions[[0, -1]])
