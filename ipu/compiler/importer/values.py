"""What an ONNX name stands for during import: an array known now, a tensor of the graph, or a sequence."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, List, Sequence, Union

import numpy as np
import onnx

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.compiler.importer.problems import Refusal
from ipu.errors import ShapeError
from ipu.ir.dtypes import convert, device_dtype, onnx_code

MAX_CONSTANT_BYTES = 2**30
_SMALLEST_WEIGHT = 9  # elements; scalars and per-axis factors stay constants
PLAIN_TYPES = {
    onnx_code(name): np.dtype(name)
    for name in ("bool", "float16", "float32", "float64", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)))
}
_RETYPE = "Export the model in float32 or float16."


def plain_dtype(code: int) -> np.dtype:
    """The dtype of an ONNX type that an IPU holds, as it is or narrowed."""
    if code not in PLAIN_TYPES:
        names = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
        raise Refusal(f"an IPU has no type {names.get(code, code)}", _RETYPE)
    return PLAIN_TYPES[code]


def is_plain(array: np.ndarray) -> bool:
    # Older onnx gives bfloat16 and its like as integers with a field's name.
    return array.dtype in PLAIN_TYPES.values() and array.dtype.names is None


def check_size(shape: Sequence[int], itemsize: int = 8) -> None:
    """Call before making an array whose size the model chooses."""
    size = math.prod(shape) * itemsize
    if size > MAX_CONSTANT_BYTES:
        raise Refusal(
            f"it would fold to a constant of shape {list(shape)} and {size / 2**20:,.0f} MiB, "
            f"and the limit is {MAX_CONSTANT_BYTES // 2**20:,} MiB",
            "No IPU could hold it. Check the input shapes.",
        )


@dataclass(eq=False)
class Known:
    """An array known at import, in the model's own dtype. It enters the graph only if a tensor is needed."""

    array: np.ndarray
    name: str = ""
    is_weight: bool = False  # stored in the model, or computed from something that is
    _tensor: Tensor | None = None

    @classmethod
    def stored(cls, array: np.ndarray, name: str) -> Known:
        return cls(array, name, array.dtype.kind not in "biu" and array.size >= _SMALLEST_WEIGHT)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    def tensor(self) -> Tensor:
        if self._tensor is None:
            self._tensor = bF.broadcast_to(self._compact(), self.shape)
        return self._tensor

    def _compact(self) -> Tensor:
        """The array without the repeats that broadcasting gave it, since those cost an IPU nothing."""
        if not is_plain(self.array):
            raise Refusal(f"an IPU has no type {(self.dtype.names or [self.dtype.name])[0]}", _RETYPE)
        repeats = [slice(None if stride or not self.array.size else 1) for stride in self.array.strides]
        try:
            array = convert(self.array[(*repeats, ...)], device_dtype(self.dtype), f"the constant {self.name!r}")
        except ShapeError as error:
            raise Refusal(str(error), "An IPU has no 64-bit types. Use a value that fits 32 bits.") from None
        builder = bF.get_builder()
        if array.size < _SMALLEST_WEIGHT:
            return Tensor(builder.add_constant(array))
        add = builder.addInitializedInputTensor if self.is_weight and array.dtype.kind == "f" else builder.add_constant
        return Tensor(add(array, self.name))


class Missing:
    """Stands for the output of a node that was refused."""


# A list is an ONNX sequence, and None an optional that is empty.
Value = Union[Known, Tensor, List[Any], Missing, None]


def tensor_of(value: Value) -> Tensor:
    if isinstance(value, Known):
        return value.tensor()
    if not isinstance(value, Tensor):
        raise Refusal("a sequence or an optional stands where a tensor is needed", "Use plain tensors here.")
    return value


def array_of(value: Value, role: str) -> np.ndarray:
    """The array of an input that decides a shape, or that PopART needs while it compiles."""
    if not isinstance(value, Known):
        raise Refusal(
            f"its `{role}` depends on the data, and an IPU needs it fixed when the model is compiled",
            "Make it a constant or compute it from shapes alone; or cut the model here and finish on the host.",
        )
    return value.array


def settle(result: Any, name: str) -> Value:
    """A rule's result as a Value. An empty tensor has only one possible value, so it becomes known."""
    if isinstance(result, (np.ndarray, np.generic)):
        return Known(np.asarray(result), name)
    if isinstance(result, Tensor) and not result.size:
        return Known(np.zeros(result.shape, result.info.dtype), name)
    return result


def type_of(value: Value) -> onnx.TypeProto:
    if isinstance(value, list):
        return onnx.helper.make_sequence_type_proto(type_of(value[0] if value else None))
    if isinstance(value, (Known, Tensor)):
        return onnx.helper.make_tensor_type_proto(onnx_code(value.dtype), value.shape)
    return onnx.TypeProto()


def fixed_shape(tensor: onnx.TypeProto.Tensor) -> tuple[int, ...] | None:
    dims = tensor.shape.dim
    if tensor.HasField("shape") and all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in dims):
        return tuple(dim.dim_value for dim in dims)
    return None
