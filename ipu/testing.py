"""Help for testing models."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np

from ipu.builder.tensor import Tensor
from ipu.errors import DataError, ShapeError
from ipu.ir.dtypes import convert
from ipu.ir.updates import without_assignments
from ipu.runtime import Device, Session
from ipu.runtime.feeds import by_name

__all__ = ["numeric_gradient"]


def numeric_gradient(
    y: Tensor, x: Tensor, feeds: Any = None, *, delta: float = 1e-3, step: int = 1, device: str | Device = "sim"
) -> np.ndarray:
    """The gradient of sum(y) with respect to `x` by central differences, as a float64 array of x's shape.

    Args:
        y: the result.
        x: a placeholder, whose value is then among the feeds, or a variable, which keeps its value.
        feeds: the placeholders' values, by tensor or by name.
        delta: how far each element is moved, up and down.
        step: check only every `step`-th element, in flat order. The others are returned as 0.
        device: as for Session.
    """
    if not (isinstance(step, Integral) and step >= 1 and delta > 0):
        raise DataError(f"numeric_gradient: delta must be above 0 and step 1 or more, not {delta!r} and {step!r}")
    graph, given = x.graph.copy(), dict(by_name(feeds or {}))
    module, value = graph.module, graph.builder.typed(x.name)
    if not value.is_float or not (value.is_variable or value in module.graph.inputs):
        raise ShapeError(f"numeric_gradient: {x!r} is not a float placeholder or variable")
    if value.is_variable:  # the copy of the graph takes it as an input, so the original never changes
        given[x.name], value.weight, value.is_variable = value.weight.read(), None, False
        module.variables.remove(value)
        module.graph.inputs.append(value)
    elif x.name not in given:
        raise DataError(f"numeric_gradient: feed {x.name!r} with the point at which to take the gradient")
    for each in module.graph.graphs():  # or else each evaluation would move the next one's starting point
        without_assignments(each)
    graph.subgraphs = {}
    point = convert(given[x.name], x.dtype, f"The feed {x.name!r}")
    gradient = np.zeros(point.shape)

    with Session(graph, y, device=device) as session:
        for index in range(0, point.size, step):
            up, down = point.copy(), point.copy()
            up.flat[index] += delta
            down.flat[index] -= delta
            distance = float(up.flat[index]) - float(down.flat[index])  # what is left of 2 * delta after rounding
            if not distance:
                raise DataError(f"numeric_gradient: delta={delta} is too small to change {x.dtype} {up.flat[index]}")
            high, low = (session.run({**given, x.name: value}).astype(np.float64) for value in (up, down))
            gradient.flat[index] = (high - low).sum() / distance
    return gradient
