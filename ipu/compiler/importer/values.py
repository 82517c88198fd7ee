"""What an ONNX name stands for during import: an array known now, a tensor of the graph, or a sequence."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, List, Sequence, Union

import numpy as np
import onnx

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.builder.tensor import emit, parameter
from ipu.compiler.importer.problems import BOUNDED, DependsOnData, Refusal
from ipu.errors import ShapeError
from ipu.ir.dtypes import onnx_code
from ipu.ir.graph import Graph
from ipu.ir.weights import Weight, as_weight

MAX_CONSTANT_BYTES = 2**30
_SMALLEST_WEIGHT = 9  # elements; scalars and per-axis factors stay constants
PLAIN_TYPES = {
    onnx_code(name): np.dtype(name)
    for name in ("bool", "float16", "float32", "float64", *(f"{u}int{n}" for u in ("", "u") for n in (8, 16, 32, 64)))
}
_SIZES = ("k", "starts", "ends", "shape", "start", "limit", "condition", "repeats", "split", "pads", "trip count")
_RETYPE = "Export the model in float32 or float16."


def plain_dtype(code: int) -> np.dtype:
    """The dtype of an ONNX type that an IPU holds, as it is or narrowed."""
    if code not in PLAIN_TYPES:
        names = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
        raise Refusal(f"an IPU has no type {names.get(code, code)}", _RETYPE)
    return PLAIN_TYPES[code]


def is_plain(array: np.ndarray | Weight) -> bool:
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

    contents: np.ndarray | Weight
    name: str = ""
    is_weight: bool = False  # stored in the model, or computed from something that is
    _stored: Tensor | None = None
    _tensors: dict[Graph, Tensor] = field(default_factory=dict)  # in each graph, since a branch cannot read another's

    @classmethod
    def stored(cls, contents: np.ndarray | Weight, name: str) -> Known:
        return cls(contents, name, contents.dtype.kind not in "biu" and contents.size >= _SMALLEST_WEIGHT)

    @property
    def array(self) -> np.ndarray:
        return self.contents.read() if isinstance(self.contents, Weight) else self.contents

    @property
    def shape(self) -> tuple[int, ...]:
        return self.contents.shape

    @property
    def size(self) -> int:
        return self.contents.size

    @property
    def dtype(self) -> np.dtype:
        return self.contents.dtype

    def tensor(self) -> Tensor:
        graph = bF.get_builder().graph
        if graph not in self._tensors:
            self._stored = self._compact() if self._stored is None else self._stored
            self._tensors[graph] = bF.broadcast_to(self._stored, self.shape)
        return self._tensors[graph]

    def _compact(self) -> Tensor:
        """The array without the repeats that broadcasting gave it, since those cost an IPU nothing."""
        contents = self.contents
        if not is_plain(contents):
            raise Refusal(f"an IPU has no type {(self.dtype.names or [self.dtype.name])[0]}", _RETYPE)
        if isinstance(contents, np.ndarray):
            contents = contents[(*(slice(None if stride or not self.size else 1) for stride in contents.strides), ...)]
        try:
            weight = as_weight(contents, what=f"the constant {self.name!r}")
            for _ in weight.chunks() if weight.dtype != self.dtype and weight.present and not weight.in_memory else ():
                pass  # narrowing refuses what does not fit as it is read
        except ShapeError as error:
            raise Refusal(str(error), "An IPU has no 64-bit types. Use a value that fits 32 bits.") from None
        builder = bF.get_builder()
        if weight.size < _SMALLEST_WEIGHT and weight.present:
            return Tensor(builder.add_constant(weight.read()))
        is_variable = (self.is_weight or not weight.present) and weight.dtype.kind == "f"
        return Tensor((builder.addInitializedInputTensor if is_variable else builder.add_constant)(weight, self.name))


class Missing:
    """Stands for the output of a node that was refused."""


# A list is an ONNX sequence, and None an optional that is empty. A bounded import adds two kinds of its own.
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
        raise DependsOnData(
            f"its `{role}` depends on the data, and an IPU needs it fixed when the model is compiled",
            "Make it a constant or compute it from shapes alone; or cut the model here and finish on the host."
            + f" {BOUNDED}" * (role in _SIZES),
        )
    return value.array


def output_tensor(value: Value) -> bF.Tensor:
    if value is None or isinstance(value, list):
        raise Refusal("it is a sequence or an optional", "Export the model with plain tensors as outputs.")
    if isinstance(value, Known) and not value.size:  # PopART drops empty constants, but slices to nothing
        ones = bF.constant(np.ones((1,) * len(value.shape), value.dtype))
        whole = bF.broadcast_to(ones, [max(size, 1) for size in value.shape])
        return emit("Slice", whole, parameter([0] * whole.ndim), parameter(value.shape))
    return tensor_of(value)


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
    if value is None or isinstance(value, Missing):
        return onnx.TypeProto()
    return onnx.helper.make_tensor_type_proto(onnx_code(value.dtype), value.shape)


def fixed_shape(tensor: onnx.TypeProto.Tensor) -> tuple[int, ...] | None:
    dims = tensor.shape.dim
    if tensor.HasField("shape") and all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in dims):
        return tuple(dim.dim_value for dim in dims)
    return None
