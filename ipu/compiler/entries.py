"""From a bF graph and what is wanted of it to a Module with those entry points."""

from __future__ import annotations

import warnings
from typing import Any, Mapping, Sequence

from ipu.builder.graph import Graph
from ipu.builder.ops.creation import Operation
from ipu.builder.tensor import Tensor
from ipu.compiler.bundle.subgraph import Signature
from ipu.compiler.planning.plan import size
from ipu.compiler.planning.stages import check_numbering
from ipu.errors import CompileError
from ipu.ir import graph as ir
from ipu.ir.extents import Extents
from ipu.nested import leaves, map_leaves

LARGE_STREAM_BYTES = 2**27
_TOKEN_ELEMENTS = 256  # the most of a value that is fetched only so that something is


def offered_by(graph: Graph, fetches: Any, trains: bool) -> dict[str, tuple[Any, Any]]:
    """The fetches and feeds of each entry point, with "default" first."""
    offered = dict(graph.subgraphs)
    if fetches is not None or (trains and not offered):
        offered["default"] = ({} if fetches is None else fetches, None)
    elif not offered and graph.module.graph.outputs:  # marked with the builder's addOutputTensor
        offered["default"] = ({name: name for name in graph.model.outputs}, None)
    if not offered:
        raise CompileError("There is nothing to compute. Give the tensors to fetch, or call graph.add_subgraph.")
    return dict(sorted(offered.items(), key=lambda item: item[0] != "default"))


def extract(
    graph: Graph, offered: Mapping[str, tuple[Any, Any]], keep: Sequence[str] = ()
) -> tuple[ir.Module, dict[str, Signature]]:
    """A copy of what each entry point needs, with the tensors in `keep`. It shares only weights with the graph."""
    check_numbering(graph.module.graph)
    twins, module, signatures = ir.Twins(), ir.Module({}), {}
    for name, (fetches, feeds) in offered.items():
        extents = _extents(graph, fetches)
        entry, (fetched, _) = _entry(graph, (fetches, [extents.report] if extents else []), keep, twins)
        module.entries[name] = entry
        for value in (value for node in entry.walk() for value in node.outputs if value.info is ir.UNKNOWN and value):
            graph.builder.typed(value)  # raises with the reason
        signatures[name] = Signature(fetched, _feeds(graph, feeds, entry), extents)
    module.variables = [twins[value] for value in graph.module.variables if value in twins]
    return module, signatures


def _extents(graph: Graph, fetches: Any) -> Extents | None:
    """Those of a bounded import, for the outputs that are fetched."""
    if graph.imported.extents is None:
        return None
    fetched = [find(graph, x) for _, x in leaves(fetches) if not isinstance(x, Operation)]
    for node in graph.module.graph.needed(fetched):
        for name in (value.name for value in node.reads if value.name in graph.imported.extents.lengths):
            raise CompileError(
                f"{node.label!r} computes on {name!r}, whose shape depends on the data, so it would take padding for "
                "values. Put that step into the model before it is imported."
            )
    return graph.imported.extents.renamed({x: x for x in (graph.imported.extents.report, *(x.name for x in fetched))})


def find(graph: Graph, tensor: Any) -> ir.Value:
    name = tensor.name if isinstance(tensor, Tensor) else tensor
    if not isinstance(name, str):
        raise CompileError(f"Fetches and feeds are tensors, and one is a {type(tensor).__name__}.")
    # A copy of a graph shares its tensors' Info objects, which tells it from a stranger with the same names.
    if isinstance(tensor, Tensor) and (graph.builder.lookup(name) or ir.Value("")).info is not tensor.info:
        raise CompileError(f"The tensor {name!r} belongs to another graph.")
    value = graph.builder.typed(name)
    graph.builder.check_visible([value])
    return value


