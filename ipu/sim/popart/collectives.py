"""Sums over the instances that drive the replicas."""

from __future__ import annotations

import numpy as np

from ipu import instances
from ipu.engine.errors import require
from ipu.sim.popart.options import SessionOptions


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
