"""The record of each op that PopART 3.4 has, a file for each family. Importing this package fills their table.

The facts are from PopART's source (graphcore/popart at d2f20d78); paths in these files are under willow/src.
"""

from ipu.builder.records import (  # noqa: F401
    arithmetic,
    collectives,
    composites,
    control,
    convolution,
    ctc,
    debugging,
    dynamic,
    indexing,
    layout,
    linear,
    losses,
    norms,
    others,
    pooling,
    randomness,
    recurrent,
    reducing,
    resampling,
    state,
    unary,
)
