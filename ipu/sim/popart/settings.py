"""The groups of settings inside SessionOptions, with PopART's defaults (willow/include/popart/sessionoptions.hpp)."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Sequence

from ipu.builder.enums import Enum
from ipu.builder.records.collectives import CommGroup
from ipu.engine.errors import NotSimulated


class Closed:
    """Takes no attribute but those that it has, so that a misspelt setting is not ignored."""

    def __getattr__(self, name: str) -> Any:
        raise NotSimulated(f"{type(self).__name__}.{name} is not an option that the simulator has")

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in getattr(type(self), "__dataclass_fields__", ()):
            getattr(self, name)
        super().__setattr__(name, value)


class AccumulateOuterFragmentSchedule(Enum):
    Scheduler, Serial, OverlapCycleOptimized, OverlapMemoryOptimized = range(4)


@dataclass
class AccumulateOuterFragmentSettings(Closed):
    schedule: AccumulateOuterFragmentSchedule = AccumulateOuterFragmentSchedule.Serial
    excludedVirtualGraphs: Sequence[int] = ()


class TensorStorage(Enum):
    OnChip, OffChip = range(2)


class TileSet(Enum):
    Compute, IO = range(2)


class ReplicatedTensorSharding(Enum):
    Off, On = range(2)


@dataclass(init=False)
class TensorLocation(Closed):
    storage: TensorStorage = TensorStorage.OnChip
    loadTileSet: TileSet = TileSet.Compute
    storageTileSet: TileSet = TileSet.Compute
    replicatedTensorSharding: ReplicatedTensorSharding = ReplicatedTensorSharding.Off
    shardingDomain: CommGroup = CommGroup()  # noqa: RUF009  (it is immutable)

    def __init__(self, *args: Any, **named: Any) -> None:
        """The fields in their order, with the two tile sets or without."""
        tiles = any(isinstance(value, TileSet) for value in args)
        names = [name for name in self.__dataclass_fields__ if tiles or not name.endswith("TileSet")]
        for name, value in (*zip(names, args), *named.items()):
            setattr(self, name, value)


@dataclass
class TensorLocationSettings(Closed):
    location: TensorLocation = field(default_factory=TensorLocation)
    minElementsForOffChip: int = 2
    minElementsForReplicatedTensorSharding: int = 8192

    def __post_init__(self) -> None:
        if isinstance(self.location, TensorStorage):
            self.location = TensorLocation(self.location)


class BatchSerializationMethod(Enum):
    UnrollDynamic, UnrollStatic, Loop = range(3)


class BatchSerializationTransformContext(Enum):
    Fwd, Bwd = Forward, Backward = range(2)


class BatchSerializationBatchSchedule(Enum):
    Scheduler, Isomorphic, OverlapOnIo, OverlapOnCompute = range(4)


@dataclass
class BatchSerializationSettings(Closed):
    factor: int = 0
    concatOnVirtualGraphChange: bool = True
    concatOnExecutionPhaseChange: bool = True
    concatOnPipelineStageChange: bool = True
    transformContext: BatchSerializationTransformContext = BatchSerializationTransformContext.Fwd
    method: BatchSerializationMethod = BatchSerializationMethod.UnrollDynamic
    batchSchedule: BatchSerializationBatchSchedule = BatchSerializationBatchSchedule.Isomorphic


class ExecutionPhaseIOSchedule(Enum):
    Preload, OnDemand = range(2)


class ExecutionPhaseSchedule(Enum):
    Interleaving, Batch, BatchClusteredIO = range(3)


@dataclass
class ExecutionPhaseSettings(Closed):
    phases: int = 0
    stages: int = 2
    weightIOSchedule: ExecutionPhaseIOSchedule = ExecutionPhaseIOSchedule.Preload
    activationIOSchedule: ExecutionPhaseIOSchedule = ExecutionPhaseIOSchedule.Preload
    optimizerStateIOSchedule: ExecutionPhaseIOSchedule = ExecutionPhaseIOSchedule.OnDemand
    accumulatorIOSchedule: ExecutionPhaseIOSchedule = ExecutionPhaseIOSchedule.Preload
    schedule: ExecutionPhaseSchedule = ExecutionPhaseSchedule.Interleaving


@dataclass
class ReplicatedCollectivesSettings(Closed):
    prepareScheduleForMergingCollectives: bool = False
    mergeAllReduceCollectives: bool = False
    mergeReduceScatterCollectives: bool = False
    mergeAllGatherCollectives: bool = False


class GradientTensorTrackingMethod(Enum):
    AllNonViewChangingGradientTensors, ConvAndMatmulGradients, GradientsOfUserSpecifiedTensors = range(3)


@dataclass
class AutomaticLossScalingSettings(Closed):
    enabled: bool = False
    toTrackTensors: Sequence[str] | None = None
    binEdgeLocation: float = 0.125
    thresholdUpperCountProportion: float = 1e-7
    updatePeriod: int = 1
    gradientTensorTrackingMethod: GradientTensorTrackingMethod = (
        GradientTensorTrackingMethod.AllNonViewChangingGradientTensors
    )
