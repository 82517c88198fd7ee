"""Timing several things against each other."""

from __future__ import annotations

import statistics
import time
from typing import Any, Callable, Mapping, Sequence


def in_turns(runs: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    """Each run's seconds, round by round. They take turns, so that a busy machine slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for name, run in [*runs.items()] * rounds:
        start = time.perf_counter()
        run()
        times[name].append(time.perf_counter() - start)
    return times


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median and the range."""
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def ratio(ours: Sequence[float], peers: Sequence[float], digits: int = 2) -> str:
    return spread([one / other for one, other in zip(ours, peers)], digits)
