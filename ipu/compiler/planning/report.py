"""A Plan as rows of a table and as a picture."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import Any

import numpy as np

from ipu.compiler.planning.memory import Memory
from ipu.compiler.planning.plan import Plan, size
from ipu.errors import Error
from ipu.files import PathLike, atomic_path
from ipu.sdk import TILES

PICTURE_FORMATS = ("png", "svg", "pdf")
_NAME_WIDTH = 32
_LISTED_NODES = 12  # for each reason


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:,.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"


def summary(plan: Plan) -> str:
    if not plan.stages or not plan.interval:
        return "There is nothing to run."
    count, copies = plan.ipus[-1].index + 1, f"{plan.replicas} replicas of " * (plan.replicas > 1)
    copies += f"{plan.tensor_parallel} tensor-parallel replicas of " * (plan.tensor_parallel > 1)
    verdict = {"fits": "fits", "tight": "TIGHT, it may not fit", "overflows": "OVERFLOWS, it DOES NOT FIT"}[
        plan.verdict
    ]
    steps = f" with {plan.accumulation} to a step" * plan.training
    return (
        f"Estimate for {copies}{count} {plan.chip} IPU{'s' * (count > 1)}: {verdict}, "
        f"{plan.throughput:,.1f} micro-batches a second{steps}, latency {duration(plan.latency)}"
    )


def fullest_tile(plan: Plan) -> str:
    ipu = plan.fullest
    lines = [
        f"The fullest tile is on IPU {ipu.index}, with about {size(ipu.tile_bytes)} "
        f"({' to '.join(map(size, ipu.tile_range))}) of {size(plan.capacity / TILES)}.",
        f"The largest tensors at its peak{f', {ipu.peak}' * bool(ipu.peak)}:",
    ]
    return "\n".join([*lines, *(f"  {name}: {info}, {size(nbytes)}" for name, info, nbytes in ipu.largest)])


def float32_nodes(plan: Plan) -> str:
    """The nodes that the conversion to float16 left alone, by reason, with the rarest reason first."""
    groups: dict[str, list[str]] = {}
    for node, reason in plan.float32.items():
        groups.setdefault(reason, []).append(node)
    lines = [f"Kept in float32: {len(plan.float32):,} node{'s' * (len(plan.float32) != 1)}"]
    for reason, nodes in sorted(groups.items(), key=lambda group: len(group[1])):
        more = len(nodes) - _LISTED_NODES
        names = ", ".join(nodes[:_LISTED_NODES]) + f", and {more:,} more, which --json lists" * (more > 0)
        lines.append(f"  {len(nodes):,} because {reason}:")
        lines += (f"    {line}" for line in textwrap.wrap(names, 112, break_long_words=False, break_on_hyphens=False))
    return "\n".join(lines)


def stage_table(plan: Plan) -> tuple[list[str], list[list[Any]]]:
    header = ["stage", "IPU", "nodes", "from", "to", "compute", "links", "host", "total", "sends"]
    rows = []
    for index, stage in enumerate(plan.stages):
        times = map(duration, (stage.compute_seconds, stage.link_seconds, stage.host_seconds, stage.seconds))
        rows.append(
            [index, stage.ipu, stage.nodes, _tail(stage.first), _tail(stage.last), *times, size(stage.sent_bytes)]
        )
    return header, rows


def _tail(name: str) -> str:
    return name if len(name) <= _NAME_WIDTH else f"...{name[3 - _NAME_WIDTH :]}"


def _parts(plan: Plan) -> list[str]:
    return [part for part in Memory._fields if plan.training or part not in ("optimizer", "stash")]


def memory_table(plan: Plan) -> tuple[list[str], list[list[Any]]]:
    rows = []
    for ipu in plan.ipus:
        sizes = [size(getattr(ipu.memory, part)) for part in (*_parts(plan), "total")]
        low, high = (nbytes * TILES / plan.capacity for nbytes in ipu.tile_range)
        rows.append([ipu.index, *sizes, ipu.memory_proportion, f"{low:.0%} to {high:.0%}", plan.verdict_on(ipu)])
    return ["IPU", *_parts(plan), f"of {size(plan.capacity)}", "proportion", "fullest tile", "verdict"], rows


def picture_format(path: PathLike) -> str:
    kind = Path(path).suffix[1:].lower()
    if kind not in PICTURE_FORMATS:
        raise Error(f"{path}: a picture's name must end with one of .{', .'.join(PICTURE_FORMATS)}")
    return kind


def draw(plan: Plan, path: PathLike) -> None:
    """Write memory per IPU beside the pipeline's timeline, in the format that `path` ends with."""
    from matplotlib.figure import Figure

    kind = picture_format(path)
    figure = Figure(figsize=(13, 2.6 + 0.35 * len(plan.ipus)), constrained_layout=True)
    figure.suptitle(summary(plan))
    memory, timeline = figure.subplots(1, 2, sharey=True, gridspec_kw={"width_ratios": [2, 3]})
    memory.set_yticks([ipu.index for ipu in plan.ipus], [f"IPU {ipu.index}" for ipu in plan.ipus])
    memory.invert_yaxis()
    _draw_memory(plan, memory)
    _draw_timeline(plan, timeline)
    with atomic_path(path) as partial:
        figure.savefig(partial, format=kind, dpi=110)


