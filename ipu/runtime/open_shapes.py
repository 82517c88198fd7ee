"""An ONNX model that leaves sizes open: what it declares, and a program for each shape that it is given."""

from __future__ import annotations

import gc
import threading
from collections import OrderedDict
from typing import Any, Callable, Generic, Hashable, Mapping, NamedTuple, Sequence, TypeVar

import numpy as np
import onnx

from ipu import compiler
from ipu.compiler.importer.inputs import InputShapes, Shapes, constant_inputs, declared_sizes, fed_inputs
from ipu.compiler.importer.model import lower
from ipu.compiler.importer.problems import Problem, UnsupportedModel
from ipu.compiler.importer.reading import Source, read_model
from ipu.compiler.importer.values import PLAIN_TYPES
from ipu.errors import Error

T = TypeVar("T")
MAX_SHAPES = 8


class Port(NamedTuple):
    """An input or an output. A size is a number, a symbol or "?", and `shape` is None if even the rank is open."""

    dtype: np.dtype
    shape: Sequence[int | str] | None

    def takes(self, shape: Sequence[int]) -> bool:
        if self.shape is None:
            return True
        return len(shape) == len(self.shape) and all(isinstance(a, str) or a == b for a, b in zip(self.shape, shape))

    def holding(self, array: np.ndarray) -> np.ndarray:
        """A result in the model's own dtype, which may have more bits than an IPU does."""
        return array if self.dtype.kind == "O" else array.astype(self.dtype, copy=False)


class OpenModel:
    """`shapes` and `constants` hold for all its programs, and `options` are for `ipu.compile`.

    What no shape could mend, such as an op that PopART lacks, is refused at once.
    """

    def __init__(
        self,
        source: Source,
        shapes: Shapes | None = None,
        constants: Mapping[str, Any] | None = None,
        bounds: Mapping[str, int] | None = None,
        **options: Any,
    ) -> None:
        self._original, self._bounds, self._options = read_model(source), bounds or {}, options
        self.proto = self._original.proto
        self._constants = constant_inputs(self.proto.graph, constants or {})
        fed = [value for value in fed_inputs(self.proto.graph) if value.name not in self._constants]
        outputs = self.proto.graph.output
        if not all(value.type.tensor_type.HasField("shape") for value in outputs):
            outputs = onnx.shape_inference.infer_shapes(self.proto).graph.output
        known = InputShapes(fed, shapes or {})
        self.inputs = {value.name: _port(value, known.given, known.symbols) for value in fed}
        self.outputs = {value.name: _port(value, {}, known.symbols) for value in outputs}
        plain = all(value.type.tensor_type.elem_type in PLAIN_TYPES for value in fed)
        if self.fixed_shapes is None or not plain:
            problems = lower(self._original, shapes, self._constants, bounds=self._bounds).problems
            lasting = [x for x in problems if "is open" not in x.reason and not depends_on_data(x)]
            if lasting:
                raise UnsupportedModel(self._original.name, lasting)

    @property
    def fixed_shapes(self) -> dict[str, Any] | None:
        """The shape of each input, if none is open."""
        shapes = {name: port.shape for name, port in self.inputs.items()}
        is_open = any(shape is None or any(isinstance(size, str) for size in shape) for shape in shapes.values())
        return None if is_open else shapes

    def compile(self, shapes: Shapes, constants: Mapping[str, Any] | None = None) -> compiler.Bundle:
        """Results whose shapes depend on the data come back at their true sizes, as they do from ONNX Runtime."""
        lowered = lower(self._original, shapes, {**self._constants, **(constants or {})}, bounds=self._bounds)
        return compiler.compile(lowered.require(), **self._options)


def depends_on_data(problem: Problem) -> bool:
    """Whether it may go away once an input is a constant."""
    return "on the data" in problem.reason


def _port(value: onnx.ValueInfoProto, given: Shapes, symbols: Mapping[Any, int]) -> Port:
    declared = value.type.tensor_type
    shape = [symbols.get(size, size) for size in declared_sizes(value)] if declared.HasField("shape") else None
    return Port(PLAIN_TYPES.get(declared.elem_type, np.dtype(object)), given.get(value.name, shape))


class Recent(Generic[T]):
    """The programs that were used last, for any number of threads. One that drops out lasts while it is in use."""

    def __init__(self, most: int) -> None:
        if not isinstance(most, int) or most < 1:
            raise Error(f"max_shapes must be a whole number above 0, not {most!r}")
        self._most = most
        self._kept: OrderedDict[Hashable, T] = OrderedDict()
        self._reading, self._making = threading.Lock(), threading.Lock()

    def __len__(self) -> int:
        return len(self._kept)

    def find(self, key: Hashable) -> T | None:
        """It does not wait for a compile."""
        with self._reading:
            if key in self._kept:
                self._kept.move_to_end(key)
            return self._kept.get(key)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if (found := self.find(key)) is not None:
            return found
        with self._making:
            if (found := self.find(key)) is not None:
                return found
            made = make()
            with self._reading:
                self._kept[key] = made
                overflows = len(self._kept) > self._most
                if overflows:
                    self._kept.popitem(last=False)
            if overflows:
                gc.collect()  # a graph is full of cycles, which hold its weights
            return made

    def clear(self) -> None:
        with self._making, self._reading:
            self._kept.clear()
