"""What an op costs under a memory proportion, with the attributes that make PopART run it so."""

from __future__ import annotations

import copy
from typing import Any, Hashable, Mapping, NamedTuple

from ipu.builder.attributes import PARTIALS, PROPORTION, REPLICAS, SERIAL_FACTOR, SERIAL_MODE, serialized
from ipu.compiler.planning.chips import LINK_LATENCY, Chip
from ipu.compiler.planning.settings import Conditions
from ipu.ir.dtypes import FLOAT16
from ipu.ir.graph import Node
from ipu.ir.record import record_of

_MOST_PARTS = 64
_TUNING = (REPLICAS, PROPORTION, PARTIALS, SERIAL_MODE, SERIAL_FACTOR)


class Price(NamedTuple):
    """The backward figures are 0 for an op that no gradient passes."""

    cycles: float
    backward_cycles: float
    scratch: float
    backward_scratch: float
    code: float
    parts: int  # in which it runs
    in_place: bool
    attrs: Mapping[str, Any]


def signature(node: Node) -> Hashable:
    """Equal for ops that cost the same, and that PopART's outlining compiles once."""
    if node.bodies:
        return node
    tuned = [(key, node.attrs[key]) for key in _TUNING if key in node.attrs]
    attrs = repr([node.own_attrs, tuned]) if node.attrs else "[{}, []]"
    return (node.domain, node.op, attrs, *[value.info for value in (*node.inputs, *node.outputs) if value.name])


def price(node: Node, key: Hashable, trained: bool, proportion: float, conditions: Conditions) -> Price:
    """`key` is the node's signature. An attribute that the node has already stands."""
    record, settings = record_of(node), conditions.settings
    is_tuned = record.has_proportion or record.has_partials
    known = (key, trained, is_tuned and (proportion, settings.partials, settings.serialize))
    if known not in conditions.prices:
        attrs: dict[str, Any] = {PROPORTION: proportion} if record.has_proportion else {}
        if record.has_partials:
            attrs[PARTIALS] = (
                "HALF" if settings.partials == "float16" and node.inputs[0].info.dtype == FLOAT16 else "FLOAT"
            )
        found = _price(node, attrs, trained, conditions.chip)
        if record.serial and settings.serialize and SERIAL_MODE not in node.attrs:
            found = _in_parts(node, found, trained, node.attrs.get(PROPORTION, proportion), conditions.chip)
        conditions.prices[known] = found
    return conditions.prices[known]


def _price(node: Node, attrs: Mapping[str, Any], trained: bool, chip: Chip) -> Price:
    twin = copy.copy(node)
    twin.attrs = {**attrs, **node.attrs}
    cost, parts = record_of(node).cost(twin), twin.attrs.get(SERIAL_FACTOR, 1)
    cost = cost._replace(cycles=cost.cycles + (cost.hops * LINK_LATENCY + cost.sent / chip.link_rate) * chip.clock)
    if not trained:
        return Price(cost.cycles, 0, cost.scratch, 0, cost.code, parts, cost.in_place, attrs)
    code, cycles = cost.code + cost.backward_code, cost.cycles * cost.backward
    return Price(cost.cycles, cycles, cost.scratch, cost.backward_scratch, code, parts, cost.in_place, attrs)


def _in_parts(node: Node, whole: Price, trained: bool, proportion: float, chip: Chip) -> Price:
    """The fewest parts whose temporaries, and whose share of a weight's gradient, are each within what is allowed."""
    weight, allowed = node.inputs[1].info, proportion * chip.memory

    def need(found: Price) -> float:
        return max(found.scratch, found.backward_scratch, trained * weight.nbytes / found.parts)

    best = whole
    for parts in range(2, _MOST_PARTS + 1) if len(weight.shape) == 2 else ():
        if need(best) <= allowed:
            break
        if weight.shape[1] % parts == 0 and parts >= 1.5 * best.parts:
            found = _price(node, {**whole.attrs, **serialized("output_channels", parts)}, trained, chip)
            best = found if need(found) < 0.9 * need(best) else best
    return best
