"""A TPU decoder's input path, as Lingvo's GShardDecode writes it, with only its imports changed.

python examples/tpu_infeed.py [--partitioned]
"""

from __future__ import annotations

import sys
import threading

import numpy as np

import ipu
from ipu import builder as bF
from ipu import infeed as tpu_feed
from ipu.infeed import DeviceAssignment, get_zero_batch

BATCH_SIZE, MAX_LEN, PARTITIONS, STEPS = 8, 16, 4, 20


def config_infeed(device_assignment: DeviceAssignment, partitioned: bool) -> tuple:
    """The queue, its placeholders and its enqueue op."""
    zero_batch = get_zero_batch(batch_size=BATCH_SIZE, max_len=MAX_LEN)
    placeholders = [bF.placeholder(x.dtype, shape=x.shape) for x in zero_batch]
    if not partitioned:
        queue = tpu_feed.InfeedQueue(number_of_tuple_elements=len(zero_batch))
        enqueue = queue.split_inputs_and_generate_enqueue_ops(placeholders, device_assignment=device_assignment)
        return queue, placeholders, enqueue

    host = device_assignment.host_device(replica=0, job="worker")  # /job:worker/task:0/device:CPU:0
    fields = dict(field.split(":", 1) for field in host.split("/")[1:])
    rows_only = [[PARTITIONS, *np.ones(x.ndim - 1, int)] for x in zero_batch]
    queue = tpu_feed._PartitionedInfeedQueue(len(zero_batch), device_assignment, int(fields["task"]), rows_only)
    return queue, placeholders, queue.generate_enqueue_ops([placeholders])


def make_batch(step: int) -> tuple[np.ndarray, ...]:
    """Row r of step s has the key (s, r), and r + 1 tokens with the id s."""
    batch = get_zero_batch(batch_size=BATCH_SIZE, max_len=MAX_LEN)
    key, ids, segment_ids = batch[:3]
    for row in range(BATCH_SIZE):
        key[row], ids[row, : row + 1], segment_ids[row, : row + 1] = (step, row), step, 1
    return batch


def main() -> None:
    with bF.Graph() as graph:
        assignment = DeviceAssignment(num_cores_per_replica=PARTITIONS)
        queue, placeholders, enqueue = config_infeed(assignment, "--partitioned" in sys.argv)
        key, ids, segment_ids, *_ = queue.generate_dequeue_op()
        totals = bF.sum(ids.cast("float32") * segment_ids, axis=1)

    with ipu.Session(graph, {"key": key, "totals": totals}) as session:

        def produce() -> None:
            for step in range(STEPS):
                session.run(enqueue, feed_dict=dict(zip(placeholders, make_batch(step))))

        threading.Thread(target=produce, daemon=True).start()
        for _ in range(STEPS):
            result = session.run()
            print(f"step {result.key[0, 0]}: {result.totals.astype(int).tolist()}")


if __name__ == "__main__":
    main()
