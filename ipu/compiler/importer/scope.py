"""What a rule may use: the node, the names around it, and the ledger of the whole import."""

from __future__ import annotations

from collections import ChainMap
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from ipu import builder as bF
from ipu.builder.ops.control import MAX_NODES
from ipu.compiler.importer.problems import CHECK_SHAPES, Problem, Refusal
from ipu.compiler.importer.reading import SourceNode
from ipu.compiler.importer.values import Known, Missing, Value
from ipu.errors import CompileError, DataError
from ipu.ir.weights import Weight

# What a node that breaks ONNX's rules may raise in a rule.
_INVALID = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, MemoryError)


class TooLarge(CompileError):
    """Ends the walk, since going on to find more problems would take too long."""


class Incomplete(Exception):
    """A node cannot be lowered because of a problem that has been noted already."""


class Ledger:
    """What cannot be lowered, and how large the model has grown."""

    def __init__(self, keeps_loops: bool, training: bool = False, bounds: Any = None) -> None:
        self.bounds = bounds  # the Bounds of an import that accepts shapes which depend on the data
        self.training = training  # whether the graph is only for a Session that trains
        self.problems: list[Problem] = []
        self.notes: list[Problem] = []  # differences from ONNX that the user should know of
        self.unchecked = 0  # nodes whose inputs a problem left unknown
        self.keeps_loops, self.kept_loops = keeps_loops, 0
        self._nodes = 0

    @property
    def _size(self) -> np.ndarray:
        return np.array([self._nodes, len(bF.get_builder().graph.nodes)])

    def spend(self, nodes: int, label: str, ahead: Any = 0) -> None:
        """Count nodes read against the limit, with room for `ahead` more."""
        self._nodes += nodes
        if (self._size + ahead).max() > MAX_NODES:
            raise TooLarge(f"it unrolls to more than {MAX_NODES:,} nodes at {label!r}. Use shorter loops or sequences")

    def steps(self, count: int, label: str) -> Iterator[int]:
        """`range(count)` for unrolling. It refuses as soon as one step shows that the rest would be too many."""
        for step in range(count):
            before = self._size
            yield step
            self.spend(0, label, (self._size - before) * float(count - 1 - step) if step else 0)

    @contextmanager
    def noting(self, subject: str, place: str) -> Iterator[None]:
        """Turn a refusal in the block into a problem."""
        try:
            yield
        except Incomplete:
            pass
        except Refusal as refusal:
            self.problems.append(Problem(subject, refusal.reason, refusal.remedy, (place,)))
        except DataError:
            raise
        except _INVALID as error:
            self.problems.append(Problem(subject, str(error).rstrip("."), CHECK_SHAPES, (place,)))

    def attempt(self, function: Callable[[], Any]) -> Any:
        """What `function` gives, or None if it meets a problem, which is then forgotten."""
        problems, notes, unchecked, result = len(self.problems), len(self.notes), self.unchecked, None
        with self.noting("", ""):
            result = function()
        if result is None or len(self.problems) > problems:
            self.problems[problems:], self.notes[notes:], self.unchecked, result = [], [], unchecked, None
        return result


@dataclass
class Scope:
    """The names visible in one graph, subgraph or function."""

    ledger: Ledger
    run: Callable[[Sequence[onnx.NodeProto], Sequence[str], Scope], list[Value]]  # nodes to these outputs
    opset: int
    values: ChainMap[str, Value] = field(default_factory=ChainMap)
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)  # of the enclosing function's call
    prefix: str = ""
    depth: int = 0

    def load(self, graph: onnx.GraphProto, weights: Mapping[str, Weight] | None = None) -> None:
        if graph.sparse_initializer:
            raise DataError("it has sparse weights, which must be saved as dense ones")
        for tensor in graph.initializer:
            try:
                contents = weights[tensor.name] if weights and tensor.name in weights else numpy_helper.to_array(tensor)
                self.values[tensor.name] = Known.stored(contents, tensor.name)
            except _INVALID as error:
                raise DataError(f"the weight {tensor.name!r} is damaged ({error})") from None

    def get(self, name: str) -> Value:
        if name and name not in self.values:
            raise DataError(f"the tensor {name!r} is used, but no node, input or weight gives it")
        return self.values[name] if name else None

    def run_subgraph(self, graph: onnx.GraphProto, inputs: Sequence[Value], label: str) -> list[Value]:
        """Lower a branch or a loop's body in place. Raises Incomplete if a node in it was refused."""
        inner = replace(self, values=self.values.new_child(), prefix=f"{label}/", depth=self.depth + 1)
        inner.load(graph)
        inner.values.update(zip((value.name for value in graph.input), inputs))
        results = self.run(graph.node, [value.name for value in graph.output], inner)
        if any(isinstance(value, Missing) for value in results):
            raise Incomplete
        return results


@dataclass
class Context:
    """Given to a rule with a parameter `context`."""

    node: SourceNode
    label: str  # the node's name, under those of the nodes that enclose it
    scope: Scope

    @property
    def outputs(self) -> int:
        return len(self.node.outputs)

    @property
    def opset(self) -> int:
        return self.scope.opset
