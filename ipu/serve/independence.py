"""Whether a program's rows are independent, so that requests may be split, padded and mixed."""

from __future__ import annotations

from typing import Callable, Mapping

import numpy as np

from ipu.ir.dtypes import FLOAT16
from ipu.ir.record import record_of
from ipu.serve.errors import is_bad_input
from ipu.serve.program import Arrays, Layout, Program, rows_of
from ipu.serve.tracing import trace


def find_layout(program: Program, axes: Mapping[str, int], single: Callable[[], Program] | None = None) -> Layout:
    """The graph is traced, and then the program is tried on seeded data.

    Args:
        axes: where the inputs seem to have their rows.
        single: makes the model for one row. With it, the size of the batch must not matter either.
    """
    axes = {name: axis for name, axis in axes.items() if name in program.inputs}
    if program.keeps_state:
        return Layout(reason="it keeps state")
    if program.signature.extents:
        return Layout(reason="its shapes depend on the data")
    if not axes:
        return Layout(reason="no input has an axis of rows")
    if any(record_of(node).random for node in program.graph.walk()):
        return Layout(reason="it draws random numbers, so its rows cannot be shown to be independent")
    size = next(program.inputs[name].info.shape[axis] for name, axis in axes.items())
    found, outputs = trace(program.graph, {program.inputs[name]: axis for name, axis in axes.items()}, size), {}
    if found.combines:
        return Layout(reason=f"its {found.combines} combines rows")
    for name, value in program.outputs.items():
        axis = size > 1 and found.axis(value)
        if value.info.shape[axis or 0 :][:1] == (size,):
            outputs[name] = axis or 0
        elif value in found.reached:
            return Layout(reason=f"its output {name!r} ({value.info}) has no axis of {size} rows")
    layout = Layout(size, axes, outputs, mixes=True)
    if size > 1 and (reason := _tried(program, layout, found.guessed, single)):
        return Layout(reason=reason)
    if found.looks_up:  # an index out of range would not fail, and would read a neighbour's row
        return layout._replace(mixes=False, reason=f"its {found.looks_up} can read any row that the data names")
    return layout


def _tried(program: Program, layout: Layout, with_nan: bool, single: Callable[[], Program] | None) -> str:
    for least in (0, 1):  # 0 and 1 suit indices and masks, and 1 and 2 suit divisors
        try:
            return _trials(program, layout, least, with_nan, single)
        except Exception as error:
            if not is_bad_input(error):
                raise
    return "it fails on trial data, so its rows cannot be shown to be independent"


def _trials(program: Program, layout: Layout, least: int, with_nan: bool, single: Callable[[], Program] | None) -> str:
    """If rows can be rotated, all places are alike, and one row that ignores all others stands for every row."""
    rng = np.random.default_rng(0)

    def sample(name: str, wild: bool) -> np.ndarray:
        shape, dtype = program.inputs[name].info
        if dtype.kind != "f":
            return rng.integers(least, least + 2, shape).astype(dtype)
        return np.asarray(rng.normal(0, 4, shape) if wild else rng.uniform(0.1, 1, shape), dtype)

    def run(feeds: Arrays) -> Arrays:
        return program.run([feeds])[0]

    def first(arrays: Arrays, axes: Mapping[str, int]) -> Arrays:
        return {name: rows_of(x, axes[name], 0, 1) if name in axes else x for name, x in arrays.items()}

    def rotated(arrays: Arrays, axes: Mapping[str, int]) -> Arrays:
        return {name: np.roll(x, 1, axes[name]) if name in axes else x for name, x in arrays.items()}

    feeds = {name: sample(name, wild=False) for name in program.inputs}
    others = {**feeds, **{name: sample(name, wild=True) for name in layout.inputs}}
    for name, axis in layout.inputs.items():
        rows_of(others[name], axis, 0, 1)[...] = rows_of(feeds[name], axis, 0, 1)
        if with_nan and others[name].dtype.kind == "f":  # it gets through even a factor of 0
            rows_of(others[name], axis, layout.size - 1, 1)[...] = np.nan
    among_others, results = first(run(others), layout.outputs), run(feeds)
    rounding = 1e-2 if any(value.info.dtype == FLOAT16 for value in program.graph.values()) else 1e-4
    if name := _differing(first(results, layout.outputs), among_others, 0):
        return f"a row of its output {name!r} changes with the other rows"
    if name := _differing(rotated(results, layout.outputs), run(rotated(feeds, layout.inputs)), rounding):
        return f"a row of its output {name!r} depends on its place in the batch"
    alone = single and single().run([first(feeds, layout.inputs)])[0]
    if alone and (name := _differing(first(results, layout.outputs), alone, rounding)):
        return f"its output {name!r} depends on the size of the batch"
    return ""


def _differing(expected: Arrays, actual: Arrays, share: float) -> str:
    """The name of an array that is off by more than this share of its largest value."""
    for name, array in expected.items():
        allowed = share * np.abs(array[np.isfinite(array)]).max(initial=0) if array.dtype.kind == "f" else 0
        if array.shape != actual[name].shape or not np.allclose(array, actual[name], 0, allowed, equal_nan=True):
            return name
    return ""
