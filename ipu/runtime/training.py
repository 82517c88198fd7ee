"""Training: what a step is, how a partial one waits, and the state that a checkpoint holds."""

from __future__ import annotations

import importlib
import os
from dataclasses import replace
from typing import Any, Mapping, NamedTuple

import numpy as np

from ipu import instances
from ipu.builder.autodiff.walk import connected, place_of
from ipu.builder.graph import Graph
from ipu.builder.ir import GRAPHCORE, IPU_NUMBER, PIPELINE_STAGE, Info, Model, Node
from ipu.builder.optimizers import Accumulator, PopartOptimizer
from ipu.builder.tensor import Tensor
from ipu.compiler import Training, compile
from ipu.compiler.bundle import Subgraph
from ipu.compiler.placement import fresh_name
from ipu.errors import CompileError, DataError, DeviceError
from ipu.nested import leaves
from ipu.runtime.device import Device
from ipu.runtime.executable import Executable, Step, serialize

STATE_VERSION = 1
_SCALAR_SLOTS = ("counter", "lr_scale")


class Task(NamedTuple):
    """What a session trains: the placed forward pass, the name of its loss, and the variables to change."""

    subgraph: Subgraph
    loss: str
    trained: list[str]
    optimizer: Accumulator
    recompute: bool


def plan_training(
    graph: Any, fetches: Any, name: str, loss: Any, optimizer: Accumulator, recompute: bool, **target: Any
) -> Task:
    """Check what is to be trained, and place it on IPUs. `target` is for `compile`."""
    if not isinstance(graph, Graph):
        raise CompileError("Training needs a Graph, since a Bundle is planned without a backward pass.")
    if not isinstance(loss, Tensor) or loss.size != 1 or loss.dtype.kind != "f":
        raise CompileError(f"The loss must be a float tensor with one element, not {loss!r}. Try bF.mean.")
    if fetches is None and name != "default" and name not in graph.subgraphs:
        raise CompileError(f"The graph has no subgraph {name!r}. It has: {', '.join(map(repr, graph.subgraphs))}.")
    fetches, feeds = graph.subgraphs.get(name, ({}, None)) if fetches is None else (fetches, None)
    variables = graph.model.variables
    for unknown in sorted({*graph.frozen, *getattr(optimizer.optimizer, "no_decay", ())} - variables.keys()):
        raise CompileError(f"{unknown!r} is listed as frozen or in no_decay, but is not a variable of the graph.")
    assigned = {node.inputs[0] for node in graph.model.nodes if node.op == "CopyVarUpdate"}
    free = [name for name, array in variables.items() if array.dtype.kind == "f"]
    trained = connected(graph.model, loss.name, [v for v in free if v not in graph.frozen and v not in assigned])

    graph = graph.copy()
    graph.subgraphs = {"default": ((fetches, loss), feeds)}
    states = sum(slot not in _SCALAR_SLOTS for slot in optimizer.optimizer.slots)
    training = Training(loss.name, states, optimizer.accum_steps > 1, recompute, variables.keys() - trained)
    subgraph = compile(graph, training=training, **target).subgraph()
    if not trained:
        raise CompileError(f"The loss {loss.name!r} depends on no variable that can be trained.")
    return Task(replace(subgraph, fetches=subgraph.fetches[0]), subgraph.fetches[1], trained, optimizer, recompute)


