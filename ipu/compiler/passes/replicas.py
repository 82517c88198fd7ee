"""Readying a tensor-parallel module: its replicas get the same inputs, and keep their own state."""

from __future__ import annotations

import functools

from ipu.compiler.passes.target import Target
from ipu.ir import metadata
from ipu.ir.graph import Module
from ipu.ir.record import changing
from ipu.ir.weights import PerReplica, Stacked


def separate_state(module: Module, target: Target) -> Module:
    """Give each replica its own part of a variable that changes.

    PopART takes an ordinary variable to be equal on all replicas. It reads only the first's, and writes that to all.
    """
    if target.tensor_parallel > 1:
        repeated = functools.lru_cache(maxsize=None)(lambda x: PerReplica(Stacked([x] * target.tensor_parallel)))
        for value in set().union(*map(changing, module.entries.values())):
            if not isinstance(value.weight, PerReplica):
                value.hold(repeated(value.weight))
    return module


def broadcast_inputs(module: Module, target: Target) -> Module:
    """That includes the choice of entry point, so the replicas enter the same Loop and meet at its collectives."""
    for value in module.graph.inputs if target.tensor_parallel > 1 else ():
        module.metadata.update(metadata.stream_mode(value.name, metadata.BROADCAST))
    return module
