"""popdist.poptorch.Options: the launcher decides the replicas and the processes, so a script may not."""

from __future__ import annotations

import os
from typing import Any, Callable

from ipu import instances
from ipu.sim import popdist
from ipu.sim.poptorch import options
from ipu.sim.poptorch.errors import Misused, require


def _decided(name: str) -> Callable[..., Any]:
    def refuse(*args: Any, **kwargs: Any) -> Any:
        raise Misused(f"Cannot call `{name}` with popdist.poptorch.Options. Give that to poprun.")

    return refuse


class _Distributed(options.DistributedOptions):
    def __init__(self) -> None:
        self.set(processId=instances.current().index, numProcesses=instances.current().count)

    disable = _decided("Distributed.disable")
    setEnvVarNames = _decided("Distributed.setEnvVarNames")
    configureProcessId = _decided("Distributed.configureProcessId")


class Options(options.Options):
    def __init__(self, ipus_per_replica: int | None = None) -> None:
        super().__init__()
        launched = popdist.getNumIpusPerReplica()
        require(
            ipus_per_replica in (None, launched) or "POPDIST_NUM_IPUS_PER_REPLICA" not in os.environ,
            f"The model has {ipus_per_replica} IPUs per replica, but poprun was given {launched}",
            Misused,
        )
        self.set(Distributed=_Distributed(), replication_factor=popdist.getNumLocalReplicas())

    replicationFactor = _decided("replicationFactor")
    useIpuId = _decided("useIpuId")
