"""A whole model: its inputs, the walk over its nodes, and its outputs."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import onnx

from ipu import builder as bF
from ipu.builder.ir import Model, Node
from ipu.builder.popart_ops import CONSTANT_INPUTS
from ipu.builder.tensor import emit, parameter
from ipu.compiler.importer.inputs import InputShapes, Shapes, fed_inputs
from ipu.compiler.importer.problems import Problem, Refusal, UnsupportedModel, grouped
from ipu.compiler.importer.reading import Source, name_of, opset_of, read_model
from ipu.compiler.importer.values import Known, Missing, Value, tensor_of
from ipu.compiler.importer.walk import Scope, TooLarge, Walk
from ipu.errors import CompileError, DataError


@dataclass
class Lowered:
    """The outcome of an import. `graph` is usable only if there are no problems."""

    source: str
    graph: bF.Graph
    problems: list[Problem]
    notes: list[Problem]
    unchecked: int  # nodes that a problem before them hid from the checks
    tensors: dict[str, tuple[bF.Tensor, Node]]  # the original's tensors that the graph computes, in running order

    def require(self) -> bF.Graph:
        if self.problems:
            raise UnsupportedModel(self.source, self.problems)
        return self.graph


def import_onnx(source: Source, shapes: Shapes | None = None) -> bF.Graph:
    """Lower an ONNX file or ModelProto to the ops that PopART has.

    The graph's "default" subgraph has the model's inputs and outputs under their own names. `shapes` fixes the
    open sizes of inputs. If the model cannot be lowered, one error lists every reason.
    """
    return lower(read_model(source), shapes, name_of(source)).require()


def lower(model: onnx.ModelProto, shapes: Shapes | None, source: str) -> Lowered:
    """Import a model from `read_model`, collecting its problems instead of raising."""
    walk = Walk(model)
    scope = Scope(walk, opset_of(model.opset_import))
    names = [value.name for value in model.graph.output]
    with bF.Graph() as graph:
        try:
            scope.load(model.graph)
            feeds = _add_inputs(model.graph, shapes or {}, scope)
            _add_state(model.graph, scope)
            values = walk.run(model.graph.node, names, scope)
        except DataError as error:
            raise DataError(f"{source} is not a valid ONNX model: {error}.") from None
        except TooLarge as error:
            raise CompileError(f"{source} is too large to import: {error}.") from None
        for node in model.graph.node:
            if node.op_type == "CopyVarUpdate" and node.output[0] not in scope.values:
                reason, remedy = "no output depends on it, so the update would be lost", "Make its result an output."
                walk.problems.append(Problem(node.op_type, reason, remedy, (node.name or node.output[0],)))
        fetches = {}
        for name, value in zip(names, values):
            if not isinstance(value, Missing):
                with walk.noting("Output", name):
                    fetches[name] = _output(value)
    pruned = _pruned(graph, fetches, feeds, walk)
    renamed = _name_outputs(pruned, fetches)
    graph = bF.Graph(pruned)

    def moved(x: bF.Tensor) -> bF.Tensor:
        return bF.Tensor(renamed.get(x.name, x.name), graph)

    graph.add_subgraph("default", *({name: moved(x) for name, x in group.items()} for group in (fetches, feeds)))
    kept = {k: (moved(x), node) for k, (x, node) in walk.tensors.items() if x.name in renamed or x.name in pruned.info}
    return Lowered(source, graph, grouped(walk.problems), grouped(walk.notes), walk.unchecked, kept)


def _add_inputs(graph: onnx.GraphProto, shapes: Shapes, scope: Scope) -> dict[str, bF.Tensor]:
    inputs = fed_inputs(graph)
    fixed, feeds = InputShapes(inputs, shapes), {}
    for value in inputs:
        scope.values[value.name] = Missing()
        with scope.walk.noting("Input", value.name):
            shape, dtype = fixed.info(value)
            feeds[value.name] = placeholder = bF.placeholder(dtype, shape, value.name)
            empty = Known(np.zeros(shape, dtype)) if 0 in shape else None
            scope.values[value.name] = empty or placeholder
    return feeds


def _add_state(graph: onnx.GraphProto, scope: Scope) -> None:
    """A weight that the model overwrites as it runs must not be folded."""
    for node in graph.node:
        value = scope.get(node.input[0]) if node.op_type == "CopyVarUpdate" else None
        if isinstance(value, Known):
            scope.values[value.name] = bF.variable(value.array, value.name)


def _output(value: Value) -> bF.Tensor:
    if value is None or isinstance(value, list):
        raise Refusal("it is a sequence or an optional", "Export the model with plain tensors as outputs.")
    if isinstance(value, Known) and not value.array.size:  # PopART drops empty constants, but slices to nothing
        ones = bF.constant(np.ones((1,) * len(value.shape), value.dtype))
        whole = bF.broadcast_to(ones, [max(size, 1) for size in value.shape])
        return emit("Slice", whole, parameter([0] * whole.ndim), parameter(value.shape))
    return tensor_of(value)


def _pruned(graph: bF.Graph, fetches: dict[str, bF.Tensor], feeds: dict[str, bF.Tensor], walk: Walk) -> Model:
    """The model without what no output needs, such as tensors that served only for their shapes."""
    model = graph.model.prune((x.name for x in fetches.values()), keep=(x.name for x in feeds.values()))
    model.outputs = []
    for node in model.nodes:
        data = (name for index, name in enumerate(node.inputs) if index not in CONSTANT_INPUTS.get(node.op, ()))
        if any(name and not model.info[name].size for name in data):
            reason = "it computes on an empty tensor, which PopART drops from a graph"
            walk.problems.append(Problem(node.op, reason, "Check the input shapes.", (node.name,)))
    return model


def _name_outputs(model: Model, fetches: dict[str, bF.Tensor]) -> dict[str, str]:
    """Give computed outputs their own names in `model` too, for whoever reads its ONNX. Returns old to new names."""
    computed = {name for node in model.nodes for name in node.outputs}
    new = {x.name: name for name, x in fetches.items() if x.name in computed and name not in model.info}
    for index, node in enumerate(model.nodes):
        if not new.keys().isdisjoint((*node.inputs, *node.outputs)):
            inputs, outputs = ([new.get(name, name) for name in names] for names in (node.inputs, node.outputs))
            model.nodes[index] = replace(node, inputs=inputs, outputs=outputs)
    model.info = {new.get(name, name): info for name, info in model.info.items()}
    return new
