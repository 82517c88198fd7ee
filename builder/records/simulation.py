"""What a record's `simulate` and `host` rules are written with.

`simulate` gives PopART's results in ops that ONNX Runtime runs, which computes in a few wide "carrier" types. After
each op that computes, a narrower result is rounded to its own type and widened again, so float16 overflows and int8
wraps where it would on a device.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Container, Generator, Protocol, Sequence

import numpy as np

from ipu.builder.records.kernels import Check, Draft, Guard, Operand, floats
from ipu.ir.dtypes import BOOL, FLOAT16, FLOAT32, INT32, Info
from ipu.ir.graph import Graph, Node, Value
from ipu.ir.record import LARGEST, record_of
from ipu.ir.weights import InMemory

LARGE_BYTES = 2**16  # a constant from this size on is kept once for all the programs that use it
_ROUNDS_TO_INF = floats(65520)  # in float16

Run = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]
# From an op's arrays: it yields a body and its arguments, is sent the body's results, and returns the op's.
Calls = Callable[[Sequence[np.ndarray]], Generator[Any, Any, Any]]


class Overflows(Protocol):
    """Is told where a finite value became inf in float16."""

    watching: bool

    def report(self, where: object) -> None: ...

    def rounded(self, wide: np.ndarray, dtype: Any, where: object) -> np.ndarray: ...

    def added(self, a: np.ndarray, b: np.ndarray, where: object) -> np.ndarray: ...


class Machine(Protocol):
    """What the engine offers a `host` rule."""

    tiles: int
    options: Any  # PopART's SessionOptions
    overflows: Overflows
    programs: list[tuple[Node, Any]]  # the custom ops' programs, for their profiles

    def body(self, node: Node, graph: Graph) -> Run:
        """From the arrays of the graph's inputs, and then of all that the node's bodies capture, to its outputs'."""

    def nested(self, node: Node, calls: Calls) -> Run:
        """An op that leaves running its bodies to the engine, so that the replicas can meet inside them."""

    def random(self) -> Callable[[], np.random.Generator]:
        """Gives the generator that follows the session's seed."""

    def sum_over_instances(self, arrays: list[np.ndarray]) -> list[np.ndarray]: ...


def carrier(dtype: np.dtype) -> np.dtype:
    if dtype.kind in "bf":
        return BOOL if dtype == BOOL else FLOAT32
    return INT32 if np.can_cast(dtype, INT32) else np.dtype(np.int64)


