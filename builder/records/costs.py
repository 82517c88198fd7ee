"""Estimated cycles, scratch memory and code of the kinds of op.

An op takes a fixed number of cycles to synchronise and exchange, then time in proportion to its arithmetic and to
the bytes that it touches. docs/pipelines.md says which constants were fitted, and to what.
"""

from __future__ import annotations

import math
from typing import Callable, Sequence

from ipu.ir.graph import Node, Value
from ipu.ir.record import Cost
from ipu.sdk import TILE_BYTES, TILES

MATRIX_EFFICIENCY = 0.6  # of the peak rate; fitted
MATRIX_CYCLES = 5000  # to set up a convolution or a matrix product; fitted
STEP_CYCLES = 400  # to synchronise and start one compute set
FLOPS_PER_CYCLE = {2: 128 * TILES, 4: 32 * TILES}  # by the size of an element
LOCAL_BYTES_PER_CYCLE = 16 * TILES  # a 64-bit load and a 64-bit store
EXCHANGE_BYTES_PER_CYCLE = 4 * TILES
# Poplar plans a convolution to keep its temporary tensors within a share of memory, by making more passes.
SCRATCH_LIMIT = int(0.15 * TILES * TILE_BYTES)
MATRIX_CODE, STEP_CODE = 1024 * TILES, 96 * TILES  # vertex state and exchange code


def nbytes(values: Sequence[Value]) -> int:
    return sum(value.info.nbytes for value in values if value.name)


def view(node: Node) -> Cost:
    return Cost(in_place=True)


def elementwise(passes: int) -> Callable[[Node], Cost]:
    """So many passes over the data, in which each element's result stays on its tile."""

    def cost(node: Node) -> Cost:
        moved = nbytes(node.inputs) + nbytes(node.outputs)
        return Cost(STEP_CYCLES + passes * moved / LOCAL_BYTES_PER_CYCLE, 0, STEP_CODE, in_place=True)

    return cost


def exchanging(steps: int = 2, *, picks: bool = False) -> Callable[[Node], Cost]:
    """So many compute sets, with data sent between tiles. If it `picks`, only the elements asked for move."""

    def cost(node: Node) -> Cost:
        written = nbytes(node.outputs)
        read = written if picks else nbytes(node.inputs)
        cycles = steps * (STEP_CYCLES + (read + written) / 2 / LOCAL_BYTES_PER_CYCLE) + read / EXCHANGE_BYTES_PER_CYCLE
        return Cost(cycles, min(read, SCRATCH_LIMIT), steps * STEP_CODE)

    return cost


def sorting(node: Node) -> Cost:
    """A bitonic network: every comparison is a compute set."""
    depth = math.ceil(math.log2(max(node.inputs[0].info.shape[node.attrs.get("axis", -1)], 2)))
    steps, read = depth * (depth + 1) // 2, nbytes(node.inputs)
    return Cost(steps * (STEP_CYCLES + 2 * read / EXCHANGE_BYTES_PER_CYCLE), 2 * read, steps * STEP_CODE)


def matrix(node: Node, flops: float, *, launches: int = 1, efficiency: float = 1) -> Cost:
    """A product has a gradient for each of its two operands, and each costs as much as the product."""
    result, moved = node.outputs[0].info, nbytes(node.inputs) + nbytes(node.outputs)
    rate = FLOPS_PER_CYCLE.get(result.dtype.itemsize, FLOPS_PER_CYCLE[4]) * MATRIX_EFFICIENCY * efficiency
    cycles = launches * MATRIX_CYCLES + flops / rate + moved / LOCAL_BYTES_PER_CYCLE
    # The operands are copied to the tiles that multiply them, and partial sums have 32 bits.
    return Cost(cycles, min(moved + 4 * result.size, SCRATCH_LIMIT), MATRIX_CODE, backward=2)


def copy_cycles(size: float) -> float:
    """To copy so many bytes between tensors that are laid out alike."""
    return STEP_CYCLES + 2 * size / LOCAL_BYTES_PER_CYCLE if size else 0
