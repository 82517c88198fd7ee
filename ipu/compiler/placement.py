"""Writing a Split into a model so that PopART accepts it, and taking it out again."""

from __future__ import annotations

from dataclasses import replace
from typing import AbstractSet, Container, Mapping, NamedTuple

from ipu.builder.ir import IPU_NUMBER, PIPELINE_STAGE, Model, Node
from ipu.compiler.plan import PlanError
from ipu.compiler.stages import Split


class Placed(NamedTuple):
    model: Model
    copies: dict[str, str]  # each tensor that placing added, to the weight, constant or input that it stands for


def fresh_name(wanted: str, taken: Container[str]) -> str:
    while wanted in taken:
        wanted += "_"
    return wanted


def without_stage(node: Node) -> Node:
    return replace(node, attrs={k: v for k, v in node.attrs.items() if k not in (IPU_NUMBER, PIPELINE_STAGE)})


def place(model: Model, split: Split, tied: AbstractSet[str]) -> Placed:
    """Mark every node with its stage and IPU, or none if there is one stage.

    PopART streams an input to one IPU and keeps a weight on one. So later stages get an input through an Identity
    in the stage that first reads it, and each further IPU gets a weight of its own, unless that is one of `tied`.
    """
    if len(split.stages) < 2:
        return Placed(replace(model, nodes=[without_stage(node) for node in model.nodes]), {})
    placed = replace(model, variables=dict(model.variables), constants=dict(model.constants), info=dict(model.info))
    marks = [{PIPELINE_STAGE: stage, IPU_NUMBER: ipu} for stage, ipu in enumerate(split.ipus)]
    stages: list[list[Node]] = [[] for _ in marks]
    inputs = set(model.inputs)
    first_stage: dict[str, int] = {}
    stand_ins: dict[tuple[str, str], str] = {}

    def local(name: str, stage: int) -> str:
        if name not in inputs and name not in model.variables and name not in model.constants:
            return name
        home, ipu = first_stage.setdefault(name, stage), split.ipus[stage]
        if home == stage or (name not in inputs and split.ipus[home] == ipu):
            return name
        if name in tied:
            raise PlanError(
                f"The variable {name!r} changes as the model runs, so all its users must be on one IPU, but they "
                f"are on IPUs {split.ipus[home]} and {ipu}. Try bF.stage({stage}, ipu={split.ipus[home]})."
            )
        key = (name, "routed" if name in inputs else f"ipu{ipu}")
        if key not in stand_ins:
            copy = stand_ins[key] = fresh_name("/".join(key), placed.info)
            placed.info[copy] = model.info[name]
            if name in inputs:
                stages[home].append(Node("Identity", [name], [copy], dict(marks[home]), name=copy))
            else:
                table = placed.variables if name in model.variables else placed.constants
                table[copy] = table[name]
        return stand_ins[key]

    for stage, nodes in enumerate(split.stages):
        for node in nodes:
            reads = [local(name, stage) for name in node.inputs]
            stages[stage].append(replace(node, inputs=reads, attrs={**node.attrs, **marks[stage]}))
    placed.nodes = [node for nodes in stages for node in nodes]
    return Placed(placed, {copy: name for (name, _), copy in stand_ins.items()})


def unplace(model: Model, copies: Mapping[str, str], keep_stages: bool) -> Model:
    """The model that `place` was given, with its nodes in the order of the stages."""
    nodes = [
        replace(node if keep_stages else without_stage(node), inputs=[copies.get(name, name) for name in node.inputs])
        for node in model.nodes
        if node.outputs[0] not in copies
    ]
    return replace(model, nodes=nodes).prune(model.outputs, (name for node in nodes for name in node.outputs if name))
