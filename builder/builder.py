"""A builder with the methods of popart.Builder. It works on tensor ids, and needs no SDK."""

from __future__ import annotations

import copy
from collections import ChainMap
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, ContextManager, Iterable, Iterator, Mapping, MutableMapping, Sequence

import numpy as np

from ipu.builder.attributes import PARTIALS, PROPORTION, RECOMPUTE, SERIAL_MODES, checkpoint, serialized
from ipu.builder.opsets import Opset
from ipu.errors import ShapeError
from ipu.files import PathLike, write_atomically
from ipu.ir.dtypes import Info, as_dtype, fixed_sizes
from ipu.ir.flat import Model
from ipu.ir.graph import GRAPHCORE, IPU_NUMBER, OPSET, PIPELINE_STAGE, UNKNOWN, Graph, Module, Node, Twins, Value
from ipu.ir.inference import UnknownShape, give_parameter_types, give_types, infer
from ipu.ir.names import resolve
from ipu.ir.record import record_of
from ipu.ir.serde import bind_by_name, to_onnx
from ipu.ir.weights import Weight

_SHARED_CONSTANT_BYTES = 256
MAX_DEPTH = 30  # of nested graphs. Protobuf parses 100 levels of messages, and a graph takes three.


class Builder:
    """Adds nodes to `module`, working out the shapes of each as it comes."""

    def __init__(self, model: Module | Model | None = None, opset: int = OPSET) -> None:
        self.module = model.module if isinstance(model, Model) else model or Module(opset=opset)
        self.graph = self._home = self.module.graph  # where nodes go, and where inputs and outputs do
        existing = (*self.module.variables, *self.graph.values())
        self._values: MutableMapping[str, Value] = {value.name: value for value in existing}
        self._taken = dict.fromkeys(self._values, 0)
        self.enclosing: list[Graph] = []  # the graphs around it that are still being built, outermost first
        self._closed: set[Value] = set()  # of nested graphs that are finished
        self._small_constants: dict[tuple[Info, bytes], str] = {}
        self._scope = ""
        self._settings: dict[str, Any] = {}
        self.aiGraphcore = self.aiGraphcoreOpset1 = Opset(self, GRAPHCORE, 1)

    @property
    def model(self) -> Model:
        return Model(self.module)

    @property
    def aiOnnx(self) -> Opset:
        return Opset(self, "", self.module.opset)

    aiOnnxOpset11 = aiOnnx

    def unique_name(self, name: str) -> str:
        """Reserve an id made of the name scope and `name`, with a number added if that is taken."""
        base = candidate = self._scope + name
        while candidate in self._taken:
            self._taken[base] += 1
            candidate = f"{base}/{self._taken[base]}"
        self._taken[candidate] = 0
        return candidate

    def _named(self, value: Value) -> Value:
        value.name = self.unique_name(value.name)
        self._values[value.name] = value
        return value

    def add_constant(self, value: np.ndarray | Weight, name: str = "") -> str:
        """Add an array that never changes. Small unnamed ones that are equal share an id."""
        key = None
        if not name and isinstance(value, np.ndarray) and value.nbytes <= _SHARED_CONSTANT_BYTES:
            key = (Info.of(value), value.tobytes())
            if key in self._small_constants:
                return self._small_constants[key]
        constant = self._named(Value.holding(name or "Constant", value))
        self._home.constants.append(constant)
        if key:
            self._small_constants[key] = constant.name
        return constant.name

    def emit(
        self,
        op: str,
        inputs: Sequence[Value],
        attrs: Mapping[str, Any],
        outputs: int = 1,
        domain: str = "",
        name: str = "",
        lenient: bool = False,
        bodies: Mapping[str, Graph] | None = None,
    ) -> list[Value]:
        """Add a node and return its results. If `lenient`, their shapes may stay unknown, as in PopART."""
        self.check_visible(inputs)
        results = [Value(self.unique_name(f"{name or op}:{index}")) for index in range(outputs)]
        node = Node(op, inputs, results, {**self._settings, **attrs}, domain, results[0].name.replace(":0", ""), bodies)
        try:
            _give_types(node) if lenient else give_types(node)
        except ShapeError:
            node.discard()
            raise
        self.graph.nodes.append(node)
        self._values.update((value.name, value) for value in results)
        return results

    def adopt(self, node: Node) -> None:
        """Add a copy of another graph's node, under new names and with the present settings."""
        for each in node.walk():
            each.attrs.update(self._settings)
            for value in filter(None, (*each.outputs, *(x for body in each.bodies.values() for x in body.inputs))):
                self._named(value)
            each.name = each.outputs[0].name.replace(":0", "")
        self.graph.nodes.append(node)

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
        """`emit` for ids. An attribute that is a builder gives a nested graph."""
        for tensor in inputs:
            if not isinstance(tensor, str) or (tensor and not self.lookup(tensor)):
                raise ShapeError(f"{tensor!r} is not the id of a tensor in this graph", op=op)
        values = [self.lookup(tensor) or Value("") for tensor in inputs]
        nested = {key: value.graph for key, value in attrs.items() if isinstance(value, Builder)}
        bodies = {key: graph.copy(Twins(lambda value: value)) for key, graph in nested.items()}
        if op == "If":
            bind_by_name(bodies.values(), self._values)
        attrs = {key: value for key, value in attrs.items() if key not in bodies}
        return [value.name for value in self.emit(op, values, attrs, outputs, domain, name, lenient, bodies)]

    @contextmanager
    def adding_to(self, graph: Graph) -> Iterator[None]:
        outer, self.graph = self.graph, graph
        try:
            yield
        finally:
            self.graph = outer

    @contextmanager
    def body(self, name: str, parameters: Sequence[Info]) -> Iterator[Graph]:
        """Nodes that are added in the block go to a new nested graph, and cannot be read after it."""
        if len(self.enclosing) >= MAX_DEPTH:
            raise ShapeError(
                f"branches and loops nest at most {MAX_DEPTH} deep, as ONNX does. Halve the cases at each level", got=[]
            )
        label = self.unique_name(name)
        own = label[len(self._scope) :]
        graph = Graph(label, [self._named(Value(f"{own}/input", info)) for info in parameters])
        self.enclosing.append(self.graph)
        try:
            with self.adding_to(graph):
                yield graph
        finally:
            self.enclosing.pop()
            self._closed.update(graph.inputs, *(node.outputs for node in graph.nodes))

    def close(self, body: Graph) -> None:
        """Make a nested graph ready for its node."""
        body.own_outputs(self._settings)

    def check_visible(self, values: Iterable[Value]) -> None:
        for value in filter(self._closed.__contains__, values) if self._closed else ():
            raise ShapeError(
                f"{value.name!r} exists only inside the branch or loop that made it. Return it from there", got=[]
            )

    def lacking(self, method: str) -> Exception:
        return AttributeError(f"This builder has no {method}")

    def reporting(self) -> ContextManager[None]:
        """Errors in the block are raised under this builder's classes."""
        return nullcontext()

    def producer(self, tensor: str) -> Node | None:
        """The node that computes `tensor`; None for an input, a variable or a constant."""
        return self._values[tensor].producer if tensor in self._values else None

    @contextmanager
    def settings(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """Give these attributes, such as an IPU number, to every node added in the block."""
        outer, self._settings = self._settings, {**self._settings, **settings}
        try:
            yield
        finally:
            self._settings = outer

    def lookup(self, tensor: str) -> Value | None:
        return self._values.get(resolve(tensor, self._values))

    def typed(self, tensor: str | Value) -> Value:
        """The value with this id, which must have a known shape."""
        value = tensor if isinstance(tensor, Value) else self.lookup(tensor)
        if value is None or value.info is UNKNOWN:
            if value and value.producer:
                infer(value.producer)  # raises with the reason
            raise ShapeError(
                f"{value.name if value else tensor!r} is not the id of a tensor with a known shape in this graph"
            )
        return value

    def info(self, tensor: str) -> Info:
        return self.typed(tensor).info

    # From here on, the names and arguments are PopART's (python/popart/popart_core/popart.cpp).

    def addInputTensor(self, *args: Any, **kwargs: Any) -> str:
        """Takes (tensorInfo, debugContext="") or (dataType, shape, debugContext="")."""
        by_info = "tensorInfo" in kwargs or (args and hasattr(args[0], "data_type"))
        names = ("tensorInfo", "debugContext") if by_info else ("dataType", "shape", "debugContext")
        given = {**dict(zip(names, args)), **kwargs}
        if by_info:
            given.update(dataType=given["tensorInfo"].data_type(), shape=given["tensorInfo"].shape())
        info = Info(fixed_sizes(given["shape"]), as_dtype(given["dataType"]))
        self._home.inputs.append(self._named(Value(given.get("debugContext") or "input", info)))
        return self._home.inputs[-1].name

    def addInitializedInputTensor(self, initVal: np.ndarray | Weight, debugContext: str = "") -> str:
        self.module.variables.append(self._named(Value.holding(debugContext or "init_input", initVal, True)))
        return self.module.variables[-1].name

    def addOutputTensor(self, outputName: str) -> None:
        if outputName not in self._values:
            raise ShapeError(f"addOutputTensor: {outputName!r} is not the id of a tensor in this graph")
        self._home.outputs.append(self._values[outputName])

    def createSubgraphBuilder(self) -> Builder:
        """A builder for the graph of a `logical_if`, `loop`, `scan` or `call`. It can read this one's tensors."""
        child = copy.copy(self)
        child.graph = child._home = Graph(self.unique_name("BuilderGraph"))
        child._values, child._small_constants = ChainMap({}, self._values), {}
        child.aiGraphcore = child.aiGraphcoreOpset1 = Opset(child, GRAPHCORE, 1)
        return child

    def setGraphName(self, name: str) -> None:
        self._home.name = name

    def addUntypedInputTensor(self, debugContext: str = "") -> str:
        if self._home is self.module.graph:
            raise ShapeError("addUntypedInputTensor: only a subgraph's inputs may be untyped. Use addInputTensor.")
        self._home.inputs.append(self._named(Value(debugContext or "input")))
        return self._home.inputs[-1].name

    def addInputTensorFromParentGraph(self, tensorId: str) -> None:
        if tensorId not in self._values or self._home is self.module.graph:
            raise ShapeError(f"addInputTensorFromParentGraph: no graph around this one has a tensor {tensorId!r}")
        self._values[tensorId] = Value(tensorId, self._values[tensorId].info)
        self._home.inputs.append(self._values[tensorId])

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
            if node := self.producer(tensor):
                node.attrs[attributeName] = getattr(attributeValue, "value", attributeValue)
            elif not (tensor in self._values and self._values[tensor].is_constant):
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
        with self.settings(checkpoint()):
            return [self.aiOnnx.identity([tensor], "Checkpoint") for tensor in nodeOutputNames]

    def setAvailableMemoryProportion(self, nodeOutputName: Any, availableMemoryProportion: float) -> None:
        if not 0 < availableMemoryProportion <= 1:
            raise ShapeError(f"the available memory proportion must be in (0, 1], not {availableMemoryProportion}")
        self.addNodeAttribute(PROPORTION, float(availableMemoryProportion), nodeOutputName)

    def setPartialsType(self, nodeOutputName: str, partialsType: str) -> None:
        node = self.producer(nodeOutputName)
        if node is None or not record_of(node).has_partials:
            raise ShapeError(f"setPartialsType: {nodeOutputName!r} is not the output of a Conv or a MatMul")
        self.addNodeAttribute(PARTIALS, partialsType, nodeOutputName)

    def setSerializeMatMul(self, nodeOutputName: Any, mode: str, factor: int = 0, keep_precision: bool = False) -> None:
        if mode not in (*SERIAL_MODES, "none"):
            raise ShapeError(f"Unsupported mat mul serialization mode {mode!r}. It is one of {SERIAL_MODES}, or 'none'")
        for key, value in serialized(mode, factor, keep_precision).items() if mode != "none" else ():
            self.addNodeAttribute(key, value, nodeOutputName)

    def getTensorShape(self, id: str) -> list[int]:
        return list(self.info(id).shape)

    def getTensorDtypeString(self, id: str) -> str:
        return self.info(id).dtype.name

    def isInitializer(self, id: str) -> bool:
        return (self.lookup(id) or Value("")).is_variable

    def getInputTensorIds(self) -> list[str]:
        return [value.name for value in (*self._home.inputs, *self.module.variables)]

    def getOutputTensorIds(self) -> list[str]:
        return [value.name for value in self._home.outputs]

    def getValueTensorIds(self) -> list[str]:
        results = (value for node in self._home.nodes for value in node.outputs)
        return [value.name for value in (*self._home.constants, *results)]

    def getTrainableTensorIds(self) -> list[str]:
        return [value.name for value in self.module.variables]

    def getModelProto(self) -> bytes:
        return to_onnx(self.module).SerializeToString()

    def saveModelProto(self, filename: PathLike) -> None:
        write_atomically(filename, self.getModelProto())


def _give_types(node: Node) -> None:
    """To the node's results and to those in its bodies, as far as they can be told."""
    if node.bodies and all(value.info is not UNKNOWN for value in node.inputs if value):
        with suppress(UnknownShape):
            declared = {x: x.info for body in node.bodies.values() for x in body.inputs if x.info is not UNKNOWN}
            give_parameter_types(node)
            for value, info in declared.items():  # a 64-bit counter is narrowed only when a session loads it
                if info.dtype.itemsize > 4:
                    value.info = Info(value.info.shape, info.dtype)
            for inner in (inner for body in node.bodies.values() for inner in body.nodes):
                _give_types(inner)
    with suppress(UnknownShape):
        give_types(node)
