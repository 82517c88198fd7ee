"""Gradients of matrix products, softmax, norms and PopART's losses."""

from __future__ import annotations

from typing import Any

from ipu.builder.autodiff.elementwise import divide_by_count, indicator
from ipu.builder.autodiff.walk import gradient, no_gradient, sum_to_shape
from ipu.builder.ir import Node
from ipu.builder.ops import elementwise as F
from ipu.builder.ops.indexing import one_hot
from ipu.builder.ops.reductions import mean, sum
from ipu.builder.ops.shapes import broadcast_to, reshape, swapaxes, unsqueeze
from ipu.builder.tensor import Tensor


@gradient("MatMul")
def _matmul(node: Node, dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    right = unsqueeze(b, -1) if b.ndim == 1 else b
    if right.ndim == 2:  # one product over all the rows, instead of one for each batch and then a sum
        left, dy = reshape(a, [-1, a.shape[-1]]), reshape(dy, [-1, right.shape[1]])
    else:
        left, dy = (unsqueeze(a, 0), unsqueeze(dy, -2)) if a.ndim == 1 else (a, dy)
    da = sum_to_shape(dy @ swapaxes(right, -1, -2), left.shape)
    db = sum_to_shape(swapaxes(left, -1, -2) @ dy, right.shape)
    return reshape(da, a.shape), reshape(db, b.shape)


@gradient("Gemm")
def _gemm(node: Node, dy: Tensor, y: Tensor, a: Tensor, b: Tensor, c: Tensor | None = None) -> Any:
    turn_a, turn_b = node.attrs.get("transA", 0), node.attrs.get("transB", 0)
    scaled = dy * node.attrs.get("alpha", 1.0)
    da, db = scaled @ (b if turn_b else b.T), (a if turn_a else a.T) @ scaled
    return da.T if turn_a else da, db.T if turn_b else db, dy * node.attrs.get("beta", 1.0)


@gradient("Softmax LogSoftmax")
def _softmax(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    axes = range(node.attrs.get("axis", 1) % x.ndim, x.ndim)
    if node.op == "Softmax":
        return y * (dy - sum(dy * y, axes, keepdims=True))
    return dy - F.exp(y) * sum(dy, axes, keepdims=True)


@gradient("GroupNormalization InstanceNormalization")
def _group_norm(node: Node, dy: Tensor, y: Tensor, x: Tensor, scale: Tensor, bias: Tensor) -> Any:
    batch, channels = x.shape[:2]
    groups = node.attrs.get("num_groups", channels)
    shape = [batch, groups, channels // groups, -1]
    wide, dy = (reshape(F.cast(tensor, "float32"), shape) for tensor in (x, dy))
    centred = wide - mean(wide, [2, 3], keepdims=True)
    inverse_std = F.rsqrt(mean(centred * centred, [2, 3], keepdims=True) + node.attrs.get("epsilon", 1e-5))
    # Summing over space first leaves small tensors, from which all three gradients follow.
    dscale, dbias = sum(dy * centred, 3, keepdims=True) * inverse_std, sum(dy, 3, keepdims=True)
    gain = reshape(F.cast(scale, "float32"), [groups, -1, 1]) * inverse_std
    tilt, shift = (sum(part * gain, 2, keepdims=True) / (x.size // (batch * groups)) for part in (dscale, dbias))
    dx = dy * gain - centred * (tilt * inverse_std) - shift
    return _like([dx, sum(dscale, 0), sum(dbias, 0)], [x, scale, bias])


@gradient("BatchNormalization")
def _batch_norm(node: Node, dy: Tensor, y: Tensor, x: Tensor, scale: Tensor, bias: Tensor, *running: Tensor) -> Any:
    if len(node.outputs) == 1:
        raise no_gradient(node, "its one-output form", "Give it five outputs, or use bF.batch_norm")
    shape = [x.shape[0], scale.size, -1]
    wide, dy = (reshape(F.cast(tensor, "float32"), shape) for tensor in (x, dy))
    count = x.size // scale.size

    def total(values: Tensor) -> Tensor:
        return sum(sum(values, 2, keepdims=True), 0, keepdims=True)

    centred = wide - total(wide) / count
    inverse_std = F.rsqrt(total(centred * centred) / count + node.attrs.get("epsilon", 1e-5))
    dscale, dbias = total(dy * centred) * inverse_std, total(dy)
    gain = reshape(F.cast(scale, "float32"), [-1, 1]) * inverse_std
    dx = (dy - centred * (dscale * inverse_std / count) - dbias / count) * gain
    return _like([dx, dscale, dbias], [x, scale, bias])


def _like(gradients: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
    return [F.cast(reshape(gradient, x.shape), x.dtype) for gradient, x in zip(gradients, tensors)]


@gradient("IdentityLoss")
def _identity_loss(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return broadcast_to(divide_by_count(dy, x.size) if node.attrs["reduction"] == "Mean" else dy, x.shape)


@gradient("L1")
def _l1(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return _identity_loss(node, dy * node.attrs["lambda"], y, x) * F.sign(x)


@gradient("Nll")
def _nll(node: Node, dy: Tensor, y: Tensor, x: Tensor, labels: Tensor) -> Tensor:
    labels = F.cast(labels, "int32")
    picked = one_hot(labels, x.shape[-1], x.dtype)
    count: Any = labels.size
    if "ignoreIndex" in node.attrs:
        counted = labels != node.attrs["ignoreIndex"]
        picked, count = picked * unsqueeze(indicator(counted, x), -1), F.maximum(sum(F.cast(counted, "float32")), 1)
    dy = divide_by_count(dy, count) if node.attrs["reduction"] == "Mean" else dy
    dlog = picked * -unsqueeze(dy, -1)
    if node.attrs.get("inputIsLogProbability"):
        return dlog
    return dlog / F.maximum(x, 1e-7 if x.dtype == "float32" else 6.104e-5)
