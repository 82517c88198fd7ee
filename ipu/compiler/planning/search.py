"""The best contiguous split of a workload, with a memory proportion for each IPU, by dynamic programming.

A stage that fits costs its time. One that does not costs more than any time, and the more the fuller it is. So the
split whose dearest stage is cheapest is the fastest that fits or, if none does, the one that comes nearest.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from ipu.compiler.planning.cuts import Cuts, thinned
from ipu.compiler.planning.memory import bounds, verdict
from ipu.compiler.planning.settings import Conditions
from ipu.compiler.planning.table import Load, Table, beside, together, update_seconds
from ipu.compiler.planning.workload import Resident, Workload

MOST_CUTS = 160  # that are tried at once. With more, the search closes in on the best of a sample.
_NEARBY = 12  # cuts tried around each bound, as it closes in
Need = Callable[[Load], Any]


def likely_most(load: Load) -> Any:
    return bounds(load.memory, load.uneven)[1]


def floor(load: Load) -> Any:
    return load.floor


class Found(NamedTuple):
    """Stage k runs the nodes from bounds[k] to bounds[k + 1] on ipus[k]. Later fields have an entry for each IPU."""

    cost: float
    bounds: list[int]
    ipus: list[int]
    proportions: list[float]
    seconds: list[float]
    loads: list[Load]
    update_seconds: float

    def verdict(self, capacity: int) -> str:
        low, high = np.max([bounds(load.memory, load.uneven) for load in self.loads], axis=0)
        return verdict(low, high, capacity)


class Search:
    """Over the cuts of one table, for `count` IPUs. With `returns`, the table's last stage is on the first of them."""

    def __init__(
        self, table: Table, returns: bool, count: int, conditions: Conditions, need: Need = likely_most
    ) -> None:
        self._table, self._returns, self._count, self._conditions, self._need = table, returns, count, conditions, need
        self._end, self._host_rate = len(table.cuts) - 1 - returns, conditions.host_rate(count)
        self._tail = (self._end, self._end + 1)
        if returns:
            work, spans = table.work, [(0, table.cuts[1]), (table.cuts[-2], table.cuts[-1])]
            first, last = (work.weights.within([span]) for span in spans)
            self._tail_held = Resident(*work.residents @ (last & ~first))
            self._tail_stash = Resident(*work.residents @ (last & first)).waiting * count

    def _held(self, ipu: int, at: Any) -> Resident:
        held = self._table.held(at)
        return Resident(*map(np.add, held, self._tail_held)) if self._returns and not ipu else held

    def _stage(self, ipu: int, at: Any, proportion: float) -> tuple[Any, Load]:
        table, conditions = self._table, self._conditions
        seconds, code = table.seconds(at, proportion, self._host_rate), table.priced(proportion).code[at]
        moving = table.moving(at, self._count - 1 - ipu + self._returns, proportion, conditions)
        if self._returns and not ipu:
            tail = table.moving(self._tail, 0, proportion, conditions)
            moving = beside(
                moving, tail._replace(memory=tail.memory._replace(stash=tail.memory.stash + self._tail_stash))
            )
            seconds = seconds + table.seconds(self._tail, proportion, self._host_rate)
            code = code + table.priced(proportion).code[self._tail]
        return seconds, together(moving, self._held(ipu, at), code, conditions)

    def _costs(self, ipu: int, at: Any) -> list[Any]:
        """Under each proportion that the IPU may have."""
        capacity, costs = self._conditions.chip.memory, []
        for proportion in self._conditions.settings.proportions(ipu):
            seconds, load = self._stage(ipu, at, proportion)
            need = self._need(load)
            costs.append(np.where(need <= capacity, seconds, self._never * need / capacity))
            if np.all(need <= capacity):
                break
        return costs

    @property
    def _never(self) -> float:
        """More seconds than any stage takes."""
        return 1 + 100 * float(
            self._table.seconds((0, -1), self._conditions.settings.proportions(0)[0], self._host_rate)
        )

    def best(self, windows: Sequence[slice] | None = None) -> Found | None:
        """`windows` has the cuts to try for each bound between two stages. None if there are too few."""
        windows = [
            slice(0, 1),
            *(windows or [slice(1, self._end)] * (self._count - 1)),
            slice(self._end, self._end + 1),
        ]
        if self._end < self._count:
            return None
        stages, first = list(enumerate(zip(windows, windows[1:]))), self._conditions.settings.proportions
        found = self._found([self._stage(ipu, at, first(ipu)[0])[0] for ipu, at in stages], windows)
        if found and all(
            a == first(ipu)[0] and self._need(b) <= self._conditions.chip.memory
            for ipu, (a, b) in enumerate(zip(found.proportions, found.loads))
        ):
            return found  # far quicker, and the answer if it happens to fit
        return self._found([np.min(self._costs(ipu, at), axis=0) for ipu, at in stages], windows)

    def _found(self, costs: list[np.ndarray], windows: Sequence[slice]) -> Found | None:
        numbers = [np.arange(window.start, window.stop) for window in windows]
        costs = [np.where(a[:, None] < b, cost, np.inf) for cost, a, b in zip(costs, numbers, numbers[1:])]
        dearest = _cheapest(costs, np.maximum)[0]
        if dearest == np.inf:
            return None
        # Of the splits that are as good, the most even one.
        picks = _cheapest([np.where(cost <= dearest, cost**2, np.inf) for cost in costs], np.add)[1]
        chosen = [int(window[pick]) for window, pick in zip(numbers, picks)]
        rows = []
        for ipu, at in enumerate(zip(chosen, chosen[1:])):
            each = self._costs(ipu, at)
            proportion = self._conditions.settings.proportions(ipu)[int(np.argmin(each))]
            update = update_seconds(self._held(ipu, at), self._conditions)
            rows.append((float(min(each)), proportion, *self._stage(ipu, at, proportion), update))
        cost, proportions, seconds, loads, updates = map(list, zip(*rows))
        places = self._table.cuts[[*chosen, *[-1] * self._returns]].tolist()
        return Found(
            max(cost), places, [*range(self._count), *[0] * self._returns], proportions, seconds, loads, max(updates)
        )


