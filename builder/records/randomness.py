"""Random ops. On the simulator they follow setRandomSeed, but do not give the numbers that an IPU would."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import numpy as np

from ipu.builder.ops.elementwise import cast
from ipu.builder.opsets import method
from ipu.builder.records import costs, ranges
from ipu.builder.records.common import by_onnx, only
from ipu.builder.records.kernels import longs
from ipu.builder.records.simulation import Machine, passed_on
from ipu.builder.tensor import Tensor
from ipu.ir.dtypes import BOOL, Info
from ipu.ir.graph import GRAPHCORE, Node
from ipu.ir.inference import require
from ipu.ir.record import Flow, Lacking, define


def random(name: str, draw: Callable[[np.random.Generator, Mapping[str, Any], Any], np.ndarray]) -> None:
    def host(node: Node, machine: Machine) -> Any:
        generator, (shape, dtype) = machine.random(), node.outputs[0].info
        return lambda inputs: [machine.overflows.rounded(draw(generator(), node.attrs, shape), dtype, node)]

    for op in (name, f"{name}Like"):
        define(
            "",
            op,
            shape=by_onnx,
            gradient=Flow.ZERO,
            cost=costs.exchanging(),
            range=ranges.unknown,
            simulate=Lacking("NumPy draws them"),
            host=host,
            random=True,
            limits=lambda node, patterns: only(node, seed=()),
        )


random("RandomNormal", lambda rng, attrs, shape: rng.normal(attrs.get("mean", 0), attrs.get("scale", 1), shape))
random("RandomUniform", lambda rng, attrs, shape: rng.uniform(attrs.get("low", 0), attrs.get("high", 1), shape))


def _dropping(node: Node, draw: Callable[[Info, float], Tensor], x: Tensor) -> list[Tensor]:
    ratio = node.attrs.get("ratio", 0.5)
    require(0 <= ratio < 1, f"{node}: the ratio must be in [0, 1), not {ratio}")
    mask = draw(Info(tuple(node.attrs.get("shape", x.shape)), x.info.dtype), ratio)
    return [x * mask, cast(mask, BOOL)]


define(
    "",
    "Dropout",
    shape=lambda node, x: [x, Info(x.shape, BOOL)],
    gradient=lambda node, dy, y, x: dy,  # in a training session, it has become a product with its mask
    cost=costs.elementwise(2),
    range=ranges.same,
    simulate=lambda t, node, x: [x, t("Expand", np.array(True), longs(t.info(node).shape))],
    floats_only=True,
    random=True,
    in_training=_dropping,
    saves=lambda node: [],  # the gradient draws the same mask again
)


def _shaped(node: Node, x: Info) -> list[Info]:
    shape = node.attrs["shape"]
    fits = len(shape) <= len(x.shape) and all(a in (1, b) for a, b in zip(shape[::-1], x.shape[::-1]))
    require(fits, f"the mask's shape {shape} does not broadcast to the input's")
    return [x]


define(
    GRAPHCORE,
    "ShapedDropout",
    shape=_shaped,
    gradient=lambda node, dy, y, x: dy,
    cost=costs.elementwise(2),
    range=ranges.same,
    simulate=passed_on,
    floats_only=True,
    random=True,
    in_training=_dropping,
    methods={"shapeddropout": method("shape", ratio=0.5)},
)
