"""popart.Builder: our own Builder, with PopART's choice of opsets and its exceptions."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from typing import Any, ContextManager, Iterable, Mapping, Sequence

import numpy as np
import onnx

from ipu.builder import builder
from ipu.builder.attributes import PARTIALS
from ipu.builder.opsets import Opset
from ipu.builder.records.collectives import CommGroupType
from ipu.engine.errors import NotSimulated, as_popart_exception, require
from ipu.errors import ShapeError
from ipu.ir import metadata
from ipu.ir.graph import GRAPHCORE, IPU_NUMBER, PIPELINE_STAGE, UNKNOWN, Module, Value
from ipu.ir.inference import give_types
from ipu.ir.serde import Places, parse, to_onnx
from ipu.sim.popart.checks import check_opset
from ipu.sim.popart.dataflow import TensorInfo
from ipu.sim.popart.loading import read_model
from ipu.sim.popart.replicas import InputSettings, VariableSettings
from ipu.sim.popart.stepio import host_array

DEFAULT_OPSET = 10
_FLOAT_DATA_TAG = bytes([onnx.TensorProto.FLOAT_DATA_FIELD_NUMBER << 3 | 2])
MAX_IR_VERSION = 6  # of the ONNX 1.6 checker, which the builder runs on a model that it loads


def serialize(module: Module, places: Places | None = None) -> bytes:
    """As PopART writes a model. Scripts read its float32 weights from `float_data`, not from `raw_data`."""
    proto = to_onnx(module, places)
    for tensor in proto.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and tensor.HasField("raw_data"):
            # Packed floats are the raw bytes under another tag, which saves making a Python float of each.
            packed = onnx.TensorProto(raw_data=tensor.raw_data).SerializeToString()
            tensor.ClearField("raw_data")
            tensor.MergeFromString(_FLOAT_DATA_TAG + packed[1:])
    return proto.SerializeToString()


class Builder(builder.Builder):
    def __init__(
        self, modelProtoOrFilename: bytes | str | None = None, opsets: Mapping[str, int] | None = None
    ) -> None:
        model = None
        if modelProtoOrFilename is not None:
            with as_popart_exception():
                proto = parse(modelProtoOrFilename)
            require(proto.ir_version <= MAX_IR_VERSION, f"IR version {proto.ir_version} is above {MAX_IR_VERSION}")
            with as_popart_exception():
                model = read_model(proto)
            for node in model.graph.nodes:
                with suppress(ShapeError):  # the session reports it
                    give_types(node)
        super().__init__(model, DEFAULT_OPSET)
        self._opset_chosen = model is not None
        if opsets:
            require(opsets[GRAPHCORE] == 1, f"{GRAPHCORE} has only opset 1, not {opsets[GRAPHCORE]}")
            self._opset(opsets["ai.onnx"])

    def _opset(self, version: int) -> Opset:
        check_opset(version)
        if self._opset_chosen and version != self.module.opset:
            raise RuntimeError(f"Opset {version} cannot be used: ai.onnx is already opset {self.module.opset} here")
        self.module.opset, self._opset_chosen = version, True
        return Opset(self, "", version)

    @property
    def aiOnnx(self) -> Opset:
        return self._opset(self.module.opset)

    @property
    def aiOnnxOpset11(self) -> Opset:
        return self._opset(11)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("aiOnnxOpset"):
            return self._opset(int(name[len("aiOnnxOpset") :]))
        raise self.lacking(name)

    def lacking(self, method: str) -> Exception:
        return NotSimulated(f"popart.Builder.{method} is not in the simulator")

    def reporting(self) -> ContextManager[None]:
        return as_popart_exception()

    def _hint(self, *args: Any, **kwargs: Any) -> ContextManager[None]:
        """Stands for advice to the compiler, given by a call or by a `with` block, that cannot change a result."""
        return nullcontext()

    excludePatterns = outlineAttributes = outputTensorLocation = setEnableConvDithering = _hint
    setInplacePreferences = _hint

    def _attributes(self, outputs: str | Iterable[str]) -> dict[str, Any]:
        node = self.producer(outputs if isinstance(outputs, str) else min(outputs))
        require(node, f"No node has the outputs {outputs}")
        return node.attrs if node else {}

    def nodeHasAttribute(self, attributeName: str, nodeOutputNames: str | Iterable[str]) -> bool:
        return attributeName in self._attributes(nodeOutputNames)

    def _attribute(self, attributeName: str, nodeOutputNames: str | Iterable[str]) -> Any:
        require(self.nodeHasAttribute(attributeName, nodeOutputNames), f"The node has no attribute {attributeName}")
        return self._attributes(nodeOutputNames)[attributeName]

    getInt64NodeAttribute = getFloatNodeAttribute = getStringNodeAttribute = _attribute
    getInt64VectorNodeAttribute = getFloatVectorNodeAttribute = getStringVectorNodeAttribute = _attribute

    def getAllNodeAttributeNames(self, nodeOutputNames: str | Iterable[str]) -> list[str]:
        return list(self._attributes(nodeOutputNames))

    def getPartialsType(self, nodeOutputName: str) -> str:
        return self._attributes(nodeOutputName).get(PARTIALS, "FLOAT")

    def removeNodeAttribute(self, attributeName: str, nodeOutputNames: str | Iterable[str]) -> None:
        self._attribute(attributeName, nodeOutputNames)
        del self._attributes(nodeOutputNames)[attributeName]

    def hasVirtualGraph(self) -> bool:
        return IPU_NUMBER in self._settings

    def hasPipelineStage(self) -> bool:
        return PIPELINE_STAGE in self._settings

    def getVirtualGraph(self, nodeOutputNames: str | Iterable[str] | None = None) -> int:
        if nodeOutputNames:
            return self._attribute(IPU_NUMBER, nodeOutputNames)
        require(self.hasVirtualGraph(), "No virtualGraph is open")
        return self._settings[IPU_NUMBER]

    def getPipelineStage(self) -> int:
        require(self.hasPipelineStage(), "No pipelineStage is open")
        return self._settings[PIPELINE_STAGE]

    def add_constant(self, value: Any, name: str = "") -> str:
        return super().add_constant(host_array(value.copy(), "A constant"), name)

    def addInputTensor(self, *args: Any, **kwargs: Any) -> str:
        """PopART's binding drops the settings unless the type is given as a TensorInfo."""
        given = [value for value in (*args, kwargs.pop("settings", None)) if isinstance(value, InputSettings)]
        name = super().addInputTensor(*(value for value in args if not isinstance(value, InputSettings)), **kwargs)
        if given and isinstance(args[0] if args else kwargs.get("tensorInfo"), TensorInfo):
            self.module.metadata.update(metadata.stream_mode(name, int(given[0].replicatedStreamMode())))
        return name

    def addInitializedInputTensor(self, initVal: Any, *args: Any, **kwargs: Any) -> str:  # type: ignore[override]
        """Takes (initVal, debugContext="") or (initVal, variableSettings, debugContext="")."""
        settings = kwargs.pop("variableSettings", None)
        if args and isinstance(args[0], VariableSettings):
            settings, args = args[0], args[1:]
        array = host_array(np.array(initVal, order="C"), "An initial value")
        name = super().addInitializedInputTensor(array, *args, **kwargs)
        if settings:
            (kind, size), retrieval = settings.getSharedVariableDomain(), settings.getRetrievalMode()
            self.module.metadata.update(metadata.variable_settings(name, int(kind), size, int(retrieval)))
            if kind != CommGroupType.All:  # whether its first axis counts groups depends on the session's replicas
                self.module.variables[-1].info = UNKNOWN
        return name

    def getTensorShape(self, id: str) -> list[int]:
        value = self.lookup(id)
        return list(value.weight.shape) if value and value.is_variable else super().getTensorShape(id)

    def embedReplicationFactor(self, replicationFactor: int) -> None:
        """PopART writes it down, and never reads it."""
        self.module.metadata["__replicationFactor"] = str(replicationFactor)

    def getModelProto(self) -> bytes:
        return serialize(self.module)

    def add_node(
        self,
        op: str,
        inputs: Sequence[str],
        attrs: Mapping[str, Any],
        outputs: int = 1,
        domain: str = "",
        name: str = "",
        lenient: bool = False,
    ) -> list[str]:
        with as_popart_exception():
            try:
                return super().add_node(op, inputs, attrs, outputs, domain, name, lenient)
            except ShapeError as error:
                if op != "Call":
                    raise
                raise ShapeError(error.problem, op=f"Call {name!r}", got=error.got) from None  # as PopART names it

    def customOp(self, *args: Any, **kwargs: Any) -> list[str]:
        with as_popart_exception():
            return super().customOp(*args, **kwargs)

    def typed(self, tensor: str | Value) -> Value:
        with as_popart_exception():
            return super().typed(tensor)

    def addUntypedInputTensor(self, debugContext: str = "") -> str:
        with as_popart_exception():
            return super().addUntypedInputTensor(debugContext)

    def addInputTensorFromParentGraph(self, tensorId: str) -> None:
        with as_popart_exception():
            super().addInputTensorFromParentGraph(tensorId)