def _entry(graph: Graph, fetches: Any, keep: Sequence[str], twins: ir.Twins) -> tuple[ir.Graph, Any]:
    whole, effects = graph.module.graph, [find(graph, name) for name in keep]
    anchors: dict[ir.Value, None] = {}

    def anchor(fetch: Any) -> ir.Value | None:
        if isinstance(fetch, Operation):
            effects.extend(find(graph, tensor) for tensor in fetch.tensors)
            return None
        value = find(graph, fetch)
        anchors[value] = None
        return value

    fetched = map_leaves(anchor, fetches)
    is_token = bool(effects and not anchors)
    if is_token:  # PopART refuses a model without an anchor
        anchors[_token(whole, effects)] = None
    nodes = whole.needed((*anchors, *effects))
    if whole.effects:
        reached = {value.name for value in (*anchors, *effects, *(value for node in nodes for value in node.reads))}
        effects += () if reached.isdisjoint(graph.imported.outputs.values()) else whole.effects
        nodes = whole.needed((*anchors, *effects))
    read = {*anchors, *effects, *(value for node in nodes for value in node.reads)}
    entry = ir.Graph("main", filter(read.__contains__, whole.inputs), nodes, anchors, effects).copy(twins)
    for index, value in enumerate(entry.outputs):
        if value.producer is None:
            name = f"{value.name}/fetched"
            while graph.builder.lookup(name):
                name += "_"
            entry.outputs[index] = ir.Value(name, value.info)
            entry.nodes.append(ir.Node("Identity", [value], [entry.outputs[index]], name=name))
    if is_token and entry.outputs[0].info.size > _TOKEN_ELEMENTS:
        _fetch_one_element(entry)
    for body in (body for node in entry.walk() for body in node.bodies.values()):  # the builder's own may be untidy
        body.prune()
        body.own_outputs({})
    names = {value: output.name for value, output in zip(anchors, entry.outputs)}
    return entry, map_leaves(names.get, fetched)


def _token(whole: ir.Graph, effects: Sequence[ir.Value]) -> ir.Value:
    """Something small, since an anchor is streamed to the host in every step, even while another entry point runs."""
    least = min(effects, key=lambda value: value.info.nbytes)
    if least.info.size <= _TOKEN_ELEMENTS:
        return least
    read = {value for node in whole.needed(effects) for value in node.reads}
    return min((least, *(x for x in whole.inputs if x in read and x.info.size)), key=lambda value: value.info.nbytes)


def _fetch_one_element(entry: ir.Graph) -> None:
    (whole,) = entry.outputs
    producer: Any = whole.producer
    end, settings = entry.nodes.index(producer) + 1, producer.settings
    entry.nodes, later = entry.nodes[:end], entry.nodes[end:]  # so that the whole need not reach a later stage
    with Graph(ir.Module({"": entry})) as scope, scope.builder.nameScope(whole.name), scope.builder.settings(settings):
        entry.outputs = [Tensor(whole)[(slice(1),) * len(whole.info.shape)].ir]
    entry.nodes, entry.constants = [*entry.nodes, *later], []


def _feeds(graph: Graph, feeds: Any, entry: ir.Graph) -> Any:
    if feeds is None:
        return map_leaves(str, {value.name: value.name for value in entry.inputs})
    fed, inputs = map_leaves(lambda tensor: find(graph, tensor).name, feeds), set(graph.model.inputs)
    for path, name in leaves(fed):
        if name not in inputs:
            raise CompileError(f"The feed {path!r} is {name!r}, which is not a placeholder.")
    return fed


def warn_of_large_streams(graph: ir.Graph) -> None:
    for value in (*graph.inputs, *graph.outputs):
        if value.info.nbytes >= LARGE_STREAM_BYTES:
            warnings.warn(
                f"{value.name!r} ({value.info}) streams {value.info.nbytes:,} bytes ({size(value.info.nbytes)}) "
                "between host and IPU for each micro-batch, and Poplar may fail to compile a stream this large. Try a "
                "smaller micro-batch, or reduce the tensor on the IPU.",
                stacklevel=4,
            )
