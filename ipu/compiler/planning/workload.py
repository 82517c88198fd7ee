"""A model as arrays along its running order, from which the time and memory of any contiguous stage follow.

Positions count the gaps between nodes: the stage (start, stop) runs nodes[start:stop].
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Hashable, Iterator, NamedTuple, Sequence

import numpy as np

from ipu.builder.autodiff.walk import backward_path
from ipu.builder.records.costs import copy_cycles, nbytes
from ipu.compiler.planning.chips import Chip
from ipu.compiler.planning.execution import ENTRY, Execution
from ipu.compiler.planning.order import static_nodes, tied_variables
from ipu.compiler.planning.training import Training
from ipu.ir.graph import Graph, Node, Value
from ipu.ir.record import Control, Cost, operands, record_of
from ipu.sdk import TILES

RUNTIME_BYTES = 32 * 1024 * TILES  # stacks, control code, library codelets and host exchange, on every IPU
LINK_LATENCY = 2e-6  # seconds to synchronise two IPUs
_CARRIED_COPIES = 3  # of a variable that a loop carries: the body's, the loop's own, and its result
# Bytes that a stage holds for as long as it runs, once however many of its nodes use them.
KINDS = WEIGHTS, OPTIMIZER, CODE, KEPT = range(4)


class Resident(NamedTuple):
    kind: int
    key: Hashable
    nbytes: int


class Memory(NamedTuple):
    """Estimated bytes on one IPU."""

    weights: Any
    optimizer: Any  # gradient accumulators and optimizer state
    code: Any
    activations: Any  # at the fullest moment, with the running op's scratch space
    buffers: Any  # for what crosses the links and the host's streams
    stash: Any  # kept for the backward pass

    @property
    def total(self) -> Any:
        return sum(self)


@dataclass(frozen=True)
class Conditions:
    """What an estimate depends on beside the graph."""

    chip: Chip
    training: Training | None = None
    execution: Execution = field(default_factory=Execution)
    costs: dict[Hashable, Cost] = field(default_factory=dict)  # those worked out already, by signature


def _signature(node: Node) -> Hashable:
    """Equal for ops that cost the same, and that PopART's outlining compiles once."""
    if node.bodies:
        return node
    attrs = repr(node.own_attrs) if node.attrs else "{}"
    return (node.domain, node.op, attrs, *[value.info for value in (*node.inputs, *node.outputs) if value.name])


def _running_total(values: Any) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(values)])


