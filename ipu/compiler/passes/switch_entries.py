"""Making each entry point's part of a stage a Loop of one iteration or none, so that only the one asked for runs.

An If would copy every weight into its branch (popx/op/ifx.cpp). A Loop reads them in place, given aliasZeroCopy.
PopART refuses that option in a pipeline, so the stages take turns. A stage that changes much is several rounds.
"""

from __future__ import annotations

from typing import Sequence

import numpy as np

from ipu import builder as bF
from ipu.builder.ops.control import LOOP_PARAMETERS
from ipu.builder.tensor import Tensor, parameter
from ipu.compiler.passes.target import TURN, Target
from ipu.compiler.planning.execution import ENTRY
from ipu.compiler.planning.rounds import rounds
from ipu.compiler.planning.stages import marked_split
from ipu.ir.dtypes import INT32, Info
from ipu.ir.graph import PIPELINE_STAGE, Graph, Module, Node, Value
from ipu.ir.record import assignment, assignments
from ipu.ir.updates import without_assignments


def switch_entries(module: Module, target: Target) -> Module:
    graph = module.graph
    if not any(ENTRY in node.attrs for node in graph.nodes):
        return module
    state = {variable: variable for variable in assignments(graph)}  # each, to the value that holds it so far
    stages = [each for nodes in marked_split(graph).stages for each in rounds(nodes, state, target.chip)]
    effects = set(graph.effects)
    for node in graph.walk():
        node.attrs.pop(PIPELINE_STAGE, None)
    bodies = [[_body(nodes, index) for index in sorted({node.attrs[ENTRY] for node in nodes})] for nodes in stages]
    leaving = {*graph.outputs, *(value for stage in bodies for _, body in stage for value in body.captured())}
    graph.inputs.append(Value("entry_point", Info((), INT32), role=TURN))
    with bF.Graph(module) as scope:
        graph.nodes, graph.effects = [], []
        for stage in bodies:
            place = stage[0][1].nodes[0].place
            for index, body in stage:
                with scope.builder.settings(place):
                    graph.nodes.append(_loop(body, Tensor(graph.inputs[-1]) == index, state, leaving, place))
                graph.nodes[-1].attrs[ENTRY] = index
                body.effects = [value for node in body.nodes for value in node.outputs if value in effects]
                if not graph.nodes[-1].outputs:  # it has no effect that anyone could see
                    graph.nodes.pop().discard()
            for variable in [variable for variable, value in state.items() if value is not variable]:
                graph.nodes.append(assignment(variable, state.pop(variable), place))
                graph.effects += graph.nodes[-1].outputs
    module.prune()
    return module


def _body(nodes: Sequence[Node], index: int) -> tuple[int, Graph]:
    own = [node for node in nodes if node.attrs.get(ENTRY) == index]
    for node in own:
        del node.attrs[ENTRY]
    return index, Graph(f"entry{index}", nodes=own)


def _loop(body: Graph, going: Tensor, state: dict[Value, Value], leaving: set[Value], place: dict[str, int]) -> Node:
    """It carries the variables that change, and its results, which are zeros unless it runs."""
    variables = [value for value in body.captured() if value in state]
    results = [value for node in body.nodes for value in node.outputs if value in leaving]
    inner = {value: value.twin("/inside") for value in results}
    for node in body.nodes:
        node.outputs = [inner.get(value, value) for value in node.outputs]
        for value in node.outputs:
            value.producer = node
    body.substitute(inner)
    lasts = without_assignments(body)
    body.inputs = [
        Value(f"{body.name}/input", info) for info in (*LOOP_PARAMETERS, *(x.info for x in (*variables, *results)))
    ]
    body.outputs = [body.inputs[1], *(lasts.get(value, value) for value in variables), *inner.values()]
    body.substitute(dict(zip(variables, body.inputs[2:])))
    body.own_outputs(place)
    starts = [*map(state.__getitem__, variables), *(bF.zeros(*value.info).ir for value in results)]
    state.update({value: Value(f"{value.name}/after", value.info) for value in variables})
    outputs = [*map(state.__getitem__, variables), *results]
    return Node(
        "Loop", [parameter(np.int64(1)).ir, going.ir, *starts], outputs, place, name=body.name, bodies={"body": body}
    )
