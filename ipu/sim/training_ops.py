"""The ops that training adds, in the forms that run fastest on a CPU. Importing this registers them."""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np

from ipu import builder as bF
from ipu.builder.autodiff.spatial import Window
from ipu.builder.inference import scatter_index_shape
from ipu.builder.ir import GRAPHCORE, Model, Node
from ipu.sim.errors import poplar_application_runtime_error
from ipu.sim.translate import Translator, carrier, floats, longs, rule, unsigned

_MANY_ELEMENTS = 2**16
_SMALL_MAP = 64
_LONG_ROW = 16  # shorter rows are slower to gather than to convolve


@rule("ScatterReduce", GRAPHCORE)
def _scatter_reduce(t: Translator, node: Node, values: str, indices: str, *initial: str) -> str:
    reduction = node.attrs.get("reduction", "sum").lower().replace("sum", "add")
    (shape, dtype), axis = t.info(node), node.attrs.get("axis", -1)
    places = scatter_index_shape(node, t.info(node), t.info(node, 1))
    indices = t.reshape(unsigned(t, node, 1, indices), places)
    if places != shape and node.attrs.get("enable_index_broadcast", 1):
        indices = t("Expand", indices, longs(shape))
    elif places != shape:
        values = t("Slice", values, longs([0] * len(shape)), longs(places))
    if initial:
        return t("ScatterElements", initial[0], indices, values, axis=axis, reduction=reduction)
    start = t("Expand", np.full(1, reduction == "mul", carrier(dtype)), longs(t.result(node).shape))
    if reduction in ("max", "min"):  # a place that gets no value is 0, and any other starts from one of its own
        start = t("ScatterElements", start, indices, values, axis=axis)
    return t("ScatterElements", start, indices, values, axis=axis, reduction=reduction)


class RowSums:
    """A large ScatterReduce of whole rows, as a sparse matrix product.

    ONNX Runtime's ScatterElements goes element by element, and its ScatterND races on a repeated index.
    """

    def __init__(self, node: Node, model: Model) -> None:
        self.node, self.inputs, self.outputs = node, node.inputs, node.outputs
        self._result = model.info[node.outputs[0]]

    @staticmethod
    def suits(node: Node, model: Model) -> bool:
        if node.op != "ScatterReduce" or len(node.inputs) != 2:
            return False
        values, indices = (model.info[name] for name in node.inputs)
        plain = [node.attrs.get(key) for key in ("axis", "reduction", "group_size")] == [0, "sum", 1]
        return plain and values.dtype.kind == "f" and values.size >= _MANY_ELEMENTS and indices.size == values.shape[0]

    def run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        from scipy.sparse import csc_matrix

        (shape, dtype), rows = self._result, inputs[1].reshape(-1)
        if not 0 <= rows.min() <= rows.max() < shape[0]:
            raise poplar_application_runtime_error(f"{self.node} was given an index outside 0 to {shape[0] - 1}")
        picks = csc_matrix((np.ones(len(rows), np.float32), rows, np.arange(len(rows) + 1)), (shape[0], len(rows)))
        sums = picks @ inputs[0].reshape(len(rows), -1).astype(np.float32, copy=False)
        return [sums.reshape(shape).astype(dtype, copy=False)]


def convolve_small_maps_by_products(model: Model) -> None:
    """Rewrite, in place, each convolution with few outputs a channel as a gather and one matrix product.

    ONNX Runtime would read all the weights again for each sample, in the forward pass and in both gradients.
    """
    nodes, model.nodes = model.nodes, []
    with bF.Graph(model):
        for node in nodes:
            plain = node.op == "Conv" and node.attrs.get("group", 1) == 1 and node.inputs[1] not in model.constants
            if plain and math.prod(model.info[node.outputs[0]].shape[2:]) <= _SMALL_MAP:
                y = _as_product(node, *map(bF.Tensor, (node.outputs[0], *filter(None, node.inputs))))
                node = Node("Identity", [y.name], node.outputs, name=node.name)
            model.nodes.append(node)


def _as_product(node: Node, y: bF.Tensor, x: bF.Tensor, weight: bF.Tensor, bias: bF.Tensor | None = None) -> bF.Tensor:
    window = Window.of(node, x, y, weight.shape[2:])
    padded = bF.pad(bF.moveaxis(x, 0, -1), [(0, 0), *window.padding.tolist(), (0, 0)])
    positions, _ = window._replace(wide=np.array(padded.shape[1:-1]), before=0 * window.before).positions()
    patches = bF.gather(bF.flatten(padded, 1, -2), positions.T, 1)  # [channels, taps, outputs, batch]
    product = bF.flatten(weight, 1) @ patches.reshape(math.prod(weight.shape[1:]), -1)
    return bF.moveaxis((product if bias is None else product + bias[:, None]).reshape(*y.shape[1:], -1), -1, 0)


@rule("Conv")
def _conv(t: Translator, node: Node, x: str, kernel: str, *bias: str) -> str:
    """A weight's gradient has a kernel larger than its result. As one matrix product it takes half the time."""
    image, weights, result = t.info(node), t.info(node, 1), t.result(node)
    taps, outputs = math.prod(weights.shape[2:]), math.prod(result.shape[2:])
    fixed = node.inputs[1] in t.model.constants
    if fixed or bias or node.attrs.get("group", 1) > 1 or taps <= outputs or image.shape[0] < _LONG_ROW:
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


@rule("BatchNormalization")
@rule("BatchNormalization", GRAPHCORE)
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
