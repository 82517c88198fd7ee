"""Choosing the stages of a model, or checking that those set by hand fit."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace
from typing import Iterator

from ipu.compiler.planning import estimates
from ipu.compiler.planning.execution import execution_of
from ipu.compiler.planning.order import running_order, static_nodes
from ipu.compiler.planning.plan import Plan, PlanError, size
from ipu.compiler.planning.search import fastest_split, smallest_split
from ipu.compiler.planning.stages import Split, marked_split
from ipu.compiler.planning.workload import RUNTIME_BYTES, Conditions, Workload
from ipu.ir.dtypes import FLOAT32
from ipu.ir.graph import Graph

_PARTS = {
    "weights": "Weights take",
    "optimizer": "Gradients and optimizer state take",
    "code": "Code takes",
    "activations": "Activations take",
    "buffers": "Buffers for links and streams take",
    "stash": "Activations kept for the backward pass take",
}


def choose_split(graph: Graph, ipus: int | str, conditions: Conditions) -> Split:
    """The fastest split over `ipus` IPUs that fits, or over fewer if the model has too few places to cut."""
    nodes = running_order(graph, static_nodes(graph))
    has_bodies = any(node.bodies for node in nodes)

    @functools.lru_cache(maxsize=None)
    def workload(pipelined: bool) -> Workload:
        execution = execution_of(graph, pipelined=pipelined, training=conditions.training is not None)
        return Workload(graph, nodes, replace(conditions, execution=execution))

    work = workload(has_bodies and ipus != 1)
    for count in _counts(work) if isinstance(ipus, str) else [min(ipus, _most_stages(work))]:
        work = workload(has_bodies and count > 1)  # only what bodies copy depends on it
        bounds = fastest_split(work, count)
        if bounds:
            return Split([nodes[start:stop] for start, stop in zip(bounds, bounds[1:])], list(range(count)))
    nearest = estimates.pipeline(work, smallest_split(work, count), range(count))
    opening = f"The model does not fit {count} IPU{'s' * (count > 1)}: " + "even in the best split, " * (count > 1)
    raise PlanError(opening + _shortfall(nearest), nearest, _advice(work, _more_ipus(work, count)))


def estimate(graph: Graph, conditions: Conditions, *, refusal: str = "") -> Plan:
    """The plan of a finished program. With the words that open a `refusal`, one that does not fit is refused."""
    split, work = marked_split(graph), Workload(graph, graph.nodes, conditions)
    takes_turns = len(split.stages) > 1 and not conditions.execution.pipelined
    bounds = [0, *itertools.accumulate(map(len, split.stages))]
    plan = (estimates.in_turn if takes_turns else estimates.pipeline)(work, bounds, split.ipus)
    if refusal and not plan.fits:
        raise PlanError(f"{refusal}: {_shortfall(plan)}", plan, _advice(work, ["more IPUs, or other stages"]))
    return plan


def _most_stages(work: Workload) -> int:
    return int(work.cuts.sum()) - 1


def _counts(work: Workload) -> Iterator[int]:
    """IPUs are acquired in powers of two, so a count in between would only leave some of them idle."""
    most = min(_most_stages(work), work.chip.max_ipus)
    yield from (2**power for power in range((most - 1).bit_length()))
    yield most


def _more_ipus(work: Workload, tried: int) -> list[str]:
    enough = next((count for count in _counts(work) if count > tried and fastest_split(work, count)), None)
    if enough:
        return [f"ipus={enough}, which fits"]
    weight, first, last = max(work.tied_weights(), key=lambda tie: tie[2] - tie[1], default=(None, 0, 0))
    if weight and last - first > len(work.nodes) / 2:
        return [f"stages by hand that put all users of {weight.name!r} on one IPU (no cut may fall between them)"]
    return []


def _shortfall(plan: Plan) -> str:
    ipu = max(plan.ipus, key=lambda ipu: ipu.memory.total)
    stages = [f"stage {k} ({s.first} to {s.last})" for k, s in enumerate(plan.stages) if s.ipu == ipu.index]
    part, nbytes = max(ipu.memory._asdict().items(), key=lambda item: item[1])
    tensors = "".join(f"\n  {name}: {info}, {size(nbytes)}" for name, info, nbytes in ipu.largest)
    needed, room = sum(each.memory.total for each in plan.ipus), len(plan.ipus) * plan.capacity
    excess = (
        f" In all it needs {size(needed)} and {len(plan.ipus)} IPUs have {size(room)}, which it exceeds by "
        f"{size(needed - room)} ({needed / room:.1f} times as much)."
    )
    return (
        f"{' with '.join(stages)} needs an estimated {size(ipu.memory.total)}, but one {plan.chip} IPU has "
        f"{size(plan.capacity)}. {_PARTS[part]} {size(nbytes)} of that.{excess * (needed > room > plan.capacity)} "
        f"The largest tensors there are:{tensors}"
    )


def _advice(work: Workload, remedies: list[str]) -> str:
    room = work.chip.memory - RUNTIME_BYTES
    if work.training and not work.training.recompute:
        remedies.append("recompute=True")
    if sum(value.info.nbytes * (1 if value.info.dtype == FLOAT32 else -1) for value in work.spans if value) > 0:
        remedies.append('precision="float16"')
    oversized = [value.name for value in work.spans if value.weight is not None and value.info.nbytes > room]
    remedies.append(f"splitting {oversized[0]!r} into parts" if oversized else "a smaller micro-batch or input")
    return f"Try {', or '.join(remedies)}."
