"""The Plan of a workload whose stages are chosen."""

from __future__ import annotations

import heapq
from typing import Sequence

import numpy as np

from ipu.compiler.planning.plan import Ipu, Plan, Stage
from ipu.compiler.planning.workload import (
    CODE,
    KEPT,
    KINDS,
    LINK_LATENCY,
    OPTIMIZER,
    RUNTIME_BYTES,
    WEIGHTS,
    Memory,
    Workload,
)
from ipu.ir.graph import Value

_LARGEST = 3


def pipeline(work: Workload, bounds: Sequence[int], ipus: Sequence[int]) -> Plan:
    """The plan in which stage k runs the nodes from bounds[k] to bounds[k + 1] on ipus[k], each on a micro-batch."""
    spans = list(zip(bounds, bounds[1:]))
    stages = [
        _stage(work, ipu, *span, work.link_seconds(*span), work.crossing[span[1]]) for ipu, span in zip(ipus, spans)
    ]
    used = []
    for ipu in sorted(set(ipus)):
        parts = []
        for stage, (start, stop) in enumerate(spans):
            if ipus[stage] == ipu:
                own = {resident for listed in work.residents[start:stop] for resident in listed}
                held = [sum(r.nbytes for r in own if r.kind == kind) for kind in KINDS]
                parts.append(work.memory(start, stop, len(spans) - 1 - stage, held, work.live[start:stop].max()))
        # Stages of one IPU take turns with the memory for activations.
        moving = max(p.activations for p in parts), sum(p.buffers for p in parts), sum(p.stash for p in parts)
        used.append(_ipu(work, ipu, [span for span, home in zip(spans, ipus) if home == ipu], *moving))
    return Plan(work.chip.name, work.chip.memory, work.training is not None, stages, used)


def in_turn(work: Workload, bounds: Sequence[int], ipus: Sequence[int]) -> Plan:
    """As `pipeline`, for stages that take turns. A value goes straight to each IPU that reads it, when that does."""
    spans, count = list(zip(bounds, bounds[1:])), len(work.nodes)
    homes = np.repeat(ipus, np.diff(bounds)).tolist()
    held: dict[Value, dict[int, tuple[int, int]]] = {}  # on each IPU, the first and the last node that it lives at
    received, sent = np.zeros((2, count))
    for index, (node, ipu) in enumerate(zip(work.nodes, homes)):
        for value in filter(work.is_live, filter(None, (*work.operands[index], *node.outputs))):
            places = held.setdefault(value, {})
            if places and ipu not in places:
                source, (first, _) = next(iter(places.items()))
                places[source] = (first, index)
                received[index] += value.info.nbytes
                sent[first] += value.info.nbytes
            places[ipu] = (places.get(ipu, (index,))[0], index)
    live = np.zeros((max(ipus) + 1, count + 1))
    for value, places in held.items():
        for ipu, (first, last) in places.items():
            live[ipu, first] += value.info.nbytes
            live[ipu, last + 1] -= value.info.nbytes
    live = np.cumsum(live, axis=1)[:, :-1]
    live[homes, np.arange(count)] += work.scratch - work.reused
    stages = []
    for ipu, (start, stop) in zip(ipus, spans):
        link = LINK_LATENCY * (start > 0) + received[start:stop].sum() / work.chip.link_rate
        stages.append(_stage(work, ipu, start, stop, link, sent[start:stop].sum()))
    used = []
    for ipu in sorted(set(ipus)):
        own = [span for span, home in zip(spans, ipus) if home == ipu]
        streams = sum(work.streamed[stop] - work.streamed[start] for start, stop in own)
        used.append(_ipu(work, ipu, own, live[ipu].max(), streams, 0))
    return Plan(work.chip.name, work.chip.memory, False, stages, used, pipelined=False)


def _stage(work: Workload, ipu: int, start: int, stop: int, link_seconds: float, sent: float) -> Stage:
    times = map(float, (work.compute_seconds(start, stop), link_seconds, work.host_seconds(start, stop)))
    return Stage(ipu, work.nodes[start].label, work.nodes[stop - 1].label, stop - start, *times, int(sent))  # type: ignore[call-arg, arg-type]


def _ipu(work: Workload, index: int, spans: Sequence[tuple[int, int]], *moving: float) -> Ipu:
    """Its stages share weights and code. `moving` is the bytes of its activations, its buffers and its stash."""
    positions = [position for start, stop in spans for position in range(start, stop)]
    residents = {resident for position in positions for resident in work.residents[position] if resident.kind != KEPT}
    weights, optimizer, code = (sum(r.nbytes for r in residents if r.kind == k) for k in (WEIGHTS, OPTIMIZER, CODE))
    nodes = [work.nodes[position] for position in positions]
    values = {value for node in nodes for value in (*node.reads, *node.outputs) if value.name}
    largest = heapq.nsmallest(_LARGEST, values, key=lambda value: (-value.info.nbytes, value.name))
    memory = Memory(weights, optimizer, code + RUNTIME_BYTES, *map(int, moving))
    return Ipu(index, memory, [(value.name, str(value.info), value.info.nbytes) for value in largest])
