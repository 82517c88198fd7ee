"""The best contiguous split of a workload, found exactly by dynamic programming."""

from __future__ import annotations

from typing import Callable

import numpy as np

from ipu.compiler.workload import RUNTIME_BYTES, WEIGHTS, Workload

# (starts, stop, bytes [stage, start]) to the cost of each of those stages
Cost = Callable[[np.ndarray, int, np.ndarray], np.ndarray]


def fastest_split(work: Workload, stages: int) -> list[int] | None:
    """The positions, from 0 to the end, that bound the split with the fastest slowest stage. None if none fits."""
    capacity = work.chip.memory

    def cost(starts: np.ndarray, stop: int, memory: np.ndarray) -> np.ndarray:
        return np.where(memory <= capacity, work.stage_seconds(starts, stop), np.inf)

    weights = _first_uses(work)
    room = capacity - RUNTIME_BYTES
    if weights[-1] > stages * room or work.live.max() > room:
        return None
    # A search among stages that compute for at most `limit` is exact if its best split is no slower than that.
    # Otherwise that split's time is a limit that is certain to be enough.
    limit = 1.5 * work.seconds[-1] / stages
    while True:
        earliest = np.maximum(_reach(work.seconds, limit), _reach(weights, room))
        slowest, bounds = _search(work, stages, earliest, cost)
        if slowest <= limit or limit >= work.seconds[-1]:
            return bounds
        limit = slowest if bounds else 4 * limit


def smallest_split(work: Workload, stages: int) -> list[int]:
    """The split whose fullest IPU holds the least, to show how far a model is from fitting."""
    weights = _first_uses(work)
    limit = 2 * weights[-1] / stages
    while True:
        fullest, bounds = _search(work, stages, _reach(weights, limit), lambda starts, stop, memory: memory)
        if bounds and fullest <= limit:
            return bounds
        limit = fullest if bounds else 4 * limit


def _first_uses(work: Workload) -> np.ndarray:
    """The running total of weights where they are first used. A stage holds at least its share of it."""
    first = np.zeros(len(work.nodes) + 1)
    for index, residents in enumerate(work.residents):
        first[index + 1] = sum(
            n for kind, name, n in residents if kind == WEIGHTS and work.spans[str(name)][0] == index
        )
    return np.cumsum(first)


def _reach(total: np.ndarray, limit: float) -> np.ndarray:
    """For each stop, the earliest start from which `total` grows by at most `limit`, erring on the early side."""
    return np.searchsorted(total, total - limit * (1 + 1e-9))


def _search(work: Workload, stages: int, earliest: np.ndarray, cost: Cost) -> tuple[float, list[int] | None]:
    count, cuts = len(work.nodes), work.cuts()
    # best[k, p] is the lowest cost of the dearest stage when k stages cover the nodes before position p.
    best = np.full((stages + 1, count + 1), np.inf)
    best[0, 0] = 0
    choice = np.zeros(best.shape, np.int64)
    rows = np.arange(stages)
    after = (stages - 1 - rows)[:, None]
    for stop, latest in work.sweep():
        first = earliest[stop]
        if not cuts[stop] or first == stop:
            continue
        starts = np.arange(first, stop)
        held = np.cumsum(latest[:, first:stop][:, ::-1], axis=1)[:, ::-1]
        peak = np.maximum.accumulate(work.live[first:stop][::-1])[::-1]
        dearest = np.maximum(
            best[:-1, first:stop], cost(starts, stop, work.memory(starts, stop, after, held, peak).total)
        )
        winners = dearest.argmin(axis=1)
        best[1:, stop], choice[1:, stop] = dearest[rows, winners], first + winners
    if best[stages, count] == np.inf:
        return np.inf, None
    bounds = [count]
    for stage in range(stages, 0, -1):
        bounds.append(int(choice[stage, bounds[-1]]))
    return best[stages, count], bounds[::-1]
