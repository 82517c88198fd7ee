"""What a compiled model is compared with, and the references for ONNX and torch models."""

from __future__ import annotations

import functools
from typing import Any, Callable, Dict, Mapping, NamedTuple, Sequence

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession  # the public name may be set to ours

from ipu.compiler.importer.model import Lowered
from ipu.compiler.importer.reading import Original, all_nodes
from ipu.engine import Probe
from ipu.errors import Error

Arrays = Dict[str, np.ndarray]


class Origin(NamedTuple):
    """Of one of the original's tensors: the imported value that stands for it, and the node that makes it."""

    value: str
    node: str
    op: str


class Reference(NamedTuple):
    """The original, on one input.

    Attributes:
        run: from names of the model's outputs, or of `tensors`, to their values.
        tensors: those of its inner tensors that it can give, in running order. It may have none.
        trim: (a tensor's name, its value here, the compiled model's) to the last, without what pads it.
    """

    description: str
    run: Callable[[Sequence[str]], Arrays]
    tensors: Mapping[str, Origin]
    trim: Callable[[str, np.ndarray, np.ndarray], np.ndarray] = lambda name, expected, actual: actual


def onnx_reference(original: Original, lowered: Lowered, inputs: Arrays) -> Reference:
    origins = {name: Origin(tensor.name, node.name, node.op) for name, (tensor, node) in lowered.tensors.items()}

    def trim(name: str, expected: np.ndarray, actual: np.ndarray) -> np.ndarray:
        """Leave out the rows that pad NonMaxSuppression's result."""
        if not lowered.notes or actual.ndim != expected.ndim:
            return actual
        if name in origins and origins[name].op == "NonMaxSuppression" and (actual[len(expected) :] != -1).any():
            return actual
        return actual[tuple(map(slice, expected.shape))]

    standard = {"", "ai.onnx", *(function.domain for function in original.proto.functions)}
    if all(node.domain in standard for node in all_nodes(original.proto)):
        return Reference("ONNX Runtime", functools.partial(_run_in_onnxruntime, original, inputs), origins, trim)
    description = "the simulator's run of the unconverted model, since ONNX Runtime lacks its custom ops"
    return Reference(description, functools.partial(_run_imported, lowered, inputs), origins, trim)


def torch_reference(call: Any, inputs: Arrays) -> Reference:
    from ipu.compiler.importer.pytorch.checking import eager_outputs

    outputs = eager_outputs(call, inputs)
    return Reference(f"{call.name}, run by torch", lambda names: {name: outputs[name] for name in names}, {})


def _run_imported(lowered: Lowered, inputs: Arrays, names: Sequence[str]) -> Arrays:
    tensors = {**{name: pair[0] for name, pair in lowered.tensors.items()}, **lowered.graph.subgraphs["default"][0]}
    found = Probe(lowered.graph.module.graph, list({tensors[name].ir: None for name in names}))(inputs)
    return {name: found[tensors[name].ir] for name in names}


def _run_in_onnxruntime(source: Original, inputs: Arrays, names: Sequence[str]) -> Arrays:
    original, weights = source.proto, {name: weight.read() for name, weight in source.weights.items()}
    # Serialised messages merge when they are joined, which adds outputs without changing the caller's model.
    more = onnx.ModelProto(ir_version=min(original.ir_version, 10))
    present = {value.name for value in original.graph.output}
    more.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in present)
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.log_severity_level = 4
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in weights.values()]
    if values:
        settings.add_external_initializers(list(weights), values)
    try:
        content = original.SerializeToString() + more.SerializeToString()
        session = InferenceSession(content, settings, ["CPUExecutionProvider"])
        return dict(zip(names, session.run(list(names), inputs)))
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise Error(
            f"ONNX Runtime {onnxruntime.__version__} cannot run the original on this input: {error}\n"
            "If random input does not suit the model, give real input with --input."
        ) from None
