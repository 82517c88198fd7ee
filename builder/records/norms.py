"""Normalisations."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ipu.builder.autodiff.walk import no_gradient, through
from ipu.builder.ops import elementwise as F
from ipu.builder.ops import reductions
from ipu.builder.ops.creation import assign
from ipu.builder.ops.shapes import pad, reshape
from ipu.builder.opsets import method
from ipu.builder.records import costs, ranges
from ipu.builder.records.common import axes_from, by_onnx, common_dtype
from ipu.builder.records.kernels import Operand, floats
from ipu.builder.records.simulation import Translator, unchanged
from ipu.builder.tensor import Tensor, emit_many
from ipu.ir.dtypes import Info
from ipu.ir.graph import GRAPHCORE, Node
from ipu.ir.inference import require
from ipu.ir.record import Cost, define


def _like(gradients: list[Tensor], tensors: list[Tensor]) -> list[Tensor]:
    return [F.cast(reshape(gradient, x.shape), x.dtype) for gradient, x in zip(gradients, tensors)]


def _group_shape(node: Node, x: Info, scale: Info, bias: Info) -> list[Info]:
    groups = node.attrs["num_groups"]
    require(scale.shape == bias.shape == x.shape[1:2] != (), "needs a scale and a bias for each channel")
    require(groups > 0 and x.shape[1] % groups == 0, f"the channels do not divide into {groups} groups")
    statistic = Info((x.shape[0] * groups,), common_dtype(x, scale, bias))
    return [x, statistic, statistic]


def _group_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor, scale: Tensor, bias: Tensor) -> Any:
    batch, channels = x.shape[:2]
    groups = node.attrs.get("num_groups", channels)
    shape = [batch, groups, channels // groups, -1]
    wide, dy = (reshape(F.cast(tensor, "float32"), shape) for tensor in (x, dy))
    centred = wide - reductions.mean(wide, [2, 3], keepdims=True)
    inverse_std = F.rsqrt(reductions.mean(centred * centred, [2, 3], keepdims=True) + node.attrs.get("epsilon", 1e-5))
    # Summing over space first leaves small tensors, from which all three gradients follow.
    dscale, dbias = reductions.sum(dy * centred, 3, keepdims=True) * inverse_std, reductions.sum(dy, 3, keepdims=True)
    gain = reshape(F.cast(scale, "float32"), [groups, -1, 1]) * inverse_std
    tilt, shift = (
        reductions.sum(part * gain, 2, keepdims=True) / (x.size // (batch * groups)) for part in (dscale, dbias)
    )
    dx = dy * gain - centred * (tilt * inverse_std) - shift
    return _like([dx, reductions.sum(dscale, 0), reductions.sum(dbias, 0)], [x, scale, bias])


def _rows_normalised(t: Translator, x: str, affine: Sequence[Operand], outputs: int, epsilon: float) -> list[str]:
    """The rows are centred first: ONNX Runtime's variance is a difference of squares, which a large mean cancels."""
    mean = t("ReduceMean", x, axes=[1])
    y, *statistics = t.many("LayerNormalization", [t("Sub", x, mean), *affine], outputs, epsilon=epsilon)
    return [y, mean, statistics[1]] if statistics else [y]


