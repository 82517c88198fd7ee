"""PopART's losses."""

from __future__ import annotations

from typing import Any

import numpy as np

from ipu.builder.ops import elementwise as F
from ipu.builder.ops import reductions
from ipu.builder.ops.indexing import one_hot
from ipu.builder.ops.shapes import broadcast_to, unsqueeze
from ipu.builder.opsets import ReductionType, method
from ipu.builder.records import costs, ranges
from ipu.builder.records.common import divide_by_count, indicator
from ipu.builder.records.kernels import floats, longs
from ipu.builder.records.simulation import Translator
from ipu.builder.tensor import Tensor
from ipu.ir.dtypes import FLOAT16, FLOAT32, Info
from ipu.ir.graph import GRAPHCORE, Node
from ipu.ir.inference import require
from ipu.ir.record import define

OF_SOFTMAX = "__of_softmax"  # marks logarithms that stand for probabilities, and so have their floor


def _shape(node: Node, x: Info, *labels: Info) -> list[Info]:
    require(all(y.shape == x.shape[:-1] for y in labels), "needs a label for each row of probabilities")
    each = labels[0].shape if labels else x.shape
    return [Info(each if node.attrs["reduction"] == "None" else (), x.dtype)]


def _identity_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return broadcast_to(divide_by_count(dy, x.size) if node.attrs["reduction"] == "Mean" else dy, x.shape)


def _l1_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> Tensor:
    return _identity_gradient(node, dy * node.attrs["lambda"], y, x) * F.sign(x)


def _nll_gradient(node: Node, dy: Tensor, y: Tensor, x: Tensor, labels: Tensor) -> Tensor:
    labels = F.cast(labels, "int32")
    picked = one_hot(labels, x.shape[-1], x.dtype)
    count: Any = labels.size
    if "ignoreIndex" in node.attrs:
        counted = labels != node.attrs["ignoreIndex"]
        picked, count = (
            picked * unsqueeze(indicator(counted, x), -1),
            F.maximum(reductions.sum(F.cast(counted, "float32")), 1),
        )
    dy = divide_by_count(dy, count) if node.attrs["reduction"] == "Mean" else dy
    dlog = picked * -unsqueeze(dy, -1)
    if node.attrs.get("inputIsLogProbability"):
        return dlog
    return dlog / F.maximum(x, 1e-7 if x.dtype == "float32" else 6.104e-5)


def _reduced(t: Translator, node: Node, losses: str) -> str:
    reduction = node.attrs["reduction"]
    return losses if reduction == "None" else t(f"Reduce{reduction}", losses, keepdims=0)


def _l1(t: Translator, node: Node, x: str) -> str:
    return _reduced(t, node, t("Mul", t("Abs", x), floats(node.attrs["lambda"])))


def _nll(t: Translator, node: Node, probabilities: str, labels: str) -> str:
    labels = t.cast(labels, np.int64)
    counted = t("Not", t("Equal", labels, longs(node.attrs.get("ignoreIndex", -(2**40)))))
    picks = t("Unsqueeze", t("Where", counted, labels, longs(0)), longs([-1]))
    picked = t.reshape(t("GatherElements", probabilities, picks, axis=-1), t.info(node, 1).shape)
    least = floats(6.104e-5 if t.info(node).dtype == FLOAT16 else 1e-7)
    if not node.attrs.get("inputIsLogProbability"):
        picked = t("Log", t("Max", picked, least))
    elif OF_SOFTMAX in node.attrs:
        picked = t("Max", picked, floats(np.log(least)))
    losses = t("Where", counted, t("Neg", picked), floats(0))
    if node.attrs["reduction"] != "Mean":
        return _reduced(t, node, losses)
    count = t("Max", t("ReduceSum", t.cast(counted, FLOAT32), keepdims=0), floats(1))
    return t("Div", t("ReduceSum", losses, keepdims=0), count)


def loss(name: str, gradient: Any, simulate: Any, **facts: Any) -> None:
    define(
        GRAPHCORE,
        name,
        shape=_shape,
        gradient=gradient,
        cost=costs.reduction,
        range=ranges.unknown,
        simulate=simulate,
        **facts,
    )


_MEAN = ReductionType.Mean
loss("IdentityLoss", _identity_gradient, _reduced, methods={"identityloss": method(reduction=_MEAN)})
loss("L1", _l1_gradient, _l1, methods={"l1loss": method("lambda", reduction=_MEAN)})
loss(
    "Nll",
    _nll_gradient,
    _nll,
    floats_only=True,
    methods={"nllloss": method(reduction=_MEAN, ignoreIndex=None, inputIsLogProbability=False)},
)
