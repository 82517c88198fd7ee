"""The random ops. They follow setRandomSeed, but do not give the numbers that an IPU would."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from ipu.builder.ir import Model, Node


class RandomOp:
    def __init__(self, node: Node, model: Model) -> None:
        self.node, self.inputs, self.outputs = node, node.inputs, node.outputs
        self.generator = np.random.default_rng()
        self._result = model.info[node.outputs[0]]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        (shape, dtype), attrs = self._result, self.node.attrs
        if "Normal" in self.node.op:
            return [np.asarray(self.generator.normal(attrs.get("mean", 0), attrs.get("scale", 1), shape), dtype)]
        return [np.asarray(self.generator.uniform(attrs.get("low", 0), attrs.get("high", 1), shape), dtype)]
