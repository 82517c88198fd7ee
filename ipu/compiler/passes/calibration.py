"""Choosing what stays in float32 by running the model on data: first by its ranges, and then by its errors."""

from __future__ import annotations

import warnings
from typing import Mapping

import numpy as np

from ipu.compiler.differences import TOLERANCES
from ipu.compiler.passes.blame import find_causes
from ipu.compiler.passes.halving import results_of
from ipu.compiler.passes.hazards import find_hazards
from ipu.compiler.passes.target import Target
from ipu.compiler.passes.trials import Trials
from ipu.engine.errors import poplar_exception
from ipu.errors import CompileError, DataError
from ipu.ir.graph import Module, Node, Value
from ipu.ir.record import record_of


def calibrate(module: Module, named: Mapping[Node, str], target: Target) -> dict[Node, str]:
    """The nodes to keep, each with the reason. An entry point without data is judged as without calibration."""
    for value in (value for value in module.weights() if not value.weight.present):
        raise CompileError(
            f"calibration runs the model, and the weight {value.name!r} ({value.info}) has a shape but no values. "
            "Load the weights, or leave calibration out."
        )
    tolerance = TOLERANCES["float16"] if target.tolerance is None else target.tolerance
    graphs = {name: module.entries[name] for name in target.calibration}
    every = {name: Trials(x, target.calibration[name], results_of(x, target.training)) for name, x in graphs.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # a trial may well overflow
        try:
            peaks: dict[Value, float] = {}
            for trials in every.values():
                peaks.update(trials.peaks())
            kept = {**find_hazards(module, peaks), **named}
            notes = [_meet_tolerance(trials, kept, tolerance) for trials in every.values()]
        except poplar_exception as error:
            raise DataError(f"The model cannot run on the calibration data: {error}") from None
    for name, note in zip(every, notes):
        if note:
            warnings.warn(f"calibration{f' of {name!r}' * (len(module.entries) > 1)}: {note}", stacklevel=6)
    return kept


def _meet_tolerance(trials: Trials, kept: dict[Node, str], tolerance: float) -> str:
    """Add to `kept`. Returns what the user should know."""
    nodes = list(trials.graph.walk())
    for index, arrays in enumerate(trials.expected):
        for value in (value for value, array in zip(trials.results, arrays) if np.isnan(array).any()):
            raise DataError(
                f"For calibration sample {index}, the output {value.name!r} holds NaN in float32 already, so "
                "float16 cannot be judged by it. Give data that the model is meant for."
            )
    error, causes = trials.error(kept), find_causes(trials, kept.keys(), tolerance)
    if causes is None:
        raise CompileError(
            f"calibration cannot meet the tolerance of {tolerance:g}: with every node in float32, two runs still "
            f"differ by {trials.error(nodes):.3g} of an output's largest value. Raise the tolerance."
        )
    shown = "an output is wrong" if np.isinf(error) else f"an output is off by {error:.2g} of its largest value"
    kept.update(dict.fromkeys(causes, f"on the calibration data {shown} without these, beyond {tolerance:g}"))
    layers = [node for node in nodes if record_of(node).rounds]
    wide = sum(node in kept for node in layers)
    if 2 * len(set(causes).intersection(layers)) > len(layers):
        return (
            f"float16 meets the tolerance of {tolerance:g} only with {wide} of the {len(layers)} layers in float32, "
            f"so it saves little. Otherwise {shown}. Raise the tolerance, or use precision='float32'."
        )
    return ""
