"""A model as arrays along its running order, from which the time and memory of any contiguous stage follow.

Positions count the gaps between nodes: the stage (start, stop) runs nodes[start:stop].
"""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Hashable, Iterable, NamedTuple, Sequence

import numpy as np

from ipu.builder.records.costs import copy_cycles, nbytes, on_fullest_tile
from ipu.compiler.planning.backward import Backward
from ipu.compiler.planning.execution import ENTRY
from ipu.compiler.planning.holdings import Holdings
from ipu.compiler.planning.order import root_of, running_total, tied_variables
from ipu.compiler.planning.prices import Price, price, signature
from ipu.compiler.planning.rounds import COPIES, knots, most_bytes
from ipu.compiler.planning.settings import LEAST_SHARDED, Conditions, Settings
from ipu.ir.dtypes import Info
from ipu.ir.graph import Graph, Node, Value
from ipu.ir.record import is_assignment, operands, record_of
from ipu.sdk import TILES


class Resident(NamedTuple):
    """The bytes that a weight brings to its IPU. As a sum over many, each field may be an array."""

    weights: Any = 0
    trained: Any = 0  # of the weight itself, and so of its gradient
    optimizer: Any = 0  # its accumulator, and state that is too small to move
    state: Any = 0  # which may be sharded, or off the chip
    waiting: Any = 0  # partial gradients
    uneven: Any = 0


class Prices(NamedTuple):
    """Under one memory proportion. Seconds are running totals, and `code` follows `Workload.code`."""

    forward: np.ndarray
    seconds: np.ndarray
    scratch: np.ndarray
    backward_scratch: np.ndarray  # with the gradients of weights
    code: np.ndarray
    ops: dict[tuple[Hashable, bool], Price]
    running: np.ndarray  # the seconds that each node adds when its entry point is the one that runs
    taken: np.ndarray  # whether `seconds` has those


def uneven(info: Info) -> int:
    """What a tensor puts on the fullest tile beyond its share, times the tiles. Small ones start on different tiles."""
    return min(on_fullest_tile(info) * TILES - info.nbytes, info.nbytes)


