"""If and Loop. Across their borders, a padded tensor travels with its lengths, and so does the run's first fault."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple, Union

import numpy as np
import onnx

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.builder.ops.control import LOOP_PARAMETERS, emit_if, emit_loop, trace
from ipu.builder.tensor import emit
from ipu.compiler.importer.bounded import sizes
from ipu.compiler.importer.bounded.bounds import Bound, remedy
from ipu.compiler.importer.bounded.layout import concat, unsqueeze
from ipu.compiler.importer.bounded.padded import Padded, as_padded, is_open, settled
from ipu.compiler.importer.bounded.registry import Dims, Step, carrying
from ipu.compiler.importer.bounded.sizes import MOST, Dim, Size, high_of, low_of
from ipu.compiler.importer.problems import DependsOnData, Refusal
from ipu.compiler.importer.values import Known, Value
from ipu.ir.dtypes import INT32, onnx_code

_WIDENINGS = 3  # how often the room for a loop's state may grow before the loop is unrolled instead
_TRUE, _FALSE = np.array(True), np.array(False)


@dataclass(eq=False)
class _Varying:
    """A length that is one of these, by the way that the run takes."""

    cases: Sequence[Dim]


Layout = List[List[Union[Dim, _Varying]]]  # the dims of each value


def _merged(first: Sequence[Sequence[Dim]], second: Sequence[Sequence[Dim]]) -> Layout:
    for a, b in zip(first, second):
        if len(a) != len(b):
            raise DependsOnData(
                f"its result has {len(a)} or {len(b)} axes, depending on the data", "Give both cases one rank."
            )
    varying = functools.lru_cache(maxsize=None)(_Varying)
    return [[x if x == y else varying((x, y)) for x, y in zip(a, b)] for a, b in zip(first, second)]


def _room(dims: Sequence[Any]) -> List[int]:
    return [max(map(high_of, dim.cases)) if isinstance(dim, _Varying) else high_of(dim) for dim in dims]


def _varying(layout: Layout) -> List[_Varying]:
    return list({dim: None for dims in layout for dim in dims if isinstance(dim, _Varying)})


def _packed(step: Step, values: Sequence[Padded], layout: Layout) -> List[Tensor]:
    """The fault, the lengths that vary, and the tensors that are not empty."""
    lengths = {dim: own for x, dims in zip(values, layout) for own, dim in zip(x.dims, dims)}
    tensors = [
        Padded(x.tensor, room).tensor if x.tensor.size else bF.zeros(room, x.dtype)
        for x, room in zip(values, map(_room, layout))
        if all(room)
    ]
    fault = bF.constant(MOST) if step.report.fault is None else step.report.fault
    return [fault, *(sizes.peek(lengths[dim]) for dim in _varying(layout)), *tensors]


def _unpacked(step: Step, packed: Sequence[Tensor], layout: Layout, like: Sequence[Padded]) -> List[Any]:
    supply = iter(packed)
    found: Dict[Any, Any] = {}
    step.report.fault = next(supply)
    for dim in _varying(layout):
        cases = dim.cases
        site = max((x for x in cases if isinstance(x, Size)), key=high_of, default=None)
        least, most = min(map(low_of, cases)), max(map(high_of, cases))
        found[dim] = sizes.measured(next(supply), least, most, site.site if site else step.context.label, cases)
    tensors = [next(supply) if all(room := _room(dims)) else bF.zeros(room, x.dtype) for dims, x in zip(layout, like)]
    return [settled(Padded(x, [found.get(dim, dim) for dim in dims])) for x, dims in zip(tensors, layout)]


def either(
    step: Step, condition: Value, taken: Callable[[], List[Value]], other: Callable[[], List[Value]]
) -> List[Any]:
    """An If. Where `other` gives None, the result is not used in that case."""
    if isinstance(condition, Known):
        return taken() if condition.array.item() else other()
    report, label, fault = step.report, step.context.label, step.report.fault
    graphs, results, layout = [], [], []  # type: ignore[var-annotated]

    def second() -> List[Tensor]:
        report.fault = fault
        results.append([_blank(first) if x is None else as_padded(x) for x, first in zip(other(), results[0])])
        layout.extend(_merged(*([x.dims for x in values] for values in results)))
        return _packed(step, results[1], layout)

    def first() -> List[Tensor]:
        results.append(list(map(as_padded, taken())))
        own = report.fault
        graphs.append(trace(f"{label}/branch", [], second))  # while this one is open, as each needs the other's shapes
        report.fault = own
        return _packed(step, results[0], layout)

    try:
        graphs.insert(0, trace(f"{label}/branch", [], first))
    finally:
        report.fault = fault
    with bF.name_scope(label):
        packed = emit_if(as_padded(condition).tensor.reshape([]), *graphs)
        packed[0].ir.producer.name = label  # type: ignore[union-attr]
        values = _unpacked(step, packed, layout, results[0])
    for value, cases in zip(values, zip(*results)):
        if isinstance(value, Padded) and not all(x.tensor.size for x in cases):
            step.origins.notes["either", value] = max(cases, key=lambda x: x.tensor.size).origin
    return values


def _blank(like: Padded) -> Padded:
    if like.open_axes:
        raise DependsOnData(
            "what it collects at each step has a shape that depends on the data", "Pad it to a fixed one."
        )
    return as_padded(bF.zeros(like.tensor.shape, like.dtype))


def _known(value: Any) -> Any:
    """A condition on shapes may be decided by their limits."""
    return value if isinstance(value, Known) else as_padded(value).tensor


@carrying("If", always=True, frugal=True)
def branch(step: Step, condition: Value, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto) -> Any:
    scope, label = step.context.scope, step.context.label
    if isinstance(condition, Known):
        return tuple(step.ordinary([condition]))
    taken = functools.partial(scope.run_subgraph, then_branch, [], f"{label}/then")
    return tuple(
        either(step, condition, taken, functools.partial(scope.run_subgraph, else_branch, [], f"{label}/else"))
    )


def _widened(dim: Any, before: Dim, after: Dim) -> Any:
    if isinstance(after, Size):
        after.need()
    fits = high_of(after) <= high_of(before) if isinstance(dim, _Varying) else after == before
    return dim if fits else _Varying((0, max(high_of(before), high_of(after))))


class _Loop:
    """Its state is the number of steps so far, "go on", and the model's own."""

    def __init__(self, step: Step, trips: Dim, body: onnx.GraphProto, heeds: bool) -> None:
        self.step, self.trips, self.body, self.heeds = step, trips, body, heeds
        self.carried = len(body.input)
        self.collected = len(body.output) - self.carried + 1

    def goes_on(self, number: Any, going: Value) -> Any:
        """Whether the step of this number runs."""
        if isinstance(going, Known) and (not going.array.item() or not isinstance(self.trips, Size)):
            return going if isinstance(number, Tensor) or number < high_of(self.trips) else Known(_FALSE)
        return as_padded(going).tensor.reshape([]) & (sizes.read(self.trips) > number)

    def once(self, number: Any, state: List[Any], label: str) -> List[Any]:
        """The next state, and the items."""
        counter = number if isinstance(number, Tensor) else Known(np.array(number, np.int64))

        def run() -> List[Value]:
            again, *results = self.step.context.scope.run_subgraph(
                self.body, [counter, Known(_TRUE), *state[2:]], label
            )
            again = Known(_TRUE) if not self.heeds else _known(again)
            done = number + 1 if isinstance(number, Tensor) else Known(np.array(number + 1))
            return [done, again if isinstance(again, Known) else again.reshape([]), *results]

        stopped = [state[0], Known(_FALSE), *state[2:], *[None] * self.collected]
        return either(self.step, self.goes_on(number, state[1]), run, stopped.copy)

    def kept(self, state: List[Any], most: int) -> Optional[List[Any]]:
        """One Loop, or None if its state keeps growing."""
        step, starts = self.step, list(map(as_padded, state))
        layout: Layout = [list(x.dims) for x in starts]
        fault = step.report.fault
        for _ in range(_WIDENINGS):
            step.report.fault = fault
            given = _packed(step, starts, layout)
            wider: Layout = []
            build = functools.partial(self._iteration, starts, layout, wider)
            body = trace(f"{step.context.label}/body", [*LOOP_PARAMETERS, *(x.info for x in given)], build)
            if wider == layout:
                for dim in (dim for x in starts for dim in x.dims if isinstance(dim, Size)):
                    dim.need()
                results = emit_loop(most, bF.constant(True), given, body)
                results[0].ir.producer.name = step.context.label  # type: ignore[union-attr]
                return [*_unpacked(step, results[: len(given)], layout, starts), *results[len(given) :]]
            layout = wider
        return None

    def _iteration(
        self, starts: List[Padded], layout: Layout, wider: Layout, number: Tensor, _: Tensor, *packed: Tensor
    ) -> List[Tensor]:
        """Leaves in `wider` the room that its results need."""
        step, number = self.step, emit("Cast", number, to=onnx_code(INT32))
        state = _unpacked(step, packed, layout, starts)
        results = list(map(as_padded, self.once(number, state, step.context.label)))
        new, items = results[: self.carried], results[self.carried :]
        wider.extend(list(map(_widened, dims, as_padded(old).dims, x.dims)) for dims, old, x in zip(layout, state, new))
        if wider != layout:
            return [bF.constant(True)]
        # PopART must know how many steps collect, so those that are not taken run an empty branch.
        again = bF.constant(True) if items else as_padded(self.goes_on(number + 1, new[1].tensor)).tensor
        return [again, *_packed(step, new, layout), *(x.tensor for x in items)]

    def unrolled(self, state: List[Any], most: int) -> List[Any]:
        step, label, steps = self.step, self.step.context.label, []
        for number in step.context.scope.ledger.steps(most, label) if most < MOST else itertools.count():
            going = self.goes_on(number, state[1])
            if isinstance(going, Known) and not going.array.item():
                break
            if most == MOST and not isinstance(going, Known):
                raise DependsOnData("its number of steps depends on the data, and nothing limits it", remedy(label))
            results = self.once(number, state, f"{label}/{number}")
            state = results[: self.carried]
            steps.append([unsqueeze(step, as_padded(x), [0]) for x in results[self.carried :]])
        if self.collected and not steps:
            raise Refusal("it runs no step, so the shape of what it collects is not known", "Remove the loop.")
        return [*state, *(concat(step, *column, axis=0) for column in zip(*steps))]


