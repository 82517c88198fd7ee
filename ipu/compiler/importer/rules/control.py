"""If, Loop, Scan and Call. A loop stays one if that is smaller and its state keeps its shape, and is else unrolled."""

import functools
import itertools
from typing import Any, Callable, List, Optional, Sequence, Tuple

import numpy as np
import onnx

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.builder.ops.control import LOOP_PARAMETERS, emit_if, emit_loop, trace
from ipu.builder.tensor import emit
from ipu.compiler.importer.problems import BOUNDED, DependsOnData, Refusal
from ipu.compiler.importer.registry import Context, Ints, lowering
from ipu.compiler.importer.rules.sequences import join
from ipu.compiler.importer.values import Known, Value, array_of, settle, tensor_of
from ipu.ir.dtypes import INT32, onnx_code
from ipu.ir.loops import counted_trips, overflows

_NO_LIMIT = 2**31 - 1  # exporters write a `while` loop's trip count as the largest integer
_MOST_COUNTED = 200_000  # iterations of such a loop that are followed at import, to find its length
_MOST_FOLDED = 1000  # iterations of a loop on constants alone that are computed at import
_LOOP_NODES = 8  # about what a Loop takes beside its body
_TRUE = np.array(True)
Step = Callable[[Value, List[Value], str], List[Value]]  # (its number, the state, a label) to "go on", the state, items


def _named(results: List[Tensor], context: Context) -> List[Tensor]:
    results[0].ir.producer.name = context.label  # type: ignore[union-attr]
    return results


def _either(context: Context, condition: Value, *branches: Callable[[], List[Value]]) -> List[Value]:
    """An If of the two functions' results."""
    results: List[List[Tensor]] = []

    def build(function: Callable[[], List[Value]]) -> List[Tensor]:
        results.append([tensor_of(value) for value in function()])
        return [x for x in results[-1] if x.size]  # an empty tensor has only one possible value

    graphs = [trace(f"{context.label}/branch", [], functools.partial(build, function)) for function in branches]
    for a, b in zip(*results):
        if a.shape != b.shape:
            raise DependsOnData(
                f"its result has the shape {list(a.shape)} or {list(b.shape)}, depending on the data",
                f"{BOUNDED} Or give both cases one shape, or export the model with the condition fixed.",
            )
    with bF.name_scope(context.label):
        chosen = _named(emit_if(bF.reshape(tensor_of(condition), []), *graphs), context) if graphs[0].outputs else []
    return [chosen.pop(0) if x.size else Known(np.zeros(*x.info)) for x in results[0]]


@lowering("If")
def branch(
    condition: Value, *, context: Context, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto
) -> Tuple[Value, ...]:
    run = context.scope.run_subgraph
    if isinstance(condition, Known):
        return tuple(run(then_branch if condition.array.item() else else_branch, [], context.label))
    branches = (("then", then_branch), ("else", else_branch))
    return tuple(
        _either(context, condition, *(functools.partial(run, g, [], f"{context.label}/{k}") for k, g in branches))
    )


@lowering("ai.graphcore.Call")
def call(*inputs: Value, context: Context, callee: onnx.GraphProto, num_outputs: int = 0) -> Tuple[Value, ...]:
    return tuple(context.scope.run_subgraph(callee, inputs, context.label))


def _kept(context: Context, count: int, going: Value, state: Sequence[Value], step: Step) -> Optional[List[Tensor]]:
    """The results of one Loop, or None if it is better unrolled or must be."""
    with bF.name_scope(context.label):
        flag, starts = bF.reshape(tensor_of(going), []), [tensor_of(value) for value in state]

    def build(number: Tensor, _: Tensor, *values: Tensor) -> List[Tensor]:
        again, *results = step(emit("Cast", number, to=onnx_code(INT32)), list(values), context.label)
        return [bF.reshape(tensor_of(again), []), *map(tensor_of, results)]

    body = trace(f"{context.label}/body", [*LOOP_PARAMETERS, *(x.info for x in starts)], build)
    infos = [value.info for value in body.outputs[1:]]
    if not (infos and all(info.size for info in infos)) or infos[: len(starts)] != [x.info for x in starts]:
        return None
    given, collects = [x.ir for x in (flag, *starts)], len(infos) > len(starts)
    if collects or count >= _NO_LIMIT:
        counted = counted_trips(body, given, _MOST_COUNTED if count >= _NO_LIMIT else count)
        if (counted is None and collects) or counted == _MOST_COUNTED < _NO_LIMIT <= count:
            return None  # PopART must know the length of what it collects
        count = _NO_LIMIT if counted is None else counted
    if overflows(body, given, min(count, _MOST_COUNTED)):  # unrolled, constants are folded in 64 bits
        return None
    size = sum(1 for _ in body.walk())
    on_constants = not body.captured() and all(isinstance(value, Known) for value in (going, *state))
    if (count - 1) * max(size, 1) <= _LOOP_NODES or (on_constants and count <= _MOST_FOLDED):
        return None
    context.scope.ledger.kept_loops += 1
    with bF.name_scope(context.label):
        return _named(emit_loop(count, flag, starts, body), context)


