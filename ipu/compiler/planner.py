"""Choosing the stages of a model, or checking that those set by hand fit."""

from __future__ import annotations

import itertools
from typing import Iterator

from ipu.builder.ir import Model
from ipu.compiler.chips import Chip
from ipu.compiler.plan import Plan, PlanError, estimate, size
from ipu.compiler.search import fastest_split, smallest_split
from ipu.compiler.stages import Split
from ipu.compiler.training import Training
from ipu.compiler.workload import RUNTIME_BYTES, Workload, running_order
from ipu.ir.dtypes import FLOAT32

_PARTS = {
    "weights": "Weights take",
    "optimizer": "Gradients and optimizer state take",
    "code": "Code takes",
    "activations": "Activations take",
    "buffers": "Buffers for links and streams take",
    "stash": "Activations kept for the backward pass take",
}


def choose_split(model: Model, ipus: int | str, chip: Chip, training: Training | None) -> tuple[Split, Plan]:
    """The fastest split over `ipus` IPUs that fits, or over fewer if the model has too few places to cut."""
    work = Workload(model, running_order(model), chip, training)
    counts = _counts(work) if isinstance(ipus, str) else [min(ipus, _most_stages(work))]
    for count in counts:
        bounds = fastest_split(work, count)
        if bounds:
            split = Split([work.nodes[start:stop] for start, stop in zip(bounds, bounds[1:])], list(range(count)))
            return split, estimate(work, bounds, split.ipus)
    nearest = estimate(work, smallest_split(work, count), range(count))
    opening = f"The model does not fit {count} IPU{'s' * (count > 1)}: " + "even in the best split, " * (count > 1)
    raise PlanError(opening + _shortfall(nearest) + _advice(work, _more_ipus(work, count)), nearest)


def estimate_split(model: Model, split: Split, chip: Chip, training: Training | None, check: bool = False) -> Plan:
    """The plan of a given split. With `check`, one that does not fit is refused."""
    work = Workload(model, split.nodes, chip, training)
    plan = estimate(work, [0, *itertools.accumulate(map(len, split.stages))], split.ipus)
    if check and not plan.fits:
        advice = _advice(work, ["moving layers to another IPU", "letting the planner choose the stages"])
        raise PlanError(f"The stages set by hand do not fit: {_shortfall(plan)}{advice}", plan)
    return plan


def _most_stages(work: Workload) -> int:
    return int(work.cuts().sum()) - 1


def _counts(work: Workload) -> Iterator[int]:
    """IPUs are acquired in powers of two, so a count in between would only leave some of them idle."""
    most = min(_most_stages(work), work.chip.max_ipus)
    yield from (2**power for power in range((most - 1).bit_length()))
    yield most


def _more_ipus(work: Workload, tried: int) -> list[str]:
    enough = next((count for count in _counts(work) if count > tried and fastest_split(work, count)), None)
    if enough:
        return [f"ipus={enough}, which fits"]
    spans = work.tied_weights()
    widest = max(spans, key=lambda name: spans[name][1] - spans[name][0], default=None)
    if widest and spans[widest][1] - spans[widest][0] > len(work.nodes) / 2:
        return [f"stages by hand that put all users of {widest!r} on one IPU (no cut may fall between them)"]
    return []


def _shortfall(plan: Plan) -> str:
    ipu = max(plan.ipus, key=lambda ipu: ipu.memory.total)
    stages = [f"stage {k} ({s.first} to {s.last})" for k, s in enumerate(plan.stages) if s.ipu == ipu.index]
    part, nbytes = max(ipu.memory._asdict().items(), key=lambda item: item[1])
    tensors = "".join(f"\n  {name}: {info}, {size(nbytes)}" for name, info, nbytes in ipu.largest)
    return (
        f"{' with '.join(stages)} needs an estimated {size(ipu.memory.total)}, but one {plan.chip} IPU has "
        f"{size(plan.capacity)}. {_PARTS[part]} {size(nbytes)} of that. The largest tensors there are:{tensors}\n"
    )


def _advice(work: Workload, remedies: list[str]) -> str:
    info, room = work.model.info, work.chip.memory - RUNTIME_BYTES
    if work.training and not work.training.recompute:
        remedies.append("recompute=True")
    if sum(info[name].nbytes * (1 if info[name].dtype == FLOAT32 else -1) for name in work.spans) > 0:
        remedies.append('precision="float16"')
    oversized = [name for name in work.spans if work.is_weight(name) and info[name].nbytes > room]
    remedies.append(f"splitting {oversized[0]!r} into parts" if oversized else "a smaller micro-batch or input")
    return f"Try {', or '.join(remedies)}."
