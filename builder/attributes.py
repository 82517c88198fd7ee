"""The attributes that tell PopART how to run an op (willow/include/popart/names.hpp)."""

from __future__ import annotations

from typing import Any

RECOMPUTE = "__recompute_output_in_backward_pass"
CHECKPOINT = 1  # popart.RecomputeType.Checkpoint
PROPORTION = "__available_memory"
PARTIALS = "__partials_type"
REPLICAS = "__replicas"  # ours, on a collective: how many the job has, and the number of this instance's first
SERIAL_MODE, SERIAL_FACTOR = "__serialize_matmul_mode", "__serialize_matmul_factor"
SERIAL_PRECISION = "__serialize_matmul_precision"
SERIAL_MODES = ("input_channels", "reducing_dim", "output_channels")  # they cut the rows, the inner size, the columns


def serialized(mode: str, factor: int, keep_precision: bool = False) -> dict[str, Any]:
    return {SERIAL_MODE: mode, SERIAL_FACTOR: int(factor), SERIAL_PRECISION: int(keep_precision)}


def checkpoint() -> dict[str, Any]:
    """Of the Identity that PopART's `checkpointOutput` adds, which its patterns must not remove."""
    return {RECOMPUTE: CHECKPOINT, "__exclude_patterns": ["PreUniRepl", "PostNRepl"]}
