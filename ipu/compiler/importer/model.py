"""A whole model: its inputs, the walk over its nodes, and its outputs."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ipu import builder as bF
from ipu.builder.tensor import emit, parameter
from ipu.compiler.importer.inputs import InputShapes, Shapes, fed_inputs
from ipu.compiler.importer.problems import Problem, Refusal, UnsupportedModel, grouped
from ipu.compiler.importer.reading import Original, Source, SourceNode, all_nodes, opset_of, read_model
from ipu.compiler.importer.scope import Ledger, Scope, TooLarge
from ipu.compiler.importer.values import Known, Missing, Value, tensor_of
from ipu.compiler.importer.walk import Walk
from ipu.errors import CompileError, DataError
from ipu.ir.graph import Module
from ipu.ir.record import operands


@dataclass
class Lowered:
    """The outcome of an import. `graph` is usable only if there are no problems."""

    source: str
    graph: bF.Graph
    problems: list[Problem]
    notes: list[Problem]
    unchecked: int  # nodes that a problem before them hid from the checks
    tensors: dict[str, tuple[bF.Tensor, SourceNode]]  # the original's tensors that the graph computes, in running order

    def require(self) -> bF.Graph:
        if self.problems:
            raise UnsupportedModel(self.source, self.problems)
        return self.graph


def import_onnx(source: Source, shapes: Shapes | None = None) -> bF.Graph:
    """Lower an ONNX file or ModelProto to the ops that PopART has.

    The graph's "default" subgraph has the model's inputs and outputs under their own names. `shapes` fixes the
    open sizes of inputs. If the model cannot be lowered, one error lists every reason.
    """
    return lower(read_model(source), shapes).require()


def lower(original: Original, shapes: Shapes | None = None) -> Lowered:
    """Import a model, collecting its problems instead of raising."""
    ledger = Ledger(keeps_loops=True)
    try:
        lowered = _lower(original, shapes, ledger)
    except TooLarge as error:
        raise CompileError(f"{original.name} is too large to import: {error}.") from None
    if lowered.problems and ledger.kept_loops:  # a later node may need a result of the loop now, as a shape
        with suppress(TooLarge):
            return min(_lower(original, shapes, Ledger(keeps_loops=False)), lowered, key=lambda x: len(x.problems))
    return lowered


def _lower(original: Original, shapes: Shapes | None, ledger: Ledger) -> Lowered:
    model, source, weights = original
    walk = Walk(model, ledger)
    scope = Scope(ledger, walk.run, opset_of(model.opset_import))
    names = [value.name for value in model.graph.output]
    with bF.Graph() as graph:
        try:
            scope.load(model.graph, weights)
            feeds = _add_inputs(model.graph, shapes or {}, scope)
            _add_state(model, scope)
            values = walk.run(model.graph.node, names, scope)
        except DataError as error:
            raise DataError(f"{source} is not a valid ONNX model: {error}.") from None
        for node in model.graph.node:
            if node.op_type == "CopyVarUpdate" and node.output[0] not in scope.values:
                reason, remedy = "no output depends on it, so the update would be lost", "Make its result an output."
                ledger.problems.append(Problem(node.op_type, reason, remedy, (node.name or node.output[0],)))
        fetches = {}
        for name, value in zip(names, values):
            if not isinstance(value, Missing):
                with ledger.noting("Output", name):
                    fetches[name] = _output(value)
    live = _finish(graph.module, fetches, feeds, ledger)
    graph = bF.Graph(graph.module)  # which knows the new names

    def moved(x: bF.Tensor) -> bF.Tensor:
        return bF.Tensor(x.ir, graph)

    graph.add_subgraph("default", *({name: moved(x) for name, x in group.items()} for group in (fetches, feeds)))
    kept = {name: (moved(x), node) for name, (x, node) in walk.tensors.items() if x.ir in live}
    return Lowered(source, graph, grouped(ledger.problems), grouped(ledger.notes), ledger.unchecked, kept)


def _add_inputs(graph: onnx.GraphProto, shapes: Shapes, scope: Scope) -> dict[str, bF.Tensor]:
    inputs = fed_inputs(graph)
    fixed, feeds = InputShapes(inputs, shapes), {}
    for value in inputs:
        scope.values[value.name] = Missing()
        with scope.ledger.noting("Input", value.name):
            shape, dtype = fixed.info(value)
            feeds[value.name] = placeholder = bF.placeholder(dtype, shape, value.name)
            empty = Known(np.zeros(shape, dtype)) if 0 in shape else None
            scope.values[value.name] = empty or placeholder
    return feeds


def _add_state(model: onnx.ModelProto, scope: Scope) -> None:
    """A weight that the model overwrites as it runs must not be folded."""
    for node in all_nodes(model):
        value = scope.values.get(node.input[0]) if node.op_type == "CopyVarUpdate" else None
        if isinstance(value, Known):
            scope.values[value.name] = bF.variable(value.contents, value.name)


def _output(value: Value) -> bF.Tensor:
    if value is None or isinstance(value, list):
        raise Refusal("it is a sequence or an optional", "Export the model with plain tensors as outputs.")
    if isinstance(value, Known) and not value.size:  # PopART drops empty constants, but slices to nothing
        ones = bF.constant(np.ones((1,) * len(value.shape), value.dtype))
        whole = bF.broadcast_to(ones, [max(size, 1) for size in value.shape])
        return emit("Slice", whole, parameter([0] * whole.ndim), parameter(value.shape))
    return tensor_of(value)


def _finish(module: Module, fetches: dict[str, bF.Tensor], feeds: dict[str, bF.Tensor], ledger: Ledger) -> set[Any]:
    """Drop what no output needs, such as tensors that served only for their shapes. Returns the values left.

    Computed outputs get their own names, for whoever reads the ONNX.
    """
    graph = module.graph
    graph.outputs = [x.ir for x in fetches.values()]
    module.prune(keep={x.ir for x in feeds.values()})
    live = {*graph.values(), *module.variables}
    graph.constants, graph.outputs = graph.own_constants(), []
    for node in graph.walk():
        if not all(value.info.size for value in operands(node)):
            reason = "it computes on an empty tensor, which PopART drops from a graph"
            ledger.problems.append(Problem(node.op, reason, "Check the input shapes.", (node.name,)))
    taken = {value.name for value in live}
    for name, x in fetches.items():
        if x.ir.producer and name not in taken:
            x.ir.name = name
    return live
