"""Lowering the ATen graph that torch.export gives. Importing this package fills the table of rules."""

from ipu.compiler.importer.aten import (  # noqa: F401
    activations,
    arithmetic,
    indexing,
    layers,
    losses,
    ordering,
    quantizing,
    randomness,
    recurrent,
    reductions,
    resampling,
    shapes,
    special,
    windows,
)
