"""Several entry points in one session, over the same variables."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu
from ipu import builder as bF
from ipu.builder.optimizers import SGD
from ipu.runtime import Device
from ipu.sim import popart
from support.graphs import normal

NAMES = ["add", "scale", "read", "nothing"]
W = [normal(4, 4, seed=seed) / 2 for seed in range(3)]


def ledger():
    with bF.Graph() as graph:
        total, weights = bF.variable(np.zeros(4), "total"), [bF.variable(w, f"w{i}") for i, w in enumerate(W)]
        x, rows = bF.placeholder("float32", [4], "x"), bF.placeholder("float32", [2, 4], "rows")

        def net(h):
            for w in weights:
                h = bF.tanh(h @ w)
            return h

        graph.add_subgraph("add", {"new": bF.assign(total, total + net(x)), "old": total})
        graph.add_subgraph("scale", bF.group(bF.assign(total, total * x)))
        graph.add_subgraph("read", {"y": net(rows) + total, "big": (rows > 0, total)})
        graph.add_subgraph("nothing", {})
    return graph


def net(h):
    for w in W:
        h = np.tanh(h @ w)
    return h


def check(session, calls):
    total = np.zeros(4)
    for seed, name in enumerate(calls):
        x, rows = normal(4, seed=seed), normal(2, 4, seed=seed)
        found = session.run({"read": {"rows": rows}, "nothing": {}}.get(name, {"x": x}), subgraph=name)
        if name == "add":
            np.testing.assert_allclose([found.old, found.new], [total, total + net(x)], atol=1e-5)
        elif name == "read":
            np.testing.assert_allclose(found.y, net(rows) + total, atol=1e-5)
            assert found.big[0].tolist() == (rows > 0).tolist()
        else:
            assert not found
        total = {"add": total + net(x), "scale": total * x}.get(name, total)
    np.testing.assert_allclose(session.weights()["total"], total, atol=1e-5)


@given(st.lists(st.sampled_from(NAMES), max_size=8), st.sampled_from([None, 2, 3]), st.sampled_from([None, 3]))
def test_any_order_of_calls_gives_what_numpy_does(calls, ipus, batches):
    check(ipu.Session(ledger(), subgraph=NAMES, device="sim", ipus=ipus, batches_per_step=batches), calls)


@pytest.mark.parametrize("ipus", [None, 2])
@pytest.mark.parametrize("merged_first", [False, True])
def test_a_bundle_keeps_them(tmp_path, ipus, merged_first):
    bundle = ipu.compile(ledger(), ipus=ipus)
    expected = (bundle if merged_first else ipu.compile(ledger(), ipus=ipus)).subgraph(NAMES)
    bundle.save(tmp_path)
    loaded = ipu.load(tmp_path)
    assert bool(loaded.merged) == merged_first
    session = ipu.Session(loaded, subgraph=NAMES[::-1], device="sim")
    assert session.plan == expected.plan and len(session.plan.ipus) == (ipus or 1)
    assert session.onnx.graph.node == expected.onnx.graph.node
    check(session, ["add", "read", "scale", "add", "read"])


def test_float16_keeps_one_variable_for_the_writer_and_the_reader():
    session = ipu.Session(ledger(), subgraph=["add", "read"], device="sim", precision="float16")
    new = session.run({"x": np.ones(4)}, subgraph="add").new
    assert session.run({"rows": np.zeros((2, 4))}, subgraph="read").big[1].tolist() == new.tolist()


def test_popart_gets_each_weight_once_and_reads_it_in_place(monkeypatch):
    made, real = [], popart.InferenceSession
    monkeypatch.setattr(popart, "InferenceSession", lambda **given: made.append(given) or real(**given))
    session = ipu.Session(ledger(), subgraph=NAMES, device="sim", ipus=2)
    ((given),), graph = made, session.onnx.graph
    options = given["userOptions"]
    assert given["fnModel"] == session.onnx.SerializeToString()
    assert options.aliasZeroCopy and not options.constantWeights and not options.enablePipelining
    assert sorted(x.name for x in graph.initializer) == ["total", "w0", "w1", "w2"]
    assert {"Loop", "If"} & {node.op_type for node in graph.node} == {"Loop"}


def stack(lengths, as_constants=False, depth=8):
    with bF.Graph() as graph:
        weights = [np.broadcast_to(np.float32(i), (1024, 1024)) for i in range(depth)]
        weights = list(map(bF.constant if as_constants else bF.variable, weights))
        for length in lengths:
            h = bF.placeholder("float32", [length, 1024])
            for w in weights:
                h = bF.relu(h @ w)
            graph.add_subgraph(str(length), h)
    return graph


@pytest.mark.parametrize("as_constants", [False, True])
@pytest.mark.parametrize("ipus", [1, 4])
def test_the_plan_holds_the_weights_once_and_takes_the_slowest_entry_points_time(ipus, as_constants):
    bundle = ipu.compile(stack([1, 64, 512], as_constants), ipus=ipus)
    merged, alone = bundle.subgraph(["1", "64", "512"]).plan, bundle.subgraph("512").plan
    assert sum(each.memory.weights for each in merged.ipus) == pytest.approx(8 * 2**22, rel=0.001)
    deeper = ipu.compile(stack([1, 64, 512], as_constants, 16), ipus=ipus).subgraph(["1", "64", "512"]).plan
    peaks = [max(each.memory.activations for each in plan.ipus) for plan in (merged, deeper)]
    assert peaks[1] < peaks[0] + 2**22  # copies of the weights would be counted here
    compute = [sum(stage.compute_seconds for stage in plan.stages) for plan in (merged, alone)]
    assert compute[1] < compute[0] < 1.2 * compute[1]
    assert merged.interval == merged.latency == pytest.approx(sum(stage.seconds for stage in merged.stages))


def test_streams_of_two_entry_points_may_be_interleaved():
    session = ipu.Session(ledger(), subgraph=["add", "read"], device="sim", batches_per_step=2)
    news = [result.new for result in session.stream([{"x": np.ones(4)}] * 3, subgraph="add")]
    np.testing.assert_allclose(news, [net(np.ones(4)) * n for n in (1, 2, 3)], atol=1e-5)


def test_the_variables_last_while_another_session_has_the_device():
    with Device("sim") as device:
        first, second = (ipu.Session(ledger(), subgraph=NAMES, device=device) for _ in range(2))
        stateless = ipu.Session(stack([1, 2]), subgraph=["1", "2"], device=device)
        for count in (1, 2):
            for session in (first, second):
                new = session.run({"x": np.ones(4)}, subgraph="add").new
                np.testing.assert_allclose(new, count * net(np.ones(4)), atol=1e-5)
            assert not stateless.run({"input": np.ones((1, 1024))}, subgraph="1").any()


def test_a_host_subgraph_shares_state_between_those_that_it_streams():
    def write_then_read(feeds, stream):
        list(stream("add", [feeds]))
        return next(stream("read", [{"rows": np.zeros((2, 4))}])).y[0]

    graph = ledger()
    graph.add_host_subgraph("default", write_then_read)
    np.testing.assert_allclose(ipu.Session(graph, device="sim").run({"x": np.ones(4)}), net(np.ones(4)), atol=1e-5)


def test_mistakes_name_the_subgraphs():
    session = ipu.Session(ledger(), subgraph=["add", "read"], device="sim")
    with pytest.raises(ipu.Error, match="runs the subgraphs 'add', 'read'. Name one"):
        session.run({"x": np.ones(4)})
    with pytest.raises(ipu.Error, match="'scale' is not one of them"):
        session.run({"x": np.ones(4)}, subgraph="scale")
    with pytest.raises(ipu.Error, match="Nothing was fed for 'rows'"):
        session.run({"x": np.ones(4)}, subgraph="read")
    with pytest.raises(ipu.Error, match="no subgraph 'write'"):
        ipu.Session(ledger(), subgraph=["add", "write"], device="sim")
    with bF.Graph() as graph:
        loss = bF.variable(1.0) * 2
    with pytest.raises(ipu.Error, match="trains takes only one"):
        ipu.Session(graph, subgraph=["a", "b"], loss=loss, optimizer=SGD(0.1), device="sim")


def test_an_entry_point_without_stages_runs_where_its_variable_is():
    with bF.Graph() as graph:
        x, total = bF.placeholder("float32", [], "x"), bF.variable(0.0, "total")
        with bF.stage(0):
            square = x * x
        with bF.stage(1):
            graph.add_subgraph("add", bF.assign(total, total + square))
        graph.add_subgraph("halve", bF.assign(total, total / 2) + x)
    session = ipu.Session(graph, subgraph=["halve", "add"], device="sim")
    assert [session.run({"x": 4}, subgraph=name) for name in ("add", "halve", "add")] == [16, 12, 24]


def test_replicas_that_would_not_share_an_assignment_are_warned_of():
    with pytest.warns(UserWarning, match="Each replica has its own variables"):
        ipu.Session(ledger(), subgraph=NAMES, device="sim", replicas=2)


def test_state_can_be_read_after_the_bundle_was_overwritten(tmp_path):
    ipu.compile(ledger()).save(tmp_path)
    session = ipu.Session(ipu.load(tmp_path), subgraph=NAMES, device="sim")
    session.run({"x": np.ones(4)}, subgraph="add")
    before = session.weights()
    (tmp_path / "weights.bin").write_bytes(b"")
    np.testing.assert_equal(session.weights(), before)
