"""Pools."""

from __future__ import annotations

import math
from typing import Any, Iterator

import numpy as np

from ipu.builder.ops import reductions
from ipu.builder.ops.elementwise import cast
from ipu.builder.ops.indexing import gather
from ipu.builder.ops.shapes import reshape
from ipu.builder.records import careful, costs, ranges
from ipu.builder.records.common import by_onnx, divide_by_count, saves_nothing, scatter_sum
from ipu.builder.records.simulation import Translator, unchanged
from ipu.builder.records.windows import Window, widen
from ipu.builder.tensor import Tensor, as_tensor, emit
from ipu.ir.graph import Node
from ipu.ir.record import define


def _average_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    window = Window.of(node, x, y, node.attrs["kernel_shape"])
    shares = divide_by_count(dy, window.positions()[1].sum(1).reshape(y.shape[2:]))
    planes = reshape(shares, [-1, 1, *y.shape[2:]])
    return reshape(widen(planes, np.ones([1, 1, *window.kernel]), window, 1), x.shape)


def _max_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    """The first maximum of each window takes its gradient."""
    # Padding is read as the nearest element, which is in the same window and so changes no maximum.
    positions, _ = Window.of(node, x, y, node.attrs["kernel_shape"]).positions()
    planes = x.shape[0] * x.shape[1]
    winners = reductions.argmax(gather(reshape(x, [planes, -1]).T, positions), 1)  # [outputs, planes]
    rows = np.arange(0, positions.size, positions.shape[1])[:, None]
    sources = emit("Gather", as_tensor(positions.ravel()), cast(winners, "int32") + rows, axis=0)
    return reshape(scatter_sum(reshape(dy, [planes, -1]), sources.T, 1, math.prod(x.shape[2:])), x.shape)


def _max_pool(t: Translator, node: Node, x: str) -> list[str]:
    guard = None if node.outputs[1:] else careful.extreme(1)
    return t.many("MaxPool", [x], len(node.outputs), guard=guard, **node.own_attrs)


def _average_limits(node: Node, patterns: Any) -> Iterator[str]:
    if node.attrs.get("count_include_pad"):
        yield "count_include_pad is not supported; pad the input first"


def _max_limits(node: Node, patterns: Any) -> Iterator[str]:
    if set(node.attrs.get("dilations", [1])) != {1} or node.attrs.get("storage_order"):
        yield "dilations must be 1 and storage_order 0"


_POOL: dict[str, Any] = {
    "shape": by_onnx,
    "cost": costs.pool,
    "along": lambda node: [axis for axis, size in enumerate(node.attrs["kernel_shape"], 2) if size > 1],
    "range": ranges.same,
    "floats_only": True,
}
define(
    "",
    "AveragePool",
    gradient=_average_gradient,
    limits=_average_limits,
    simulate=unchanged,
    saves=saves_nothing,
    **_POOL,
)
define("", "MaxPool", gradient=_max_gradient, simulate=_max_pool, limits=_max_limits, exact=True, **_POOL)
