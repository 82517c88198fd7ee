"""What an InferenceSession hands out and raises, in the forms that ONNX Runtime's users expect."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as theirs

from ipu.errors import Error
from ipu.ir.dtypes import onnx_code
from ipu.runtime.open_shapes import Port


class InvalidArgument(Error, theirs.InvalidArgument):
    pass


class InvalidProtobuf(Error, theirs.InvalidProtobuf):
    pass


class NoSuchFile(Error, theirs.NoSuchFile):
    pass


class Fail(Error, theirs.Fail):
    pass


class MissingInput(Error, ValueError):
    pass


def type_name(dtype: np.dtype) -> str:
    return (
        "tensor(undefined)"
        if dtype.kind == "O"
        else f"tensor({onnx.TensorProto.DataType.Name(onnx_code(dtype)).lower()})"
    )


def ort_value(array: np.ndarray) -> Any:
    """With memory of its own. In older releases, what `numpy()` gives of a borrowed array does not keep it alive."""
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type)
    value.update_inplace(array)
    return value


@dataclass
class NodeArg:
    """A size that is open is its symbol, or None."""

    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, name: str, port: Port) -> NodeArg:
        return cls(name, type_name(port.dtype), [None if size == "?" else size for size in port.shape or ()])


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]

    @classmethod
    def of(cls, model: onnx.ModelProto) -> ModelMetadata:
        version = model.model_version if model.HasField("model_version") else 2**63 - 1  # ONNX Runtime's "none"
        custom, graph = {entry.key: entry.value for entry in model.metadata_props}, model.graph
        return cls(model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string, version, custom)


class IOBinding:
    """Inputs and outputs in the host's memory, as arrays or OrtValues. Raw pointers are not taken."""

    def __init__(self) -> None:
        self.inputs: dict[str, Any] = {}
        self.outputs: dict[str, Any] = {}  # the OrtValue to write into, if there is one
        self._results: Sequence[np.ndarray] = ()

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self.inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.inputs[name] = ortvalue

    def bind_output(self, name: str, device_type: str = "cpu", device_id: int = 0) -> None:
        self.outputs[name] = None

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self.outputs[name] = ortvalue

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.outputs.clear()

    def synchronize_inputs(self) -> None:
        """A run ends before it returns, so there is nothing to wait for."""

    synchronize_outputs = synchronize_inputs

    def receive(self, results: Sequence[np.ndarray]) -> None:
        self._results = results
        for target, array in zip(self.outputs.values(), results):
            if target is not None:
                target.update_inplace(array)

    def get_outputs(self) -> list[Any]:
        return list(map(ort_value, self._results))

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return [array.copy() for array in self._results]
