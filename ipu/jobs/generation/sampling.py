"""Drawing the next token, with the distribution that all the logits give, from as few of them as decide it."""

from __future__ import annotations

import math
import reprlib
from numbers import Integral, Real
from typing import Any, Callable

import numpy as np

from ipu.errors import DataError

_SHARPEST = 1e30


def require_number(name: str, value: Any, kind: type, most: float = math.inf, least: float = 0) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most or value == math.inf:  # type: ignore[operator]
        span = f"from {least:,} to {most:,}" if most < math.inf else f"from {least:,} up"
        raise DataError(f"{name} must be a {'whole ' * (kind is Integral)}number {span}, not {reprlib.repr(value)}.")


class Sampler:
    """Temperature, then top-k, then top-p. Each token takes one random number, which picks from the likeliest down."""

    def __init__(self, temperature: float = 0, top_k: int = 0, top_p: float = 1, seed: int | None = None) -> None:
        require_number("temperature", temperature, Real)
        require_number("top_k", top_k, Integral)
        require_number("top_p", top_p, Real, most=1)
        require_number("seed", 0 if seed is None else seed, Integral, 2**64 - 1, -(2**63))
        self.sharpness = float(np.float32(1 / max(temperature, 1 / _SHARPEST))) if temperature else 1.0
        self._greedy, self._top_k, self._top_p = not temperature, top_k, top_p
        self._random = np.random.default_rng(None if seed is None else int(seed) % 2**64)

    def choose(self, logits: np.ndarray, ids: np.ndarray, total: float, everything: Callable[[], np.ndarray]) -> int:
        """From the best few logits, best first, and the sum of every token's weight, the best one's being 1."""
        draw = self._random.random()
        above = logits > logits[-1]  # tokens that were left out may equal the last
        token = self._pick(logits[above], ids[above], draw, total)
        if token is None:
            logits = everything()
            token = self._pick(logits, np.arange(len(logits)), draw, None)
        return int(token)  # type: ignore[arg-type]

    def _pick(self, logits: np.ndarray, ids: np.ndarray, draw: float, total: float | None) -> int | None:
        """None if that depends on other tokens. Without a `total`, there are no others."""
        if not len(logits) or (self._top_k > len(logits) and total is not None and not self._greedy):
            return None
        order = np.lexsort((ids, -logits))
        if self._greedy:
            return ids[order[0]]
        logits = logits[order].astype(np.float64)
        if 0 < self._top_k <= len(logits):
            logits, total = logits[logits >= logits[self._top_k - 1]], None
        sums = np.cumsum(np.exp((logits - logits[0]) * self.sharpness))
        total = sums[-1] if total is None else total
        if self._top_p < 1:
            last = np.searchsorted(sums, self._top_p * total)
            if last == len(sums):
                return None
            total = sums[last]
        place = np.searchsorted(sums, draw * total, side="right")
        return ids[order[place]] if place < len(sums) else None
