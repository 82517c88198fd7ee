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


class MatMulSerializationMode(Enum):
    InputChannels, ReducingDim = "input_channels", "reducing_dim"
    OutputChannels, Disabled = "output_channels", "none"
