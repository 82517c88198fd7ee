"""Weights divided among replicas, against the undivided arithmetic in NumPy."""

import json

import numpy as np
import pytest

import ipu
from ipu import builder as bF
from ipu.compiler import Training
from ipu.ir import serde
from ipu.ir.dtypes import FLOAT16, Info
from ipu.ir.weights import Absent
from support.compiling import run
from support.graphs import normal

UP, DOWN, GAIN, X = normal(16, 32, seed=1) / 4, normal(32, 16, seed=2) / 6, normal(32, seed=3), normal(3, 16, seed=4)


def network(count):
    with bF.Graph() as graph:
        h = bF.placeholder("float32", X.shape, "x")
        for index in range(2):
            with bF.layer(f"layer{index}"):
                gain = bF.per_replica(np.split(GAIN, count), "gain")
                inner = bF.tanh(h @ bF.per_replica(np.split(UP, count, 1), "up")) * (gain * 2)
                h = h + bF.all_reduce(inner @ bF.per_replica(np.split(DOWN, count), "down"))
        graph.add_subgraph("default", {"y": h, "inner": bF.all_gather(inner)})
    return graph


def check(found, x, count, tolerance=1e-5):
    for _ in range(2):
        inner = np.tanh(x @ UP) * GAIN * 2
        x = x + inner @ DOWN
    np.testing.assert_allclose(found["y"], x, atol=tolerance * abs(x).max())
    np.testing.assert_allclose(found["inner"], np.stack(np.split(inner, count, 1)), atol=tolerance * abs(inner).max())
    assert found["y"].shape == x.shape


@pytest.mark.parametrize(("count", "ipus"), [(1, 1), (2, 1), (4, 2), (8, 1)])
def test_the_replicas_compute_what_one_would(count, ipus):
    with ipu.Session(network(count), device="sim", ipus=ipus) as session:
        check(session.run({"x": X}), X, count)
        feeds = [X * scale for scale in range(1, 6)]
        for x, found in zip(feeds, list(session.stream({"x": x} for x in feeds))):
            check(found, x, count)
        assert (session.plan.tensor_parallel, len(session.plan.ipus)) == (count, ipus)
        assert (session.weights()["layer0/down"].reshape(DOWN.shape) == DOWN).all()


def test_float16_converts_the_parts_and_the_collectives():
    bundle = ipu.compile(network(4), precision="float16")
    check(run(bundle, {"x": X}), X, 4, 1e-2)
    assert bundle.subgraph().model.variables["layer1/up"].dtype == FLOAT16


def test_popart_gets_stacked_parts_and_broadcast_inputs():
    model = ipu.compile(network(4)).onnx
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert [tensor.dims for tensor in model.graph.initializer if tensor.name == "layer0/up"] == [[4, 16, 8]]
    assert metadata["__replicated_stream_mode/x"] == "0"  # Broadcast
    assert (metadata["__comm_group_type/layer0/up"], metadata["__comm_group_size/layer0/up"]) == ("1", "1")
    with pytest.raises(ipu.Error, match="differ between replicas, which an import would lose"):
        ipu.compile(model)


@pytest.mark.parametrize("external", [False, True])
def test_a_bundle_keeps_the_parts_once(external, tmp_path, monkeypatch):
    if external:
        monkeypatch.setattr(serde, "MAX_MODEL_BYTES", 2000)
        monkeypatch.setattr("ipu.compiler.bundle.subgraph.INLINE_BYTES", 100)
    compiled = ipu.compile(network(4), ipus=2)
    check(run(compiled, {"x": X}), X, 4)
    compiled.save(tmp_path / "one")
    ipu.load(tmp_path / "one").save(tmp_path / "two")
    for options in ({}, {"ipus": 1}, {"replicas": 4}):
        check(run(ipu.load(tmp_path / "two"), {"x": X}, **options), X, 4)
    assert (tmp_path / "two/weights.bin").stat().st_size == 2 * (UP.nbytes + DOWN.nbytes + GAIN.nbytes)
    assert json.loads((tmp_path / "two/manifest.json").read_text())["version"] == 3


def test_each_replica_keeps_its_state_while_another_session_has_the_device():
    with bF.Graph() as graph:
        step, total = bF.per_replica(np.float32([1, 10])), bF.variable(np.float32(0), "total")
        totals = bF.all_gather(bF.assign(total, total + step))
    with ipu.runtime.Device("sim") as device:
        first, second = (ipu.Session(graph, totals, device=device) for _ in range(2))
        assert [each.run({}).tolist() for each in (first, second, first)] == [[1, 10], [1, 10], [2, 20]]
        assert first.weights()["total"].tolist() == [2, 20]


def test_entry_points_meet_inside_their_loops():
    with bF.Graph() as graph:
        x, kept = bF.placeholder("float32", X.shape, "x"), bF.variable(np.zeros([3, 8], np.float32), "kept")
        graph.add_subgraph("put", bF.group(bF.assign(kept, x @ bF.per_replica(np.split(UP, 4, 1)))))
        graph.add_subgraph("get", bF.all_reduce(kept @ bF.per_replica(np.split(DOWN, 4))))
    with ipu.Session(graph, subgraph=["put", "get"], device="sim") as session:
        session.run({"x": X}, subgraph="put")
        np.testing.assert_allclose(session.run({}, subgraph="get"), X @ UP @ DOWN, atol=1e-5)


def test_the_plan_counts_one_part_and_the_time_on_the_links():
    def plan(count, rows=4096):
        with bF.Graph() as graph:
            x = bF.placeholder("float16", [rows, 1], "x")
            part = bF.per_replica([Absent(Info((1, 4096), FLOAT16), "w")] * count)
            y = bF.sum(bF.all_reduce(x * part))
        return ipu.compile(graph, y).plan

    one, eight = plan(1), plan(8)
    assert one.ipus[0].memory.weights == eight.ipus[0].memory.weights == 8192
    on_links = 2 * 7 / 8 * 4096 * 4096 * 2 / 64e9
    assert on_links < eight.interval - one.interval < 1.2 * on_links


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bF.per_replica([X] * 3), "powers of two"),
        (lambda: bF.per_replica([]), "powers of two"),
        (lambda: bF.per_replica([X, UP]), "one shape and dtype"),
        (lambda: [bF.per_replica([X] * 2), bF.per_replica([X] * 4)], "4 parts, but the graph is for 2"),
        (lambda: [bF.all_reduce(bF.constant(X)), bF.per_replica([X] * 2)], "before any all_reduce"),
        (lambda: bF.all_gather(bF.per_replica([X > 0] * 2)), "needs one of float32"),
    ],
)
def test_building_refuses(build, message):
    with bF.Graph(), pytest.raises(ipu.Error, match=message):
        build()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicas": 2}, "cannot run on 2"),
        ({"ipus": 32}, "exceed the 64"),
        ({"training": Training("y")}, "no gradient"),
        ({"precision": "float16", "calibration": {"x": X}}, "calibration runs only one"),
    ],
)
def test_compiling_refuses(options, message):
    with pytest.raises(ipu.Error, match=message):
        ipu.compile(network(4), **options)
