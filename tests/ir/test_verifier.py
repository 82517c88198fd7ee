"""The verifier finds each way in which a pass can spoil a module."""

import numpy as np
import pytest

import ipu
from ipu import builder as bF
from ipu.ir.dtypes import Info
from ipu.ir.verifier import verify


@pytest.fixture
def module():
    with bF.Graph() as graph:
        x = bF.placeholder("float32", [2], "x")
        h = bF.tanh(x * bF.variable(np.ones(2), "w"))
        y = bF.cond(bF.placeholder("bool", [], "flag"), lambda: bF.exp(h), lambda: -h)
    made = ipu.compile(graph, y).subgraph("default").module
    verify(made, named=True)
    return made


def inside(module):
    return module.graph.nodes[-1].bodies["then_branch"].nodes[0].outputs[0]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda m: m.graph.nodes.reverse(), "nothing before it gives"),
        (lambda m: m.graph.nodes.pop(1), "is gone or does not read it"),
        (lambda m: m.graph.nodes.append(m.graph.nodes[0]), "not the only producer"),
        (lambda m: m.variables.clear(), "nothing before it gives"),
        (lambda m: m.graph.outputs.append(inside(m)), "which nothing gives"),
        (lambda m: setattr(inside(m), "info", Info((3,), np.dtype("float32"))), r"gives float32\[2\], not"),
        (lambda m: setattr(m.variables[0], "info", Info((1,), np.dtype("float32"))), "must have its type"),
        (lambda m: setattr(inside(m), "name", "x"), "2 values are named 'x'"),
    ],
)
def test_a_fault_is_named(module, spoil, message):
    spoil(module)
    with pytest.raises(ipu.Error, match=message):
        verify(module, named=True)