class Workload:
    """The estimates for `nodes`, which are the graph's in an order that it can run in.

    A `nested` graph holds its inputs and outputs throughout, and leaves what it reads from outside to its owner.
    So it does with what it is `carrying`, the state of an entry point's loop.
    """

    def __init__(
        self,
        graph: Graph,
        nodes: Sequence[Node],
        conditions: Conditions,
        *,
        nested: bool = False,
        carrying: Sequence[Value] = (),
    ) -> None:
        self.graph, self.nodes, self.conditions = graph, nodes, conditions
        self.chip, self.training = conditions.chip, conditions.training
        self.outer = set(graph.captured()) if nested else set()
        self.operands = [[value for value in operands(node) if value not in self.outer] for node in nodes]
        self.loss = self.training and graph.find(self.training.loss)
        self.tied = set() if nested else tied_variables(graph, self.training)
        self.backward = (
            Backward(graph, nodes, self.training, conditions.settings.decompose_sums) if self.training else None
        )
        self.entries = np.array([node.attrs.get(ENTRY, -1) for node in nodes], int)
        self.is_merged = bool(nodes) and self.entries.min() >= 0  # the loops of its entry points are still to come
        self.spans = self._spans(nested, carrying)
        self._add_state(self.tied if self.is_merged else carrying)
        self._priced: dict[float, Prices] = {}
        self._add_ops()
        self._add_weights()
        self._add_activations()

    def under(self, settings: Settings) -> Workload:
        """The same with other partials, which change only the prices."""
        twin = copy.copy(self)
        twin.conditions, twin._priced = replace(self.conditions, settings=settings), {}
        twin._bodies = {index: [body.under(settings) for body in bodies] for index, bodies in self._bodies.items()}
        return twin

    def _spans(self, nested: bool, carrying: Sequence[Value]) -> dict[Value, tuple[int, int]]:
        """The first and last node that each value is live at. An input arrives where it is first used."""
        spans = dict.fromkeys(self.graph.inputs, (0, len(self.nodes) - 1)) if nested and self.nodes else {}
        spans.update(dict.fromkeys(carrying, (0, 0)))
        for index, node in enumerate(self.nodes):
            for value in (*self.operands[index], *node.outputs):
                first, last = spans.get(value, (index, index))
                spans[value] = (first, index if index > last else last)
        for value in filter(spans.__contains__, self.graph.outputs) if nested else ():
            spans[value] = (spans[value][0], len(self.nodes) - 1)
        return spans

    def _add_state(self, carried: Iterable[Value]) -> None:
        """PopART overwrites a part of a tensor in place at its last use, but never a variable's (tensor.cpp)."""
        self._state, self._clones = set(carried), np.zeros(len(self.nodes))
        # The bytes of each small knot, at its first node, and the copies that a large one has at each of its nodes.
        self.knots, self._copies = np.zeros((2, len(self.nodes)))
        for knot in knots(self.nodes, self._state) if self.is_merged else ():
            if knot.nbytes > most_bytes(self.chip):
                self._copies[knot.start : knot.stop] = COPIES * knot.nbytes
            else:
                self.knots[knot.start] = knot.nbytes
        for index, node in enumerate(self.nodes):
            if record_of(node).overwrite or (self.is_merged and is_assignment(node)):
                is_last, root = self.spans.get(node.inputs[0], (0, -1))[1] == index, root_of(node.inputs[0])
                if root in self._state and (is_last or self.is_merged):
                    self._state.add(node.outputs[0])
                elif not (is_last and root.weight is None):
                    self._clones[index] = copy_cycles(node.inputs[0].info.nbytes)

    def _is_switch(self, index: int) -> bool:
        """Whether the node is the loop of an entry point."""
        return not self.is_merged and bool(self.entries[index] >= 0)

    def shown(self, start: int, stop: int) -> Sequence[Node]:
        """The nodes by which users know a stage. Of entry points' loops, they are those that the first holds."""
        loops = list(filter(self._is_switch, range(start, stop)))
        first = min(self.entries[loops], default=0)
        inner = (node for index in loops if self.entries[index] == first for node in self._bodies[index][0].nodes)
        return [node for node in inner if not record_of(node).view] or self.nodes[start:stop]

    def fullest(self, index: int, proportion: float) -> Node:
        """The node itself or, in an entry point's loop, the one at which that takes most."""
        if not self._is_switch(index):
            return self.nodes[index]
        (body,) = self._bodies[index]
        return body.nodes[int((body.live + body.prices(proportion).scratch).argmax())]

    def _add_ops(self) -> None:
        """Only one body runs at a time, but all hold their code."""
        path, inner = self.backward.path if self.backward else (), replace(self.conditions, training=None)
        self._bodies = {
            index: [
                Workload(body, body.nodes, inner, nested=True, carrying=body.inputs[2:] * self._is_switch(index))
                for body in node.bodies.values()
            ]
            for index, node in enumerate(self.nodes)
            if node.bodies
        }
        kinds: dict[tuple[Hashable, bool], int] = {}
        self._kinds = np.array([kinds.setdefault((signature(x), x in path), len(kinds)) for x in self.nodes], int)
        self._keys = list(kinds)
        self._examples: dict[tuple[Hashable, bool], Node] = dict(
            zip(self._keys, map(self.nodes.__getitem__, np.unique(self._kinds, True)[1]))
        )
        numbers, used = dict(kinds), [[kind] for kind in self._kinds.tolist()]
        for index, body in ((index, body) for index, bodies in self._bodies.items() for body in bodies):
            for (key, _), node in body._examples.items():
                self._examples.setdefault(kind := (key, self.nodes[index] in path), node)
                used[index].append(numbers.setdefault(kind, len(numbers)))
        self.code = Holdings(used)

    def prices(self, proportion: float) -> Prices:
        if proportion not in self._priced:
            self._priced[proportion] = self._prices(proportion)
        return self._priced[proportion]

    def _prices(self, proportion: float) -> Prices:
        found = [price(node, *kind, proportion, self.conditions) for kind, node in self._examples.items()]
        columns = np.array([each[:6] for each in found], float).reshape(-1, 6).T
        forward, backward, scratch, backward_scratch, _, parts = columns[:, self._kinds]
        forward += self._clones
        scratch += self._copies
        idle = np.zeros(len(self.nodes))
        for index, bodies in self._bodies.items():
            # A loop that does not run copies its state in and out all the same.
            idle[index] = COPIES * copy_cycles(nbytes(self.nodes[index].outputs)) * self._is_switch(index)
            cycles, held = np.max([self._run(self.nodes[index], body, proportion) for body in bodies], axis=0)
            forward[index] += cycles
            scratch[index] += held
            if self.backward and self.nodes[index] in self.backward.path:
                backward[index] += 2 * cycles
                backward_scratch[index] += held
        if self.backward and self.training and self.training.accumulate:
            backward_scratch += self.backward.weight_gradients / parts
        running = (forward - idle) / self.chip.clock
        taken = self._taken(running)
        forward = np.where(taken, forward, idle)
        first, both = (running_total(cycles) / self.chip.clock for cycles in (forward, forward + backward))
        code, ops = columns[4][self.code.keys], dict(zip(self._examples, found))
        return Prices(first, both, scratch, backward_scratch, code, ops, running, taken)

    def _run(self, node: Node, body: Workload, proportion: float) -> tuple[float, float]:
        """The cycles of a body, and the bytes that it takes while it runs."""
        control, prices = record_of(node).control, body.prices(proportion)
        assert control
        copied = nbytes([value for value in body.outer if self.conditions.execution.copies(value, control)])
        cycles = copy_cycles(copied) + control.runs(node) * prices.seconds[-1] * self.chip.clock
        return cycles, copied + (body.live + prices.scratch).max(initial=0)

    def _taken(self, seconds: np.ndarray) -> np.ndarray:
        """Of several entry points only one runs, and the time is that of the slowest."""
        totals = np.bincount(self.entries + 1, seconds * (self.entries >= 0), minlength=1)
        return (self.entries < 0) | (self.entries == totals.argmax() - 1)

    def attributes(self, index: int, proportion: float) -> list[tuple[Node, Price]]:
        """A node and those nested in it, each with its price."""
        prices, bodies = self.prices(proportion), self._bodies.get(index, ())
        inner = (pair for body in bodies for at in range(len(body.nodes)) for pair in body.attributes(at, proportion))
        return [(self.nodes[index], prices.ops[self._keys[self._kinds[index]]]), *inner]

    def _add_weights(self) -> None:
        """PopART gives each graph that uses a constant one of its own."""
        used = [
            [(value, self.graph if value.is_constant else None) for value in values if value.weight is not None]
            for values in self.operands
        ]
        for index, bodies in self._bodies.items():
            used[index] += (key for body in bodies for key in body.weights.keys)
        self.weights: Holdings = Holdings(used)
        self.residents = (
            np.array([self._resident(x) for x, _ in self.weights.keys], float).reshape(-1, len(Resident._fields)).T
        )
        trained = self.backward.trained if self.backward else ()
        self.updated = np.array(
            [max([x.info.size for x, _ in keys if x in trained], default=0) for keys in used], float
        )
        self.kept = Holdings(self.backward.kept if self.backward else ())

    def _resident(self, value: Value) -> Resident:
        size, excess = value.info.nbytes, uneven(value.info)
        if value.role and value.origin:
            return Resident(optimizer=size, uneven=excess)
        if not (self.training and self.backward and value in self.backward.trained):
            return Resident(size, uneven=excess)
        state = 4 * self.training.optimizer_states * value.info.size * (value.info.size >= LEAST_SHARDED)
        staying, waiting = self.training.optimizer_bytes(value.info) - state, self.backward.waiting_bytes(value)
        return Resident(size, size, staying, state, waiting, excess * (1 + self.training.accumulate))

    def is_live(self, value: Value) -> bool:
        """Whether it takes memory for its span alone. A view of a weight, such as its transpose, is the weight."""
        root = root_of(value)
        return root.weight is None and root not in self._state

    def _add_activations(self) -> None:
        count, prices = len(self.nodes), self.prices(self.conditions.settings.proportions(0)[0])
        values = [value for value in self.spans if value.weight is None and value.name]
        live = set(filter(self.is_live, values))
        first, last = np.array([self.spans[value] for value in values], int).reshape(-1, 2).T
        sizes, is_live = np.array([x.info.nbytes for x in values], float), np.array([x in live for x in values], bool)
        excess = {info: uneven(info) for info in {value.info for value in values}}

        def during(begin: np.ndarray, weights: np.ndarray) -> np.ndarray:
            return np.cumsum(np.bincount(begin, weights, count + 1) - np.bincount(last + 1, weights, count + 1))

        self.reused = np.zeros(count)
        in_place = np.array([prices.ops[key].in_place for key in self._keys], bool)[self._kinds]
        for index in np.flatnonzero(in_place).tolist():
            # The result takes over the memory of an input that dies here.
            free = [x.info.nbytes for x in self.operands[index] if x in live and self.spans[x][1] == index]
            node = self.nodes[index]
            if node.outputs[0] in live:
                viewed = (x.info.nbytes for x in self.operands[index] if x not in live and record_of(node).view)
                self.reused[index] = min(max([*free, *viewed], default=0), nbytes(node.outputs))
        for index in filter(self._is_switch, self._bodies):
            # The state that the loop before it gave is dead once it has been copied in.
            self.reused[index] = nbytes(
                [x for x in self.nodes[index].inputs[2:] if x in live and self.spans[x][1] == index]
            )
        self.live = during(first, sizes * is_live)[:-1] - self.reused
        self.uneven = during(first, np.array([excess[x.info] for x in values], float) * is_live)[:-1]
        self.crossing = during(first + 1, sizes)  # bytes that a cut at each position sends to the next IPU
        self.streamed = self._streamed([*self.graph.inputs, *self.graph.outputs])

    @cached_property
    def read(self) -> Holdings:
        """The activations that each node reads."""
        return Holdings([x for x in values if x.weight is None] for values in self.operands)

    @cached_property
    def touched(self) -> tuple[Holdings, Holdings]:
        """Those that it reads or makes, and those that it makes."""
        made = [list(filter(None, node.outputs)) for node in self.nodes]
        both = ([*(x for x in values if x.weight is None), *own] for values, own in zip(self.operands, made))
        return Holdings(both), Holdings(made)

    def _streamed(self, values: Sequence[Value]) -> np.ndarray:
        values = [value for value in values if value in self.spans]
        places = np.array([self.spans[value][0] for value in values], int)
        return running_total(np.bincount(places, [value.info.nbytes for value in values], len(self.nodes)))
