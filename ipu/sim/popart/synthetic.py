"""Synthetic data: what fills an input once, in place of its stream (willow/src/ir.cpp)."""

from __future__ import annotations

import numpy as np

from ipu.ir.dtypes import Info
from ipu.sim.popart.options import SyntheticDataMode


def synthetic(info: Info, mode: SyntheticDataMode) -> np.ndarray:
    """As in PopART, every input draws from the same seed, and uniform values span the whole of their type."""
    (shape, dtype), random = info, np.random.default_rng(0)
    if mode == SyntheticDataMode.Zeros:
        return np.zeros(shape, dtype)
    if mode == SyntheticDataMode.RandomNormal:
        values = random.standard_normal(shape)
        return np.asarray(values if dtype.kind == "f" else np.rint(values).astype(np.int64)).astype(dtype)
    if dtype.kind == "f":
        return np.asarray(random.uniform(-1, 1, shape) * float(np.finfo(dtype).max), dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray(random.integers(low, high, shape, endpoint=True)).astype(dtype)
