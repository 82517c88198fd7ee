"""The queues at run time, seen from where Session stands."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import ipu
from ipu import builder as bF
from ipu import infeed
from ipu.infeed import DeviceAssignment, InfeedClosed, Topology


def two_shards(shape=(2,), **options):
    with bF.Graph() as graph:
        queue = infeed.InfeedQueue(1, **options)
        queue.set_number_of_shards(2)
        ops = queue.split_inputs_and_generate_enqueue_ops([bF.placeholder("int32", shape, "x")])
        queue.generate_dequeue_op()
    (source,) = graph.infeeds
    return queue, ops, lambda: [int(x.flat[0]) for feeds in source.dequeue() for x in feeds.values()], source


def test_a_feed_may_be_reused_and_a_dequeued_array_kept():
    _, ops, _, source = two_shards()
    buffer, kept = np.zeros(2, "int32"), []
    for step in range(5):
        buffer[:] = step
        ops.run({"x": buffer})
        buffer[:] = -1
        kept.append(source.dequeue()[0][source.inputs[0]][:1])
    assert np.concatenate(kept).tolist() == [0, 1, 2, 3, 4]


def test_a_full_queue_blocks_until_a_batch_is_taken_or_it_closes():
    _, ops, take, source = two_shards(depth=1)
    ops.run({"x": [0, 1]})
    with ThreadPoolExecutor(1) as pool:
        second, third = (pool.submit(ops.run, {"x": [n, n + 1]}) for n in (2, 4))
        blocked = not wait([second], timeout=0.1).done
        first = take()
        second.result(30)
        source.close()
    assert blocked and first == [0, 1] and isinstance(third.exception(), InfeedClosed)


def test_batches_stay_whole_with_several_producers():
    _, ops, take, _ = two_shards(depth=1)
    with ThreadPoolExecutor(4) as pool:
        for number in range(200):
            pool.submit(ops.run, {"x": [number, number]})
        assert sorted([take() for _ in range(200)]) == [[number, number] for number in range(200)]


def test_each_op_may_run_by_itself():
    _, ops, take, _ = two_shards()
    for op in reversed(ops):
        op.run({"x": [1, 2]})
        op.run({"x": [3, 4]})
    assert [take(), take()] == [[1, 2], [3, 4]]


def test_closing_delivers_what_is_waiting():
    queue, ops, take, _ = two_shards()
    with queue:
        ops.run({"x": [1, 2]})
    assert take() == [1, 2]
    with pytest.raises(InfeedClosed):
        take()


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({}, "nothing was fed for 'x'"),
        ({"x": [[1, 2]]}, r"shape \[2\], but was fed \[1, 2\]"),
        ({"x": [1, 2**40]}, "does not fit int32"),
        ({"x": [1, 0.5]}, "does not fit int32"),
    ],
)
def test_a_bad_feed_is_raised_on_both_sides(feeds, message):
    _, ops, take, _ = two_shards()
    ops.run({"x": [1, 2]})
    with pytest.raises(ipu.Error, match=message):
        ops.run(feeds)
    assert take() == [1, 2]
    with pytest.raises(ipu.Error, match=message):
        take()


@pytest.mark.parametrize("guarded", [False, True])
def test_what_kills_the_producers_thread_reaches_the_consumer(guarded, monkeypatch):
    queue, ops, take, _ = two_shards()
    reported = []
    monkeypatch.setattr(threading, "excepthook", reported.append)

    def produce():
        if guarded:
            with queue:
                raise OSError("disk gone")
        ops.run({"x": [1, 2]})
        raise OSError("disk gone")

    (thread := threading.Thread(target=produce)).start()
    assert guarded or take() == [1, 2]
    with pytest.raises(OSError, match="disk gone"):
        take()
    thread.join()
    assert len(reported) == 1


def test_memory_does_not_grow_with_the_stream():
    _, ops, take, _ = two_shards((2, 2**15), depth=2)
    batch = np.zeros((2, 2**15), "int32")
    tracemalloc.start()
    producer = threading.Thread(target=lambda: [ops.run({"x": batch}) for _ in range(300)])
    producer.start()
    for _ in range(300):
        take()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * batch.nbytes


def test_a_computed_tensor_cannot_be_enqueued():
    with bF.Graph(), pytest.raises(ipu.Error, match="only placeholders and arrays"):
        infeed.InfeedQueue(1).generate_enqueue_ops([[bF.placeholder("int32", [2]) + 1]])


def test_a_second_host_feeds_its_own_replicas():
    topology = Topology(mesh_shape=[4, 2], device_coordinates=[[[x, task] for x in range(4)] for task in range(2)])
    assignment = infeed.device_assignment(topology, computation_shape=[1, 1, 1, 2], num_replicas=3)
    assert assignment.host_device(replica=2, job="worker") == "/job:worker/task:1/device:CPU:0"
    assert (assignment.coordinates(1, 1), assignment.tpu_device(1, 1)) == ((3, 0), "/task:0/device:IPU:3")
    assert [assignment.lookup_replicas(task, 0) for task in (0, 1)] == [[0, 1], [2]]
    ops = infeed.PartitionedInfeedQueue(1, assignment, 1, [[2]]).generate_enqueue_ops([[np.arange(4)]])
    assert [(op.device, op.device_ordinal) for op in ops] == [("/task:1/device:CPU:0", n) for n in (0, 1)]
    with pytest.raises(ipu.Error, match="host 1 has only 1 replicas"):
        infeed.PartitionedInfeedQueue(1, assignment, 1, [[2]]).generate_enqueue_ops([[np.arange(4)]] * 2)
    with pytest.raises(ipu.Error, match="= 10, but there are 8"):
        DeviceAssignment.build(topology, [2], num_replicas=5)
    with pytest.raises(ipu.Error, match="assigned twice"):
        DeviceAssignment(topology, [[[0, 0]], [[0, 0]]])


def test_placeholders_follow_a_pipelines_structure():
    shapes = {"label": (), "source": {"ids": [5], "boxes": [(3, 4), [2]]}}
    dtypes = {"source": {"boxes": ["float32", np.bool_], "ids": np.int64}, "label": "int32"}
    with bF.Graph():
        made = infeed.make_placeholders(shapes, dtypes, batch_size=8)
        assert [(x.name, x.shape, x.dtype) for x in (made.label, made.source.ids, *made.source.boxes)] == [
            ("label", (8,), "int32"),
            ("source.ids", (8, 5), "int32"),
            ("source.boxes.0", (8, 3, 4), "float32"),
            ("source.boxes.1", (8, 2), "bool"),
        ]
        assert infeed.make_placeholders([3], "float16").shape == (3,)
        with pytest.raises(ipu.Error, match="at source, the shapes"):
            infeed.make_placeholders({**shapes, "source": {"ids": [5]}}, dtypes)
        with pytest.raises(ipu.Error, match="every size fixed"):
            infeed.make_placeholders({"a": [None]}, {"a": "int32"})
