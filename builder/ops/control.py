"""Branches and loops, and the tracing and inlining of the graphs that they own."""

from __future__ import annotations

from contextlib import suppress
from numbers import Integral
from typing import Any, Callable, Mapping, Sequence

import numpy as np

from ipu.builder.graph import current_graph, op, users_code
from ipu.builder.ops.creation import Operation
from ipu.builder.ops.shapes import reshape
from ipu.builder.tensor import Tensor, as_tensor, emit_many, parameter
from ipu.errors import ShapeError
from ipu.ir import graph as ir
from ipu.ir.dtypes import BOOL, Info
from ipu.ir.inference import evaluate
from ipu.ir.loops import SMALL_ELEMENTS
from ipu.ir.record import assignments
from ipu.ir.updates import assigns, hoist
from ipu.nested import leaves, map_leaves

MAX_ITERATIONS = 2**31 - 1  # PopART counts them in an int32
MAX_NODES = 100_000  # that a loop may be unrolled to
LOOP_PARAMETERS = (Info((), np.dtype(np.int64)), Info((), BOOL))  # the number of the iteration, and "go on"


def trace(name: str, parameters: Sequence[Info], function: Callable[..., Sequence[Tensor]]) -> ir.Graph:
    """A nested graph of what `function` builds from tensors of these types."""
    builder = current_graph().builder
    with builder.body(name, parameters) as body:
        results = function(*map(Tensor, body.inputs))
        builder.check_visible(result.ir for result in results)
    return _finished(body, results)


def _finished(body: ir.Graph, results: Sequence[Tensor]) -> ir.Graph:
    """Whatever a body assigns, it assigns whenever it runs."""
    body.outputs = [result.ir for result in results]
    body.effects = [node.outputs[0] for node in body.nodes if assigns(node)]
    body.prune()
    return body


def inline(
    body: ir.Graph, arguments: Sequence[Tensor], others: Mapping[ir.Value, Tensor] | None = None
) -> list[Tensor]:
    """Add a copy of the body's nodes to the open graph. Those that small constants decide are computed instead."""
    builder, twins = current_graph().builder, ir.Twins(lambda value: value)
    twins.update((value, x.ir) for value, x in (*(others or {}).items(), *zip(body.inputs, arguments)))
    for node in body.nodes:
        twin = twins.node(node)
        small = all(value.info.size <= SMALL_ELEMENTS for value in (*twin.inputs, *twin.outputs))
        result = None
        with suppress(ShapeError):  # such as an index out of range, in an iteration that may never run
            result = evaluate(twin) if small else None
        if result is None:
            builder.adopt(twin)
        else:
            twin.discard()
            twins[node.outputs[0]] = parameter(result.read(), None).ir
    return [Tensor(twins[value]) for value in body.outputs]


def emit_if(predicate: Tensor, then_branch: ir.Graph, else_branch: ir.Graph) -> list[Tensor]:
    bodies = {"then_branch": then_branch, "else_branch": else_branch}
    return emit_many("If", [predicate], len(then_branch.outputs), bodies=bodies)


def emit_loop(trips: int, going: Tensor, state: Sequence[Tensor], body: ir.Graph) -> list[Tensor]:
    """ONNX's Loop. The body takes LOOP_PARAMETERS and the state, and gives "go on", the state, and what is stacked."""
    return emit_many("Loop", [parameter(trips), going, *state], len(body.outputs) - 1, bodies={"body": body})


def _flag(value: Any, what: str) -> Tensor:
    flag = as_tensor(value)
    if flag.dtype != BOOL or flag.size != 1:
        raise ShapeError(f"{what} must be one bool; try a comparison, bF.any or bF.all", got=[flag.info])
    return reshape(flag, ())


def _call(function: Callable[..., Any], what: str, *arguments: Any) -> Any:
    if not callable(function):
        raise ShapeError(f"{what} must be a function, not a {type(function).__name__}. Put `lambda:` before it")
    with users_code():
        return function(*arguments)


def _by_path(nest: Any, what: str) -> dict[str, Any]:
    found = dict(leaves(nest))
    if not found or any(leaf is None or isinstance(leaf, Operation) for leaf in found.values()):
        raise ShapeError(f"{what} must be a tensor, or dicts, lists and tuples of them, not {nest!r}")
    return found


