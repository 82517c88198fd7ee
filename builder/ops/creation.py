"""Inputs, weights and constants."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ipu.builder.graph import current_graph, op
from ipu.builder.ops.shapes import broadcast_to
from ipu.builder.tensor import Tensor, as_tensor, emit
from ipu.errors import ShapeError
from ipu.ir.dtypes import Info, convert, device_dtype, fixed_sizes
from ipu.ir.graph import GRAPHCORE
from ipu.ir.weights import Absent, as_weight


class Operation:
    """A fetch with no value: Session runs its tensors for their effects and returns None."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tuple(tensors)


def _check_name(tensor: str, wanted: str | None) -> Tensor:
    """Feeds and weights are found by name, so a name that is taken must not quietly become another."""
    if wanted and tensor != current_graph().builder.getNameScope(wanted):
        raise ShapeError(f"the graph already has a tensor named {wanted!r} in this scope")
    return Tensor(tensor)


@op
def placeholder(dtype: Any, shape: Sequence[int], name: str | None = None) -> Tensor:
    """An input fed from the host. 64-bit dtypes become 32-bit ones, and Session narrows what is fed."""
    return _check_name(current_graph().builder.addInputTensor(device_dtype(dtype), shape, name or ""), name)


@op
def variable(
    value: Any = None,
    name: str | None = None,
    *,
    dtype: Any = None,
    trainable: bool = True,
    shape: Sequence[int] | None = None,
) -> Tensor:
    """A weight that starts as `value`: an array, which is not copied, or a weight that is read when it is needed.

    With `shape` instead of a value it has no bytes, which is enough to check and plan a model.
    """
    if (value is None) == (shape is None):
        raise ShapeError("needs either a value or a shape")
    if shape is not None:
        value = Absent(Info(fixed_sizes(shape), device_dtype(dtype or "float32")), name or "unnamed")
    graph, weight = current_graph(), as_weight(value, dtype, f"the weight {name!r}" if name else "the value")
    tensor = _check_name(graph.builder.addInitializedInputTensor(weight, name or ""), name)
    if not trainable or weight.dtype.kind != "f":
        graph.frozen.add(tensor.name)
    return tensor


@op
def constant(value: Any, dtype: Any = None, name: str | None = None) -> Tensor:
    """A fixed array. 64-bit values are narrowed, and refused if they do not fit."""
    return Tensor(current_graph().builder.add_constant(convert(value, dtype).copy(), name or ""))


@op
def full(shape: Sequence[int], value: Any, dtype: Any = None) -> Tensor:
    return broadcast_to(as_tensor(value, dtype), shape)


@op
def zeros(shape: Sequence[int], dtype: Any = "float32") -> Tensor:
    return full(shape, 0, dtype)


@op
def ones(shape: Sequence[int], dtype: Any = "float32") -> Tensor:
    return full(shape, 1, dtype)


@op
def zeros_like(x: Tensor) -> Tensor:
    return zeros(x.shape, x.dtype)


@op
def ones_like(x: Tensor) -> Tensor:
    return ones(x.shape, x.dtype)


@op
def arange(*bounds: float, dtype: Any = None) -> Tensor:
    return constant(np.arange(*bounds), dtype)


@op
def assign(variable: Tensor, value: Any) -> Tensor:
    """Overwrite a variable, which keeps the value for the next run. It happens only if the result is fetched."""
    if not variable.ir.is_variable:
        raise ShapeError(f"{variable.name!r} is not a variable")
    return emit("CopyVarUpdate", variable, as_tensor(value, variable.dtype), domain=GRAPHCORE)


def group(*tensors: Tensor | Operation) -> Operation:
    """One fetch that runs all of `tensors` and has no value."""
    return Operation([t for item in tensors for t in (item.tensors if isinstance(item, Operation) else [item])])
