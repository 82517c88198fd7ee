"""PopART's Python API on the CPU. It refuses what a pod would refuse, and names whatever it lacks.

It runs the Builder at opsets 6 to 11, inference and training sessions, every anchor type, arrays and callbacks as step
IO, replicas, sharding, pipelines, gradient accumulation, reading and writing weights, external data, If, Loop, Scan,
`call`, `packedDataBlock`, the other `aiGraphcore` ops, and loaded custom ops with their gradients and patterns. The
optimizers are `SGD`, `ConstSGD`, `Adam` (with AdaMax and Lamb) and `Adaptive`, with `insertSpecific` and
`ClipNormSettings`. Gradients are summed unless the options ask for their mean.

Where PopART's op is not ONNX's, the result is PopART's: Round takes halves away from zero, an empty list of axes
reduces nothing, a GRU ignores its lengths, and a Scan concatenates its results instead of stacking them.

It refuses, with `popart_exception`:

- an opset above 11, an op that PopART has no class for, an attribute that its op does not take, and a shape or bound
  that is not a constant;
- 64-bit tensors on the device, and a host array of the wrong dtype or size, or that is not C-contiguous;
- IPUs or stages on only some ops, a gap in the stages, a weight used on two IPUs of a pipeline, and a step too short to
  fill one;
- a count of IPUs that is not a power of two or does not divide among the replicas, and running on an offline device;
- a Loop whose count is not a constant, a gradient through a Loop or a Scan, and `aliasZeroCopy` in a pipeline;
- running before `prepareDevice`, and training before `weightsFromHost`;
- an unknown name in `Patterns`, and a mandatory pattern that is off.

Options that only tune the compiler, such as outlining and tensor locations, are accepted. Of the others:

- `enableStochasticRounding` rounds to the nearest value all the same, and warns once for the session.
- `syntheticDataMode` fills each input once. As on a pod, nothing then passes to or from the host.
- `automaticLossScalingSettings` halves or doubles `lossScaleUpdateFactor` by PopART's rule. Our backward pass has other
  intermediate tensors, so the scale may turn a step sooner or later unless `toTrackTensors` names them.
- The pattern `SoftmaxGradDirect`, on by default, gives `nllloss` of a softmax the gradient p - one_hot, even where p
  has underflowed.
- `virtualGraphMode` ExecutionPhases runs the model as one phase, with the same results. Off forgets where ops were
  placed, as PopART does.
- `enablePipelining` in training without accumulation trains on stale weights: of N stages, the forward pass of stage s
  lacks the last 2(N-1-s) updates of a run. The result depends on the cuts, so `VirtualGraphMode.Auto` gives a warning.
  It refuses `autoRecomputation`, a weight in several stages, and before the last stage a weight of a recurrent op, a
  `multiconv` or a branch.

For tensor parallelism it has `VariableSettings`, `InputSettings` with Broadcast, and ReplicatedAllGather.
`VariableSettings` are not simulated with AllReduceReplicas, in training, or over several instances.
"""

from __future__ import annotations

import logging
from typing import Any

