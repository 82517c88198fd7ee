"""Following the part of a Loop that constants alone decide, such as its counters."""

from __future__ import annotations

from itertools import count, islice
from typing import Iterator, Mapping, Sequence

import numpy as np

from ipu.ir.graph import Graph, Node, Value
from ipu.ir.record import record_of

SMALL_ELEMENTS = 64  # counters and the indices that follow from them


def counted_trips(body: Graph, given: Sequence[Value], most: int) -> int | None:
    """How often a Loop runs, up to `most`, from the `given` condition and state, if constants alone decide it."""
    starts, nodes = _decided(body, given)
    if body.inputs[1] not in starts:
        return None
    ends, read = dict(zip(body.inputs[1:], body.outputs)), {body.inputs[1]}
    carried: set[Value] = set()
    while carried != read & ends.keys():
        carried = read & ends.keys()
        nodes = body.needed(ends[value] for value in carried)
        read = {*carried, *(ends[value] for value in carried), *(value for node in nodes for value in node.inputs)}
    trips = 0
    for arrays in islice(_iterations(body, {value: starts[value] for value in carried}, nodes), most):
        trips += 1
        if body.inputs[0] not in read and all(arrays[ends[x]].tobytes() == arrays[x].tobytes() for x in carried):
            return most  # nothing changes any more
    return trips


def overflows(body: Graph, given: Sequence[Value], most: int) -> bool:
    """Whether an int32 that constants decide would wrap within `most` iterations, where an int64 would not."""
    starts, nodes = _decided(body, given)
    sums = [node.outputs[0] for node in nodes if node.outputs[0].info.dtype == np.int32 and len(node.inputs) > 1]
    iterations = islice(_iterations(body, starts, nodes, wide=True), most if sums else 0)
    return any((arrays[value] != arrays[value].astype(np.int32)).any() for arrays in iterations for value in sums)


def _decided(body: Graph, given: Sequence[Value]) -> tuple[dict[Value, Value], list[Node]]:
    """The body's inputs that constants decide, each with the one that it starts as, and the nodes that they decide."""
    ends = dict(zip(body.inputs[1:], body.outputs))
    read = (*given, *body.outputs, *(value for node in body.nodes for value in node.inputs))
    constants = {value for value in read if not value or (value.is_constant and value.info.size <= SMALL_ELEMENTS)}
    starts = {value: start for value, start in zip(body.inputs[1:], given) if start in constants}
    while True:
        known, nodes = {body.inputs[0], *starts, *constants}, []
        for node in body.nodes:
            if (
                record_of(node).compute
                and known.issuperset(node.inputs)
                and node.outputs[0].info.size <= SMALL_ELEMENTS
            ):
                nodes.append(node)
                known.add(node.outputs[0])
        if all(ends[value] in known for value in starts):
            return starts, nodes
        starts = {value: start for value, start in starts.items() if ends[value] in known}


def _iterations(
    body: Graph, starts: Mapping[Value, Value], nodes: Sequence[Node], wide: bool = False
) -> Iterator[Mapping[Value, np.ndarray]]:
    """The arrays of each iteration, until the condition is known to fail. With `wide`, int32 is held as int64."""

    def held(array: object, value: Value) -> np.ndarray:
        shape, dtype = value.info
        return np.asarray(array).astype(np.int64 if wide and dtype == np.int32 else dtype, copy=False).reshape(shape)

    ends = {value: end for value, end in zip(body.inputs[1:], body.outputs) if value in starts}
    read = (*ends.values(), *(value for node in nodes for value in node.inputs))
    sources = {**{value: value for value in read if value.is_constant}, **starts}
    arrays = {value: held(source.weight.read(), value) for value, source in sources.items()}
    steps = [(node, record_of(node).compute) for node in nodes]
    for trip in count():
        if not arrays.get(body.inputs[1], True):
            return
        arrays[body.inputs[0]] = held(trip, body.inputs[0])
        with np.errstate(all="ignore"):
            for node, compute in steps:
                result = compute(node, *map(arrays.get, node.inputs))  # type: ignore[misc]
                arrays[node.outputs[0]] = held(result, node.outputs[0])
        yield arrays
        arrays.update({value: held(arrays[end], value) for value, end in ends.items()})
