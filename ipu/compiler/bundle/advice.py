"""Why a plan does not fit, and what would help. Each remedy is planned before it is suggested."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any, Callable, Iterator, Sequence

from ipu.compiler.passes.halving import halve
from ipu.compiler.passes.split_weights import obstacles
from ipu.compiler.passes.target import Target
from ipu.compiler.planning.memory import VERDICTS, bounds
from ipu.compiler.planning.plan import Plan, size
from ipu.errors import CompileError
from ipu.ir.dtypes import FLOAT16, FLOAT32
from ipu.ir.extents import Extents
from ipu.ir.graph import Module
from ipu.sdk import TILES

_PARTS = {
    "weights": "Weights take",
    "optimizer": "Gradients and optimizer state take",
    "code": "Code takes",
    "activations": "Activations take",
    "buffers": "Buffers for links and streams take",
    "stash": "Activations kept for the backward pass take",
}
_WORTH = 0.95  # of its bytes, which a remedy must bring the fullest tile below
Change = Callable[[Module, Target], Target]  # it may change the module too


def shortfall(plan: Plan) -> str:
    ipu = plan.fullest
    stages = [f"stage {k} ({s.first} to {s.last})" for k, s in enumerate(plan.stages) if s.ipu == ipu.index]
    part, nbytes = max(ipu.memory._asdict().items(), key=lambda item: item[1])
    tensors = "".join(f"\n  {name}: {info}, {size(nbytes)}" for name, info, nbytes in ipu.largest)
    needed, room = sum(each.memory.total for each in plan.ipus), len(plan.ipus) * plan.capacity
    excess = (
        f" In all it needs {size(needed)} and {len(plan.ipus)} IPUs have {size(room)}, which it exceeds by "
        f"{size(needed - room)} ({needed / room:.1f} times as much)."
    )
    return (
        f"{' with '.join(stages)} needs an estimated {size(ipu.memory.total)}, and one {plan.chip} IPU has "
        f"{size(plan.capacity)}. That is {' to '.join(map(size, ipu.tile_range))} on a tile of "
        f"{size(plan.capacity / TILES)}. {_PARTS[part]} {size(nbytes)} of it."
        f"{excess * (needed > room > plan.capacity)} The largest tensors at its peak, {ipu.peak}, are:{tensors}"
    )


def bounds_advice(extents: Extents) -> str:
    lines = [
        f"\n  {site!r} has room for {length:,}, which makes a tensor of {size(nbytes)}"
        for site, (length, nbytes) in list(extents.sites.items())[:3]
    ]
    heading = "\nA lower bound, with `bounds=` or --bound NODE=N, shrinks all that follows a node:"
    return heading + "".join(lines) if lines else ""


def advice(source: Module, target: Target, plan: Plan, replan: Callable[[Module, Target], Plan], by_hand: bool) -> str:
    """Each remedy that helps, and all of those together if none is enough. `replan` may change its module."""
    found: list[tuple[int, str]] = []

    def attempt(name: str, changes: Sequence[Change], best: Plan) -> Plan | None:
        """The plan with these changes, if it is clearly better than `best`."""
        module, other = source.copy(), target
        try:
            for change in changes:
                other = change(module, other)
            better = replan(module, other)
        except CompileError:
            return None
        if better.verdict != "fits" and better.fullest.tile_bytes >= _WORTH * best.fullest.tile_bytes:
            return None
        full = better.fullest.tile_bytes * TILES / plan.capacity
        outcome = {"fits": "fits", "tight": "is tight"}.get(better.verdict, f"leaves it at {full:.0%}")
        remedy, depth = name.format(len(better.ipus)), 2 * len(better.stages) - 1
        if better.training and better.accumulation < depth:
            remedy += f" with an accumulation of {depth}"
        found.append((VERDICTS.index(better.verdict), f"{remedy}, which {outcome}"))
        return better

    if not by_hand and (target.ipus != "auto" or target.layers_per_ipu):
        attempt("ipus={0} (--ipus {0})" + " in place of layers_per_ipu" * bool(target.layers_per_ipu), [_free], plan)
    target = replace(target, ipus=len(plan.ipus) if target.ipus == "auto" and not by_hand else target.ipus)
    helpful = [(name, change, x) for name, change in _remedies(source, target) if (x := attempt(name, [change], plan))]
    if len(helpful) > 1:
        names, changes, plans = zip(*helpful)
        if all(each.verdict != "fits" for each in plans):
            attempt(" with ".join(names), changes, min(plans, key=lambda each: each.fullest.tile_bytes))
    remedies = [text for _, text in sorted(found, key=lambda each: each[0])]
    memory = plan.fullest.memory
    remedies += itertools.islice(obstacles(source, target), 1)
    lasting = memory._replace(activations=0, buffers=0, stash=0)
    if bounds(lasting, 0)[1] < plan.capacity and lasting.total < _WORTH * memory.total:
        inputs = (value.info.shape for graph in source.entries.values() for value in graph.inputs)
        remedies.append(f"a smaller {'micro-batch or ' * any(shape[:1] > (1,) for shape in inputs)}input")
    if by_hand and min(ipu.tile_bytes for ipu in plan.ipus) < 0.8 * plan.fullest.tile_bytes:
        remedies.append(f"moving ops out of IPU {plan.fullest.index}")
    return f"Try {'; or '.join(remedies)}." if remedies else "No setting would help on these IPUs."


def _free(module: Module, target: Target) -> Target:
    settings = replace(target.settings, memory_proportion=None) if target.settings.listed else target.settings
    return replace(target, ipus="auto", layers_per_ipu=None, places={}, settings=settings)


def _changing(part: str, **fields: Any) -> Change:
    return lambda module, target: replace(target, **{part: replace(getattr(target, part), **fields)})


def _halved(module: Module, target: Target) -> Target:
    halve(module, (), target.training)
    return target


def _remedies(source: Module, target: Target) -> Iterator[tuple[str, Change]]:
    """What is not set yet, each with the name that it has in Python and on the command line."""
    settings, training = target.settings, target.training
    if training and not training.recompute:
        yield "recompute=True (--recompute)", _changing("training", recompute=True)
    dtypes, states = (
        {value.info.dtype for graph in source.entries.values() for value in graph.values()},
        training and training.optimizer_states,
    )
    changes = [
        (settings.memory_proportion is not None, "memory_proportion", None, "--memory-proportion auto"),
        (not settings.serialize, "serialize", True, "in Python"),
        (training and not settings.decompose_sums, "decompose_sums", True, "in Python"),
        (states and target.replicas > 1 and not settings.shard, "shard", True, "--shard"),
        (states and target.chip.streaming_rate and not settings.offload, "offload", True, "--offload"),
        (FLOAT16 in dtypes and settings.partials != "float16", "partials", "float16", "--partials float16"),
    ]
    for _, key, value, flag in (change for change in changes if change[0]):
        yield f"Settings({key}={value!r}) ({flag})", _changing("settings", **{key: value})
    if FLOAT32 in dtypes and not any(target.float32):
        yield 'precision="float16" (--precision float16)', _halved
