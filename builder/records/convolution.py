"""Convolutions."""

from __future__ import annotations

import math
from typing import Any, Iterator

import numpy as np

from ipu.builder.ops import reductions
from ipu.builder.ops.indexing import gather
from ipu.builder.ops.shapes import flatten, moveaxis, pad, reshape, swapaxes, transpose
from ipu.builder.ops.spatial import conv
from ipu.builder.records import costs, divisions, ranges
from ipu.builder.records.common import by_onnx, common_dtype, resize_edges
from ipu.builder.records.simulation import Translator
from ipu.builder.records.windows import Window, widen
from ipu.builder.tensor import Tensor
from ipu.ir.dtypes import Info
from ipu.ir.graph import Node
from ipu.ir.inference import require
from ipu.ir.record import define

_SMALL_MAP = 64
_LONG_ROW = 16  # shorter rows are slower to gather than to convolve


def _window_axes(node: Node) -> list[int]:
    return [axis for axis, size in enumerate(node.inputs[1].info.shape[2:], 2) if size > 1]


def _check(node: Node, x: Info, w: Info, channels: int) -> None:
    groups = node.attrs.get("group", 1)
    require(x.shape[1] == channels, f"the input has {x.shape[1]} channels and the weights expect {channels}")
    require(w.shape[0] % groups == 0, f"{w.shape[0]} channels do not divide into {groups} groups")


def _shape(node: Node, x: Info, w: Info, *bias: Info) -> list[Info]:
    require(len(x.shape) == len(w.shape) > 2, "needs an input [N, C, ...] and weights of the same rank")
    groups, dtype = node.attrs.get("group", 1), common_dtype(x, w, *bias)
    _check(node, x, w, w.shape[1] * groups if node.op == "Conv" else w.shape[0])
    if node.op == "Conv":
        shape = by_onnx(node, x, w, *bias)[0].shape
    else:
        shape = (x.shape[0], w.shape[1] * groups, *_transposed_pads(node, x, w)[1])
    require(min(shape[2:]) > 0, "the kernel is larger than the padded input")
    require(all(b.shape == shape[1:2] for b in bias), f"the bias must have {shape[1]} values")
    return [Info(shape, dtype)]


def _transposed_pads(node: Node, x: Info, w: Info) -> tuple[list[int], list[int]]:
    """The pads of a ConvTranspose, and the sizes of its result. Only a spatial `output_shape` overrides `pads`."""
    rank, attrs = len(x.shape) - 2, node.attrs
    strides, gaps = (np.array(attrs.get(key, 1)) for key in ("strides", "dilations"))
    full = (
        strides * np.subtract(x.shape[2:], 1) + gaps * np.subtract(w.shape[2:], 1) + 1 + attrs.get("output_padding", 0)
    )
    pads = np.reshape(attrs.get("pads", [0] * 2 * rank), (2, rank))
    if len(attrs.get("output_shape", ())) == rank:
        total = full - attrs["output_shape"]
        before = (total + (attrs.get("auto_pad") == "SAME_UPPER")) // 2
        pads = np.stack([before, total - before])
    return pads.ravel().tolist(), (full - pads.sum(0)).tolist()


