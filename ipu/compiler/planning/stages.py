"""Stages set by hand, with `bF.stage` or as layers per IPU, read into a Split and checked."""

from __future__ import annotations

import itertools
import re
from typing import Container, Mapping, NamedTuple, Sequence, TypeVar

from ipu.compiler.planning.execution import ENTRY
from ipu.compiler.planning.order import running_order, static_nodes
from ipu.compiler.planning.plan import PlanError
from ipu.ir.graph import IPU_NUMBER, PIPELINE_STAGE, Graph, Node, Value

_NUMBERED_SCOPE = re.compile(r"(.*?\.\d+)[./]")
_SCOPE_END = re.compile(r"(\.\d+(?=\.))|(?=/)")  # a module path has dots: layer1.0.downsample/Conv
Home = TypeVar("Home", int, "tuple[int, int]")


class Split(NamedTuple):
    """The nodes of each stage in running order, and the IPU of each stage."""

    stages: Sequence[Sequence[Node]]
    ipus: Sequence[int]


def stage_of(node: Node) -> int | None:
    """As in PopART, a node with only an IPU is in the stage of that number."""
    return node.attrs.get(PIPELINE_STAGE, node.attrs.get(IPU_NUMBER))


def marked_split(graph: Graph) -> Split:
    """The stages of a graph whose nodes are marked and in order. Without marks it is one stage."""
    runs = [list(nodes) for _, nodes in itertools.groupby(graph.nodes, stage_of)]
    return Split(runs, [nodes[0].attrs.get(IPU_NUMBER, 0) for nodes in runs])


def check_numbering(graph: Graph) -> None:
    """Refuse a gap in the stages of a whole graph. One that pruning leaves is closed instead."""
    used = {node.attrs[PIPELINE_STAGE] for node in graph.walk() if PIPELINE_STAGE in node.attrs}
    missing = next((stage for stage in range(len(used)) if stage not in used), None)
    if missing is not None:
        raise PlanError(f"Stage {missing} has no ops. Stages count from 0 without a gap, and these are {sorted(used)}.")


def spread(
    nodes: Sequence[Node], given: Mapping[Node, Home], first: Home, last: Container[Node] = ()
) -> dict[Node, Home]:
    """A home for every node. One that is not `given` any joins the latest that it reads, or else the earliest that
    reads it. Failing both it gets `first`, or the latest of all if it is among `last`.
    """
    homes: dict[Node, Home] = {}
    for node in nodes:
        sources = [homes[value.producer] for value in node.reads if value.producer in homes]
        if node in given or sources:
            homes[node] = given[node] if node in given else max(sources)
    wanted: dict[Value, Home] = {}
    latest = max(homes.values(), default=first)
    for node in reversed(nodes):
        readers = [wanted[value] for value in node.outputs if value in wanted]
        home = homes.setdefault(node, min(readers, default=latest if node in last else first))
        for value in node.reads:
            wanted[value] = min(wanted.get(value, home), home)
    return homes


def places_within(node: Node) -> dict[int, int]:
    """The IPU of each stage that the node, or one nested in it, is marked with."""
    marked = ((stage_of(each), each) for each in node.walk())
    return {stage: each.attrs.get(IPU_NUMBER, stage) for stage, each in marked if stage is not None}


def _following(nodes: Sequence[Node], marked: Mapping[Node, int]) -> dict[Node, int]:
    """An entry point without stages of its own runs where the others keep its variables."""
    staged = {node.attrs.get(ENTRY) for node in marked}
    placed = spread([node for node in nodes if node.attrs.get(ENTRY) in staged], marked, min(marked.values()))
    homes = {value: stage for node, stage in placed.items() for value in node.reads if value.is_variable}
    stages = {}
    for node in nodes:
        if node.attrs.get(ENTRY) not in staged and not homes.keys().isdisjoint(node.reads):
            stages[node] = max(homes.get(value, 0) for value in node.reads)
            homes.update(dict.fromkeys(node.outputs, stages[node]))
    return stages


def split_by_marks(graph: Graph) -> Split:
    static = static_nodes(graph)
    nodes, marked, ipus = running_order(graph, static), {}, {}  # type: ignore[var-annotated]
    for node in nodes:
        places = places_within(node)
        if len(places) > 1:
            raise PlanError(
                f"{node} holds ops of the stages {sorted(places)}. It runs on one IPU, so give it one stage."
            )
        for stage, ipu in places.items():
            marked[node] = stage
            if ipus.setdefault(stage, ipu) != ipu:
                raise PlanError(f"Stage {stage} is on IPU {ipus[stage]}, but {node} puts it on IPU {ipu} as well.")
    stages = spread(nodes, {**_following(nodes, marked), **marked}, min(ipus), static)
    for node in marked:
        for source in (value.producer for value in node.reads if value.producer):
            if stages[source] > stages[node]:
                raise PlanError(
                    f"{node} is in stage {stages[node]} and reads {source}, of the later stage {stages[source]}. Data "
                    "only moves forward; to return to an IPU, open a new stage on it with bF.stage(index, ipu=...)."
                )
    return _gather(sorted(nodes, key=stages.__getitem__), stages, ipus)


