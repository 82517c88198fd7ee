"""The time and the memory of every stage that runs from one of some cuts to another.

Each array is indexed by [start, stop], as numbers of cuts. `at` picks from it, with two numbers or two slices.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any, Container, NamedTuple, Sequence

import numpy as np

from ipu.builder.records.costs import copy_cycles
from ipu.compiler.planning.backward import is_checkpoint
from ipu.compiler.planning.chips import LINK_LATENCY
from ipu.compiler.planning.holdings import Holdings
from ipu.compiler.planning.memory import RUNTIME_BYTES, Memory
from ipu.compiler.planning.order import running_total
from ipu.compiler.planning.rounds import COPIES, most_bytes
from ipu.compiler.planning.settings import Conditions
from ipu.compiler.planning.workload import Resident, Workload
from ipu.ir.graph import Value

_FOR_LOOPS = 0.015  # of an IPU, kept free for the code and the results of entry points' loops that are still to come


class Load(NamedTuple):
    """What one IPU holds."""

    memory: Memory
    uneven: Any
    floor: Any  # the bytes of the tensors alone, which no setting of Poplar's changes


class Moments(NamedTuple):
    """The activations' bytes at each node, in the forward pass and in the backward pass."""

    forward: np.ndarray
    backward: np.ndarray


class _Priced(NamedTuple):
    compute: np.ndarray
    code: np.ndarray
    stashing: np.ndarray  # the activations of a stage with several micro-batches in flight
    last: np.ndarray  # and of one whose backward pass follows at once


