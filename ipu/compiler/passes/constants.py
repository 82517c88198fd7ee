"""Constants in the forms that PopART reads rightly."""

from __future__ import annotations

import numpy as np

from ipu.compiler.passes.target import Target
from ipu.ir.dtypes import BOOL, onnx_code
from ipu.ir.graph import Module, Node, Value


def localize_constants(module: Module, target: Target) -> Module:
    """Give each nested graph its own. To PopART, one that a Call or an inner If takes from outside is not constant."""
    for body in list(module.graph.graphs())[:-1]:
        twins = {value: value.twin() for value in body.own_constants()}
        for node in body.nodes:
            node.inputs = [twins.get(value, value) for value in node.inputs]
    return module


def encode_bools(module: Module, target: Target) -> Module:
    """Store each bool constant as bytes, with a Cast that PopART folds.

    It would copy four bytes for each element of a bool Constant, past the end of the data
    (onnxpasses/nodepatterns/constfoldops.cpp).
    """
    for graph in module.graph.graphs():
        nodes, graph.nodes = graph.nodes, []
        for node in nodes:
            for value in node.inputs:
                if value.weight is not None and value.is_constant and value.info.dtype == BOOL:
                    stored, value.weight = Value.holding(f"{value.name}/bytes", value.weight.astype(np.uint8)), None
                    attrs = {**node.place, "to": onnx_code(BOOL)}
                    graph.nodes.append(Node("Cast", [stored], [value], attrs, name=f"{value.name}/Cast"))
            graph.nodes.append(node)
    return module
