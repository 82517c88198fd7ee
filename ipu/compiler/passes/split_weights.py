"""Splitting a weight that is too large for one IPU, so that a cut between stages can fall between its parts.

Each op that reads it runs once for each part. So does whatever is done to the weight on the way there, such as a
cast and a scale, which therefore never exists whole.
"""

from __future__ import annotations

import math
from typing import Iterator, NamedTuple

from ipu.builder.graph import current_graph
from ipu.builder.ops.shapes import concat
from ipu.builder.rewriting import rewrite
from ipu.builder.tensor import Tensor, emit
from ipu.compiler.passes.target import Target
from ipu.compiler.planning.memory import RUNTIME_BYTES
from ipu.compiler.planning.order import static_nodes, tied_variables
from ipu.compiler.planning.stages import stage_of
from ipu.ir.graph import Module, Node, Value
from ipu.ir.record import Division, changing, record_of
from ipu.ir.weights import part_of

_LARGEST, _PART = 0.75, 0.25  # of an IPU's free memory: what a whole weight may need, and what a part of one does
_GRAINS = (128, 16, 1)  # a part's length is a multiple of the first that is small beside it


class _Whole(Exception):
    """Says why a weight cannot be split."""


class _Route(NamedTuple):
    """From a weight to the ops that use it."""

    steps: list[Value]  # the weight, and what is computed from it alone
    readers: dict[Node, Division]

    @property
    def rearranges_sums(self) -> bool:
        return any(each.result is None and not each.join for each in self.readers.values())


def split_weights(module: Module, target: Target) -> Module:
    while _may_split(module, target) and _Splitter(module, target).split():
        module.prune()
    return module


def has_large_weights(module: Module, target: Target) -> bool:
    return bool(_candidates(module, target) and _Splitter(module, target).large)


def obstacles(module: Module, target: Target) -> Iterator[str]:
    """What to do about each weight that is too large for one IPU and that no number of IPUs would split."""
    splitter = _Splitter(module, target)
    for value in splitter.large:
        try:
            splitter.route(value)
        except _Whole as reason:
            yield f"splitting {value.name!r} into parts by hand, since {reason}"
        else:
            if _is_by_hand(module, target):
                yield f"leaving the stages to the planner, which can split {value.name!r} into parts"


def _is_by_hand(module: Module, target: Target) -> bool:
    marked = (stage_of(node) is not None for graph in module.entries.values() for node in graph.walk())
    return target.layers_per_ipu is not None or any(marked)


def _may_split(module: Module, target: Target) -> bool:
    """`places` name the nodes of an earlier plan, which has its weights split."""
    several = target.ipus not in (None, 1) or bool(target.places)
    return several and bool(_candidates(module, target)) and not _is_by_hand(module, target)


def _room(target: Target) -> int:
    return max(target.chip.memory - RUNTIME_BYTES, 1)


def _candidates(module: Module, target: Target) -> list[Value]:
    """No element needs more than a float32 for itself, for a copy, for two gradients and for each optimizer state."""
    most = 4 * (4 + target.training.optimizer_states if target.training else 2)
    return [value for value in module.weights() if most * value.info.size > _LARGEST * _room(target)]


