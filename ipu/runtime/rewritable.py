"""An inference session that takes new weights without being compiled again."""

from __future__ import annotations

import numpy as np

from ipu.builder.graph import Graph
from ipu.ir.weights import Part
from ipu.runtime.parts import pieces
from ipu.runtime.session import Session


class RewritableSession(Session):
    """Its bundle must have been prepared with `writable=True`."""

    def take_weights(self, graph: Graph) -> None:
        """Send the device the variables of `graph`, which is built as the session's own was."""
        weights = {value.name: value.weight for value in graph.module.variables}
        with self._lock:
            executable = self._bind().only
            copies = executable.subgraph.weight_copies
            for name, (whole, part) in pieces(executable.subgraph.module.variables).items():
                weights[name] = Part(weights[whole], part.axis, part.span)
            arrays = {
                name: np.asarray(weights[copies.get(name, name)].astype(info.dtype).read(), order="C")
                for name, info in executable.variables.items()
            }
            executable.session.writeWeights(executable.popart.PyWeightsIO(arrays))
            executable.session.weightsFromHost()
