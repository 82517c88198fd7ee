"""Every rewrite of a model, in order. A pass takes a module that it may change, and returns the result."""

from __future__ import annotations

from typing import Callable, Sequence

from ipu.compiler.passes.assign_stages import assign_stages
from ipu.compiler.passes.checkpoints import add_checkpoints
from ipu.compiler.passes.constants import encode_bools, localize_constants
from ipu.compiler.passes.distribute import distribute
from ipu.compiler.passes.egdd import add_egdd
from ipu.compiler.passes.float16 import to_float16
from ipu.compiler.passes.freeze import freeze
from ipu.compiler.passes.gate_updates import gate_updates
from ipu.compiler.passes.hoist_updates import hoist_updates
from ipu.compiler.passes.merge_entries import merge_entries
from ipu.compiler.passes.names import make_names_unique
from ipu.compiler.passes.replicas import broadcast_inputs, separate_state
from ipu.compiler.passes.slice_weights import slice_weights
from ipu.compiler.passes.split_weights import split_weights
from ipu.compiler.passes.switch_entries import switch_entries
from ipu.compiler.passes.target import Target
from ipu.compiler.passes.unroll_loops import unroll_loops
from ipu.compiler.passes.write_settings import write_settings
from ipu.ir.graph import Module
from ipu.ir.verifier import verify

Pass = Callable[[Module, Target], Module]

PASSES: list[Pass] = [
    to_float16,
    separate_state,
    make_names_unique,
    # A bundle keeps the module as it is here, with all its entry points. Each program is made from a copy of some.
    hoist_updates,
    unroll_loops,
    slice_weights,
    split_weights,
    merge_entries,
    gate_updates,
    add_checkpoints,
    assign_stages,
    distribute,
    freeze,
    add_egdd,
    switch_entries,
    localize_constants,
    encode_bools,
    write_settings,
    make_names_unique,
    broadcast_inputs,
    # The plan is estimated from the module as it is here, and PopART gets the same.
]
TO_SOURCE, TO_PROGRAM = PASSES[:3], PASSES[3:]
TO_STAGES = TO_PROGRAM[: TO_PROGRAM.index(assign_stages)]
VERIFY = False  # tests turn it on


def run(passes: Sequence[Pass], module: Module, target: Target) -> Module:
    for each in passes:
        module = each(module, target)
        if VERIFY and not target.sketch:
            verify(module, named=each is make_names_unique)
    return module
