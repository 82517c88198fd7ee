"""One PopART session, and the arithmetic of its steps. Calls follow popart: python/popart/python_files/session.py."""

from __future__ import annotations

import os
from functools import cached_property
from typing import Any, Iterable, Mapping

import numpy as np

from ipu import instances, sdk
from ipu.compiler import Bundle
from ipu.compiler.bundle import Subgraph
from ipu.compiler.passes.target import NOT_PADDING, TURN
from ipu.errors import DataError
from ipu.files import PathLike, atomic_path
from ipu.forks import parent_only
from ipu.ir.dtypes import Info
from ipu.ir.graph import IPU_NUMBER
from ipu.ir.record import assignments
from ipu.runtime.device import Device
from ipu.runtime.parts import joined, pieces

Arrays = Mapping[str, np.ndarray]


class Step:
    """The input buffers of one PopART step, filled a micro-batch at a time in PopART's order: replicas fastest."""

    def __init__(self, inputs: Mapping[str, Info], size: int, turn: int = 0) -> None:
        """`turn` is the number of the entry point that it is for."""
        self.size, self.count, self.turn = size, 0, turn
        self.buffers = {name: np.empty((size, *shape), dtype) for name, (shape, dtype) in inputs.items()}

    def add(self, feeds: Arrays) -> None:
        for name, value in feeds.items():
            self.buffers[name][self.count] = value
        self.count += 1

    def feeds(self, index: int) -> Arrays:
        return {name: buffer[index] for name, buffer in self.buffers.items()}

    def pad(self) -> None:
        """Repeat the last micro-batch, which unlike zeros is known to be valid input."""
        for buffer in self.buffers.values():
            buffer[self.count :] = buffer[self.count - 1]


