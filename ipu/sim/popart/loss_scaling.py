"""Automatic loss scaling (willow/src/transforms/automaticlossscaling.cpp).

The loss scale is the optimizer's times a factor. After a step the factor halves if too many elements of the float16
gradients were near overflow, and doubles otherwise. No step is skipped.
"""

from __future__ import annotations

from typing import Collection, Mapping, Sequence

import numpy as np

from ipu import builder as bF
from ipu.builder.graph import current_graph
from ipu.builder.tensor import Tensor
from ipu.engine.errors import require
from ipu.ir.dtypes import FLOAT16
from ipu.ir.graph import Node, Value
from ipu.ir.record import LARGEST, record_of
from ipu.sim.popart.optimizers import Optimizer
from ipu.sim.popart.options import SessionOptions
from ipu.sim.popart.settings import AutomaticLossScalingSettings, GradientTensorTrackingMethod

FACTOR, FINAL_SCALE, HISTOGRAM = "lossScaleUpdateFactor", "finalLossScale", "summedCastedHistograms"


def check(options: SessionOptions, optimizer: Optimizer, tensors: Collection[str]) -> None:
    settings = options.automaticLossScalingSettings
    require(
        not optimizer.values("")["lossScaling"].constant,
        "[AutomaticLossScale transform] The optimizer must have non-const loss scaling",
    )
    require(
        options.enableGradientAccumulation or not options.enablePipelining,
        "Automatic loss scaling is not currently supported when the 'enablePipelining' SessionOption is set to "
        "'true', but the 'enableGradientAccumulation' SessionOption is set to 'false'",
    )
    for name in ("binEdgeLocation", "thresholdUpperCountProportion"):
        value = getattr(settings, name)
        require(0 <= value <= 1, f"Out of range value for '{name}'. It is {value}, and must be in [0, 1].")
    require(settings.updatePeriod >= 1, f"updatePeriod must be 1 or more, not {settings.updatePeriod}")
    chosen = settings.gradientTensorTrackingMethod == GradientTensorTrackingMethod.GradientsOfUserSpecifiedTensors
    require(
        chosen == (settings.toTrackTensors is not None),
        "Set both toTrackTensors and GradientTensorTrackingMethod.GradientsOfUserSpecifiedTensors, or neither",
    )
    require(not chosen or settings.toTrackTensors, "An empty list was set as the value of 'toTrackTensors'")
    missing = [name for name in settings.toTrackTensors or () if name not in tensors]
    require(not missing, f"Some of the tensors in 'toTrackTensors' do not exist in the model: {missing}")


def _ends_the_loss(node: Node) -> bool:
    """A loss, what is done to it afterwards, or the softmax that PopART fuses with it."""
    floats, result = [x for x in node.reads if x.is_float], node.outputs[0]
    if len(node.outputs) > 1 or not floats or floats != list(node.inputs[:1]) or floats[0].info.dtype != FLOAT16:
        return False
    feeds_nll = all(user.op == "Nll" for user in result.uses)
    fused = feeds_nll and node.op.endswith("Softmax")
    return not record_of(node).custom and (result.info.size == 1 or node.op == "Nll" or fused)


def widened(value: Value, sources: Collection[Value]) -> Tensor:
    """The loss again with its last ops in float32, so that the scale may pass 65,504 (ensurefp32lossscale.cpp)."""
    node = value.producer
    if node is None or value in sources or not _ends_the_loss(node):
        return bF.cast(Tensor(value), "float32")
    first = widened(node.inputs[0], sources)
    return Tensor(current_graph().builder.emit(node.op, [first.ir, *node.inputs[1:]], node.attrs, 1, node.domain)[0])


def _between(nodes: Sequence[Node], seed: Value, gradients: Collection[Value]) -> list[Node]:
    """The nodes that the scale passes through on its way to a gradient."""
    scaled, needed, found = {seed}, set(gradients), []
    for node in nodes:
        if not scaled.isdisjoint(node.reads):
            scaled.update(node.outputs)
    for node in reversed(nodes):
        if not needed.isdisjoint(scaled.intersection(node.outputs)):
            needed.update(node.reads)
            found.append(node)
    return found


def histogram(settings: AutomaticLossScalingSettings, seed: Value, gradients: Mapping[Value, Tensor]) -> Tensor:
    """How many elements of the tracked gradients are below the bin edge, and how many are not."""
    if settings.toTrackTensors:
        tracked = [gradient.ir for value, gradient in gradients.items() if value.name in settings.toTrackTensors]
        for value in tracked:
            require(value.info.dtype == FLOAT16, f"Unsupported data type {value.info.dtype} for a to-track tensor")
    else:
        nodes = _between(current_graph().module.graph.nodes, seed, [x.ir for x in gradients.values()])
        if settings.gradientTensorTrackingMethod == GradientTensorTrackingMethod.ConvAndMatmulGradients:
            nodes = [node for node in nodes if record_of(node).has_partials]
        else:
            nodes = [node for node in nodes if not (record_of(node).view or any(x.is_variable for x in node.reads))]
        tracked = [value for node in nodes for value in node.outputs if value and value.info.dtype == FLOAT16]
    require(tracked, "[AutomaticLossScale transform] No tracked gradient tensors of type fp16 were found.")
    edge = LARGEST * settings.binEdgeLocation
    counts = [bF.sum(bF.cast(~(abs(Tensor(value)) < edge), "float32")) for value in tracked]
    upper = bF.sum(bF.stack(counts))
    return bF.stack([float(sum(value.info.size for value in tracked)) - upper, upper])


def next_factor(settings: AutomaticLossScalingSettings, factor: np.ndarray, counts: np.ndarray) -> np.ndarray:
    too_many = counts[1] > settings.thresholdUpperCountProportion * counts.sum()
    return np.asarray(factor * (0.5 if too_many else 2), np.float32)