@carrying("Loop", always=True)
def loop(step: Step, trips: Optional[Dims] = None, condition: Value = None, *carried: Value, body: Any) -> Any:
    report, ledger, fault = step.report, step.context.scope.ledger, step.report.fault
    count = sizes.maximum(trips[0], 0) if trips else MOST

    def ordinary() -> Optional[Sequence[Any]]:
        results = step.ordinary(list(step.inputs))
        return results if report.fault is fault else None  # it has no way to bring a fault out

    if not isinstance(count, Size) and not is_open(list(step.inputs)) and (results := ledger.attempt(ordinary)):
        return tuple(results)
    report.fault, going = fault, Known(_TRUE) if condition is None else _known(condition)
    state = [Known(np.array(0)), going if isinstance(going, Known) else going.reshape([]), *carried]
    looping = _Loop(step, count, body, condition is not None)
    is_counted = isinstance(count, int) and isinstance(going, Known) and (condition is None or _never_breaks(body))
    # A bound on a tensor of its state is for that tensor's length, not for the steps.
    bound = None if is_counted else step.bounds.named(step.context, first_output=len(carried))
    most = min(high_of(count), bound.items + 1 if bound else MOST, MOST)
    results = None
    if most < MOST or not looping.collected:
        results = ledger.attempt(lambda: looping.kept(state, most))
    if results is None:
        report.fault = fault
        results = looping.unrolled(state, most)
    return _with_length(step, results, looping, most, bound)


def _never_breaks(body: onnx.GraphProto) -> bool:
    """Whether it hands its condition on unread, as the body of a `for` does."""
    name = body.output[0].name
    for node in reversed(body.node):
        if node.op_type == "Identity" and node.output[0] == name:
            name = node.input[0]
    return name == body.input[1].name


def _with_length(step: Step, results: List[Any], looping: _Loop, most: int, bound: Optional[Bound]) -> Tuple[Any, ...]:
    steps = results[0]
    taken: Dim = (
        steps.array.item()
        if isinstance(steps, Known)
        else sizes.measured(as_padded(steps).tensor, 0, most, step.context.label)
    )
    if bound and isinstance(taken, int) and taken > bound.items:
        raise Refusal(
            f"it always takes more than {bound.items:,} steps, which is the bound set for {bound.name!r}",
            "Raise the bound, or set it on a tensor.",
        )
    taken = step.bounds.limited(step.context, taken, bound)
    items = (as_padded(x).with_dim(0, taken) for x in results[looping.carried :])
    return (*results[2 : looping.carried], *items)
