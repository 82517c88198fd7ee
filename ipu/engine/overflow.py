"""Telling the user that a float16 tensor has overflowed."""

from __future__ import annotations

import sys
import warnings
from typing import Any

import numpy as np

from ipu.ir.dtypes import FLOAT16


class OverflowWarning(UserWarning):
    """A finite value became inf in float16 on the simulator. A session gives one at most."""


class Overflows:
    """Warns of the first overflow that is reported to it, if it is `watching`."""

    def __init__(self, watching: bool = True) -> None:
        self.watching = watching

    def report(self, where: object) -> None:
        if not self.watching:
            return
        self.watching = False
        frame: Any = sys._getframe()
        level = 1
        while frame.f_back and frame.f_globals.get("__name__", "").startswith("ipu."):
            frame, level = frame.f_back, level + 1
        warnings.warn(
            f"float16 overflowed in {where}: a finite value beyond 65,504 became inf. An IPU may clip it instead, so "
            "its results can differ from these. Keep the node in float32 with keep_float32=, or give ipu.compile data "
            "as calibration=. In a gradient, lower loss_scaling. Later overflows in this session are not reported.",
            OverflowWarning,
            stacklevel=level,
        )

    def rounded(self, wide: np.ndarray, dtype: Any, where: object) -> np.ndarray:
        """`wide` as `dtype`, for what is computed on the host."""
        if wide.dtype == dtype:
            return np.asarray(wide)
        with np.errstate(over="ignore"):
            result = np.asarray(wide, dtype)
        # NumPy is slow at float16, so the first look is at the wide values. NaN fails it too.
        suspect = (
            self.watching and dtype == FLOAT16 and not -65504 <= wide.min(initial=0) <= wide.max(initial=0) <= 65504
        )
        if suspect and (np.isinf(result) & np.isfinite(wide)).any():
            self.report(where)
        return result

    def added(self, a: np.ndarray, b: np.ndarray, where: object) -> np.ndarray:
        """a + b, in the dtype that NumPy gives it."""
        dtype = np.promote_types(a.dtype, b.dtype)
        with np.errstate(all="ignore"):
            return self.rounded(np.add(a, b, dtype=np.float32 if dtype == FLOAT16 else dtype), dtype, where)
