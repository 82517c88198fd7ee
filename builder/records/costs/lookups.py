"""Gathers and scatters.

A plan cuts the table's rows, its columns and the list of indices over tiles. A tile looks at each of its indices, and
copies the row if it has it. Cutting the rows calls for a second stage, which picks among the tiles' answers. Cutting
the indices calls for copies of the table.
"""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from ipu.builder.records.costs.tiles import (
    FITTED,
    LEAST_BYTES,
    MESSAGE_BYTES,
    STEP_BYTES,
    VECTOR_BYTES,
    allowance,
    exchange_cycles,
    in_turn,
)
from ipu.builder.records.costs.vectors import over
from ipu.ir.graph import Node
from ipu.ir.record import Cost
from ipu.sdk import TILES

# The instructions of PopLibs' vertices.
MISS_CYCLES, HIT_CYCLES = 8, 19  # for an index whose row is on another tile, or on this one
WORD_CYCLES = 2  # to copy 32 bits
_INDEX_BYTES = 4
_SPLITS = np.unique(np.geomspace(1, TILES, 32).round())
_PASSES = 2.0 ** np.arange(11)


@lru_cache(maxsize=4096)
def _plan(tables: int, rows: int, row_bytes: int, lookups: int, writes: bool, limit: float) -> Cost:
    """The fastest plan within the limit. Where there is none, PopLibs drops the limit."""
    if not (tables and rows and row_bytes and lookups):
        return Cost()
    tiles, each = max(TILES // tables, 1), math.ceil(tables / TILES)
    column_split, index_split, passes = np.ix_(_SPLITS, _SPLITS, _PASSES[: 1 if writes else None])
    row_split = np.clip(tiles // (column_split * index_split), 1, rows)
    words, indices = np.ceil(row_bytes / 4 / column_split), each * np.ceil(lookups / index_split / passes)
    table, slices = (index_split > 1) * each * np.ceil(rows / row_split) * 4 * words, indices * 4 * words
    hit, staged = HIT_CYCLES + WORD_CYCLES * words, (index_split if writes else row_split) > 1
    cycles = indices * (MISS_CYCLES + (hit - MISS_CYCLES) / row_split)
    if writes:  # each tile receives all its updates, and the copies of the table are added up in float32
        received = indices * _INDEX_BYTES + slices + 2 * table
        cycles, scratch = cycles + 4 * table / VECTOR_BYTES, np.maximum(received, 4 * table)
    else:
        received = indices * _INDEX_BYTES + table + (staged + 1 / row_split) * slices
        cycles, scratch = cycles + staged * indices / row_split * hit, received + staged * slices
    steps = 1 + staged + (passes > 1)
    cycles = passes * (cycles + exchange_cycles(received) + steps * FITTED.step_cycles)
    cycles = np.where(column_split * index_split <= tiles, cycles, np.inf)
    fitting = np.where(scratch <= limit, cycles, np.inf)
    best = (fitting if np.isfinite(fitting).any() else cycles).argmin()
    code = steps * STEP_BYTES + np.minimum(row_split + index_split, received / LEAST_BYTES) * MESSAGE_BYTES
    cycles, scratch, code = (np.broadcast_to(figure, cycles.shape).flat[best] for figure in (cycles, scratch, code))
    return Cost(float(cycles), int(scratch) * TILES, int(code) * TILES)


def gather(node: Node) -> Cost:
    table, lookups, limit = node.inputs[0].info, node.inputs[1].info.size, allowance(node)
    rows = table.shape[node.attrs.get("axis", 0)]
    sizes = 1, rows, table.nbytes // max(rows, 1), lookups
    return _plan(*sizes, False, limit)._replace(gradients=lambda: in_turn(over(table), _plan(*sizes, True, limit)))


def scatter(node: Node) -> Cost:
    """Where each element has an index of its own, each line along the axis is a table of one column."""
    result, indices, limit = node.outputs[0].info, node.inputs[1].info, allowance(node)
    reduces = node.op == "ScatterReduce"
    axis = node.attrs.get("axis", -1 if reduces else 0)
    values = node.inputs[0].info if reduces else indices
    rows, lookups = result.shape[axis], values.shape[axis]
    tables = max(indices.size // max(lookups, 1), 1)
    sizes = tables, rows, values.size // max(tables * lookups, 1) * result.dtype.itemsize, lookups
    return in_turn(over(result), _plan(*sizes, True, limit))._replace(gradients=lambda: _plan(*sizes, False, limit))