def _refill(nest: Any, tensors: Sequence[Tensor]) -> Any:
    supply = iter(tensors)
    return map_leaves(lambda _: next(supply), nest)


def _matched(first: Mapping[str, Any], second: Mapping[str, Any], problem: str) -> list[tuple[Tensor, Tensor]]:
    """The leaves of two nests in pairs of one type. A number takes the dtype of the tensor that it is paired with."""
    if first.keys() != second.keys():
        described = (", ".join(map(repr, paths)) if any(paths) else "one tensor" for paths in (first, second))
        raise ShapeError(problem.format(*described), got=[])
    pairs = []
    for path in first:
        both = (first[path], second[path])
        dtype = next((x.dtype for x in both if isinstance(x, Tensor)), None) or np.result_type(*map(np.asarray, both))
        a, b = (as_tensor(x, dtype) for x in both)
        if a.info != b.info:
            raise ShapeError(problem.format(a.info, b.info) + (f" at {path!r}" if path else ""), got=[])
        pairs.append((a, b))
    return pairs


@op
def cond(predicate: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """The result of `if_true()` or of `if_false()`. Both are built now, and only the one taken runs.

    They return a tensor or a nest of them, with the same structure, shapes and dtypes. If both only assign, and
    return None or a `group`, the result is a `group`.
    """
    flag, builder = _flag(predicate, "the predicate"), current_graph().builder
    branches, nests = [], []
    for name, function in (("if_true", if_true), ("if_false", if_false)):
        with builder.body(name, []) as branch:
            nests.append(_call(function, name))
            builder.check_visible(leaf.ir for _, leaf in leaves(nests[-1]) if isinstance(leaf, Tensor))
        branches.append(branch)
    only_effects = all(nest is None or isinstance(nest, Operation) for nest in nests)
    if only_effects and any(map(assignments, branches)):
        grouped = [x.ir for nest in nests if nest for x in nest.tensors]
        inner = {value for branch in branches for node in branch.nodes for value in node.outputs}
        if not inner.issuperset(grouped):
            raise ShapeError("a branch groups a tensor that was made outside it, and so would run either way", got=[])
        return Operation(emit_if(flag, *(_finished(branch, [flag]) for branch in branches)))
    first, second = _by_path(nests[0], "the result of if_true"), _by_path(nests[1], "the result of if_false")
    pairs = _matched(first, second, "the branches must agree, but if_true gives {} and if_false gives {}")
    return _refill(nests[0], emit_if(flag, *map(_finished, branches, zip(*pairs))))


@op
def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Any, *, max_iterations: int) -> Any:
    """`while condition(state): state = body(state)`, on the device. Returns the last state.

    Args:
        state: a tensor or a nest of them. `body` must keep its structure, shapes and dtypes.
        max_iterations: the loop ends here without an error, even if the condition still holds. To find out,
            apply `condition` to the result.
    """
    if not isinstance(max_iterations, Integral) or not 0 <= int(max_iterations) <= MAX_ITERATIONS:
        raise ShapeError(f"max_iterations must be from 0 to {MAX_ITERATIONS:,}, not {max_iterations!r}", got=[])
    starts = {path: as_tensor(leaf) for path, leaf in _by_path(state, "the state").items()}
    infos = [start.info for start in starts.values()]

    def test(*values: Tensor) -> list[Tensor]:
        return [_flag(_call(condition, "condition", _refill(state, values)), "the condition")]

    def step(number: Tensor, going: Tensor, *values: Tensor) -> list[Tensor]:
        results = _by_path(_call(body, "body", _refill(state, values)), "the result of body")
        new = [x for _, x in _matched(starts, results, "the state must keep its type, but body turns {} into {}")]
        builder = current_graph().builder
        builder.check_visible(x.ir for x in new)
        if not assignments(builder.graph).keys().isdisjoint(tested.captured()):
            hoist(builder.graph)  # so that the condition can read what this iteration assigned
        return [*inline(tested, new, {x: Tensor(last) for x, last in assignments(builder.graph).items()}), *new]

    tested = trace("condition", infos, test)  # once, so that a variable which it makes is made once
    (going,) = inline(tested, list(starts.values()))
    results = emit_loop(
        int(max_iterations), going, list(starts.values()), trace("body", [*LOOP_PARAMETERS, *infos], step)
    )
    for node in tested.nodes:
        node.discard()
    return _refill(state, results)
