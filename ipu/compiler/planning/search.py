"""The best contiguous split of a workload, found exactly by dynamic programming.

Trying every stage would be quadratic in the nodes. So a search drops a start for good once the stage that begins
there has outgrown a limit on its time or its memory. That loses nothing if the best split found is within the
limit; if it is not, its cost is a limit that is certain to be enough.
"""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import numpy as np

from ipu.compiler.planning import estimates
from ipu.compiler.planning.workload import KEPT, Workload

DROP_EVERY = 16  # stops, since looking for starts to drop costs as much as a stop does


_Goal = enum.Enum("_Goal", "TIME TIME_THAT_FITS MEMORY")


class _Found(NamedTuple):
    cost: float
    bounds: list[int] | None
    limited: bool  # whether the limit dropped any start, so that a higher one might find more


def fastest_split(work: Workload, stages: int) -> list[int] | None:
    """The positions, from 0 to the end, that bound the split with the fastest slowest stage. None if none fits."""
    if work.resident_bytes[:KEPT].sum() > stages * work.chip.memory or work.live.max() > work.chip.memory:
        return None
    limit = 1.25 * work.seconds[-1] / stages
    if work.resident_bytes.sum() <= stages * work.chip.memory:
        found = _search(work, stages, limit, _Goal.TIME)  # far quicker, and the answer if it happens to fit
        if found.bounds and found.cost <= limit and estimates.pipeline(work, found.bounds, range(stages)).fits:
            return found.bounds
    return _deepen(work, stages, limit, _Goal.TIME_THAT_FITS)


def smallest_split(work: Workload, stages: int) -> list[int]:
    """The split whose fullest IPU holds the least, to show how far a model is from fitting."""
    share = work.resident_bytes[:KEPT].sum() / stages + work.resident_bytes[KEPT] / 2
    bounds = _deepen(work, stages, 1.25 * max(share, work.chip.memory), _Goal.MEMORY)
    assert bounds, "without a capacity every split is possible"
    return bounds


def _deepen(work: Workload, stages: int, limit: float, goal: _Goal) -> list[int] | None:
    while True:
        found = _search(work, stages, limit, goal)
        if found.cost <= limit or not found.limited:
            return found.bounds
        limit = found.cost if found.bounds else 2 * limit


def _memory(work: Workload, starts: np.ndarray, stop: int, after: np.ndarray, latest: np.ndarray) -> tuple[Any, Any]:
    """The bytes of the stage from each start, in all and in buffers."""
    span = slice(starts[0], stop)
    held = [np.cumsum(row[span][::-1])[::-1] if used else 0 for row, used in zip(latest, work.resident_bytes)]
    memory = work.memory(starts, stop, after, held, np.maximum.accumulate(work.live[span][::-1])[::-1])
    return memory.total, memory.buffers


def _search(work: Workload, stages: int, limit: float, goal: _Goal) -> _Found:
    count, cuts = len(work.nodes), work.cuts.copy()
    cuts[:count] &= stages > 1
    # best[k, p] is the lowest cost of the dearest stage when k stages cover the nodes before position p.
    best = np.full((stages + 1, count + 1), np.inf)
    best[0, 0] = 0
    choice = np.zeros(best.shape, np.int64)
    after = np.arange(stages)[::-1, None]
    first = low = 0  # every start before `first` is dropped, and so is every stage before `low`
    stops, limited, by_memory = 0, False, goal is _Goal.MEMORY
    nothing = np.zeros(0)
    for stop, latest in ((p + 1, nothing) for p in range(count)) if goal is _Goal.TIME else work.sweep():
        if not cuts[stop]:
            continue
        starts, before = np.arange(first, stop), best[low:stages, first:stop]
        total, buffers = (0, 0) if goal is _Goal.TIME else _memory(work, starts, stop, after[low:], latest)
        cost = total if by_memory else np.where(total <= work.chip.memory, work.stage_seconds(starts, stop), np.inf)
        dearest = np.maximum(before, cost)
        winners = dearest.argmin(axis=1)
        best[low + 1 :, stop], choice[low + 1 :, stop] = dearest[np.arange(stages - low), winners], first + winners
        stops += 1
        if stops % DROP_EVERY == 0 and stop < count:
            # What crosses the links may shrink as a stage grows. These floors under its cost can only rise.
            lasting = total - buffers
            floor = lasting if by_memory else work.seconds[stop] - work.seconds[first:stop]
            possible = np.isfinite(before) & (by_memory or lasting <= work.chip.memory)
            alive = possible & (floor <= limit)
            limited = limited or not np.array_equal(alive, possible)
            if not alive.any():
                break
            first, low = first + alive.any(axis=0).argmax(), low + alive.any(axis=1).argmax()
    if best[stages, count] == np.inf:
        return _Found(np.inf, None, limited)
    bounds = [count]
    for stage in range(stages, 0, -1):
        bounds.append(int(choice[stage, bounds[-1]]))
    return _Found(best[stages, count], bounds[::-1], limited)
