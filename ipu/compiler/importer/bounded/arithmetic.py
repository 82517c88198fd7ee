"""Arithmetic on shapes in which some sizes are open, and reading a size from a tensor that the model computes."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Sequence

import numpy as np

from ipu import builder as bF
from ipu.compiler.importer.bounded import sizes
from ipu.compiler.importer.bounded.origins import Origin, Origins
from ipu.compiler.importer.bounded.padded import Padded, Sizes, as_padded, sizes_value
from ipu.compiler.importer.bounded.sizes import MOST, Dim
from ipu.compiler.importer.folding import fold
from ipu.compiler.importer.problems import DependsOnData
from ipu.compiler.importer.reading import SourceNode
from ipu.compiler.importer.values import Known, plain_dtype

_MOST_ELEMENTS = 64
_DEEPEST = 40  # nodes that are followed back from a tensor, to find its limits
_MOVES = ("Gather", "Slice", "Concat", "Split", "Unsqueeze", "Squeeze", "Reshape", "Flatten", "Transpose", "Expand")


def _not(x: Dim) -> Dim:
    return sizes.subtract(1, x)


def _clip(x: Dim, low: Dim | None = None, high: Dim | None = None) -> Dim:
    x = x if low is None else sizes.maximum(x, low)
    return x if high is None else sizes.minimum(x, high)


_COMPARISONS: dict[str, Callable[..., Dim]] = {
    "Equal": sizes.equal,
    "Less": sizes.less,
    "Greater": lambda a, b: sizes.less(b, a),
    "LessOrEqual": lambda a, b: _not(sizes.less(b, a)),
    "GreaterOrEqual": lambda a, b: _not(sizes.less(a, b)),
}
_ELEMENTWISE: dict[str, Callable[..., Dim]] = {
    **_COMPARISONS,
    "Add": sizes.add,
    "Sub": sizes.subtract,
    "Mul": sizes.multiply,
    "Div": sizes.divide,
    "Where": sizes.select,
    "Not": _not,
    "And": sizes.minimum,
    "Or": sizes.maximum,
    "Neg": lambda x: sizes.multiply(x, -1),
    "Min": lambda *dims: sizes.fold(sizes.minimum, dims, 0),
    "Max": lambda *dims: sizes.fold(sizes.maximum, dims, 0),
    "Clip": _clip,
}
_REDUCTIONS: dict[str, Callable[[Sequence[Dim]], Dim]] = {
    "ReduceProd": sizes.product,
    "ReduceSum": sizes.total,
    "ReduceMin": lambda dims: _ELEMENTWISE["Min"](*dims),
    "ReduceMax": lambda dims: _ELEMENTWISE["Max"](*dims),
}


def _is_small_and_whole(value: Any) -> bool:
    return value.dtype.kind in "iub" and None not in value.shape and math.prod(value.shape) <= _MOST_ELEMENTS


def _items(value: Any) -> Any:
    return value.array.astype(np.int64).astype(object) if isinstance(value, Known) else getattr(value, "array", None)


def compute(node: SourceNode, inputs: Sequence[Any], opset: int) -> list[Any] | None:
    """The results of a node on sizes and constants, or None if the graph must compute them."""
    if node.domain or not all(
        isinstance(x, (Known, Sizes)) and _is_small_and_whole(x) for x in inputs if x is not None
    ):
        return None
    first, arrays = inputs[0], list(map(_items, inputs))
    if node.op in _ELEMENTWISE and not node.attrs:
        dtype = np.dtype(bool) if node.op in _COMPARISONS else inputs[node.op == "Where"].dtype
        return [sizes_value(np.frompyfunc(_ELEMENTWISE[node.op], len(arrays), 1)(*arrays), dtype)]
    if node.op == "Cast" and (dtype := plain_dtype(node.attrs["to"])) in (bool, np.int32, np.int64):
        is_set = np.frompyfunc(lambda x: _not(sizes.equal(x, 0)), 1, 1)
        return [sizes_value(is_set(arrays[0]) if dtype.kind == "b" != first.dtype.kind else arrays[0], dtype)]
    if node.op in _REDUCTIONS and len(first.shape) == 1 and not node.attrs.get("noop_with_empty_axes"):
        result = _REDUCTIONS[node.op](list(arrays[0]))
        return [sizes_value([result] if node.attrs.get("keepdims", 1) else result, first.dtype)]
    if node.op not in _MOVES:
        return None
    moved = len(inputs) if node.op == "Concat" else 1  # their elements are numbered, and the numbers are moved
    table = np.concatenate([x.ravel() for x in arrays[:moved]])
    numbers = np.split(np.arange(len(table)), np.cumsum([x.size for x in arrays[:moved]]))
    numbered = [Known(part.reshape(x.shape)) for part, x in zip(numbers, arrays[:moved])]
    results = fold(node, [*numbered, *inputs[moved:]], opset, True)
    return results and [sizes_value(table[np.asarray(x)], first.dtype) for x in results]


def dims_of(origins: Origins, value: Any, site: str, opset: int) -> list[Dim]:
    """The numbers in an input that decides a shape."""
    if isinstance(value, Padded):
        raise DependsOnData(
            "even the rank of its result depends on the data", "Cut the model here, and finish on the host."
        )
    if isinstance(value, Known):
        return value.array.ravel().tolist()
    return list(_items(_as_sizes(origins, site, opset, _DEEPEST, value)).flat)


def _as_sizes(origins: Origins, site: str, opset: int, depth: int, value: Any) -> Any:
    """A tensor of the graph as sizes, with the limits that follow from how it was computed."""
    if not isinstance(value, bF.Tensor) or (depth < _DEEPEST and not _is_small_and_whole(value)):
        return value
    if ("sizes", value.ir) not in origins.notes:
        origin, found = origins.of(value), None
        if origin and depth and len(origin.node.outputs) == 1 and origin.inputs and origin.inputs[0] is not None:
            inputs = list(map(functools.partial(_as_sizes, origins, site, opset, depth - 1), origin.inputs))
            found = compute(origin.node, inputs, opset)
        if found is None:
            low, high = _limits(origins, value, origin)
            tensor = functools.partial(_element, value)
            items = [sizes.Size(low, high, functools.partial(tensor, n), site=site) for n in range(value.size)]
            found = [sizes_value(np.reshape(np.array(items, object), value.shape), value.info.dtype)]
        origins.notes["sizes", value.ir] = found[0]
    return origins.notes["sizes", value.ir]


def _element(x: bF.Tensor, index: int) -> bF.Tensor:
    return bF.cast(x.reshape([-1])[index], "int32")


def _limits(origins: Origins, value: Any, origin: Origin | None) -> tuple[int, int]:
    if value.dtype == bool:
        return 0, 1
    if origin is None or origin.node.op not in ("Cast", "ReduceSum", "ArgMax", "ArgMin"):
        return -MOST, MOST
    given = origin.inputs[0]
    if origin.node.op == "Cast":
        return _limits(origins, given, origins.of(given))
    count = max(as_padded(given).tensor.size // value.size, 1) if isinstance(value, bF.Tensor) else MOST
    if origin.node.op != "ReduceSum":
        return 0, count
    low, high = _limits(origins, given, origins.of(given))
    return max(low * count, -MOST), min(high * count, MOST)
