"""The infeed's rate against memcpy's, and its peak memory as the stream grows.

python benchmarks/infeed.py
"""

from __future__ import annotations

import multiprocessing
import resource
import threading
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from timing import ratio, spread

import ipu
from ipu import builder as bF
from ipu import infeed
from ipu.cli.output import print_table

# A batch's shape, and how it is cut among 4 cores if it is.
CASES = [
    ((1, 3, 800, 1344), None),
    ((16, 3, 224, 224), None),
    ((8, 3, 800, 1344), None),
    ((16, 3, 224, 224), (4, 1, 1, 1)),
    ((1, 3, 800, 1344), (1, 1, 2, 2)),
]
BYTES_A_ROUND, ROUNDS = 2**30, 15


def build(shape: tuple[int, ...], dims: tuple[int, ...] | None) -> tuple:
    with bF.Graph() as graph:
        if dims:
            queue = infeed.PartitionedInfeedQueue(1, infeed.DeviceAssignment(num_cores_per_replica=4), 0, [dims])
        else:
            queue = infeed.InfeedQueue(1)
        enqueue = queue.generate_enqueue_ops([[bF.placeholder("float32", shape, "x")]])
        return graph, enqueue, bF.max(queue.generate_dequeue_op()[0])


def seconds(produce, consume, count: int) -> float:
    producer = threading.Thread(target=lambda: [produce() for _ in range(count)])
    start = time.perf_counter()
    producer.start()
    for _ in range(count):
        consume()
    producer.join()
    return time.perf_counter() - start


def rates(shape: tuple[int, ...], dims: tuple[int, ...] | None) -> list[str]:
    """From the enqueue op to the feeds that Session is handed, against a copy into one warm buffer."""
    graph, enqueue, _ = build(shape, dims)
    batch = np.random.default_rng(0).random(shape, np.float32)
    target, count = batch.copy(), BYTES_A_ROUND // batch.nbytes
    pairs = [
        (
            seconds(lambda: enqueue.run({"x": batch}), graph.infeeds[0].dequeue, count),
            seconds(lambda: np.copyto(target, batch), lambda: None, count),
        )
        for _ in range(ROUNDS)
    ]
    ours, memcpy = ([count * batch.nbytes / taken / 1e9 for taken in times] for times in zip(*pairs))
    return [spread(ours, 1), spread(memcpy, 1), ratio(ours, memcpy)]


def peak_mib(count: int) -> float:
    """Peak memory of a process that sends `count` batches through the infeed and a Session."""
    shape = CASES[0][0]
    graph, enqueue, largest = build(shape, None)
    with ipu.Session(graph, {"largest": largest}, device="sim") as session:
        seconds(lambda: session.run(enqueue, feed_dict={"x": np.ones(shape, "float32")}), session.run, count)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    peaks = []
    for count in (200, 2000):  # first, because a child's peak starts at its parent's
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            peaks.append([count, f"{fresh.submit(peak_mib, count).result():.0f}"])
    print_table(["batches", "peak MiB"], peaks)
    rows = [[list(shape), list(dims) if dims else "", *rates(shape, dims)] for shape, dims in CASES]
    print_table(["float32 batch", "partitioned", "infeed GB/s", "memcpy GB/s", "ratio"], rows)


if __name__ == "__main__":
    main()