def _draw_memory(plan: Plan, axes: Any) -> None:
    left = [0.0] * len(plan.ipus)
    for part in _parts(plan):
        widths = [getattr(ipu.memory, part) / 2**20 for ipu in plan.ipus]
        axes.barh([ipu.index for ipu in plan.ipus], widths, 0.7, left, label=part)
        left = [start + width for start, width in zip(left, widths)]
    low, high = (np.array([ipu.tile_range[side] for ipu in plan.ipus]) * TILES / 2**20 for side in (0, 1))
    places = [ipu.index for ipu in plan.ipus]
    axes.errorbar((low + high) / 2, places, xerr=(high - low) / 2, fmt="none", color="black", capsize=3, label="range")
    axes.axvline(plan.capacity / 2**20, color="black", linestyle="--", label="capacity")
    axes.set_xlim(left=0)
    axes.set_xlabel("estimated memory (MiB)")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncol=5, frameon=False, fontsize="small")


def _draw_timeline(plan: Plan, axes: Any) -> None:
    """The stages move in step, from filling the pipeline to draining it. A colour follows one micro-batch."""
    count, tick = len(plan.stages), plan.interval * 1e3
    # (step, stage, share of its time): the backward pass returns through the stages, and takes about twice as long.
    passes = [(step, stage, 1 / 3 if plan.training else 1) for step, stage in enumerate(plan.stages)]
    passes += [(2 * count - 2 - step, stage, 2 / 3) for step, stage in enumerate(plan.stages) if plan.training]
    if not plan.pipelined:
        passes = [(0, stage, 1) for stage in plan.stages]
    busy: dict[tuple[int, int], float] = {}
    for step, stage, share in passes:
        bars, links = [], []
        for batch in range(len(passes) + 2):
            lane = (stage.ipu if plan.pipelined else 0, step + batch)
            start = busy.get(lane, (step + batch) * tick)
            compute, whole = stage.compute_seconds * 1e3 * share, stage.seconds * 1e3 * share
            busy[lane] = start + whole
            bars.append((start, compute))
            links.append((start + compute, whole - compute))
        band, colours = (stage.ipu - 0.35, 0.7), [f"C{batch % 7}" for batch in range(len(bars))]
        axes.broken_barh(bars, band, facecolors=colours, alpha=0.55 if share == 2 / 3 else 1)
        axes.broken_barh(links, band, facecolors="lightgrey")
    legend = "a colour is a micro-batch, grey is links and host" + ", pale is backward" * plan.training
    axes.set_title(legend, fontsize="small")
    axes.set_xlabel("estimated time (ms)")
