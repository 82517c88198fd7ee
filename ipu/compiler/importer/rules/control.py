"""If, Loop and Scan, which are inlined or unrolled, so that the planner sees one straight graph."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import onnx

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.compiler.importer.problems import Refusal
from ipu.compiler.importer.registry import Context, Ints, lowering
from ipu.compiler.importer.rules.elementwise import where
from ipu.compiler.importer.rules.sequences import join
from ipu.compiler.importer.values import Known, Value, array_of, settle, tensor_of

_NO_LIMIT = 2**31 - 1  # exporters write a `while` loop's trip count as the largest integer


def _select(context: Context, condition: Value, chosen: list[Value], others: list[Value]) -> list[Value]:
    if isinstance(condition, Known):
        return chosen if condition.array.item() else others
    with bF.name_scope(context.label):
        flag, pairs = (
            bF.reshape(tensor_of(condition), []),
            [tuple(map(tensor_of, pair)) for pair in zip(chosen, others)],
        )
        for a, b in pairs:
            if a.shape != b.shape:
                raise Refusal(
                    f"its result has the shape {list(a.shape)} or {list(b.shape)}, depending on the data",
                    "Give both cases one shape, or export the model with the condition fixed.",
                )
        return [where(flag, a, b) for a, b in pairs]


@lowering("If")
def branch(
    condition: Value, *, context: Context, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto
) -> tuple[Value, ...]:
    """A condition that depends on the data runs both branches, and selects."""
    run = context.scope.run_subgraph
    if isinstance(condition, Known):
        return tuple(run(then_branch if condition.array.item() else else_branch, [], context.label))
    results = run(then_branch, [], f"{context.label}/then"), run(else_branch, [], f"{context.label}/else")
    return tuple(_select(context, condition, *results))


def _stacked(context: Context, steps: list[list[Value]], axes: Ints, reverse: Ints) -> list[Any]:
    if axes and not steps:
        raise Refusal("it runs no step, so the shape of what it collects is not known", "Remove the loop.")
    with bF.name_scope(context.label):
        columns = zip(zip(*steps), axes, reverse)
        return [join(list(column[::-1] if back else column), axis, stack=True) for column, axis, back in columns]


@lowering("Loop")
def loop(trips: Value, condition: Value, *carried: Value, context: Context, body: onnx.GraphProto) -> tuple[Any, ...]:
    """A loop that may end early on the data runs to its trip count, and keeps its state from the early end."""
    count = _NO_LIMIT if trips is None else array_of(trips, "trip count").item()
    state, steps = list(carried), []
    collected = len(body.output) - 1 - len(state)
    going: Value = Known(np.array(True)) if condition is None else condition
    for trip in context.scope.walk.steps(count, context.label) if count < _NO_LIMIT else itertools.count():
        if isinstance(going, Known) and not going.array.item():
            break
        if not isinstance(going, Known) and (collected or count >= _NO_LIMIT):
            raise Refusal(
                "its number of steps depends on the data",
                "Export it with a fixed number of steps, or export one step and loop on the host.",
            )
        given = [Known(np.array(trip, np.int64)), going, *state]
        again, *results = context.scope.run_subgraph(body, given, f"{context.label}/{trip}")
        state = _select(context, going, results[: len(state)], state)
        steps.append(results[len(state) :])
        if condition is not None:  # without that input, the body's condition is ignored
            going = _select(context, going, [again], [going])[0]
    return *state, *_stacked(context, steps, [0] * collected, [0] * collected)


@lowering("Scan")
def scan(
    *inputs: Value,
    context: Context,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
) -> tuple[Any, ...]:
    state, steps, sources = list(inputs[:-num_scan_inputs]), [], []
    zeros, collected = [0] * num_scan_inputs, [0] * (len(body.output) - len(state))
    with bF.name_scope(context.label):
        for x, axis, back in zip(inputs[len(state) :], scan_input_axes or zeros, scan_input_directions or zeros):
            sources.append(bF.flip(bF.moveaxis(tensor_of(x), axis, 0), [0] if back else []))
    for step in context.scope.walk.steps(len(sources[0]), context.label):
        with bF.name_scope(context.label):
            items = [source[step] for source in sources]
        results = context.scope.run_subgraph(body, [*state, *items], f"{context.label}/{step}")
        state = results[: len(state)]
        steps.append(results[len(state) :])
    return *state, *_stacked(context, steps, scan_output_axes or collected, scan_output_directions or collected)


@lowering("Scan", until=8)
def batched_scan(
    lengths: Value, *inputs: Tensor, context: Context, directions: Ints | None = None, **options: Any
) -> tuple[Tensor, ...]:
    """Opset 8 scans each sample of a batch."""
    if lengths is not None:
        raise Refusal("its sequences have lengths of their own", "Export the model with opset 9 or later.")
    runs = [scan(*sample, context=context, scan_input_directions=directions, **options) for sample in zip(*inputs)]
    return tuple(bF.stack([tensor_of(settle(x, "")) for x in results]) for results in zip(*runs))
