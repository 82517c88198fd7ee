"""One PopART session, and the arithmetic of its steps. Calls follow popart: python/popart/python_files/session.py."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import replace
from typing import Any, Iterable, Mapping

import numpy as np

from ipu.builder.graph import Graph
from ipu.builder.ir import IPU_NUMBER, PIPELINE_STAGE, Model, Node
from ipu.builder.ops.elementwise import where
from ipu.builder.tensor import Tensor
from ipu.compiler import Bundle
from ipu.compiler.placement import fresh_name
from ipu.errors import CompileError
from ipu.files import PathLike, atomic_path
from ipu.ir.dtypes import BOOL, onnx_code
from ipu.runtime.device import Device, ipus_to_acquire

Arrays = Mapping[str, np.ndarray]


class Step:
    """The input buffers of one PopART step, filled a micro-batch at a time in PopART's order: replicas fastest."""

    def __init__(self, model: Model, size: int) -> None:
        self.size, self.count = size, 0
        self.buffers = {
            name: np.empty((size, *model.info[name].shape), model.info[name].dtype) for name in model.inputs
        }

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
    """Runs steps of `step_size` micro-batches, each of which comes back as one set of anchors."""

    def __init__(self, model: Model, device: Device, replicas: int = 1, batches_per_step: int | None = None) -> None:
        self.device, self.popart, self.replicas = device, device.popart, replicas
        self.ipus, self.stages = (
            max((n.attrs.get(key, 0) for n in model.nodes), default=0) + 1 for key in (IPU_NUMBER, PIPELINE_STAGE)
        )
        self.total_ipus = ipus_to_acquire(self.ipus, replicas) * replicas
        self.pipelined = len({node.attrs.get(IPU_NUMBER) for node in model.nodes}) > 1
        # PopART wants a micro-batch for each stage. With twice that, filling and draining take a third of a step.
        self.batches = (
            max(batches_per_step, self.stages) if batches_per_step else 2 * self.stages if self.pipelined else 1
        )
        self.step_size = self.batches * replicas
        self._assigned = [
            n.inputs[0] for n in model.nodes if n.op == "CopyVarUpdate" and n.inputs[0] in model.variables
        ]
        self._gates: list[str] = []
        self.model = self._gate_updates(model) if self._assigned else model
        self._session: Any = None
        self._parked: Arrays = {}  # the variables, while another program has the IPUs

    @property
    def session(self) -> Any:
        """The PopART session, ready for a call. PopART loads its program again by itself, but not its variables."""
        if self._take_turn() and self._parked:
            self._session.writeWeights(self.popart.PyWeightsIO(dict(self._parked)))
            self._session.weightsFromHost()
            self._parked = {}
        return self._session

    def _take_turn(self) -> bool:
        """Have the IPUs' last user keep its variables on the host. False if this was their last user."""
        last = self.device.loaded.get(self.total_ipus)
        if last is not None and last is not self:
            last._parked = last.read(last._lasting())
        self.device.loaded[self.total_ipus] = self
        return last is not self

    def _lasting(self) -> Iterable[str]:
        """The tensors that change on the device and last from step to step."""
        return self._assigned

    def _gate_updates(self, model: Model) -> Model:
        """Padding must not change a variable, so each update gets an input that says whether it is real.

        Only in training does PopART put an update after the variable's readers (willow/src/ir.cpp). So they read
        a copy, which the update waits for.
        """
        assigned = Counter(self._assigned)
        for name in (name for name, count in assigned.items() if count > 1):
            raise CompileError(f"{name!r} is assigned more than once, in no fixed order. Assign its last value only.")
        for name in assigned:
            stages = sorted({node.attrs.get(PIPELINE_STAGE, 0) for node in model.nodes if name in node.inputs})
            if len(stages) > 1:
                raise CompileError(
                    f"{name!r} is assigned, and used in stages {stages}, which work on different micro-batches at "
                    "once. Use it in one stage."
                )
        graph = Graph(model).copy()
        nodes, graph.model.nodes = graph.model.nodes, []
        gates: dict[str, Tensor] = {}
        copies: dict[str, str] = {}
        for node in nodes:
            with graph, graph.builder.settings(node.settings):
                for name in (name for name in node.inputs if name in assigned and name not in copies):
                    gates[name] = Tensor(graph.builder.addInputTensor(BOOL, (), "not_padding"))
                    copies[name] = where(gates[name], Tensor(name), Tensor(name)).name
                inputs = [copies.get(name, name) for name in node.inputs]
                if node.op == "CopyVarUpdate" and node.inputs[0] in gates:
                    gate = gates[node.outputs[0]] = gates[node.inputs[0]]  # the result may be updated again
                    inputs = [node.inputs[0], where(gate, *map(Tensor, inputs[::-1])).name]
            graph.model.nodes.append(replace(node, inputs=inputs))
        self._gates = [gates[name].name for name in copies]
        return graph.model

    def options(self) -> Any:
        popart, options = self.popart, self.popart.SessionOptions()
        options.enableStableNorm = True  # the default variance, E[x²] - E[x]², cancels in float16
        options.enablePipelining = self.pipelined
        # As a constant, a variable would be folded into its readers, and readWeights would pass over it.
        options.constantWeights = not self._assigned
        if any(IPU_NUMBER in node.attrs for node in self.model.nodes):
            options.virtualGraphMode = popart.VirtualGraphMode.Manual
        options.enableReplicatedGraphs = self.replicas > 1
        options.replicatedGraphCount = self.replicas
        self.device.prepare(self.model, options)
        return options

    def create(self, device_info: Any) -> Any:
        """The PopART session, not yet compiled."""
        flow = self.popart.DataFlow(
            self.batches, dict.fromkeys(self.model.outputs, self.popart.AnchorReturnType("All"))
        )
        return self.popart.InferenceSession(
            fnModel=serialize(self.model),
            dataFlow=flow,
            deviceInfo=device_info,
            userOptions=self.options(),
        )

    def start(self) -> None:
        with self.device.lock:
            self._session = self.create(self.device.acquire(self.ipus, self.replicas))
            self.session.prepareDevice()
            self.session.weightsFromHost()

    def new_step(self) -> Step:
        return Step(self.model, self.step_size)

    def run(self, step: Step) -> list[dict[str, np.ndarray]]:
        """The anchors of each micro-batch that was added to `step`, and none of the padding's."""
        step.pad()
        for gate in self._gates:
            step.buffers[gate][:] = np.arange(step.size) < step.count
        anchors = self.session.initAnchorArrays()
        self.session.run(self.popart.PyStepIO(step.buffers, anchors))
        rows = {name: array.reshape(step.size, *self.model.info[name].shape) for name, array in anchors.items()}
        return [{name: array[index, ...] for name, array in rows.items()} for index in range(step.count)]

    def read(self, names: Iterable[str]) -> dict[str, np.ndarray]:
        """The variables' values on the device, from the first replica."""
        arrays = {name: np.empty(*self.model.info[name]) for name in names}
        if arrays:
            self.session.weightsToHost()
            self.session.readWeights(self.popart.PyWeightsIO(arrays))
        return arrays

    def weights(self) -> dict[str, np.ndarray]:
        return {**{name: array.copy() for name, array in self.model.variables.items()}, **self.read(self._assigned)}


