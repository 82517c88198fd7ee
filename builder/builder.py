"""A builder with the methods of popart.Builder. It works on tensor ids, and needs no SDK."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, ContextManager, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ipu.builder.inference import UnknownShape, infer
from ipu.builder.ir import GRAPHCORE, IPU_NUMBER, OPSET, PIPELINE_STAGE, Info, Model, Node
from ipu.builder.opsets import Opset
from ipu.errors import ShapeError
from ipu.files import PathLike, write_atomically
from ipu.ir.dtypes import as_dtype

RECOMPUTE = "__recompute_output_in_backward_pass"
_CHECKPOINT = 1  # popart.RecomputeType.Checkpoint
_SHARED_CONSTANT_BYTES = 256


class Builder:
    """Adds nodes to `model`, working out the shapes of each as it comes."""

    def __init__(self, model: Model | None = None, opset: int = OPSET) -> None:
        self.model = Model(opset=opset) if model is None else model
        self.aiGraphcore = self.aiGraphcoreOpset1 = Opset(self, GRAPHCORE, 1)
        self._producers = {name: node for node in self.model.nodes for name in node.outputs}
        self._uses = dict.fromkeys([*self.model.info, *self._producers], 0)
        self._small_constants: dict[tuple[Info, bytes], str] = {}
        self._scope = ""
        self._settings: dict[str, Any] = {}

    @property
    def aiOnnx(self) -> Opset:
        return Opset(self, "", self.model.opset)

    aiOnnxOpset11 = aiOnnx

    def unique_name(self, name: str) -> str:
        """Reserve an id made of the name scope and `name`, with a number added if that is taken."""
        base = candidate = self._scope + name
        while candidate in self._uses:
            self._uses[base] += 1
            candidate = f"{base}/{self._uses[base]}"
        self._uses[candidate] = 0
        return candidate

    def add_constant(self, value: np.ndarray, name: str = "") -> str:
        """Add an array that never changes. Small unnamed ones that are equal share an id."""
        key = (Info.of(value), value.tobytes()) if not name and value.nbytes <= _SHARED_CONSTANT_BYTES else None
        if key in self._small_constants:
            return self._small_constants[key]
        tensor = self.unique_name(name or "Constant")
        self.model.constants[tensor], self.model.info[tensor] = value, Info.of(value)
        if key:
            self._small_constants[key] = tensor
        return tensor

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
        """Add a node and return its outputs' ids. If `lenient`, their shapes may stay unknown, as in PopART."""
        for tensor in inputs:
            if not isinstance(tensor, str) or (tensor and tensor not in self._uses):
                raise ShapeError(f"{op}: {tensor!r} is not the id of a tensor in this graph")
        ids = [self.unique_name(f"{name or op}:{index}") for index in range(outputs)]
        node = Node(op, list(inputs), ids, {**self._settings, **attrs}, domain, ids[0].replace(":0", ""))
        try:
            infos = infer(node, self.model)
        except UnknownShape:
            if not lenient:
                raise
        else:
            if len(infos) < outputs:
                raise ShapeError(f"{op}: has {len(infos)} outputs, not {outputs}")
            self.model.info.update(zip(ids, infos))
        self.model.nodes.append(node)
        self._producers.update(dict.fromkeys(ids, node))
        return ids

    def lacking(self, method: str) -> Exception:
        return AttributeError(f"This builder has no {method}")

    def producer(self, tensor: str) -> Node | None:
        """The node that computes `tensor`; None for an input, a variable or a constant."""
        return self._producers.get(tensor)

    @contextmanager
    def settings(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """Give these attributes, such as an IPU number, to every node added in the block."""
        outer, self._settings = self._settings, {**self._settings, **settings}
        try:
            yield
        finally:
            self._settings = outer

    def info(self, tensor: str) -> Info:
        if tensor not in self.model.info:
            node = self.producer(tensor)
            if node:
                infer(node, self.model)  # raises with the reason
            raise ShapeError(f"{tensor!r} is not the id of a tensor with a known shape in this graph")
        return self.model.info[tensor]

    # From here on, the names and arguments are PopART's (python/popart/popart_core/popart.cpp).

    def addInputTensor(self, *args: Any, **kwargs: Any) -> str:
        """Takes (tensorInfo, debugContext="") or (dataType, shape, debugContext="")."""
        by_info = "tensorInfo" in kwargs or (args and hasattr(args[0], "data_type"))
        names = ("tensorInfo", "debugContext") if by_info else ("dataType", "shape", "debugContext")
        given = {**dict(zip(names, args)), **kwargs}
        if by_info:
            given.update(dataType=given["tensorInfo"].data_type(), shape=given["tensorInfo"].shape())
        if not all(isinstance(dim, (int, np.integer)) and dim >= 0 for dim in given["shape"]):
            raise ShapeError(f"an IPU needs every size fixed, and {list(given['shape'])} is not such a shape")
        tensor = self.unique_name(given.get("debugContext") or "input")
        self.model.info[tensor] = Info(tuple(map(int, given["shape"])), as_dtype(given["dataType"]))
        self.model.inputs.append(tensor)
        return tensor

    def addInitializedInputTensor(self, initVal: np.ndarray, debugContext: str = "") -> str:
        tensor = self.unique_name(debugContext or "init_input")
        self.model.variables[tensor], self.model.info[tensor] = initVal, Info.of(initVal)
        return tensor

    def addOutputTensor(self, outputName: str) -> None:
        if outputName not in self._uses:
            raise ShapeError(f"addOutputTensor: {outputName!r} is not the id of a tensor in this graph")
        self.model.outputs.append(outputName)

    def customOp(
        self,
        opName: str,
        opVersion: int,
        domain: str,
        inputs: Sequence[str],
        attributes: Mapping[str, Any],
        numOutputs: int = 1,
        name: str = "",
    ) -> list[str]:
        if opVersion != 1:
            raise ShapeError(f"customOp: PopART finds only version 1 of {domain}.{opName}, not {opVersion}")
        for key, value in attributes.items():
            items = value if isinstance(value, list) else [value]
            if not isinstance(value, str) and not any(all(isinstance(x, t) for x in items) for t in (int, float)):
                raise ShapeError(
                    f"customOp: attribute {key!r} is {value!r}. PopART takes a Python str, int or float, or a "
                    "list of only ints or only floats."
                )
        return self.add_node(opName, inputs, attributes, numOutputs, domain, name, lenient=True)

    def reshape_const(self, aiOnnx: Opset, args: Sequence[str], shape: Iterable[int], debugContext: str = "") -> str:
        return aiOnnx.reshape([args[0], self.add_constant(np.array(list(shape), np.int64))], debugContext)

    @contextmanager
    def nameScope(self, name: str) -> Iterator[None]:
        outer, self._scope = self._scope, f"{self._scope}{name}/"
        try:
            yield
        finally:
            self._scope = outer

    def getNameScope(self, name: str = "") -> str:
        return self._scope + name

    def addNodeAttribute(self, attributeName: str, attributeValue: Any, nodeOutputNames: Iterable[str]) -> None:
        for tensor in [nodeOutputNames] if isinstance(nodeOutputNames, str) else nodeOutputNames:
            if tensor in self._producers:
                self._producers[tensor].attrs[attributeName] = getattr(attributeValue, "value", attributeValue)
            elif tensor not in self.model.constants:
                raise ShapeError(f"no node has the output {tensor!r}, so {attributeName} cannot be set")

    def _set(self, key: str, target: Any, value: Any) -> ContextManager[None] | None:
        """PopART's two forms: `with b.method(value):`, and `b.method(outputs, value)`."""
        if isinstance(target, (str, list, tuple, set)):
            self.addNodeAttribute(key, value, target)
            return None
        value = value if target is None else target
        return self.settings({key: getattr(value, "value", value)})

    def virtualGraph(self, nodeOutputNames: Any = None, value: int = 0) -> Any:
        return self._set(IPU_NUMBER, nodeOutputNames, value)

    def pipelineStage(self, nodeOutputNames: Any = None, value: int = 0) -> Any:
        return self._set(PIPELINE_STAGE, nodeOutputNames, value)

    def executionPhase(self, nodeOutputNames: Any = None, value: int = 0) -> Any:
        return self._set("__execution_phase", nodeOutputNames, value)

    def recomputeOutput(self, nodeOutputNames: Any = None, value: Any = 0) -> Any:
        return self._set(RECOMPUTE, nodeOutputNames, value)

    def schedulePriority(self, value: float) -> ContextManager[None]:
        return self.settings({"__schedule_priority": float(value)})

    def recomputeOutputInBackwardPass(self, nodeOutputName: Any, value: Any = 2) -> None:
        self.addNodeAttribute(RECOMPUTE, value, nodeOutputName)

    def checkpointOutput(self, nodeOutputNames: Sequence[str]) -> list[str]:
        with self.settings({RECOMPUTE: _CHECKPOINT}):
            return [self.aiOnnx.identity([tensor], "Checkpoint") for tensor in nodeOutputNames]

    def setAvailableMemoryProportion(self, nodeOutputName: Any, availableMemoryProportion: float) -> None:
        if not 0 < availableMemoryProportion <= 1:
            raise ShapeError(f"the available memory proportion must be in (0, 1], not {availableMemoryProportion}")
        self.addNodeAttribute("__available_memory", float(availableMemoryProportion), nodeOutputName)

    def setPartialsType(self, nodeOutputName: str, partialsType: str) -> None:
        node = self.producer(nodeOutputName)
        if node is None or node.op not in ("Conv", "MatMul"):
            raise ShapeError(f"setPartialsType: {nodeOutputName!r} is not the output of a Conv or a MatMul")
        self.addNodeAttribute("__partials_type", partialsType, nodeOutputName)

    def getTensorShape(self, id: str) -> list[int]:
        return list(self.info(id).shape)

    def getTensorDtypeString(self, id: str) -> str:
        return self.info(id).dtype.name

    def isInitializer(self, id: str) -> bool:
        return id in self.model.variables

    def getInputTensorIds(self) -> list[str]:
        return [*self.model.inputs, *self.model.variables]

    def getOutputTensorIds(self) -> list[str]:
        return list(self.model.outputs)

    def getValueTensorIds(self) -> list[str]:
        return [*self.model.constants, *self._producers]

    def getTrainableTensorIds(self) -> list[str]:
        return list(self.model.variables)

    def getModelProto(self) -> bytes:
        return self.model.to_onnx().SerializeToString()

    def saveModelProto(self, filename: PathLike) -> None:
        write_atomically(filename, self.getModelProto())
