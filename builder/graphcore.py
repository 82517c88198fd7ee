"""The spellings of the bF layer in Graphcore's Faster R-CNN example, so that code written for it runs.

Inside a `bF.Graph()` these work beside our own names:

- `get_builder()` has the methods of `popart.Builder`, such as `aiOnnx`, `aiGraphcore` and `customOp`. `TTensor(id)`
  turns a builder's id into a tensor, and `getIpuIndex()` turns it back. A tensor also has `pureShape` and
  `shape.ndims`.
- `add_input_tensor(dtype, shape)`, `to_tensor(x, dtype=)` and `cast(x, target_type=)` make inputs and convert.
- `add([a, b])`, `sub`, `mul` and `div` of a list are PopART's own ops, so this `div` truncates integers.
- `reduceSum(x, axes=[1])` drops its axes, and `mappin_gc2npy[dtype]` is a dtype's NumPy type.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Dict, Sequence

import numpy as np

from ipu.builder.builder import Builder
from ipu.builder.graph import current_graph, op
from ipu.builder.ops import elementwise, reductions
from ipu.builder.tensor import Tensor, as_tensor
from ipu.ir.dtypes import as_dtype, device_dtype

TTensor = Tensor


class _NumpyTypes(Dict[Any, type]):
    def __missing__(self, dtype: Any) -> type:
        return as_dtype(dtype).type


mappin_gc2npy = _NumpyTypes()


def _also_from_list(function: Callable[..., Tensor], onnx_op: str) -> Callable[..., Tensor]:
    """Accept `f([a, b])` beside `f(a, b)`. That form is PopART's op itself, so integer division truncates."""

    @functools.wraps(function)
    def call(a: Any, b: Any = None) -> Tensor:
        return elementwise.arithmetic(onnx_op, *a) if b is None else function(a, b)

    return op(call)


add, sub = _also_from_list(elementwise.add, "Add"), _also_from_list(elementwise.sub, "Sub")
mul, div = _also_from_list(elementwise.mul, "Mul"), _also_from_list(elementwise.div, "Div")


def get_builder() -> Builder:
    """The Builder of the current graph."""
    return current_graph().builder


def load_lib() -> None:
    """Build and load the NMS op now. A Session does so by itself when it needs the op."""
    from ipu import custom_ops

    custom_ops.build().load()


def add_input_tensor(dtype: Any, shape: Sequence[int], debugContext: str = "") -> Tensor:
    return Tensor(get_builder().addInputTensor(device_dtype(dtype), shape, debugContext))


@op
def cast(x: Any, dtype: Any = "FLOAT", *, target_type: Any = None) -> Tensor:
    """Convert to `dtype`, also called `target_type`. A float is truncated on its way to an integer."""
    return elementwise.cast(x, dtype if target_type is None else target_type)


@op
def to_tensor(x: Any, dtype: Any = None) -> Tensor:
    return as_tensor(x) if dtype is None else cast(as_tensor(x), dtype)


@op
def reduceSum(x: Tensor, axes: Sequence[int] | None = None, keepdims: int = 0) -> Tensor:
    return reductions.sum(x, axes, bool(keepdims))


@op
def get_valid_area_mask(boxes: Tensor) -> Tensor:
    """From boxes [1, n, 4] to [n, 1] in their dtype: 1 where width times height is above 0."""
    wide = cast(boxes, np.float32)
    sides = wide[:, :, 2:] - wide[:, :, :2]
    return cast(sides[:, :, 0] * sides[:, :, 1] > 0, boxes.dtype).T