from ipu.builder.opsets import ReductionType, ScatterReduction
from ipu.builder.records.collectives import CommGroup, CommGroupType
from ipu.engine.errors import (
    NotSimulated,
    OutOfMemoryException,
    popart_exception,
    popart_internal_exception,
    popart_runtime_error,
    poplar_application_runtime_error,
    poplar_exception,
    poplar_recoverable_runtime_error,
    poplar_runtime_error,
    poplar_system_runtime_error,
    poplar_unknown_runtime_error,
    poplar_unrecoverable_runtime_error,
    poplibs_exception,
)
from ipu.sim.popart.builder import DEFAULT_OPSET, Builder
from ipu.sim.popart.dataflow import AnchorReturnType, AnchorReturnTypeId, DataFlow, InitType, InputShapeInfo, TensorInfo
from ipu.sim.popart.devices import (
    DeviceConnectionType,
    DeviceInfo,
    DeviceManager,
    DeviceSelectionCriterion,
    DeviceType,
    SyncPattern,
)
from ipu.sim.popart.optimizers import (
    SGD,
    Adam,
    AdamMode,
    Adaptive,
    AdaptiveMode,
    ClipNormSettings,
    ConstSGD,
    DataType,
    Optimizer,
    OptimizerValue,
    SGDAccumulatorAndMomentum,
    WeightDecayMode,
)
from ipu.sim.popart.options import (
    Instrumentation,
    MeanReductionStrategy,
    MergeVarUpdateType,
    RecomputationType,
    RecomputeType,
    SessionOptions,
    SubgraphCopyingStrategy,
    SyntheticDataMode,
    VirtualGraphMode,
)
from ipu.sim.popart.patterns import Patterns, PatternsLevel
from ipu.sim.popart.replicas import (
    ExchangeStrategy,
    InputSettings,
    ReplicatedStreamMode,
    VariableRetrievalMode,
    VariableSettings,
)
from ipu.sim.popart.session import InferenceSession
from ipu.sim.popart.settings import (
    AccumulateOuterFragmentSchedule,
    AccumulateOuterFragmentSettings,
    AutomaticLossScalingSettings,
    BatchSerializationBatchSchedule,
    BatchSerializationMethod,
    BatchSerializationSettings,
    BatchSerializationTransformContext,
    ExecutionPhaseIOSchedule,
    ExecutionPhaseSchedule,
    ExecutionPhaseSettings,
    GradientTensorTrackingMethod,
    ReplicatedCollectivesSettings,
    ReplicatedTensorSharding,
    TensorLocation,
    TensorLocationSettings,
    TensorStorage,
    TileSet,
)
from ipu.sim.popart.stepio import PyStepIO, PyStepIOCallback, PyWeightsIO
from ipu.sim.popart.training import PREFIXES, TrainingSession

# fmt: off
__all__ = [
    "Builder", "TensorInfo", "InputShapeInfo", "ReductionType", "ScatterReduction", "InitType", "getLogger",
    "MergeVarUpdateType", "ReplicatedTensorSharding", "SubgraphCopyingStrategy", "SyntheticDataMode",
    "TensorLocation", "TensorLocationSettings", "TensorStorage", "TileSet", "CommGroup", "CommGroupType",
    "ExecutionPhaseIOSchedule", "ExecutionPhaseSchedule", "ExecutionPhaseSettings", "ReplicatedCollectivesSettings",
    "BatchSerializationBatchSchedule", "Instrumentation",
    "ExchangeStrategy", "InputSettings", "ReplicatedStreamMode", "VariableRetrievalMode", "VariableSettings",
    "AnchorReturnType", "AnchorReturnTypeId", "DataFlow", "PyStepIO", "PyStepIOCallback", "PyWeightsIO",
    "DeviceConnectionType", "DeviceInfo", "DeviceManager", "DeviceSelectionCriterion", "DeviceType", "SyncPattern",
    "MeanReductionStrategy", "Patterns", "PatternsLevel", "RecomputationType", "RecomputeType", "SessionOptions",
    "VirtualGraphMode", "InferenceSession",
    "TrainingSession", "AccumulateOuterFragmentSchedule", "AccumulateOuterFragmentSettings", "ClipNormSettings",
    "Optimizer", "OptimizerValue", "SGD", "ConstSGD", "SGDAccumulatorAndMomentum", "Adam", "AdamMode", "Adaptive",
    "BatchSerializationMethod", "BatchSerializationSettings", "BatchSerializationTransformContext",
    "AdaptiveMode", "WeightDecayMode", "DataType", "AutomaticLossScalingSettings", "GradientTensorTrackingMethod",
    "OutOfMemoryException", "popart_exception", "popart_internal_exception", "popart_runtime_error",
    "poplar_application_runtime_error", "poplar_exception", "poplar_recoverable_runtime_error", "poplar_runtime_error",
    "poplar_system_runtime_error", "poplar_unknown_runtime_error", "poplar_unrecoverable_runtime_error",
    "poplibs_exception",
]
# fmt: on

__version__ = "3.4.0+simulated"
defaultAiOnnxOpset = DEFAULT_OPSET
defaultAiGraphcoreOpset = 1


class _Logger(logging.LoggerAdapter):
    def setLevel(self, level: Any) -> None:
        super().setLevel({"TRACE": "DEBUG", "ERR": "ERROR", "OFF": "CRITICAL"}.get(level.upper(), level.upper()))


def getLogger(name: str = "all") -> _Logger:
    """The simulator itself logs nothing."""
    return _Logger(logging.getLogger(f"popart.{name}"), {})


def __getattr__(name: str) -> Any:
    if name in PREFIXES:
        return lambda: PREFIXES[name]
    raise NotSimulated(f"popart.{name} is not in the simulator")
