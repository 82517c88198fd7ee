"""From a trace to the model that PopART gets: imported, placed on IPUs, and with its weights as variables."""

from __future__ import annotations

import re
from typing import Collection, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ipu.compiler.importer.model import lower
from ipu.compiler.importer.reading import Original
from ipu.compiler.passes.freeze import detach
from ipu.compiler.planning.stages import spread
from ipu.ir.graph import GRAPHCORE, IPU_NUMBER, PIPELINE_STAGE, Graph, Module, Node, Value
from ipu.ir.record import assignment
from ipu.ir.weights import InMemory
from ipu.sim.poptorch.errors import require
from ipu.sim.poptorch.tracing import OUTSIDE, SCOPE, Trace

_BLOCK, _DROPOUT = "__block", "__dropout"  # the importer hands such attributes on to the nodes that it makes


def to_popart(
    proto: onnx.ModelProto, trace: Trace, weights: Mapping[str, np.ndarray], trained: Collection[str], name: str
) -> tuple[Module, dict[str, str]]:
    """The model, and its tensor for each input and weight that it uses. Its outputs are those of the module."""
    _annotate(proto.graph)
    imported = lower(Original(proto, name)).require()
    (fetches, feeds), module = imported.subgraphs["default"], imported.module
    graph, values = module.graph, {key: tensor.ir for key, tensor in feeds.items()}
    results = [fetches[output.name].ir for output in proto.graph.output]
    kept = [results.pop() for _ in trace.kept]
    count = len(results) - len(trace.assigned)
    for node in (node for node in graph.walk() if _DROPOUT in node.attrs):
        node.op, node.domain, node.attrs["ratio"] = "Dropout", "", node.attrs.pop(_DROPOUT)
    for value in module.variables:  # tensors that are neither parameters nor buffers
        value.is_variable = False
    module.variables = [values[key] for key in weights if key in values]
    for key in weights.keys() & values.keys():
        values[key].weight, values[key].is_variable = InMemory(weights[key]), True
    graph.inputs = [value for value in graph.inputs if not value.is_variable]
    if trace.training:
        detach(graph, {values[key] for key in weights if key in values and key not in trained})
    # Each output gets a tensor of its own, even one that is a constant, an input or another output.
    graph.outputs = [Value(f"output/{index}", value.info) for index, value in enumerate(results[:count])]
    graph.nodes += (Node("Identity", [value], [output]) for value, output in zip(results, graph.outputs))
    stores = [
        assignment(values[key], value, {}) for key, value in zip(trace.assigned, results[count:]) if key in values
    ]
    graph.nodes += stores
    graph.effects = [*(node.outputs[0] for node in stores), *kept]
    module.prune()
    _place(graph, trace.places)
    used = {*graph.inputs, *module.variables}
    return module, {key: value.name for key, value in values.items() if value in used}


def _annotate(graph: onnx.GraphProto) -> None:
    """Note each node's block. Dropout, which the importer refuses when it drops, passes through it as a Nop."""
    constants = {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    for node in graph.node:
        block = re.match(rf"/?{SCOPE}(\d+)", node.name)
        if block and node.op_type != "Constant":
            node.attribute.append(helper.make_attribute(_BLOCK, int(block[1])))
        if node.op_type == "Dropout":
            node.attribute.append(
                helper.make_attribute(_DROPOUT, float(numpy_helper.to_array(constants[node.input[1]])))
            )
            node.op_type, node.domain = "Nop", GRAPHCORE
            del node.input[1:], node.output[1:]


def _place(graph: Graph, places: Sequence[tuple[int, int]]) -> None:
    given = {node: places[node.attrs[_BLOCK]] for node in graph.nodes if _BLOCK in node.attrs}
    for node, home in given.items():
        require(home != OUTSIDE, f"No active Block for {node}: once a `with Block()` has ended, each op needs another")
    homes = spread(graph.nodes, given, min(given.values(), default=(0, 0)))
    stages = sorted({stage for stage, _ in homes.values()})
    for node, (stage, ipu) in homes.items():
        for each in node.walk():
            each.attrs.pop(_BLOCK, None)
            each.attrs.update({PIPELINE_STAGE: stages.index(stage), IPU_NUMBER: ipu})


def final_loss(graph: Graph) -> str:
    """The one loss that no other loss is computed from."""
    losses = []
    feeding: set[Value] = set()
    for node in reversed(graph.nodes):
        feeds_a_loss = not feeding.isdisjoint(node.outputs)
        if node.op == "IdentityLoss" and not feeds_a_loss:
            losses.append(node.outputs[0].name)
        if node.op == "IdentityLoss" or feeds_a_loss:
            feeding.update(node.reads)
    require(losses, "Couldn't find a loss in graph. Return one of torch's losses, or poptorch.identity_loss(...).")
    require(
        len(losses) == 1,
        "Multiple independent losses found in graph. Graph must have one final loss. "
        "Wrap final graph loss in poptorch.identity_loss.",
    )
    return losses[0]
