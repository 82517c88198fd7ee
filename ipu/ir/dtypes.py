"""A tensor's type: its shape, and its element type under NumPy's names and PopART's."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

import numpy as np
import onnx
from onnx import helper

from ipu.errors import ShapeError

BOOL, INT32, FLOAT16, FLOAT32 = (np.dtype(name) for name in ("bool", "int32", "float16", "float32"))
_NARROWER = {np.dtype("int64"): INT32, np.dtype("uint64"): np.dtype("uint32"), np.dtype("float64"): FLOAT32}
# In PopART's spelling FLOAT has 32 bits, where NumPy's "float" has 64.
_ALIASES = {"float": "float32", "half": "float16"}


class Info(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of(cls, array: np.ndarray) -> Info:
        return cls(array.shape, array.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def to_onnx(self, name: str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, onnx_code(self.dtype), self.shape)


def fixed_sizes(shape: Sequence[int]) -> tuple[int, ...]:
    if not all(isinstance(dim, (int, np.integer)) and dim >= 0 for dim in shape):
        raise ShapeError(f"an IPU needs every size fixed, and {list(shape)} is not such a shape")
    return tuple(map(int, shape))


def as_dtype(dtype: Any) -> np.dtype:
    """The NumPy dtype meant by "FLOAT", "INT32", "float32", np.float32 and the like."""
    try:
        found = np.dtype(_ALIASES.get(dtype.lower(), dtype.lower()) if isinstance(dtype, str) else dtype)
    except TypeError:
        found = np.dtype(object)
    if dtype is None or found.kind not in "biuf":
        raise ShapeError(f"{dtype!r} is not a dtype; use one such as 'float32', 'float16', 'int32' or 'bool'")
    return found


def device_dtype(dtype: Any) -> np.dtype:
    """The type in which an IPU holds `dtype`: it has none of 64 bits."""
    found = as_dtype(dtype)
    return _NARROWER.get(found, found)


def convert(value: Any, dtype: Any = None, what: str = "the value") -> np.ndarray:
    """`value` as an array of `dtype`, by default its own narrowed to 32 bits. Refuses what does not fit."""
    try:
        array = np.asarray(value)
    except ShapeError:
        raise
    except ValueError:
        raise ShapeError(f"{what} is not an array: its rows differ in length") from None
    if array.dtype.kind not in "biuf":
        raise ShapeError(f"{what} holds {array.dtype} values, where numbers are needed")
    target = device_dtype(array.dtype if dtype is None else dtype)
    if array.dtype == target:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        result = array.astype(target)
    lost = np.isinf(result) & np.isfinite(array) if target.kind == "f" else result != array
    if lost.any():
        raise ShapeError(f"{what} holds {array[lost].flat[0]}, which does not fit {target}")
    return result


def onnx_code(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(as_dtype(dtype))


def from_onnx_code(code: int) -> np.dtype:
    return np.dtype(helper.tensor_dtype_to_np_dtype(code))


class DType(str):
    """A tensor's dtype: equal to "float32", "FLOAT" and np.float32 alike, and usable wherever NumPy's is."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        try:
            return as_dtype(self) == as_dtype(other)
        except ShapeError:
            return False

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __getattr__(self, name: str) -> Any:
        if name not in ("kind", "itemsize", "name", "type"):
            raise AttributeError(name)
        return getattr(np.dtype(str(self)), name)
