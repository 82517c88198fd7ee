"""The Plan of a workload whose stages are chosen."""

from __future__ import annotations

import heapq
from dataclasses import replace
from functools import cached_property, reduce
from typing import Mapping, Sequence

import numpy as np

from ipu.compiler.planning.chips import LINK_LATENCY
from ipu.compiler.planning.memory import Memory
from ipu.compiler.planning.plan import Ipu, Plan, Stage
from ipu.compiler.planning.table import Load, Table, beside, together, update_seconds
from ipu.compiler.planning.workload import Resident, Workload
from ipu.ir.graph import Value

_LARGEST = 3


class Layout:
    """Stage k runs the nodes from bounds[k] to bounds[k + 1] on ipus[k].

    In a pipeline each works on a micro-batch of its own. If they take turns instead, a value goes straight to each IPU
    that reads it, when that does.
    """

    def __init__(
        self, work: Workload, bounds: Sequence[int], ipus: Sequence[int], *, takes_turns: bool = False
    ) -> None:
        self.work, self.ipus, self._takes_turns = work, ipus, takes_turns
        self.spans, self._table = list(zip(bounds, bounds[1:])), Table(work, bounds)

    def _stages_of(self, ipu: int) -> list[int]:
        return [stage for stage, home in enumerate(self.ipus) if home == ipu]

    def _held(self, stages: Sequence[int]) -> np.ndarray:
        return self.work.weights.within([self.spans[stage] for stage in stages])

    def _moving(self, stage: int, proportion: float) -> Load:
        after = len(self.spans) - 1 - stage
        return self._table.moving((stage, stage + 1), after, proportion, self.work.conditions)

    def load(self, ipu: int, proportion: float) -> Load:
        """Its stages share weights and code."""
        work, stages = self.work, self._stages_of(ipu)
        if self._takes_turns:
            live = self._turns[0][ipu]
            streams = sum(self._table.streamed[stage, stage + 1] for stage in stages)
            memory = Memory(0, 0, 0, (live + self._scratch(ipu, proportion)).max(), streams, 0)
            moving = Load(memory, 0, live.max() + streams)
        else:
            moving = reduce(beside, (self._moving(stage, proportion) for stage in stages))
            # A partial gradient waits through the stages between those that use its weight.
            shared = self._held(stages[:1]) & self._held(stages[-1:])
            waiting = Resident(*work.residents @ shared).waiting * (stages[-1] - stages[0])
            moving = moving._replace(memory=moving.memory._replace(stash=moving.memory.stash + waiting))
        code = work.prices(proportion).code @ work.code.within([self.spans[stage] for stage in stages])
        return together(moving, Resident(*work.residents @ self._held(stages)), code, work.conditions)

    def _scratch(self, ipu: int, proportion: float) -> np.ndarray:
        return (self.work.prices(proportion).scratch - self.work.reused) * (self._homes == ipu)

    @cached_property
    def _homes(self) -> np.ndarray:
        return np.repeat(self.ipus, [stop - start for start, stop in self.spans])

    @cached_property
    def _turns(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """At each node: the bytes live on each IPU, those received, and those sent."""
        work, count = self.work, len(self.work.nodes)
        held: dict[Value, dict[int, tuple[int, int]]] = {}  # on each IPU, the first and the last node that it lives at
        received, sent = np.zeros((2, count))
        for index, (node, ipu) in enumerate(zip(work.nodes, self._homes.tolist())):
            for value in filter(work.is_live, filter(None, (*work.operands[index], *node.outputs))):
                places = held.setdefault(value, {})
                if places and ipu not in places:
                    source, (first, _) = next(iter(places.items()))
                    places[source] = (first, index)
                    received[index] += value.info.nbytes
                    sent[first] += value.info.nbytes
                places[ipu] = (places.get(ipu, (index,))[0], index)
        live = np.zeros((max(self.ipus) + 1, count + 1))
        for value, places in held.items():
            for ipu, (first, last) in places.items():
                live[ipu, first] += value.info.nbytes
                live[ipu, last + 1] -= value.info.nbytes
        return np.cumsum(live, axis=1)[:, :-1], received, sent

    def plan(self, proportions: Mapping[int, float]) -> Plan:
        """`proportions` has that of each IPU."""
        work, conditions, training = self.work, self.work.conditions, self.work.training
        stages = [self._stage(stage, proportions[ipu]) for stage, ipu in enumerate(self.ipus)]
        ipus = [self._ipu(ipu, proportions[ipu]) for ipu in sorted(set(self.ipus))]
        plan = Plan(work.chip.name, work.chip.memory, bool(training), stages, ipus, not self._takes_turns)
        plan = replace(plan, settings=conditions.settings, replicas=conditions.replicas)
        plan = replace(plan, tensor_parallel=conditions.tensor_parallel, entry_seconds=self._entries(plan, proportions))
        if not training:
            return plan
        held = (Resident(*work.residents @ self._held(self._stages_of(ipu.index))) for ipu in ipus)
        update = max((update_seconds(each, conditions) for each in held), default=0)
        accumulation = training.accumulation or 2 * len(stages) - 1
        return replace(plan, recompute=training.recompute, accumulation=accumulation, update_seconds=update)

    def _entries(self, plan: Plan, proportions: Mapping[int, float]) -> dict[str, float]:
        """Whichever runs, the links and the host's streams carry the tensors of all."""
        names, common, own = self.work.conditions.entries, plan.interval, np.zeros(len(self.work.nodes))
        for (start, stop), ipu in zip(self.spans, self.ipus) if names else ():
            prices, at = self.work.prices(proportions[ipu]), slice(start, stop)
            own[at] = prices.running[at] * (self.work.entries[at] >= 0)
            common -= own[at] @ prices.taken[at]
        return {name: float(common + own[self.work.entries == index].sum()) for index, name in enumerate(names)}

    def _stage(self, stage: int, proportion: float) -> Stage:
        work, table, at, (start, stop) = self.work, self._table, (stage, stage + 1), self.spans[stage]
        link, sent = table.link_seconds[at], work.crossing[stop]
        if self._takes_turns:
            received, sent = (each[start:stop].sum() for each in self._turns[1:])
            link = LINK_LATENCY * (start > 0) + received / work.chip.link_rate
        host = table.streamed[at] / work.conditions.host_rate(max(self.ipus) + 1)
        shown, compute = work.shown(start, stop), table.priced(proportion).compute[at]
        names = shown[0].label, shown[-1].label
        return Stage(self.ipus[stage], *names, len(shown), float(compute), float(link), float(host), int(sent))

    def _ipu(self, ipu: int, proportion: float) -> Ipu:
        load, stages = self.load(ipu, proportion), self._stages_of(ipu)
        peak, tensors = self._peak(
            max(stages, key=lambda x: self._moving(x, proportion).memory.activations), proportion
        )
        weights = (key[0] for key, used in zip(self.work.weights.keys, self._held(stages)) if used)
        tensors += (
            (x.name, str(x.info), x.info.nbytes) for x in heapq.nlargest(_LARGEST, weights, lambda x: x.info.nbytes)
        )
        largest = heapq.nsmallest(_LARGEST, dict.fromkeys(tensors), key=lambda each: (-each[2], each[0]))
        return Ipu(ipu, Memory(*map(int, load.memory)), largest, peak, proportion, int(load.uneven), int(load.floor))

    def _peak(self, stage: int, proportion: float) -> tuple[str, list[tuple[str, str, int]]]:
        """The moment at which a stage is fullest, and the largest of what is live then."""
        work, (start, stop), after = self.work, self.spans[stage], len(self.spans) - 1 - stage
        moments = np.array(self._table.moments(proportion, stashes=after > 0))[:, start:stop]
        is_backward, index = divmod(int(moments.argmax()), stop - start)
        index += start
        node, prices = work.fullest(index, proportion), work.prices(proportion)
        priced = self._table.priced(proportion)
        if (
            self._moving(stage, proportion).memory.activations
            > (priced.stashing if after else priced.last)[stage, stage + 1]
        ):
            return f"the update of the weight of {work.nodes[start + int(work.updated[start:stop].argmax())].label}", []
        copies = {x: 1 for x, (a, b) in work.spans.items() if a <= index <= b and x.name and work.is_live(x)}
        if work.training and work.backward and not work.training.recompute:
            kept = work.backward.kept[start : stop if after else index + 1]
            copies.update((value, 2 * after + 1) for values in kept for value in values)
        largest = heapq.nlargest(_LARGEST, copies.items(), lambda item: item[0].info.nbytes * item[1])
        tensors = [(x.name, f"{count} of " * (count > 1) + str(x.info), count * x.info.nbytes) for x, count in largest]
        scratch = int((prices.backward_scratch if is_backward else prices.scratch)[index])
        return "the gradient of " * is_backward + node.label, [
            *tensors,
            *[(node.label, "temporaries", scratch)] * (scratch > 0),
        ]
