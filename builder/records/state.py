"""Ops that make tensors or change variables."""

from __future__ import annotations

from typing import Any

import numpy as np

from ipu.builder.opsets import POPART_TYPES, method
from ipu.builder.records import costs, ranges
from ipu.builder.records.common import by_onnx
from ipu.builder.records.kernels import longs
from ipu.builder.records.simulation import Translator, carrier
from ipu.ir.dtypes import FLOAT32, Info
from ipu.ir.graph import GRAPHCORE, Node
from ipu.ir.inference import require
from ipu.ir.record import Flow, Lacking, Method, define


def _assignment_shape(node: Node, variable: Info, value: Info) -> list[Info]:
    require(variable == value, "the variable and its new value must have one shape and dtype")
    return [variable]


define(
    GRAPHCORE,
    "CopyVarUpdate",
    shape=_assignment_shape,
    gradient=Lacking("Compute the loss from the value that is assigned, or detach the result"),
    cost=costs.elementwise(1),
    range=ranges.unknown,
    simulate=lambda t, node, variable, value: value,  # the engine stores it
    writes=lambda node: (0,),
    exact=True,
    methods={"copyvarupdate": method()},
)


def source(domain: str, name: str, **facts: Any) -> None:
    define(domain, name, gradient=Flow.ZERO, cost=costs.exchanging(), range=ranges.unknown, **facts)


def _init_shape(node: Node) -> list[Info]:
    return [Info(tuple(node.attrs["shape"]), np.dtype(POPART_TYPES[node.attrs["data_type"]]))]


def _init(t: Translator, node: Node) -> str:
    return t("Expand", np.zeros((), carrier(t.result(node).dtype)), longs(t.result(node).shape))


def _filled(node: Node, shape: Any) -> np.ndarray:
    return np.full(np.asarray(shape), node.attrs.get("value", np.zeros(1, FLOAT32)).flat[0])


_ON_THE_HOST: dict[str, Any] = {"shape": by_onnx, "simulate": Lacking("PopART computes it on the host"), "folded": True}
source(
    GRAPHCORE,
    "Init",
    shape=_init_shape,
    simulate=_init,
    methods={"init": Method(dict.fromkeys(["shape", "data_type", "init_type", "batch_axis"]), ("shape", "data_type"))},
)
source("", "Constant", compute=lambda node: node.attrs["value"], **_ON_THE_HOST)
source("", "ConstantOfShape", compute=_filled, constant_inputs=(0,), **_ON_THE_HOST)
source("", "Shape", compute=lambda node, x: np.array(node.inputs[0].info.shape), reads_values=False, **_ON_THE_HOST)
