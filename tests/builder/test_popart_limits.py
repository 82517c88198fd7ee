"""bF keeps clear of what PopART or PopLibs would get wrong, though ONNX allows it."""

import numpy as np
import onnx
import pytest

import ipu
from ipu import builder as bF
from ipu.builder.tensor import emit
from ipu.sim import popart
from support.graphs import assert_matches, evaluate, normal


def nodes_of(op, function, dtype="float32", shape=(4, 4)):
    with bF.Graph() as graph:
        function(bF.placeholder(dtype, shape))
    return graph.model, [node for node in graph.model.nodes if node.op == op]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16, np.uint32])
def test_integers_that_poplibs_has_no_vertices_for(dtype):
    def ops(module):
        return lambda x: (module.where(x > 2, x, x[::-1]), module.maximum(x, 3), x == 5, -x, abs(x), module.sign(x))

    assert_matches(ops(bF), ops(np), np.array([-7, 0, 1, 5]).astype(dtype))


def test_the_simulator_refuses_them():
    with pytest.raises(popart.popart_exception, match="PopLibs does not have this op for uint8"):
        evaluate(lambda x: emit("Where", x > 1, x, x), np.ones(2, np.uint8))


def test_16_bit_integers_are_gathered_as_int32():
    model, (node,) = nodes_of("Gather", lambda x: x[[1, 0]], "int16")
    assert model.info[node.inputs[0]].dtype == np.int32
    assert_matches(lambda x: x[[1, 0]], lambda x: x[[1, 0]], np.array([-3, 4], np.int16))


def test_constant_indices_are_a_vector():
    model, (node,) = nodes_of("Gather", lambda x: bF.gather(x, [[0, 1], [2, 3]]))
    assert model.info[node.inputs[1]].shape == (4,)


@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("CumSum", lambda x: [bF.cumsum(x, 0), bF.cumsum(x, 1, reverse=True), bF.cumsum(x, 1, exclusive=True)]),
        ("TopK", lambda x: [bF.topk(x, 2), bF.topk(x, 2, largest=False)]),
        ("Elu", lambda x: [bF.elu(x), bF.elu(x, 2)]),
    ],
)
def test_ops_that_popart_takes_for_the_same_are_the_same(op, function):
    _, nodes = nodes_of(op, function)
    assert len(nodes) > 1 and len({repr((node.attrs, node.inputs[1:])) for node in nodes}) == 1


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int8])
def test_the_smallest_integers_include_the_extremes(dtype):
    x = np.array([np.iinfo(dtype).max, 3, np.iinfo(dtype).min, 1], dtype)
    assert_matches(lambda x: bF.topk(x, 4, largest=False), lambda x: (np.sort(x), np.argsort(x)), x, tolerance=0)


def test_a_long_mean_is_summed_in_float32():
    model, (node,) = nodes_of("ReduceMean", bF.mean, "float16")
    assert model.info[node.inputs[0]].dtype == np.float32
    with bF.Graph() as graph:
        y = bF.mean(bF.tanh(bF.placeholder("float32", [70_000, 1]) @ bF.variable(normal(1, 1))))
    model = ipu.compile(graph, y, precision="float16").subgraph().model
    dtypes = {node.op: model.info[node.inputs[0]].dtype for node in model.nodes}
    assert (dtypes["MatMul"], dtypes["ReduceMean"]) == (np.float16, np.float32)


def test_no_repeats_need_no_tile():
    assert not nodes_of("Tile", lambda x: bF.tile(x, [0, 2]))[1]
    assert_matches(lambda x: bF.tile(x, [0, 2]), lambda x: np.tile(x, [0, 2]), normal(2, 3))


def test_popart_is_given_no_bool_constant():
    mask = np.tri(4, dtype=bool)
    with bF.Graph() as graph:
        y = bF.where(mask.T, bF.placeholder("float32", [4, 4]), 0)
    nodes = ipu.Session(graph, y, device="sim").onnx.graph.node
    types = {node.attribute[0].t.data_type for node in nodes if node.op_type == "Constant"}
    assert types == {onnx.TensorProto.UINT8, onnx.TensorProto.FLOAT}
    assert_matches(lambda x: bF.where(mask.T, x, 0), lambda x: np.where(mask.T, x, 0), normal(4, 4))


def test_an_update_waits_for_the_only_other_reader_of_its_variable():
    with bF.Graph() as graph:
        old = bF.variable([1, 2], "v", dtype="uint8")
        fetches = bF.assign(old, [5, 5]) - old, old
    program = ipu.compile(graph, fetches).subgraph().module
    *copies, update = (node for node in program.graph.nodes if program.variables[0] in node.inputs)
    assert update.op == "CopyVarUpdate" and copies and set(copies) <= set(program.graph.needed(update.inputs[1:]))
    session = ipu.Session(graph, fetches, device="sim")
    np.testing.assert_equal([session.run(), session.run()], [([4, 3], [1, 2]), ([0, 0], [5, 5])])


def test_two_updates_of_a_variable_are_refused():
    with bF.Graph() as graph:
        v = bF.variable(0.0, "v")
        fetches = bF.assign(v, 1), bF.assign(v, 2)
    with pytest.raises(ipu.Error, match="'v' is assigned more than once"):
        ipu.Session(graph, fetches, device="sim")
