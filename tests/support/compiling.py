"""A small graph for the compiler's tests, and ways to look at a bundle."""

import numpy as np

import ipu
from ipu import builder as bF
from ipu.ir.graph import IPU_NUMBER, PIPELINE_STAGE
from support.graphs import normal


def mlp(layers=4, rows=2, width=8):
    """A graph that uses its input and its first weight again at the end, its result, and the same in NumPy."""
    weights = [normal(width, width, seed=index) / width**0.5 for index in range(layers)]
    with bF.Graph() as graph:
        h = x = bF.placeholder("float32", [rows, width], "x")
        variables = [bF.variable(w, f"w{index}") for index, w in enumerate(weights)]
        for index, variable in enumerate(variables):
            with bF.layer(f"layer{index}"):
                h = bF.tanh(h @ variable)
        y = h @ variables[0] + x

    def reference(x):
        h = x
        for w in weights:
            h = np.tanh(h @ w)
        return h @ weights[0] + x

    return graph, y, reference


def run(bundle, feeds=None, **options):
    with ipu.Session(bundle, device="sim", **options) as session:
        return session.run(feeds or {})


def places(bundle, subgraph="default"):
    """Each node's name, to its stage and IPU."""
    nodes = bundle.subgraph(subgraph).model.nodes
    return {node.name: (node.attrs.get(PIPELINE_STAGE), node.attrs.get(IPU_NUMBER)) for node in nodes}
