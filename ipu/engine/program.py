"""A graph as a list of steps: ONNX Runtime sessions, and between them the ops whose records run them on the host."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Container, Iterator, Mapping, NamedTuple, Sequence
from weakref import WeakValueDictionary

import numpy as np

from ipu.builder.records.debugging import Aborted
from ipu.builder.records.simulation import Calls, Run
from ipu.engine.errors import NotSimulated, poplar_application_runtime_error
from ipu.engine.in_place import Trail, in_order, joined, trails
from ipu.engine.nested import Nested
from ipu.engine.overflow import Overflows
from ipu.engine.segment import Segment
from ipu.ir.graph import Graph, Node, Value
from ipu.ir.record import acting, assignments, record_of

STAGE = "__simulated_stage"  # the attribute that keeps the nodes of different stages apart
Arrays = Mapping[str, np.ndarray]


class _Step(NamedTuple):
    """Its inputs and outputs, and the values that no later step needs, are positions in a list of arrays."""

    run: Run
    inputs: list[int]
    outputs: list[int]
    spent: list[int]
    together: Callable[[Any], Any] | None  # if the replicas meet in it: `run` for all of them at once


def _schedule(nodes: Sequence[Node], alone: Mapping[Node, Any], waits: Trail) -> Iterator[list[Node]]:
    """Cut the nodes into as few runs as the stages allow. Those that run alone get odd turns."""
    ready: dict[Value, tuple[int, int]] = {}
    turns = {}
    for node in in_order(nodes, waits) if waits else nodes:
        before = [*node.reads, *(value for other in waits.get(node, ()) for value in other.outputs)]
        stage, turn = max([(node.attrs.get(STAGE, 0), 0), *(ready[value] for value in before if value in ready)])
        turns[node] = (stage, turn + (node in alone))
        ready.update(dict.fromkeys(node.outputs, (stage, turn + 2 * (node in alone))))
    for (_, turn), group in itertools.groupby(sorted(turns, key=turns.__getitem__), turns.__getitem__):
        run = list(group)
        yield from ([node] for node in run) if turn % 2 else [run]


def _source(value: Value, nodes: Container[Node]) -> Value:
    """The value before any Identity or Detach, which alone would take a session and a copy."""
    while value.producer and value.producer in nodes and record_of(value.producer).removed:
        value = value.producer.inputs[0]
    return value


def _on_host(node: Node, engine: Engine) -> Run | None:
    record = record_of(node)
    if record.host:
        return record.host(node, engine)
    if node not in engine.in_place:
        return None
    return record.overwrite(node, engine) if record.overwrite else lambda arrays: arrays[-1:]


def _meeting(node: Node, run: Any) -> Callable[[Any], Any] | None:
    if record_of(node).collective:
        return lambda replicas: [[result] for result in run([arrays[0] for arrays in replicas])]
    if not any(record_of(each).collective for each in node.walk()):
        return None
    if not hasattr(run, "together"):
        raise NotSimulated(f"A collective op inside {node} is not simulated")
    return run.together


class Program:
    """From the arrays of `parameters` to those of `results`."""

    def __init__(self, graph: Graph, parameters: Sequence[Value], results: Sequence[Value], engine: Engine) -> None:
        slots = {value: index for index, value in enumerate(parameters)}
        nodes, wanted, free = graph.needed([*results, *acting(graph)]), set(results), itertools.count(len(parameters))

        def positions(values: Sequence[Value]) -> list[int]:
            return [slots[value] if value in slots else slots.setdefault(value, next(free)) for value in values]

        alone = {node: run for node in nodes if (run := _on_host(node, engine))}
        self.steps: list[_Step] = []
        own = set(nodes)
        for group in reversed(list(_schedule(nodes, alone, engine.in_place))):
            if group[0] in alone:
                run, inputs, outputs = alone[group[0]], list(filter(None, group[0].reads)), group[0].outputs
                inputs = [_source(value, own) for value in inputs] if record_of(group[0]).custom else inputs
            elif all(record_of(node).removed and wanted.isdisjoint(node.outputs) for node in group):
                continue
            else:
                run = Segment(group, engine.options, wanted, engine.overflows)
                inputs, outputs = run.inputs, run.outputs
            spent = positions(list(set(inputs) - wanted))
            self.steps.insert(0, _Step(run, positions(inputs), positions(outputs), spent, _meeting(group[0], run)))
            wanted.update(inputs)
        self._results = positions(results)
        self._rest: list[Any] = [None] * (next(free) - len(parameters))
        for value in (value for value in slots if value.is_constant):
            self._rest[slots[value] - len(parameters)] = np.asarray(value.weight.read(), order="C")

    def __call__(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = [*arrays, *self._rest]
        for run, inputs, outputs, spent, _ in self.steps:
            for slot, array in zip(outputs, run([values[slot] for slot in inputs])):
                values[slot] = array
            for slot in spent:
                values[slot] = None
        return [values[slot] for slot in self._results]

    def together(self, replicas: Sequence[Sequence[np.ndarray]]) -> list[list[np.ndarray]]:
        """For each replica, step by step, so that they can meet at a collective op."""
        states = [[*arrays, *self._rest] for arrays in replicas]
        for run, inputs, outputs, spent, together in self.steps:
            arguments = [[values[slot] for slot in inputs] for values in states]
            for values, results in zip(states, together(arguments) if together else map(run, arguments)):
                for slot, array in zip(outputs, results):
                    values[slot] = array
                for slot in spent:
                    values[slot] = None
        return [[values[slot] for slot in self._results] for values in states]


class Engine:
    """Computes a graph's outputs from its inputs and variables, all by name. The caller owns the variables.

    Args:
        options: PopART's SessionOptions.
        sum_over_instances: adds arrays over the processes of the job.
        overflows: is told when float16 overflows. Without it, nothing looks.
        overwrites: change a part of a variable where it lies, in an array of the engine's own. A caller who keeps
            such an array says so with `share`.
    """

    def __init__(
        self,
        graph: Graph,
        options: Any,
        tiles: int,
        sum_over_instances: Callable[[list[np.ndarray]], list[np.ndarray]],
        overflows: Overflows | None = None,
        overwrites: bool = False,
    ) -> None:
        found = trails(graph) if overwrites else {}
        self.in_place, self.overwritten = joined(list(found.values())), [value.name for value in found]
        self._own: WeakValueDictionary[int, np.ndarray] = WeakValueDictionary()
        self.overflows = overflows or Overflows(watching=False)
        self.options, self.tiles, self.sum_over_instances = options, tiles, sum_over_instances
        self.programs: list[tuple[Node, Any]] = []
        self.is_random, self.generator = False, np.random.default_rng()
        updates, variables = assignments(graph), [value for value in graph.values() if value.is_variable]
        self._inputs, self._variables = ([value.name for value in part] for part in (graph.inputs, variables))
        self.outputs, self.updates = ([value.name for value in part] for part in (graph.outputs, updates))
        try:
            self._program = Program(graph, [*graph.inputs, *variables], [*graph.outputs, *updates.values()], self)
        except NotImplementedError as error:
            raise NotSimulated(str(error)) from None
        self.acts = bool(acting(graph))
        self.steps = self._program.steps
        self.collective = any(step.together for step in self.steps)

    def body(self, node: Node, graph: Graph) -> Run:
        return Program(graph, [*graph.inputs, *node.reads[len(node.inputs) :]], graph.outputs, self)

    def nested(self, node: Node, calls: Calls) -> Run:
        return Nested(node, calls)

    def share(self) -> None:
        """The variables' present arrays stay as they are from now on."""
        self._own.clear()

    def random(self) -> Callable[[], np.random.Generator]:
        self.is_random = True
        return lambda: self.generator

    def seed(self, *entropy: int) -> None:
        self.generator = np.random.default_rng(entropy)

    def run(self, inputs: Arrays, variables: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """One micro-batch. Entries of `variables` that the graph assigns to are replaced by new arrays."""
        try:
            return self._named(self._program(self._arguments(inputs, variables)), variables)
        except (IndexError, ZeroDivisionError, Aborted) as error:
            raise poplar_application_runtime_error(str(error)) from None

    def run_together(self, inputs: Sequence[Arrays], variables: Sequence[dict[str, np.ndarray]]) -> list[Arrays]:
        """One micro-batch of each replica."""
        try:
            return list(
                map(self._named, self._program.together(list(map(self._arguments, inputs, variables))), variables)
            )
        except (IndexError, ZeroDivisionError, Aborted) as error:
            raise poplar_application_runtime_error(str(error)) from None

    def _arguments(self, inputs: Arrays, variables: dict[str, np.ndarray]) -> list[np.ndarray]:
        for name in self.overwritten:
            if id(variables[name]) not in self._own:
                array = variables[name] = variables[name].copy()
                self._own[id(array)] = array
        return [*map(inputs.__getitem__, self._inputs), *map(variables.__getitem__, self._variables)]

    def _named(self, results: list[np.ndarray], variables: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if self.updates:
            variables.update(zip(self.updates, results[len(self.outputs) :]))
        return dict(zip(self.outputs, results))

    def profile(self) -> list[dict[str, Any]]:
        """What each custom op's program did in the last run."""
        return [{"name": node.name, "op": node.op, **program.profile()} for node, program in self.programs]
