"""What loaded C++ libraries would do to a model in PopART, and the simulator cannot follow."""

from __future__ import annotations

import warnings
from typing import Callable, Sequence

from ipu.custom_ops import has, patterns
from ipu.custom_ops.host_op import GRADIENT_OF, Instance
from ipu.engine.errors import NotSimulated
from ipu.ir.graph import GRAPHCORE, Module, Node, Value
from ipu.ir.record import record_of
from ipu.sim.popart.options import Patterns


def check(module: Module, chosen: Patterns, update_op: Callable[[str], str] | None = None) -> None:
    """In a training session, `update_op` names the op with which PopART updates each weight."""
    for pattern in patterns.loaded():
        if not chosen.runs(pattern.name, pattern.by_default, pattern.mandatory):
            continue
        updates = (
            [x for weight in module.variables for x in _update(weight, update_op(weight.name))] if update_op else []
        )
        if objection := patterns.objection(pattern, module.graph, updates, module.opset):
            raise NotSimulated(
                f"The simulator cannot follow the pattern {pattern.name}: {objection}. Put what it does in the model, "
                f"and turn it off with Patterns().enablePattern({pattern.name!r}, False)."
            )
    custom = [node for node in module.graph.walk() if record_of(node).custom]
    _check_modified(custom)
    for node in custom:
        if GRADIENT_OF in node.attrs:
            warnings.warn(
                f"{node.op} came from bF.gradients, and runs only on the simulator: PopART makes the gradient ops of "
                "a custom op in a training session alone.",
                stacklevel=2,
            )


def _update(weight: Value, op: str) -> list[Node]:
    """A node for the backward pass, and the update. That reads a twin, so that the weight gains no use."""
    backward = Node("Backward", [], [Value(f"Gradient___{weight.name}", weight.info)], {}, GRAPHCORE, weight.name)
    twin = Value.holding(weight.name, weight.weight, is_variable=True)
    updated = Value(f"UpdatedVar___{weight.name}", weight.info)
    return [backward, Node(op, [twin, *backward.outputs], [updated], {}, GRAPHCORE, weight.name)]


def _check_modified(nodes: Sequence[Node]) -> None:
    for node in nodes:
        if any(value.is_variable for value in node.inputs) and has(node.domain, node.op):
            op = Instance(node.domain, node.op, node.own_attrs, [value.info for value in node.inputs])
            for value in (node.inputs[index] for index in op.modified_inputs()):
                if value.is_variable:
                    raise NotSimulated(
                        f"{node} overwrites the variable {value.name!r}, and on the simulator a custom op works on a "
                        "copy. Return the new value, and assign it with copyvarupdate."
                    )