class _Splitter:
    def __init__(self, module: Module, target: Target) -> None:
        graphs = module.entries.values()
        self._module, self._target = module, target
        self._outer = {node for graph in graphs for node in graph.nodes}
        self._static = set().union(*map(static_nodes, graphs))
        self._assigned = set().union(*map(changing, graphs))
        self._trained = set().union(*(tied_variables(graph, target.training) for graph in graphs)) - self._assigned
        self._fetched = {value for graph in graphs for each in graph.graphs() for value in each.outputs}
        self._planned: set[Value] = set()  # the steps of the routes that are taken
        self._parts: dict[tuple[Value, int, range], Value] = {}
        self.large = [x for x in _candidates(module, target) if self._need(x) > _LARGEST * _room(target)]

    def _need(self, value: Value) -> int:
        """The bytes that must be on one IPU for its sake."""
        training = self._target.training
        learning = training.optimizer_bytes(value.info) + value.info.nbytes if training else 0
        return value.info.nbytes + self._largest_copy(value) + learning * (value in self._trained)

    def _largest_copy(self, value: Value) -> int:
        steps = [node for node in value.uses if self._is_step(node, value)]
        made = (node.outputs[0].info.nbytes for node in steps if not record_of(node).view)
        return max((*made, *(self._largest_copy(node.outputs[0]) for node in steps)), default=0)

    def _is_step(self, node: Node, value: Value) -> bool:
        return node in self._static and len(node.outputs) == 1 and node.outputs[0].info.size == value.info.size

    def route(self, value: Value) -> tuple[_Route, int, list[range]]:
        """The route, the axis and the parts. The first axis is best, since its parts lie in a file as they are."""
        if value in self._assigned:
            raise _Whole("it is assigned to")
        if value in self._trained and self._target.trains_in_graph:
            raise _Whole("its optimizer has one rate for the whole weight")
        count, found, reason = math.ceil(self._need(value) / (_PART * _room(self._target))), [], None
        for axis in (axis for axis, size in enumerate(value.info.shape) if size > 1):
            try:
                found.append((self._follow(value, axis, _Route([], {})), axis))
            except _Whole as error:
                reason = reason or error
        if not found:
            raise reason or _Whole("it has one element")
        route, axis = min(found, key=lambda x: (value.info.shape[x[1]] < count / 2, x[0].rearranges_sums, x[1]))
        if value in self._trained and len(route.readers) > 1:
            first, *_, last = route.readers
            raise _Whole(f"it is trained, so {first} and {last} must find it on one IPU. Untie or freeze it")
        size = value.info.shape[axis]
        grain = next(grain for grain in _GRAINS if grain == 1 or 8 * grain * count <= size)
        length = grain * math.ceil(size / count / grain)
        return route, axis, [range(start, min(start + length, size)) for start in range(0, size, length)]

    def _follow(self, value: Value, axis: int, route: _Route) -> _Route:
        if value in self._fetched:
            raise _Whole(f"{value.name!r} is an output")
        route.steps.append(value)
        for node in value.uses:
            if node not in self._outer:
                raise _Whole(f"{node} reads it inside a branch or a loop, which runs on one IPU")
            position = node.inputs.index(value)
            division = next((x for x in record_of(node).divisions(node) if x.axes[position] == axis), None)
            if division is None or node.inputs.count(value) > 1 or node in route.readers:
                raise _Whole(f"{node} needs all of it")
            if division.result is not None and self._is_step(node, value):
                self._follow(node.outputs[0], division.result, route)
            else:
                route.readers[node] = division
        return route

    def split(self) -> bool:
        """False if there was nothing to split. Of two large weights that one node reads, it takes the first."""
        work: dict[Node, tuple[Division, list[range]]] = {}
        for value in self.large:
            try:
                route, _, spans = self.route(value)
            except _Whole:
                continue
            if work.keys().isdisjoint(route.readers):
                work.update((node, (division, spans)) for node, division in route.readers.items())
                self._planned.update(route.steps)
        if work:
            rewrite(self._module, lambda node: [self._in_parts(node, *work[node])] if node in work else None)
        return bool(work)

    def _in_parts(self, node: Node, division: Division, spans: list[range]) -> Tensor:
        results: list[Tensor] = []
        for index, span in enumerate(spans):
            with current_graph().builder.nameScope(f"{node.label}/part{index}"):
                results.append(self._run(node, division, span))
                if division.result is None and index:
                    results = [division.join(span, *results) if division.join else results[0] + results[1]]
        with current_graph().builder.nameScope(node.label):
            return concat(results, division.result) if division.result is not None else results[0]

    def _run(self, node: Node, division: Division, span: range) -> Tensor:
        pairs = zip(node.inputs, division.axes)
        inputs = [(Tensor(x) if axis is None else self._slice(x, axis, span)) if x else None for x, axis in pairs]
        if division.build:
            return division.build(span, *inputs)
        return emit(node.op, *inputs, domain=node.domain, **node.attrs)

    def _slice(self, value: Value, axis: int, span: range) -> Tensor:
        """A bias or a scale is split with its weight, unless that could leave two versions of something trained."""
        is_alone = len(value.uses) == 1 and value not in self._fetched
        if value in self._planned or not self._trained or (is_alone and not self._target.trains_in_graph):
            if value.weight is not None and value not in self._assigned:
                return Tensor(self._part(value, axis, span))
            node = value.producer
            if node and node in self._static and len(node.outputs) == 1:
                for division in (x for x in record_of(node).divisions(node) if x.result == axis):
                    return self._run(node, division, span)
        return Tensor(value)[(slice(None),) * axis + (slice(span.start, span.stop),)]

    def _part(self, value: Value, axis: int, span: range) -> Value:
        if (value, axis, span) not in self._parts:
            name = f"{value.name}[{':,' * axis}{span.start}:{span.stop}]"
            part = Value.holding(name, part_of(value.weight, axis, span), value.is_variable)
            self._parts[value, axis, span], part.origin = part, value
            self._module.variables += [part] * value.is_variable
        return self._parts[value, axis, span]
