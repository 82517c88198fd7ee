"""The configurations of one model at one micro-batch and precision, each with its best split."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from ipu.compiler import passes
from ipu.compiler.planning.cuts import Cuts, free_cuts, layer_cuts, thinned
from ipu.compiler.planning.memory import VERDICTS, bounds
from ipu.compiler.planning.order import running_order, static_nodes
from ipu.compiler.planning.plan import step_seconds
from ipu.compiler.planning.search import Found, Search, table_of
from ipu.compiler.planning.settings import Conditions, Settings
from ipu.compiler.planning.workload import Workload
from ipu.ir.graph import Module

_CUTS = 40  # tried in a model without layers
_IN_LAYERS = 0.6  # of the time, below which cuts between layers are too few
_IDLE = 0.03  # of the busiest IPU's time
_NEAR = 0.99  # of the best throughput. A plainer configuration that reaches it is preferred.


class Goal(NamedTuple):
    pod: int
    max_latency: float | None
    global_batch: int
    is_hasty: bool = False  # a training step is as short as the pipeline allows

    def allows(self, latency: float) -> bool:
        return latency <= (self.max_latency or np.inf)


@dataclass(frozen=True)
class Candidate:
    """A way to run the model on the whole pod, with its estimates.

    Attributes:
        ipus: of one replica.
        layers_per_ipu: the split, if the model has layers.
        latency: in seconds; of a micro-batch, or in training of a step.
        fullest: the least, the likely and the most that the fullest tile holds, as shares of a tile.
    """

    micro_batch: int
    precision: str
    ipus: int
    replicas: int
    layers_per_ipu: Sequence[int] | None
    settings: Settings
    recompute: bool
    accumulation: int
    verdict: str
    samples_per_second: float
    latency: float
    fullest: tuple[float, float, float]
    has_idle_ipu: bool = field(default=False, repr=False)

    @property
    def rank(self) -> tuple[int, float]:
        """The best is least. Of those that overflow, that is the nearest to fitting."""
        speed = self.samples_per_second * (0.75 if self.has_idle_ipu else 1)
        return VERDICTS.index(self.verdict), self.fullest[1] if self.verdict == "overflows" else -speed

    def beats(self, other: Candidate) -> bool:
        return self.rank < (other.rank[0], other.rank[1] / _NEAR if other.rank[1] < 0 else other.rank[1])


class Variant:
    """A module, which is changed, with or without recomputation."""

    def __init__(self, module: Module, target: passes.Target, batch: int, precision: str, recompute: bool) -> None:
        training = target.training and replace(target.training, recompute=recompute, accumulate=True)
        target = replace(target, training=training, ipus=None)
        graph = passes.run(passes.TO_STAGES, module, target).graph
        self._work = work = Workload(graph, running_order(graph, static_nodes(graph)), target.conditions)
        self._facts: dict[str, Any] = {"micro_batch": batch, "precision": precision, "recompute": recompute}
        self._layers = len(target.layers)
        self._free = [Cuts(thinned(work, positions, _CUTS), returns) for positions, returns in free_cuts(work)]
        self._by_layer, self._ends = layer_cuts(work, target.layers)
        seconds = work.prices(target.settings.proportions(0)[0]).seconds
        start = next((place for place, before in self._ends.items() if not before), 0)
        if seconds[max(self._ends, default=0)] - seconds[start] < _IN_LAYERS * seconds[-1]:
            self._by_layer = []

    def candidates(self, goal: Goal, counts: Sequence[int], partials: Sequence[str]) -> Iterator[Candidate]:
        """The best for each number of IPUs in a replica."""
        works = [self._work.under(replace(self._work.conditions.settings, partials=each)) for each in partials]
        tables: dict[Any, Any] = {}
        for count in counts:
            best = None
            by_layer = count > 1 and any(len(cuts.positions) > count for cuts in self._by_layer)
            for work, cuts in itertools.product(works, self._by_layer if by_layer else self._free):
                if cuts.returns and count == 1:
                    continue
                if (key := (id(work), id(cuts))) not in tables:
                    tables[key] = table_of(work, *cuts)
                for conditions in _placements(work.conditions, goal.pod // count):
                    found = Search(tables[key], cuts.returns, count, conditions).best()
                    candidate = found and self._candidate(found, conditions, goal, by_layer)
                    if candidate and (best is None or candidate.beats(best)):
                        best = candidate
                    if not found or (
                        found.verdict(work.chip.memory) == "fits"
                        and min(found.proportions) == conditions.settings.proportions(0)[0]
                    ):
                        break  # more memory would not make it faster
            if best:
                yield best

    def _candidate(self, found: Found, conditions: Conditions, goal: Goal, by_layer: bool) -> Candidate | None:
        count, stages, interval = len(found.loads), len(found.ipus), float(max(found.seconds))
        samples, accumulation, latency = self._facts["micro_batch"] * conditions.replicas, 1, stages * interval
        seconds = interval
        if conditions.training:
            accumulation = _accumulation(found, samples, goal)
            seconds = latency = step_seconds(interval, stages, accumulation, found.update_seconds)
        if not accumulation or not seconds or not goal.allows(latency):
            return None
        capacity, before = (
            conditions.chip.memory,
            [0, *(self._ends.get(x, 0) for x in found.bounds[1:count]), self._layers],
        )
        low, high = np.max([bounds(load.memory, load.uneven) for load in found.loads], axis=0) / capacity
        likely = max(load.memory.total + load.uneven for load in found.loads) / capacity
        return Candidate(
            **self._facts,
            ipus=count,
            replicas=conditions.replicas,
            layers_per_ipu=np.diff(before).tolist() if by_layer else None,
            settings=replace(conditions.settings, memory_proportion=found.proportions),
            accumulation=accumulation,
            verdict=found.verdict(capacity),
            samples_per_second=samples * accumulation / seconds,
            latency=latency,
            fullest=(float(low), float(likely), float(high)),
            has_idle_ipu=bool(min(found.seconds) < _IDLE * interval),
        )


def _placements(conditions: Conditions, replicas: int) -> Iterator[Conditions]:
    """Where the optimizer's state may be, from the fastest place on."""
    moves = bool(conditions.training and conditions.training.optimizer_states)
    places = [(False, False)]
    if moves and replicas > 1:
        places.append((False, True))
    if moves and conditions.chip.streaming_rate:
        places.append((True, replicas > 1))
    for offload, shard in places:
        settings = replace(conditions.settings, offload=offload, shard=shard)
        yield replace(conditions, settings=settings, replicas=replicas)


def _accumulation(found: Found, samples: int, goal: Goal) -> int:
    """The least that comes near the throughput of the most that is allowed. 0 if that cannot fill the pipeline."""
    stages, interval = len(found.ipus), float(max(found.seconds))
    idle = step_seconds(interval, stages, 0, found.update_seconds) / interval  # intervals in a step
    most = goal.global_batch // samples
    most = min(most, int(goal.max_latency / interval - idle)) if goal.max_latency else most
    if most < 2 * stages - 1:
        return 0
    if goal.is_hasty:
        return 2 * stages - 1
    share = _NEAR * most / (most + idle)
    enough = max(share * idle / (1 - share), 2 * stages - 1, 2)
    return min(2 ** int(np.ceil(np.log2(enough))), most)
