"""Weights as a language model holds them: in parts for its replicas, and in 8 bits. All are read lazily."""

from __future__ import annotations

from functools import cached_property
from typing import Iterator

import numpy as np

from ipu.errors import DataError
from ipu.ir.dtypes import FLOAT16, FLOAT32, Info
from ipu.ir.weights import Box, Derived, Weight

_LARGEST = 127
_ROWS = 4096  # that are read at a time


def _blocks(matrix: Weight) -> Iterator[np.ndarray]:
    return (matrix[first : first + _ROWS].read() for first in range(0, len(matrix), _ROWS))


def are_equal(a: Weight, b: Weight) -> bool:
    return all(map(np.array_equal, _blocks(a), _blocks(b)))


class Picked(Derived):
    """The items at `places` along an axis of another weight. Where a place is negative, zeros."""

    def __init__(self, source: Weight, axis: int, places: np.ndarray) -> None:
        super().__init__(source, Info((*source.shape[:axis], len(places), *source.shape[axis + 1 :]), source.dtype))
        self._axis, self._places = axis, places

    def part(self, box: Box) -> np.ndarray:
        axis, result = self._axis, np.zeros([len(span) for span in box], self.dtype)
        places = self._places[box[axis].start : box[axis].stop]
        real = places[places >= 0]
        if len(real):
            read = self.source.part([*box[:axis], range(real.min(), real.max() + 1), *box[axis + 1 :]])
            result.swapaxes(0, axis)[places >= 0] = read.swapaxes(0, axis)[real - real.min()]
        return result


class Scales(Derived):
    """[rows, 1]: what a step of int8 is worth in each row of a matrix."""

    def __init__(self, matrix: Weight, name: str) -> None:
        super().__init__(matrix, Info((len(matrix), 1), FLOAT16))
        self._name = name

    def of(self, rows: np.ndarray) -> np.ndarray:
        largest = np.abs(rows).max(1, keepdims=True).astype(np.float32)
        if not (largest < np.finfo(FLOAT16).max).all():
            raise DataError(f"The weight {self._name!r} has NaN or values beyond float16. Use precision='float32'.")
        return np.nextafter((largest / _LARGEST).astype(FLOAT16), FLOAT16.type(np.inf))  # neither 0 nor too small

    def part(self, box: Box) -> np.ndarray:
        return self.of(self.source.part([box[0], range(self.source.shape[1])]))


class Steps(Derived):
    """The matrix as int8, to be multiplied by its scales."""

    def __init__(self, scales: Scales) -> None:
        super().__init__(scales.source, Info(scales.source.shape, np.dtype(np.int8)))
        self._scales = scales

    def part(self, box: Box) -> np.ndarray:
        rows = self.source.part([box[0], range(self.shape[1])])
        return np.rint(rows[:, box[1].start : box[1].stop] / self._scales.of(rows).astype(np.float32)).astype(np.int8)


class ColumnSizes(Derived):
    """The largest size in each column of a matrix, or 1 for a column of zeros."""

    def __init__(self, matrix: Weight) -> None:
        super().__init__(matrix, Info(matrix.shape[1:], FLOAT32))

    @cached_property
    def _sizes(self) -> np.ndarray:
        sizes = np.max([np.abs(block).max(0) for block in _blocks(self.source)], 0).astype(FLOAT32)
        return np.where(sizes == 0, FLOAT32.type(1), sizes)

    def part(self, box: Box) -> np.ndarray:
        return self._sizes[box[0].start : box[0].stop]


class Levelled(Derived):
    """The matrix with each column divided by its size."""

    def __init__(self, sizes: ColumnSizes) -> None:
        super().__init__(sizes.source, Info(sizes.source.shape, FLOAT32))
        self._sizes = sizes

    def part(self, box: Box) -> np.ndarray:
        return (self.source.part(box) / self._sizes.part(box[1:])).astype(FLOAT32, copy=False)
