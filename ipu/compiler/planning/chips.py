"""The IPUs that a model can be planned for."""

from __future__ import annotations

from dataclasses import dataclass

from ipu.errors import CompileError
from ipu.sdk import TILE_BYTES, TILES

LINK_LATENCY = 2e-6  # seconds to synchronise two IPUs


@dataclass(frozen=True)
class Chip:
    """One IPU. Rates are bytes a second in one direction, as published or derived from what is."""

    name: str
    clock: float
    link_rate: float  # to the next IPU of the pipeline
    host_rate: float
    max_ipus: int  # in one replica
    memory: int = TILES * TILE_BYTES
    per_host_link: int = 4  # IPUs
    streaming_rate: float = 5e9  # to Streaming Memory, by judgement; 0 if there is none
    largest_pod: int = 256  # IPUs, over all replicas


CHIPS = {
    # A machine has 100 Gbit/s to the host.
    "gc200": Chip("GC200", 1.33e9, link_rate=64e9, host_rate=12.5e9, max_ipus=64),
    "bow": Chip("Bow", 1.85e9, link_rate=64e9, host_rate=12.5e9, max_ipus=64),
    # Taken to be 8 lanes of PCIe Gen4.
    "c600": Chip(
        "C600", 1.5e9, link_rate=64e9, host_rate=16e9, max_ipus=8, per_host_link=1, streaming_rate=0, largest_pod=8
    ),
}
DEFAULT_CHIP = "bow"


def find_chip(chip: str | Chip) -> Chip:
    if isinstance(chip, Chip):
        return chip
    if str(chip).lower() not in CHIPS:
        raise CompileError(f"There is no chip {chip!r}. Choose from {', '.join(CHIPS)}.")
    return CHIPS[chip.lower()]