def _weight_gradient(wide: Tensor, narrow: Tensor, window: Window, groups: int) -> Tensor:
    """A convolution that sums over the batch, with `narrow` as its kernel."""
    batch, channels, *space = wide.shape
    # A group's channels become the batch, and (group, sample) the channels.
    image = transpose(reshape(wide, [batch, groups, channels // groups, -1]), [2, 1, 0, 3])
    image = reshape(image, [channels // groups, groups * batch, *space])
    image = resize_edges(image, [(0, 0), (0, 0), *((0, min(after, 0)) for after in window.after)])
    options: Any = {"stride": window.dilations, "padding": window.padding, "dilation": window.strides, "groups": groups}
    return swapaxes(conv(image, swapaxes(narrow, 0, 1), **options), 0, 1)


def _bias_gradient(dy: Tensor) -> Tensor:
    return reductions.sum(reductions.sum(flatten(dy, 2), 2), 0)


def _conv_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    window, groups = Window.of(node, x, y, weight.shape[2:]), node.attrs.get("group", 1)
    return widen(dy, weight, window, groups), _weight_gradient(x, dy, window, groups), _bias_gradient(dy)


def _transpose_gradient(
    node: Node, dy: Tensor, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Any:
    window, groups = Window.of(node, y, x, weight.shape[2:]), node.attrs.get("group", 1)
    used = resize_edges(dy, [(0, 0), (0, 0), *((0, min(after, 0)) for after in window.after)])
    dx = conv(used, weight, stride=window.strides, padding=window.padding, dilation=window.dilations, groups=groups)
    return dx, _weight_gradient(dy, x, window, groups), _bias_gradient(dy)


def _conv(t: Translator, node: Node, x: str, kernel: str, *bias: str) -> str:
    """A weight's gradient has a kernel larger than its result. As one matrix product it takes half the time."""
    image, weights, result = t.info(node), t.info(node, 1), t.result(node)
    taps, outputs = math.prod(weights.shape[2:]), math.prod(result.shape[2:])
    if (
        node.inputs[1].is_constant
        or bias
        or node.attrs.get("group", 1) > 1
        or taps <= outputs
        or image.shape[0] < _LONG_ROW
    ):
        return t("Conv", x, kernel, *bias, **node.own_attrs)
    window = Window.of(node, image, result, weights.shape[2:])
    batch, channels, *space = image.shape
    positions, inside = window.positions()
    rows = positions.T + math.prod(space) * np.arange(channels)[:, None, None]  # [channels, taps, outputs]
    table = t.reshape(t("Transpose", x, perm=[*range(1, len(image.shape)), 0]), [-1, batch])
    if not inside.all():
        table = t("Concat", table, np.zeros((1, batch), np.float32), axis=0)
        rows = np.where(inside.T, rows, channels * math.prod(space))
    patches = t.reshape(t("Gather", table, rows.astype(np.int32)), [channels * taps, -1])
    product = t("MatMul", t.reshape(kernel, [weights.shape[0], -1]), patches)
    return t.reshape(t("Transpose", t.reshape(product, [-1, outputs, batch]), perm=[2, 0, 1]), result.shape)


def _conv_transpose(t: Translator, node: Node, *inputs: str) -> str:
    attrs = {key: value for key, value in node.own_attrs.items() if key not in ("auto_pad", "output_shape")}
    return t("ConvTranspose", *inputs, **{**attrs, "pads": _transposed_pads(node, t.info(node), t.info(node, 1))[0]})


def _as_product(node: Node, draw: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> list[Tensor] | None:
    """With few outputs a channel, the simulator trains on a gather and one matrix product.

    ONNX Runtime would read all the weights again for each sample, in the forward pass and in both gradients.
    """
    y = node.outputs[0].info
    if node.attrs.get("group", 1) > 1 or weight.ir.is_constant or math.prod(y.shape[2:]) > _SMALL_MAP:
        return None
    window = Window.of(node, x, y, weight.shape[2:])
    padded = pad(moveaxis(x, 0, -1), [(0, 0), *window.padding.tolist(), (0, 0)])
    positions, _ = window._replace(wide=np.array(padded.shape[1:-1]), before=0 * window.before).positions()
    patches = gather(flatten(padded, 1, -2), positions.T, 1)  # [channels, taps, outputs, batch]
    product = flatten(weight, 1) @ patches.reshape(math.prod(weight.shape[1:]), -1)
    return [moveaxis((product if bias is None else product + bias[:, None]).reshape(*y.shape[1:], -1), -1, 0)]


def _flops(node: Node) -> int:
    narrow = node.outputs[0] if node.op == "Conv" else node.inputs[0]
    return 2 * narrow.info.size * math.prod(node.inputs[1].info.shape[1:])


def _undilated(node: Node, patterns: Any) -> Iterator[str]:
    if set(node.attrs.get("dilations", [1])) != {1}:
        yield "dilations must be 1"


_FAMILY: dict[str, Any] = {
    "shape": _shape,
    "range": lambda node, inputs: ranges.layer(node, inputs, _flops(node)),
    "cost": costs.convolution,
    "divisions": divisions.convolution,
    "has_proportion": True,
    "floats_only": True,
    "rounds": True,
}
define(
    "",
    "Conv",
    along=_window_axes,
    gradient=_conv_gradient,
    simulate=_conv,
    in_training=_as_product,
    has_partials=True,
    **_FAMILY,
)
define(
    "",
    "ConvTranspose",
    along=_window_axes,
    gradient=_transpose_gradient,
    simulate=_conv_transpose,
    limits=_undilated,
    **_FAMILY,
)
