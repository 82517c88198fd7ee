"""The graph that every pass works on: ONNX's nodes, with each tensor's shape known and weights as arrays.

Passes share arrays and nodes between models instead of copying them, so neither is changed in place:
use `dataclasses.replace`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Iterable

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ipu.errors import CompileError
from ipu.ir.dtypes import Info as Info
from ipu.ir.dtypes import onnx_code

OPSET = 11
GRAPHCORE = "ai.graphcore"
# Node attributes that place an op (popart: willow/include/popart/names.hpp).
IPU_NUMBER = "__ipu_number"
PIPELINE_STAGE = "__pipeline_stage"
MAX_MODEL_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the nodes


@dataclass(eq=False)
class Node:
    """One op. An input of "" is an optional one left out."""

    op: str
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, Any] = field(default_factory=dict)
    domain: str = ""
    name: str = ""

    def __str__(self) -> str:
        return f"{self.op} node {self.name or self.outputs[0]!r}"

    @property
    def settings(self) -> dict[str, Any]:
        """The attributes that tell PopART where and how to run the op, such as its IPU."""
        return {key: value for key, value in self.attrs.items() if key.startswith("__")}

    @property
    def own_attrs(self) -> dict[str, Any]:
        """The attributes that decide the op's result."""
        return {key: value for key, value in self.attrs.items() if not key.startswith("__")}

    def to_onnx(self, settings: bool = True) -> onnx.NodeProto:
        proto = onnx.NodeProto(op_type=self.op, input=self.inputs, output=self.outputs, name=self.name)
        if self.domain:
            proto.domain = self.domain
        for key, value in sorted((self.attrs if settings else self.own_attrs).items()):
            if isinstance(value, (list, tuple)) and not value:
                proto.attribute.add(name=key, type=onnx.AttributeProto.INTS)
            else:
                value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
                proto.attribute.append(helper.make_attribute(key, value))
        return proto

    @classmethod
    def from_onnx(cls, proto: onnx.NodeProto) -> Node:
        attrs = {item.name: _plain(helper.get_attribute_value(item)) for item in proto.attribute}
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        return cls(proto.op_type, list(proto.input), list(proto.output), attrs, domain, proto.name)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value


@dataclass
class Model:
    """Nodes in running order. `inputs` come from the host, `variables` are weights, `constants` never change."""

    nodes: list[Node] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    variables: dict[str, np.ndarray] = field(default_factory=dict)
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    info: dict[str, Info] = field(default_factory=dict)
    opset: int = OPSET

    def prune(self, outputs: Iterable[str], keep: Iterable[str] = ()) -> Model:
        """The part of the model that computes `outputs`, and `keep` for its side effects."""
        outputs = list(dict.fromkeys(outputs))
        needed = {*outputs, *keep}
        nodes = []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                nodes.append(node)
                needed.update(filter(None, node.inputs))
        needed.update(name for node in nodes for name in node.outputs)
        return Model(
            nodes[::-1],
            [name for name in self.inputs if name in needed],
            outputs,
            {name: value for name, value in self.variables.items() if name in needed},
            {name: value for name, value in self.constants.items() if name in needed},
            {name: info for name, info in self.info.items() if name in needed},
            self.opset,
        )

    def to_onnx(self) -> onnx.ModelProto:
        """The model as PopART's builder writes it: IR version 4, with the weights listed among the inputs."""
        total = sum(array.nbytes for array in (*self.variables.values(), *self.constants.values()))
        if total > MAX_MODEL_BYTES:
            raise CompileError(
                f"The weights take {total / 2**20:,.0f} MiB, and one ONNX model holds at most "
                f"{MAX_MODEL_BYTES / 2**20:,.0f} MiB. Try float16."
            )
        proto = onnx.ModelProto(ir_version=4, producer_name="ipu-deploy")
        proto.opset_import.add(domain="", version=self.opset)
        for domain in sorted({node.domain for node in self.nodes} - {""}):
            proto.opset_import.add(domain=domain, version=1)
        graph = proto.graph
        graph.name = "main"
        graph.input.extend(self.info[name].to_onnx(name) for name in (*self.inputs, *self.variables))
        for name in self.outputs:
            graph.output.append(self.info[name].to_onnx(name) if name in self.info else onnx.ValueInfoProto(name=name))
        for name, array in self.variables.items():
            store(array, graph.initializer.add(name=name))
        for name, array in self.constants.items():
            attribute = graph.node.add(op_type="Constant", output=[name]).attribute
            store(array, attribute.add(name="value", type=onnx.AttributeProto.TENSOR).t)
        graph.node.extend(node.to_onnx() for node in self.nodes)
        return proto


def store(array: np.ndarray, tensor: onnx.TensorProto) -> None:
    """Fill a TensorProto in place, which saves the copy that appending a finished one makes."""
    tensor.data_type = onnx_code(array.dtype)
    tensor.dims.extend(array.shape)
    tensor.raw_data = array.tobytes()