class Translator(Draft):
    """Collects the kernels for some nodes.

    Args:
        options: PopART's SessionOptions.
        wanted: values that are needed though no node may use them.
        keep: from a weight and a function that lays it out, to the one array that all programs share.
    """

    def __init__(
        self, options: Any, wanted: Container[Value], keep: Callable[..., np.ndarray], overflows: Overflows
    ) -> None:
        super().__init__()
        self.options, self._wanted, self._keep, self._overflows = options, wanted, keep, overflows
        self.kept: dict[str, np.ndarray] = {}  # to be fed as they are
        self._names: dict[Value, str] = {}
        self._narrow: dict[Value, str] = {}  # those that exist in their own, narrower dtype too

    def info(self, node: Node, index: int = 0) -> Info:
        """The shape and true dtype of one of the node's inputs."""
        return node.inputs[index].info

    def result(self, node: Node) -> Info:
        return node.outputs[0].info

    def is_used(self, value: Value) -> bool:
        return bool(value.uses) or value in self._wanted

    def is_large(self, node: Node, index: int) -> bool:
        """Whether an input is a large constant that meets data here."""
        value = node.inputs[index]
        return value.is_constant and value.info.nbytes >= LARGE_BYTES and not all(x.is_constant for x in node.inputs)

    def shared(self, node: Node, index: int, layout: Callable[[np.ndarray], np.ndarray] | None = None) -> str:
        """An input that ONNX Runtime reads where it lies if it is large, instead of making a copy of its own."""
        value = node.inputs[index]
        if not self.is_large(node, index):
            return self._name(value)
        name = f"k{len(self.kept)}"
        self.kept[name] = self._keep(value.weight.astype(carrier(value.info.dtype)), layout)
        return name

    def indices(self, node: Node, index: int, last: int, part: str = "") -> str:
        """An input, or a `part` of it, as indices from 0 to `last`. Any other fails the run, which names the node."""
        value, name = node.inputs[index], part or self._name(node.inputs[index])
        known = value.weight.read() if value.is_constant and not part else None
        if not value.info.size or (known is not None and 0 <= known.min() <= known.max() <= last):
            return name
        dtype = carrier(value.info.dtype) if value.info.dtype.kind in "iu" else INT32
        name = self.cast(name, dtype)
        least, greatest = (self(op, name, keepdims=0) for op in ("ReduceMin", "ReduceMax"))
        self.checks.append(Check([least, greatest], functools.partial(check_indices, node.label, last)))
        return self("Clip", name, np.array(0, dtype), np.array(last, dtype))

    def divisor(self, node: Node) -> str:
        """The second input, an integer. A zero, which would end the process, fails the run instead."""
        value, name = node.inputs[1], self._name(node.inputs[1])
        if value.is_constant and value.weight.read().all():
            return name
        dtype = carrier(value.info.dtype)
        zeros = self.cast(self("Equal", name, np.zeros((), dtype)), dtype)
        self.checks.append(Check([self("ReduceMax", zeros, keepdims=0)], functools.partial(_check_divisor, node.label)))
        return self("Add", name, zeros)

    def unbounded(self, node: Node, y: str, finite: Callable[[], str]) -> str:
        """A result that float16 inputs can take beyond float32, where its inf would pass for one that was given.

        `finite` tells where the true result is finite.
        """
        if self.result(node).dtype != FLOAT16 or not self._overflows.watching:
            return y
        return self("Where", finite(), self("Clip", y, -_ROUNDS_TO_INF, _ROUNDS_TO_INF), y)

    def is_finite(self, x: str) -> str:
        return self("Less", self("Abs", x), floats(np.inf))

    def take(self, value: Value, alias: str) -> None:
        """Make `value` an input of the translated graph, under the name `alias`."""
        dtype = value.info.dtype
        self._names[value] = alias if dtype == carrier(dtype) else self.cast(alias, carrier(dtype))
        self.shapes[self._names[value]] = value.info.shape

    def give(self, value: Value) -> str:
        """`value` in its own dtype."""
        dtype = value.info.dtype
        return (
            self._name(value)
            if dtype == carrier(dtype)
            else self._narrow.get(value) or self.cast(self._name(value), dtype)
        )

    def _name(self, value: Value) -> str:
        if value not in self._names:
            self._names[value] = value.name and self.constant(value.weight.astype(carrier(value.info.dtype)))
        return self._names[value]

    def add(self, node: Node) -> None:
        self.source, record = node.label, record_of(node)
        if not any(value.info.size for value in node.outputs if value):  # some kernels end the process on nothing
            for value in node.outputs:
                self._names[value] = value.name and self.constant(
                    InMemory(np.empty(value.info.shape, carrier(value.info.dtype)))
                )
            return
        results = record.simulate(self, node, *map(self._name, node.inputs))  # type: ignore[operator]
        for value, name in zip(node.outputs, [results] if isinstance(results, str) else results):
            if value:
                shape, dtype = value.info
                self.shapes[name] = shape
                if dtype != carrier(dtype) and not record.exact:
                    watched = dtype == FLOAT16 and self._overflows.watching
                    self._narrow[value] = self.cast(
                        name, dtype, _watch(str(node), self._overflows) if watched else None
                    )
                    name = self.cast(self._narrow[value], carrier(dtype))
                self._names[value], self.shapes[name] = name, shape


def _watch(where: str, overflows: Overflows) -> Guard:
    """For the rounding of a result to float16."""

    def careful(t: Draft, same: Callable[[str], str], x: str) -> str:
        if overflows.watching:
            size = t("Abs", x)
            lost = t("And", t("GreaterOrEqual", size, _ROUNDS_TO_INF), t("Less", size, floats(np.inf)))
            count = t("ReduceSum", t.cast(lost, FLOAT32), keepdims=0)
            t.checks.append(Check([count], lambda count: overflows.report(where) if count else None))
        return same(x)

    return Guard(careful, limit=LARGEST**2)


def check_indices(node: str, last: int, low: Any, high: Any) -> None:
    if low < 0 or high > last:
        raise IndexError(
            f"Node {node!r} was given the index {low if low < 0 else high}, outside 0 to {last}. On an IPU that reads "
            "or writes the wrong memory without a word, and a negative index does not count from the end."
        )


def _check_divisor(node: str, has_zero: np.ndarray) -> None:
    if has_zero:
        raise ZeroDivisionError(
            f"Node {node!r} divides an integer by zero, which has no defined result on an IPU. "
            "Replace the zeros first, as in where(b == 0, 1, b)."
        )


def unchanged(t: Translator, node: Node, *inputs: Operand) -> list[str]:
    return t.many(node.op, inputs, len(node.outputs), **node.own_attrs)


def passed_on(t: Translator, node: Node, x: str) -> str:
    return x
