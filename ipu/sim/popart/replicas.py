"""Variables that differ between groups of replicas, and inputs that all replicas share (variablesettings.cpp)."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from ipu.builder.enums import Enum
from ipu.builder.records.collectives import CommGroup, CommGroupType, members
from ipu.engine.errors import NotSimulated, as_popart_exception, popart_internal_exception
from ipu.ir import metadata
from ipu.ir.graph import Module
from ipu.ir.weights import PerReplica
from ipu.sim.popart.options import SessionOptions
from ipu.sim.popart.settings import TileSet


class ReplicatedStreamMode(Enum):
    Broadcast, Replicate = range(2)


class VariableRetrievalMode(Enum):
    OnePerGroup, AllReduceReplicas, AllReplicas = range(3)


class ExchangeStrategy(Enum):
    JustInTime, OverlapInnerLoop, OverlapLoops, OverlapStep = range(4)


def _pick(given: Sequence[Any], kinds: Sequence[Any], caller: str) -> list[Any]:
    """Arguments that pybind11 tells apart by type. `kinds` has each one's default."""
    types = list(map(type, kinds))
    if any(type(value) not in types for value in given):
        raise TypeError(f"{caller} takes {' and '.join(kind.__name__ for kind in types)}, not {given}")
    return [next((value for value in given if type(value) is type(default)), default) for default in kinds]


class InputSettings:
    """InputSettings(tileSet, exchangeStrategy) or InputSettings(replicatedStreamMode)."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        defaults = TileSet.Compute, ExchangeStrategy.JustInTime, ReplicatedStreamMode.Replicate
        self._tiles, self._strategy, self._mode = _pick((*args, *kwargs.values()), defaults, "InputSettings")

    def tileSet(self) -> TileSet:
        return self._tiles

    def exchangeStrategy(self) -> ExchangeStrategy:
        return self._strategy

    def replicatedStreamMode(self) -> ReplicatedStreamMode:
        return self._mode


class VariableSettings:
    """VariableSettings(sharedVariableDomain_, retrievalMode_), either of which may be left out."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        defaults = CommGroup(), VariableRetrievalMode.OnePerGroup
        self._group, self._retrieval = _pick((*args, *kwargs.values()), defaults, "VariableSettings")
        self.verify()

    def verify(self) -> None:
        kind, size = self._group
        if kind in (CommGroupType.Consecutive, CommGroupType.Orthogonal) and size < 1:
            raise popart_internal_exception(f"VariableSettings: {kind.name} groups need a size above 0, not {size}")

    def getSharedVariableDomain(self) -> CommGroup:
        return self._group

    def getCommGroupType(self) -> CommGroupType:
        return self._group.type

    def getGroupSize(self) -> int:
        return self._group.replicaGroupSize

    def getRetrievalMode(self) -> VariableRetrievalMode:
        return self._retrieval

    def groups(self, replicaCount: int) -> list[list[int]]:
        with as_popart_exception():
            return members(self._group, replicaCount, "VariableSettings").tolist()

    def getGroupCount(self, replicaCount: int) -> int:
        return len(self.groups(replicaCount))

    def getRealGroupSize(self, replicaCount: int) -> int:
        return len(self.groups(replicaCount)[0])

    def numReplicasReturningVariable(self, replicaCount: int) -> int:
        everyone = self._retrieval == VariableRetrievalMode.AllReplicas
        return replicaCount if everyone else self.getGroupCount(replicaCount)

    def shapeOnHost(self, replicaShape: Sequence[int], replicaCount: int) -> list[int]:
        count = self.getGroupCount(replicaCount)
        return [*[count] * (count > 1), *replicaShape]

    def shapeOnReplica(self, fullShape: Sequence[int], replicaCount: int, name: str) -> list[int]:
        count = self.getGroupCount(replicaCount)
        if count > 1 and list(fullShape[:1]) != [count]:
            raise popart_internal_exception(
                f"The variable {name!r} has shape {list(fullShape)}, but its first axis must count its {count} groups"
            )
        return list(fullShape[count > 1 :])


class Grouping(NamedTuple):
    """How one variable's array on the host lies on the replicas."""

    rows: list[Any]  # for each replica, the index of its part
    returning: list[int]  # the replicas that weightsToHost reads


def group_variables(module: Module, options: SessionOptions) -> dict[str, Grouping]:
    """Give each variable the shape that it has on a replica. Returns those that not just one replica stands for."""
    count, found = options.getGlobalReplicationFactor(), {}
    for value in module.variables if module.metadata else ():
        kind, size, retrieval = (
            int(module.metadata.get(f"{prefix}/{value.name}", 0))
            for prefix in (metadata.GROUP_TYPE, metadata.GROUP_SIZE, metadata.RETRIEVAL)
        )
        mode = VariableRetrievalMode(retrieval)
        settings = VariableSettings(CommGroup(CommGroupType(kind), size), mode)
        if mode == VariableRetrievalMode.AllReduceReplicas:
            raise NotSimulated(f"The variable {value.name!r} is read with {mode.name}, which is not simulated")
        if settings.numReplicasReturningVariable(count) == 1:
            continue
        if options.enableDistributedReplicatedGraphs:
            raise NotSimulated(f"The variable {value.name!r} has VariableSettings, which only one instance simulates")
        groups, rows = settings.groups(count), [...] * count
        if settings.shapeOnReplica(value.info.shape, count, value.name) != list(value.info.shape):
            value.hold(PerReplica(value.weight))
            homes = {replica: row for row, group in enumerate(groups) for replica in group}
            rows = [(homes[replica], ...) for replica in range(count)]  # type: ignore[misc]
        everyone = mode == VariableRetrievalMode.AllReplicas
        found[value.name] = Grouping(rows, list(range(count)) if everyone else [group[0] for group in groups])
    return found


def broadcast_inputs(module: Module) -> set[str]:
    modes = ((x.name, module.metadata.get(f"{metadata.STREAM_MODE}/{x.name}")) for x in module.graph.inputs)
    return {name for name, mode in modes if mode == str(metadata.BROADCAST)}


def scattered(host: Mapping[str, np.ndarray], groupings: Mapping[str, Grouping], replica: int) -> dict[str, np.ndarray]:
    """What one replica gets of the host's arrays. Nothing is copied."""
    return {**host, **{name: host[name][grouping.rows[replica]] for name, grouping in groupings.items()}}


def gathered(replicas: Sequence[Mapping[str, np.ndarray]], groupings: Mapping[str, Grouping]) -> dict[str, np.ndarray]:
    """What the host gets of the replicas' arrays."""
    return {name: np.stack([replicas[at][name] for at in grouping.returning]) for name, grouping in groupings.items()}
