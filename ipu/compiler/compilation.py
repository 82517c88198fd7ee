"""`ipu.compile`: from a graph, an ONNX model or a torch module to a Bundle."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np
import onnx

from ipu.builder.graph import Graph
from ipu.builder.ir import Model, Node
from ipu.builder.ops.creation import Operation
from ipu.builder.tensor import Tensor
from ipu.compiler import stages
from ipu.compiler.bundle import Bundle, Subgraph
from ipu.compiler.chips import DEFAULT_CHIP, Chip, find_chip
from ipu.compiler.placement import fresh_name, place, unplace
from ipu.compiler.plan import Plan, PlanError, size
from ipu.compiler.planner import choose_split, estimate_split
from ipu.compiler.precision import to_float16
from ipu.compiler.training import Training
from ipu.compiler.workload import running_order, tied_variables
from ipu.errors import CompileError
from ipu.nested import leaves, map_leaves

LARGE_STREAM_BYTES = 2**27


class _Draft(NamedTuple):
    """A subgraph that is pruned and not yet placed."""

    model: Model
    fetches: Any
    feeds: Any


@dataclass(frozen=True)
class _Target:
    ipus: int | str | None
    chip: Chip
    layers: Sequence[str]
    layers_per_ipu: Sequence[int] | None
    training: Training | None


def compile(
    source: Any,
    fetches: Any = None,
    *,
    shapes: Mapping[str, Sequence[int]] | None = None,
    ipus: int | str | None = None,
    precision: str = "float32",
    keep_float32: Sequence[str] = (),
    chip: str | Chip | None = None,
    layers_per_ipu: Sequence[int] | None = None,
    training: Training | None = None,
) -> Bundle:
    """Make a model ready for PopART, split over IPUs. The source is not changed, and its weights are not copied.

    Args:
        source: a Graph, an ONNX path or ModelProto, a torch module, or a Bundle to plan again.
        fetches: for a Graph, the nested tensors of its "default" subgraph; for a torch module, example inputs.
        shapes: the shape of each input that an ONNX model leaves open, or of a torch module's float32 inputs.
        ipus: how many IPUs to split over, or "auto" for the fewest that fit. A model that does not fit is refused.
            With None nothing is refused, and the model keeps the stages that it has.
        precision: "float16" converts the model, keeping its inputs and outputs as they are.
        keep_float32: nodes that the conversion leaves alone, each a name, a scope or a pattern with `*`.
        chip: "gc200", "bow" (the default) or "c600".
        layers_per_ipu: how many of the `bF.layer` blocks each IPU takes, instead of letting the planner choose.
        training: plan for the backward pass as well.
    """
    if precision not in ("float32", "float16"):
        raise CompileError(f"precision must be 'float32' or 'float16', not {precision!r}")
    if isinstance(source, (Bundle, Graph)) and shapes:
        raise CompileError(f"The shapes of a {type(source).__name__} are fixed; `shapes` is for ONNX models.")
    if isinstance(source, Bundle):
        if fetches is not None:
            raise CompileError("A bundle's fetches are fixed. Choose one of its subgraphs by name instead.")
        keep = ipus is None and layers_per_ipu is None
        drafts = {name: _reopen(subgraph, keep) for name, subgraph in source.subgraphs.items()}
        layers, chip, was = source.layers, chip or source.chip, source.precision
    else:
        graph = _as_graph(source, fetches, shapes)
        if training:
            training = replace(training, frozen={*training.frozen, *graph.frozen})
        drafts = _drafts(graph, fetches if graph is source else None, [training.loss] if training else [])
        layers, chip, was = stages.find_layers(graph.layers, graph.model), chip or DEFAULT_CHIP, "float32"
    target = _Target(ipus, find_chip(chip), layers, layers_per_ipu, training)
    _check_target(target)
    if precision == "float16" != was:
        halved = to_float16([draft.model for draft in drafts.values()], keep_float32, training)
        drafts = {name: draft._replace(model=model) for (name, draft), model in zip(drafts.items(), halved)}
    elif keep_float32:
        raise CompileError('keep_float32 applies while a float32 model is converted, with precision="float16".')
    subgraphs = {}
    for name, draft in drafts.items():
        _warn_of_large_streams(draft.model)
        subgraphs[name] = _place(draft, target)
        if isinstance(source, Bundle):
            subgraphs[name].by_hand &= source.subgraphs[name].by_hand
    hosted = {name: run for name, run in getattr(source, "host_subgraphs", {}).items() if name not in subgraphs}
    return Bundle(subgraphs, "float16" if was == "float16" else precision, target.chip.name.lower(), layers, hosted)


def _as_graph(source: Any, example_inputs: Any, shapes: Any) -> Graph:
    if isinstance(source, Graph):
        return source
    from ipu.compiler import importer

    if isinstance(source, (str, os.PathLike, onnx.ModelProto)):
        if example_inputs is not None:
            raise CompileError("An ONNX model's fetches are its outputs, so give none.")
        return importer.import_onnx(source, shapes)
    if hasattr(source, "state_dict"):
        if shapes and example_inputs is not None:
            raise CompileError("Give a torch module example inputs or `shapes`, not both.")
        if shapes:
            example_inputs = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        return importer.import_torch(source, example_inputs)
    raise CompileError(
        f"Cannot compile a {type(source).__name__}. Give a bF.Graph, an ONNX path or ModelProto, a torch module "
        "or a Bundle."
    )


def _check_target(target: _Target) -> None:
    ipus, counts, chip = target.ipus, target.layers_per_ipu, target.chip
    if ipus not in (None, "auto") and not (isinstance(ipus, Integral) and ipus >= 1):
        raise PlanError(f"ipus must be a positive number or 'auto', not {ipus!r}")
    if counts is not None and not (len(counts) and all(isinstance(n, Integral) and n >= 0 for n in counts)):
        raise PlanError(f"layers_per_ipu must list a number of layers for each IPU, not {counts!r}")
    if max(int(ipus) if isinstance(ipus, Integral) else 0, len(counts or ())) > chip.max_ipus:
        raise PlanError(f"One replica spans at most {chip.max_ipus} {chip.name} IPUs.")


def _reopen(subgraph: Subgraph, keep_stages: bool) -> _Draft:
    model = unplace(subgraph.model, subgraph.copies, keep_stages or subgraph.by_hand)
    return _Draft(model, subgraph.fetches, subgraph.feeds)


def _drafts(graph: Graph, fetches: Any, keep: Sequence[str]) -> dict[str, _Draft]:
    stages.check_numbering(graph.model)
    offered = dict(graph.subgraphs)
    if fetches is not None or (keep and not offered):
        offered["default"] = ({} if fetches is None else fetches, None)
    elif not offered and graph.model.outputs:  # marked with the builder's addOutputTensor
        offered["default"] = ({name: name for name in graph.model.outputs}, None)
    if not offered:
        raise CompileError("There is nothing to compute. Give the tensors to fetch, or call graph.add_subgraph.")
    names = sorted(offered, key=lambda name: name != "default")  # it is saved first, as model.onnx
    return {name: _draft(graph, *offered[name], keep) for name in names}


def _name(graph: Graph, tensor: Any) -> str:
    name = tensor.name if isinstance(tensor, Tensor) else tensor
    if not isinstance(name, str):
        raise CompileError(f"Fetches and feeds are tensors, and one is a {type(tensor).__name__}.")
    # A copy of a graph shares its tensors' Info objects, which tells it from a stranger with the same names.
    if isinstance(tensor, Tensor) and graph.model.info.get(name) is not tensor.info:
        raise CompileError(f"The tensor {name!r} belongs to another graph.")
    graph.builder.info(name)
    return name


def _draft(graph: Graph, fetches: Any, feeds: Any, keep: Sequence[str]) -> _Draft:
    whole = replace(graph.model, nodes=list(graph.model.nodes), info=dict(graph.model.info))
    effects = [_name(graph, name) for name in keep]
    anchors: dict[str, str] = {}

    def anchor(fetch: Any) -> str | None:
        if isinstance(fetch, Operation):
            effects.extend(_name(graph, tensor) for tensor in fetch.tensors)
            return None
        name = _name(graph, fetch)
        if name not in anchors:
            anchors[name] = name if graph.builder.producer(name) else fresh_name(f"{name}/fetched", whole.info)
            if anchors[name] != name:
                whole.nodes.append(Node("Identity", [name], [anchors[name]], name=anchors[name]))
                whole.info[anchors[name]] = whole.info[name]
        return anchors[name]

    fetched = map_leaves(anchor, fetches)
    if effects and not anchors:  # PopART refuses a model without an anchor
        anchor(min(effects, key=lambda name: whole.info[name].nbytes))
    model = whole.prune(anchors.values(), effects)
    for node in model.nodes:
        for name in filter(None, node.outputs):
            if name not in model.info:
                graph.builder.info(name)  # raises with the reason
    if feeds is None:
        return _Draft(model, fetched, map_leaves(str, {name: name for name in model.inputs}))
    fed = map_leaves(lambda tensor: _name(graph, tensor), feeds)
    for path, name in leaves(fed):
        if name not in whole.inputs:
            raise CompileError(f"The feed {path!r} is {name!r}, which is not a placeholder.")
    return _Draft(model, fetched, fed)


def _warn_of_large_streams(model: Model) -> None:
    for name in (*model.inputs, *model.outputs):
        info = model.info[name]
        if info.nbytes >= LARGE_STREAM_BYTES:
            warnings.warn(
                f"{name!r} ({info}) streams {info.nbytes:,} bytes ({size(info.nbytes)}) between host and IPU for each "
                "micro-batch, and Poplar may fail to compile a stream this large. Try a smaller micro-batch, or "
                "reduce the tensor on the IPU.",
                stacklevel=3,
            )


def _place(draft: _Draft, target: _Target) -> Subgraph:
    model, ipus, chip, training = draft.model, target.ipus, target.chip, target.training
    by_hand = any(stages.stage_of(node) is not None for node in model.nodes)
    plan: Plan | None = None
    if training and all(training.loss not in node.outputs for node in model.nodes):
        raise CompileError(f"No op of the model computes the loss {training.loss!r}.")
    if not model.nodes:
        split = stages.Split([], [])
    elif target.layers_per_ipu is not None:
        if by_hand:
            raise PlanError("The model has stages from bF.stage, so it cannot take layers_per_ipu as well.")
        split = stages.split_by_layers(model, target.layers, target.layers_per_ipu)
    elif by_hand:
        split = stages.split_by_marks(model)
    elif ipus is None:
        split = stages.Split([running_order(model)], [0])
    else:
        split, plan = choose_split(model, ipus, chip, training)
    if isinstance(ipus, Integral) and max(split.ipus, default=0) >= ipus:
        raise PlanError(f"The stages set by hand need {max(split.ipus) + 1} IPUs, but ipus={ipus}.")
    if training and len(split.stages) > 1 and all(training.loss not in node.outputs for node in split.stages[-1]):
        raise PlanError(f"The loss {training.loss!r} must be computed in the last stage, {len(split.stages) - 1}.")
    placed, copies = place(model, split, tied_variables(model, training))
    if plan is None and ipus is not None:
        plan = estimate_split(model, split, chip, training, check=True)
    return Subgraph(
        placed,
        draft.fetches,
        draft.feeds,
        copies,
        by_hand,
        lambda: plan or estimate_split(model, split, chip, training),
    )
