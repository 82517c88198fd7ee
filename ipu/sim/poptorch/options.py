"""poptorch.Options. What only tunes the compiler is accepted; anything else is followed or refused by name."""

from __future__ import annotations

import copy
import importlib
import json
import os
from enum import Enum
from functools import reduce
from pathlib import Path
from typing import Any, Mapping

import torch

from ipu.engine.errors import NotSimulated
from ipu.sim import popart
from ipu.sim.poptorch import enums
from ipu.sim.poptorch.enums import ConnectionType, MeanReductionStrategy, OutputMode, ReductionType
from ipu.sim.poptorch.errors import BadValue, Error, FailedAssertion, Frozen, Partial, require
from ipu.sim.poptorch.strategies import PipelinedExecution

# Keys of `_Popart.set` that only tune PopTorch or the compiler, and that the simulated SessionOptions lacks.
_NO_EFFECT = frozenset(
    """updatableNamedBuffers saveInitializersToFile dotChecks dotOpNames firstDotOp finalDotOp separateCallOpPdfs
    hardwareInstrumentations autodiffSettings.stitchStrategy serializedPoprithmsShiftGraphsDir looseThresholdAtPeak
    compilationProgressTotal transitiveClosureOptimizationThreshold enableSerializedMatmuls
    replicatedCollectivesSettings.prepareScheduleForMergingCollectives
    replicatedCollectivesSettings.mergeAllReduceCollectives""".split()
)


class ConfigFileError(Error):
    pass


class _Group(Partial):
    """Settings that are read as attributes and written through methods, which chain."""

    _frozen = False

    def set(self, **values: Any) -> Any:
        require(not self._frozen, "Can't modify frozen Options: a model or a DataLoader has them. Use clone().", Frozen)
        for name, value in values.items():
            getattr(self, name)  # which names one that is lacking
            setattr(self, name, value)
        return self

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in vars(self).items() if k[0] != '_')})"

    def _tune(self, *args: Any, **kwargs: Any) -> Any:
        """Stands for a setter that cannot change a result."""
        return self.set()

    def _freeze(self, frozen: bool = True) -> None:
        self._frozen = frozen
        for group in vars(self).values():
            if isinstance(group, _Group):
                group._freeze(frozen)


def _count(name: str, value: int) -> int:
    require(isinstance(value, int) and value >= 1, f"{name} must be a whole number from 1, not {value!r}", BadValue)
    return value


class PopartOptions(_Group):
    def __init__(self) -> None:
        self.options: dict[str, Any] = {}

    def set(self, key: str, value: Any) -> PopartOptions:  # type: ignore[override]
        return super().set(options={**self.options, key: value})

    def setEngineOptions(self, engine_options: Mapping[str, str]) -> PopartOptions:
        return self.set("engineOptions", engine_options)

    def setPatterns(self, patterns: Mapping[str, bool], level: int = 2) -> PopartOptions:
        return self.set("patterns_level", level).set("patterns", dict(patterns))

    def patterns(self) -> popart.Patterns:
        level = self.options.get("patterns_level", 2)
        require(level in range(4), f"setPatterns takes a level from 0 to 3, not {level!r}")
        result = popart.Patterns(popart.PatternsLevel(level))
        for name, enabled in self.options.get("patterns", {}).items():
            result.enablePattern(name, enabled)
        return result

    def apply(self, options: popart.SessionOptions) -> None:
        """PopTorch takes a number for an enumeration, and a dotted name for a field of a group."""
        for key, value in self.options.items():
            if key in _NO_EFFECT or key in ("patterns", "patterns_level"):
                continue
            if key == "enableExplicitIR":
                options.enableExplicitIR(value)
                continue
            *path, name = key.split(".")
            owner = reduce(getattr, path, options)
            old = getattr(owner, name)
            setattr(owner, name, list(type(old))[value] if isinstance(old, Enum) and isinstance(value, int) else value)


class PrecisionOptions(_Group):
    def __init__(self, session: PopartOptions) -> None:
        self._session = session

    def enableFloatingPointExceptions(self, enabled: bool) -> PrecisionOptions:
        self._session.set("enableFloatingPointChecks", enabled)
        return self

    def enableStochasticRounding(self, enabled: bool) -> PrecisionOptions:
        self._session.set("enableStochasticRounding", enabled)
        return self

    def setPartialsType(self, dtype: torch.dtype) -> PrecisionOptions:
        names = {torch.float32: "float", torch.float16: "half"}
        require(dtype in names, f"setPartialsType takes torch.float or torch.half, not {dtype}", BadValue)
        self._session.set("partialsTypeMatMuls", names[dtype]).set("convolutionOptions", {"partialsType": names[dtype]})
        return self

    halfFloatCasting = runningStatisticsAlwaysFloat = _Group._tune  # which PopTorch ignores too


