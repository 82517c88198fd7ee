"""A pipeline that trains without accumulation (willow/src/transforms/pipeline.cpp).

It updates a stage's weights after each backward pass, while later micro-batches are on their way. So the forward pass
sees weights that lack the last few updates. Activations are stashed and weights are not, so the backward pass has all.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from typing import Mapping, Sequence

from ipu.builder.rewriting import rewrite
from ipu.engine.errors import NotSimulated
from ipu.ir.graph import IPU_NUMBER, PIPELINE_STAGE, Graph, Module, Node, Value
from ipu.ir.record import changing, record_of
from ipu.sim.popart.options import RecomputationType, SessionOptions

STALE = "Stale___"


def _refuse(what: str) -> NotSimulated:
    return NotSimulated(
        f"In a pipeline that trains without accumulation, {what} is not simulated. Enable accumulation."
    )


def lags(module: Module, stages: Mapping[Node, int], options: SessionOptions) -> dict[Value, int]:
    """For each weight before the last stage, how many updates its forward pass lacks."""
    last, homes = max(stages.values(), default=0), defaultdict(set)
    if options.enableGradientAccumulation or not last:
        return {}
    if options.autoRecomputation != RecomputationType.NoRecompute:
        raise _refuse("autoRecomputation")
    if not any(IPU_NUMBER in node.attrs or PIPELINE_STAGE in node.attrs for node in stages):
        warnings.warn(
            "Without gradient accumulation, a pipeline's results depend on where it is cut, and the simulator's "
            "VirtualGraphMode.Auto cuts elsewhere than PopART's. Place the ops to get a pod's results.",
            stacklevel=2,
        )
    weights = set(module.variables) - changing(module.graph)
    for node, stage in stages.items():
        for weight in weights.intersection(node.reads):
            homes[weight].add(stage)
            if len(homes[weight]) > 1:
                raise _refuse(f"a weight that several stages use, such as {weight.name!r},")
            # The gradient rules of these run the op again, which would be with the newer weight.
            if stage < last and node.op != "Call" and (node.bodies or record_of(node).gradient_of_all):
                raise _refuse(f"{node} with a weight, before the last stage,")
    return {weight: 2 * (last - stage) for weight, (stage,) in homes.items() if stage < last}


def inline_calls(module: Module) -> None:
    """So that the backward pass reads their activations, and does not compute them again."""

    def inlined(node: Node) -> list | None:
        control = record_of(node).control
        return control.expand(node, {}) if control and control.expand and node.op == "Call" else None

    rewrite(module, inlined)


def feed_forward_pass(graph: Graph, forward: Sequence[Node], weights: Sequence[Value], role: str) -> None:
    """Have these nodes read each weight from a new input."""
    twins = {weight: Value(STALE + weight.name, weight.info, role=role) for weight in weights}
    graph.inputs += twins.values()
    for node in forward:
        node.inputs = [twins.get(value, value) for value in node.inputs]
