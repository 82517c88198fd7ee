"""What a record's `simulate` and `host` rules are written with.

`simulate` gives PopART's results in ops that ONNX Runtime runs, which computes in a few wide "carrier" types. After
each op that computes, a narrower result is rounded to its own type and widened again, so float16 overflows and int8
wraps where it would on a device.
"""

from __future__ import annotations

from typing import Any, Callable, Container, NamedTuple, Protocol, Sequence, Union

import numpy as np
import onnx

from ipu.ir.dtypes import BOOL, FLOAT32, INT32, Info, onnx_code
from ipu.ir.graph import Graph, Node, Value
from ipu.ir.record import record_of
from ipu.ir.serde import node_proto
from ipu.ir.weights import InMemory, Weight

ORT_DOMAIN = "com.microsoft"
LARGE_BYTES = 2**16  # a constant from this size on is kept once for all the programs that use it

Operand = Union[str, np.ndarray]  # a tensor of the translated graph, or a constant to add to it
Run = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]


class Machine(Protocol):
    """What the engine offers a `host` rule."""

    tiles: int
    programs: list[tuple[Node, Any]]  # the custom ops' programs, for their profiles

    def body(self, node: Node, graph: Graph) -> Run:
        """From the arrays of the graph's inputs, and then of all that the node's bodies capture, to its outputs'."""

    def random(self) -> Callable[[], np.random.Generator]:
        """Gives the generator that follows the session's seed."""

    def sum_over_instances(self, arrays: list[np.ndarray]) -> list[np.ndarray]: ...


class Check(NamedTuple):
    """The least and the greatest of a node's indices, which must lie from 0 to `last`."""

    node: str
    low: str
    high: str
    last: int


def carrier(dtype: np.dtype) -> np.dtype:
    if dtype.kind in "bf":
        return BOOL if dtype == BOOL else FLOAT32
    return INT32 if np.can_cast(dtype, INT32) else np.dtype(np.int64)


class Translator:
    """Collects the ONNX Runtime graph for some nodes. Calling it adds one op.

    Args:
        options: PopART's SessionOptions.
        results: values that are wanted though no node may use them.
        keep: from a weight and a function that lays it out, to the one array that all programs share.
    """

    def __init__(self, options: Any, results: Container[Value], keep: Callable[..., np.ndarray]) -> None:
        self.options, self._results, self._keep = options, results, keep
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Weight] = {}  # for ONNX Runtime to fold and rearrange
        self.kept: dict[str, np.ndarray] = {}  # to be fed as they are
        self.checks: list[Check] = []
        self._names: dict[Value, str] = {}
        self._source = ""

    def __call__(self, op: str, *inputs: Operand, domain: str = "", **attrs: Any) -> str:
        return self.many(op, inputs, 1, domain, **attrs)[0]

    def many(self, op: str, inputs: Sequence[Operand], outputs: int, domain: str = "", **attrs: Any) -> list[str]:
        names = [x if isinstance(x, str) else self._constant(InMemory(np.asarray(x))) for x in inputs]
        results = [f"t{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(node_proto(op, names, results, attrs, domain, f"{self._source}#{len(self.nodes)}"))
        return results

    def _constant(self, weight: Weight) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = weight
        return name

    def cast(self, value: Operand, dtype: Any) -> str:
        return self("Cast", value, to=onnx_code(dtype))

    def reshape(self, value: Operand, shape: Sequence[int]) -> str:
        return self("Reshape", value, longs(shape), allowzero=1)

    def info(self, node: Node, index: int = 0) -> Info:
        """The shape and true dtype of one of the node's inputs."""
        return node.inputs[index].info

    def result(self, node: Node) -> Info:
        return node.outputs[0].info

    def is_used(self, value: Value) -> bool:
        return bool(value.uses) or value in self._results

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
        self.checks.append(Check(node.label, least, greatest, last))
        return self("Clip", name, np.array(0, dtype), np.array(last, dtype))

    def take(self, value: Value, alias: str) -> None:
        """Make `value` an input of the translated graph, under the name `alias`."""
        dtype = value.info.dtype
        self._names[value] = alias if dtype == carrier(dtype) else self.cast(alias, carrier(dtype))

    def give(self, value: Value) -> str:
        """Make `value` an output, in its own dtype."""
        dtype = value.info.dtype
        return self("Identity", self._name(value)) if dtype == carrier(dtype) else self.cast(self._name(value), dtype)

    def _name(self, value: Value) -> str:
        if value not in self._names:
            self._names[value] = value.name and self._constant(value.weight.astype(carrier(value.info.dtype)))
        return self._names[value]

    def add(self, node: Node) -> None:
        self._source, record = node.label, record_of(node)
        results = record.simulate(self, node, *map(self._name, node.inputs))  # type: ignore[operator]
        for value, name in zip(node.outputs, [results] if isinstance(results, str) else results):
            if value:
                dtype = value.info.dtype
                rounded = dtype != carrier(dtype) and not record.exact
                self._names[value] = self.cast(self.cast(name, dtype), carrier(dtype)) if rounded else name


def longs(values: Any) -> np.ndarray:
    return np.asarray(values, np.int64)


def floats(values: Any) -> np.ndarray:
    return np.asarray(values, np.float32)


def unchanged(t: Translator, node: Node, *inputs: Operand) -> list[str]:
    return t.many(node.op, inputs, len(node.outputs), **node.own_attrs)


def passed_on(t: Translator, node: Node, x: str) -> str:
    return x
