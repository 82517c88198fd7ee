"""What loaded C++ libraries do to a model: their patterns change it, and their ops may ask more than is simulated."""

from __future__ import annotations

import itertools
import warnings
from typing import Collection, Iterable, Sequence, TypeVar

import numpy as np

from ipu.custom_ops import has, patterns
from ipu.custom_ops.host_op import GRADIENT_OF, Instance
from ipu.custom_ops.patterns import NORMAL, OUTER, Changes, Edited
from ipu.engine.errors import NotSimulated, popart_exception, require
from ipu.errors import CompileError
from ipu.ir.graph import GRAPHCORE, Graph, Module, Node, Value
from ipu.ir.record import record_of
from ipu.sim.popart import outer, updates
from ipu.sim.popart.optimizers import Optimizer
from ipu.sim.popart.patterns import Patterns

_PLAIN_UPDATE = "SGD0VarUpdate"
_Op = TypeVar("_Op", Node, Edited)


def apply(module: Module, chosen: Patterns, fixed: Collection[str], optimizer: Optimizer | None = None) -> list[Node]:
    """Apply the patterns, and return the nodes that they want run once a step. `fixed` names the anchors and loss."""
    stepwise: list[Node] = []
    enabled = [pattern for pattern in patterns.loaded() if chosen.isPatternEnabled(pattern.name)]
    for _, found in itertools.groupby(enabled, lambda pattern: pattern.library):
        together = list(found)
        for graph in list(module.graph.graphs()):
            weights = module.variables if graph is module.graph else []
            training = [node for weight in weights for node in _update(weight, optimizer)] if optimizer else []
            try:
                changes = patterns.apply(together, graph.nodes, training, {*fixed, *(x.name for x in graph.outputs)})
                stepwise += _follow(changes, graph, training, fixed)
            except CompileError as error:
                raise popart_exception(str(error)) from None
            except NotSimulated as error:
                names = " or ".join(pattern.name for pattern in together)
                raise NotSimulated(
                    f"The pattern {names} {error}, which is not simulated. Put what it does in the model, and turn it "
                    "off with Patterns().enablePattern(name, False)."
                ) from None
            module.variables += changes.variables
    _check_ops([node for node in module.graph.walk() if record_of(node).custom])
    return stepwise


def _update(weight: Value, optimizer: Optimizer) -> list[Node]:
    """A node for the backward pass, and the update. That reads a twin, so that the weight gains no use."""
    backward = Node("Backward", [], [Value(outer.GRADIENT + weight.name, weight.info)], {}, GRAPHCORE, weight.name)
    op = _PLAIN_UPDATE if updates.kind_of(optimizer, weight.name) is updates.PlainSGD else "VarUpdate"
    updated = Value(f"UpdatedVar___{weight.name}", weight.info)
    return [backward, Node(op, [weight.twin(), *backward.outputs], [updated], {}, GRAPHCORE, weight.name)]


def _follow(changes: Changes, graph: Graph, training: Sequence[Node], fixed: Collection[str]) -> list[Node]:
    """Make the changes to `graph`, apart from the nodes for once a step, which are returned."""
    stand_ins, results = set(training), [value for node in graph.nodes for value in node.outputs]
    made, updaters = [], []
    for node in changes.erased:
        if node in stand_ins:
            raise NotSimulated(f"removes the update of {node.name!r}")
        node.discard()
    for op in changes.edited:
        if op.node is None:
            made.append(op)
        elif op.node in stand_ins:
            updaters.append(_updater(op, op.node))
        elif op.context != NORMAL:
            raise NotSimulated(f"changes the execution context of {op.node}")
        else:
            require(op.outputs, f"A pattern leaves {op.node} without outputs")
            op.node.inputs, op.node.outputs = op.inputs, op.outputs
    gone = set(changes.erased)
    nodes, stepwise = [node for node in graph.nodes if node not in gone], []
    late = {value for node in training for value in node.outputs}
    for op in _in_order(made):
        if op.context == NORMAL and late.isdisjoint(op.inputs):
            nodes.append(_in_model(op))
        else:
            stepwise.append(_once_a_step(op, bool(training)))
            late.update(op.outputs)
    if not changes.erased and not changes.edited:
        return []
    for value in results:
        value.producer = None
    for node in nodes:
        for value in node.outputs:
            value.producer = node
    lost = {value for value in results if not value.producer}
    for node, value in ((each, x) for each in nodes for x in each.reads):
        if value in late:
            raise NotSimulated(f"makes {node} read {value.name!r}, from after the accumulation of gradients")
        require(value not in lost, f"A pattern leaves {node} reading {value.name!r}, which nothing computes")
    for value in lost - late:
        needed = value.name in fixed or value in graph.outputs
        require(not needed, f"A pattern removes {value.name!r}, which is a result. List it in touches()")
    graph.nodes = _in_order(nodes)
    return [*stepwise, *updaters]


