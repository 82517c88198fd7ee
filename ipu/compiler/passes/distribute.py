"""Bringing inputs and weights to the stages that read them.

PopART streams an input to one IPU and keeps a weight on one. So later stages get an input through an Identity in the
stage that first reads it, and each further IPU gets a weight of its own, unless that changes as the model runs.
"""

from __future__ import annotations

from ipu.compiler.passes.target import Target
from ipu.compiler.planning.execution import ENTRY
from ipu.compiler.planning.order import tied_variables
from ipu.compiler.planning.plan import PlanError
from ipu.compiler.planning.stages import marked_split
from ipu.ir.graph import Module, Node, Value
from ipu.ir.record import assignments


def distribute(module: Module, target: Target) -> Module:
    graph = module.graph
    stages, ipus = marked_split(graph)
    if len(stages) < 2:
        return module
    tied, assigned, inputs = tied_variables(graph, target.training), assignments(graph), set(graph.inputs)
    first_stage: dict[Value, int] = {}
    stand_ins: dict[tuple[Value, str], Value] = {}
    routes: list[list[Node]] = [[] for _ in stages]

    def local(value: Value, stage: int) -> Value:
        home, ipu = first_stage.setdefault(value, stage), ipus[stage]
        if value in tied and ipus[home] != ipu:
            raise PlanError(
                f"The variable {value.name!r} changes as the model runs, so all its users must be on one IPU, but "
                f"they are on IPUs {ipus[home]} and {ipu}. Try bF.stage({stage}, ipu={ipus[home]})."
            )
        if value in assigned and home != stage:
            raise PlanError(
                f"{value.name!r} is assigned, and used in stages {[home, stage]}, which work on different "
                "micro-batches at once. Use it in one stage."
            )
        if home == stage or (value not in inputs and ipus[home] == ipu):
            return value
        key = (value, "/routed" if value in inputs else f"/ipu{ipu}")
        if key not in stand_ins:
            copy = stand_ins[key] = value.twin(key[1])
            copy.origin, copy.role = value, ""
            if value in inputs:
                routes[home].append(Node("Identity", [value], [copy], stages[home][0].place, name=copy.name))
            elif value.is_variable:
                module.variables.append(copy)
        return stand_ins[key]

    for stage, nodes in enumerate(stages):
        for node in nodes:
            # Merged entry points are no pipeline, and PopART copies their inputs by itself.
            shared = (x for x in node.reads if x.weight is not None or (x in inputs and ENTRY not in node.attrs))
            node.substitute({value: copy for value in shared if (copy := local(value, stage)) is not value})
    graph.nodes = [node for nodes, added in zip(stages, routes) for node in (*nodes, *added)]
    return module
