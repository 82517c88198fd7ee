"""Matrix products, attention and norms."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.builder.tensor import emit_many
from ipu.compiler.importer.aten.randomness import dropout
from ipu.compiler.importer.aten.registry import array_of, aten, wide
from ipu.compiler.importer.rules import linear as onnx
from ipu.ir.graph import GRAPHCORE

aten("matmul mm.default bmm.default mv dot vdot")(onnx.matmul)


@aten("einsum")
def einsum(equation: str, operands: Sequence[Tensor], *, path: Any) -> Tensor:
    return onnx.einsum(*operands, equation=equation)


@aten("linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = onnx.matmul(x, weight.T)
    return y if bias is None else y + bias


@aten("addmm.default baddbmm.default")
def addmm(start: Tensor, a: Tensor, b: Tensor, *, beta: float, alpha: float) -> Tensor:
    if a.dtype.kind != "f":
        return (a @ b) * int(alpha) + start * int(beta)
    return onnx.gemm(a, b, start, alpha=float(alpha), beta=float(beta))


@aten("addbmm.default")
def addbmm(start: Tensor, a: Tensor, b: Tensor, *, beta: float, alpha: float) -> Tensor:
    return addmm(start, bF.swapaxes(a, 0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@aten("bilinear")
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = onnx.einsum(a, weight, b, equation="...i,oij,...j->...o")
    return y if bias is None else y + bias


@aten("_grouped_mm transformers::grouped_mm_fallback")
def grouped_products(x: Tensor, weights: Tensor, ends: Tensor | None, bias: Any = None, dtype: Any = None) -> Tensor:
    """Runs of rows, each times its own expert's matrix. Every expert takes every row, and one result is kept."""
    y = x @ weights if bias is None else x @ weights + bias[:, None]
    if ends is None:
        return y
    if (x.ndim, weights.ndim) != (2, 3):
        raise ValueError("only rows can be grouped, with a matrix for each group")
    experts = bF.sum(bF.arange(len(x))[:, None] >= ends, 1, keepdims=True)
    return bF.where(experts < len(weights), bF.take_along_axis(y, bF.minimum(experts, len(weights) - 1)[None], 0)[0], 0)


@aten("scaled_dot_product_attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    ratio: float,
    causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool = False,
    training: bool,
) -> Tensor:
    if enable_gqa:
        key, value = (_repeat_heads(x, query.shape[-3]) for x in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ bF.swapaxes(key, -1, -2)
    if causal:
        mask = bF.constant(np.tri(*scores.shape[-2:], dtype=bool))
    bias, blind = (None, None) if mask is None else _bias(mask, scores.info.dtype)
    weights = dropout(bF.softmax(scores if bias is None else scores + bias), ratio, True, training=training)
    return weights @ value if blind is None else bF.where(blind, 0, weights @ value)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    shape = [*x.shape[:-2], heads // x.shape[-3], *x.shape[-2:]]
    return bF.broadcast_to(bF.unsqueeze(x, -3), shape).flatten(-4, -3)


def _bias(mask: Tensor, dtype: np.dtype) -> tuple[Tensor | None, Tensor | None]:
    """What is added to the scores, and the queries that may see no key. torch gives those zeros."""
    known = array_of(mask)
    if known is not None and known.dtype == bool and known.all():
        return None, None
    bias = bF.where(mask, bF.constant(0, dtype), -math.inf) if mask.dtype == bool else bF.cast(mask, dtype)
    if known is not None and (known if known.dtype == bool else known > -math.inf).any(-1).all():
        return bias, None
    blind = bF.all(bias == -math.inf, -1, keepdims=True)
    return bF.where(blind, 0, bias), blind


def _affine(x: Tensor, *values: Tensor | None) -> list[Any]:
    return [None if value is None else bF.cast(value, x.dtype).reshape([-1]) for value in values]


@aten("layer_norm")
def layer_norm(x: Tensor, shape: Sequence[int], scale: Any, bias: Any, epsilon: float, cudnn: bool) -> Tensor:
    return bF.layer_norm(bF.flatten(x, -len(shape)), *_affine(x, scale, bias), epsilon=epsilon)


@aten("group_norm")
def group_norm(x: Tensor, groups: int, scale: Any, bias: Any, epsilon: float, cudnn: bool) -> Tensor:
    return bF.group_norm(x, groups, *_affine(x, scale, bias), epsilon=epsilon)


@aten("rms_norm")
def rms_norm(x: Tensor, shape: Sequence[int], scale: Tensor | None, epsilon: float | None) -> Tensor:
    epsilon = float(np.finfo(np.float32).eps) if epsilon is None else epsilon
    return bF.rms_norm(bF.flatten(x, -len(shape)), *_affine(x, scale), epsilon=epsilon)


@aten("_native_batch_norm_legit_no_training")
def stored_norm(
    x: Tensor, scale: Any, bias: Any, mean: Tensor, variance: Tensor, momentum: float, epsilon: float
) -> Any:
    scale, bias = (np.full(mean.shape, n, "f") if v is None else wide(v) for n, v in ((1, scale), (0, bias)))
    return bF.batch_norm(wide(x), scale, bias, wide(mean), wide(variance), epsilon=epsilon)


@aten("_native_batch_norm_legit.no_stats")
def batch_norm(x: Tensor, scale: Any, bias: Any, trains: bool, momentum: float, epsilon: float) -> list[Tensor]:
    """A group norm of one sample that holds the whole batch, with a group for each channel.

    PopLibs computes both alike. PopART's own op writes its running statistics itself, and only in a TrainingSession.
    """
    channels = x.shape[1]
    scale, bias = (bF.full([channels], n, x.dtype) if v is None else v for n, v in zip((1, 0), _affine(x, scale, bias)))
    inputs = [bF.swapaxes(x, 0, 1).reshape([1, channels, -1]), scale, bias]
    y, *statistics = emit_many("GroupNormalization", inputs, 3, GRAPHCORE, num_groups=channels, epsilon=float(epsilon))
    return [bF.swapaxes(y.reshape([channels, len(x), *x.shape[2:]]), 0, 1), *map(bF.detach, statistics)]


@aten("_native_batch_norm_legit_functional")
def running_norm(
    x: Tensor, scale: Any, bias: Any, mean: Tensor, variance: Tensor, trains: bool, momentum: Any, epsilon: float
) -> list[Any]:
    if not trains:
        return [stored_norm(x, scale, bias, mean, variance, momentum, epsilon), None, None, mean, variance]
    results, count = batch_norm(x, scale, bias, trains, momentum, epsilon), x.size // x.shape[1]
    spread = bF.relu(1 / bF.square(wide(results[2])) - epsilon) * (count / max(count - 1, 1))
    moved = (wide(old) + (wide(new) - wide(old)) * momentum for old, new in ((mean, results[1]), (variance, spread)))
    return [*results, *moved]


@aten("ipu::nms")
def nms(
    inputs: Sequence[Tensor],
    threshold: float,
    count: int,
    sigma: float,
    least: float | None,
    rotated: int | None = None,
) -> list[Tensor]:
    attributes: dict[str, Any] = {
        "threshold": threshold,
        "numDetections": count,
        "sigma": sigma,
        "scoreThreshold": least,
        "rotated": rotated,
    }
    return emit_many("Nms", inputs, 5, GRAPHCORE, **attributes)
