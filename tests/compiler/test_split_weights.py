"""Weights that one IPU cannot hold, on a chip with a few megabytes free, against NumPy and unsplit training."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import ipu
from ipu import builder as bF
from ipu.builder.tensor import emit
from ipu.compiler import PlanError, Training
from ipu.compiler.compilation import prepare
from ipu.compiler.planning.chips import CHIPS
from ipu.compiler.planning.memory import RUNTIME_BYTES
from ipu.ir.record import record_of
from ipu.runtime.rewritable import RewritableSession
from support.compiling import run
from support.graphs import normal

ROOM = 2**21
SMALL = replace(CHIPS["bow"], memory=RUNTIME_BYTES + ROOM)
TABLE, BIAS, X = normal(4099, 160, seed=1) / 8, normal(4099, seed=2), normal(3, 160, seed=3)
BYTES, SCALE = (TABLE * 200).astype(np.int8), normal(4099, 1, seed=4) / 200
IDS = np.array([[0, 4098, 2047], [767, 768, 769]], np.int32)
FEEDS = {"x": X, "ids": IDS}
pytestmark = pytest.mark.filterwarnings("ignore::ipu.compiler.planning.plan.OverflowEstimate")


def table():
    return bF.variable(TABLE, "w")


def dequantised():
    return bF.cast(bF.variable(BYTES, "w"), "float32") * bF.variable(SCALE, "scale")


def tied(w, ids):
    return bF.tanh(bF.embedding(w, ids)) @ w.T


CASES = {
    "rows of a table": (lambda x, ids: bF.embedding(table(), ids), TABLE[IDS]),
    "columns of a table": (lambda x, ids: bF.gather(table().T, ids, 1), TABLE.T[:, IDS]),
    "a constant": (lambda x, ids: x @ bF.constant(TABLE.T), X @ TABLE.T),
    "transposed, with a bias": (lambda x, ids: bF.linear(x, table().T, bF.variable(BIAS, "b")), X @ TABLE.T + BIAS),
    "on the left": (lambda x, ids: table() @ x[0], TABLE @ X[0]),
    "only the inner axis is left whole": (
        lambda x, ids: bF.constant(BIAS) * x[0, 0] @ bF.variable(TABLE.reshape(-1, 10, 16), "w").reshape(-1, 160),
        BIAS * X[0, 0] @ TABLE,
    ),
    "experts": (
        lambda x, ids: x @ bF.variable(TABLE[:4096].reshape(64, 160, 64), "w"),
        X @ TABLE[:4096].reshape(64, 160, 64),
    ),
    "Gemm": (
        lambda x, ids: emit("Gemm", x, table(), bF.variable(BIAS, "b"), transB=1, alpha=2.0, beta=3.0),
        2 * X @ TABLE.T + 3 * BIAS,
    ),
    "tied": (lambda x, ids: tied(table(), ids), np.tanh(TABLE[IDS]) @ TABLE.T),
    "tied int8": (lambda x, ids: tied(dequantised(), ids), np.tanh((BYTES * SCALE)[IDS]) @ (BYTES * SCALE).T),
    "convolution": (
        lambda x, ids: bF.conv(x.reshape(3, 10, 4, 4), table().reshape(4099, 10, 4, 4), bF.variable(BIAS, "b")),
        (X @ TABLE.T + BIAS)[..., None, None],
    ),
}


def build(function):
    with bF.Graph() as graph:
        return graph, function(bF.placeholder("float32", X.shape, "x"), bF.placeholder("int32", IDS.shape, "ids"))


def homes(program):
    """The IPUs that read a part of a weight."""
    nodes = program.module.graph.nodes
    return {node.place["__ipu_number"] for node in nodes for x in node.reads if "[" in x.name and x.weight is not None}


@pytest.mark.parametrize("case", CASES)
def test_the_parts_lie_on_several_ipus_and_give_the_same_result(case):
    function, expected = CASES[case]
    bundle = ipu.compile(*build(function), ipus=8, chip=SMALL)
    np.testing.assert_allclose(
        run(bundle, {name: FEEDS[name] for name in bundle.subgraph().feeds}), expected, rtol=1e-4, atol=1e-4
    )
    assert len(homes(bundle.subgraph())) > 1
    assert max(value.info.nbytes for value in bundle.subgraph().module.graph.values()) < ROOM


OPS = [
    ("MatMul", [(2, 1, 3, 4), (5, 4, 6)], {}),
    ("MatMul", [(4,), (2, 4, 6)], {}),
    ("MatMul", [(2, 3, 4), (4,)], {}),
    ("Gemm", [(4, 3), (4, 5), (3, 1)], {"transA": 1}),
    ("Gemm", [(4, 3), (5, 4)], {"transA": 1, "transB": 1, "alpha": 2.0}),
    ("ConvTranspose", [(2, 3, 4, 4), (3, 5, 2, 2), (5,)], {"strides": [2, 2]}),
    ("Gather", [(3, 4, 5), np.int32([[3, 0], [1, 1]])], {"axis": -2}),
    ("Gather", [(3, 4), np.int32(2)], {}),
    ("Transpose", [(2, 3, 4)], {"perm": [1, 2, 0]}),
    ("Flatten", [(2, 3, 4)], {"axis": 2}),
    ("Div", [(2, 1, 4), (3, 4)], {}),
]


@pytest.mark.parametrize(("op", "operands", "attrs"), OPS)
def test_every_division_of_an_op_gives_its_result(op, operands, attrs):
    with bF.Graph() as graph:
        inputs = [bF.variable(normal(*x) if isinstance(x, tuple) else x) for x in operands]
        whole, found = emit(op, *inputs, **attrs), []
        for each in record_of(whole.ir.producer).divisions(whole.ir.producer):
            size = next(x.shape[axis] for x, axis in zip(inputs, each.axes) if axis is not None)
            spans, parts = (range(1), range(1, size)), []
            for span in spans:
                cut = [x if axis is None else bF.gather(x, list(span), axis) for x, axis in zip(inputs, each.axes)]
                parts.append(each.build(span, *cut) if each.build else emit(op, *cut, **attrs))
            joined = each.join(spans[1], *parts) if each.join else None
            found.append(
                bF.concat(parts, each.result) if each.result is not None else joined if each.join else sum(parts)
            )
    expected, results = run(ipu.compile(graph, (whole, found)))
    assert results
    for result in results:
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)
        assert result.shape == expected.shape


@pytest.mark.parametrize("index", [-1, 4099])
def test_an_index_outside_the_whole_table_is_still_an_error(index):
    bundle = ipu.compile(*build(CASES["rows of a table"][0]), ipus=4, chip=SMALL)
    with pytest.raises(Exception, match="out of range|outside"):
        run(bundle, {"ids": np.where(IDS == 0, index, IDS).astype(np.int32)})


def test_an_imported_model_is_split_in_float16():
    nodes = [helper.make_node("Gemm", ["x", "w", "b"], ["h"], transB=1), helper.make_node("Relu", ["h"], ["y"])]
    wide, bias = np.tile(TABLE, [2, 1]), np.tile(BIAS, 2)
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [3, n])] for name, n in (("x", 160), ("y", 8198))]
    weights = [numpy_helper.from_array(wide, "w"), numpy_helper.from_array(bias, "b")]
    model = helper.make_model(
        helper.make_graph(nodes, "g", *ends, weights), opset_imports=[helper.make_opsetid("", 13)]
    )
    bundle = ipu.compile(model, ipus=4, chip=SMALL, precision="float16")
    np.testing.assert_allclose(run(bundle, {"x": X})["y"], np.maximum(X @ wide.T + bias, 0), atol=2e-2)
    assert len(homes(bundle.subgraph())) > 1


def test_entry_points_share_the_parts_and_a_bundle_stores_them_within_the_whole(tmp_path, monkeypatch):
    monkeypatch.setitem(CHIPS, "bow", SMALL)
    with bF.Graph() as graph:
        w = table()
        for name, rows in (("one", 1), ("three", 3)):
            graph.add_subgraph(name, bF.placeholder("float32", [rows, 160], name) @ w.T)
    bundle = ipu.compile(graph, ipus=4)
    assert sum(x.memory.weights for x in bundle.subgraph(["one", "three"]).plan.ipus) < 1.01 * TABLE.nbytes
    bundle.save(tmp_path)
    assert (tmp_path / "weights.bin").stat().st_size == TABLE.nbytes
    with ipu.Session(ipu.load(tmp_path), subgraph=["one", "three"], device="sim") as session:
        np.testing.assert_allclose(session.run({"three": X}, subgraph="three"), X @ TABLE.T, atol=1e-5)
        assert {name: x.tolist() for name, x in session.weights().items()} == {"w": TABLE.tolist()}
    again = ipu.compile(ipu.load(tmp_path)).subgraph("three")
    assert homes(again) == homes(bundle.subgraph("three"))


def test_each_replicas_part_is_split_again():
    graph, y = build(lambda x, ids: bF.all_gather(x @ bF.per_replica([TABLE, -TABLE], "w").T))
    bundle = ipu.compile(graph, y, ipus=4, chip=SMALL)
    np.testing.assert_allclose(run(bundle, {"x": X}), [X @ TABLE.T, -X @ TABLE.T], atol=1e-5)
    assert len(homes(bundle.subgraph())) > 1


def test_new_weights_reach_the_parts():
    bundle = prepare(*build(lambda x, ids: x @ table().T), ipus=4, chip=SMALL, writable=True)
    with RewritableSession(bundle, device="sim") as session:
        session.take_weights(build(lambda x, ids: x @ bF.variable(-TABLE, "w").T)[0])
        np.testing.assert_allclose(session.run({"x": X}), -X @ TABLE.T, atol=1e-5)


def test_training_gives_the_whole_weights_and_state_of_an_unsplit_run(monkeypatch):
    monkeypatch.setitem(CHIPS, "bow", replace(SMALL, memory=RUNTIME_BYTES + 4 * ROOM))

    def untied(x, ids):
        head = bF.variable(TABLE[::-1].copy(), "head"), bF.variable(BIAS, "b")
        return bF.mean(bF.square(emit("Gemm", bF.embedding(table(), ids[1]) + x, *head, transB=1)))

    def session(ipus):
        graph, loss = build(untied)
        optimizer = bF.optimizers.SGD(1.0, momentum=0.9, weight_decay=0.1, no_decay=["head"])
        return ipu.Session(graph, loss=loss, optimizer=bF.optimizers.Accumulator(optimizer, 7), ipus=ipus, device="sim")

    def agree(found, expected):
        assert found.keys() == expected.keys()
        for key in expected:
            np.testing.assert_allclose(found[key], expected[key], atol=1e-5)

    with session(None) as whole, session(4) as split:
        assert len(homes(split._bind().only.subgraph)) > 1
        list(whole.stream([FEEDS] * 7))
        split.load_state(whole.state())
        for each in (whole, split):
            list(each.stream([FEEDS] * 7))
        agree(split.state(), whole.state())
        agree(split.weights(), whole.weights())
        agree(split.optimizer_state()["head"], whole.optimizer_state()["head"])
        assert abs(whole.weights()["b"] - BIAS).max() > 1e-3


def staged(x, ids):
    with bF.stage(0):
        return x @ table().T


@pytest.mark.parametrize(
    ("function", "trains", "message"),
    [
        (lambda x, ids: bF.sum(tied(table(), ids)), True, "it is trained, so .* one IPU. Untie or freeze it"),
        (lambda x, ids: bF.softmax(table(), 0) @ x[0], False, "'w' into parts by hand, since .* needs all of it"),
        (staged, False, "leaving the stages to the planner, which can split 'w'"),
    ],
)
def test_a_weight_that_cannot_be_split_is_refused_with_the_reason(function, trains, message):
    graph, y = build(function)
    with pytest.raises(PlanError, match=message):
        ipu.compile(graph, y, ipus=4, chip=SMALL, training=Training(y.name) if trains else None)
