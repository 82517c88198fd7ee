"""Tensor, and the two steps that every op takes: turning values into tensors, and emitting a node."""

from __future__ import annotations

import importlib
from typing import Any, Callable, Iterator, Mapping, Sequence, Tuple

import numpy as np

from ipu.builder.graph import Graph, current_graph
from ipu.errors import ShapeError
from ipu.ir import graph as ir
from ipu.ir.dtypes import DType, Info, convert


class Shape(Tuple[int, ...]):
    @property
    def ndims(self) -> int:
        return len(self)

    def as_list(self) -> list[int]:
        return list(self)


def _op(name: str) -> Callable[..., Any]:
    # The ops import this module, so they are looked up when called.
    return getattr(importlib.import_module("ipu.builder"), name)


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: _op(name)(self, *args, **kwargs)


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], Tensor]:
    def apply(self: Tensor, other: Any) -> Tensor:
        if not isinstance(other, (Tensor, np.ndarray, np.generic, int, float, list, tuple)):
            return NotImplemented
        return _op(name)(other, self) if reflected else _op(name)(self, other)

    return apply


class Tensor:
    """A value in a graph, with its shape and dtype. `Tensor(id)` wraps an id that the Builder returned.

    It has Python's arithmetic, comparison and `& | ^ ~ @` operators, and NumPy's indexing. Its `dtype` equals
    "float32", "FLOAT" and `np.float32` alike.
    """

    __array_ufunc__ = None  # so that `array + tensor` comes here

    def __init__(self, name: str | ir.Value, graph: Graph | None = None) -> None:
        self.graph = graph or current_graph()
        self.ir = self.graph.builder.typed(name)
        self.name: str = self.ir.name
        self.info: Info = self.ir.info

    @property
    def shape(self) -> Shape:
        return Shape(self.info.shape)

    @property
    def dtype(self) -> DType:
        return DType(self.info.dtype.name)

    @property
    def ndim(self) -> int:
        return len(self.info.shape)

    @property
    def size(self) -> int:
        return self.info.size

    @property
    def value(self) -> np.ndarray | None:
        """The array of a constant; None for any other tensor, and for one that has only a shape."""
        return self.ir.weight.read() if self.ir.is_constant and self.ir.weight.present else None

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def pureShape(self) -> list[int]:
        return list(self.info.shape)

    def getIpuIndex(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.info})"

    def __hash__(self) -> int:
        return id(self)

    def __bool__(self) -> bool:
        raise ShapeError(f"{self!r} has no value while the graph is built. Use bF.where to choose on it.")

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise ShapeError(f"{self!r} has no value while the graph is built. Use bF's ops, such as bF.stack or bF.sum.")

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError(f"{self!r} is a scalar, and has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def reshape(self, *shape: Any, **options: Any) -> Tensor:
        return _op("reshape")(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *order: Any, **options: Any) -> Tensor:
        return _op("transpose")(self, order[0] if len(order) == 1 else order or None, **options)

    __getitem__ = _method("getitem")
    __neg__, __abs__, __invert__ = _method("neg"), _method("abs"), _method("logical_not")
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__ = __rand__ = _operator("logical_and")
    __or__ = __ror__ = _operator("logical_or")
    __xor__ = __rxor__ = _operator("logical_xor")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__: Any = _operator("equal")
    __ne__: Any = _operator("not_equal")

    cast = astype = _method("cast")
    detach, flatten, swapaxes = _method("detach"), _method("flatten"), _method("swapaxes")
    squeeze, unsqueeze = _method("squeeze"), _method("unsqueeze")
    sum, mean, max, min = _method("sum"), _method("mean"), _method("max"), _method("min")
    any, all, argmax = _method("any"), _method("all"), _method("argmax")


def as_tensor(value: Any, dtype: Any = None) -> Tensor:
    """A tensor unchanged; anything else as a constant of `dtype`, by default its own narrowed to 32 bits."""
    if isinstance(value, Tensor):
        return value
    return parameter(convert(value, dtype).copy(), None)


def parameter(value: Any, dtype: Any = np.int64) -> Tensor:
    """A constant that is not narrowed, for the inputs that ONNX wants as int64, such as Reshape's shape."""
    graph = current_graph()
    return Tensor(graph.builder.add_constant(np.asarray(value, dtype)), graph)


def emit_many(
    op: str,
    inputs: Sequence[Tensor | None],
    outputs: int,
    domain: str = "",
    bodies: Mapping[str, ir.Graph] | None = None,
    **attrs: Any,
) -> list[Tensor]:
    """Add one node to the current graph. An input or attribute that is None is left out."""
    graph = current_graph()
    for tensor in inputs:
        if tensor is not None and tensor.graph is not graph:
            raise ShapeError(f"{tensor!r} belongs to another graph")
    values = [ir.Value("") if tensor is None else tensor.ir for tensor in inputs]
    while values and not values[-1].name:
        values.pop()
    for body in (bodies or {}).values():
        graph.builder.close(body)
    given = {key: value for key, value in attrs.items() if value is not None}
    return [Tensor(value, graph) for value in graph.builder.emit(op, values, given, outputs, domain, bodies=bodies)]


def emit(op: str, *inputs: Tensor | None, domain: str = "", **attrs: Any) -> Tensor:
    """`emit_many` for a node with one output."""
    return emit_many(op, inputs, 1, domain, **attrs)[0]