def serialize(model: Model) -> bytes:
    """The model for a PopART session, with each bool constant as bytes and a Cast, which PopART folds.

    It would copy four bytes for each element of a bool Constant, past the end of the data
    (willow/src/onnxpasses/nodepatterns/constfoldops.cpp).
    """
    constants, casts = dict(model.constants), []
    for name, array in model.constants.items():
        if array.dtype == BOOL:
            stored = fresh_name(f"{name}/bytes", model.info)
            constants[stored] = constants.pop(name).view(np.uint8)
            casts.append(Node("Cast", [stored], [name], {"to": onnx_code(BOOL)}))
    return replace(model, constants=constants, nodes=[*casts, *model.nodes]).to_onnx().SerializeToString()


def compile_offline(
    bundle: Bundle, path: PathLike, *, subgraph: str = "default", replicas: int = 1, ipu_version: str = "ipu2"
) -> None:
    """Compile for real hardware without attaching to any, into the file `path` and the engine cache. Needs the SDK."""
    executable = Executable(bundle.subgraph(subgraph).model, Device("ipu"), replicas)
    target = {"numIPUs": executable.total_ipus, "ipuVersion": ipu_version}
    offline = executable.popart.DeviceManager().createOfflineIPUDevice(target)
    with atomic_path(path) as partial:
        executable.create(offline).compileAndExport(os.fspath(partial))
