"""A whole model: its inputs, the walk over its nodes, and its outputs."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np
import onnx

from ipu import builder as bF
from ipu.builder.graph import Imported
from ipu.compiler.importer.bounded import Bounds, Padded, Sizes
from ipu.compiler.importer.inputs import InputShapes, Shapes, constant_inputs, fed_inputs
from ipu.compiler.importer.problems import Problem, UnsupportedModel, grouped
from ipu.compiler.importer.reading import Original, Source, SourceNode, all_nodes, opset_of, read_model
from ipu.compiler.importer.scope import Ledger, Scope, TooLarge
from ipu.compiler.importer.values import Known, Missing, Value, output_tensor
from ipu.compiler.importer.walk import Walk
from ipu.errors import CompileError, DataError
from ipu.ir import graph as ir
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


class Outside(NamedTuple):
    """What a model that an exporter made for us leaves to its module.

    Attributes:
        reads: for some of its names, what gives the value.
        writes: for some of its outputs, what assigns it to a variable.
        assumed: for some of its outputs, what to say if it is true. Each tells that Python read another size
            from the example.
    """

    reads: Mapping[str, Callable[[], Value]] = {}
    writes: Mapping[str, Callable[[bF.Tensor], bF.Tensor]] = {}
    training: bool = False
    assumed: Mapping[str, str] = {}


NOTHING_OUTSIDE = Outside()


def import_onnx(
    source: Source,
    shapes: Shapes | None = None,
    *,
    constants: Mapping[str, Any] | None = None,
    bounded: bool = False,
    bounds: Mapping[str, int] | None = None,
) -> bF.Graph:
    """Lower an ONNX file or ModelProto to the ops that PopART has.

    The graph's "default" subgraph has the model's inputs and outputs under their own names. `shapes` fixes the
    open sizes of inputs, and `constants` the values of some, which are then not fed. If the model cannot be
    lowered, one error lists every reason. `bounded` and `bounds` are as for `ipu.compile`.
    """
    return lower(read_model(source), shapes, constants, bounds=bounds_of(bounded, bounds)).require()


def bounds_of(bounded: bool, bounds: Mapping[str, int] | None) -> Mapping[str, int] | None:
    """The two options as one, which is None unless shapes may depend on the data."""
    return bounds or ({} if bounded else None)


def lower(
    original: Original,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    *,
    outside: Outside = NOTHING_OUTSIDE,
    bounds: Mapping[str, int] | None = None,
) -> Lowered:
    """Import a model, collecting its problems instead of raising."""
    fixed = constant_inputs(original.proto.graph, constants or {})
    shapes = {**(shapes or {}), **{name: array.shape for name, array in fixed.items()}}

    def attempt(keeps_loops: bool) -> tuple[Lowered, Ledger]:
        ledger = Ledger(keeps_loops, outside.training, None if bounds is None else Bounds(bounds))
        lowered = _lower(original, shapes, fixed, outside, ledger)
        if bounds is not None and ledger.bounds.can_tighten:
            ledger = Ledger(keeps_loops, outside.training, Bounds(bounds, ledger.bounds))
            lowered = _lower(original, shapes, fixed, outside, ledger)
        return lowered, ledger

    try:
        lowered, ledger = attempt(keeps_loops=True)
    except TooLarge as error:
        raise CompileError(f"{original.name} is too large to import: {error}.") from None
    if lowered.problems and ledger.kept_loops:  # a later node may need a result of the loop now, as a shape
        with suppress(TooLarge):
            return min(attempt(keeps_loops=False)[0], lowered, key=lambda x: len(x.problems))
    return lowered


def _lower(
    original: Original, shapes: Shapes, fixed: Mapping[str, np.ndarray], outside: Outside, ledger: Ledger
) -> Lowered:
    model, source, weights = original
    walk = Walk(model, ledger)
    scope = Scope(ledger, walk.run, opset_of(model.opset_import))
    names = [value.name for value in model.graph.output]
    with bF.Graph() as graph:
        try:
            scope.load(model.graph, weights)
            feeds = _add_inputs(model.graph, shapes, fixed, scope)
            scope.values.update((name, read()) for name, read in outside.reads.items())
            _add_state(model, scope)
            values = walk.run(model.graph.node, names, scope)
        except DataError as error:
            raise DataError(f"{source} is not a valid ONNX model: {error}.") from None
        for node in model.graph.node:
            if node.op_type == "CopyVarUpdate" and node.output[0] not in scope.values:
                reason, remedy = "no output depends on it, so the update would be lost", "Make its result an output."
                ledger.problems.append(Problem(node.op_type, reason, remedy, (node.name or node.output[0],)))
        fetches, updates = {}, []
        for name, value in zip(names, values):
            if not (isinstance(value, Missing) or name in outside.assumed):
                with ledger.noting("Output", name):
                    if name in outside.writes:
                        updates.append(outside.writes[name](output_tensor(value)))
                    else:
                        is_open = isinstance(value, (Padded, Sizes))
                        fetches[name] = ledger.bounds.report.output(value) if is_open else output_tensor(value)
        if ledger.bounds:
            ledger.bounds.report.close([(outside.assumed[k], x) for k, x in zip(names, values) if k in outside.assumed])
    return finished(source, graph, fetches, feeds, ledger, updates, walk.tensors)


def finished(
    source: str,
    built: bF.Graph,
    fetches: dict[str, bF.Tensor],
    feeds: dict[str, bF.Tensor],
    ledger: Ledger,
    updates: Sequence[bF.Tensor],
    tensors: Mapping[str, tuple[bF.Tensor, SourceNode]] | None = None,
) -> Lowered:
    """The import, with its "default" subgraph. `updates` are made whenever an output is computed."""
    built.module.graph.effects = [x.ir for x in updates]
    report = ledger.bounds and ledger.bounds.report.tensor
    live = _tidy(built.module, fetches if report is None else {**fetches, "bounded/report": report}, feeds, ledger)
    graph = bF.Graph(built.module)  # which knows the new names
    graph.frozen = built.frozen & {value.name for value in graph.module.variables}

    def moved(x: bF.Tensor) -> bF.Tensor:
        return bF.Tensor(x.ir, graph)

    graph.add_subgraph("default", *({name: moved(x) for name, x in group.items()} for group in (fetches, feeds)))
    graph.imported = Imported({name: x.ir.name for name, x in fetches.items()})
    if ledger.bounds and not ledger.problems:
        ledger.problems += ledger.bounds.problems(ledger.bounds.sites(live))
    if report is not None:
        extents = ledger.bounds.report.extents(ledger.bounds.sites(live))
        untrainable = CompileError(f"{source} has shapes that depend on the data, so it cannot be trained.")
        graph.imported = graph.imported._replace(extents=extents, in_training=untrainable)
    kept = {name: (moved(x), node) for name, (x, node) in (tensors or {}).items() if x.ir in live}
    return Lowered(source, graph, grouped(ledger.problems), grouped(ledger.notes), ledger.unchecked, kept)


def _add_inputs(
    graph: onnx.GraphProto, shapes: Shapes, constants: Mapping[str, np.ndarray], scope: Scope
) -> dict[str, bF.Tensor]:
    inputs = fed_inputs(graph)
    fixed, feeds = InputShapes(inputs, shapes), {}
    scope.values.update((name, Known(array, name)) for name, array in constants.items())
    for value in (value for value in inputs if value.name not in constants):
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


def _tidy(module: ir.Module, fetches: dict[str, bF.Tensor], feeds: dict[str, bF.Tensor], ledger: Ledger) -> set[Any]:
    """Drop what no output needs, such as tensors that served only for their shapes. Returns the values left.

    Computed outputs get their own names, for whoever reads the ONNX.
    """
    graph = module.graph
    graph.outputs = [x.ir for x in fetches.values()]
    module.prune(keep={x.ir for x in feeds.values()})
    _update_early(graph)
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


def _update_early(graph: ir.Graph) -> None:
    """Put each update just after what it needs and the variable's readers, since no cut may fall between them."""
    updates = set(graph.nodes).difference(graph.needed(graph.outputs)) if graph.effects else set()
    places: dict[ir.Value, int] = {}
    positions = {}
    for index, node in enumerate(graph.nodes):
        if node not in updates:
            places.update(dict.fromkeys((*node.outputs, *(x for x in node.reads if x.is_variable)), index))
            positions[node] = index
    for node in graph.nodes:
        if node in updates:
            positions[node] = max((places[x] for x in node.reads if x in places), default=0)
            places.update(dict.fromkeys((*node.outputs, *(x for x in node.reads if x.is_variable)), positions[node]))
    graph.nodes.sort(key=lambda node: (positions[node], node in updates))
