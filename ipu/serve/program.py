"""A running session, under the names that clients use."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

import numpy as np

from ipu.compiler import Bundle
from ipu.ir.dtypes import Info
from ipu.ir.record import assignments, changing, record_of
from ipu.nested import leaves
from ipu.runtime import Device, Session

Arrays = Mapping[str, np.ndarray]


class Layout(NamedTuple):
    """How requests are laid into a micro-batch. The defaults give each a micro-batch to itself, as it stands.

    Attributes:
        size: the rows of a micro-batch.
        inputs, outputs: the axis of the rows, in each tensor that has them.
        mixes: whether rows of different requests may be neighbours.
        reason: why not.
    """

    size: int = 1
    inputs: Mapping[str, int] = {}
    outputs: Mapping[str, int] = {}
    mixes: bool = False
    reason: str = ""


def rows_of(array: np.ndarray, axis: int, start: int, count: int) -> np.ndarray:
    return array[(*[slice(None)] * axis, slice(start, start + count))]


def resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])


class Program:
    """`inputs` and `outputs` are values of `graph`. A nested feed or fetch goes by its dotted path.

    Attributes:
        batches: how many micro-batches to run at once, which keeps every replica and stage busy.
        unused: the names of feeds that no output depends on.
    """

    def __init__(self, bundle: Bundle, device: Device, replicas: int | None, entry: str | None = None) -> None:
        entry = entry or bundle.main
        subgraph = bundle.subgraph(entry)
        self.graph, self.signature = subgraph.source.entries[entry], subgraph.signatures[entry]
        paths = {name: path or name for path, name in leaves(self.signature.feeds) if name}
        values = {value.name: value for value in self.graph.outputs}
        self.inputs = {paths.get(value.name, value.name): value for value in self.graph.inputs}
        self.outputs = {path or name: values[name] for path, name in leaves(self.signature.fetches) if name}
        self.unused = set(paths.values()) - set(self.inputs)
        self.keeps_state = bool(assignments(self.graph) or changing(self.graph))
        meets = any(record_of(node).collective for node in self.graph.walk())
        replicas = 1 if self.keeps_state and not meets else replicas  # each would have a state of its own
        self._session = Session(bundle, device=device, replicas=replicas, subgraph=entry)
        self.batches = 1 if self.keeps_state or meets else self._session.step_size
        self.layout = Layout()

    def result(self, name: str, rows: int) -> Info:
        """The type of an output for a request of so many rows."""
        shape, dtype = self.outputs[name].info
        return Info(resized(shape, self.layout.outputs[name], rows), dtype)

    def run(self, batches: Sequence[Arrays]) -> list[dict[str, np.ndarray]]:
        feeds = [{value.name: batch[name] for name, value in self.inputs.items()} for batch in batches]
        results = self._session.stream(feeds) if feeds[1:] else map(self._session.run, feeds)
        return [dict(zip(self.outputs, (x for _, x in leaves(result) if x is not None))) for result in results]