class Executable:
    """Runs steps of `step_size` micro-batches, each of which comes back as one set of anchors.

    Attributes:
        replicas: PopART's. They are either `copies` that take micro-batches in turn, or the parts of a
            tensor-parallel model, which all get every micro-batch.
    """

    def __init__(
        self, subgraph: Subgraph, device: Device, replicas: int = 1, batches_per_step: int | None = None
    ) -> None:
        self.subgraph, self.device, self.popart = subgraph, device, device.popart
        self._parts = subgraph.target.tensor_parallel
        self.copies = replicas if self._parts == 1 else 1
        self.replicas = self.copies * self._parts
        module, self.execution, _ = subgraph.program
        graph = module.graph
        self.ipus, self.stages = (
            max((n.attrs.get(IPU_NUMBER, 0) for n in graph.nodes), default=0) + 1,
            max(subgraph.stages, 1),
        )
        self.total_ipus = sdk.ipus_to_acquire(self.ipus, self.replicas) * self.replicas
        # PopART wants a micro-batch for each stage. With twice that, filling and draining take a third of a step.
        depth = self.stages if self.execution.pipelined else 1
        self.batches = max(batches_per_step, depth) if batches_per_step else 2 * depth if depth > 1 else 1
        self.step_size = self.batches * self.copies
        self.inputs = {value.name: value.info for value in graph.inputs if not value.role}
        self.outputs = {value.name: value.info for value in graph.outputs}
        self.variables = {value.name: value.weight.stored.info for value in module.variables}
        self._controls = {value.name: value.role for value in graph.inputs if value.role}
        self._assigned = [value.name for value in assignments(graph)]
        self._session: Any = None
        self._parked: Arrays | None = None  # the variables that change, while another program has the IPUs
        self._idle: dict[str, np.ndarray] = {}  # zeros for the inputs of the entry points that do not run
        self._stopped = False
        parent_only(self)

    @property
    def session(self) -> Any:
        """The PopART session, ready for a call."""
        self._take_turn()
        return self._session

    def _take_turn(self) -> None:
        """Have the IPUs' last user keep its variables on the host, and bring this one's program and variables back."""
        last = self.device.loaded.get(self.total_ipus)
        if last is self or self._stopped:
            return
        self.device.attach(self.total_ipus)
        if last is not None:
            last.park()
            # Loading runs the engine, so an instance must not leave `only_on` with a load that the others lack.
            instances.current().before_rejoining((self.device, self.total_ipus), last._take_turn)
        self.device.loaded[self.total_ipus] = self
        self._session.loadEngineAndConnectStreams()
        if self._parked is not None and not self.execution.constant_weights:
            self._session.writeWeights(self.popart.PyWeightsIO(dict(self._parked)))
            self._session.weightsFromHost()
        self._parked = None

    def park(self) -> None:
        self._parked = self.read(self._lasting())

    def _lasting(self) -> Iterable[str]:
        """The tensors that change on the device and last from step to step."""
        return self._assigned

    def options(self) -> Any:
        popart, options = self.popart, self.popart.SessionOptions()
        options.enableStableNorm = True  # the default variance, E[x²] - E[x]², cancels in float16
        options.enablePipelining = self.execution.pipelined
        options.constantWeights = self.execution.constant_weights
        options.aliasZeroCopy = options.explicitRecomputation = self.execution.aliased  # the first needs the second
        if any(IPU_NUMBER in node.attrs for node in self.subgraph.module.graph.nodes):
            options.virtualGraphMode = popart.VirtualGraphMode.Manual
        options.enableReplicatedGraphs = self.replicas > 1
        options.replicatedGraphCount = self.replicas
        self.device.prepare(self.subgraph.model, options, self.subgraph.target.chip.name)
        return options

    @cached_property
    def _options(self) -> Any:
        return self.options()

    def create(self, device_info: Any) -> Any:
        """The PopART session, not yet compiled."""
        return self.popart.InferenceSession(**self._arguments(device_info))

    def _arguments(self, device_info: Any) -> dict[str, Any]:
        flow = self.popart.DataFlow(self.batches, dict.fromkeys(self.outputs, self.popart.AnchorReturnType("All")))
        model = self.subgraph.onnx.SerializeToString()
        return {"fnModel": model, "dataFlow": flow, "deviceInfo": device_info, "userOptions": self._options}

    def start(self) -> None:
        """A program without outputs computes nothing, and needs no session."""
        if not self.outputs:
            return
        with self.device.lock:
            before = self.subgraph.locations()
            device_info = self.device.acquire(self.ipus, self.replicas)
            with self.device.compiling(self._options):
                self._session = self.create(device_info)
                self._session.prepareDevice(loadEngine=False)
            after = self.subgraph.locations()  # which refuses a file that was written to
            for path, _ in set(before.values()) - set(after.values()):
                raise DataError(f"The weights file {path} was replaced while PopART read it. Make the session again.")
            self.session.weightsFromHost()

    def stop(self) -> None:
        """Give up the IPUs now. Left to the collector, instances could differ on whether there is anything to park."""
        self._stopped = True
        if self.device.loaded.get(self.total_ipus) is self:
            del self.device.loaded[self.total_ipus]

    def export(self, device_info: Any, path: PathLike) -> None:
        with self.device.compiling(self._options):
            self.create(device_info).compileAndExport(os.fspath(path))

    def new_step(self, inputs: Mapping[str, Info], turn: int) -> Step:
        return Step(inputs, self.step_size, turn)

    def _control(self, role: str, count: int, turn: int) -> np.ndarray:
        """An input that the compiler added, for a step of `count` micro-batches and then padding."""
        real = np.arange(self.step_size) < count
        return {NOT_PADDING: real, TURN: np.where(real, np.int32(turn), np.int32(-1))}[role]

    def _submit(self, buffers: Arrays, count: int, turn: int) -> dict[str, np.ndarray]:
        if not self.outputs:
            return {}
        if self._controls:
            for name in self.inputs.keys() - buffers.keys() - self._idle.keys():
                self._idle[name] = np.zeros((self.step_size, *self.inputs[name].shape), self.inputs[name].dtype)
            controls = {name: self._control(role, count, turn) for name, role in self._controls.items()}
            buffers = {**self._idle, **buffers, **controls}
        session = self.session
        anchors = session.initAnchorArrays()
        session.run(self.popart.PyStepIO(buffers, anchors))
        return anchors if self._parts == 1 else {name: self._first_part(name, x) for name, x in anchors.items()}

    def _first_part(self, name: str, anchor: np.ndarray) -> np.ndarray:
        rows = anchor.reshape(self.step_size, self._parts, *self.outputs[name].shape)[:, 0].copy()
        return rows if self.step_size > 1 else rows[0, ...]

    def run(self, step: Step) -> list[dict[str, np.ndarray]]:
        """The anchors of each micro-batch that was added to `step`, and none of the padding's."""
        step.pad()
        anchors = self._submit(step.buffers, step.count, step.turn)
        rows = {name: array.reshape(step.size, *self.outputs[name].shape) for name, array in anchors.items()}
        return [{name: array[index, ...] for name, array in rows.items()} for index in range(step.count)]

    def run_one(self, feeds: Arrays, turn: int) -> dict[str, np.ndarray]:
        """The anchors of one micro-batch. If that is a whole step, its arrays are not copied."""
        if self.step_size == 1 and all([array.flags.c_contiguous for array in feeds.values()]):
            return self._submit(feeds, 1, turn)
        step = self.new_step({name: self.inputs[name] for name in feeds}, turn)
        step.add(feeds)
        return self.run(step)[0]

    def read(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """The variables' values on the device: the first replica's, or those of all if each has its own part."""
        arrays = {name: np.empty(*self.variables[name]) for name in names}
        if arrays:
            self.session.weightsToHost()
            self.session.readWeights(self.popart.PyWeightsIO(arrays))
        return arrays

    def weights(self) -> dict[str, np.ndarray]:
        """The present value of each of the source's variables that the entry points use."""
        source = self.subgraph.source
        used = {value for name in self.subgraph.signatures for value in source.entries[name].values()}
        weights = {value.name: value.weight.stored for value in source.variables if value in used}
        held = self.variables if self._session and not self.execution.constant_weights else {}
        split = {name: x for name, x in pieces(self.subgraph.module.variables).items() if x.whole in weights}
        names = [name for name, weight in weights.items() if held.get(name) == weight.info]
        names += (name for name, (whole, part) in split.items() if name in held and weights[whole].dtype == part.dtype)
        found = joined(self.read(names), split)
        return {name: found[name] if name in found else np.array(weight.read()) for name, weight in weights.items()}

    def profile(self) -> dict[str, Any]:
        measure = getattr(self._session, "customOpProfile", list)
        return {"ipus": self.ipus, "stages": self.stages, "step_size": self.step_size, "custom_ops": measure()}


def compile_offline(
    bundle: Bundle,
    path: PathLike,
    *,
    subgraph: str | list[str] = "default",
    replicas: int | None = None,
    ipu_version: str = "ipu2",
) -> None:
    """Compile for real hardware without attaching to any, into the file `path` and the engine cache. Needs the SDK."""
    with atomic_path(path) as partial:
        program = bundle.subgraph(subgraph)
        export_offline(program, partial, program.target.replicas if replicas is None else replicas, ipu_version)


def export_offline(subgraph: Subgraph, path: PathLike, replicas: int, ipu_version: str) -> None:
    executable = Executable(subgraph, Device("ipu"), replicas)
    # An engine loads only on the target that it was compiled for, and offline there is no gateway unless one is asked
    # for (popart: willow/src/popx/devicexmanager.cpp).
    gateway = sdk.target_options(subgraph.target.chip.name)["gatewayMode"]
    target = {"numIPUs": executable.total_ipus, "ipuVersion": ipu_version, "gatewayMode": gateway}
    executable.export(executable.popart.DeviceManager().createOfflineIPUDevice(target), path)
