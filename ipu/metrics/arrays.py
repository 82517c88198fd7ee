"""Checking the arrays that users pass, and small array tools that the metrics share."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ipu.errors import DataError, ShapeError


def numbers(name: str, values: ArrayLike, shape: tuple[int | None, ...], dtype: Any = np.float32) -> np.ndarray:
    """Finite numbers of the given shape, in which None stands for any number of rows."""
    try:
        with np.errstate(over="ignore"):
            array = np.asarray(values, dtype=dtype)
    except (TypeError, ValueError) as error:
        raise DataError(f"{name} is not an array of numbers: {error}") from error
    array = _shaped(name, array, shape)
    if not np.isfinite(array).all():
        row = np.argwhere(~np.isfinite(array))[0][0]
        raise DataError(f"{name}[{row}] is {array[row]}; every value must be finite")
    return array


def codes(name: str, values: ArrayLike, rows: int, allowed: range) -> np.ndarray:
    """One of a few whole numbers for each row."""
    array = numbers(name, values, (rows,), np.float64)
    whole = np.clip(array, allowed[0], allowed[-1]).astype(np.int64)
    if (whole != array).any():
        row = np.argmax(whole != array)
        raise DataError(f"{name}[{row}] is {array[row]:g}; expected one of {list(allowed)}")
    return whole


def shared_ids(**columns: tuple[ArrayLike, int]) -> list[np.ndarray]:
    """Number the ids of several (values, rows) columns from 0, so that equal ids get equal numbers."""
    arrays = [_shaped(name, np.asarray(values), (rows,)) for name, (values, rows) in columns.items()]
    filled = [array for array in arrays if array.size] or arrays
    if len({array.dtype.kind in "OSU" for array in filled}) > 1:
        raise DataError(f"{' and '.join(columns)} mix text with numbers; use one kind of id")
    if all(array.dtype.kind in "iu" for array in filled):
        filled = [array.astype(np.int64) for array in filled]  # uint64 beside int64 would round to float
    dense = np.unique(np.concatenate(filled), return_inverse=True)[1]
    return np.split(dense, np.cumsum([len(array) for array in arrays])[:-1])


def iou_limit(name: str, value: float) -> float:
    if not 0 < value <= 1:
        raise ShapeError(f"{name} is {value}; expected an IoU above 0 and at most 1")
    return float(value)


def _shaped(name: str, array: np.ndarray, shape: tuple[int | None, ...]) -> np.ndarray:
    if array.shape == (0,):
        array = array.reshape((0, *(size or 0 for size in shape[1:])))
    if array.ndim != len(shape) or any(size not in (None, found) for size, found in zip(shape, array.shape)):
        wanted = ", ".join("N" if size is None else str(size) for size in shape)
        raise ShapeError(f"{name} has shape {list(array.shape)}; expected [{wanted}]")
    return array


def ratio(top: np.ndarray, bottom: np.ndarray, otherwise: float = 0.0) -> np.ndarray:
    """top / bottom, and `otherwise` where bottom is 0."""
    result = np.full(np.broadcast(top, bottom).shape, otherwise, dtype=np.float64)
    return np.divide(top, bottom, out=result, where=bottom != 0)


def envelope(precision: np.ndarray) -> np.ndarray:
    """The best precision at each point or later."""
    return np.maximum.accumulate(precision[::-1])[::-1]


def run_starts(keys: np.ndarray) -> np.ndarray:
    """True at the first of each run of equal keys."""
    starts = np.ones(len(keys), bool)
    starts[1:] = keys[1:] != keys[:-1]
    return starts
