"""popdist.popart."""

from __future__ import annotations

from typing import Any

from ipu import instances
from ipu.engine.errors import NotSimulated
from ipu.sim import popart, popdist


def configureSessionOptions(opts: Any) -> None:
    """Set the replicas of this instance, and their place among the job's."""
    total, local, offset = instances.current().replicas()
    opts.enableReplicatedGraphs, opts.replicatedGraphCount = local > 1, local
    if total > local:
        opts.enableDistributedReplicatedGraphs = True
        opts.globalReplicationFactor, opts.globalReplicaOffset = total, offset


def getDevice(ipusPerReplica: int = 0, **options: Any) -> popart.DeviceInfo:
    return popart.DeviceManager().acquireDeviceById(popdist.getDeviceId(ipusPerReplica), **options)


def __getattr__(name: str) -> Any:
    raise NotSimulated(f"popdist.popart.{name} is not in the simulator")