class Table:
    def __init__(self, work: Workload, cuts: Sequence[int] | np.ndarray) -> None:
        self.work, self.cuts = work, np.asarray(cuts)
        self._priced: dict[float, _Priced] = {}
        self.residents = Resident(
            *(work.weights.between(self.cuts, row) if row.any() else self._spread(0) for row in work.residents)
        )
        crossing, passes = work.crossing[self.cuts], 2 if work.training else 1
        links = (self.cuts > 0)[:, None] * 1 + (self.cuts < len(work.nodes))
        self.streamed, crossed = self._sums(work.streamed), (crossing[:, None] + crossing) * passes
        # An IPU does not compute while it receives or sends. Gradients cross as their tensors did.
        self.link_seconds = LINK_LATENCY * links * passes + crossed / work.chip.link_rate
        self._buffers = crossed + self.streamed
        self._live, self._uneven = self._peaks(work.live), self._peaks(work.uneven)
        # Of the variables that the largest of a stage's rounds changes.
        self._copies = COPIES * np.clip(self._sums(running_total(work.knots)), 0, most_bytes(work.chip))
        self._copies += _FOR_LOOPS * work.chip.memory * work.is_merged
        if work.training:
            self._updated = self._peaks(work.updated)
            self._kept = self._bytes(work.kept)

    def _spread(self, values: Any) -> np.ndarray:
        return np.broadcast_to(values, (len(self.cuts),) * 2)

    def _sums(self, totals: np.ndarray) -> np.ndarray:
        return totals[self.cuts] - totals[self.cuts, None]

    def _peaks(self, values: np.ndarray) -> np.ndarray:
        count = len(self.cuts)
        blocks = np.maximum.reduceat(np.append(values, 0), self.cuts)
        later = np.arange(count)[:, None] < np.arange(count)
        return np.where(later, np.maximum.accumulate(np.where(later, np.roll(blocks, 1), -np.inf), axis=1), 0)

    @cached_property
    def _segments(self) -> np.ndarray:
        """For each node, the position after the checkpoint from which it is computed again."""
        after = [0, *(index + 1 if is_checkpoint(node) else 0 for index, node in enumerate(self.work.nodes))]
        return np.maximum.accumulate(after)[:-1]

    @cached_property
    def _received(self) -> np.ndarray:
        """What a stage reads and does not make. A tensor that only passes through is not kept for the backward pass."""
        touched, made = self.work.touched
        return self._bytes(touched) - self._bytes(made)

    @cached_property
    def _checkpoints(self) -> np.ndarray:
        """Those that a stage both makes and reads."""
        marked = {value for node in filter(is_checkpoint, self.work.nodes) for value in node.outputs}
        touched, made = (self._bytes(each, marked) for each in self.work.touched)
        return made + self._bytes(self.work.read, marked) - touched

    def _bytes(self, holdings: Holdings, only: Container[Value] | None = None) -> np.ndarray:
        sizes = [value.info.nbytes if only is None or value in only else 0 for value in holdings.keys]
        return holdings.between(self.cuts, np.array(sizes, float))

    def moments(self, proportion: float, *, stashes: bool) -> Moments:
        """Without a stash or recomputation, these include all that was kept since the first node."""
        work, prices = self.work, self.work.prices(proportion)
        forward = work.live + prices.scratch
        if not (work.training and work.backward):
            return Moments(forward, np.zeros_like(forward))
        saved, held, backward = (
            work.backward.saved,
            work.backward.held,
            work.backward.gradients + prices.backward_scratch,
        )
        if stashes and not work.training.recompute:  # each tensor is restored for the gradient that reads it
            return Moments(forward, backward + saved)
        kept = held[1:] - (held[self._segments] if work.training.recompute else 0)
        return Moments(kept + np.maximum(work.live - saved, 0) + prices.scratch, kept + backward)

    def _activations(self, proportion: float, *, stashes: bool) -> np.ndarray:
        work, (forward, backward) = self.work, self.moments(proportion, stashes=stashes)
        if not (work.training and work.backward):
            return self._peaks(forward)
        # Without an accumulator, each weight's gradient waits until the pass is over (delayVarUpdates).
        late = running_total(work.backward.weight_gradients) * (not work.training.accumulate)
        peaks = np.maximum(self._peaks(forward), self._peaks(backward - late[:-1]) + late[self.cuts])
        if stashes or work.training.recompute:
            return peaks
        return np.maximum(peaks - work.backward.held[self.cuts], 0)  # the rest is counted as its stash

    def priced(self, proportion: float) -> _Priced:
        if proportion not in self._priced:
            work, prices = self.work, self.work.prices(proportion)
            compute, recomputes = self._sums(prices.seconds), work.training and work.training.recompute
            if recomputes:  # but for what follows the last checkpoint
                ends = np.where(self.cuts == len(work.nodes), self._segments[-1], self.cuts)
                compute = compute + np.maximum(prices.forward[ends] - prices.forward[self.cuts, None], 0)
            stashing = self._activations(proportion, stashes=True)
            last = self._activations(proportion, stashes=False) if work.training and not recomputes else stashing
            self._priced[proportion] = _Priced(compute, work.code.between(self.cuts, prices.code), stashing, last)
        return self._priced[proportion]

    def seconds(self, at: Any, proportion: float, host_rate: float) -> Any:
        return self.priced(proportion).compute[at] + self.link_seconds[at] + self.streamed[at] / host_rate

    def held(self, at: Any) -> Resident:
        return Resident(*(part[at] for part in self.residents))

    def load(self, at: Any, after: int, proportion: float, conditions: Conditions) -> Load:
        """Of an IPU with this stage alone, which `after` more stages follow."""
        priced = self.priced(proportion)
        moving = self.moving(at, after, proportion, conditions)
        return together(moving, self.held(at), priced.code[at], conditions)

    def moving(self, at: Any, after: int, proportion: float, conditions: Conditions) -> Load:
        """The part of a stage's load that is not weights or code."""
        priced, training, buffers = self.priced(proportion), self.work.training, self._buffers[at]
        activations, stash, surely = (priced.stashing if after else priced.last)[at] + self._copies[at], 0, 0
        if training:
            in_flight, kept = 2 * after + 1, self._kept[at]  # micro-batches that have gone forward and not come back
            stash = surely = kept * in_flight
            if training.recompute:
                received = self._received[at] * (kept > 0)
                stash, surely = (received * (after > 0) + self._checkpoints[at]) * in_flight, received * 2 * after
            # Weights are updated one at a time, when no activation is live.
            loaded = 1 + training.optimizer_states * conditions.settings.offload
            update = 4 * self._updated[at] * (loaded / conditions.shards + (conditions.replicas > 1))
            activations = np.maximum(activations, update - (0 if after else stash))
        return Load(Memory(0, 0, 0, activations, buffers, stash), self._uneven[at], self._live[at] + buffers + surely)


def together(moving: Load, held: Resident, code: Any, conditions: Conditions) -> Load:
    optimizer = held.optimizer + held.state * (not conditions.settings.offload) / conditions.shards
    activations = moving.memory.activations + held.waiting
    memory = Memory(held.weights, optimizer, code + RUNTIME_BYTES, activations, *moving.memory[4:])
    return Load(memory, moving.uneven + held.uneven, moving.floor + held.weights + optimizer + RUNTIME_BYTES)


def beside(one: Load, other: Load) -> Load:
    """Stages of one IPU take turns with the memory for activations."""
    memory = Memory(*(a + b for a, b in zip(one.memory, other.memory)))
    memory = memory._replace(activations=np.maximum(one.memory.activations, other.memory.activations))
    return Load(memory, np.maximum(one.uneven, other.uneven), np.maximum(one.floor, other.floor))


def update_seconds(held: Resident, conditions: Conditions) -> float:
    """Once a step: the replicas sum their gradients around a ring, and the optimizer reads and writes its tensors."""
    chip, replicas = conditions.chip, conditions.replicas
    ring = 2 * held.trained * (replicas - 1) / replicas / chip.link_rate
    state = held.state / conditions.shards
    streamed = 2 * state / chip.streaming_rate if conditions.settings.offload else 0
    return float(ring + streamed + copy_cycles(2 * (held.trained + held.optimizer + state)) / chip.clock)