class Workload:
    """The estimates for `nodes`, which are the graph's in an order that it can run in.

    A `nested` graph holds its inputs and outputs throughout, and leaves what it reads from outside to its owner.
    """

    def __init__(self, graph: Graph, nodes: Sequence[Node], conditions: Conditions, *, nested: bool = False) -> None:
        self.graph, self.nodes, self.conditions = graph, nodes, conditions
        self.chip, self.training = conditions.chip, conditions.training
        self.outer = set(graph.captured()) if nested else set()
        self.operands = [[value for value in operands(node) if value not in self.outer] for node in nodes]
        self.loss = self.training and graph.find(self.training.loss)
        self.tied = set() if nested else tied_variables(graph, self.training)
        self.spans = self._spans(nested)
        self.residents: list[list[Resident]] = []
        self._add_ops()
        self._add_tensors()

    def _spans(self, nested: bool) -> dict[Value, tuple[int, int]]:
        """The first and last node that each value is live at. An input arrives where it is first used."""
        spans = dict.fromkeys(self.graph.inputs, (0, len(self.nodes) - 1)) if nested and self.nodes else {}
        for index, node in enumerate(self.nodes):
            for value in (*self.operands[index], *node.outputs):
                first, last = spans.get(value, (index, index))
                spans[value] = (first, index if index > last else last)
        for value in filter(spans.__contains__, self.graph.outputs) if nested else ():
            spans[value] = (spans[value][0], len(self.nodes) - 1)
        return spans

    def _add_ops(self) -> None:
        known, training = self.conditions.costs, self.training
        trained = filter(training.changes, self.tied) if training else ()
        path = set(backward_path(self.graph, [self.loss], trained, zeros=True).nodes) if self.loss else set()
        viewed: dict[Value, Value] = {}  # a view to the value whose memory it shares
        forward, backward, self.scratch = np.zeros((3, len(self.nodes)))
        self.in_place = []
        for index, node in enumerate(self.nodes):
            key, record, inputs = _signature(node), record_of(node), self.operands[index]
            cost = known.get(key) or known.setdefault(key, record.cost(node))
            held = [Resident(CODE, (key, node in path), cost.code * (3 if node in path else 1))]
            if record.control:
                cost = self._with_bodies(node, record.control, cost, held, node in path)
            forward[index], self.scratch[index] = cost.cycles, cost.scratch
            self.in_place.append(cost.in_place)
            for value in inputs:
                if value.weight is not None:
                    held += self._weight(value, node)
            if training and record.view and len(inputs) == 1 and node.outputs[0].info.size >= inputs[0].info.size:
                viewed[node.outputs[0]] = viewed.get(inputs[0], inputs[0])
            if node in path:
                backward[index] = cost.cycles * cost.backward
                kept = dict.fromkeys(viewed.get(value, value) for value in record.saves(node))
                held += [Resident(KEPT, value, value.info.nbytes) for value in kept if value.weight is None]
            self.residents.append(held)
        distinct = {resident for held in self.residents for resident in held}
        self.resident_bytes = np.array([sum(r.nbytes for r in distinct if r.kind == kind) for kind in KINDS], float)
        forward *= self._taken(forward)
        self.forward, self.seconds = (_running_total(x) / self.chip.clock for x in (forward, forward + backward))

    def _weight(self, value: Value, node: Node) -> list[Resident]:
        size = value.info.nbytes
        if value.is_constant:  # PopART gives each graph that uses it one of its own
            return [Resident(WEIGHTS, (value, self.graph), size)]
        if (
            ENTRY in node.attrs and not node.bodies and value in self.tied
        ):  # the loop of its entry point is still to come
            size *= 1 + _CARRIED_COPIES
        held = [Resident(OPTIMIZER if value.role and value.origin else WEIGHTS, value, size)]
        if self.training and self.training.changes(value):
            held.append(Resident(OPTIMIZER, value, self.training.optimizer_bytes(value.info)))
        return held

    def _with_bodies(self, node: Node, control: Control, cost: Cost, held: list[Resident], trained: bool) -> Cost:
        """Only one body runs at a time, but all hold their code and their constants."""
        cycles = scratch = 0.0
        for body in node.bodies.values():
            work = Workload(body, body.nodes, replace(self.conditions, training=None), nested=True)
            copied = nbytes([value for value in work.outer if self.conditions.execution.copies(value, control)])
            cycles = max(cycles, copy_cycles(copied) + control.runs(node) * work.seconds[-1] * self.chip.clock)
            scratch = max(scratch, copied + work.live.max(initial=0))
            held += (resident for residents in work.residents for resident in residents)
            results = (
                value for inner in body.walk() if trained and not record_of(inner).view for value in inner.outputs
            )
            held += (Resident(KEPT, value, value.info.nbytes) for value in results)
        return cost._replace(cycles=cost.cycles + cycles, scratch=cost.scratch + int(scratch))

    def _taken(self, cycles: np.ndarray) -> Any:
        """Of several entry points only one runs, and the time is that of the slowest."""
        entries = np.array([node.attrs.get(ENTRY, -1) for node in self.nodes], int)
        return (entries < 0) | (entries == np.bincount(entries + 1, cycles * (entries >= 0), minlength=1).argmax() - 1)

    def is_live(self, value: Value) -> bool:
        """Whether it takes memory for its span alone. A view of a weight, such as its transpose, is the weight."""
        while (
            (node := value.producer) and (record_of(node).removed or record_of(node).view) and len(operands(node)) == 1
        ):
            value = node.inputs[0]
        return value.weight is None

    def _add_tensors(self) -> None:
        count = len(self.nodes)
        live, crossing = [0] * (count + 1), [0] * (count + 1)
        streamed_in, streamed_out, self.reused = np.zeros((3, count))
        for value, (first, last) in self.spans.items():
            if value.weight is None and value.name:
                size = value.info.nbytes
                crossing[first + 1] += size
                crossing[last + 1] -= size
                if self.is_live(value):
                    live[first] += size
                    live[last + 1] -= size
        for streamed, values in ((streamed_in, self.graph.inputs), (streamed_out, self.graph.outputs)):
            for value in filter(self.spans.__contains__, values):
                streamed[self.spans[value][0]] += value.info.nbytes
        for index, node in enumerate(self.nodes):
            if self.in_place[index] and self.is_live(node.outputs[0]):
                # The result takes over the memory of an input that dies here. A view of a weight needs none.
                view = record_of(node).view
                free = [
                    value.info.nbytes
                    for value in self.operands[index]
                    if (self.spans[value][1] == index if self.is_live(value) else view)
                ]
                self.reused[index] = min(max(free, default=0), nbytes(node.outputs))
        self.live = np.cumsum(live, dtype=float)[:-1] - self.reused + self.scratch
        self.crossing = np.cumsum(crossing, dtype=float)  # bytes that a cut at each position sends to the next IPU
        self.checkpoint = self.crossing.mean()  # what recomputation must keep to start again from a position
        self.streamed_in = _running_total(streamed_in)
        self.streamed = self.streamed_in + _running_total(streamed_out)

    def tied_weights(self) -> list[tuple[Value, int, int]]:
        """The spans that no cut may fall in. Entry points that use a weight alike must find it on the same IPU."""
        spans = {(value, 0): span for value, span in self.spans.items() if value in self.tied}
        seen: Counter[tuple[Value, int]] = Counter()
        for index, node in enumerate(self.nodes):
            for value in self.operands[index] if ENTRY in node.attrs else ():
                if value.is_variable and value not in self.tied:
                    seen[value, node.attrs[ENTRY]] += 1
                    key = (value, seen[value, node.attrs[ENTRY]])
                    spans[key] = (spans.get(key, (index,))[0], index)
        return [(value, first, last) for (value, _), (first, last) in spans.items()]

    @cached_property
    def cuts(self) -> np.ndarray:
        """Whether a stage may start or stop at each position."""
        count, static = len(self.nodes), static_nodes(self.graph)
        allowed = np.array([True, *(node not in static and not record_of(node).removed for node in self.nodes)])
        # A stage ends with a node that PopART does not fold or remove, since an empty stage would be a gap. The
        # last stage needs such a node as well, and in training it is the loss.
        last = self.spans[self.loss][0] if self.loss else np.flatnonzero(allowed)[-1] - 1
        allowed[max(last, 0) + 1 :] = False
        for _, first, last in self.tied_weights():
            allowed[first + 1 : last + 1] = False
        allowed[count] = True
        return allowed

    # From here on `start` and `after`, the number of later stages, may be arrays that broadcast together.

    def compute_seconds(self, start: Any, stop: int) -> Any:
        seconds = self.seconds[stop] - self.seconds[start]
        if self.training and self.training.recompute:
            # The last stage of a pipeline runs its backward pass at once, so it has nothing to compute again.
            again = (stop < len(self.nodes)) | (start == 0)
            seconds = seconds + again * (self.forward[stop] - self.forward[start])
        return seconds

    def link_seconds(self, start: Any, stop: int) -> Any:
        """An IPU does not compute while it receives or sends. Gradients cross as their tensors did."""
        links = LINK_LATENCY * (start > 0) + LINK_LATENCY * (stop < len(self.nodes))
        return (links + (self.crossing[start] + self.crossing[stop]) / self.chip.link_rate) * (
            2 if self.training else 1
        )

    def host_seconds(self, start: Any, stop: int) -> Any:
        return (self.streamed[stop] - self.streamed[start]) / self.chip.host_rate

    def stage_seconds(self, start: Any, stop: int) -> Any:
        return self.compute_seconds(start, stop) + self.link_seconds(start, stop) + self.host_seconds(start, stop)

    def memory(self, start: Any, stop: int, after: Any, held: Any, peak: Any) -> Memory:
        """`held` is the stage's resident bytes of each kind, and `peak` the most that `live` reaches in it."""
        stash = 0
        if self.training:
            in_flight = 2 * after + 1  # micro-batches that have gone forward and not yet come back
            stash = held[KEPT] * in_flight
            if self.training.recompute:
                received = self.crossing[start] + self.streamed_in[stop] - self.streamed_in[start]
                stash = held[KEPT] + received * (in_flight - 1) * (held[KEPT] > 0)
                if stop == len(self.nodes):
                    # One IPU keeps checkpoints, spaced so that they take as much as the activations between two.
                    stash = np.where(start == 0, np.minimum(stash, 2 * np.sqrt(held[KEPT] * self.checkpoint)), stash)
        links = (self.crossing[start] + self.crossing[stop]) * (2 if self.training else 1)
        buffers = links + self.streamed[stop] - self.streamed[start]
        return Memory(held[WEIGHTS], held[OPTIMIZER], held[CODE] + RUNTIME_BYTES, peak, buffers, stash)

    def sweep(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each stop with a [kind, node] array of the residents' bytes, each at its last use before the stop.

        Summed from a start to the stop, it counts every resident of that stage once.
        """
        latest = np.zeros((len(KINDS), len(self.nodes)))
        seen: dict[tuple[int, Hashable], int] = {}
        for index, residents in enumerate(self.residents):
            for kind, key, size in residents:
                if (kind, key) in seen:
                    latest[kind, seen[kind, key]] -= size
                seen[kind, key] = index
                latest[kind, index] += size
            yield index + 1, latest
