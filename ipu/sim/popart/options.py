"""SessionOptions, with PopART's defaults (willow/include/popart/sessionoptions.hpp)."""

from __future__ import annotations

import copy
import warnings
from typing import Any

from ipu.builder.enums import Enum
from ipu.builder.opsets import ReductionType
from ipu.engine.errors import NotSimulated, require
from ipu.sim.popart.settings import (
    AccumulateOuterFragmentSettings,
    AutomaticLossScalingSettings,
    BatchSerializationSettings,
    Closed,
    ExecutionPhaseSettings,
    ReplicatedCollectivesSettings,
    TensorLocationSettings,
)


class VirtualGraphMode(Enum):
    Off, Manual, Auto, ExecutionPhases = range(4)


class RecomputationType(Enum):
    NoRecompute, Standard, NormOnly, Pipeline, RecomputeAll = range(5)


class RecomputeType(Enum):
    Undefined, Checkpoint, Recompute, Recomputed = range(4)


class MeanReductionStrategy(Enum):
    Running, Post = range(2)


class SubgraphCopyingStrategy(Enum):
    OnEnterAndExit, JustInTime = range(2)


class MergeVarUpdateType(Enum):
    Off, All, AutoLoose, AutoTight = range(4)


class SyntheticDataMode(Enum):
    Off, Zeros, RandomNormal, RandomUniform = range(4)


class Instrumentation(Enum):
    Outer, Inner = range(2)


def _each(names: str, default: Any) -> dict[str, Any]:
    return dict.fromkeys(names.split(), default)


_DEFAULTS: dict[str, Any] = {
    **_each(
        "enablePipelining enableGradientAccumulation enableReplicatedGraphs enableDistributedReplicatedGraphs "
        "enableStochasticRounding enableFloatingPointChecks enableStableNorm enableEngineCaching "
        "groupNormStridedChannelGrouping enableNonStableSoftmax rearrangeStreamsOnHost aliasZeroCopy "
        "opxAliasChecking opxModifyChecking decomposeGradSum explicitRecomputation groupHostSync "
        "disableGradAccumulationTensorStreams disableOptimizerStateTensorStreams useHostCopyOps "
        "enableExplicitMainLoops stashAllTensorsInferencePipeline instrumentWithHardwareCycleCounter "
        "enableLoadAndOffloadRNGState scheduleNonWeightUpdateGradientConsumersEarly enableInplaceAmbiguityChecking "
        "exportPoplarComputationGraph exportPoplarVertexGraph enableEfficientOverlapIOTopoCons "
        "ensureFp32LossScaleTensor dotOpNames useLoopCandidateCreator",
        False,
    ),
    **_each(
        "constantWeights enableOutlining enablePrefetchDatastreams rearrangeAnchorsOnHost compileEngine "
        "strictOpVersions enableOutliningCopyCostPruning enableFullyConnectedPass delayVarUpdates "
        "enableSupportedDataTypeCasting enableMergeExchange enableVariablesCaching "
        "enableConstantFoldingOfMultipleConsumers separateCallOpPdfs throwIfLog2ScaleTensorNotInRange",
        True,
    ),
    **_each("accumulationFactor replicatedGraphCount globalReplicationFactor", 1),
    **_each("defaultBufferingDepth defaultPrefetchBufferingDepth", 1),
    **_each("bufferingDepthMap prefetchBufferingDepthMap tensorLocationSettingsOverride", {}),
    **{
        f"{kind}TensorLocationSettings": TensorLocationSettings()
        for kind in ("activation", "weight", "optimizerState", "accumulator")
    },
    **_each("engineOptions convolutionOptions matmulOptions lstmOptions reportOptions gclOptions", {}),
    **_each("partialsTypeMatMuls customCodeletCompileFlags logDir serializedPoprithmsShiftGraphsDir", ""),
    "batchSerializationSettings": BatchSerializationSettings(),
    "accumulateOuterFragmentSettings": AccumulateOuterFragmentSettings(),
    "automaticLossScalingSettings": AutomaticLossScalingSettings(),
    "executionPhaseSettings": ExecutionPhaseSettings(),
    "replicatedCollectivesSettings": ReplicatedCollectivesSettings(),
    "hardwareInstrumentations": {Instrumentation.Outer},
    "dotChecks": set(),
    "firstDotOp": 0,
    "finalDotOp": 10000,
    "transitiveClosureOptimizationThreshold": 100000,
    "numIOTiles": 0,
    "outlineSequenceBreakCost": 10000.0,
    "kahnTieBreaker": "greedy",
    "virtualGraphSplitRatios": [],
    "mergeVarUpdate": MergeVarUpdateType.Off,
    "mergeVarUpdateMemThreshold": 1000000,
    "subgraphCopyingStrategy": SubgraphCopyingStrategy.OnEnterAndExit,
    "syntheticDataMode": SyntheticDataMode.Off,
    "customCodelets": [],
    "globalReplicaOffset": 0,
    "outlineThreshold": 1.0,
    "timeLimitScheduler": 1e9,
    "swapLimitScheduler": 10**9,
    "cachePath": "session_cache",
    "virtualGraphMode": VirtualGraphMode.Off,
    "autoRecomputation": RecomputationType.NoRecompute,
    "accumulationAndReplicationReductionType": ReductionType.Sum,
    "meanAccumulationAndReplicationReductionStrategy": MeanReductionStrategy.Post,
}
# Each changes the numbers in a way that the simulator does not follow, so it is refused rather than ignored.
_ONLY_DEFAULT = ("enableNonStableSoftmax", "enableSupportedDataTypeCasting")


