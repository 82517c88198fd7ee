"""A compiled module: PopTorch's choice of device and session options, and the PopART session that results."""

from __future__ import annotations

import itertools
import sys
from typing import Any, Collection, Mapping, Sequence

import numpy as np
import torch

from ipu import instances
from ipu.ir.dtypes import convert
from ipu.ir.graph import IPU_NUMBER
from ipu.ir.serde import to_onnx
from ipu.sdk import MAX_IPUS, TILES
from ipu.sim import popart
from ipu.sim.poptorch import lowering, optim
from ipu.sim.poptorch.enums import ConnectionType, OutputMode
from ipu.sim.poptorch.errors import Error, require
from ipu.sim.poptorch.options import Options
from ipu.sim.poptorch.stale import StaleWeights, refresh_all
from ipu.sim.poptorch.strategies import ShardedExecution
from ipu.sim.poptorch.tracing import OUTSIDE, Trace, as_weight


def _device(options: Options, ipus: int) -> popart.DeviceInfo:
    manager = popart.DeviceManager()
    if options.use_model:
        return manager.createIpuModelDevice({"numIPUs": ipus, "tilesPerIPU": TILES})
    rounded = 1 << (ipus - 1).bit_length()
    if options.connection_type == ConnectionType.Never:
        return manager.createOfflineIPUDevice({"numIPUs": rounded})
    require(
        ipus <= MAX_IPUS,
        f"Too many IPUs requested ({ipus}). Experiments that need more than {MAX_IPUS} IPUs require poprun.",
    )
    require(
        rounded == ipus or options.auto_round_num_ipus,
        f"Cannot get the IPUs. The model specifies the use of {ipus} IPUs, however PopTorch must reserve a minimum of "
        f"{rounded} in order to allow the model to run, because PopTorch must reserve a power of 2 or maximum of "
        f"{MAX_IPUS} IPUs per process. Please reconfigure your model to use a different number of IPUs or set "
        "poptorch.Options().autoRoundNumIPUs(True).",
    )
    return manager.acquireAvailableDevice(rounded)


def _check_depth(options: Options, trace: Trace) -> None:
    """PopTorch counts a stage for each change of IPU, starting from IPU 0."""
    stages = len(list(itertools.groupby(place[1] for place in trace.places if place != OUTSIDE)))
    name, needed, given = (
        ("Training.gradientAccumulation", 2 * stages - 1, options.Training.gradient_accumulation)
        if trace.training
        else ("deviceIterations", stages, options.device_iterations)
    )
    backward = (
        f" Please note that a model with {stages} pipeline stages in PopTorch will have an additional {stages - 1} "
        "stages when training."
    )
    require(
        given >= needed,
        f"poptorch.Options().{name} must be greater than or equal to the number of pipeline stages ({needed}) when "
        f"using poptorch.PipelinedExecution.{backward * trace.training} It is {given}.",
    )


def _session_options(options: Options, ipus: int, pipelined: bool, training_model: bool) -> popart.SessionOptions:
    result, training = popart.SessionOptions(), options.Training
    result.constantWeights = False
    result.virtualGraphMode = popart.VirtualGraphMode.Manual
    result.enablePipelining = pipelined and ipus > 1
    result.replicatedGraphCount = options.replication_factor
    result.enableReplicatedGraphs = options.replication_factor > 1
    result.accumulationFactor = training.gradient_accumulation
    result.enableGradientAccumulation = training.gradient_accumulation > 1
    reduction = training.accumulation_and_replication_reduction_type
    result.accumulationAndReplicationReductionType = popart.ReductionType[reduction.name]
    mean = training.meanAccumulationAndReplicationReductionStrategy
    result.meanAccumulationAndReplicationReductionStrategy = popart.MeanReductionStrategy[mean.name]
    result.accumulateOuterFragmentSettings.schedule = popart.AccumulateOuterFragmentSchedule.Scheduler
    runs = options.connection_type != ConnectionType.Never  # or it only compiles, and needs no other process
    if (processes := options.Distributed.numProcesses) > 1 and training_model and runs:
        require(
            processes == instances.current().count,
            f"The options are for {processes} processes, but {instances.current().count} started. Use mpirun.",
        )
        result.enableDistributedReplicatedGraphs = True
        result.globalReplicationFactor = processes * options.replication_factor
        result.globalReplicaOffset = options.Distributed.processId * options.replication_factor
    options._Popart.apply(result)
    return result