def split_by_layers(
    graph: Graph, layers: Sequence[str], counts: Sequence[int], trained: Container[Value] = ()
) -> Split:
    """What precedes the first layer goes on the first IPU, and what follows the last on the last.

    If the two share a weight that is `trained`, the second is a further stage on the first IPU.
    """
    if not layers:
        raise PlanError("layers_per_ipu: the model has no layers. Build each in a `with bF.layer(name):` block.")
    if sum(counts) != len(layers):
        placed = f"{sum(counts)} of {len(layers)} layers are placed"
        raise PlanError(f"layers_per_ipu={list(counts)}: {placed}. The layers run from {layers[0]} to {layers[-1]}.")
    if 0 in counts[1:-1]:
        raise PlanError(f"layers_per_ipu={list(counts)} leaves IPU {list(counts).index(0, 1)} with nothing to run.")
    homes = dict(zip(layers, (ipu for ipu, count in enumerate(counts) for _ in range(count))))
    static = static_nodes(graph)
    nodes = running_order(graph, static)
    ipus, stages = {**{stage: stage for stage in range(len(counts))}, len(counts): 0}, {}
    entries = [[node for node in nodes if node.attrs.get(ENTRY) == x] for x in {x.attrs.get(ENTRY) for x in nodes}]
    layered = [own for own in entries if any(layer_of(node.name, homes) for node in own)]
    for own in layered or entries:
        stages.update(_by_layer(own, static, homes, len(counts), trained))
    if len(stages) < len(nodes):
        stages = spread(nodes, {**_following(nodes, stages), **stages}, min(stages.values()), static)
    return _gather(sorted(nodes, key=stages.__getitem__), stages, ipus)


def _by_layer(
    nodes: list[Node], static: Container[Node], homes: Mapping[str, int], count: int, trained: Container[Value]
) -> dict[Node, int]:
    """The stage of each node of one entry point."""
    working, last = [node for node in nodes if node not in static], list(homes)[-1]
    owners = [layer_of(node.name, homes) for node in working]
    end = max((index for index, layer in enumerate(owners) if layer == last), default=len(working))
    stages, stage = {}, 0
    for index, (node, layer) in enumerate(zip(working, owners)):
        if layer and homes[layer] < stage:
            raise PlanError(f"layers_per_ipu: {node} belongs on IPU {homes[layer]}, but runs after IPU {stage} began.")
        stages[node] = stage = homes[layer] if layer else count - 1 if index > end else stage
    for node in reversed(nodes):  # a static node goes with the one after it
        stage = stages.setdefault(node, stage)
    tail = nodes[nodes.index(working[end]) + 1 :] if end < len(working) else []
    first = {value for node in nodes if not stages[node] for value in node.reads if value in trained}
    if any(value in first for node in tail for value in node.reads):
        stages.update(dict.fromkeys(tail, count))
    return stages


def layer_ends(nodes: Sequence[Node], static: Container[Node], layers: Sequence[str]) -> dict[int, int]:
    """The positions at which `split_by_layers` can cut, each with the number of layers before it."""
    numbers, ends, reached, after, last = {name: n for n, name in enumerate(layers)}, {}, -1, 0, 0
    for index, node in enumerate(nodes if layers else ()):
        if node not in static:
            if (layer := layer_of(node.name, numbers)) is not None:
                if numbers[layer] < reached:
                    return {}
                ends.update({after: numbers[layer]} if numbers[layer] > reached else {})
                reached, last = numbers[layer], index + 1
            after = index + 1
    ends.update({last: len(layers)} if reached == len(layers) - 1 else {})
    return {place: number for place, number in ends.items() if place}


def layer_of(name: str, layers: Container[str]) -> str | None:
    """The outermost of a node's scopes that is a layer."""
    scopes = (name[: match.end()] for match in _SCOPE_END.finditer(name))
    return next((scope for scope in scopes if scope in layers), None)


def find_layers(marked: Sequence[str], graph: Graph) -> list[str]:
    """The outermost `bF.layer` blocks or, without any, the numbered scopes that exporters write: /encoder/layer.3."""
    if marked:
        names = dict.fromkeys(marked)
        return [name for name in names if layer_of(name, names) is None]
    static = static_nodes(graph)
    matches = (_NUMBERED_SCOPE.match(node.name) for node in graph.nodes if node not in static)
    return list(dict.fromkeys(match[1] for match in matches if match))


def _gather(nodes: Sequence[Node], stages: Mapping[Node, int], ipus: Mapping[int, int]) -> Split:
    """Neighbouring stages on one IPU become one, as in PopART."""
    groups = [(ipu, list(group)) for ipu, group in itertools.groupby(nodes, lambda node: ipus[stages[node]])]
    return Split([group for _, group in groups], [ipu for ipu, _ in groups])
