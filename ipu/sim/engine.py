"""Running a model on the CPU: a list of ONNX Runtime sessions, with compiled custom ops between them."""

from __future__ import annotations

import itertools
import os
import re
from functools import lru_cache
from typing import Any, Iterable, Mapping, Sequence

import numpy as np
import onnx
import onnxruntime

from ipu.builder.ir import Model, Node, store
from ipu.builder.popart_ops import is_custom
from ipu.ir.dtypes import onnx_code
from ipu.sim import graphcore_ops, spatial_ops  # noqa: F401  (they register their rules)
from ipu.sim.collectives import AllReduce
from ipu.sim.devices import HARDWARE_TILES
from ipu.sim.errors import NotSimulated, poplar_application_runtime_error
from ipu.sim.options import SessionOptions
from ipu.sim.randomness import RandomOp
from ipu.sim.training_ops import RowSums
from ipu.sim.translate import ORT_DOMAIN, ORT_OPSET, Translator

_INLINE_BYTES = 1024  # larger constants reach ONNX Runtime as arrays, which saves serialising them
_FATAL = 4


@lru_cache(maxsize=None)
def _share_one_arena() -> None:
    """Without this, every stage of every session would keep the most memory that it ever used."""
    cpu = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    onnxruntime.create_and_register_allocator(cpu, onnxruntime.OrtArenaCfg({"arena_extend_strategy": 1}))


def _ort_options() -> onnxruntime.SessionOptions:
    _share_one_arena()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    options.intra_op_num_threads = int(os.environ.get("IPU_SIM_THREADS") or cores)
    options.enable_mem_pattern = False  # it would take one block of its own size for each session
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    options.add_session_config_entry("session.force_spinning_stop", "1")  # the next stage needs the cores
    return options