def _as_loop(context: Context, count: int, going: Value, state: Sequence[Value], step: Step) -> Optional[List[Tensor]]:
    ledger = context.scope.ledger
    return (
        ledger.attempt(lambda: _kept(context, count, going, state, step)) if ledger.keeps_loops and count > 1 else None
    )


def _with_scalar_flag(step: Callable[[], List[Value]]) -> List[Value]:
    again, *results = step()
    return [bF.reshape(tensor_of(again), []), *results]


def _stacked(context: Context, steps: List[List[Value]], axes: Ints, reverse: Ints) -> List[Any]:
    if axes and not steps:
        raise Refusal("it runs no step, so the shape of what it collects is not known", "Remove the loop.")
    with bF.name_scope(context.label):
        columns = zip(zip(*steps), axes, reverse)
        return [join(list(column[::-1] if back else column), axis, stack=True) for column, axis, back in columns]


@lowering("Loop")
def loop(trips: Value, condition: Value, *carried: Value, context: Context, body: onnx.GraphProto) -> Tuple[Any, ...]:
    """Unrolled, each iteration that the data may skip is an If."""
    count = _NO_LIMIT if trips is None else array_of(trips, "trip count").item()
    state, steps = list(carried), []
    collected = len(body.output) - 1 - len(state)
    going: Value = Known(_TRUE) if condition is None else condition

    def step(number: Value, state: List[Value], label: str) -> List[Value]:
        again, *results = context.scope.run_subgraph(body, [number, Known(_TRUE), *state], label)
        return [Known(_TRUE) if condition is None else again, *results]  # without that input, the body's is ignored

    kept = _as_loop(context, count, going, state, step)
    if kept is not None:
        return tuple(kept)
    for trip in context.scope.ledger.steps(count, context.label) if count < _NO_LIMIT else itertools.count():
        if isinstance(going, Known) and not going.array.item():
            break
        run = functools.partial(step, Known(np.array(trip, np.int64)), state, f"{context.label}/{trip}")
        if isinstance(going, Known):
            going, *results = run()
        elif collected or count >= _NO_LIMIT:
            raise DependsOnData(
                "its number of steps depends on the data",
                f"{BOUNDED} Or export a fixed number of steps, or one step and loop on the host.",
            )
        else:
            going, *results = _either(
                context, going, functools.partial(_with_scalar_flag, run), [Known(np.array(False)), *state].copy
            )
        state = results[: len(state)]
        steps.append(results[len(state) :])
    return *state, *_stacked(context, steps, [0] * collected, [0] * collected)


@lowering("Scan")
def scan(
    *inputs: Value,
    context: Context,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Optional[Ints] = None,
    scan_input_directions: Optional[Ints] = None,
    scan_output_axes: Optional[Ints] = None,
    scan_output_directions: Optional[Ints] = None,
) -> Tuple[Any, ...]:
    state, steps, sources = list(inputs[:-num_scan_inputs]), [], []
    zeros, collected = [0] * num_scan_inputs, [0] * (len(body.output) - len(state))
    with bF.name_scope(context.label):
        for x, axis, back in zip(inputs[len(state) :], scan_input_axes or zeros, scan_input_directions or zeros):
            sources.append(bF.flip(bF.moveaxis(tensor_of(x), axis, 0), [0] if back else []))
    axes, directions = scan_output_axes or collected, scan_output_directions or collected

    def step(number: Value, state: List[Value], label: str) -> List[Value]:
        with bF.name_scope(context.label):
            items = [x[number.array.item()] if isinstance(number, Known) else bF.embedding(x, number) for x in sources]  # type: ignore[arg-type]
        return [Known(_TRUE), *context.scope.run_subgraph(body, [*state, *items], label)]

    kept = _as_loop(context, len(sources[0]), Known(_TRUE), state, step)
    if kept is not None:
        with bF.name_scope(context.label):
            columns = zip(kept[len(state) :], axes, directions)
            return *kept[: len(state)], *(bF.moveaxis(bF.flip(x, [0] * back), 0, axis) for x, axis, back in columns)
    for number in context.scope.ledger.steps(len(sources[0]), context.label):
        _, *results = step(Known(np.array(number)), state, f"{context.label}/{number}")
        state = results[: len(state)]
        steps.append(results[len(state) :])
    return *state, *_stacked(context, steps, axes, directions)


@lowering("Scan", until=8)
def batched_scan(
    lengths: Value, *inputs: Tensor, context: Context, directions: Optional[Ints] = None, **options: Any
) -> Tuple[Tensor, ...]:
    """Opset 8 scans each sample of a batch."""
    if lengths is not None:
        raise Refusal("its sequences have lengths of their own", "Export the model with opset 9 or later.")
    runs = [scan(*sample, context=context, scan_input_directions=directions, **options) for sample in zip(*inputs)]
    return tuple(bF.stack([tensor_of(settle(x, "")) for x in results]) for results in zip(*runs))
