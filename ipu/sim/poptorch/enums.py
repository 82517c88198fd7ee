"""PopTorch's enumerations, with its values."""

from enum import Enum, IntEnum


class OutputMode(IntEnum):
    Final, EveryN, All, Sum, Default = range(5)


class ReductionType(IntEnum):
    Sum, Mean, NoReduction = range(3)


class MeanReductionStrategy(IntEnum):
    Running, Post, PostAndLoss = range(3)


class ConnectionType(IntEnum):
    Always, OnDemand, Never = range(3)


class SyncPattern(IntEnum):
    Full, SinglePipeline, ReplicaAndLadder = range(3)


class AutoStage(IntEnum):
    SameAsIpu, AutoIncrement = range(2)


class DataLoaderMode(IntEnum):
    Sync, Async, AsyncRebatched = range(3)


class SharingStrategy(IntEnum):
    SharedMemory, FileSystem, Fork, ForkServer = range(4)


class HalfFloatCastingBehavior(IntEnum):
    FloatDowncastToHalf, HalfUpcastToFloat, Default = range(3)


class Liveness(IntEnum):
    AlwaysLive, OffChipAfterFwd, OffChipAfterFwdNoOverlap, OffChipAfterEachPhase = range(4)


class MultiConvPlanType(IntEnum):
    Parallel, Serial = range(2)


class CommGroupType(IntEnum):
    All, Consecutive, Orthogonal, NoGrouping = range(4)


class VariableRetrievalMode(IntEnum):
    OnePerGroup, AllReplicas = 0, 2


class OverlapMode(Enum):
    NoOverlap, OverlapAccumulationLoop = "no_overlap", "overlap_accumulation_loop"
    OverlapDeviceIterationLoop = "overlap_device_iteration_loop"


class MatMulSerializationMode(Enum):
    InputChannels, ReducingDim = "input_channels", "reducing_dim"
    OutputChannels, Disabled = "output_channels", "none"
