"""What one tile holds and does, and the steps that every op is made of.

Tiles run in lock step: they synchronise, exchange data, and then run a compute set. So the busiest tile decides.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np

from ipu.builder.attributes import PROPORTION
from ipu.ir.dtypes import Info
from ipu.ir.graph import Node, Value
from ipu.ir.record import Cost
from ipu.sdk import TILE_BYTES, TILES

WORKERS = 6  # threads, which take a tile's cycles in turn
EXCHANGE_BYTES = 4  # that a tile receives in a cycle
VECTOR_BYTES = 8  # that it loads, or stores, in a cycle
LEAST_BYTES = 128  # of a tensor that PopLibs puts on a tile, before it takes another
GROUP = 16  # channels that stay together
MESSAGE_BYTES = 8  # of exchange code for each tile that a tile receives from: an instruction at either end
STEP_BYTES = 100  # of control code and vertex state, on each tile of a step
DEFAULT_PROPORTION = 0.6


@dataclass
class Fitted:
    """What PopLibs' source does not state, since Poplar decides it. `benchmarks/estimates.py --fit` finds them."""

    step_cycles: float = 550  # to synchronise, start an exchange and launch a compute set
    exchange_share: float = 0.85  # of the peak rate that an exchange reaches, while senders wait for receivers


FITTED = Fitted()


def ceil_div(a: Any, b: Any) -> Any:
    return -(-a // b)


def round_up(a: Any, b: Any) -> Any:
    return ceil_div(a, b) * b


def nbytes(values: Sequence[Value]) -> int:
    return sum(value.info.nbytes for value in values if value.name)


def on_fullest_tile(info: Info) -> int:
    """The bytes of a tensor on the tile that has most of it."""
    grain = GROUP * info.dtype.itemsize if len(info.shape) > 1 else VECTOR_BYTES
    return min(info.nbytes, max(LEAST_BYTES, round_up(ceil_div(info.nbytes, TILES), grain)))


def held(values: Sequence[Value]) -> int:
    return sum(on_fullest_tile(value.info) for value in values if value.name)


def allowance(node: Node) -> float:
    """The temporary bytes that the op may have on a tile. A file may hold a list of one proportion, or 0."""
    return max(TILE_BYTES * float(np.min(node.attrs.get(PROPORTION, DEFAULT_PROPORTION))), 1)


def exchange_cycles(received: Any) -> Any:
    return received / (EXCHANGE_BYTES * FITTED.exchange_share)


def step(cycles: float = 0, *, received: float = 0, messages: float = 0, scratch: float = 0) -> Cost:
    """One exchange and one compute set, from the figures of the busiest tile. What it receives is temporary."""
    code = STEP_BYTES + messages * MESSAGE_BYTES
    cycles += FITTED.step_cycles + exchange_cycles(received)
    return Cost(cycles, int(received + scratch) * TILES, int(code * TILES))


def in_turn(*costs: Cost) -> Cost:
    return Cost(sum(c.cycles for c in costs), max(c.scratch for c in costs), sum(c.code for c in costs))


def repeated(cost: Cost, times: int) -> Cost:
    """In a loop, whose code is there once."""
    return Cost(cost.cycles * times, cost.scratch, cost.code)


def view(node: Node) -> Cost:
    return Cost(in_place=True)


def copy_cycles(size: float) -> float:
    """To copy so many bytes between tensors that are laid out alike."""
    return step(size / TILES / VECTOR_BYTES).cycles if size else 0
