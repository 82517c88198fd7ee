"""Running an op that has bodies, for one replica or for all in step."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ipu.builder.records.simulation import Calls
from ipu.engine.errors import poplar_application_runtime_error
from ipu.ir.graph import Node


class Nested:
    def __init__(self, node: Node, calls: Calls) -> None:
        self._node, self._calls = node, calls

    def __call__(self, arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        calls = self._calls(arrays)
        body, arrays = _advance(calls, None)
        while body:
            body, arrays = _advance(calls, body(arrays))
        return arrays

    def together(self, replicas: Sequence[Sequence[np.ndarray]]) -> Sequence[Sequence[np.ndarray]]:
        every = list(map(self._calls, replicas))
        results: Any = [None] * len(every)
        while True:
            bodies, arrays = zip(*map(_advance, every, results))
            if len(set(bodies)) > 1:
                raise poplar_application_runtime_error(
                    f"The replicas take different ways through {self._node}, which holds a collective op, so they "
                    "would wait for each other for ever. Give them all the same condition."
                )
            if not bodies[0]:
                return arrays
            results = bodies[0].together(arrays)


def _advance(calls: Any, results: Any) -> tuple[Any, Any]:
    """The next body and its arguments, or None and the op's results."""
    try:
        return calls.send(results)
    except StopIteration as stop:
        return None, stop.value
