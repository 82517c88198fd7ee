"""PopDist's Python API, for instances that mpirun started. Each drives one replica unless POPDIST_* say otherwise.

It has `init`, the counts of instances and replicas, `execute_on_instances` for one instance, `popdist.poptorch.Options`
and `popdist.popart.configureSessionOptions`.
"""

from __future__ import annotations

import os
from typing import Any, Callable, Collection

from ipu import instances
from ipu.engine.errors import NotSimulated, require
from ipu.sim.popart.devices import device_id

IS_SIMULATED = True
_initialised = False


def __getattr__(name: str) -> Any:
    raise NotSimulated(f"popdist.{name} is not in the simulator")


def init() -> None:
    global _initialised
    require(not _initialised, "The PopDist backend is already initialised. Call popdist.init() once.")
    _initialised = True


def isBackendInitialized() -> bool:
    return _initialised


def isPopdistEnvSet() -> bool:
    return getNumInstances() > 1 or "POPDIST_NUM_TOTAL_REPLICAS" in os.environ


def getInstanceIndex() -> int:
    return instances.current().index


def getNumInstances() -> int:
    return instances.current().count


def getNumTotalReplicas() -> int:
    return instances.current().replicas().total


def getNumLocalReplicas() -> int:
    return instances.current().replicas().local


def getReplicaIndexOffset() -> int:
    return instances.current().replicas().offset


def getNumIpusPerReplica() -> int:
    return int(os.environ.get("POPDIST_NUM_IPUS_PER_REPLICA", 1))


def getLocalInstanceIndex() -> int:
    """Among the instances of this host, which is the only one."""
    return getInstanceIndex()


def isUniformReplicasPerInstance() -> bool:
    return True


def getDeviceId(ipusPerReplica: int = 0) -> int:
    """For DeviceManager.acquireDeviceById: the IPUs of this instance's replicas."""
    require(
        not ipusPerReplica or checkNumIpusPerReplica(ipusPerReplica),
        f"The model has {ipusPerReplica} IPUs per replica, but poprun was given {getNumIpusPerReplica()}. "
        "Under mpirun, set POPDIST_NUM_IPUS_PER_REPLICA.",
    )
    return device_id(getNumIpusPerReplica() * getNumLocalReplicas(), getInstanceIndex())


def checkNumIpusPerReplica(expected: int) -> bool:
    return expected == getNumIpusPerReplica()


def execute_on_instances(indices: Collection[int], function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    chosen = set(indices)
    if chosen == set(range(getNumInstances())):
        return function(*args, **kwargs)
    if len(chosen) != 1:
        raise NotSimulated("popdist.execute_on_instances is simulated for one instance, or for all")
    return instances.current().only_on(chosen.pop(), function, *args, **kwargs)
