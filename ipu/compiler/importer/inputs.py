"""Fixing the shapes of a model's inputs, and the values of some."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np
import onnx

from ipu.compiler.importer.problems import OpenShape, Refusal
from ipu.compiler.importer.values import fixed_shape, plain_dtype
from ipu.errors import ShapeError
from ipu.ir.dtypes import Info

Shapes = Mapping[str, Sequence[int]]


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """Older files list their weights among the inputs; those are not fed."""
    stored = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in stored]


def constant_inputs(graph: onnx.GraphProto, constants: Mapping[str, Any]) -> dict[str, np.ndarray]:
    inputs, arrays = {value.name: value.type.tensor_type for value in fed_inputs(graph)}, {}
    for name, value in constants.items():
        if name not in inputs:
            known = ", ".join(map(repr, inputs)) or "none"
            raise ShapeError(f"A constant is given for {name!r}, but the model's inputs are {known}.")
        declared = inputs[name]
        shape = fixed_shape(declared) or (None if np.ndim(value) else (1,) * len(declared.shape.dim))
        arrays[name] = constant_array(f"The constant {name!r}", value, plain_dtype(declared.elem_type), shape)
    return arrays


def constant_array(what: str, value: Any, dtype: Any, shape: tuple[int, ...] | None) -> np.ndarray:
    """The value of an input of this type. One number fills it."""
    given = np.asarray(value)
    if given.dtype.kind not in "biuf":
        raise ShapeError(f"{what} is {value!r}, where numbers are needed.")
    with np.errstate(over="ignore", invalid="ignore"):
        array = given.astype(dtype)
    lost = np.isinf(array) != np.isinf(given) if array.dtype.kind == "f" else array != given
    if lost.any():
        raise ShapeError(f"{what} holds {given[lost].flat[0]}, which does not fit that input's type, {array.dtype}.")
    if shape is None or array.shape == shape:
        return array
    if array.size != 1:
        raise ShapeError(f"{what} has the shape [{_spell(array.shape)}], and that input [{_spell(shape)}].")
    return np.broadcast_to(array.reshape(()), shape)


def declared_sizes(value: onnx.ValueInfoProto) -> list[int | str]:
    """Each size, or its symbol, or "?"."""
    dims = value.type.tensor_type.shape.dim
    return [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or "?" for d in dims]


def _spell(shape: Sequence[int | str]) -> str:
    return ",".join(map(str, shape))


def open_batches(inputs: Sequence[onnx.ValueInfoProto], shapes: Shapes) -> dict[str, Sequence[int]]:
    """The inputs whose first axis is open, as the first such input's is, each with the rest of its shape."""
    known, found = InputShapes(inputs, shapes), {}
    declared = {value.name: declared_sizes(value) for value in inputs}
    batch = next((sizes[0] for sizes in declared.values() if sizes and isinstance(sizes[0], str)), None)
    for name, sizes in ((name, sizes) for name, sizes in declared.items() if sizes[:1] == [batch]):
        rest = [*shapes[name][1:]] if name in shapes else [known.symbols.get(size, size) for size in sizes[1:]]
        if any(isinstance(size, str) for size in rest):
            raise ShapeError(
                f"The shape of {name!r} is [{_spell(sizes)}]. Fix its other sizes: --shape {name}=1,{_spell(rest)}."
            )
        found[name] = rest
    return found  # type: ignore[return-value]


class InputShapes:
    """The user's shapes, checked against the model. A symbol that one of them fixes is fixed in every input."""

    def __init__(self, inputs: Sequence[onnx.ValueInfoProto], shapes: Shapes) -> None:
        self.given: dict[str, tuple[int, ...]] = {}
        self.symbols: dict[int | str, int] = {}
        by_name = {value.name: value for value in inputs}
        for name, shape in shapes.items():
            if name not in by_name:
                known = ", ".join(f"{value.name!r} [{_spell(declared_sizes(value))}]" for value in inputs)
                raise ShapeError(f"A shape is given for {name!r}, but the model's inputs are {known or 'none'}.")
            self._fix(by_name[name], shape)

    def _fix(self, value: onnx.ValueInfoProto, shape: Sequence[int]) -> None:
        if np.ndim(shape) != 1 or not all(isinstance(size, (int, np.integer)) and size >= 0 for size in shape):
            raise ShapeError(f"The shape of {value.name!r} must be a list of sizes, not {shape!r}.")
        declared = declared_sizes(value)
        clash = any(isinstance(old, int) and old != new for old, new in zip(declared, shape))
        if value.type.tensor_type.HasField("shape") and (clash or len(declared) != len(shape)):
            raise ShapeError(
                f"The model declares {value.name!r} as [{_spell(declared)}], which [{_spell(shape)}] does not fit. "
                "Only open sizes can be chosen: export the model again to change the others."
            )
        self.given[value.name] = tuple(map(int, shape))
        self.symbols.update({old: int(new) for old, new in zip(declared, shape) if isinstance(old, str) and old != "?"})

    def info(self, value: onnx.ValueInfoProto) -> Info:
        if not value.type.HasField("tensor_type"):
            raise Refusal("it is a sequence, a map or an optional", "Export the model with plain tensors as inputs.")
        dtype = plain_dtype(value.type.tensor_type.elem_type)
        if value.name in self.given:
            return Info(self.given[value.name], dtype)
        shape = [self.symbols.get(size, size) for size in declared_sizes(value)]
        sizes = tuple(size for size in shape if isinstance(size, int))
        if len(sizes) < len(shape) or not value.type.tensor_type.HasField("shape"):
            raise OpenShape(
                f"its shape [{_spell(shape) or '...'}] is open, and an IPU needs every size fixed",
                f"Pass --shape {value.name}={_spell(shape) or 'SIZES'} with numbers, or `shapes=` in Python.",
            )
        return Info(sizes, dtype)