class Trainer(Executable):
    """Trains on micro-batches as they come, though PopART takes `step_size` of them at a time."""

    slots: dict[str, dict[str, str]]  # for each weight that is trained, each slot's tensor
    runs_per_step = 1  # PopART steps in one update of the weights

    def __init__(self, subgraph: Subgraph, model: Model, optimizer: Accumulator, device: Device, replicas: int) -> None:
        super().__init__(model, device, replicas)
        self.subgraph, self.optimizer, self.accumulation = subgraph, optimizer.optimizer, optimizer.accum_steps
        self.model, self.batches, self._gates = model, 1, []
        self.job = instances.current()
        self.step_size = self.micro_batches_per_step = self.accumulation * replicas
        self.step = 0
        self._ops = {node.op for node in subgraph.model.nodes}
        self._runs = 0  # since the last update
        self._pending = Step(model, 0)

    def options(self) -> Any:
        options = super().options()
        if self.device.kind == "ipu" and os.environ.get("POPDIST_NUM_TOTAL_REPLICAS"):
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
        self._pending = Step(self.model, self.step_size)
        if self.job.count > 1:
            first = self.job.index == 0
            weights = self.read(self.model.variables).items()
            self._write({name: self.job.allreduce_sum(w if first else np.zeros_like(w)) for name, w in weights})

    def new_step(self) -> Step:
        """Room for what the present step still lacks."""
        return Step(self.subgraph.model, self.step_size - self._pending.count)

    def _set_rate(self, step: Step, rate: float) -> None:
        raise NotImplementedError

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
        self._set_rate(step, self.optimizer.rate(self.step))
        if "Dropout" in self._ops:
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
        if not any(name for _, name in leaves(self.subgraph.fetches)):
            return [{}] * (step.count - first)
        if self._ops.isdisjoint(("CopyVarUpdate", "Dropout")):  # no result depends on its place in the step
            step = Step(self.model, self.step_size)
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
        weights = {f"weights/{name}": name for name in self.subgraph.model.variables if name in self.model.variables}
        slots = {f"optimizer/{w}/{slot}": name for w, names in self.slots.items() for slot, name in names.items()}
        return {**weights, **slots}

    def _lasting(self) -> list[str]:
        return list(self._tensors().values())

    def _write(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Every lasting tensor must be among `arrays` once a step has run, since all go to the device together."""
        self.session.writeWeights(self.popart.PyWeightsIO(dict(arrays)))
        self.session.weightsFromHost()

    def weights(self) -> dict[str, np.ndarray]:
        variables = self.subgraph.model.variables
        found = self.read(name for name in variables if name in self.model.variables)
        return {name: found[name] if name in found else array.copy() for name, array in variables.items()}

    def optimizer_state(self) -> dict[str, dict[str, np.ndarray]]:
        found = self.read(name for names in self.slots.values() for name in names.values())
        return {weight: {slot: found[name] for slot, name in names.items()} for weight, names in self.slots.items()}

    def state(self) -> dict[str, np.ndarray]:
        copies, count = self.subgraph.weight_copies, self._pending.count
        tensors = {key: name for key, name in self._tensors().items() if name not in copies}
        if not self._runs:  # they are all zeros, and a session with other accumulation may lack them
            tensors = {key: name for key, name in tensors.items() if not key.endswith("/accumulator")}
        found = self.read(tensors.values())
        state = {key: found[name] for key, name in tensors.items()}
        state.update(version=np.array(STATE_VERSION), step=np.array(self.step))
        if count or self._runs:
            state.update({f"pending/{n}": self._pending.buffers[n][:count].copy() for n in self.subgraph.model.inputs})
            state["progress"] = np.array([self._runs, count, self.accumulation, self.replicas])
        return state

    def load_state(self, state: Mapping[str, np.ndarray]) -> None:
        if "step" not in state or not np.array_equal(state.get("version", 0), STATE_VERSION):
            raise DataError(f"This is not a training state of version {STATE_VERSION}, as Session.state() returns.")
        runs, count, *layout = np.asarray(state.get("progress", [0, 0, self.accumulation, self.replicas])).tolist()
        if layout != [self.accumulation, self.replicas]:
            raise DataError(
                f"The state was saved in the middle of a step with accum_steps={layout[0]} and replicas={layout[1]}, "
                "so it loads only into a session with the same."
            )
        arrays, copies = {}, self.subgraph.weight_copies
        for key, name in self._tensors().items():
            info = self.model.info[name]
            empty = key.endswith("/accumulator") and not runs
            arrays[name] = (
                np.zeros(*info) if empty else _entry(state, f"weights/{copies[name]}" if name in copies else key, info)
            )
        waiting = Step(self.model, self.step_size)
        for name in self.subgraph.model.inputs if count else ():
            shape, dtype = self.model.info[name]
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

    def __init__(self, task: Task, device: Device, replicas: int) -> None:
        subgraph, loss, trained, optimizer, recompute = task
        super().__init__(subgraph, _freeze_others(subgraph.model, trained), optimizer, device, replicas)
        self.loss, self.recompute, self._rate = loss, recompute, self.optimizer.rate(0)
        prefixes = self.optimizer.prefixes
        self.slots = {name: {slot: prefix + name for slot, prefix in prefixes.items()} for name in trained}
        for weight, names in self.slots.items():
            for slot, name in names.items():
                shape = () if slot in _SCALAR_SLOTS else self.model.info[weight].shape
                self.model.info[name] = Info(shape, np.dtype(np.float32))
        depth = 2 * _forward_stages(self.model) - 1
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
            options.autoRecomputation = kinds.Pipeline if self.pipelined else kinds.Standard
        if self.pipelined:  # the default, Serial, refuses clipping (transforms/clipweightgradientsbynorm.cpp)
            schedule = popart.AccumulateOuterFragmentSchedule.OverlapMemoryOptimized
            options.accumulateOuterFragmentSettings.schedule = schedule
        return options

    def _popart_optimizer(self) -> Any:
        return self.optimizer.to_popart(self.popart, self._rate, self.step_size * self.job.count)

    def create(self, device_info: Any) -> Any:
        return self.popart.TrainingSession(
            fnModel=serialize(self.model),
            dataFlow=self.popart.DataFlow(1, dict.fromkeys(self.model.outputs, self.popart.AnchorReturnType("All"))),
            loss=self.loss,
            optimizer=self._popart_optimizer(),
            deviceInfo=device_info,
            userOptions=self.options(),
        )

    def _set_rate(self, step: Step, rate: float) -> None:
        if rate != self._rate:
            self._rate = rate
            self.session.updateOptimizerFromHost(self._popart_optimizer())


def _forward_stages(model: Model) -> int:
    """As PopART counts them: neighbouring stages on one IPU are one."""
    homes = [ipu for _, ipu in sorted({(n.attrs.get(PIPELINE_STAGE), n.attrs.get(IPU_NUMBER)) for n in model.nodes})]
    return 1 + sum(a != b for a, b in zip(homes, homes[1:]))


def _freeze_others(model: Model, trained: list[str]) -> Model:
    """PopART trains every variable that a gradient reaches, and refuses one that is not a float."""
    result = replace(model, nodes=[], variables={}, constants=dict(model.constants), info=dict(model.info))
    for name, array in model.variables.items():
        (result.variables if array.dtype.kind == "f" else result.constants)[name] = array
    frozen = result.variables.keys() - trained
    detached: dict[tuple[str, Any], str] = {}

    def read(name: str, node: Node) -> str:
        key = (name, node.attrs.get(PIPELINE_STAGE))
        if name in frozen and key not in detached:
            new = detached[key] = fresh_name(f"{name}/frozen", result.info)
            result.nodes.append(Node("Detach", [name], [new], place_of(node), GRAPHCORE, new))
            result.info[new] = model.info[name]
        return detached.get(key, name)

    for node in model.nodes:
        if node.op == "CopyVarUpdate" and model.info[node.inputs[0]].dtype.kind != "f":
            raise CompileError(
                f"{node.inputs[0]!r} is assigned to, and PopART trains only models whose variables are floats. "
                "Make it float32."
            )
        written = {"CopyVarUpdate": (0,), "BatchNormalization": (3, 4)}.get(node.op, ())
        inputs = [name if index in written else read(name, node) for index, name in enumerate(node.inputs)]
        result.nodes.append(replace(node, inputs=inputs))
    return result
