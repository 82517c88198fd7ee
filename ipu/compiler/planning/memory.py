"""The memory of one IPU, how sure its estimate is, and the verdict that follows."""

from __future__ import annotations

from typing import Any, NamedTuple

from ipu.sdk import TILES

RUNTIME_BYTES = 32 * 1024 * TILES  # stacks, library codelets and host exchange, on every IPU
ERROR = 0.44  # in bytes, at the 90th percentile of Poplar's single layers (docs/reference/measurements.md)
VERDICTS = ("fits", "tight", "overflows")


class Memory(NamedTuple):
    """Estimated bytes on one IPU.

    `code` is 46 MiB on every IPU, and the code of each distinct op. `total` is called `bytes` in JSON.
    """

    weights: Any
    optimizer: Any  # gradient accumulators and optimizer state
    code: Any
    activations: Any  # at the fullest moment, with gradients and the running op's temporaries
    buffers: Any  # for what crosses the links and the host's streams
    stash: Any  # kept for the backward pass

    @property
    def total(self) -> Any:
        return sum(self)


def bounds(memory: Memory, uneven: Any) -> tuple[Any, Any]:
    """The least and the most that the fullest tile is likely to hold, times the tiles.

    The size of a tensor that lasts is known. Code and activations depend on Poplar's plans and PopART's schedule.
    """
    known, modelled = (
        memory.weights + memory.optimizer + memory.buffers + memory.stash,
        memory.code + memory.activations,
    )
    return known + modelled / (1 + ERROR), known + uneven + modelled * (1 + ERROR)


def verdict(low: float, high: float, capacity: int) -> str:
    return VERDICTS[int(high > capacity) + int(low > capacity)]
