"""PopTorch's Python API on the CPU, through the importer and the PopART simulator. It names whatever it lacks.

It has:

- `inferenceModel`, `trainingModel`, `ipuHardwareIsAvailable` (true up to 64 IPUs), `registerCustomArgParser` and the
  compile hooks.
- `DataLoader` and `AsynchronousDataAccessor`. The asynchronous modes give the same batches, with no process of their
  own.
- On a wrapped model: `compile`, `copyWeightsToHost`, `copyWeightsToDevice`, `copyNamedBuffersToDevice`,
  `load_state_dict`, `setOptimizer`, `attachToDevice`, `detachFromDevice`, `destroy`, `getAnchoredTensor`,
  `getTensorNames`.
- `BeginBlock`, `Block`, `BlockFunction`, `removeBlocks`, `Stage`, `Phase`, `AutoStage`, and pipelined, sharded and
  phased execution.
- In `forward`: `custom_op`, `identity_loss`, `isRunningOnIpu`, `for_loop`, `cond`, `dynamic_slice`, `dynamic_update`,
  `ipu_print_tensor`.
- Hints, which are checked and change no value: `nop`, `recomputationCheckpoint`, `serializedMatMul`,
  `set_available_memory`, `set_overlap_for_input`, `set_overlap_for_output`, `MultiConv`, `NameScope`, `Attribute`.
- SGD, Adam, AdamW and RMSprop from `poptorch.optim` or `torch.optim`, and `poptorch.optim.LAMB`, with parameter groups
  and PopART's formulas.
- `popdist.poptorch.Options` under mpirun. Gradients are reduced over all processes, and a `DataLoader` gives each its
  share.

PopTorch's own rules apply:

- An input's rows must be a multiple of deviceIterations x replicationFactor x gradientAccumulation. Later calls must
  have the first one's shapes, dtypes and other arguments. int64 and float64 become 32-bit.
- Inference returns every micro-batch and training only the last, unless `outputMode` says otherwise. An input that the
  model changes in place is changed for the caller too.
- The model's own `training` flag is that at the time of wrapping, unless `eval()` or `train()` is called on the
  inference model itself. Its layers have theirs of the first call.
- A layer may mix half and float, and gives the type of its input.
- N stages need N device iterations for inference, or an accumulation of 2N - 1 for training. Inference has no
  accumulation. Once a `with Block()` has ended, each op needs another block.
- A process has a power of two of IPUs, 64 at most, except on the IPU Model or an offline target. `autoRoundNumIPUs`
  rounds up.
- A training model needs one final loss: one of torch's, or `identity_loss`. Gradients are averaged. It cannot have a
  `for_loop` or a `cond`.
- Every parameter that requires a gradient is trained, with a warning if it is not in the optimizer. A new learning rate
  takes effect at `setOptimizer`.
- Trained weights reach the module when it is next used on the host, or by an inference model of that same module. Other
  changes on the host need `copyWeightsToDevice`, which undoes any training that the host has not seen.
- The `backward` of an autograd Function is never called. Its `forward` is differentiated, with a warning.
- Replicas may train a batch norm. Any other buffer that changes needs `broadcastBuffers(False)`.
- `custom_op` returns zeros outside a wrapped model. Options freeze once a model or a `DataLoader` has them.
"""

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
