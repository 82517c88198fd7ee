"""Session on the simulator: feeds, streams, pipelines and replicas."""

import itertools
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu
from ipu import builder as bF
from support.graphs import normal

W = normal(3, 3)


def model(stages=1):
    """Every stage reads the input and the one weight, which PopART would refuse as written."""
    with bF.Graph() as graph:
        y = x = bF.placeholder("float32", [1, 3], name="x")
        w = bF.variable(W, name="w")
        for stage in range(stages):
            with bF.stage(stage):
                y = bF.tanh(y @ w) + x
    return graph, y


def expected(x, stages=1):
    y = x
    for _ in range(stages):
        y = np.tanh(y @ W) + x
    return y


@given(st.integers(1, 4), st.sampled_from([1, 2, 4]), st.integers(0, 19), st.sampled_from([None, 1, 5]))
def test_each_sample_comes_back_once_in_order(stages, replicas, count, batches):
    graph, y = model(stages)
    samples = normal(count, 1, 3)
    with ipu.Session(graph, {"y": y}, device="sim", replicas=replicas, batches_per_step=batches) as session:
        results = [result.y for result in session.stream({"x": x} for x in samples)]
        np.testing.assert_allclose(np.reshape(results, samples.shape), expected(samples, stages), atol=1e-5)
        np.testing.assert_allclose(session.run({"x": W[:1]})["y"], expected(W[:1], stages), atol=1e-5)
        assert list(session.weights()) == ["w"]
        assert (session.profile()["ipus"], session.profile()["replicas"]) == (stages, replicas)


def test_a_producer_may_reuse_its_buffer():
    def feeds(buffer=np.zeros((1, 3), np.float32)):  # noqa: B008
        for value in range(10):
            buffer[:] = value
            yield {"x": buffer}

    graph, _ = model()
    with ipu.Session(graph, bF.Tensor("x", graph), device="sim", replicas=4) as session:
        assert [x[0, 0] for x in session.stream(feeds())] == list(range(10))


def test_results_before_a_bad_feed_arrive_and_then_its_error():
    with ipu.Session(*model(2), device="sim") as session:
        stream = session.stream([{"x": W[:1]}, {"x": W[1:2]}, {"x": W}])
        assert len(list(itertools.islice(stream, 2))) == 2
        with pytest.raises(ipu.Error, match=r"'x' has shape \[3, 3\], but the model was built for \[1, 3\]"):
            next(stream)


def test_leaving_an_endless_stream_ends_its_thread():
    before = set(threading.enumerate())
    with ipu.Session(*model(), device="sim") as session:
        stream = session.stream(itertools.repeat({"x": W[:1]}))
        next(stream)
        stream.close()
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()


def test_a_variable_that_changes_is_refused_in_two_stages_of_one_ipu():
    with bF.Graph() as graph:
        x, total = bF.placeholder("int32", [], name="x"), bF.variable(0, name="total")
        with bF.stage(0):
            x = x + total
        with bF.stage(1):
            x = x * 2
        with bF.stage(2, ipu=0):
            update = bF.assign(total, x)
    with pytest.raises(ipu.Error, match=r"'total' is assigned, and used in stages \[0, 2\]"):
        ipu.Session(graph, update, device="sim")


def test_padding_never_updates_a_variable():
    with bF.Graph() as graph:
        x, total = bF.placeholder("int32", [], name="x"), bF.variable(0, name="total")
        with bF.stage(0):
            doubled = x * 2
        with bF.stage(1):
            update = bF.group(bF.assign(total, total + doubled))
    with ipu.Session(graph, {"update": update}, device="sim") as session:
        assert session.run({"x": 1}) == {"update": None}
        assert len(list(session.stream({"x": value} for value in (2, 3, 4, 5, 6)))) == 5
        assert session.weights()["total"] == 42


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, r"Nothing was fed for 'ids' \(int32\[2\]\)"),
        ({"idz": [1, 2]}, "no input 'idz'. Its inputs are 'ids'"),
        ({"ids": [1, 2**40]}, "'ids' holds 1099511627776, which does not fit int32"),
        ({"ids": [1, 2.5]}, "2.5, which does not fit"),
        ({"ids": ["a", "b"]}, "numbers are needed"),
        (np.ones(2), "a mapping"),
    ],
)
def test_bad_feeds(feeds, message):
    with bF.Graph() as graph:
        y = bF.placeholder("int64", [2], name="ids") + 1
    with ipu.Session(graph, y, device="sim") as session, pytest.raises(ipu.Error, match=message):
        session.run(feeds)


def test_named_subgraphs_and_an_empty_one():
    graph, y = model()
    graph.add_subgraph("default", {"out": {"y": y}}, {"features": {"first": bF.Tensor("x", graph)}})
    graph.add_subgraph("empty", {}, {})
    with ipu.Session(graph, device="sim") as session:
        np.testing.assert_allclose(session.run({"features": {"first": W[:1]}}).out.y, expected(W[:1]), atol=1e-6)
    with ipu.Session(graph, device="sim", subgraph="empty") as session:
        assert session.run({}) == {}


def test_auto_says_what_it_took(capsys):
    with ipu.Session(*model()) as session:
        assert session.device == "sim"
    assert "simulator" in capsys.readouterr().err
    with pytest.raises(ipu.Error, match="closed"):
        session.run({"x": W[:1]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "ipu"}, "SDK is not enabled.*source"),
        ({"device": "gpu"}, "not a device"),
        ({"replicas": 3}, "1, 2, 4"),
    ],
)
def test_impossible_devices(options, message):
    with pytest.raises(ipu.Error, match=message):
        ipu.Session(*model(), **{"device": "sim", **options})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicas": 32}, "32 replicas x 4 IPUs is more than the 64"),
        ({"batches_per_step": 4.5}, "whole number above 0"),
        ({"batches_per_step": -3}, "whole number above 0"),
    ],
)
def test_impossible_counts_are_refused(options, message):
    with pytest.raises(ipu.Error, match=message):
        ipu.Session(*model(3), device="sim", **options)


def test_counts_may_be_numpy_integers():
    with ipu.Session(*model(2), device="sim", replicas=np.int64(2), batches_per_step=np.int32(3)) as session:
        np.testing.assert_allclose(session.run({"x": W[:1]}), expected(W[:1], 2), rtol=1e-5)


def test_no_feed_is_dropped_in_silence():
    with ipu.Session(*model(), device="sim") as session, pytest.raises(ipu.Error, match="feeds twice"):
        session.run({"x": W[:1]}, feed_dict={"x": W[1:2]})