def _group_norm(t: Translator, node: Node, x: str, scale: str, bias: str) -> list[str]:
    shape, groups, epsilon = t.info(node).shape, node.attrs["num_groups"], node.attrs.get("epsilon", 1e-5)
    samples, channels = shape[:2]
    outputs = 1 if not any(map(t.is_used, node.outputs[1:])) else 3
    if groups == 1 and len(shape) == 2:
        y, *statistics = _rows_normalised(t, x, [scale, bias], outputs, epsilon)
    else:
        strided = t.options.groupNormStridedChannelGrouping  # channel c is in group c % groups
        if strided:
            x = t("Transpose", t.reshape(x, [samples, channels // groups, groups, -1]), perm=[0, 2, 1, 3])
        ones = np.ones(t.info(node).size // (samples * groups), np.float32)
        y, *statistics = _rows_normalised(t, t.reshape(x, [-1, ones.size]), [ones], outputs, epsilon)
        if strided:
            y = t("Transpose", t.reshape(y, [samples, groups, channels // groups, -1]), perm=[0, 2, 1, 3])
        per_channel = [channels] + [1] * (len(shape) - 2)
        y = t("Add", t("Mul", t.reshape(y, shape), t.reshape(scale, per_channel)), t.reshape(bias, per_channel))
    return [y, *(t.reshape(statistic, [-1]) for statistic in statistics)]


def _batch_shape(node: Node, x: Info, *statistics: Info) -> list[Info]:
    require(len(x.shape) >= 3, "needs at least three dimensions")
    if node.attrs.get("spatial", 1):
        require(all(s.shape == x.shape[1:2] for s in statistics), "needs one value for each channel")
    return [x, *statistics[2:], *statistics[2:]]


def _batch_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor, scale: Tensor, bias: Tensor, *running: Tensor) -> Any:
    if len(node.outputs) == 1:
        raise no_gradient(node, "its one-output form", "Give it five outputs, or use bF.batch_norm")
    shape = [x.shape[0], scale.size, -1]
    wide, dy = (reshape(F.cast(tensor, "float32"), shape) for tensor in (x, dy))
    count = x.size // scale.size

    def total(values: Tensor) -> Tensor:
        return reductions.sum(reductions.sum(values, 2, keepdims=True), 0, keepdims=True)

    centred = wide - total(wide) / count
    inverse_std = F.rsqrt(total(centred * centred) / count + node.attrs.get("epsilon", 1e-5))
    dscale, dbias = total(dy * centred) * inverse_std, total(dy)
    gain = reshape(F.cast(scale, "float32"), [-1, 1]) * inverse_std
    dx = (dy - centred * (dscale * inverse_std / count) - dbias / count) * gain
    return _like([dx, dscale, dbias], [x, scale, bias])


def _batch_norm(t: Translator, node: Node, x: str, scale: str, bias: str, *running: str) -> list[str]:
    info, epsilon, momentum = t.info(node), node.attrs.get("epsilon", 1e-5), node.attrs.get("momentum", 0.9)
    channels = t.info(node, 1)
    if not info.size:
        return [x, *running, *running]
    x, scale, bias = t.reshape(x, [info.shape[0], channels.size, -1]), t.reshape(scale, [-1]), t.reshape(bias, [-1])
    if len(node.outputs) == 1:
        batch = [t.reshape(statistic, [-1]) for statistic in running]
    else:
        mean = _channel_mean(t, x)
        centred = t("Sub", x, t.reshape(mean, [-1, 1]))
        batch = [mean, _channel_mean(t, t("Mul", centred, centred))]
    y = t.reshape(t("BatchNormalization", x, scale, bias, *batch, epsilon=epsilon), info.shape)
    if len(node.outputs) == 1:
        return [y]
    if node.domain:  # whatever its unbiased_variance attribute says
        count = info.size // channels.size
        batch[1] = t("Mul", batch[1], floats(count / max(count - 1, 1)))
    batch = [t.reshape(statistic, channels.shape) for statistic in batch]
    kept, added = floats(momentum), floats(1 - momentum)
    return [y, *(t("Add", t("Mul", old, kept), t("Mul", new, added)) for old, new in zip(running, batch)), *batch]


def _channel_mean(t: Translator, x: str) -> str:
    return t("ReduceMean", t("ReduceMean", x, axes=[2], keepdims=0), axes=[0], keepdims=0)


def _statistics(node: Node) -> tuple[int, ...]:
    return (3, 4) if len(node.outputs) > 1 else ()


def _batch_cost(node: Node) -> Cost:
    if _statistics(node):
        return costs.normalising(lambda node: node.inputs[1].info.size, 2)(node)
    return costs.elementwise(2)(node)


def _group_count(node: Node) -> int:
    batch, channels = node.inputs[0].info.shape[:2]
    return batch * node.attrs.get("num_groups", channels)


def _storing(node: Node, draw: Any, *inputs: Tensor) -> list[Tensor] | None:
    """With five outputs it stores its running statistics."""
    if not _statistics(node):
        return None
    results = emit_many(node.op, inputs, len(node.outputs), node.domain, **node.own_attrs)
    for old, new in zip(inputs[3:], results[1:3]):
        if old.ir.is_variable:
            assign(old, new)
    return results


_NORM: dict[str, Any] = {"range": ranges.norm, "floats_only": True, "rounds": True}
_GROUPS: dict[str, Any] = {**_NORM, "gradient": _group_gradient, "cost": costs.normalising(_group_count, 2)}
_BATCH: dict[str, Any] = {
    **_NORM,
    "shape": _batch_shape,
    "gradient": _batch_gradient,
    "cost": _batch_cost,
    "simulate": _batch_norm,
    "gradient_inputs": 3,
    "writes": _statistics,
    "in_training": _storing,
}
define("", "InstanceNormalization", shape=by_onnx, simulate=unchanged, along=lambda node: axes_from(node, 2), **_GROUPS)
define(
    GRAPHCORE,
    "GroupNormalization",
    shape=_group_shape,
    simulate=_group_norm,
    along=lambda node: axes_from(node, 1),
    methods={"groupnormalization": method("num_groups", outputs=3, epsilon=1e-5)},
    **_GROUPS,
)
define("", "BatchNormalization", **_BATCH)
define(
    GRAPHCORE,
    "BatchNormalization",
    methods={"batchnormalization": method("num_outputs", epsilon=1e-5, momentum=0.9)},
    **_BATCH,
)


def _lrn_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> list[Tensor | None]:
    size, get = node.attrs["size"], node.attrs.get

    def normalised(x: Tensor) -> list[Tensor]:
        squares = pad(x * x, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
        near = sum(squares[:, first : first + x.shape[1]] for first in range(size))
        return [x * (near * (get("alpha", 1e-4) / size) + get("bias", 1.0)) ** -get("beta", 0.75)]

    return through(normalised, [dy], x)


def _lrn(t: Translator, node: Node, x: str) -> str:
    """ONNX Runtime's takes only odd sizes and four dimensions."""
    shape, attrs = t.info(node).shape, {"alpha": 1e-4, "beta": 0.75, "bias": 1.0, **node.attrs}
    size = attrs["size"]
    squares = t.reshape(t("Mul", x, x), [shape[0], 1, shape[1], -1])
    weights = np.full((1, 1, size, 1), attrs["alpha"] / size, np.float32)
    scale = t("Conv", squares, weights, floats([attrs["bias"]]), pads=[(size - 1) // 2, 0, size // 2, 0])
    return t("Mul", x, t("Pow", t.reshape(scale, shape), floats(-attrs["beta"])))


define(
    "",
    "LRN",
    shape=by_onnx,
    gradient=_lrn_gradient,
    cost=costs.exchanging(),
    range=ranges.unknown,
    simulate=_lrn,
    along=lambda node: [1],
    floats_only=True,
)
