"""A draft as an ONNX Runtime session, which runs its kernels as they stand."""

from __future__ import annotations

import os
from functools import lru_cache
from typing import Mapping, Sequence

import numpy as np
import onnx
import onnxruntime

# From where it is defined, since a script may put ipu.InferenceSession in its usual place.
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

from ipu.builder.records.kernels import Draft
from ipu.engine.errors import NotSimulated
from ipu.ir import serde
from ipu.ir.dtypes import Info

_OPSET = 17
_INLINE_BYTES = 1024  # larger constants reach ONNX Runtime as arrays, which saves serialising them
_FATAL = 4


@lru_cache(maxsize=None)
def _share_one_arena() -> None:
    """Without this, every stage of every session would keep the most memory that it ever used."""
    cpu = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    onnxruntime.create_and_register_allocator(cpu, onnxruntime.OrtArenaCfg({"arena_extend_strategy": 1}))


def _options(threaded: bool, lasting: bool) -> onnxruntime.SessionOptions:
    _share_one_arena()
    options = onnxruntime.SessionOptions()
    # Its optimiser changes results, and differently in each release. ipu.engine.rewrites has all that is allowed.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = _FATAL
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    options.intra_op_num_threads = int(os.environ.get("IPU_SIM_THREADS") or cores) if threaded else 1
    options.enable_mem_pattern = False  # it would take one block of its own size for each session
    options.enable_cpu_mem_arena = lasting
    options.add_session_config_entry("session.use_env_allocators", str(int(lasting)))
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    options.add_session_config_entry("session.force_spinning_stop", "1")  # the next stage needs the cores
    return options


def open_session(
    draft: Draft, inputs: Mapping[str, Info], results: Sequence[str], *, threaded: bool = False, lasting: bool = True
) -> tuple[InferenceSession, list[str]]:
    """The session, and its names for `results`. It has its own copy of the constants that are not among `inputs`."""
    proto = onnx.ModelProto(ir_version=8)
    for domain in sorted({"", *(kernel.domain for kernel in draft.kernels)}):
        proto.opset_import.add(domain=domain, version=1 if domain else _OPSET)
    graph = proto.graph
    graph.input.extend(info.to_onnx(name) for name, info in inputs.items())
    graph.node.extend(
        serde.node_proto(k.op, k.inputs, k.outputs, k.attrs, k.domain, f"{k.source}#{k.outputs[0]}")
        for k in draft.kernels
    )
    unclaimed, names = {name for kernel in draft.kernels for name in kernel.outputs}, []
    for index, name in enumerate(results):  # each needs memory of its own
        names.append(name if name in unclaimed else f"output{index}")
        if name not in unclaimed:
            graph.node.add(op_type="Identity", input=[name], output=names[-1:])
        unclaimed.discard(name)
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    large, options = {}, _options(threaded, lasting)
    for name, weight in draft.constants.items():
        if name not in inputs:
            if weight.nbytes > _INLINE_BYTES:
                large[name] = np.ascontiguousarray(weight.read())
            serde.write_tensor(weight, graph.initializer.add(name=name), ("memory", 0) if name in large else None)
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in large.values()]
    if large:
        options.add_external_initializers(list(large), values)  # copied while the session is made
    try:
        session = InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise NotSimulated(f"The simulator cannot run this graph: {error}") from error
    session.disable_fallback()
    return session, names


def run_once(draft: Draft, results: Sequence[str], feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    """Large constants are read where they lie."""
    large = {name: x for name, x in draft.constants.items() if x.nbytes > _INLINE_BYTES}
    arrays = {**feeds, **{name: np.ascontiguousarray(weight.read()) for name, weight in large.items()}}
    session, names = open_session(draft, {name: Info.of(x) for name, x in arrays.items()}, results, lasting=False)
    try:
        return session.run(names, arrays)
    except Exception as error:
        raise NotSimulated(f"The simulator cannot run this graph: {error}") from error
