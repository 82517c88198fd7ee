"""Running a graph for the compiler, which looks at any of its tensors to check an import or to measure ranges."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Iterable, Iterator, Mapping, Sequence

import numpy as np

from ipu.engine.program import Engine
from ipu.ir.dtypes import convert
from ipu.ir.graph import Graph, Twins, Value
from ipu.ir.record import assignments
from ipu.ir.updates import hoist
from ipu.sdk import TILES

PORTION_BYTES = 2**29  # of tensors that one run fetches
_OPTIONS = SimpleNamespace(groupNormStridedChannelGrouping=False)  # PopART's default


class Probe:
    """Computes `values` of a graph, which it leaves as it is. What the graph assigns lasts from call to call.

    Weights are read where they lie, and none is rearranged, so it starts quickly and runs slower than a Session.
    """

    def __init__(self, graph: Graph, values: Sequence[Value]) -> None:
        twins = Twins()
        copy = graph.copy(twins)
        copy.outputs = [twins[value] for value in values]
        hoist(copy)
        copy.effects = list(assignments(copy).values())
        copy.prune()
        for number, value in enumerate(twins.values()):  # the engine goes by names, which need not be unique yet
            value.name = value.name and f"{value.name}#{number}"
        self._values, self._inputs = list(values), {value.name: twins[value] for value in graph.inputs}
        self._engine = Engine(copy, _OPTIONS, TILES, lambda arrays: arrays)
        self._engine.seed(0)
        self.variables = {x.name: np.asarray(x.weight.read(), order="C") for x in copy.values() if x.is_variable}

    def __call__(self, feeds: Mapping[str, np.ndarray]) -> dict[Value, np.ndarray]:
        inputs = {
            x.name: np.asarray(convert(feeds[name], x.info.dtype, f"The input {name!r}"), order="C")
            for name, x in self._inputs.items()
        }
        results = self._engine.run(inputs, self.variables)
        return {value: results[name] for value, name in zip(self._values, self._engine.outputs)}


def portions(values: Iterable[Value]) -> Iterator[list[Value]]:
    """The values in order, as many at a time as memory allows."""
    portion, total = [], 0
    for value in values:
        portion.append(value)
        total += value.info.nbytes
        if total > PORTION_BYTES:
            yield portion
            portion, total = [], 0
    if portion:
        yield portion
