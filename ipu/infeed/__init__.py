"""Feeding the device from the host, under the names that TPU programs use.

The arguments are those of TensorFlow's `tpu_feed`, and `_PartitionedInfeedQueue` is here under that name too. Each
enqueue op has `device_ordinal`, `device`, and `evaluate(feeds)`, which returns the arrays that it would send.
"""

from ipu.infeed.assignment import DeviceAssignment, Topology, device_assignment
from ipu.infeed.channel import InfeedClosed, prefetch
from ipu.infeed.inputs import get_zero_batch, make_placeholders
from ipu.infeed.partition import partition_or_replicate_on_host
from ipu.infeed.queues import InfeedQueue, PartitionedInfeedQueue

_PartitionedInfeedQueue = PartitionedInfeedQueue

__all__ = [
    "InfeedQueue",
    "PartitionedInfeedQueue",
    "_PartitionedInfeedQueue",
    "InfeedClosed",
    "DeviceAssignment",
    "Topology",
    "device_assignment",
    "partition_or_replicate_on_host",
    "get_zero_batch",
    "make_placeholders",
    "prefetch",
]