class TrainingOptions(_Group):
    gradient_accumulation = 1
    accumulation_and_replication_reduction_type = ReductionType.Mean
    meanAccumulationAndReplicationReductionStrategy = MeanReductionStrategy.Post

    def __init__(self, session: PopartOptions) -> None:
        self._session = session

    def gradientAccumulation(self, gradient_accumulation: int) -> TrainingOptions:
        return self.set(gradient_accumulation=_count("gradientAccumulation", gradient_accumulation))

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> TrainingOptions:
        valid = isinstance(reduction_type, ReductionType) and reduction_type != ReductionType.NoReduction
        require(valid, f"Gradients are reduced by ReductionType.Mean or Sum, not {reduction_type!r}", BadValue)
        return self.set(accumulation_and_replication_reduction_type=reduction_type)

    def setMeanAccumulationAndReplicationReductionStrategy(
        self, mean_reduction_strategy: MeanReductionStrategy
    ) -> TrainingOptions:
        _only(mean_reduction_strategy != MeanReductionStrategy.PostAndLoss, "MeanReductionStrategy.PostAndLoss")
        return self.set(meanAccumulationAndReplicationReductionStrategy=mean_reduction_strategy)

    def setAutomaticLossScaling(self, enabled: bool) -> TrainingOptions:
        self._session.set("automaticLossScalingSettings.enabled", enabled)
        return self

    @property
    def scales_automatically(self) -> bool:
        return bool(self._session.options.get("automaticLossScalingSettings.enabled"))

    setConvolutionDithering = _Group._tune


def _only(simulated: bool, what: str) -> None:
    if not simulated:
        raise NotSimulated(f"poptorch: {what} changes results and is not simulated")


