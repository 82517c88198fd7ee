"""PopTorch's Python API on the CPU, through the importer and the PopART simulator. It names whatever it lacks."""

from __future__ import annotations

from typing import Any

import ipu.torch  # noqa: F401  (says how to install torch, if that is missing)
from ipu.engine.errors import NotSimulated
from ipu.sdk import MAX_IPUS
from ipu.sim.poptorch import _impl, _logging, _poplar_executor, _utils, optim, poptorch_core, profiling, testing
from ipu.sim.poptorch._logging import setLogLevel
from ipu.sim.poptorch.control import cond, dynamic_slice, dynamic_update, for_loop
from ipu.sim.poptorch.data import AsynchronousDataAccessor, DataLoader
from ipu.sim.poptorch.enums import (
    AutoStage,
    CommGroupType,
    ConnectionType,
    DataLoaderMode,
    HalfFloatCastingBehavior,
    Liveness,
    MatMulSerializationMode,
    MeanReductionStrategy,
    MultiConvPlanType,
    OutputMode,
    OverlapMode,
    ReductionType,
    SharingStrategy,
    SyncPattern,
    VariableRetrievalMode,
)
from ipu.sim.poptorch.errors import Error, RecoverableError, UnrecoverableError
from ipu.sim.poptorch.executor import PoplarExecutor, inferenceModel, trainingModel
from ipu.sim.poptorch.hooks import registerPostCompileHook, registerPreCompileHook
from ipu.sim.poptorch.ops import (
    Attribute,
    BeginBlock,
    Block,
    BlockFunction,
    MultiConv,
    NameScope,
    custom_op,
    identity_loss,
    ipu_print_tensor,
    isRunningOnIpu,
    nearest,
    nop,
    recomputationCheckpoint,
    removeBlocks,
    serializedMatMul,
    set_available_memory,
    set_overlap_for_input,
    set_overlap_for_output,
)
from ipu.sim.poptorch.options import ConfigFileError, Options, TensorLocationSettings
from ipu.sim.poptorch.strategies import (
    ParallelPhasedExecution,
    Phase,
    PipelinedExecution,
    SerialPhasedExecution,
    ShardedExecution,
    Stage,
)
from ipu.sim.poptorch.structures import ICustomArgParser, registerCustomArgParser

# fmt: off
__all__ = [
    "inferenceModel", "trainingModel", "PoplarExecutor", "DataLoader", "optim",
    "Options", "TensorLocationSettings", "PipelinedExecution", "ShardedExecution", "Stage",
    "BeginBlock", "Block", "BlockFunction", "removeBlocks", "custom_op", "identity_loss", "isRunningOnIpu",
    "NameScope", "nop", "recomputationCheckpoint", "serializedMatMul", "set_available_memory",
    "AutoStage", "ConnectionType", "DataLoaderMode", "MatMulSerializationMode", "MeanReductionStrategy", "OutputMode",
    "ReductionType", "SharingStrategy", "SyncPattern", "Error", "RecoverableError", "UnrecoverableError",
    "ipuHardwareIsAvailable", "ipuHardwareVersion", "setLogLevel",
    "AsynchronousDataAccessor", "ICustomArgParser", "registerCustomArgParser", "cond", "for_loop", "dynamic_slice",
    "dynamic_update", "ParallelPhasedExecution", "SerialPhasedExecution", "Phase", "Attribute", "MultiConv",
    "set_overlap_for_input", "set_overlap_for_output", "registerPreCompileHook", "registerPostCompileHook",
    "CommGroupType", "HalfFloatCastingBehavior", "Liveness", "MultiConvPlanType", "OverlapMode",
    "VariableRetrievalMode", "ipu_print_tensor", "ConfigFileError", "testing", "_impl", "_poplar_executor",
    "_utils", "profiling", "nearest", "_logging", "poptorch_core",
]
# fmt: on

__version__ = "3.4.0+simulated"


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """The simulator stands for hardware, so that a script takes the path that it takes on a pod."""
    return num_ipus <= MAX_IPUS


def ipuHardwareVersion() -> int:
    return 2


def __getattr__(name: str) -> Any:
    raise NotSimulated(f"poptorch.{name} is not in the simulator")
