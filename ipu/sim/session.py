"""InferenceSession: PopART's order of calls, its host buffers and its anchors, around an Engine."""

from __future__ import annotations

import math
import warnings
from dataclasses import replace
from typing import Any, Iterator, Mapping, Union

import numpy as np

from ipu.builder.ir import Info, Model
from ipu.builder.loading import parse, read_model, resolve
from ipu.files import write_atomically
from ipu.ir.dtypes import convert
from ipu.sim import checks, pipelines
from ipu.sim.builder import serialize
from ipu.sim.dataflow import AnchorReturnTypeId, DataFlow, InputShapeInfo, TensorInfo
from ipu.sim.devices import DeviceInfo, DeviceType
from ipu.sim.engine import Engine, variable_updates
from ipu.sim.errors import (
    NotSimulated,
    as_popart_exception,
    popart_exception,
    poplar_application_runtime_error,
    require,
)
from ipu.sim.options import Patterns, SessionOptions
from ipu.sim.stepio import PyStepIO, PyStepIOCallback, PyWeightsIO, check_count

StepIO = Union[PyStepIO, PyStepIOCallback]
Arrays = Mapping[str, np.ndarray]


class InferenceSession:
    def __init__(
        self,
        fnModel: bytes | str,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "inference",
    ) -> None:
        self.dataFlow, self._device, self._source = dataFlow, deviceInfo, fnModel
        self._options = options = userOptions or SessionOptions()
        require(deviceInfo is not None, "A session needs a device")
        options.check()
        self.replicationFactor = options.replicatedGraphCount if options.enableReplicatedGraphs else 1
        self.accumulationFactor = options.accumulationFactor
        self._ipus = pipelines.ipus_per_replica(options, deviceInfo, self.replicationFactor)
        with as_popart_exception():
            model = read_model(parse(fnModel), inputShapeInfo.shapes if inputShapeInfo else None)
            checks.check_ops(model, options)
            self._declared_inputs = set(model.inputs)
            self._model = self._construct(model, patterns or Patterns())
        self._info = self._model.info
        # PopART keeps two copies on the host: one that weightsFromHost sends, and one that weightsToHost fills.
        self._host_weights = dict(self._model.variables)
        self._fetched_weights = dict(self._host_weights) if options.enableVariablesCaching else self._host_weights
        self._replica_weights = [dict(self._host_weights) for _ in range(self.replicationFactor)]
        self._engine: Engine | None = None
        self._program, self._wiped = object(), False
        if not self._host_weights:
            self._source = b""  # a copy of all the weights that only modelToHost would need

    def _construct(self, model: Model, patterns: Patterns) -> Model:
        """Check the model, set `_stages`, and return the part of it that runs."""
        options, anchors = self._options, self.dataFlow.anchors()
        require(self.accumulationFactor == 1, "Gradient accumulation is for training only")
        require(anchors, "An inference session needs at least one anchor")
        weights = dict(model.variables)
        if options.constantWeights:
            assigned = variable_updates(model)
            model.constants.update({name: value for name, value in weights.items() if name not in assigned})
            model.variables = {name: value for name, value in weights.items() if name in assigned}
        checks.check_limits(resolve(model), patterns)
        for name in anchors:
            require(name in model.info, f"The anchor {name!r} is not a tensor of the model")
            if name in model.constants:
                model.constants[name] = convert(model.constants[name], what=f"the constant {name!r}")
                model.info[name] = Info.of(model.constants[name])
        model = model.prune(anchors, keep=variable_updates(model).values())
        self._stages = pipelines.assign_stages(replace(model, variables=weights), options, self._ipus)
        pipelines.check_depth(max(self._stages.values(), default=0) + 1, options, self.dataFlow.batchesPerStep())
        return model

    def __getattr__(self, name: str) -> Any:
        raise NotSimulated(f"popart.{type(self).__name__}.{name} is not in the simulator")

    def prepareDevice(self, loadEngine: bool = True) -> None:
        if self._engine is None:
            checks.check_device_types(self._model)
            self._engine = Engine(self._model, self._options, self._stages, self._device.tilesPerIPU)
            self._model.constants = {}  # the engine has its own copy
        if loadEngine:
            self._device.program = self._program

    def _prepared(self, call: str) -> Engine:
        require(self._engine, f"Call prepareDevice() before {call}()")
        assert self._engine
        # On hardware PopART loads the program again over another session's, but not the variables (popx/devicex.cpp).
        if self._device.type == DeviceType.Ipu and self._device.program is not self._program:
            self._device.program, self._wiped = self._program, bool(self._host_weights)
        require(
            not self._wiped or call not in ("run", "weightsToHost"),
            f"Another session has used the device, which lost these variables. Call weightsFromHost() before {call}().",
        )
        return self._engine

    def getInfo(self, id: str) -> TensorInfo:
        require(id in self._info, f"{id!r} is not a tensor of the model")
        return TensorInfo(self._info[id].dtype, self._info[id].shape)

    def _factors(self, anchor: str | None = None) -> dict[str, int]:
        """How often a tensor is transferred in one step, as named factors from the fastest to the slowest."""
        kind = AnchorReturnTypeId.All if anchor is None else self.dataFlow.art(anchor).id()
        if kind in (AnchorReturnTypeId.Final, AnchorReturnTypeId.Sum):
            return {"replicas": self.replicationFactor}
        period = self.dataFlow.art(anchor or "").rp() if kind == AnchorReturnTypeId.EveryN else 1
        batches = self.dataFlow.batchesPerStep() // period
        return {"accumulation": self.accumulationFactor, "replicas": self.replicationFactor, "batchesPerStep": batches}

    def initAnchorArrays(self) -> dict[str, np.ndarray]:
        arrays = {}
        for name in self.dataFlow.anchors():
            factors = self._factors(name)
            leading = [
                factors[key] for key in ("batchesPerStep", "accumulation", "replicas") if factors.get(key, 1) > 1
            ]
            arrays[name] = np.empty((*leading, *self._info[name].shape), self._info[name].dtype)
        return arrays

    def _check_buffers(self, stepio: PyStepIO) -> None:
        for name, array in stepio.inputs.items():
            if name in self._model.inputs:
                check_count("input", name, array, self._info[name], self._factors())
            elif name in self._declared_inputs:
                warnings.warn(f"The input {name!r} was optimised away, so its array is not used", stacklevel=3)
            else:
                raise popart_exception(f"{name!r} is not an input of the model; the inputs are {self._model.inputs}")
        for name, array in stepio.outputs.items():
            require(self.dataFlow.isAnchored(name), f"{name!r} is not an anchor")
            check_count("output", name, array, self._info[name], self._factors(name))

    def run(self, stepio: StepIO, debugName: str = "") -> None:
        engine = self._prepared("run")
        require(self._device.type != DeviceType.OfflineIpu, "An offline device compiles, but cannot run")
        # A device in software runs whether attached or not.
        require(
            self._device.isAttached or self._device.type != DeviceType.Ipu,
            "The device is detached. Call attach() first.",
        )
        if isinstance(stepio, PyStepIO) and stepio.asserts:
            self._check_buffers(stepio)
        count = math.prod(self._factors().values())
        inputs = ({name: stepio.read(name, self._info[name], i) for name in self._model.inputs} for i in range(count))
        sums: dict[tuple[str, int], np.ndarray] = {}
        written = dict.fromkeys(self.dataFlow.anchors(), 0)
        for index, results in enumerate(self._compute(engine, inputs)):
            for name in written:
                value, anchor = results[name], self.dataFlow.art(name)
                if self._options.enableFloatingPointChecks and value.dtype.kind == "f" and not np.isfinite(value).all():
                    raise poplar_application_runtime_error(f"Floating point exception: {name!r} is not finite")
                if anchor.id() == AnchorReturnTypeId.Sum:
                    key = (name, index % self.replicationFactor)
                    value = sums[key] = np.asarray(sums[key] + value) if key in sums else value
                if anchor.id() == AnchorReturnTypeId.EveryN:
                    due = (index // self.replicationFactor + 1) % anchor.rp() == 0  # accumulated ones count too
                else:
                    due = anchor.id() == AnchorReturnTypeId.All or index >= count - self.replicationFactor
                if due:
                    stepio.write(name, value, written[name])
                    written[name] += 1

    def _compute(self, engine: Engine, inputs: Iterator[Arrays]) -> Iterator[Arrays]:
        """The results for each micro-batch of a step, in the buffers' order: replicas fastest."""
        if engine.collective:
            for together in zip(*[inputs] * self.replicationFactor):
                yield from engine.run_together(together, self._replica_weights)
        # A step is padded by repeating a micro-batch. Without state, that needs computing only once.
        pure = not engine.updates and not engine.random
        last: Arrays | None = None
        for index, feeds in enumerate(inputs):
            if not pure or not same_feeds(feeds, last):
                results = engine.run(feeds, self._replica_weights[index % self.replicationFactor])
            last = feeds
            yield results

    def weightsFromHost(self) -> None:
        self._prepared("weightsFromHost")
        self._wiped = False
        self._replica_weights = [dict(self._host_weights) for _ in self._replica_weights]

    def weightsToHost(self) -> None:
        self._prepared("weightsToHost")
        self._fetched_weights.update(self._replica_weights[0])

    def _fitted(self, name: str, array: np.ndarray) -> np.ndarray:
        require(name in self._host_weights, f"{name!r} is not a variable. For inference, set constantWeights=False.")
        info = self._info[name]
        require((array.size, array.dtype) == (info.size, info.dtype), f"{name!r} is {info}, not {Info.of(array)}")
        return array.reshape(info.shape)

    def readWeights(self, weightsIo: PyWeightsIO) -> None:
        self._check_writable()  # PopART would leave the arrays as they are
        for name, array in weightsIo.weights.items():
            np.copyto(self._fitted(name, array), self._fetched_weights[name])

    def _check_writable(self) -> None:
        require(not self._options.constantWeights, "The weights are constant. Set constantWeights=False to reach them.")

    def writeWeights(self, weightsIo: PyWeightsIO) -> None:
        self._check_writable()
        self._host_weights.update({name: self._fitted(name, array).copy() for name, array in weightsIo.weights.items()})

    def resetHostWeights(
        self, modelProtoOrFilename: bytes | str, ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False
    ) -> None:
        with as_popart_exception():
            weights = read_model(parse(modelProtoOrFilename)).variables
        if ignoreWeightsInModelWithoutCorrespondingHostWeight:
            weights = {name: array for name, array in weights.items() if name in self._host_weights}
        self.writeWeights(PyWeightsIO(weights))

    def modelToHost(self, fn: str) -> None:
        require(self._source, "The weights are constant, so there is nothing to save. Set constantWeights=False.")
        self.weightsToHost()
        write_atomically(fn, serialize(self._saved_model()))

    def _saved_model(self) -> Model:
        model = read_model(parse(self._source))
        model.variables.update(
            {name: value for name, value in self._fetched_weights.items() if name in model.variables}
        )
        return model

    def setRandomSeed(self, seedValue: int) -> None:
        self._prepared("setRandomSeed").seed(seedValue, self._options.globalReplicaOffset)

    def customOpProfile(self) -> list[dict[str, Any]]:
        """Not in PopART: what the program of each custom op did in the last micro-batch."""
        return self._prepared("customOpProfile").profile()


def same_feeds(feeds: Arrays, last: Arrays | None) -> bool:
    return last is not None and all(
        np.array_equal(a.reshape(-1).view(np.uint8), last[name].reshape(-1).view(np.uint8)) for name, a in feeds.items()
    )