class SessionOptions(Closed):
    """Options that only tune the compiler are accepted and have no effect. Any other is followed or refused."""

    def __init__(self) -> None:
        vars(self).update({name: copy.deepcopy(value) for name, value in _DEFAULTS.items()})

    def __setattr__(self, name: str, value: Any) -> None:
        expected = type(getattr(self, name))
        if issubclass(expected, Enum) and not isinstance(value, expected):
            raise TypeError(f"SessionOptions.{name} takes a {expected.__name__}, not {value!r}")
        vars(self)[name] = value

    def enableExplicitIR(self, enable: bool) -> None:
        self.useHostCopyOps = self.enableExplicitMainLoops = self.explicitRecomputation = enable

    def explicitPipeliningEnabled(self) -> bool:
        return self.enablePipelining and self.useHostCopyOps and self.enableExplicitMainLoops

    def getGlobalReplicationFactor(self) -> int:
        if self.enableDistributedReplicatedGraphs:
            return self.globalReplicationFactor
        return self.replicatedGraphCount if self.enableReplicatedGraphs else 1

    def check(self) -> None:
        for name in _ONLY_DEFAULT:
            if getattr(self, name) != _DEFAULTS[name]:
                raise NotSimulated(f"SessionOptions.{name}={getattr(self, name)} changes results and is not simulated")
        if self.enableStochasticRounding:
            warnings.warn(
                "The simulator does not imitate stochastic rounding: it rounds float16 to the nearest value. An update "
                "too small to change a float16 weight is lost here, where an IPU keeps it on average.",
                stacklevel=3,
            )
        require(
            self.executionPhaseSettings.phases <= 1 or self.virtualGraphMode == VirtualGraphMode.ExecutionPhases,
            "> 1 execution phases requires VirtualGraphMode::ExecutionPhases",
        )
        require(
            self.useHostCopyOps or not self.enableExplicitMainLoops, "enableExplicitMainLoops requires useHostCopyOps."
        )
        require(
            self.accumulationFactor == 1 or self.enableGradientAccumulation,
            f"accumulationFactor is {self.accumulationFactor}, but enableGradientAccumulation is off",
        )
        if self.aliasZeroCopy:
            implicit = self.enablePipelining and not self.explicitPipeliningEnabled()
            require(not implicit, "Alias zero copy is not supported with implicit pipelining")
            require(self.explicitRecomputation, "Alias zero copy needs explicitRecomputation")
        require(min(self.accumulationFactor, self.replicatedGraphCount) >= 1, "factors and counts must be 1 or more")
