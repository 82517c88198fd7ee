"""The two kinds of value that a bounded import adds: a padded tensor, and a small array of sizes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Iterable, Sequence

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.compiler.importer.bounded.sizes import Dim, Size, high_of, peek, read
from ipu.compiler.importer.rules.elementwise import where
from ipu.compiler.importer.rules.shapes import along, iota, on_axis
from ipu.compiler.importer.values import Known, settle, tensor_of


@dataclass(eq=False)
class Padded:
    """Each axis of `tensor` is as long as its dim can be. The real elements come first, and the rest may be anything.

    A rule also gets a tensor of a fixed shape in this form. `origin` is then the value that it stands for.
    """

    tensor: Tensor
    dims: Sequence[Dim]
    origin: Any = None

    def __post_init__(self) -> None:
        self.dims = tuple(self.dims)
        self.origin = self if self.origin is None else self.origin
        for axis, dim in enumerate(self.dims):
            self.tensor = resized(self.tensor, axis, high_of(dim))

    @property
    def dtype(self) -> np.dtype:
        return self.tensor.info.dtype

    @property
    def shape(self) -> list[int | None]:
        return [None if isinstance(dim, Size) else dim for dim in self.dims]

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def open_axes(self) -> list[int]:
        return [axis for axis, dim in enumerate(self.dims) if isinstance(dim, Size)]

    @property
    def plain(self) -> Any:
        """For the op's ordinary rule."""
        return self.origin if isinstance(self.origin, Known) else settle(self.tensor, "")

    def with_dim(self, axis: int, dim: Dim, tensor: Tensor | None = None) -> Padded:
        return Padded(self.tensor if tensor is None else tensor, [*self.dims[:axis], dim, *self.dims[axis + 1 :]])

    def filled(self, value: Any, axes: Iterable[int] | None = None, *, peeks: bool = False) -> Any:
        """With `value` in the padding along these axes. A use that `peeks` treats each row by itself."""
        masks = [
            on_axis(iota(self.tensor.shape[axis]) < (peek if peeks else read)(self.dims[axis]), axis, self.ndim)
            for axis in self.open_axes
            if axes is None or axis in axes
        ]
        x = self.tensor
        for mask in masks:
            x = where(mask, x, value if isinstance(value, Tensor) else bF.constant(value, self.dtype))
        return x


@dataclass(eq=False)
class Sizes:
    """Integers or bools of which some depend on the data, as Shape gives. `array` holds ints and Size objects."""

    array: np.ndarray
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    def tensor(self) -> Tensor:
        return bF.cast(bF.stack(list(map(read, self.array.flat))), bool if self.dtype == bool else "int32").reshape(
            self.shape
        )


def sizes_value(dims: Any, dtype: Any = np.int64) -> Sizes | Known:
    array = np.array(dims, object)
    is_open = any(isinstance(dim, Size) for dim in array.flat)
    return Sizes(array, np.dtype(dtype)) if is_open else Known(array.astype(dtype))


def as_padded(value: Any) -> Padded:
    if isinstance(value, Padded):
        return value
    tensor = value.tensor() if isinstance(value, Sizes) else tensor_of(value)
    return Padded(tensor, tensor.shape, value)


def is_open(value: Any) -> bool:
    return any(map(is_open, value)) if isinstance(value, list) else isinstance(value, (Padded, Sizes))


def resized(x: Tensor, axis: int, length: int) -> Tensor:
    if x.shape[axis] >= length:
        return x if x.shape[axis] == length else x[along(axis, slice(length))]
    more = bF.zeros([*x.shape[:axis], length - x.shape[axis], *x.shape[axis + 1 :]], x.dtype)
    return bF.concat([x, more], axis) if x.shape[axis] else more


def take(x: Tensor, places: Tensor, axis: int) -> Tensor:
    """Gather, where a place that stands for padding may be out of range."""
    return bF.gather(x, bF.cast(bF.minimum(bF.maximum(places, 0), x.shape[axis] - 1), "uint32"), axis)


def extreme(dtype: np.dtype, *, largest: bool) -> Any:
    if dtype.kind in "fb":
        return largest if dtype.kind == "b" else np.inf if largest else -np.inf
    return np.iinfo(dtype).max if largest else np.iinfo(dtype).min


def settled(result: Any) -> Any:
    """A rule's result, as an ordinary tensor if its shape is fixed after all."""
    if isinstance(result, list):
        return list(map(settled, result))
    return settle(result.tensor, "") if isinstance(result, Padded) and not result.open_axes else result
