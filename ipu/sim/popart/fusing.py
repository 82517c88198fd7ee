"""The one pattern of PopART's that changes a gradient (willow/src/patterns/softmaxgraddirect.cpp)."""

from __future__ import annotations

from typing import Collection

from ipu.builder.autodiff.walk import backward_path
from ipu.builder.records.losses import OF_SOFTMAX
from ipu.ir.graph import IPU_NUMBER, Graph, Node, Value


def fuse_softmax_losses(graph: Graph, loss: Value, sources: Collection[Value], watched: Collection[Value]) -> None:
    """Give the negative log-likelihood of a softmax the gradient p - one_hot, which stays when p has underflowed."""
    path = set(backward_path(graph, [loss], sources).nodes)
    for node in [node for node in graph.nodes if node in path and node.op == "Nll"]:
        chances, labels = node.inputs
        softmax = chances.producer
        if softmax is None or softmax.op != "Softmax" or node.attrs.get("inputIsLogProbability") or chances in watched:
            continue
        by_rows = softmax.attrs.get("axis", 1) in (-1, len(chances.info.shape) - 1)
        together = softmax.attrs.get(IPU_NUMBER) == node.attrs.get(IPU_NUMBER)
        if by_rows and together and path.intersection(chances.uses) == {node}:
            logs = Value(f"{chances.name}/log", chances.info)
            twin = Node("LogSoftmax", softmax.inputs, [logs], dict(softmax.attrs), name=logs.name)
            graph.nodes.insert(graph.nodes.index(softmax), twin)
            node.inputs = [logs, labels]
            node.attrs.update({"inputIsLogProbability": 1, OF_SOFTMAX: 1})
