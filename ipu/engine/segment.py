"""Some nodes of a graph as one ONNX Runtime session."""

from __future__ import annotations

from typing import Any, Container, Sequence

import numpy as np

from ipu.builder.records.kernels import longs
from ipu.builder.records.simulation import LARGE_BYTES, Translator
from ipu.engine import store
from ipu.engine.errors import poplar_application_runtime_error
from ipu.engine.guards import with_guards
from ipu.engine.onnx_runtime import open_session
from ipu.engine.overflow import Overflows
from ipu.engine.rewrites import REWRITES
from ipu.ir.dtypes import Info
from ipu.ir.graph import Node, Value
from ipu.ir.weights import InMemory

_OWN_BYTES = 2**20  # of large constants that a session may hold for itself
_THREADED_ELEMENTS = 2**15  # a session whose tensors are all smaller starts no threads of its own
_MARGIN = 256  # when a guard trips, those within this factor of their limit go with it, to spare further sessions


class Segment:
    """Only `inputs` and `outputs` cross its edge."""

    def __init__(self, nodes: Sequence[Node], options: Any, wanted: Container[Value], overflows: Overflows) -> None:
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        used = dict.fromkeys(value for node in nodes for value in node.inputs if value)
        self.inputs = [value for value in used if value not in made and not value.is_constant]
        self.outputs = [value for value in made if value in wanted]
        draft = Translator(options, wanted, store.keep, overflows)
        self._aliases = [f"input{index}" for index in range(len(self.inputs))]
        for value, alias in zip(self.inputs, self._aliases):
            draft.take(value, alias)
        for node in nodes:
            draft.add(node)
        draft.outputs = [draft.give(value) for value in self.outputs]
        draft.prune()
        for rewrite in REWRITES:
            rewrite(draft)
            draft.prune()
        self._kept = draft.kept
        large = [name for name, weight in draft.constants.items() if weight.nbytes >= LARGE_BYTES]
        if sum(draft.constants[name].nbytes for name in large) > _OWN_BYTES:
            self._kept.update((name, store.keep(draft.constants.pop(name))) for name in large)
        self._threaded = any(value.info.size >= _THREADED_ELEMENTS for value in (*used, *made) if value)
        self._draft = draft.copy()
        self._careful: set[str] = set()
        # A guard may need another session, after the model's own weights have been freed.
        self._draft.constants = {name: InMemory(np.array(x.read())) for name, x in draft.constants.items()}
        self._open()

    def _open(self) -> None:
        draft, self._measures = with_guards(self._draft, self._careful)
        self._checks, self._limits = draft.checks, np.array([measure.limit for measure in self._measures], np.float32)
        results = draft.results
        if self._measures:
            one = draft.constant(InMemory(longs([1])))
            results.append(draft("Concat", *(draft("Reshape", x.name, one) for x in self._measures), axis=0))
        else:
            del self._draft
        inputs = {alias: value.info for alias, value in zip(self._aliases, self.inputs)}
        inputs.update((name, Info.of(array)) for name, array in self._kept.items())
        self._session, self._names = open_session(draft, inputs, results, threaded=self._threaded)

    def __call__(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        try:
            results = self._session.run(self._names, dict(zip(self._aliases, inputs), **self._kept))
        except Exception as error:
            raise poplar_application_runtime_error(str(error)) from error
        if self._measures and not ((totals := results.pop()) < self._limits).all():
            far = totals < self._limits / _MARGIN
            self._careful.update(measure.guarded for measure, safe in zip(self._measures, far) if not safe)
            self._open()
            return self(inputs)
        if self._checks:
            seen = iter(results[len(self.outputs) :])
            for check in self._checks:
                check.inspect(*(next(seen) for _ in check.names))
            del results[len(self.outputs) :]
        return results
