"""Training: what a step is, how a partial one waits, and the state that a checkpoint holds."""

from __future__ import annotations

import importlib
import os
from typing import Any, Mapping

import numpy as np

from ipu import instances
from ipu.builder.optimizers import PopartOptimizer
from ipu.compiler.bundle import Subgraph
from ipu.compiler.passes.target import RATE
from ipu.compiler.planning.backward import is_tied_table
from ipu.compiler.planning.settings import LEAST_SHARDED
from ipu.compiler.training import SCALAR_SLOTS
from ipu.errors import CompileError, DataError, DeviceError
from ipu.ir.dtypes import FLOAT32, Info
from ipu.ir.record import assignments, record_of
from ipu.nested import leaves
from ipu.runtime import older_states
from ipu.runtime.device import Device
from ipu.runtime.executable import Arrays, Executable, Step
from ipu.runtime.parts import Piece, joined, pieces

STATE_VERSION = 1


class Trainer(Executable):
    """Trains on micro-batches as they come, though PopART takes `step_size` of them at a time."""

    slots: dict[str, dict[str, str]]  # for each weight that is trained, each slot's tensor
    runs_per_step = 1  # PopART steps in one update of the weights

    def __init__(self, subgraph: Subgraph, device: Device, replicas: int) -> None:
        super().__init__(subgraph, device, replicas)
        optimizer: Any = subgraph.target.optimizer
        self.optimizer, self.accumulation = optimizer.optimizer, optimizer.accum_steps
        self.batches, self.job = 1, instances.current()
        self.step_size = self.micro_batches_per_step = self.accumulation * replicas
        self.step = 0
        self.fetches, self.loss = subgraph.fetches
        self._weights = [value.name for value in subgraph.module.variables if not value.role]
        self._random = any(record_of(node).random for node in subgraph.source.graph.walk())
        self._ordered = self._random or bool(assignments(subgraph.source.graph))
        self._runs = 0  # since the last update
        self._pending = Step(self.inputs, 0)

    def options(self) -> Any:
        options = super().options()
        if self.device.kind == "ipu" and os.environ.get("POPDIST_NUM_TOTAL_REPLICAS") and not self.job.is_alone:
            importlib.import_module("popdist.popart").configureSessionOptions(options)
        elif self.job.count > 1:
            if self.device.kind != "sim":
                raise DeviceError("Instances can share gradients only on IPUs that poprun set up. Use run_ipu.sh.")
            options.enableDistributedReplicatedGraphs = True
            options.globalReplicationFactor = self.job.count * self.replicas
            options.globalReplicaOffset = self.job.index * self.replicas
        return options

    def start(self) -> None:
        super().start()
        self._pending = Step(self.inputs, self.step_size)
        if self.job.count > 1:
            first = self.job.index == 0
            weights = self.read(value.name for value in self.subgraph.module.variables).items()
            self._write({name: self.job.allreduce_sum(w if first else np.zeros_like(w)) for name, w in weights})

    def new_step(self, inputs: Mapping[str, Info], turn: int) -> Step:
        """Room for what the present step still lacks."""
        return Step(inputs, self.step_size - self._pending.count)

    def run_one(self, feeds: Arrays, turn: int) -> dict[str, np.ndarray]:
        step = Step(self.inputs, 1)
        step.add(feeds)
        return self.run(step)[0]

    def run(self, step: Step) -> list[dict[str, np.ndarray]]:
        pending, results = self._pending, []
        waiting = pending.count
        try:
            for index in range(step.count):
                pending.add(step.feeds(index))
                if pending.count == pending.size:
                    results += self._train()[waiting:]
                    waiting = 0
            if pending.count > waiting:
                results += self._rehearse(waiting)
        except BaseException:
            pending.count = waiting  # a micro-batch that failed must not fail the next call too
            raise
        return results

    def _run_step(self, step: Step) -> list[dict[str, np.ndarray]]:
        if self._random:
            self.session.setRandomSeed(self.step)  # so that a resumed run drops the same elements
        return super().run(step)

    def _train(self) -> list[dict[str, np.ndarray]]:
        results = self._run_step(self._pending)
        self._pending.count = 0
        self.step, self._runs = divmod(self.step * self.runs_per_step + self._runs + 1, self.runs_per_step)
        return results

    def _rehearse(self, first: int) -> list[dict[str, np.ndarray]]:
        """The results of a partial step from `first` on. PopART cannot stop short, so it is padded, run and undone."""
        step = self._pending
        if not any(name for _, name in leaves(self.fetches)):
            return [{}] * (step.count - first)
        if not self._ordered:  # no result depends on its place in the step
            step = Step(self.inputs, self.step_size)
            for index in range(first, self._pending.count):
                step.add(self._pending.feeds(index))
            first = 0
        saved = self.read(self._lasting())
        try:
            return self._run_step(step)[first:]
        finally:
            self._write(saved)

    def _tensors(self) -> dict[str, str]:
        """The key in `state` of every tensor that lasts from step to step on the device."""
        weights = {f"weights/{name}": name for name in self._weights}
        slots = {f"optimizer/{w}/{slot}": name for w, names in self.slots.items() for slot, name in names.items()}
        return {**weights, **slots}

    def _lasting(self) -> list[str]:
        return list(self._tensors().values())

    def _write(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Every lasting tensor must be among `arrays` once a step has run, since all go to the device together."""
        self.session.writeWeights(self.popart.PyWeightsIO(dict(arrays)))
        self.session.weightsFromHost()

    def _pieces(self) -> dict[str, Piece]:
        """The keys of `_tensors` that `state` has whole."""
        slots = {slot for names in self.slots.values() for slot in names}
        patterns = ["weights/{}", *(f"optimizer/{{}}/{slot}" for slot in slots)]
        found = {key: x for each in patterns for key, x in pieces(self.subgraph.module.variables, each).items()}
        return {key: found[key] for key in self._tensors() if key in found}

    def optimizer_state(self) -> dict[str, dict[str, np.ndarray]]:
        tensors = {key: name for key, name in self._tensors().items() if key.startswith("optimizer/")}
        found, slots = self.read(tensors.values()), {}  # type: ignore[var-annotated]
        for key, array in joined({key: found[name] for key, name in tensors.items()}, self._pieces()).items():
            weight, _, slot = key.partition("/")[2].rpartition("/")
            slots.setdefault(weight, {})[slot] = array
        split = pieces(self.subgraph.module.variables)
        return {weight: slots.get(weight, {}) for weight in (split[x].whole if x in split else x for x in self.slots)}

    def state(self) -> dict[str, np.ndarray]:
        copies, count = self.subgraph.weight_copies, self._pending.count
        tensors = {key: name for key, name in self._tensors().items() if name not in copies}
        if not self._runs:  # they are all zeros, and a session with other accumulation may lack them
            tensors = {key: name for key, name in tensors.items() if not key.endswith("/accumulator")}
        found = self.read(tensors.values())
        state = joined({key: found[name] for key, name in tensors.items()}, self._pieces())
        state.update(version=np.array(STATE_VERSION), step=np.array(self.step))
        if count or self._runs:
            state.update({f"pending/{n}": self._pending.buffers[n][:count].copy() for n in self.inputs})
            state["progress"] = np.array([self._runs, count, self.accumulation, self.replicas])
        return state

    def _starts(self) -> dict[str, np.ndarray]:
        """The tensors of `state` before the first step."""
        weights = {value.name: value.weight for value in self.subgraph.module.variables}
        tensors = {key: name for key, name in self._tensors().items() if name not in self.subgraph.weight_copies}
        return {key: weights[x].read() if x in weights else np.zeros(*self.variables[x]) for key, x in tensors.items()}

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        if "step" not in state or not np.array_equal(state.get("version", 0), STATE_VERSION):
            raise DataError(f"This is not a training state of version {STATE_VERSION}, as Session.state() returns.")
        runs, count, *layout = np.asarray(state.get("progress", [0, 0, self.accumulation, self.replicas])).tolist()
        if layout != [self.accumulation, self.replicas]:
            raise DataError(
                f"The state was saved in the middle of a step with accum_steps={layout[0]} and replicas={layout[1]}, "
                "so it loads only into a session with the same."
            )
        if older_states.is_older(state, self.subgraph.source):
            state = older_states.renamed(state, self.subgraph.source, self.slots, self._starts())
        arrays, copies, tensors, state = {}, self.subgraph.weight_copies, self._tensors(), dict(state)
        for key, piece in self._pieces().items():
            if runs or not key.endswith("/accumulator"):
                shape, dtype = self.variables[tensors[key]]
                state[key] = piece.of(_entry(state, piece.whole, Info(shape and piece.part.source.shape, dtype)))
        for key, name in tensors.items():
            info = self.variables[name]
            empty = key.endswith("/accumulator") and not runs
            arrays[name] = (
                np.zeros(*info) if empty else _entry(state, f"weights/{copies[name]}" if name in copies else key, info)
            )
        waiting = Step(self.inputs, self.step_size)
        for name in self.inputs if count else ():
            shape, dtype = self.inputs[name]
            waiting.buffers[name][:count] = _entry(state, f"pending/{name}", Info((count, *shape), dtype))
        self._write(arrays)
        waiting.count = count
        self.step, self._runs, self._pending = np.asarray(state["step"]).item(), runs, waiting


def _entry(state: Mapping[str, np.ndarray], key: str, info: Info) -> np.ndarray:
    if key not in state:
        raise DataError(
            f"The state lacks {key!r}. It was saved with another model, optimizer or set of frozen weights."
        )
    array = np.asarray(state[key], order="C")
    # Some formats store a scalar with one axis.
    if array.dtype != info.dtype or (array.shape or (1,)) != (info.shape or (1,)):
        raise DataError(f"The state's {key!r} is {Info.of(array)}, but this session's is {info}.")
    return array.reshape(info.shape)


class PopartTrainer(Trainer):
    """PopART's TrainingSession, which adds the backward pass and the optimizer itself."""

    optimizer: PopartOptimizer

    def __init__(self, subgraph: Subgraph, device: Device, replicas: int) -> None:
        super().__init__(subgraph, device, replicas)
        training: Any = subgraph.target.training
        self.recompute, self._rate = training.recompute, self.optimizer.rate(0)
        trained = (value.name for value in subgraph.module.variables if training.changes(value))
        self.slots = {
            name: {slot: prefix + name for slot, prefix in self.optimizer.prefixes.items()} for name in trained
        }
        for weight, names in self.slots.items():
            for slot, name in names.items():
                self.variables[name] = Info(() if slot in SCALAR_SLOTS else self.variables[weight].shape, FLOAT32)
        depth = 2 * self.stages - 1
        if self.accumulation < depth:
            raise CompileError(
                f"A pipeline of {(depth + 1) // 2} stages has {depth} with its backward pass, and PopART needs a "
                f"micro-batch for each between two updates, not {self.accumulation}. "
                f"Use bF.optimizers.Accumulator(optimizer, {depth}) or more."
            )

    def options(self) -> Any:
        popart, options = self.popart, super().options()
        options.enableGradientAccumulation = self.accumulation > 1
        options.accumulationFactor = self.accumulation
        options.accumulationAndReplicationReductionType = popart.ReductionType.Mean
        if self.recompute:
            kinds = popart.RecomputationType
            options.autoRecomputation = kinds.Pipeline if self.execution.pipelined else kinds.RecomputeAll
        settings = self.subgraph.target.settings
        options.decomposeGradSum = settings.decompose_sums
        if settings.offload or settings.shard:
            storage = popart.TensorStorage.OffChip if settings.offload else popart.TensorStorage.OnChip
            sharding = popart.ReplicatedTensorSharding.On if settings.shard else popart.ReplicatedTensorSharding.Off
            place = popart.TensorLocation(storage, sharding)
            options.optimizerStateTensorLocationSettings = popart.TensorLocationSettings(
                place, LEAST_SHARDED, LEAST_SHARDED
            )
        if self.execution.pipelined:  # the default, Serial, refuses clipping (transforms/clipweightgradientsbynorm.cpp)
            schedule = popart.AccumulateOuterFragmentSchedule.OverlapMemoryOptimized
            options.accumulateOuterFragmentSettings.schedule = schedule
        return options

    def _popart_optimizer(self) -> Any:
        tensors = {name: [name] for name in self.variables}
        for name, piece in pieces(self.subgraph.module.variables).items():
            tensors.setdefault(piece.whole, []).append(name)
        return self.optimizer.to_popart(self.popart, self._rate, self.step_size * self.job.count, tensors)

    def create(self, device_info: Any) -> Any:
        arguments, training = self._arguments(device_info), self.subgraph.target.training
        if training and any(training.changes(x) and is_tied_table(x, training) for x in self.subgraph.module.variables):
            arguments["patterns"] = patterns = self.popart.Patterns(self.popart.PatternsLevel.Default)
            patterns.enablePattern("TiedGather", True).enablePattern("TiedGatherAccumulate", True)
        return self.popart.TrainingSession(loss=self.loss, optimizer=self._popart_optimizer(), **arguments)

    def _run_step(self, step: Step) -> list[dict[str, np.ndarray]]:
        if self._rate != (rate := self.optimizer.rate(self.step)):
            self._rate = rate
            self.session.updateOptimizerFromHost(self._popart_optimizer())
        return super()._run_step(step)


class GraphTrainer(Trainer):
    """For an optimizer that the compiler built into the graph, which an inference session runs.

    Each PopART step is one micro-batch of each replica, and every `accum_steps`-th changes the weights.
    """

    def __init__(self, subgraph: Subgraph, device: Device, replicas: int) -> None:
        super().__init__(subgraph, device, replicas)
        self.step_size, self.runs_per_step, self.slots = replicas, self.accumulation, {}
        for value in subgraph.module.variables:
            if value.role and value.origin:
                self.slots.setdefault(value.origin.name, {})[value.role] = value.name

    def _control(self, role: str, count: int, turn: int) -> np.ndarray:
        value = np.float32(self.optimizer.rate(self.step)) if role == RATE else self._runs + 1 == self.accumulation
        return np.full(self.step_size, value)
