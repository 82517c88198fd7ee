"""If, Call, Loop and Scan, as PopART runs them (popx/op/ifx.cpp, callx.cpp and loopx.cpp)."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np

from ipu.builder.autodiff.walk import through
from ipu.builder.ops.control import MAX_NODES, emit_if, inline, trace
from ipu.builder.ops.creation import zeros
from ipu.builder.ops.shapes import concat, moveaxis, reshape, stack
from ipu.builder.opsets import method
from ipu.builder.records import costs, ranges
from ipu.builder.records.common import constant_input
from ipu.builder.records.simulation import Machine
from ipu.builder.tensor import Tensor, as_tensor, parameter
from ipu.errors import CompileError
from ipu.ir.dtypes import BOOL, INT32, Info
from ipu.ir.graph import GRAPHCORE, Graph, Node, Value
from ipu.ir.inference import normalize_axis, require
from ipu.ir.loops import counted_trips
from ipu.ir.record import Control, Cost, Lacking, define, record_of

Others = Mapping[Value, Tensor]  # what an expansion reads in place of some of the node's inputs and captures


def _inputs(node: Node, others: Others) -> list[Tensor]:
    return [others[value] if value in others else Tensor(value) for value in node.inputs]


def _types(values: Sequence[Value]) -> list[Info]:
    return [value.info for value in values]


def _check_flag(info: Info) -> None:
    require(info.dtype == BOOL and info.size == 1, f"the condition must be one bool, not {info}")


def _check_state(old: Sequence[Info], new: Sequence[Info]) -> None:
    require(len(new) >= len(old), f"the body returns {len(new)} values for a state of {len(old)}")
    for before, after in zip(old, new):
        require(before == after, f"the state must keep its type, but the body turns {before} into {after}")


def _check_repeatable(node: Node) -> None:
    """A gradient runs the body again, which must give the same values."""
    for inner in node.walk():
        if record_of(inner).random and record_of(inner).in_training is None:
            raise CompileError(f"{inner} is inside {node}, whose gradient would draw other numbers. Draw them outside.")


def _through_expansion(node: Node, dys: Sequence[Tensor | None], wanted: Sequence[Value]) -> Any:
    _check_repeatable(node)
    expand: Any = record_of(node).control.expand  # type: ignore[union-attr]
    return through(lambda *own: expand(node, dict(zip(wanted, own))), dys, *map(Tensor, wanted))


def _copies(node: Node) -> Cost:
    """The explicit inputs are copied in, and the results out."""
    cycles = costs.copy_cycles(costs.nbytes(node.inputs)) + costs.copy_cycles(costs.nbytes(node.outputs))
    return Cost(cycles, 0, costs.step().code)


def nested(domain: str, name: str, control: Control, **facts: Any) -> None:
    family = {"gradient": _through_expansion, "cost": _copies, "simulate": Lacking("the engine runs its bodies")}
    define(domain, name, range=ranges.unknown, control=control, **{**family, **facts})


def _if_shape(node: Node, condition: Info) -> list[Info]:
    _check_flag(condition)
    first, second = (_types(node.bodies[key].outputs) for key in ("then_branch", "else_branch"))
    shown = [", ".join(map(str, infos)) for infos in (first, second)]
    require(first == second, f"the branches must agree, but one gives {shown[0]} and the other {shown[1]}")
    return first


def _if_gradient(node: Node, dys: Sequence[Tensor | None], wanted: Sequence[Value]) -> list[Tensor]:
    """Another If, so that the branch that was not taken cannot bring NaN into a gradient."""
    _check_repeatable(node)

    def backward(branch: Graph) -> list[Tensor]:
        found = through(lambda *own: inline(branch, [], dict(zip(wanted, own))), dys, *map(Tensor, wanted))
        return [zeros(*value.info) if dx is None else dx for value, dx in zip(wanted, found)]

    branches = (trace(key, [], functools.partial(backward, node.bodies[key])) for key in ("then_branch", "else_branch"))
    return emit_if(Tensor(node.inputs[0]), *branches)


def _run_if(node: Node, machine: Machine) -> Any:
    taken, other = (machine.body(node, node.bodies[key]) for key in ("then_branch", "else_branch"))

    def calls(arrays: Sequence[np.ndarray]) -> Any:
        return (yield taken if arrays[0] else other, arrays[1:])

    return machine.nested(node, calls)


nested(
    "",
    "If",
    Control(lambda node: [], lambda node: 1, aliases=False, trains=True),
    shape=_if_shape,
    gradient=_if_gradient,
    host=_run_if,
)


def _expand_call(node: Node, others: Others) -> list[Tensor]:
    return inline(node.bodies["callee"], _inputs(node, others), others)


def _call_limits(node: Node, patterns: Any) -> Iterator[str]:
    if not node.bodies["callee"].name:
        yield "its graph must have a name"


nested(
    GRAPHCORE,
    "Call",
    Control(lambda node: _types(node.inputs), lambda node: 1, aliases=True, trains=True, expand=_expand_call),
    shape=lambda node, *inputs: _types(node.bodies["callee"].outputs),
    host=lambda node, machine: machine.body(node, node.bodies["callee"]),
    limits=_call_limits,
    methods={"call": method("num_outputs", "callee")},
)


def _check_unrollable(node: Node, trips: int) -> None:
    size = trips * max(sum(1 for _ in node.bodies["body"].walk()), 1)
    if size > MAX_NODES:
        raise CompileError(
            f"PopART has no gradient for a loop, and {node} is too long to unroll: up to {trips:,} iterations make "
            f"{size:,} nodes, and the limit is {MAX_NODES:,}. Lower its max_iterations, or detach its results."
        )


def _repeating(node: Node, trips: int) -> Cost:
    """The state, and what is collected, have a copy of their own. An iteration tests, counts and copies twice."""
    carried = costs.nbytes(node.outputs)
    each = 3 * costs.step().cycles + 2 * costs.copy_cycles(carried)
    return Cost(_copies(node).cycles + trips * each, carried, 5 * costs.step().code)


def _trips(node: Node) -> int:
    require(len(node.inputs) > 1 and all(node.inputs[:2]), "needs both a trip count and a condition")
    return max(int(constant_input(node, 0).item()), 0)


def _counted(node: Node, most: int) -> int | None:
    return counted_trips(node.bodies["body"], node.inputs[1:], min(_trips(node), most))


def _loop_parameters(node: Node) -> list[Info]:
    _trips(node)
    return [Info(node.inputs[0].info.shape, INT32), *_types(node.inputs[1:])]


def _loop_shape(node: Node, *inputs: Info) -> list[Info]:
    trips, state, results = _trips(node), inputs[2:], _types(node.bodies["body"].outputs)
    require(bool(results), "the body must return the condition first")
    _check_flag(inputs[1])
    _check_flag(results[0])
    _check_state(state, results[1:])
    return [*state, *(Info((trips, *info.shape), info.dtype) for info in results[1 + len(state) :])]


def _expand_loop(node: Node, others: Others) -> list[Tensor]:
    """An iteration that the data may skip becomes an If. What it would have collected is zeros."""
    body, (_, going, *state), most = node.bodies["body"], _inputs(node, others), _trips(node)
    counted = counted_trips(body, [x.ir for x in (going, *state)], min(most, MAX_NODES + 1))
    trips, count, steps = most if counted is None else counted, len(state), []
    _check_unrollable(node, trips)
    nothing = [zeros(*value.info) for value in body.outputs[1 + count :]]
    for trip in range(trips):
        number = parameter(np.full(body.inputs[0].info.shape, trip), body.inputs[0].info.dtype)
        step = functools.partial(inline, body, [number, as_tensor(np.full(going.shape, True)), *state], others)
        if counted is not None or (going.value is not None and going.value.all()):
            results = step()
        else:
            stopped = [as_tensor(np.full(body.outputs[0].info.shape, False)), *state, *nothing]
            results = emit_if(going, trace("step", [], step), trace("stopped", [], stopped.copy))
        going, state = reshape(results[0], going.shape), results[1 : 1 + count]
        steps.append(results[1 + count :])
    return [*state, *(stack(column) for column in zip(*steps, *[nothing] * ((most - trips) * bool(nothing))))]


def _run_loop(node: Node, machine: Machine) -> Any:
    body, trips, count = machine.body(node, node.bodies["body"]), _trips(node), len(node.inputs) - 2
    counter, flag = _types(node.bodies["body"].inputs[:2])

    def calls(arrays: Sequence[np.ndarray]) -> Any:
        going, state, outer = arrays[1], arrays[2 : 2 + count], arrays[2 + count :]
        stacks = [np.zeros(*value.info) for value in node.outputs[count:]]
        for trip in range(trips):
            if not going:
                break
            number = np.array(trip, counter.dtype, ndmin=len(counter.shape))
            going, *results = yield body, [number, going.reshape(flag.shape), *state, *outer]
            state = results[:count]
            for collected, item in zip(stacks, results[count:]):
                collected[trip] = item
        return [*state, *stacks]

    return machine.nested(node, calls)


nested(
    "",
    "Loop",
    Control(
        _loop_parameters,
        _trips,
        aliases=True,
        trains=False,
        expand=_expand_loop,
        counted=_counted,
        state=(2, 1),
        hands_on=True,
    ),
    shape=_loop_shape,
    cost=lambda node: _repeating(node, _trips(node)),
    host=_run_loop,
    constant_inputs=(0,),
)


def _walks(node: Node, side: str, count: int) -> list[tuple[int, int]]:
    """The axis of each scanned input or output, and its step: 1 or -1."""
    axes, backward = (node.attrs.get(f"scan_{side}_{key}") or [0] * count for key in ("axes", "directions"))
    return [(axis, -1 if back else 1) for axis, back in zip(axes, backward)]


def _state_count(node: Node) -> int:
    return len(node.inputs) - node.attrs["num_scan_inputs"]


def _scanned(node: Node) -> list[tuple[Info, int]]:
    infos = _types(node.inputs[_state_count(node) :])
    return [(x, normalize_axis(axis, len(x.shape))) for x, (axis, _) in zip(infos, _walks(node, "input", len(infos)))]


def _length(node: Node) -> int:
    lengths = {x.shape[axis] for x, axis in _scanned(node)}
    require(len(lengths) == 1, f"the scanned inputs must have one length, not {sorted(lengths)}")
    return lengths.pop()


def _scan_parameters(node: Node) -> list[Info]:
    items = (Info(x.shape[:axis] + x.shape[axis + 1 :] or (1,), x.dtype) for x, axis in _scanned(node))
    return [*_types(node.inputs[: _state_count(node)]), *items]


def _scan_shape(node: Node, *inputs: Info) -> list[Info]:
    state, results = list(inputs[: _state_count(node)]), _types(node.bodies["body"].outputs)
    _check_state(state, results)
    items = results[len(state) :]
    for x, (axis, _) in zip(items, _walks(node, "output", len(items))):
        axis = normalize_axis(axis, len(x.shape))
        state.append(Info((*x.shape[:axis], x.shape[axis] * _length(node), *x.shape[axis + 1 :]), x.dtype))
    return state


def _scan(node: Node, inputs: Sequence[Any], body: Callable[[list[Any]], Any], move: Any, join: Any) -> list[Any]:
    """For tensors and for arrays, with their own `moveaxis` and concatenation."""
    count, steps = _state_count(node), []
    state, walks = inputs[:count], _walks(node, "input", len(inputs) - count)
    rows = (move(x, axis, 0)[::step] for x, (axis, step) in zip(inputs[count:], walks))
    for items in zip(*(x[:, None] if x.ndim == 1 else x for x in rows)):
        results = body([*state, *items])
        state = results[:count]
        steps.append(results[count:])
    columns = zip(zip(*steps), _walks(node, "output", len(node.outputs) - count))
    return [*state, *(join(column[::step], axis) for column, (axis, step) in columns)]


def _expand_scan(node: Node, others: Others) -> list[Tensor]:
    _check_unrollable(node, _length(node))
    return _scan(
        node, _inputs(node, others), lambda given: inline(node.bodies["body"], given, others), moveaxis, concat
    )


def _run_scan(node: Node, machine: Machine) -> Any:
    body, count = machine.body(node, node.bodies["body"]), len(node.inputs)

    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        def step(given: list[Any]) -> Any:
            return body([*(np.asarray(x, order="C") for x in given), *arrays[count:]])

        return _scan(node, arrays[:count], step, np.moveaxis, np.concatenate)

    return run


# Unlike ONNX's, its body gets a vector's items with the shape [1], and its results are joined on an axis that they
# have (op/scan.cpp). PopART turns it into a Loop that carries what it collects (patterns/scantolooppattern.cpp).
nested(
    "",
    "Scan",
    Control(
        _scan_parameters,
        _length,
        aliases=True,
        trains=False,
        expand=_expand_scan,
        counted=lambda node, most: min(_length(node), most),
        state=(0, 0),
    ),
    shape=_scan_shape,
    cost=lambda node: _repeating(node, _length(node)),
    host=_run_scan,
    lacking_opsets=(6, 7, 8),
)
