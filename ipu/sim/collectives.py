"""Sums over replicas, and over the instances that drive them."""

from __future__ import annotations

import functools
from typing import Sequence

import numpy as np

from ipu import instances
from ipu.builder.ir import Node
from ipu.sim.errors import NotSimulated, require
from ipu.sim.options import SessionOptions


def sum_over_instances(arrays: list[np.ndarray], options: SessionOptions) -> list[np.ndarray]:
    """Each array summed over the job, in one exchange. Unchanged unless the replicas are distributed."""
    if not options.enableDistributedReplicatedGraphs or not arrays:
        return arrays
    job, local = instances.current(), options.replicatedGraphCount if options.enableReplicatedGraphs else 1
    require(
        options.globalReplicationFactor == job.count * local,
        f"globalReplicationFactor is {options.globalReplicationFactor}, but {job.count} instances drive {local} each",
    )
    total = job.allreduce_sum(np.concatenate([array.reshape(-1) for array in arrays]))
    parts = np.split(total, np.cumsum([array.size for array in arrays[:-1]], dtype=int))
    return [part.reshape(array.shape).astype(array.dtype, copy=False) for part, array in zip(parts, arrays)]


class AllReduce:
    """A ReplicatedAllReduce: the step of an engine at which the replicas meet."""

    def __init__(self, node: Node, options: SessionOptions) -> None:
        if any(key.startswith("__collective") and value for key, value in node.attrs.items()):
            raise NotSimulated(f"{node}: only the sum over all replicas is simulated")
        self.inputs, self.outputs, self._options = node.inputs, node.outputs, options

    def run(self, replicas: Sequence[np.ndarray]) -> list[np.ndarray]:
        return sum_over_instances([np.asarray(functools.reduce(np.add, replicas))], self._options)
