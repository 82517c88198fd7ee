"""Matrix products."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ipu.builder.autodiff.walk import sum_to_shape
from ipu.builder.ops.shapes import reshape, swapaxes, unsqueeze
from ipu.builder.records import costs, divisions, ranges
from ipu.builder.records.common import by_onnx, common_dtype
from ipu.builder.records.kernels import longs
from ipu.builder.records.simulation import LARGE_BYTES, Translator, carrier, unchanged
from ipu.builder.tensor import Tensor
from ipu.ir.dtypes import Info
from ipu.ir.graph import Node
from ipu.ir.inference import broadcast_shapes, require
from ipu.ir.record import define

_PANEL = 16  # columns; the width in which ONNX Runtime's kernels read a matrix
_BLOCK_BYTES = 2**19  # of rows that stay in a core's cache while all panels pass
_FEW_ROWS = 48


def _matmul_shape(node: Node, a: Info, b: Info) -> list[Info]:
    require(bool(a.shape and b.shape), "needs at least one dimension on each side")
    inner = b.shape[-2:][0]
    require(a.shape[-1] == inner, f"the inner sizes {a.shape[-1]} and {inner} differ")
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    return [Info((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns), common_dtype(a, b))]


def _matmul_gradient(node: Node, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    right = unsqueeze(b, -1) if b.ndim == 1 else b
    if right.ndim == 2:  # one product over all the rows, instead of one for each batch and then a sum
        left, dy = reshape(a, [-1, a.shape[-1]]), reshape(dy, [-1, right.shape[1]])
    else:
        left, dy = (unsqueeze(a, 0), unsqueeze(dy, -2)) if a.ndim == 1 else (a, dy)
    da = sum_to_shape(dy @ swapaxes(right, -1, -2), left.shape)
    db = sum_to_shape(swapaxes(left, -1, -2) @ dy, right.shape)
    return reshape(da, a.shape), reshape(db, b.shape)


def _gemm_gradient(node: Node, dy: Tensor, y: Tensor, a: Tensor, b: Tensor, c: Tensor | None = None) -> Any:
    turn_a, turn_b = node.attrs.get("transA", 0), node.attrs.get("transB", 0)
    scaled = dy * node.attrs.get("alpha", 1.0)
    da, db = scaled @ (b if turn_b else b.T), (a if turn_a else a.T) @ scaled
    return da.T if turn_a else da, db.T if turn_b else db, dy * node.attrs.get("beta", 1.0)


def _as_panels(matrix: np.ndarray) -> np.ndarray:
    """[K, N] as [N / _PANEL, K, _PANEL]."""
    missing = -matrix.shape[1] % _PANEL
    whole = np.pad(matrix, [(0, 0), (0, missing)]) if missing else matrix
    return whole.reshape(len(matrix), -1, _PANEL).swapaxes(0, 1)


def _matmul(t: Translator, node: Node, a: str, b: str) -> str:
    """ONNX Runtime would pack a copy of a weight for each program. In panels, one copy serves all, and as fast."""
    if not t.info(node).size or not t.info(node, 1).size:  # its kernel would leave the result unwritten
        return t("Expand", np.zeros((), carrier(t.result(node).dtype)), longs(t.result(node).shape))
    if not t.is_large(node, 1) or len(t.info(node, 1).shape) != 2:
        return t("MatMul", t.shared(node, 0), t.shared(node, 1))
    (inner, columns), rows = t.info(node, 1).shape, math.prod(t.info(node).shape[:-1])
    most = max(_BLOCK_BYTES // (4 * inner), 128)
    block = next((size for size in range(min(most, rows), 31, -1) if rows % size == 0), max(rows, 1))
    y = t("MatMul", t.reshape(a, [rows // block, 1, block, inner]), t.shared(node, 1, _as_panels))
    y = t.reshape(t("Transpose", y, perm=[0, 2, 1, 3]), [rows, columns + -columns % _PANEL])
    if columns % _PANEL:
        y = t("Slice", y, longs([0]), longs([columns]), longs([1]))
    return t.reshape(y, t.result(node).shape)


def _gemm(t: Translator, node: Node, a: str, b: str, *c: str) -> Any:
    """ONNX Runtime repacks its right operand in each run, which for a few rows takes longer than the product."""
    is_plain = not c and not node.attrs.get("transA") and node.attrs.get("transB")
    if not (is_plain and t.info(node, 1).nbytes >= LARGE_BYTES and 1 < t.result(node).shape[0] <= _FEW_ROWS):
        return unchanged(t, node, a, b, *c)
    return t("Transpose", t("Gemm", b, a, **node.own_attrs), perm=[1, 0])


def _flops(node: Node) -> int:
    return 2 * node.outputs[0].info.size * node.inputs[0].info.shape[0 if node.attrs.get("transA") else -1]


_PRODUCT: dict[str, Any] = {
    "cost": costs.product,
    "has_proportion": True,
    "range": lambda node, inputs: ranges.layer(node, inputs, _flops(node)),
    "rounds": True,
}
define(
    "",
    "MatMul",
    shape=_matmul_shape,
    gradient=_matmul_gradient,
    simulate=_matmul,
    has_partials=True,
    serial=True,
    divisions=divisions.matmul,
    **_PRODUCT,
)
define(
    "",
    "Gemm",
    shape=by_onnx,
    gradient=_gemm_gradient,
    simulate=_gemm,
    floats_only=True,
    divisions=divisions.gemm,
    **_PRODUCT,
)
