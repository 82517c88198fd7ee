"""A model as arrays along its running order, from which the time and memory of any contiguous stage follow.

Positions count the gaps between nodes: the stage (start, stop) runs nodes[start:stop].
"""

from __future__ import annotations

from typing import Any, Hashable, Iterator, NamedTuple, Sequence

import numpy as np

from ipu.builder.ir import Model, Node
from ipu.compiler import costs
from ipu.compiler.chips import TILES, Chip
from ipu.compiler.training import Training, backward_cycles, differentiated, kept_for_backward

RUNTIME_BYTES = 32 * 1024 * TILES  # stacks, control code, library codelets and host exchange, on every IPU
LINK_LATENCY = 2e-6  # seconds to synchronise two IPUs
_REMOVED = ("Detach", "Identity", "Nop")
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


def static_nodes(model: Model) -> set[Node]:
    """The nodes that depend on no input and no state, such as the transpose of a weight."""
    fixed = {"", *model.constants, *model.variables} - tied_variables(model, None)
    found = set()
    for node in model.nodes:
        if node.inputs and fixed.issuperset(node.inputs) and node.op != "Dropout":
            found.add(node)
            fixed.update(node.outputs)
    return found


def tied_variables(model: Model, training: Training | None) -> set[str]:
    """The variables that change as the model runs, and so cannot be copied to a second IPU."""
    tied = {name for name in model.variables if training and training.trains(name, model)}
    for node in model.nodes:
        if node.op == "CopyVarUpdate":
            tied.add(node.inputs[0])
        elif node.op == "BatchNormalization" and len(node.outputs) > 1:  # it updates its statistics
            tied.update(name for name in node.inputs[3:] if name in model.variables)
    return tied


def running_order(model: Model) -> list[Node]:
    """The model's order, with each static node moved to just before its first use, so that they share an IPU."""
    static = static_nodes(model)
    needed_at: dict[str, int] = {}
    position = {}
    for index, node in reversed(list(enumerate(model.nodes))):
        uses = [needed_at[name] for name in node.outputs if name and name in needed_at]
        position[node] = min(uses, default=len(model.nodes)) if node in static else index
        for name in node.inputs:
            needed_at[name] = min(needed_at.get(name, position[node]), position[node])
    return sorted(model.nodes, key=position.__getitem__)


def _running_total(values: Any) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(values)])


class Workload:
    """The estimates for `nodes`, which are the model's in an order that it can run in."""

    def __init__(self, model: Model, nodes: Sequence[Node], chip: Chip, training: Training | None = None) -> None:
        self.model, self.nodes, self.chip, self.training = model, nodes, chip, training
        self.static = static_nodes(model)
        self.backward = differentiated(nodes, model, training) if training else set()
        self.spans = self._spans()
        self.residents: list[list[Resident]] = []
        self._add_ops()
        self._add_tensors()

    def _spans(self) -> dict[str, tuple[int, int]]:
        """The first and last node that each tensor is live at. An input arrives where it is first used."""
        spans: dict[str, tuple[int, int]] = {}
        for index, node in enumerate(self.nodes):
            for name in (*costs.operands(node), *filter(None, node.outputs)):
                spans[name] = (spans.get(name, (index,))[0], index)
        return spans

    def is_weight(self, name: str) -> bool:
        return name in self.model.variables or name in self.model.constants

    def _add_ops(self) -> None:
        model, training = self.model, self.training
        known: dict[Hashable, costs.Cost] = {}
        viewed: dict[str, str] = {}  # a view to the tensor whose memory it shares
        forward, backward, scratch = np.zeros((3, len(self.nodes)))
        for index, node in enumerate(self.nodes):
            key = costs.signature(node, model)
            if key not in known:
                known[key] = costs.op_cost(node, model)
            cost, inputs, trained = known[key], costs.operands(node), node in self.backward
            forward[index], scratch[index] = cost.cycles, cost.scratch
            held = [Resident(CODE, (key, trained), cost.code * (3 if trained else 1))]
            for name in filter(self.is_weight, inputs):
                held.append(Resident(WEIGHTS, name, model.info[name].nbytes))
                if training:
                    held.append(Resident(OPTIMIZER, name, training.state_bytes(name, model)))
            if node.op in costs.VIEWS and len(inputs) == len(node.outputs) == 1 and node.op != "Slice":
                viewed[node.outputs[0]] = viewed.get(inputs[0], inputs[0])
            if trained:
                backward[index] = backward_cycles(node, cost.cycles)
                kept = dict.fromkeys(viewed.get(name, name) for name in kept_for_backward(node))
                held += [Resident(KEPT, name, model.info[name].nbytes) for name in kept if not self.is_weight(name)]
            self.residents.append(held)
        self.scratch = scratch
        distinct = {resident for held in self.residents for resident in held}
        self.resident_bytes = np.array([sum(r.nbytes for r in distinct if r.kind == kind) for kind in KINDS], float)
        self.forward, self.seconds = (_running_total(x) / self.chip.clock for x in (forward, forward + backward))

    def _add_tensors(self) -> None:
        info, count = self.model.info, len(self.nodes)
        live, crossing = np.zeros((2, count + 1))
        streamed_in, streamed_out, reused = np.zeros((3, count))
        for name, (first, last) in self.spans.items():
            if not self.is_weight(name):
                live[first] += info[name].nbytes
                live[last + 1] -= info[name].nbytes
                crossing[first + 1] += info[name].nbytes
                crossing[last + 1] -= info[name].nbytes
        for streamed, tensors in ((streamed_in, self.model.inputs), (streamed_out, self.model.outputs)):
            for name in filter(self.spans.__contains__, tensors):
                streamed[self.spans[name][0]] += info[name].nbytes
        for index, node in enumerate(self.nodes):
            if node.op in costs.IN_PLACE:
                # The result takes over the memory of an input that dies here. A view of a weight needs none.
                free = [
                    info[name].nbytes
                    for name in costs.operands(node)
                    if (node.op in costs.VIEWS if self.is_weight(name) else self.spans[name][1] == index)
                ]
                reused[index] = min(max(free, default=0), sum(info[name].nbytes for name in node.outputs if name))
        self.live = np.cumsum(live)[:-1] - reused + self.scratch
        self.crossing = np.cumsum(crossing)  # bytes that a cut at each position sends to the next IPU
        self.checkpoint = self.crossing.mean()  # what recomputation must keep to start again from a position
        self.streamed_in = _running_total(streamed_in)
        self.streamed = self.streamed_in + _running_total(streamed_out)

    def tied_weights(self) -> dict[str, tuple[int, int]]:
        """The spans that no cut may fall in."""
        tied = tied_variables(self.model, self.training)
        return {name: span for name, span in self.spans.items() if name in tied}

    def cuts(self) -> np.ndarray:
        """Whether a stage may start or stop at each position."""
        count = len(self.nodes)
        allowed = np.array([True, *(node not in self.static and node.op not in _REMOVED for node in self.nodes)])
        # A stage ends with a node that PopART does not fold or remove, since an empty stage would be a gap. The
        # last stage needs such a node as well, and in training it is the loss.
        last = self.spans[self.training.loss][0] if self.training else np.flatnonzero(allowed)[-1] - 1
        allowed[max(last, 0) + 1 :] = False
        for first, last in self.tied_weights().values():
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
            for kind, key, nbytes in residents:
                if (kind, key) in seen:
                    latest[kind, seen[kind, key]] -= nbytes
                seen[kind, key] = index
                latest[kind, index] += nbytes
            yield index + 1, latest
