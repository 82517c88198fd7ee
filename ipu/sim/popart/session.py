"""InferenceSession: PopART's order of calls, its host buffers and its anchors, around an Engine."""

from __future__ import annotations

import collections
import functools
import math
import mmap
import warnings
from typing import Any, Iterable, Iterator, Mapping, Union

import numpy as np

from ipu import instances
from ipu.builder.records.collectives import assign_replicas
from ipu.engine import STAGE, Engine
from ipu.engine.errors import (
    NotSimulated,
    as_popart_exception,
    popart_exception,
    poplar_application_runtime_error,
    require,
)
from ipu.engine.overflow import Overflows
from ipu.files import write_atomically
from ipu.forks import parent_only
from ipu.ir.dtypes import Info
from ipu.ir.graph import Module, Value
from ipu.ir.record import acting, assignments, is_assignment
from ipu.ir.weights import InFile, InMemory, Weight
from ipu.sim.popart import checks, libraries, pipelines, tuning
from ipu.sim.popart.builder import serialize
from ipu.sim.popart.collectives import sum_over_instances
from ipu.sim.popart.dataflow import AnchorReturnTypeId, DataFlow, InputShapeInfo, TensorInfo
from ipu.sim.popart.devices import DeviceInfo, DeviceType
from ipu.sim.popart.loading import narrow, read_model, release, resolve
from ipu.sim.popart.options import SessionOptions, SyntheticDataMode
from ipu.sim.popart.patterns import Patterns
from ipu.sim.popart.replicas import broadcast_inputs, gathered, group_variables, scattered
from ipu.sim.popart.stepio import PyStepIO, PyStepIOCallback, PyWeightsIO, check_count
from ipu.sim.popart.synthetic import synthetic

StepIO = Union[PyStepIO, PyStepIOCallback]
Arrays = Mapping[str, np.ndarray]
_BLANK_BYTES = 2**20


