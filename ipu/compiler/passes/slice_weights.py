"""Making a weight of each part of one that is read only in parts, so that each IPU holds just those that it uses.

An unrolled loop over the stacked weights of its layers reads them so.
"""

from __future__ import annotations

from typing import Hashable

from ipu.compiler.passes.target import Target
from ipu.ir.graph import Module, Node, Value
from ipu.ir.record import record_of
from ipu.ir.weights import PerReplica


def slice_weights(module: Module, target: Target) -> Module:
    if target.ipus in (None, 1) or target.training:
        return module
    stacks = [x for x in module.variables if len(x.uses) > 1 and all(_picks(node, x) for node in x.uses)]
    for stack in (x for x in stacks if not isinstance(x.weight, PerReplica)):
        keys = {node: _key(node) for node in stack.uses}
        firsts = {key: node for node, key in reversed(keys.items())}
        if len(firsts) < 2 or sum(node.outputs[0].info.size for node in firsts.values()) > stack.info.size:
            continue
        parts: dict[Hashable, Value] = {}
        for node, key in keys.items():
            if key not in parts:
                weight = record_of(node).compute(node, *(value.weight for value in node.inputs))  # type: ignore[misc]
                parts[key] = Value.holding(
                    f"{stack.name}/{len(parts)}", weight.reshape(node.outputs[0].info.shape), True
                )
            node.op, node.domain, node.attrs, node.inputs = "Identity", "", node.settings, [parts[key]]
        module.variables += parts.values()
    if stacks:
        module.prune()
    return module


def _picks(node: Node, stack: Value) -> bool:
    record, (first, *rest) = record_of(node), node.inputs
    if not (record.exact and record.compute and first is stack and node.outputs[0].info.size < stack.info.size):
        return False
    return all(value.is_constant and (record.view or value.info.size == 1) for value in rest if value)


def _key(node: Node) -> Hashable:
    return node.op, repr(node.own_attrs), *(value.weight.read().tobytes() for value in node.inputs[1:] if value)
