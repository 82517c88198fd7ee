"""A variable of which a graph changes a part is not copied, and nothing can tell."""

import tracemalloc

import numpy as np
import pytest

import ipu
from ipu import builder as bF
from ipu.builder.tensor import emit


def written(x, at, row, op="DynamicUpdate"):
    given = [x, bF.cast(at.reshape(1), "uint32"), *([] if op == "DynamicZero" else [row[None]])]
    return emit(op, *given, domain="ai.graphcore", axes=[0], sizes=[1])


def table_graph(rows=5, width=3):
    start = np.arange(rows * width, dtype=np.float32).reshape(rows, width)
    with bF.Graph() as graph:
        table = bF.variable(start, "table")
        at, row = bF.placeholder("int32", [], "at"), bF.placeholder("float32", [width], "row")
    return graph, start, table, at, row


def numpy_written(x, at, row, op):
    x = x.copy()
    x[at] = {"DynamicUpdate": row, "DynamicAdd": x[at] + row, "DynamicZero": 0}[op]
    return x


READERS = {
    "the old value, asked for after the write": lambda xp, old, new: old.sum(0),
    "the new value": lambda xp, old, new: new.sum(0),
    "both in one op": lambda xp, old, new: (new - old).sum(0),
    "the old value itself": lambda xp, old, new: old,
    "the new value itself": lambda xp, old, new: new,
    "the old value through a branch": lambda xp, old, new: (
        old * 1 if xp is np else bF.cond(old.sum() > -1e9, lambda: old, lambda: old * 2)
    ),
}


@pytest.mark.parametrize("op", ["DynamicUpdate", "DynamicAdd", "DynamicZero"])
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("entries", [1, 2])
def test_readers_see_what_they_would_with_copies(op, reader, entries):
    graph, start, table, at, row = table_graph()
    with graph:
        new = written(table, at, row, op)
        graph.add_subgraph("write", [bF.group(bF.assign(table, new)), READERS[reader](bF, table, new)])
        graph.add_subgraph("read", table * 1)
    expected, kept = start.copy(), []
    with ipu.Session(graph, subgraph=["write", "read"][:entries]) as session:
        for step in range(4):
            feeds = {"at": (3 * step) % 5, "row": np.float32([step, 7, -1])}
            old, expected = expected, numpy_written(expected, *feeds.values(), op)
            feeds = {"at": feeds["at"]} if op == "DynamicZero" else feeds
            kept.append((session.run(feeds, subgraph="write")[1], READERS[reader](np, old, expected)))
            kept += [(session.weights()["table"], expected)] if step == 1 else []
    for found, wanted in kept:
        np.testing.assert_array_equal(found, wanted)
    assert start[0, 1] == 1  # the user's array


def test_a_write_allocates_nothing_like_the_variable():
    graph, start, table, at, row = table_graph(rows=4096, width=256)
    with graph:
        graph.add_subgraph("write", [bF.group(bF.assign(table, written(table, at, row))), table[7].sum()])
        graph.add_subgraph("read", table[9, :2])
    with ipu.Session(graph, subgraph=["write", "read"]) as session:
        held = session._executables[0].session._replica_weights
        session.run({"at": 7, "row": np.ones(256)}, subgraph="write")
        before = held[0]["table"]
        tracemalloc.start()
        try:
            assert session.run({"at": 9, "row": np.ones(256)}, subgraph="write")[1] == 256
            assert tracemalloc.get_traced_memory()[1] < start.nbytes / 20
        finally:
            tracemalloc.stop()
        assert held[0]["table"] is before
        with pytest.raises(Exception, match="index 4096, outside 0 to 4095"):
            session.run({"at": 4096, "row": np.ones(256)}, subgraph="write")


def parallel_graph(condition):
    with bF.Graph() as graph:
        own = bF.per_replica([np.float32([1]), np.float32([2])], "own")
        x = bF.placeholder("float32", [1], "x")
        total = bF.while_loop(lambda y: condition(y, own), lambda y: bF.all_reduce(y * own), x, max_iterations=5)
    return graph, total


def test_replicas_meet_inside_a_loop():
    with ipu.Session(*parallel_graph(lambda y, own: y.sum() < 20)) as session:
        assert session.run({"x": [1]}).tolist() == [27]


def test_replicas_that_would_wait_for_ever_are_an_error():
    with ipu.Session(*parallel_graph(lambda y, own: (y * own).sum() < 10)) as session:  # noqa: SIM117
        with pytest.raises(Exception, match="replicas take different ways through"):
            session.run({"x": [1]})
