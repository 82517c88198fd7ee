"""Stages set by hand, with `bF.stage` or as layers per IPU, read into a Split and checked."""

from __future__ import annotations

import itertools
import re
from typing import Container, Mapping, NamedTuple, Sequence

from ipu.builder.ir import IPU_NUMBER, PIPELINE_STAGE, Model, Node
from ipu.compiler.plan import PlanError
from ipu.compiler.workload import running_order, static_nodes

_NUMBERED_SCOPE = re.compile(r"(.*?\.\d+)[./]")
_SCOPE_END = re.compile(r"(\.\d+(?=\.))|(?=/)")  # a module path has dots: layer1.0.downsample/Conv


class Split(NamedTuple):
    """The nodes of each stage in running order, and the IPU of each stage."""

    stages: Sequence[Sequence[Node]]
    ipus: Sequence[int]

    @property
    def nodes(self) -> list[Node]:
        return [node for stage in self.stages for node in stage]


def stage_of(node: Node) -> int | None:
    """As in PopART, a node with only an IPU is in the stage of that number."""
    return node.attrs.get(PIPELINE_STAGE, node.attrs.get(IPU_NUMBER))


def check_numbering(model: Model) -> None:
    """Refuse a gap in the stages of a whole graph. One that pruning leaves is closed instead."""
    used = {node.attrs[PIPELINE_STAGE] for node in model.nodes if PIPELINE_STAGE in node.attrs}
    missing = next((stage for stage in range(len(used)) if stage not in used), None)
    if missing is not None:
        raise PlanError(f"Stage {missing} has no ops. Stages count from 0 without a gap, and these are {sorted(used)}.")


def split_by_marks(model: Model) -> Split:
    """A node without a stage joins the latest stage that it reads from, or else the earliest that reads it."""
    nodes, static = running_order(model), static_nodes(model)
    stages: dict[Node, int] = {}
    ipus: dict[int, int] = {}
    makers: dict[str, Node] = {}
    for node in nodes:
        sources = [makers[name] for name in node.inputs if name in makers]
        latest = max(sources, key=stages.__getitem__, default=None)
        stage = stage_of(node)
        if stage is not None:
            if latest and stages[latest] > stage:
                raise PlanError(
                    f"{node} is in stage {stage} and reads {latest}, of the later stage {stages[latest]}. Data only "
                    "moves forward; to return to an IPU, open a new stage on it with bF.stage(index, ipu=...)."
                )
            ipu = node.attrs.get(IPU_NUMBER, stage)
            if ipus.setdefault(stage, ipu) != ipu:
                raise PlanError(f"Stage {stage} is on IPU {ipus[stage]}, but {node} puts it on IPU {ipu} as well.")
        elif latest:
            stage = stages[latest]
        if stage is not None:
            stages[node] = stage
            makers.update(dict.fromkeys(filter(None, node.outputs), node))
    first, last = min(ipus), max(ipus)
    wanted: dict[str, int] = {}
    for node in reversed(nodes):
        readers = [wanted[name] for name in node.outputs if name in wanted]
        stage = stages.setdefault(node, min(readers, default=last if node in static else first))
        for name in filter(None, node.inputs):
            wanted[name] = min(wanted.get(name, stage), stage)
    return _gather(sorted(nodes, key=stages.__getitem__), stages, ipus)


def split_by_layers(model: Model, layers: Sequence[str], counts: Sequence[int]) -> Split:
    """What precedes the first layer goes on the first IPU, and what follows the last on the last."""
    if not layers:
        raise PlanError("layers_per_ipu: the model has no layers. Build each in a `with bF.layer(name):` block.")
    if sum(counts) != len(layers):
        placed = f"{sum(counts)} of {len(layers)} layers are placed"
        raise PlanError(f"layers_per_ipu={list(counts)}: {placed}. The layers run from {layers[0]} to {layers[-1]}.")
    if 0 in counts[1:-1]:
        raise PlanError(f"layers_per_ipu={list(counts)} leaves IPU {list(counts).index(0, 1)} with nothing to run.")
    homes = dict(zip(layers, (ipu for ipu, count in enumerate(counts) for _ in range(count))))
    nodes, static = running_order(model), static_nodes(model)
    working = [node for node in nodes if node not in static]
    owners = [layer_of(node.name, homes) for node in working]
    end = max((index for index, layer in enumerate(owners) if layer == layers[-1]), default=len(working))
    stages, stage = {}, 0
    for index, (node, layer) in enumerate(zip(working, owners)):
        if layer and homes[layer] < stage:
            raise PlanError(f"layers_per_ipu: {node} belongs on IPU {homes[layer]}, but runs after IPU {stage} began.")
        stages[node] = stage = homes[layer] if layer else len(counts) - 1 if index > end else stage
    for node in reversed(nodes):  # a static node goes with the one after it
        stage = stages.setdefault(node, stage)
    return _gather(nodes, stages, {stage: stage for stage in range(len(counts))})


def layer_of(name: str, layers: Container[str]) -> str | None:
    """The outermost of a node's scopes that is a layer."""
    scopes = (name[: match.end()] for match in _SCOPE_END.finditer(name))
    return next((scope for scope in scopes if scope in layers), None)


def find_layers(marked: Sequence[str], model: Model) -> list[str]:
    """The outermost `bF.layer` blocks or, without any, the numbered scopes that exporters write: /encoder/layer.3."""
    if marked:
        names = dict.fromkeys(marked)
        return [name for name in names if layer_of(name, names) is None]
    static = static_nodes(model)
    matches = (_NUMBERED_SCOPE.match(node.name) for node in model.nodes if node not in static)
    return list(dict.fromkeys(match[1] for match in matches if match))


def _gather(nodes: Sequence[Node], stages: Mapping[Node, int], ipus: Mapping[int, int]) -> Split:
    """Neighbouring stages on one IPU become one, as in PopART."""
    groups = [(ipu, list(group)) for ipu, group in itertools.groupby(nodes, lambda node: ipus[stages[node]])]
    return Split([group for _, group in groups], [ipu for ipu, _ in groups])