class Segment:
    """Nodes of one stage that run as one ONNX Runtime session. Only `inputs` and `outputs` cross its edge."""

    def __init__(self, nodes: Sequence[Node], model: Model, options: SessionOptions, wanted: set[str]) -> None:
        made = [name for node in nodes for name in node.outputs]
        used = dict.fromkeys(name for node in nodes for name in node.inputs if name)
        inside = {*made, *model.constants}
        self.inputs = [name for name in used if name not in inside]
        self.outputs = [name for name in made if name in wanted]

        translator = Translator(model, options, {*used, *wanted})
        self._aliases = [f"input{index}" for index in range(len(self.inputs))]
        for name, alias in zip(self.inputs, self._aliases):
            translator.take(name, alias)
        for node in nodes:
            translator.add(node)
        proto = onnx.ModelProto(ir_version=8)
        proto.opset_import.add(domain="", version=ORT_OPSET)
        proto.opset_import.add(domain=ORT_DOMAIN, version=1)
        graph = proto.graph
        graph.input.extend(model.info[name].to_onnx(alias) for name, alias in zip(self.inputs, self._aliases))
        graph.output.extend(model.info[name].to_onnx(translator.give(name)) for name in self.outputs)
        graph.node.extend(node.to_onnx() for node in translator.nodes)

        large = {}
        needed = {name for node in translator.nodes for name in node.inputs}
        for name, array in translator.constants.items():
            if name in needed and array.nbytes <= _INLINE_BYTES:
                store(array, graph.initializer.add(name=name))
            elif name in needed:
                large[name] = np.ascontiguousarray(array)
                tensor = graph.initializer.add(name=name, dims=array.shape, data_type=onnx_code(array.dtype))
                tensor.data_location = onnx.TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value="memory")
        settings = _ort_options()
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in large.values()]
        if large:
            settings.add_external_initializers(list(large), values)  # copied while the session is made
        try:
            # ONNX Runtime 1.19 merges a Pad into the AveragePool after it, which then leaves the zeros uncounted.
            self._session = onnxruntime.InferenceSession(
                proto.SerializeToString(), settings, ["CPUExecutionProvider"], disabled_optimizers=["Pad_Fusion"]
            )
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise NotSimulated(f"The simulator cannot run this graph: {error}") from error
        self._session.disable_fallback()

    def run(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        try:
            return self._session.run(None, dict(zip(self._aliases, inputs)))
        except Exception as error:
            raise poplar_application_runtime_error(_explain(str(error))) from error


def _explain(message: str) -> str:
    found = re.search(r"Name:'(.*)#\d+'.*idx=(-?\d+) must be within the inclusive range \[.*,(\d+)\]", message, re.S)
    if not found:
        return message
    index = int(found[2]) - 2**32 if int(found[2]) >= 2**31 else int(found[2])
    return (
        f"Node {found[1]!r} was given the index {index}, outside 0 to {found[3]}. On an IPU that reads or writes "
        "the wrong memory without a word, and a negative index does not count from the end."
    )


class CustomOp:
    """A node run by its own C++ Poplar program, on the host stand-in."""

    def __init__(self, node: Node, model: Model, tiles: int) -> None:
        from ipu.custom_ops import HostOp

        self.node, self.inputs, self.outputs = node, node.inputs, node.outputs
        self.program = HostOp(node.domain, node.op, node.own_attrs, [model.info[n] for n in node.inputs], tiles=tiles)

    def run(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return self.program.run(list(inputs))


def _runs_alone(node: Node, model: Model) -> bool:
    return is_custom(node) or node.op.startswith(("Random", "ReplicatedAllReduce")) or RowSums.suits(node, model)


def _step(nodes: list[Node], model: Model, options: SessionOptions, wanted: set[str], tiles: int) -> Any:
    node = nodes[0]
    if not _runs_alone(node, model):
        return Segment(nodes, model, options, wanted)
    if is_custom(node):
        return CustomOp(node, model, tiles)
    if node.op.startswith("Random"):
        return RandomOp(node, model)
    return AllReduce(node, options) if node.op == "ReplicatedAllReduce" else RowSums(node, model)


def _schedule(model: Model, stages: Mapping[Node, int]) -> Iterable[list[Node]]:
    """Cut the nodes into as few runs as the stages allow. Those that run alone get odd turns."""
    ready: dict[str, tuple[int, int]] = {}
    turns = {}
    for node in model.nodes:
        alone = _runs_alone(node, model)
        stage, turn = max([(stages.get(node, 0), 0), *(ready[name] for name in node.inputs if name in ready)])
        turns[node] = (stage, turn + alone)
        ready.update(dict.fromkeys(filter(None, node.outputs), (stage, turn + 2 * alone)))
    for (_, turn), group in itertools.groupby(sorted(turns, key=turns.__getitem__), turns.__getitem__):
        run = list(group)
        yield from ([node] for node in run) if turn % 2 else [run]


class Engine:
    """Computes `model.outputs` from its inputs and variables. It keeps no state: the caller owns the variables."""

    def __init__(
        self,
        model: Model,
        options: SessionOptions | None = None,
        stages: Mapping[Node, int] | None = None,
        tiles: int = HARDWARE_TILES,
    ) -> None:
        self.outputs = list(model.outputs)
        self.updates = variable_updates(model)
        self.random = any(node.op.startswith("Random") for node in model.nodes)
        self.collective = any(node.op == "ReplicatedAllReduce" for node in model.nodes)
        self.steps: list[Segment | CustomOp | RandomOp | RowSums | AllReduce] = []
        self._spent: list[list[str]] = []  # for each step, the tensors that no later step needs
        wanted = {*self.outputs, *self.updates.values()}
        for nodes in reversed(list(_schedule(model, stages or {}))):
            step = _step(nodes, model, options or SessionOptions(), wanted, tiles)
            self.steps.insert(0, step)
            self._spent.insert(0, list(set(step.inputs) - wanted))
            wanted.update(step.inputs)
        self._constants = {name: value for name, value in model.constants.items() if name in wanted}

    def run(self, inputs: Mapping[str, np.ndarray], variables: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """One micro-batch. Entries of `variables` that the model assigns to are replaced by new arrays."""
        return self.run_together([inputs], [variables])[0]

    def run_together(
        self, inputs: Sequence[Mapping[str, np.ndarray]], variables: Sequence[dict[str, np.ndarray]]
    ) -> list[dict[str, np.ndarray]]:
        """One micro-batch of each replica, step by step, so that they can meet at a collective op."""
        replicas = [{**self._constants, **own, **feeds} for feeds, own in zip(inputs, variables)]
        for step, spent in zip(self.steps, self._spent):
            shared = step.run([values[step.inputs[0]] for values in replicas]) if isinstance(step, AllReduce) else None
            for values in replicas:
                values.update(zip(step.outputs, shared or step.run([values[name] for name in step.inputs])))
                for name in spent:
                    del values[name]
        for own, values in zip(variables, replicas):
            own.update({variable: values[name] for variable, name in self.updates.items()})
        return [{name: values[name] for name in self.outputs} for values in replicas]

    def seed(self, *entropy: int) -> None:
        for index, step in enumerate(self.steps):
            if isinstance(step, RandomOp):
                step.generator = np.random.default_rng([*entropy, index])

    def profile(self) -> list[dict[str, Any]]:
        """What each custom op's program did in the last run."""
        ops = [step for step in self.steps if isinstance(step, CustomOp)]
        return [{"name": op.node.name, "op": op.node.op, **op.program.profile()} for op in ops]


def variable_updates(model: Model) -> dict[str, str]:
    """For each variable that is assigned to, the tensor that holds its last value."""
    roots: dict[str, str] = {}
    for node in model.nodes:
        if node.op == "CopyVarUpdate":
            roots[node.outputs[0]] = roots.get(node.inputs[0], node.inputs[0])
    return {variable: name for name, variable in roots.items()}
