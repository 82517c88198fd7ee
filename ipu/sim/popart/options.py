"""SessionOptions and Patterns, with PopART's defaults (willow/include/popart/sessionoptions.hpp)."""

from __future__ import annotations

import copy
import warnings
from dataclasses import dataclass, field
from typing import Any, Iterable, Sequence

from ipu.builder.enums import Enum
from ipu.builder.opsets import ReductionType
from ipu.engine.errors import NotSimulated, require


class VirtualGraphMode(Enum):
    Off, Manual, Auto, ExecutionPhases = range(4)


class RecomputationType(Enum):
    NoRecompute, Standard, NormOnly, Pipeline, RecomputeAll = range(5)


class RecomputeType(Enum):
    Undefined, Checkpoint, Recompute, Recomputed = range(4)


class MeanReductionStrategy(Enum):
    Running, Post = range(2)


class AccumulateOuterFragmentSchedule(Enum):
    Scheduler, Serial, OverlapCycleOptimized, OverlapMemoryOptimized = range(4)


@dataclass
class AccumulateOuterFragmentSettings:
    schedule: AccumulateOuterFragmentSchedule = AccumulateOuterFragmentSchedule.Serial
    excludedVirtualGraphs: Sequence[int] = ()


class SubgraphCopyingStrategy(Enum):
    OnEnterAndExit, JustInTime = range(2)


class MergeVarUpdateType(Enum):
    Off, All, AutoLoose, AutoTight = range(4)


class SyntheticDataMode(Enum):
    Off, Zeros, RandomNormal, RandomUniform = range(4)


class TensorStorage(Enum):
    OnChip, OffChip = range(2)


class ReplicatedTensorSharding(Enum):
    Off, On = range(2)


@dataclass
class TensorLocation:
    storage: TensorStorage = TensorStorage.OnChip
    replicatedTensorSharding: ReplicatedTensorSharding = ReplicatedTensorSharding.Off


@dataclass
class TensorLocationSettings:
    location: TensorLocation | TensorStorage = field(default_factory=TensorLocation)
    minElementsForOffChip: int = 2
    minElementsForReplicatedTensorSharding: int = 8192


class BatchSerializationMethod(Enum):
    UnrollDynamic, UnrollStatic, Loop = range(3)


class BatchSerializationTransformContext(Enum):
    Fwd, Bwd = range(2)


@dataclass
class BatchSerializationSettings:
    factor: int = 0
    method: BatchSerializationMethod = BatchSerializationMethod.UnrollDynamic
    transformContext: BatchSerializationTransformContext = BatchSerializationTransformContext.Fwd


class GradientTensorTrackingMethod(Enum):
    AllNonViewChangingGradientTensors, ConvAndMatmulGradients, GradientsOfUserSpecifiedTensors = range(3)


@dataclass
class AutomaticLossScalingSettings:
    enabled: bool = False
    toTrackTensors: Sequence[str] | None = None
    binEdgeLocation: float = 0.125
    thresholdUpperCountProportion: float = 1e-7
    updatePeriod: int = 1
    gradientTensorTrackingMethod: GradientTensorTrackingMethod = (
        GradientTensorTrackingMethod.AllNonViewChangingGradientTensors
    )


class PatternsLevel(Enum):
    NoPatterns, Minimal, Default, All = range(4)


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
        "ensureFp32LossScaleTensor",
        False,
    ),
    **_each(
        "constantWeights enableOutlining enablePrefetchDatastreams rearrangeAnchorsOnHost compileEngine "
        "strictOpVersions enableOutliningCopyCostPruning enableFullyConnectedPass delayVarUpdates "
        "enableSupportedDataTypeCasting enableMergeExchange enableVariablesCaching "
        "enableConstantFoldingOfMultipleConsumers",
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
    **_each("partialsTypeMatMuls customCodeletCompileFlags logDir", ""),
    "batchSerializationSettings": BatchSerializationSettings(),
    "accumulateOuterFragmentSettings": AccumulateOuterFragmentSettings(),
    "automaticLossScalingSettings": AutomaticLossScalingSettings(),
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


class SessionOptions:
    """Options that only tune the compiler are accepted and have no effect. Any other is followed or refused."""

    def __init__(self) -> None:
        vars(self).update({name: copy.deepcopy(value) for name, value in _DEFAULTS.items()})

    def __getattr__(self, name: str) -> Any:
        raise NotSimulated(f"SessionOptions.{name} is not an option that the simulator has")

    def __setattr__(self, name: str, value: Any) -> None:
        expected = type(getattr(self, name))
        if issubclass(expected, Enum) and not isinstance(value, expected):
            raise TypeError(f"SessionOptions.{name} takes a {expected.__name__}, not {value!r}")
        vars(self)[name] = value

    def enableExplicitIR(self, enable: bool) -> None:
        self.useHostCopyOps = self.enableExplicitMainLoops = self.explicitRecomputation = enable

    def explicitPipeliningEnabled(self) -> bool:
        return self.enablePipelining and self.useHostCopyOps and self.enableExplicitMainLoops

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
        if self.virtualGraphMode == VirtualGraphMode.ExecutionPhases:
            raise NotSimulated("VirtualGraphMode.ExecutionPhases is not simulated")
        require(
            self.accumulationFactor == 1 or self.enableGradientAccumulation,
            f"accumulationFactor is {self.accumulationFactor}, but enableGradientAccumulation is off",
        )
        if self.aliasZeroCopy:
            implicit = self.enablePipelining and not self.explicitPipeliningEnabled()
            require(not implicit, "Alias zero copy is not supported with implicit pipelining")
            require(self.explicitRecomputation, "Alias zero copy needs explicitRecomputation")
        require(min(self.accumulationFactor, self.replicatedGraphCount) >= 1, "factors and counts must be 1 or more")


class Patterns:
    """PopART's graph rewrites. Slice2SliceSubsample admits more, and SoftmaxGradDirect changes a gradient."""

    def __init__(self, level: PatternsLevel | Iterable[str] = PatternsLevel.Default) -> None:
        self._all = level == PatternsLevel.All
        self._chosen = {} if isinstance(level, PatternsLevel) else dict.fromkeys(level, True)
        if level == PatternsLevel.Default:
            self._chosen["SoftmaxGradDirect"] = True

    def enablePattern(self, name: str, enabled: bool) -> Patterns:
        self._chosen[name] = enabled
        return self

    def isPatternEnabled(self, name: str) -> bool:
        return self._chosen.get(name, self._all)

    def enableRuntimeAsserts(self, enabled: bool) -> Patterns:
        return self
