"""Putting the nodes in the order of their stages, each marked with its stage and IPU, or none if there is one."""

from __future__ import annotations

from numbers import Integral

from ipu.compiler.passes.target import Target
from ipu.compiler.planning import stages
from ipu.compiler.planning.order import running_order, static_nodes, tied_variables
from ipu.compiler.planning.plan import PlanError
from ipu.compiler.planning.planner import choose_split
from ipu.errors import CompileError
from ipu.ir.graph import IPU_NUMBER, PIPELINE_STAGE, Graph, Module


def assign_stages(module: Module, target: Target) -> Module:
    graph, training = module.graph, target.training
    loss = training and graph.find(training.loss)
    if training and not loss:
        raise CompileError(f"No op of the model computes the loss {training.loss!r}.")
    split = _split(graph, target)
    if isinstance(target.ipus, Integral) and max(split.ipus, default=0) >= target.ipus:
        raise PlanError(f"The stages set by hand need {max(split.ipus) + 1} IPUs, but ipus={target.ipus}.")
    if loss and loss.producer not in split.stages[-1]:
        raise PlanError(f"The loss {loss.name!r} must be computed in the last stage, {len(split.stages) - 1}.")
    for stage, (nodes, ipu) in enumerate(zip(split.stages, split.ipus)):
        for attrs in (each.attrs for node in nodes for each in node.walk()):
            attrs.pop(PIPELINE_STAGE, None)
            attrs.pop(IPU_NUMBER, None)
            if len(split.stages) > 1:
                attrs.update({PIPELINE_STAGE: stage, IPU_NUMBER: ipu})
    graph.nodes = [node for nodes in split.stages for node in nodes]
    return module


def _split(graph: Graph, target: Target) -> stages.Split:
    for node in graph.nodes if target.places else ():
        node.attrs.update(target.places.get(node.label, {}))
    marked = any(stages.stage_of(node) is not None for node in graph.walk())
    if not graph.nodes:
        return stages.Split([], [])
    if target.layers_per_ipu is not None and not target.places:
        if marked:
            raise PlanError("The model has stages from bF.stage, so it cannot take layers_per_ipu as well.")
        trained = tied_variables(graph, target.training) - tied_variables(graph, None)
        return stages.split_by_layers(graph, target.layers, target.layers_per_ipu, trained)
    if marked:
        return stages.split_by_marks(graph)
    if target.ipus is None:
        return stages.Split([running_order(graph, static_nodes(graph))], [0])
    return choose_split(graph, target.ipus, target.conditions)
