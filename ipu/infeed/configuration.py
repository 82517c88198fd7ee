"""The types, shapes and sharding of a queue's elements, under TensorFlow's rules for setting them."""

from __future__ import annotations

import operator
from typing import Any, Sequence

import numpy as np

from ipu.builder.tensor import Shape, Tensor
from ipu.errors import Error, ShapeError
from ipu.infeed.partition import ShardingPolicy
from ipu.ir.dtypes import DType, device_dtype


class InfeedTypeError(Error, TypeError):
    """A dtype that is not one, or that differs between shards."""


class InfeedAssertionError(Error, AssertionError):
    """Arguments for which TensorFlow or Lingvo fails an assertion."""


def _dtype(value: Any) -> DType:
    try:
        return DType(device_dtype(value).name)
    except ShapeError as error:
        raise InfeedTypeError(f"infeed: {error}") from None


def _shape(value: Any) -> Shape:
    try:
        return Shape(map(operator.index, value))
    except TypeError:
        raise InfeedTypeError(f"infeed: an IPU needs every size fixed, and {value!r} is no such shape") from None


def stretched(shape: Sequence[int], axis: int, times: int) -> Shape:
    """`shape`, with one axis `times` as long."""
    return Shape(size * times if index == axis else size for index, size in enumerate(shape))


def as_input(value: Any) -> Tensor | np.ndarray:
    return value if isinstance(value, Tensor) else np.asarray(value)


class Configuration:
    """What is known of a queue's elements. Once it is frozen, a value may only be set to what it is."""

    def __init__(self, count: int, name: str) -> None:
        if count < 1:
            raise ShapeError(f"{name}: number_of_tuple_elements must be at least 1, not {count}")
        self._name, self._count, self._frozen = name, count, False
        self._values: dict[str, Any] = {
            "tuple_types": None,
            "tuple_shapes": None,
            "number_of_shards": None,
            "shard_dimensions": [None] * count,
        }

    @property
    def number_of_tuple_elements(self) -> int:
        return self._count

    @property
    def tuple_types(self) -> Any:
        """Each element's dtype, or None."""
        return self._values["tuple_types"]

    @property
    def tuple_shapes(self) -> Any:
        """Each element's shape before sharding, or None."""
        return self._values["tuple_shapes"]

    @property
    def number_of_shards(self) -> Any:
        """None until it is set. It is 1 if never set, whatever the device assignment."""
        return self._values["number_of_shards"]

    @property
    def shard_dimensions(self) -> list[Any]:
        """The axis along which each element is sharded; None until it is set or frozen."""
        return list(self._values["shard_dimensions"])

    @property
    def sharding_policies(self) -> list[ShardingPolicy]:
        return [ShardingPolicy(self.number_of_shards, axis) for axis in self.shard_dimensions]

    def set_tuple_types(self, tuple_types: Sequence[Any]) -> None:
        self._set(tuple_types=[_dtype(dtype) for dtype in tuple_types])

    def set_tuple_shapes(self, tuple_shapes: Sequence[Sequence[int]]) -> None:
        self._set(tuple_shapes=[_shape(shape) for shape in tuple_shapes])

    def set_shard_dimensions(self, shard_dimensions: Sequence[int]) -> None:
        if any(axis < 0 for axis in shard_dimensions):
            raise ShapeError(f"{self._name}: shard dimensions count from 0; got {list(shard_dimensions)}")
        self._set(shard_dimensions=list(shard_dimensions))

    def set_number_of_shards(self, number_of_shards: int) -> None:
        if number_of_shards < 1:
            raise ShapeError(f"{self._name}: needs at least 1 shard, not {number_of_shards}")
        self._set(number_of_shards=number_of_shards)

    def set_configuration_from_input_tensors(self, input_tensors: Sequence[Any]) -> None:
        """Take the types and shapes from one whole tuple."""
        inputs = [as_input(value) for value in input_tensors]
        self._check_count("inputs", inputs)
        self._set(tuple_shapes=[_shape(x.shape) for x in inputs], tuple_types=[_dtype(x.dtype) for x in inputs])

    def set_configuration_from_sharded_input_tensors(self, input_tensors: Sequence[Sequence[Any]]) -> None:
        """Take the types, the shapes and the number of shards from a tuple for each shard."""
        shards = [[as_input(value) for value in shard] for shard in input_tensors]
        if not shards:
            raise ShapeError(f"{self._name}: needs at least 1 shard, not 0")
        for index, shard in enumerate(shards):
            self._check_count(f"inputs in shard {index}", shard)
            for element, (first, x) in enumerate(zip(shards[0], shard)):
                if (first.shape, _dtype(first.dtype)) != (x.shape, _dtype(x.dtype)):
                    raise (InfeedTypeError if first.shape == x.shape else ShapeError)(
                        f"{self._name}: element {element} is {first.dtype}{list(first.shape)} in shard 0, "
                        f"but {x.dtype}{list(x.shape)} in shard {index}"
                    )
        axes = [axis or 0 for axis in self.shard_dimensions]
        self._set(
            number_of_shards=len(shards),
            shard_dimensions=axes,
            tuple_types=[_dtype(x.dtype) for x in shards[0]],
            tuple_shapes=[stretched(x.shape, axis, len(shards)) for x, axis in zip(shards[0], axes)],
        )

    def freeze(self) -> None:
        """Fix the configuration, with one shard and axis 0 where nothing was set."""
        for key in ("tuple_types", "tuple_shapes"):
            if self._values[key] is None:
                raise ShapeError(f"{self._name}: {key} is not known yet. Set it, or generate the enqueue ops.")
        axes = [axis or 0 for axis in self.shard_dimensions]
        self._set(number_of_shards=self.number_of_shards or 1, shard_dimensions=axes)
        self._frozen = True

    def _shard_shape(self, element: int) -> Shape:
        shape, axis = self.tuple_shapes[element], self.shard_dimensions[element]
        return Shape(size // self.number_of_shards if i == axis else size for i, size in enumerate(shape))

    def _check_count(self, what: str, values: Sequence[Any]) -> None:
        if len(values) != self._count:
            raise ShapeError(f"{self._name}: has {self._count} elements, but got {len(values)} {what}")

    def _set(self, **changes: Any) -> None:
        """Make all of the changes, or none."""
        for key, value in changes.items():
            if isinstance(value, list):
                self._check_count(key, value)
            if self._frozen and value != self._values[key]:
                raise ShapeError(f"{self._name}: is frozen, so {key} cannot go from {self._values[key]} to {value}")
        values = {**self._values, **changes}
        shards = values["number_of_shards"] or 1
        for element, (shape, axis) in enumerate(zip(values["tuple_shapes"] or (), values["shard_dimensions"])):
            if shards > 1 and axis is not None and (axis >= len(shape) or shape[axis] % shards):
                raise ShapeError(
                    f"{self._name}: element {element}, of shape {list(shape)}, cannot be cut into {shards} "
                    f"equal shards along axis {axis}"
                )
        self._values = values
