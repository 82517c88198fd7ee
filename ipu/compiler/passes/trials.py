"""Running a float32 graph on data, as it is and converted to float16, to learn what the conversion does to it."""

from __future__ import annotations

from functools import cached_property
from typing import Dict, Iterable, Iterator, Sequence

import numpy as np

from ipu.compiler.differences import difference
from ipu.compiler.passes.halving import halve
from ipu.compiler.planning.order import static_nodes
from ipu.engine.probe import Probe, portions
from ipu.ir.dtypes import BOOL, FLOAT32, Info
from ipu.ir.graph import Graph, Module, Node, Twins, Value
from ipu.ir.record import assignment, assignments
from ipu.ir.updates import hoist

Arrays = Dict[str, np.ndarray]


class Trials:
    """The graph is left as it is. Each trial starts from its variables' first values, and takes the samples in order.

    Attributes:
        results: the values by which a conversion is judged.
        runs: how many conversions have been tried.
    """

    def __init__(self, graph: Graph, samples: Sequence[Arrays], results: Sequence[Value]) -> None:
        self.graph, self.samples, self.results, self.runs = graph, samples, results, 0
        self._errors: dict[frozenset[Node], list[float]] = {}

    def _run(
        self, values: Sequence[Value], kept: Iterable[Node] | None, samples: Sequence[Arrays]
    ) -> Iterator[list[np.ndarray]]:
        """The values for each sample: in float32, or in float16 but for the nodes that are kept."""
        graph = self.graph
        if kept is not None:
            twins = Twins()
            graph, values = graph.copy(twins), [twins[value] for value in values]
            copies = dict(zip(self.graph.walk(), graph.walk()))
            variables = [value for value in twins.values() if value.is_variable]
            halve(Module({"default": graph}, variables), (copies[node] for node in kept if node in copies))
        probe = Probe(graph, list(dict.fromkeys(values)))
        for sample in samples:
            found = probe(sample)
            yield [found[value] for value in values]

    @cached_property
    def expected(self) -> list[list[np.ndarray]]:
        return list(self._run(self.results, None, self.samples))

    def _errors_by_sample(self, kept: Iterable[Node]) -> list[float]:
        key = frozenset(kept)
        if key not in self._errors:
            self.runs += 1
            self._errors[key] = [
                max((difference(*pair).error for pair in zip(expected, found)), default=0.0)
                for expected, found in zip(self.expected, self._run(self.results, key, self.samples))
            ]
        return self._errors[key]

    def error(self, kept: Iterable[Node]) -> float:
        """The worst of any result for any sample, as a share of that result's largest value."""
        return max(self._errors_by_sample(kept))

    def errors_inside(self, kept: Iterable[Node], values: Iterable[Value]) -> dict[Value, tuple[float, float]]:
        """The difference and the error of values outside nested graphs, for the sample that fares worst."""
        kept = frozenset(kept)
        found: dict[Value, tuple[float, float]] = {}
        worst = [self.samples[int(np.argmax(self._errors_by_sample(kept)))]]
        for portion in portions(values):
            (expected,), (actual,) = (self._run(portion, nodes, worst) for nodes in (None, kept))
            found.update((value, difference(a, b)[:2]) for value, a, b in zip(portion, expected, actual))
        return found

    def peaks(self) -> dict[Value, float]:
        """The finite value farthest from 0 that each float32 tensor takes. In a nested graph, only its size."""
        graph = self.graph
        found: dict[Value, float] = {}
        for value in filter(_is_measured, graph.inputs):
            found[value] = max((_peak(sample[value.name]) for sample in self.samples), key=abs)
        static = static_nodes(graph)  # fetching the transpose of a weight would copy it
        values = (x for node in graph.nodes if node not in static for x in node.outputs if _is_measured(x))
        for portion in portions(values):
            for arrays in self._run(portion, None, self.samples):
                found.update((x, max(found.get(x, 0.0), _peak(array), key=abs)) for x, array in zip(portion, arrays))
        return {**found, **self._nested_peaks()}

    def _nested_peaks(self) -> dict[Value, float]:
        """Nothing can be fetched from inside a branch or a loop, so each value there updates a variable of its own."""
        if not any(node.bodies for node in self.graph.nodes):
            return {}
        twins = Twins()
        graph = self.graph.copy(twins)
        originals, gauges = {twin: value for value, twin in twins.items()}, {}
        for body in list(graph.graphs())[:-1]:
            for value in filter(_is_measured, [*body.inputs, *(x for node in body.nodes for x in node.outputs)]):
                gauges[originals[value]] = _gauge(body, value)
        if not gauges:
            return {}
        hoist(graph)
        last = assignments(graph)
        probe = Probe(graph, [last[gauge] for gauge in gauges.values()])
        *_, arrays = map(probe, self.samples)
        peaks = {value: arrays[last[gauge]].item() for value, gauge in gauges.items()}
        return {value: peak for value, peak in peaks.items() if peak >= 0}  # the others never ran


def _is_measured(value: Value) -> bool:
    return bool(value) and value.info.dtype == FLOAT32 and value.info.size > 0


def _peak(array: np.ndarray) -> float:
    low, high = array.min(), array.max()
    if not (np.isfinite(low) and np.isfinite(high)):
        finite = array[np.isfinite(array)]
        low, high = finite.min(initial=0), finite.max(initial=0)
    return float(max(high, low, key=abs))


def _gauge(body: Graph, value: Value) -> Value:
    """A variable that the body raises to the value's largest finite size."""

    def add(op: str, info: Info, *inputs: Value, **attrs: int) -> Value:
        body.nodes.append(Node(op, inputs, [Value(f"{value.name}/{op}", info)], attrs))
        return body.nodes[-1].outputs[0]

    zero, infinity = (Value.holding("limit", np.array(x, FLOAT32)) for x in (0, np.inf))
    gauge = Value.holding(f"{value.name}/peak", np.array(-1, FLOAT32), is_variable=True)
    sizes = add("Abs", value.info, value)
    is_finite = add("Less", value.info._replace(dtype=BOOL), sizes, infinity)
    finite = add("Where", value.info, is_finite, sizes, zero)
    peak = add("ReduceMax", gauge.info, finite, keepdims=0)
    body.nodes.append(assignment(gauge, add("Max", gauge.info, gauge, peak), {}))
    return gauge
