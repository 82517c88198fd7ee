"""Estimated cycles, temporary memory and code of ops, as PopLibs would run them. docs/estimates.md has the method."""

from ipu.builder.records.costs.lookups import gather, scatter
from ipu.builder.records.costs.products import convolution, product, recurrent, running_sum
from ipu.builder.records.costs.rings import ring
from ipu.builder.records.costs.tiles import copy_cycles, in_turn, nbytes, on_fullest_tile, step, view
from ipu.builder.records.costs.vectors import (
    casting,
    elementwise,
    exchanging,
    normalising,
    pool,
    program,
    reduction,
    sorting,
    updating,
)

__all__ = [
    "casting", "convolution", "copy_cycles", "elementwise", "exchanging", "gather", "in_turn", "nbytes", "normalising",
    "on_fullest_tile", "pool", "product", "program", "recurrent", "reduction", "ring", "running_sum", "scatter",
    "sorting", "step", "updating", "view",
]  # fmt: skip
