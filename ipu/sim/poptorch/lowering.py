"""From a trace to the model that PopART gets: imported, placed on IPUs, and with its weights as variables."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import replace
from typing import Collection, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ipu.builder.ir import GRAPHCORE, IPU_NUMBER, PIPELINE_STAGE, Model, Node
from ipu.compiler.importer.model import lower
from ipu.sim.poptorch.errors import require
from ipu.sim.poptorch.tracing import OUTSIDE, SCOPE, Trace

_BLOCK, _DROPOUT = "__block", "__dropout"  # the importer hands such attributes on to the nodes that it makes


def to_popart(
    proto: onnx.ModelProto, trace: Trace, weights: Mapping[str, np.ndarray], trained: Collection[str], name: str
) -> tuple[Model, dict[str, str]]:
    """The model, and its tensor for each input and weight that it uses. Its outputs are those of the module."""
    _annotate(proto.graph)
    graph = lower(proto, None, name).require()
    fetches, feeds = graph.subgraphs["default"]
    model, ids = graph.model, {key: tensor.name for key, tensor in feeds.items()}
    results = [fetches[output.name].name for output in proto.graph.output]
    count = len(results) - len(trace.assigned)
    model.nodes = [_as_dropout(node) if _DROPOUT in node.attrs else node for node in model.nodes]
    model.constants.update(model.variables)  # tensors that are neither parameters nor buffers
    model.variables = {ids[key]: array for key, array in weights.items() if key in ids}
    model.inputs = [tensor for tensor in model.inputs if tensor not in model.variables]
    if trace.training:
        _detach(model, [ids[key] for key in weights if key in ids and key not in trained])

    def add(op: str, domain: str, inputs: list[str], output: str) -> str:
        model.nodes.append(Node(op, inputs, [output], {}, domain))
        model.info[output] = model.info[inputs[0]]
        return output

    # Each output gets a tensor of its own, even one that is a constant, an input or another output.
    outputs = [add("Identity", "", [tensor], f"output/{index}") for index, tensor in enumerate(results[:count])]
    stores = [
        add("CopyVarUpdate", GRAPHCORE, [ids[key], value], f"{key}/assigned")
        for key, value in zip(trace.assigned, results[count:])
        if key in ids
    ]
    model = model.prune(outputs, stores)
    _place(model, trace.places)
    return model, {key: tensor for key, tensor in ids.items() if tensor in model.info}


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


def _as_dropout(node: Node) -> Node:
    attrs = {"ratio" if key == _DROPOUT else key: value for key, value in node.attrs.items()}
    return replace(node, op="Dropout", domain="", attrs=attrs)


def _detach(model: Model, frozen: Sequence[str]) -> None:
    renamed = {name: f"{name}/frozen" for name in frozen}
    model.info.update({new: model.info[old] for old, new in renamed.items()})
    model.nodes = [
        *(Node("Detach", [old], [new], {}, GRAPHCORE) for old, new in renamed.items()),
        *(replace(node, inputs=[renamed.get(name, name) for name in node.inputs]) for node in model.nodes),
    ]


def _place(model: Model, places: Sequence[tuple[int, int]]) -> None:
    """A node of no block goes with the latest node that it reads, or else the earliest that reads it."""
    homes: dict[Node, tuple[int, int]] = {}
    made_in: dict[str, tuple[int, int]] = {}
    for node in model.nodes:
        sources = (made_in[name] for name in node.inputs if name in made_in)
        home = places[node.attrs.pop(_BLOCK)] if _BLOCK in node.attrs else max(sources, default=None)
        require(home != OUTSIDE, f"No active Block for {node}: once a `with Block()` has ended, each op needs another")
        if home:
            homes[node] = home
            made_in.update(dict.fromkeys(filter(None, node.outputs), home))
    readers: dict[str, list[tuple[int, int]]] = defaultdict(list)
    first = min(homes.values(), default=(0, 0))
    for node in reversed(model.nodes):
        homes.setdefault(node, min((home for name in node.outputs for home in readers[name]), default=first))
        for name in filter(None, node.inputs):
            readers[name].append(homes[node])
    stages = sorted({stage for stage, _ in homes.values()})
    for node, (stage, ipu) in homes.items():
        node.attrs.update({PIPELINE_STAGE: stages.index(stage), IPU_NUMBER: ipu})


def final_loss(model: Model) -> str:
    """The one loss that no other loss is computed from."""
    losses = []
    feeding: set[str] = set()
    for node in reversed(model.nodes):
        feeds_a_loss = not feeding.isdisjoint(node.outputs)
        if node.op == "IdentityLoss" and not feeds_a_loss:
            losses.append(node.outputs[0])
        if node.op == "IdentityLoss" or feeds_a_loss:
            feeding.update(filter(None, node.inputs))
    require(losses, "Couldn't find a loss in the graph. Return one of torch's losses, or poptorch.identity_loss(...).")
    require(len(losses) == 1, "Multiple independent losses found. Wrap their sum in poptorch.identity_loss.")
    return losses[0]
