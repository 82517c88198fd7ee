"""Dividing a stage of several entry points into rounds, each of which is a Loop for every entry point.

A Loop works on a copy of each variable that it changes, and passes it in and out through a second (popx/op/loopx.cpp).
Rounds follow one another, so only the copies of one round's variables take memory at a time.
"""

from __future__ import annotations

from typing import Container, NamedTuple, Sequence

from ipu.compiler.planning.chips import Chip
from ipu.ir.graph import Node, Value
from ipu.ir.record import is_assignment

COPIES = 2
_SHARE = 1 / 16  # of an IPU's memory. Smaller rounds would add more code and synchronisation than they save.


class Knot(NamedTuple):
    """Nodes from `start` to `stop` that cannot be parted without parting the users of a variable that changes."""

    start: int
    stop: int
    nbytes: int


def most_bytes(chip: Chip) -> float:
    """Of the variables that the knots of one round change together."""
    return _SHARE * chip.memory


def knots(nodes: Sequence[Node], changing: Container[Value]) -> list[Knot]:
    spans: dict[Value, tuple[int, int]] = {}
    results: dict[Value, Value] = {}  # that of an assignment is its variable
    for index, node in enumerate(nodes):
        for value in filter(changing.__contains__, (results.get(x, x) for x in node.reads)):
            spans[value] = (spans.get(value, (index,))[0], index + 1)
        if is_assignment(node):
            results[node.outputs[0]] = results.get(node.inputs[0], node.inputs[0])
    found: list[Knot] = []
    for value, (start, stop) in spans.items():
        before = found.pop() if found and start < found[-1].stop else Knot(start, stop, 0)
        found.append(Knot(before.start, max(before.stop, stop), before.nbytes + value.info.nbytes))
    return found


def rounds(nodes: Sequence[Node], changing: Container[Value], chip: Chip) -> list[Sequence[Node]]:
    """A knot that is too large to share a round has one to itself, apart from other ops' temporaries."""
    bounds, carried, end = {0, len(nodes)}, 0, 0
    for knot in knots(nodes, changing):
        if knot.nbytes > most_bytes(chip):
            bounds.update((knot.start, knot.stop))
            carried = 0
        elif carried + knot.nbytes > most_bytes(chip):
            bounds.add(end)
            carried = knot.nbytes
        else:
            carried += knot.nbytes
        end = knot.stop
    places = sorted(bounds)
    return [nodes[start:stop] for start, stop in zip(places, places[1:])]
