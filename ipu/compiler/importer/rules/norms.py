"""Normalisations. Those that PopLibs has in one call go to it."""

import math
from typing import Optional, Tuple

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.builder.tensor import emit
from ipu.compiler.importer.registry import Context, choose, lowering
from ipu.ir.inference import normalize_axis


@lowering("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tuple[Tensor, ...]:
    y = x if spatial and x.ndim > 1 else bF.reshape(x, [len(x), -1])
    running: Tuple[Tensor, ...] = ()
    if training_mode:
        others = [0, *range(2, y.ndim)]
        stored, (mean, variance) = (mean, variance), (f(bF.cast(y, mean.dtype), others) for f in (bF.mean, bF.var))
        running = tuple(old * momentum + new * (1 - momentum) for old, new in zip(stored, (mean, variance)))
    statistics = (bF.cast(bF.flatten(values), x.dtype) for values in (scale, bias, mean, variance))
    return bF.batch_norm(y, *statistics, epsilon=epsilon).reshape(x.shape), *running


@lowering("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return emit("InstanceNormalization", x, scale, bias, epsilon=epsilon)


@lowering("GroupNormalization")
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    # Opset 18 has one scale and bias for each group, and 21 for each channel.
    scale, bias = (bF.broadcast_to(v[:, None], [len(v), x.shape[1] // len(v)]).flatten() for v in (scale, bias))
    return bF.group_norm(x, num_groups, scale, bias, epsilon=epsilon)


@lowering("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Optional[Tensor] = None,
    *,
    context: Context,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tuple[Tensor, ...]:
    axis = normalize_axis(axis, x.ndim)
    rows, tail = bF.flatten(x, axis), x.shape[axis:]
    if all(v is None or (v.size == math.prod(tail) and v.shape[-len(tail) :] == tail) for v in (scale, bias)):
        y = bF.layer_norm(rows, scale.flatten(), None if bias is None else bias.flatten(), epsilon=epsilon)
        y = y.reshape(x.shape)
    else:
        y = bF.layer_norm(rows, epsilon=epsilon).reshape(x.shape) * scale
        y = y if bias is None else y + bias
    if context.outputs == 1:
        return (y,)
    wide, axes = bF.cast(x), range(axis, x.ndim)
    return y, bF.mean(wide, axes, keepdims=True), bF.rsqrt(bF.var(wide, axes, keepdims=True) + epsilon)


@lowering("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return bF.cast(bF.rms_norm(bF.flatten(x, axis), epsilon=epsilon).reshape(x.shape), scale.dtype) * scale


@lowering("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    wide = bF.cast(x)
    power, root = choose("p", p, {1: (bF.abs, lambda total: total), 2: (bF.square, bF.sqrt)})
    norm = root(bF.sum(power(wide), axis, keepdims=True))
    return bF.cast(wide / bF.where(norm == 0, 1, norm), x.dtype)


@lowering("LRN")
def local_response(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    before, after = (min(reach, x.shape[1]) for reach in ((size - 1) // 2, size // 2))
    widths = [(0, 0), (before, after), *[(0, 0)] * (x.ndim - 2)]
    squares = bF.pad(bF.square(bF.cast(x)), widths)
    near = bF.stack([squares[:, first : first + x.shape[1]] for first in range(before + after + 1)])
    return bF.cast(bF.cast(x) * bF.pow(bF.sum(near, 0) * (alpha / size) + bias, -beta), x.dtype)
