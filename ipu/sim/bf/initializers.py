"""Callables from a shape and a dtype to a weight's first values. They draw from NumPy's global generator."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np


class Initializer:
    def __forward__(self, dst_shape: Sequence[int], np_type: Any) -> np.ndarray:
        raise NotImplementedError

    def __call__(self, dst_shape: Sequence[int], np_type: Any = np.float32) -> np.ndarray:
        return self.__forward__(dst_shape, np_type)


class constant_initializer(Initializer):
    def __init__(self, value: Any = 0) -> None:
        self.value = np.asarray(value)

    def __forward__(self, dst_shape: Sequence[int], np_type: Any) -> np.ndarray:
        return np.full(dst_shape, self.value.item() if self.value.size == 1 else self.value.reshape(dst_shape), np_type)


class zeros_initializer(Initializer):
    def __forward__(self, dst_shape: Sequence[int], np_type: Any) -> np.ndarray:
        return np.zeros(dst_shape, np_type)


class ones_initializer(Initializer):
    def __forward__(self, dst_shape: Sequence[int], np_type: Any) -> np.ndarray:
        return np.ones(dst_shape, np_type)


def _refuse_seed(seed: None) -> None:
    if seed is not None:
        raise NotImplementedError("An initializer takes no seed. Use numpy.random.seed.")


class random_normal_initializer(Initializer):
    def __init__(self, mean: float = 0.0, stddev: float = 0.05, seed: None = None) -> None:
        _refuse_seed(seed)
        self.mean, self.stddev = mean, stddev

    def __forward__(self, dst_shape: Sequence[int], np_type: Any) -> np.ndarray:
        return np.random.normal(self.mean, self.stddev, dst_shape).astype(np_type)


class variance_scaling_initializer(Initializer):
    """The fans are the first two sizes alone, whatever the kernel's. "truncated_normal" clips."""

    def __init__(
        self, scale: float = 1.0, mode: str = "fan_in", distribution: str = "truncated_normal", seed: None = None
    ) -> None:
        _refuse_seed(seed)
        if mode not in ("fan_in", "fan_out", "fan_avg"):
            raise NotImplementedError(f"The mode is fan_in, fan_out or fan_avg, not {mode!r}")
        if distribution not in ("truncated_normal", "untruncated_normal", "uniform"):
            raise NotImplementedError(f"The distribution is normal, truncated or not, or uniform, not {distribution!r}")
        self.scale, self.mode, self.distribution = scale, mode, distribution

    def __forward__(self, dst_shape: Sequence[int], np_type: Any) -> np.ndarray:
        outputs, inputs = dst_shape[:2]
        variance = self.scale / {"fan_in": inputs, "fan_out": outputs, "fan_avg": (inputs + outputs) // 2}[self.mode]
        limit = (3 * variance) ** 0.5
        if self.distribution == "uniform":
            return np.random.uniform(-limit, limit, dst_shape).astype(np_type)
        values = np.random.normal(0, variance**0.5, dst_shape).astype(np_type)
        return values.clip(-limit, limit) if self.distribution == "truncated_normal" else values
