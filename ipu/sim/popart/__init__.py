"""PopART's Python API on the CPU. It refuses what a pod would refuse, and names whatever it lacks."""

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
