"""The ops that a pattern puts after the accumulation of gradients. They run once a step, before the optimizer."""

from __future__ import annotations

from typing import Callable, Mapping, Sequence

import numpy as np

from ipu.engine.overflow import Overflows
from ipu.ir.graph import Node

GRADIENT = "Gradient___"
UPDATER = "Updater"  # a node that makes its input the gradient of the variable that it is named after

# In the order of popart::AccumulationType (willow/src/popx/op/accumulatex.cpp).
_ACCUMULATIONS: Sequence[Callable[..., np.ndarray]] = (
    lambda total, x, k: total + x,
    lambda total, x, k: total + k * x,
    lambda total, x, k: total + k * x * x,
    lambda total, x, k: k * total + x,
    lambda total, x, k: k * total + x * x,
    lambda total, x, k: k * total + (1 - k) * x,
    lambda total, x, k: k * total + (1 - k) * x * x,
    lambda total, x, k: np.maximum(k * total, np.abs(x)),
    lambda total, x, k: (k * total + x) / (k + 1),
)


def _accumulate(parameters: Sequence[float], total: np.ndarray, x: np.ndarray, *factor: np.ndarray) -> np.ndarray:
    kind, constant, _ = parameters
    return _ACCUMULATIONS[int(kind)](total, x.reshape(total.shape), factor[0].item() if factor else constant)


OPS: Mapping[str, Callable[..., np.ndarray]] = {
    "Accumulate": _accumulate,
    "Clip": lambda parameters, x: np.clip(x, *parameters),
    "Identity": lambda parameters, x: x,
}


def written(nodes: Sequence[Node]) -> dict[str, str]:
    """The variables that they change, each under the name of the result that holds its new value."""
    return {node.outputs[0].name: node.inputs[0].name for node in nodes if node.op == "Accumulate"}


def run(
    nodes: Sequence[Node],
    variables: dict[str, np.ndarray],
    gradients: dict[str, np.ndarray],
    last: Mapping[str, np.ndarray],
    overflows: Overflows,
) -> None:
    """Changes `variables` and `gradients`. `last` has what they read of the last micro-batch."""
    values = {**last, **variables, **{GRADIENT + name: total for name, total in gradients.items()}} if nodes else {}
    for node in nodes:
        if any(value.name not in values for value in node.inputs):
            continue  # it is for a variable that turned out to have no gradient
        inputs = [values[value.name] for value in node.inputs]
        if node.op == UPDATER:
            gradients[node.name] = values[GRADIENT + node.name] = inputs[0]
            continue
        wide = OPS[node.op](node.attrs["parameters"], *(np.asarray(x, np.float32) for x in inputs))
        values[node.outputs[0].name] = result = overflows.rounded(np.asarray(wide), inputs[0].dtype, node)
        if node.op == "Accumulate":
            variables[node.inputs[0].name] = values[node.inputs[0].name] = result