def _cheapest(costs: Sequence[np.ndarray], join: Any) -> tuple[float, list[int]]:
    """The path through these matrices, each from a row to a column, whose joined costs are least."""
    best, choices = np.zeros(1), []
    for cost in costs:
        joined = join(best[:, None], cost)
        choices.append(joined.argmin(axis=0))
        best = joined.min(axis=0)
    path = [0]
    for choice in reversed(choices):
        path.append(int(choice[path[-1]]))
    return float(best[0]), path[::-1]


def table_of(work: Workload, positions: np.ndarray, returns: bool) -> Table:
    return Table(work, [*positions, *[len(work.nodes)] * returns])


def best_split(work: Workload, cuts: Cuts, count: int, need: Need = likely_most) -> Found | None:
    """Exact up to MOST_CUTS. None if there are too few cuts."""
    every, windows = cuts.positions, None
    tried = thinned(work, every, max(MOST_CUTS, 3 * count)) if count > 1 else every[[0, -1]]
    while True:
        found = Search(table_of(work, tried, cuts.returns), cuts.returns, count, work.conditions, need).best(windows)
        if found is None or len(tried) == len(every):
            return found
        inner = found.bounds[1:count]
        reach = 1 if windows else 2
        around = (tried[np.clip([at - reach, at + reach], 0, len(tried) - 1)] for at in np.searchsorted(tried, inner))
        nearby = [every[(every >= low) & (every <= high)] for low, high in around]
        if all(np.isin(each, tried).all() for each in nearby):
            return found
        nearby = [np.union1d(thinned(work, each, _NEARBY), [bound]) for each, bound in zip(nearby, inner)]
        tried = np.unique(np.concatenate([every[[0, -1]], *nearby]))
        windows = [slice(*np.searchsorted(tried, [each[0], each[-1] + 1])) for each in nearby]