class InferenceSession:
    _was_loaded = False
    _overwrites = True  # whether the engine may change a variable where it lies
    _runs_to_load = 1  # loading an engine runs the program that sets its random seed (popx/devicex.cpp)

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
        self.dataFlow, self._device = dataFlow, deviceInfo
        self._options = options = userOptions or SessionOptions()
        require(deviceInfo is not None, "A session needs a device")
        patterns = patterns or Patterns()
        options.check()
        patterns.check()
        self.replicationFactor = options.replicatedGraphCount if options.enableReplicatedGraphs else 1
        self.accumulationFactor = options.accumulationFactor
        self._ipus = pipelines.ipus_per_replica(options, deviceInfo, self.replicationFactor)
        self._info: dict[str, Info] = {}
        self._overflows = Overflows()
        self._host_weights: dict[str, np.ndarray] = {}
        with as_popart_exception():
            self._written = read_model(fnModel, inputShapeInfo.shapes if inputShapeInfo else None)
            checks.check_ops(self._written, options)
            checks.check_nested_actions(self._written.graph)
            module = self._written.copy()
            first = options.globalReplicaOffset if options.enableDistributedReplicatedGraphs else 0
            assign_replicas(module.graph, options.getGlobalReplicationFactor(), first)
            self._groupings = group_variables(module, options)
            self._broadcast = broadcast_inputs(module)
            self._module = self._construct(module, patterns)
            graph = self._module.graph
            checks.check_nested_state(graph)
            # A variable that nothing changes is compiled in like a constant, until the host writes to one.
            self._settled = {x.name: x.weight for x in self._module.variables if not self._changes(x)}
            changing = filter(self._changes, self._module.variables)
            self._host_weights.update((x.name, _start(x.weight.stored)) for x in changing)
            self._groupings = {name: each for name, each in self._groupings.items() if name in self._host_weights}
        self._info.update((value.name, value.info) for value in (*self._module.variables, *graph.values()))
        self._variables = dict.fromkeys(value.name for value in self._module.variables)
        self._inputs = {value.name: value.info for value in graph.inputs if not value.role}
        self._streams = options.syntheticDataMode == SyntheticDataMode.Off  # or nothing passes to or from the host
        self._synthetic = {
            name: synthetic(info, options.syntheticDataMode) for name, info in self._inputs.items() if not self._streams
        }
        # PopART keeps two copies on the host: one that weightsFromHost sends, and one that weightsToHost fills.
        self._fetched_weights = dict(self._host_weights) if options.enableVariablesCaching else self._host_weights
        self._send_weights()
        self._engine: Engine | None = None
        self._program, self._wiped = object(), False
        self._transfers = math.prod(self._factors().values())
        self._anchors = {name: (self._buffer_info(name), dataFlow.art(name)) for name in dataFlow.anchors()}
        self._all_of_each = all(kind.id() == AnchorReturnTypeId.All for _, kind in self._anchors.values())
        self._input_sizes = {
            name: math.prod(self._factors_in(name).values()) * x.size for name, x in self._inputs.items()
        }
        self._output_sizes = {name: info.size for name, (info, _) in self._anchors.items()}

    def _construct(self, module: Module, patterns: Patterns) -> Module:
        """Check the module, and return the part of it that runs."""
        options, anchors, graph = self._options, self.dataFlow.anchors(), module.graph
        require(self.accumulationFactor == 1, "Gradient accumulation is for training only")
        require(not options.automaticLossScalingSettings.enabled, "Automatic loss scaling is for training only")
        require(anchors, "An inference session needs at least one anchor")
        weights, assigned = list(module.variables), assignments(graph)
        named = {value.name: value for value in (*weights, *graph.inputs, *graph.constants)}
        named.update((value.name, value) for node in graph.nodes for value in node.outputs)
        for value in weights if options.constantWeights else ():
            value.is_variable = value in assigned or value.name in self._groupings
        module.variables = [value for value in weights if value.is_variable]
        libraries.apply(resolve(module), patterns, anchors)
        checks.check_limits(graph, patterns)
        tuning.check_attributes(graph, options)
        for name in anchors:
            require(name in named, f"The anchor {name!r} is not a tensor of the model")
            if named[name].is_constant:
                narrow(named[name])
        graph.outputs, graph.effects = [named[name] for name in anchors], [*assigned.values(), *acting(graph)]
        module.prune()
        stages = pipelines.assign_stages(graph, weights, options, self._ipus)
        pipelines.check_depth(max(stages.values(), default=0) + 1, options, self.dataFlow.batchesPerStep())
        for node, stage in stages.items():
            node.attrs[STAGE] = stage
        return module

    def _changes(self, variable: Value) -> bool:
        """From one run to the next, or from one replica to another."""
        return variable.name in self._groupings or any(map(is_assignment, variable.uses))

    def _send_weights(self) -> None:
        each = range(self.replicationFactor)
        self._replica_weights = [scattered(self._host_weights, self._groupings, index) for index in each]

    def __getattr__(self, name: str) -> Any:
        raise NotSimulated(f"popart.{type(self).__name__}.{name} is not in the simulator")

    def prepareDevice(self, loadEngine: bool = True) -> None:
        if self._engine is None:
            parent_only(self)
            checks.check_device_types(self._module.graph)
            self._compile()
            weights = [value.weight for value in self._written.weights() if value.name not in self._host_weights]
            release(weights, needed_later=bool(self._module.variables))
            release([value.weight for value in self._written.variables], needed_later=False)
        if loadEngine:
            self._load()

    def loadEngineAndConnectStreams(self) -> None:
        require(self._engine is not None, "Call prepareDevice() before loadEngineAndConnectStreams()")
        self._load()

    def _load(self) -> None:
        """On hardware, a program that is loaded again over another session's has lost its variables."""
        if self._was_loaded and self._device.program is not self._program and self._device.type == DeviceType.Ipu:
            self._wiped = bool(self._module.variables)
        self._device.program, self._was_loaded = self._program, True
        for _ in range(self._runs_to_load):
            instances.current().engine_run()

    def _compile(self) -> None:
        module, options = self._module, self._options
        with as_popart_exception():
            if self._settled:
                module = module.copy()
                for value in module.variables:
                    value.is_variable = value.name not in self._settled
                resolve(module)
            over_instances = functools.partial(sum_over_instances, options=options)
            tiles, before = self._device.tilesPerIPU, self._engine
            self._engine = Engine(module.graph, options, tiles, over_instances, self._overflows, self._overwrites)
        if before:
            self._engine.generator = before.generator

    def _prepared(self, call: str) -> Engine:
        if self._engine is None:
            raise popart_exception(f"Call prepareDevice() before {call}()")
        # PopART loads the program whenever it is to run it (popx/devicex.cpp).
        displaced = self._device.program is not self._program and self._device.type == DeviceType.Ipu
        if displaced and call != "customOpProfile":
            self._load()
        if self._wiped and call in ("run", "weightsToHost"):
            raise popart_exception(
                f"Another session has used the device, which lost these variables. "
                f"Call weightsFromHost() before {call}()."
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

    def _factors_in(self, name: str) -> dict[str, int]:
        return {key: n for key, n in self._factors().items() if key != "replicas" or name not in self._broadcast}

    def _buffer_info(self, anchor: str) -> Info:
        factors, (shape, dtype) = self._factors(anchor), self._info[anchor]
        leading = [factors[key] for key in ("batchesPerStep", "accumulation", "replicas") if factors.get(key, 1) > 1]
        return Info((*leading, *shape), dtype)

    def initAnchorArrays(self) -> dict[str, np.ndarray]:
        return {name: (np.empty if self._streams else np.zeros)(*info) for name, (info, _) in self._anchors.items()}

    def _check_buffers(self, stepio: PyStepIO) -> None:
        for name, array in stepio.inputs.items():
            if array.size == self._input_sizes.get(name):
                continue
            if name in self._inputs:
                check_count("input", name, array, self._info[name], self._factors_in(name))
            elif any(value.name == name for value in self._written.graph.inputs):
                warnings.warn(f"The input {name!r} was optimised away, so its array is not used", stacklevel=3)
            else:
                raise popart_exception(f"{name!r} is not an input of the model; the inputs are {list(self._inputs)}")
        for name, array in stepio.outputs.items():
            if array.size != self._output_sizes.get(name):
                require(self.dataFlow.isAnchored(name), f"{name!r} is not an anchor")
                check_count("output", name, array, self._info[name], self._factors(name))

    def run(self, stepio: StepIO, debugName: str = "") -> None:
        engine, device = self._prepared("run"), self._device
        if not device.isAttached:  # a device in software runs all the same
            require(device.type != DeviceType.OfflineIpu, "An offline device compiles, but cannot run")
            require(device.type != DeviceType.Ipu, "The device is detached. Call attach() first.")
        if isinstance(stepio, PyStepIO) and stepio.asserts and self._streams:
            self._check_buffers(stepio)
        instances.current().engine_run()
        results = self._compute(engine, map(functools.partial(self._read, stepio, {}), range(self._transfers)))
        results = map(_finite, results) if self._options.enableFloatingPointChecks else results
        if not self._streams:
            collections.deque(results, maxlen=0)
        elif self._all_of_each:
            for index, arrays in enumerate(results):
                for name in self._anchors:
                    stepio.write(name, arrays[name], index)
        else:
            self._write_some(stepio, results)

    def _read(self, stepio: StepIO, shared: dict[str, np.ndarray], index: int) -> Arrays:
        """A broadcast input is read for the first replica, and kept in `shared` for the others."""
        if self._synthetic:
            return self._synthetic
        for name in self._broadcast:
            if name in self._inputs and not index % self.replicationFactor:
                shared[name] = stepio.read(name, self._inputs[name], index // self.replicationFactor)
        return {
            name: shared[name] if name in shared else stepio.read(name, x, index) for name, x in self._inputs.items()
        }

    def _write_some(self, stepio: StepIO, results: Iterable[Arrays]) -> None:
        sums: dict[tuple[str, int], np.ndarray] = {}
        written, replicas = dict.fromkeys(self._anchors, 0), self.replicationFactor
        for index, arrays in enumerate(results):
            for name, (_, anchor) in self._anchors.items():
                value = arrays[name]
                if anchor.id() == AnchorReturnTypeId.Sum:
                    key = (name, index % replicas)
                    value = sums[key] = (
                        self._overflows.added(sums[key], value, f"the sum of {name!r}") if key in sums else value
                    )
                if anchor.id() == AnchorReturnTypeId.EveryN:
                    due = (index // replicas + 1) % anchor.rp() == 0  # accumulated ones count too
                else:
                    due = anchor.id() == AnchorReturnTypeId.All or index >= self._transfers - replicas
                if due:
                    stepio.write(name, value, written[name])
                    written[name] += 1

    def _compute(self, engine: Engine, inputs: Iterator[Arrays]) -> Iterable[Arrays]:
        """The results for each micro-batch of a step, in the buffers' order: replicas fastest."""
        if self._transfers == 1 and not engine.collective:  # the usual case, without the cost of a generator
            return [engine.run(next(inputs), self._replica_weights[0])]
        return self._compute_many(engine, inputs)

    def _compute_many(self, engine: Engine, inputs: Iterator[Arrays]) -> Iterator[Arrays]:
        if engine.collective:
            for together in zip(*[inputs] * self.replicationFactor):
                yield from engine.run_together(together, self._replica_weights)
        # A step is padded by repeating a micro-batch. Without state, that needs computing only once.
        pure = not (self._groupings or engine.updates or engine.is_random or engine.acts)
        last: Arrays | None = None
        for index, feeds in enumerate(inputs):
            if not (pure and index) or not same_feeds(feeds, last):
                results = engine.run(feeds, self._replica_weights[index % self.replicationFactor])
            last = feeds
            yield results

    def weightsFromHost(self) -> None:
        self._prepared("weightsFromHost")
        instances.current().engine_run()
        self._wiped = False
        if self._streams:
            self._send_weights()

    def weightsToHost(self) -> None:
        self._prepared("weightsToHost").share()
        instances.current().engine_run()
        if self._streams:
            self._fetched_weights.update(self._replica_weights[0], **self._gathered())

    def _gathered(self) -> Arrays:
        return gathered(self._replica_weights, self._groupings)

    def _fitted(self, name: str, array: np.ndarray, grouped: Arrays) -> np.ndarray:
        """`grouped` has arrays of the shapes that the host has for variables with VariableSettings."""
        require(name in self._variables, f"{name!r} is not a variable. For inference, set constantWeights=False.")
        info = Info.of(grouped[name]) if name in self._groupings else self._info[name]
        require((array.size, array.dtype) == (info.size, info.dtype), f"{name!r} is {info}, not {Info.of(array)}")
        return array.reshape(info.shape)

    def readWeights(self, weightsIo: PyWeightsIO) -> None:
        self._check_writable()  # PopART would leave the arrays as they are
        for name, array in weightsIo.weights.items():
            np.copyto(
                self._fitted(name, array, self._fetched_weights),
                self._settled[name].read() if name in self._settled else self._fetched_weights[name],
            )

    def _check_writable(self) -> None:
        require(not self._options.constantWeights, "The weights are constant. Set constantWeights=False to reach them.")

    def writeWeights(self, weightsIo: PyWeightsIO) -> None:
        self._check_writable()
        arrays = {name: self._fitted(name, x, self._host_weights).copy() for name, x in weightsIo.weights.items()}
        if not self._settled.keys().isdisjoint(arrays):
            values, self._settled = {name: weight.read() for name, weight in self._settled.items()}, {}
            for weights in (self._host_weights, self._fetched_weights, *self._replica_weights):
                weights.update(values)
            if self._engine:
                self._compile()
        self._host_weights.update(arrays)

    def resetHostWeights(
        self, modelProtoOrFilename: bytes | str, ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False
    ) -> None:
        with as_popart_exception():
            weights = {value.name: value.weight.read() for value in read_model(modelProtoOrFilename).variables}
        if ignoreWeightsInModelWithoutCorrespondingHostWeight:
            weights = {name: array for name, array in weights.items() if name in self._variables}
        self.writeWeights(PyWeightsIO(weights))

    def modelToHost(self, fn: str) -> None:
        """As in PopART, a variable that is external data is written back into its file (session.cpp)."""
        require(self._variables, "The weights are constant, so there is nothing to save. Set constantWeights=False.")
        self.weightsToHost()
        module = self._written.copy()
        stored = {value.name: value.weight for value in module.weights() if isinstance(value.weight, InFile)}
        known = {value.name for value in module.variables}
        module.variables += (Value(name, is_variable=True) for name in self._fetched_weights if name not in known)
        for value in (value for value in module.variables if value.name in self._fetched_weights):
            value.hold(InMemory(self._fetched_weights[value.name]))
            if value.name in stored:
                stored[value.name].file.overwrite(value.weight.read().tobytes(), stored[value.name].offset)
        places = {
            x.weight: (stored[x.name].file.path, stored[x.name].offset) for x in module.weights() if x.name in stored
        }
        write_atomically(fn, serialize(module, places))

    def setRandomSeed(self, seedValue: int) -> None:
        engine = self._prepared("setRandomSeed")
        engine.seed(seedValue, self._options.globalReplicaOffset)
        if self._is_random(engine) or self._options.enableStochasticRounding:  # as in session.cpp
            instances.current().engine_run()

    def _is_random(self, engine: Engine) -> bool:
        return engine.is_random

    def customOpProfile(self) -> list[dict[str, Any]]:
        """Not in PopART: what the program of each custom op did in the last micro-batch."""
        return self._prepared("customOpProfile").profile()


def _start(weight: Weight) -> np.ndarray:
    """A large variable of zeros, such as a cache, takes no memory on the host until the device's is fetched."""
    array = weight.read()
    is_blank = array.nbytes >= _BLANK_BYTES and not np.ascontiguousarray(array).view(np.uint8).any()
    return (
        np.frombuffer(mmap.mmap(-1, array.nbytes, mmap.MAP_PRIVATE), array.dtype).reshape(array.shape)
        if is_blank
        else array
    )


def _finite(results: Arrays) -> Arrays:
    for name, value in results.items():
        if value.dtype.kind == "f" and not np.isfinite(value).all():
            raise poplar_application_runtime_error(f"Floating point exception: {name!r} is not finite")
    return results


def same_feeds(feeds: Arrays, last: Arrays | None) -> bool:
    return last is not None and all(
        np.array_equal(a.reshape(-1).view(np.uint8), last[name].reshape(-1).view(np.uint8)) for name, a in feeds.items()
    )
