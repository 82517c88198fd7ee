"""How far a tensor is from what it should be."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ipu.ir.record import LARGEST

TOLERANCES = {"float32": 1e-3, "float16": 2e-2}
MASK_FILL = 1e30  # values this large stand for infinity, and say nothing of a tensor's scale
_SMALLEST_SCALE = 1e-6


class Difference(NamedTuple):
    largest: float
    error: float  # as a share of the largest value; infinite if integers differ, or if only one side is finite
    overflow: float | None = None  # the value that float16 could not hold


def difference(expected: np.ndarray, actual: np.ndarray) -> Difference:
    if actual.shape != expected.shape:
        return Difference(np.inf, np.inf)
    working: Any = np.float32 if expected.dtype.kind == "f" else np.float64
    wanted, got = np.ravel(expected).astype(working, copy=False), np.ravel(actual).astype(working, copy=False)
    sizes = np.abs(wanted)
    ordinary = sizes < MASK_FILL
    with np.errstate(invalid="ignore", over="ignore"):
        alike = (wanted == got) | (np.isnan(wanted) & np.isnan(got))
        alike |= (sizes >= MASK_FILL) & (got * np.sign(wanted) >= LARGEST)
        gaps = np.where(alike, 0, np.abs(wanted - got))
    largest = float(np.where(np.isnan(gaps), np.inf, gaps).max(initial=0))
    if expected.dtype.kind != "f":
        return Difference(largest, np.inf if largest else 0.0)
    error = largest / float(sizes.max(initial=_SMALLEST_SCALE, where=ordinary))
    lost = wanted[ordinary & np.isinf(got) & (sizes > LARGEST)]
    return Difference(largest, error, float(lost[np.abs(lost).argmax()]) if lost.size else None)
