"""What the records of several families share."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterator, Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from ipu.builder.ops import elementwise as F
from ipu.builder.ops.shapes import pad, reshape
from ipu.builder.tensor import Tensor, emit
from ipu.ir.dtypes import FLOAT32, Info
from ipu.ir.graph import GRAPHCORE, OPSET, Node, Value
from ipu.ir.inference import UnknownShape, require
from ipu.ir.record import Lacking, record_of
from ipu.ir.serde import declared_info, node_proto

DETACH = Lacking("Detach its inputs or its outputs")


def same_shape(node: Node, x: Info, *rest: Info) -> list[Info]:
    return [x]


def common_dtype(*inputs: Info) -> np.dtype:
    require(len({info.dtype for info in inputs}) == 1, "the dtypes differ, so cast one of them")
    return inputs[0].dtype


def constant_input(node: Node, index: int) -> np.ndarray:
    """An imported model may hold it as a variable."""
    value = node.inputs[index]
    if value.weight is None:
        raise UnknownShape(f"{node}: PopART needs its input {value.name!r} to be a constant")
    return value.weight.read()


def axes_from(node: Node, first: int) -> range:
    """That axis of the first operand, and those after it."""
    rank = len(node.inputs[0].info.shape)
    return range(first + rank if first < 0 else first, rank)


def fixed(tensor: Tensor) -> np.ndarray:
    """The array of an input that PopART needs at compile time."""
    return tensor.ir.weight.read()


@functools.lru_cache(maxsize=None)
def _schema(op: str, attributes: frozenset[str], inputs: int) -> onnx.defs.OpSchema:
    """The newest up to opset 11 that takes these, since PopART's builder makes older forms too."""
    require(onnx.defs.has(op, OPSET), "is not an op that is known here")
    schemas = [onnx.defs.get_schema(op, opset) for opset in range(OPSET, 0, -1) if onnx.defs.has(op, opset)]
    fitting = (s for s in schemas if attributes <= s.attributes.keys() and s.min_input <= inputs <= s.max_input)
    return next((schema for schema in fitting if not schema.deprecated), schemas[0])


def by_onnx(node: Node, *inputs: Info) -> list[Info]:
    """The shape rule of ONNX's own op of that name."""
    # An input may be given twice, so each gets a name of its own.
    names = [value.name and str(index) for index, value in enumerate(node.inputs)]
    types = {name: info.to_onnx(name).type for name, info in zip(filter(None, names), inputs)}
    types[""], data = onnx.TypeProto(), {}
    for index in record_of(node).constant_inputs:
        if index < len(names) and names[index]:
            array = constant_input(node, index)
            array = array.astype(np.int64) if array.dtype.kind in "iu" else array  # PopART takes narrower ones too
            types[names[index]], data[names[index]] = Info.of(array).to_onnx("").type, numpy_helper.from_array(array)
    results, attrs = [f"y{index}" for index in range(len(node.outputs))], node.own_attrs
    schema = _schema(node.op, frozenset(attrs), len(names))
    opsets = [onnx.helper.make_opsetid("", schema.since_version)]
    proto = node_proto(node.op, names, results, attrs)
    found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=opsets)
    infos = []
    for name, value in zip(results, node.outputs):
        info = declared_info(found.get(name, onnx.TypeProto())) if value else Info((), FLOAT32)
        if info is None:
            raise UnknownShape(f"{node}: the shape of {value.name!r} depends on the data")
        require(min(info.shape, default=0) >= 0, f"the result would have the shape {list(info.shape)}")
        infos.append(info)
    return infos


def move_attributes(**dtypes: Any) -> Callable[[Node], None]:
    """The upgrade of an op whose attributes became inputs, in this order and read as these dtypes."""

    def upgrade(node: Node) -> None:
        for key, dtype in dtypes.items() if len(node.inputs) == 1 else ():
            given = node.attrs.pop(key, None)
            name = f"{node.outputs[0].name}/{key}"
            node.inputs = [*node.inputs, Value("") if given is None else Value.holding(name, np.array(given, dtype))]

    return upgrade


def only(node: Node, **allowed: Sequence[Any]) -> Iterator[str]:
    """The limits of attributes of which PopART takes only some values, or none."""
    for name, values in allowed.items():
        if name in node.attrs and node.attrs[name] not in values:
            yield f"{name} must be left out{''.join(f' or {value!r}' for value in values)}, not {node.attrs[name]!r}"


def saves_nothing(node: Node) -> list[Value]:
    return []


def saves_result(node: Node) -> list[Value]:
    return node.outputs[:1]


def indicator(condition: Tensor, like: Tensor) -> Tensor:
    return F.cast(condition, like.dtype)


def divide_by_count(x: Tensor, count: Any) -> Tensor:
    """In float32, because a count may be beyond float16."""
    return F.cast(F.cast(x, "float32") / count, x.dtype)


def along(x: Tensor, axis: int, size: int) -> tuple[int, ...]:
    """x's shape with another size on one axis."""
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


def resize_edges(x: Tensor, widths: Any) -> Tensor:
    """Pad each axis with (before, after) zeros, where a negative number cuts instead."""
    cuts = np.maximum(np.negative(widths), 0).tolist()
    kept = x[tuple(slice(before, dim - after) for (before, after), dim in zip(cuts, x.shape))]
    return pad(kept, np.maximum(widths, 0).tolist())


def scatter_sum(values: Tensor, indices: Tensor, axis: int, size: int) -> Tensor:
    """Add `values` into zeros with `size` on `axis`. `indices` is shaped like `values`, or a vector along the axis."""
    if indices.ndim != values.ndim:
        indices = reshape(indices, [-1 if other == axis else 1 for other in range(values.ndim)])
    attrs = {"axis": axis, "axis_size": size, "reduction": "sum", "group_size": 1, "enable_index_broadcast": 1}
    if indices.size == 1 < values.size:  # PopART takes a single index for a partial broadcast, which it refuses
        return F.where(indices == np.arange(size).reshape(along(indices, axis, size)), values, 0)
    return emit("ScatterReduce", values, indices, domain=GRAPHCORE, **attrs)