def _updater(op: Edited, update: Node) -> Node:
    """Only plain SGD's update reads the gradient itself."""
    rest = [[value.name for value in (*x.inputs[:1], *x.outputs)] for x in (op, update)]
    if update.op != _PLAIN_UPDATE or len(op.inputs) != 2 or rest[0] != rest[1]:
        raise NotSimulated(f"changes the update of {update.name!r}, other than in the gradient that plain SGD reads")
    return Node(outer.UPDATER, [op.inputs[1].twin()], [], name=update.name)


def _in_model(op: Edited) -> Node:
    if not op.built_in or op.type not in outer.OPS or op.type == "Accumulate":
        raise NotSimulated(f"adds a {op.type} to the model")
    (x,), (y,) = op.inputs, op.outputs
    limits = [Value.holding(f"{y.name}/limit{i}", np.array(at, np.float32)) for i, at in enumerate(op.parameters)]
    neighbour = y.producer or x.producer or next(iter(y.uses), None)
    return Node(op.type, [x, *limits], [y], neighbour.place if neighbour else {})


def _once_a_step(op: Edited, is_training: bool) -> Node:
    if not (is_training and op.built_in and op.type in outer.OPS and op.context in (NORMAL, OUTER)):
        raise NotSimulated(f"adds a {op.type} outside the model, or to a session that does not train")
    require(all(op.inputs) and op.outputs, f"A pattern leaves a new {op.type} with a tensor unconnected")
    if op.type == "Accumulate":
        while (source := op.inputs[0].producer) and record_of(source).removed:
            op.inputs[0] = source.inputs[0]
        require(op.inputs[0].is_variable, f"A pattern accumulates into {op.inputs[0].name!r}, which is no variable")
        require(len(op.inputs) == (2 if op.parameters[2] else 3), "Accumulate reads its factor unless that is constant")
    # With twins, so that the model's own values gain no use and no producer.
    return Node(op.type, map(Value.twin, op.inputs), map(Value.twin, op.outputs), {"parameters": op.parameters})


def _in_order(ops: Sequence[_Op]) -> list[_Op]:
    """Each after those whose results it reads, and otherwise as given."""
    sources = {value: index for index, op in enumerate(ops) for value in op.outputs}
    done: dict[int, None] = {}
    for first in range(len(ops)):
        path = [first]
        while path:
            op = ops[path[-1]]
            needed = (sources[x] for x in (op.reads if isinstance(op, Node) else op.inputs) if x and x in sources)
            waiting = next((index for index in needed if index not in done), None)
            require(waiting not in path, "A pattern makes a cycle in the graph")
            if waiting is None:
                done[path.pop()] = None
            else:
                path.append(waiting)
    return [ops[index] for index in done]


def _check_ops(nodes: Iterable[Node]) -> None:
    for node in nodes:
        if GRADIENT_OF in node.attrs:
            warnings.warn(
                f"{node.op} came from bF.gradients, and runs only on the simulator: PopART makes the gradient ops of "
                "a custom op in a training session alone.",
                stacklevel=2,
            )
        elif any(value.is_variable for value in node.inputs) and has(node.domain, node.op):
            op = Instance(node.domain, node.op, node.own_attrs, [value.info for value in node.inputs])
            for value in (node.inputs[index] for index in op.modified_inputs()):
                if value.is_variable:
                    raise NotSimulated(
                        f"{node} overwrites the variable {value.name!r}, and on the simulator a custom op works on a "
                        "copy. Return the new value, and assign it with copyvarupdate."
                    )
