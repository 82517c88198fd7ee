"""The queues with a Session: shards reach their replicas, and parts their IPUs."""

import math
import runpy
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ipu
from ipu import builder as bF
from ipu import infeed
from ipu.ir.graph import IPU_NUMBER
from support.pod import ROOT


def partitioned(shape, dims, replicas=1, cores=None):
    assignment = infeed.DeviceAssignment(num_replicas=replicas, num_cores_per_replica=cores or math.prod(dims))
    queue = infeed.PartitionedInfeedQueue(1, assignment, 0, [dims])
    return queue, queue.generate_enqueue_ops([[bF.placeholder("int32", shape, f"x{r}")] for r in range(replicas)])


@pytest.mark.parametrize("arguments", [[], ["--partitioned"]])
def test_the_ported_program(arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["tpu_infeed.py", *arguments])
    runpy.run_path(str(ROOT / "examples" / "tpu_infeed.py"), run_name="__main__")
    expected = [f"step {step}: {[step * tokens for tokens in range(1, 9)]}" for step in range(20)]
    assert capsys.readouterr().out.splitlines() == expected


def test_each_replica_computes_on_its_own_shard():
    with bF.Graph() as graph:
        queue = infeed.InfeedQueue(shard_dimensions=[1])
        queue.set_number_of_shards(4)
        x = bF.placeholder("float32", [2, 8])
        enqueue = queue.split_inputs_and_generate_enqueue_ops([x])
        total = bF.sum(queue.generate_dequeue_op()[0])
    with ipu.Session(graph, {"total": total}, replicas=4) as session:
        session.run(enqueue, feed_dict={x: np.arange(16).reshape(2, 8)})
        assert session.run().total.tolist() == [18, 26, 34, 42]


@given(st.lists(st.tuples(st.integers(1, 5), st.sampled_from([1, 2, 4])), min_size=1, max_size=2), st.integers(1, 2))
def test_the_parts_join_to_what_was_fed(axes, replicas):
    shape, dims = zip(*axes)
    with bF.Graph() as graph:
        queue, enqueue = partitioned(shape, dims, replicas)
        (x,) = queue.generate_dequeue_op()
        y = x + 1
    fed = np.arange(replicas * math.prod(shape)).reshape(replicas, *shape)
    with ipu.Session(graph, {"y": y}, replicas=replicas) as session:
        session.run(enqueue, feed_dict={f"x{r}": fed[r] for r in range(replicas)})
        assert session.run().y.tolist() == (fed + 1 if replicas > 1 else fed[0] + 1).tolist()


@pytest.mark.parametrize(("dims", "totals"), [([4], [1, 5, 9, 6]), (None, [21] * 4)])
def test_each_part_is_streamed_to_its_own_ipu(dims, totals):
    with bF.Graph() as graph:
        queue, enqueue = partitioned([7], dims, cores=4)
        queue.generate_dequeue_op()
        sums = []
        for core, (part,) in enumerate(queue.partitions):
            with bF.stage(core):
                sums.append(bF.sum(part))
    users = [[n.attrs[IPU_NUMBER] for n in graph.model.nodes if name in n.inputs] for name in graph.infeeds[0].inputs]
    assert users == [[0], [1], [2], [3]]
    with ipu.Session(graph, {"sums": sums}) as session:
        session.run(enqueue, feed_dict={"x0": np.arange(7)})
        assert session.run().sums == totals


def test_an_unplaced_dequeue_joins_in_the_enclosing_stage():
    with bF.Graph() as graph:
        queue, _ = partitioned([8], [4])
        with bF.stage(0):
            queue.generate_dequeue_op(tpu_device=None)
    assert {node.attrs[IPU_NUMBER] for node in graph.model.nodes} == {0}


def test_number_of_partitions_groups_shards_into_replicas():
    with bF.Graph() as graph:
        queue = infeed.InfeedQueue(1, number_of_partitions=2)
        enqueue = queue.generate_enqueue_ops([[np.full(1, shard)] for shard in range(4)])
        (x,) = queue.generate_dequeue_op()
    with ipu.Session(graph, {"x": x}, replicas=2) as session:
        session.run(enqueue)
        assert session.run().x.tolist() == [[0, 1], [2, 3]]


def test_closing_the_session_wakes_a_waiting_consumer():
    with bF.Graph() as graph:
        queue = infeed.InfeedQueue(1)
        enqueue = queue.generate_enqueue_ops([[np.float32(3)]])
        y = queue.generate_dequeue_op()[0] * 2
    with ThreadPoolExecutor(1) as pool:
        with ipu.Session(graph, {"y": y}) as session:
            session.run(enqueue)
            first, second = pool.submit(session.run), pool.submit(session.run)
            assert first.result(60).y == 6
        assert isinstance(second.exception(60), ipu.Error)


def test_ctrl_c_frees_a_blocked_producer_and_a_blocked_consumer():
    program = """
import signal, threading, ipu
from ipu import builder as bF, infeed
signal.signal(signal.SIGINT, signal.default_int_handler)
with bF.Graph() as graph:
    full, empty = infeed.InfeedQueue(1, depth=1), infeed.InfeedQueue(1, ["int32"], [[]])
    enqueue = full.generate_enqueue_ops([[1]])
    full.generate_dequeue_op()
    y = empty.generate_dequeue_op()[0] + 1
with ipu.Session(graph, y) as session:
    session.run(enqueue)
    threading.Thread(target=lambda: [print(flush=True), session.run(enqueue)]).start()
    session.run()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        said = child.communicate(timeout=60)[1]
    assert b"KeyboardInterrupt" in said and b"InfeedClosed" not in said


@pytest.mark.parametrize("declared", [True, False])
def test_one_call_enqueues_and_fetches(declared):
    with bF.Graph() as graph:
        queue, enqueue = partitioned([4], [2])
        y = queue.generate_dequeue_op()[0] * 2
    with ipu.Session(graph, y if declared else None) as session:
        for start in (0, 4):
            done, found = session.run([enqueue, y], feed_dict={"x0": np.arange(start, start + 4)})
            assert done == [None, None] and found.tolist() == list(range(2 * start, 2 * start + 8, 2))