class DistributedOptions(_Group):
    processId, numProcesses = 0, 1

    def __init__(self) -> None:
        self.setEnvVarNames("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> DistributedOptions:
        return self.configureProcessId(int(os.getenv(var_process_id, "0")), int(os.getenv(var_num_processes, "1")))

    def configureProcessId(self, process_id: int, num_processes: int) -> DistributedOptions:
        return self.set(processId=process_id, numProcesses=num_processes)

    def disable(self) -> DistributedOptions:
        return self.configureProcessId(0, 1)


class JitOptions(_Group):
    def traceModel(self, trace_model: bool) -> JitOptions:
        require(not trace_model, "PopTorch no longer has traceModel(True)", BadValue)
        return self


class TensorLocationSettings(_Group):
    minElementsForOffChip = minElementsForReplicatedTensorSharding = useOnChipStorage = _Group._tune
    useReplicatedTensorSharding = useIOTilesToLoad = useIOTilesToStore = _Group._tune


class TensorLocationOptions(_Group):
    io_tiles = 0

    def numIOTiles(self, num_tiles: int) -> TensorLocationOptions:
        require(
            num_tiles in range(32, 193, 2), "numIOTiles must be an even number between 32 and 192.", FailedAssertion
        )
        return self.set(io_tiles=num_tiles)

    setActivationLocation = setWeightLocation = _Group._tune
    setOptimizerLocation = setAccumulatorLocation = _Group._tune


class Options(_Group):
    device_iterations = replication_factor = input_group_size = output_return_period = 1
    output_mode = OutputMode.Default
    connection_type = ConnectionType.Always
    auto_round_num_ipus = False
    log_dir, max_repeat_logs = ".", 4
    random_seed: int | None = None

    def __init__(self) -> None:
        self._Popart = PopartOptions()
        self.Precision, self.Training, self.Jit = (
            PrecisionOptions(self._Popart),
            TrainingOptions(self._Popart),
            JitOptions(),
        )
        self.Distributed, self.TensorLocations = DistributedOptions(), TensorLocationOptions()
        self.anchored_tensors: dict[str, tuple[str, OutputMode | None, int]] = {}
        self._execution_strategy = PipelinedExecution()
        self.use_model = any(os.getenv(f"POPTORCH_{size}IPU_MODEL") == "1" for size in ("", "SMALL_"))
        self.from_json(os.getenv("POPTORCH_DEFAULT_OPTIONS", "{}"))

    def from_json(self, string: str) -> Options:
        """Call the setters that a JSON object names, such as {"Training.gradientAccumulation": 4}."""
        for path, value in json.loads(string).items():
            kind, _, member = value.partition(".") if isinstance(value, str) else ("", "", "")
            value = getattr(enums, kind)[member] if member and hasattr(enums, kind) else value
            setter: Any = reduce(getattr, path.split("."), self)
            setter(*(value if isinstance(value, list) else [value]))
        return self

    def loadFromFile(self, filepath: str) -> Options:
        """Each line calls a setter, such as `outputMode(poptorch.OutputMode.All)`."""
        names = {"options": self, "poptorch": importlib.import_module("ipu.sim.poptorch")}
        for number, line in enumerate(map(str.strip, Path(filepath).read_text("utf-8-sig").splitlines()), 1):
            try:
                if line and not line.startswith("#"):
                    exec(f"options.{line}", names)
            except SyntaxError as error:
                where = f"line {number} of {Path(filepath).name}"
                raise ConfigFileError(f"SyntaxError at {where}: {error.msg}\n> options.{line}") from None
        return self

    def anchorTensor(
        self, short_name: str, long_name: str, output_mode: OutputMode | None = None, output_return_period: int = 1
    ) -> Options:
        anchor = (long_name, output_mode, output_return_period)
        return self.set(anchored_tensors={**self.anchored_tensors, short_name: anchor})

    def clone(self) -> Options:
        return copy.deepcopy(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy can be changed again."""
        vars(self).update(state)
        self._freeze(False)

    def deviceIterations(self, device_iterations: int) -> Options:
        return self.set(device_iterations=_count("deviceIterations", device_iterations))

    def replicationFactor(self, replication_factor: int) -> Options:
        return self.set(replication_factor=_count("replicationFactor", replication_factor))

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Options:
        require(isinstance(output_mode, OutputMode), f"{output_mode!r} is not an OutputMode", FailedAssertion)
        period = output_return_period or 0 if output_mode == OutputMode.EveryN else 1
        require(period > 0, "OutputMode.EveryN needs an output_return_period above 0", FailedAssertion)
        return self.set(output_mode=output_mode, output_return_period=period)

    def defaultOutputMode(self) -> bool:
        return self.output_mode == OutputMode.Default

    def setExecutionStrategy(self, strategy: PipelinedExecution) -> Options:
        require(isinstance(strategy, PipelinedExecution), f"{strategy!r} is not a strategy", FailedAssertion)
        return self.set(_execution_strategy=strategy)

    def setAvailableMemoryProportion(self, available_memory_proportion: Mapping[str, float]) -> Options:
        for key, share in available_memory_proportion.items():
            valid = key[:3] == "IPU" and key[3:].isdigit() and 0 < share <= 1
            require(valid, f"A memory proportion is like 'IPU0': 0.5, not {key!r}: {share}", FailedAssertion)
        return self.set()

    def autoRoundNumIPUs(self, auto_round_num_ipus: bool = True) -> Options:
        return self.set(auto_round_num_ipus=auto_round_num_ipus)

    def useIpuModel(self, use_model: bool) -> Options:
        return self.set(use_model=use_model)

    def connectionType(self, connection_type: ConnectionType) -> Options:
        return self.set(connection_type=ConnectionType(connection_type))

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Options:
        return self.connectionType(ConnectionType.Never)

    def randomSeed(self, random_seed: int) -> Options:
        torch.manual_seed(random_seed)
        return self.set(random_seed=random_seed)

    def enableSyntheticData(self, enabled: bool) -> Options:
        self._Popart.set("syntheticDataMode", 2 if enabled else 0)
        return self

    def updatableNamedBuffers(self, buffers: list[str]) -> Options:
        self._Popart.set("updatableNamedBuffers", buffers)
        return self

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> Options:
        return self.set(broadcast_buffers=broadcast_buffers)

    broadcast_buffers = True
    enableExecutableCaching = enableProfiling = enableStableNorm = logCycleCount = logDir = _Group._tune
    maxRepeatLogs = modelName = showCompilationProgressBar = relaxOptimizerAttributesChecks = _Group._tune
    sourceLocationExcludes = appendToLocationExcludes = disableModuleNamescope = syncPattern = useIpuId = _Group._tune

    def _take(self) -> int:
        """Freeze the options for a model or a DataLoader, and return the micro-batches of one call."""
        self._freeze()
        return self.device_iterations * self.replication_factor * self.Training.gradient_accumulation


# The names in PopTorch, which scripts use.
_TensorLocationOptions, _DistributedOptions = TensorLocationOptions, DistributedOptions