def _anchor(mode: OutputMode, period: int = 1) -> popart.AnchorReturnType:
    return popart.AnchorReturnType(mode.name, *([period] if mode == OutputMode.EveryN else []))


def _array(name: str, tensor: torch.Tensor) -> np.ndarray:
    """A weight as the device holds it."""
    if tensor.is_floating_point():
        return as_weight(tensor).contiguous().numpy()
    array = tensor.numpy().astype(np.float32)
    require((array == tensor.numpy()).all(), f"The buffer {name!r} has integers above 2**24, which are not simulated")
    return array


class Program:
    def __init__(
        self, module: torch.nn.Module, arguments: Any, options: Options, optimizer: optim.Settings | None
    ) -> None:
        """`arguments` are one micro-batch. Without an optimizer, the program is for inference."""
        refresh_all()
        self._module, state = module, self._state(module)
        trained = [name for name, weight in module.named_parameters() if weight.requires_grad]
        strided_groups = options._Popart.options.get("groupNormStridedChannelGrouping", False)
        trace = Trace(options._execution_strategy, optimizer is not None, strided_groups)
        unknown = set(options._Popart.options.get("updatableNamedBuffers", ())) - dict(module.named_buffers()).keys()
        require(not unknown, f"updatableNamedBuffers names {sorted(unknown)}, but the model has no such buffers")
        proto = trace.record(module, arguments, state)
        trace.overlaps.check(trace.result, options)
        weights = {name: _array(name, tensor) for name, tensor in state.items()}
        model, self._ids = lowering.to_popart(proto, trace, weights, trained, type(module).__name__)
        self.result, self._outputs = trace.result, [value.name for value in model.graph.outputs]
        self._changed_inputs = {index: self._outputs.pop() for index in reversed(trace.changed_inputs)}
        self._printed = {self._outputs.pop(): title for title, _ in reversed(trace.printed)}
        self._anchored = {short: name for short, (name, *_) in options.anchored_tensors.items()}
        self.anchored: dict[str, torch.Tensor] = {}  # by the last run
        self._trained = {id(state[name]): self._ids[name] for name in trained if name in self._ids}
        changing = state if trace.training and trace.kept else (*trained, *trace.assigned)  # a pattern may write any
        self._changing = [name for name in changing if name in self._ids]
        self.stale = StaleWeights(lambda: self._copy_to_module(self._changing))
        require(
            not (trace.training and trace.written and options.replication_factor > 1 and options.broadcast_buffers),
            "PopTorch does not support broadcasting buffers. If your model is able to tolerate buffers becoming out of "
            "sync between replicas, you can disable buffer broadcasting using "
            f"poptorch.Options.broadcastBuffers(False). The model changes {trace.written[:1]}.",
        )

        pipelined = not isinstance(options._execution_strategy, ShardedExecution)
        if pipelined:
            _check_depth(options, trace)
        ipus = len({node.attrs[IPU_NUMBER] for node in model.graph.nodes})
        usual = _anchor(options.output_mode, options.output_return_period)
        fetched = dict.fromkeys(self._outputs, usual)
        fetched.update(dict.fromkeys([*self._changed_inputs.values(), *self._printed], _anchor(OutputMode.All)))
        for name, mode, period in options.anchored_tensors.values():
            fetched[name] = usual if mode in (None, OutputMode.Default) else _anchor(mode, period)
        common: dict[str, Any] = {
            "fnModel": to_onnx(model).SerializeToString(),
            "dataFlow": popart.DataFlow(options.device_iterations, fetched),
            "deviceInfo": _device(options, ipus * options.replication_factor),
            "userOptions": _session_options(options, ipus, pipelined, trace.training),
        }
        patterns = options._Popart.patterns()  # which PopTorch checks always, and uses only in training
        self._session: Any
        if optimizer is None:
            self._session = popart.InferenceSession(**common)
        else:
            loss, converted = lowering.final_loss(model.graph), optimizer.for_weights(self._trained)
            self._session = popart.TrainingSession(loss=loss, optimizer=converted, patterns=patterns, **common)
        self._session.prepareDevice()
        if options.random_seed is not None:
            self._session.setRandomSeed(options.random_seed)
        self._session.weightsFromHost()

    @staticmethod
    def _state(module: torch.nn.Module) -> dict[str, torch.Tensor]:
        return {**dict(module.named_parameters()), **dict(module.named_buffers())}

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Each output has its micro-batches one after another along the first axis."""
        used = {f"input/{index}": x for index, x in enumerate(inputs) if f"input/{index}" in self._ids}
        feeds = {self._ids[key]: convert(x.detach().contiguous().numpy(), what=key) for key, x in used.items()}
        anchors = self._session.initAnchorArrays()
        self._session.run(popart.PyStepIO(feeds, anchors))
        for index, name in self._changed_inputs.items():
            given = inputs[index]
            given.detach().copy_(torch.from_numpy(anchors[name]).reshape(given.shape))

        def joined(name: str) -> torch.Tensor:
            array, shape = anchors[name], self._session.getInfo(name).shape()
            return torch.from_numpy(array if array.ndim == len(shape) else array.reshape(-1, *shape[1:]))

        for name, title in reversed(self._printed.items()):
            print(f"{title}: {anchors[name]}" if title else anchors[name], file=sys.stderr)
        self.anchored = {short: joined(name) for short, name in self._anchored.items()}
        return [joined(name) for name in self._outputs]

    def tensor_names(self) -> list[str]:
        return [*self._session._info, *("UpdatedVar___" + name for name in self._trained.values())]

    def set_optimizer(self, optimizer: optim.Settings) -> None:
        try:
            self._session.updateOptimizerFromHost(optimizer.for_weights(self._trained))
        except popart.popart_exception as error:
            remedy = " To change a value, give it to poptorch.optim's class, or call variable_attrs.markAsVariable."
            raise Error(f"{error}.{remedy * ('constant' in str(error))}") from None

    def _read(self, names: Sequence[str]) -> dict[str, torch.Tensor]:
        infos = {name: self._session.getInfo(name).info for name in names}
        arrays = {name: np.empty(*info) for name, info in infos.items()}
        self._session.readWeights(popart.PyWeightsIO(arrays))
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def _write(self, arrays: Mapping[str, np.ndarray]) -> None:
        """All variables go to the device together, so the others are fetched first."""
        self._session.weightsToHost()
        others = self._read([name for name in self._session._variables if name not in arrays])
        self._session.writeWeights(popart.PyWeightsIO({**{k: v.numpy() for k, v in others.items()}, **arrays}))
        self._session.weightsFromHost()

    def note_training(self) -> None:
        self._session.weightsToHost()  # now, since all processes take part, and only one may read the weights
        if not self.stale:
            state = self._state(self._module)
            self.stale.mark(state[name] for name in self._changing if name in state)

    def weights_to_host(self) -> None:
        self.stale.forget()
        self._session.weightsToHost()
        self._copy_to_module(self._ids)

    def _copy_to_module(self, names: Collection[str]) -> None:
        for name, tensor in self._state(self._module).items():
            if name in names:  # one at a time, so that each is still in the cache for its second copy
                tensor.detach().copy_(self._read([self._ids[name]])[self._ids[name]])

    def weights_to_device(self, names: Sequence[str] | None = None) -> None:
        state = {k: v for k, v in self._state(self._module).items() if names is None or k in names}
        self._write({self._ids[name]: _array(name, tensor) for name, tensor in state.items() if name in self._ids})

    def optimizer_state(self) -> dict[str, torch.Tensor]:
        """As the last copy of the weights to the host left it."""
        return self._read(self._session._state)

    def load_optimizer_state(self, state: Mapping[str, torch.Tensor]) -> None:
        self._write({name: tensor.numpy() for name, tensor in state.items()})
