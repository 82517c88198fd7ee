"""Matrix products, activations, norms and attention."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ipu.builder.graph import op
from ipu.builder.ops.elementwise import align, cast, maximum, rsqrt, square, where
from ipu.builder.ops.reductions import mean
from ipu.builder.ops.shapes import reshape, swapaxes
from ipu.builder.tensor import Tensor, as_tensor, emit, emit_many
from ipu.errors import ShapeError
from ipu.ir.dtypes import FLOAT32
from ipu.ir.graph import GRAPHCORE

# Added to masked attention scores. It is finite so that float16 holds it and a fully masked row is no NaN.
MASKED_SCORE = -30000.0


@op
def matmul(a: Any, b: Any) -> Tensor:
    a, b = align(a, b)
    if a.info.dtype.kind != "f":
        raise ShapeError("an IPU multiplies float32 or float16 matrices only, so cast first")
    return emit("MatMul", a, b)


@op
def linear(x: Tensor, weight: Any, bias: Any = None) -> Tensor:
    """`x @ weight + bias`, with `weight` shaped [inputs, outputs]."""
    y = matmul(x, weight)
    return y if bias is None else y + bias


@op
def relu(x: Tensor) -> Tensor:
    return emit("Relu", x) if x.info.dtype.kind == "f" else maximum(x, 0)


@op
def leaky_relu(x: Tensor, slope: float = 0.01) -> Tensor:
    return emit("LeakyRelu", x, alpha=float(slope))


@op
def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    # PopART takes two Elu that differ only in alpha for the same op (op/elu.cpp).
    y = emit("Elu", x)
    return y if alpha == 1 else where(x > 0, x, y * alpha)


@op
def sigmoid(x: Tensor) -> Tensor:
    return emit("Sigmoid", x)


@op
def silu(x: Tensor) -> Tensor:
    return emit("Swish", x, domain=GRAPHCORE)


@op
def softplus(x: Tensor) -> Tensor:
    return emit("Softplus", x)


@op
def gelu(x: Tensor, *, approximate: bool = False) -> Tensor:
    """The exact form, or with `approximate` the tanh form that GPT-2 uses."""
    return emit("Gelu" if approximate else "GeluErf", x, domain=GRAPHCORE)


def _over_last_axis(onnx_op: str, x: Tensor, axis: int) -> Tensor:
    # Opset 11 normalises over `axis` and every axis after it.
    return swapaxes(emit(onnx_op, swapaxes(x, axis, -1), axis=x.ndim - 1), axis, -1)


@op
def softmax(x: Tensor, axis: int = -1) -> Tensor:
    return _over_last_axis("Softmax", x, axis)


@op
def log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    return _over_last_axis("LogSoftmax", x, axis)


def _per_channel(x: Tensor, value: Any, default: float) -> Tensor:
    return as_tensor(np.full(x.shape[1], default) if value is None else value, x.dtype)


@op
def group_norm(x: Tensor, groups: int, scale: Any = None, bias: Any = None, *, epsilon: float = 1e-5) -> Tensor:
    """Normalise each group of neighbouring channels of `x` [N, C, ...], for each sample."""
    if x.ndim < 2:
        raise ShapeError("needs an input [N, C, ...]")
    inputs = [x, _per_channel(x, scale, 1), _per_channel(x, bias, 0)]
    return emit_many("GroupNormalization", inputs, 3, GRAPHCORE, num_groups=groups, epsilon=float(epsilon))[0]


@op
def layer_norm(x: Tensor, scale: Any = None, bias: Any = None, *, epsilon: float = 1e-5) -> Tensor:
    """Normalise over the last axis. It is one PopLibs call, which sums in float32 whatever the dtype."""
    if not x.ndim:
        raise ShapeError("needs at least one dimension")
    return reshape(group_norm(reshape(x, [-1, x.shape[-1]]), 1, scale, bias, epsilon=epsilon), x.shape)


@op
def rms_norm(x: Tensor, scale: Any = None, *, epsilon: float = 1e-6) -> Tensor:
    """Divide by the root mean square of the last axis, worked out in float32."""
    wide = cast(x, FLOAT32)
    y = cast(wide * rsqrt(mean(square(wide), -1, keepdims=True) + epsilon), x.dtype)
    return y if scale is None else y * scale


@op
def batch_norm(x: Tensor, scale: Any, bias: Any, mean: Any, variance: Any, *, epsilon: float = 1e-5) -> Tensor:
    """Normalise the channels of `x` [N, C, ...] by stored statistics.

    This is a multiply and an add, since PopART's one-output BatchNormalization has no gradient.
    """
    x, scale, bias, mean, variance = align(x, scale, bias, mean, variance)
    if x.ndim < 2 or any(values.shape != x.shape[1:2] for values in (scale, bias, mean, variance)):
        raise ShapeError("needs an input [N, C, ...] and four vectors of C values")
    factor = scale * rsqrt(variance + epsilon)
    shape = [-1] + [1] * (x.ndim - 2)
    return x * reshape(factor, shape) + reshape(bias - mean * factor, shape)


@op
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """softmax(query @ key.T * scale + mask) @ value, over the last two axes of [..., length, depth] inputs.

    A bool `mask` is true where a query may look; a float one is added to the scores. With `causal`, query i
    sees keys 0 to i. `scale` defaults to 1 / sqrt(depth).
    """
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise ShapeError("needs inputs shaped [..., length, depth]")
    scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
    scores = (query if scale == 1 else query * scale) @ swapaxes(key, -1, -2)
    bias = None if mask is None else as_tensor(mask)
    if bias is not None and bias.dtype == bool:
        bias = where(bias, as_tensor(0, scores.dtype), MASKED_SCORE)
    if causal:
        visible = as_tensor(np.arange(scores.shape[-1])) <= np.arange(scores.shape[-2])[:, None]
        bias = where(visible, as_tensor(0, scores.dtype) if bias is None else bias, MASKED_SCORE)
    return softmax(scores if bias is None else scores + cast(bias, scores.dtype)) @ value
