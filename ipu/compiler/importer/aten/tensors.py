"""torch's tensors and dtypes as NumPy's. An IPU has no bfloat16, and float32 holds all of its values."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from ipu.compiler.importer.problems import Refusal
from ipu.compiler.importer.values import Known
from ipu.ir.dtypes import Info, device_dtype
from ipu.ir.weights import Absent


def widened(value: Any) -> Any:
    """A tensor or a dtype, with float32 for bfloat16."""
    if isinstance(value, torch.dtype):
        return torch.float32 if value == torch.bfloat16 else value
    return value.float() if value.dtype == torch.bfloat16 else value


def dtype_of(dtype: Any) -> np.dtype:
    """The type in which an IPU holds it."""
    name = str(widened(dtype)).split(".")[1]
    if not (
        name in ("bool", "float16", "float32", "float64") or name.lstrip("u") in ("int8", "int16", "int32", "int64")
    ):
        raise Refusal(f"an IPU has no type {name}", "Use float32 or float16.")
    return device_dtype(name)


def array_from(tensor: Any) -> np.ndarray:
    """A copy, in which what was broadcast stays so."""
    dtype_of(tensor.dtype)
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    distinct = tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
    array = widened(distinct).cpu().numpy().copy()
    return array if array.shape == tensor.shape else np.broadcast_to(array, tensor.shape)


def known(tensor: Any) -> Known:
    """As a constant, which is the broadcast of one element if all are the same."""
    if tensor.is_meta:
        return Known(Absent(Info(tuple(tensor.shape), dtype_of(tensor.dtype)), "a buffer on the meta device"))
    array = array_from(tensor)
    if array.size < 2 or array.flat[0] != array.flat[-1]:
        return Known(array)
    bits = array.view(f"u{array.itemsize}")
    return Known(np.broadcast_to(array.flat[0], array.shape) if (bits == bits.flat[0]).all() else array)


def same_values(a: Any, b: Any) -> bool:
    """Whether two tensors are equal, NaN included."""
    return a.shape == b.shape and (torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all()))
