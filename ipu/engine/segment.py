"""Some nodes of a graph as one ONNX Runtime session."""

from __future__ import annotations

import os
import tempfile
from functools import lru_cache
from typing import Any, Container, Mapping, Sequence

import numpy as np
import onnx
import onnxruntime

from ipu.builder.records.simulation import LARGE_BYTES, ORT_DOMAIN, Translator
from ipu.engine import store
from ipu.engine.errors import NotSimulated, poplar_application_runtime_error
from ipu.ir import serde
from ipu.ir.dtypes import Info
from ipu.ir.graph import Node, Value
from ipu.ir.weight_files import WeightsFile
from ipu.ir.weights import Weight

_OPSET = 17
_INLINE_BYTES = 1024  # larger constants reach ONNX Runtime as arrays, which saves serialising them
_OWN_BYTES = 2**20  # of large constants that a session may hold for itself
_THREADED_ELEMENTS = 2**15  # a session whose tensors are all smaller starts no threads of its own
_FATAL = 4


@lru_cache(maxsize=None)
def _share_one_arena() -> None:
    """Without this, every stage of every session would keep the most memory that it ever used."""
    cpu = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    onnxruntime.create_and_register_allocator(cpu, onnxruntime.OrtArenaCfg({"arena_extend_strategy": 1}))


def _ort_options(threaded: bool = True) -> onnxruntime.SessionOptions:
    _share_one_arena()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    options.intra_op_num_threads = int(os.environ.get("IPU_SIM_THREADS") or cores) if threaded else 1
    options.enable_mem_pattern = False  # it would take one block of its own size for each session
    options.add_session_config_entry("session.use_env_allocators", "1")
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    options.add_session_config_entry("session.force_spinning_stop", "1")  # the next stage needs the cores
    return options


class Segment:
    """Only `inputs` and `outputs` cross its edge."""

    def __init__(self, nodes: Sequence[Node], options: Any, wanted: Container[Value]) -> None:
        made = dict.fromkeys(value for node in nodes for value in node.outputs)
        used = dict.fromkeys(value for node in nodes for value in node.inputs if value)
        self.inputs = [value for value in used if value not in made and not value.is_constant]
        self.outputs = [value for value in made if value in wanted]
        translator = Translator(options, wanted, store.keep)
        self._aliases = [f"input{index}" for index in range(len(self.inputs))]
        for value, alias in zip(self.inputs, self._aliases):
            translator.take(value, alias)
        for node in nodes:
            translator.add(node)
        self._checks, self._kept = translator.checks, translator.kept
        proto = onnx.ModelProto(ir_version=8)
        proto.opset_import.add(domain="", version=_OPSET)
        proto.opset_import.add(domain=ORT_DOMAIN, version=1)
        graph = proto.graph
        graph.input.extend(value.info.to_onnx(alias) for value, alias in zip(self.inputs, self._aliases))
        graph.input.extend(Info.of(array).to_onnx(name) for name, array in self._kept.items())
        graph.output.extend(value.info.to_onnx(translator.give(value)) for value in self.outputs)
        graph.output.extend(
            onnx.ValueInfoProto(name=name) for check in self._checks for name in (check.low, check.high)
        )
        graph.node.extend(translator.nodes)
        needed = {name for node in translator.nodes for name in node.input}
        constants = {name: weight for name, weight in translator.constants.items() if name in needed}
        if sum(weight.nbytes for weight in constants.values() if weight.nbytes >= LARGE_BYTES) > _OWN_BYTES:
            self._session = self._sharing(proto, constants)
        else:
            threaded = any(value.info.size >= _THREADED_ELEMENTS for value in (*used, *made) if value)
            self._session = _session(proto, constants, _ort_options(threaded))
        self._names = [value.name for value in graph.output]

    def _sharing(self, proto: onnx.ModelProto, constants: Mapping[str, Weight]) -> onnxruntime.InferenceSession:
        """ONNX Runtime folds constants and rearranges a convolution's weights, into copies of its own. So it is asked
        for the optimised graph, and a second session runs that on copies that programs share.
        """
        with tempfile.TemporaryDirectory() as folder:
            settings = _ort_options()
            settings.optimized_model_filepath = os.path.join(folder, "graph.onnx")
            settings.add_session_config_entry("session.disable_prepacking", "1")
            settings.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
            settings.add_session_config_entry("session.optimized_model_external_initializers_min_size_in_bytes", "1024")
            _session(proto, constants, settings)
            proto = serde.parse(settings.optimized_model_filepath)
            file = WeightsFile(os.path.join(folder, "weights"))
        stored = {x.name: serde.read_tensor(x, lambda *_: file) for x in proto.graph.initializer}
        large = {name: store.keep(weight) for name, weight in stored.items() if weight.nbytes >= LARGE_BYTES}
        self._kept.update(large)
        del proto.graph.initializer[:], proto.graph.value_info[:]
        proto.graph.input.extend(Info.of(array).to_onnx(name) for name, array in large.items())
        settings = _ort_options()
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return _session(proto, {name: weight for name, weight in stored.items() if name not in large}, settings)

    def __call__(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        try:
            results = self._session.run(self._names, dict(zip(self._aliases, inputs), **self._kept))
        except Exception as error:
            raise poplar_application_runtime_error(str(error)) from error
        for check in reversed(self._checks):
            high, low = results.pop(), results.pop()
            if low < 0 or high > check.last:
                raise poplar_application_runtime_error(
                    f"Node {check.node!r} was given the index {low if low < 0 else high}, outside 0 to {check.last}. "
                    "On an IPU that reads or writes the wrong memory without a word, and a negative index does not "
                    "count from the end."
                )
        return results


def _session(
    proto: onnx.ModelProto, constants: Mapping[str, Weight], settings: onnxruntime.SessionOptions
) -> onnxruntime.InferenceSession:
    large = {}
    for name, weight in constants.items():
        if weight.nbytes > _INLINE_BYTES:
            large[name] = np.ascontiguousarray(weight.read())
        serde.write_tensor(weight, proto.graph.initializer.add(name=name), ("memory", 0) if name in large else None)
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in large.values()]
    if large:
        settings.add_external_initializers(list(large), values)  # copied while the session is made
    try:
        # ONNX Runtime 1.19 merges a Pad into the AveragePool after it, which then leaves the zeros uncounted.
        session = onnxruntime.InferenceSession(
            proto.SerializeToString(), settings, ["CPUExecutionProvider"], disabled_optimizers=["Pad_Fusion"]
        )
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise NotSimulated(f"The simulator cannot run this graph: {error}") from error
    session.disable_fallback()
    return session
