"""The planner for a convolution, of which a matrix product is the case without a kernel.

A plan gives each tile a block of the groups, rows, input channels and output channels. The tile receives its operands
and multiplies them into partial sums. Tiles that share a block of the result then add theirs up. Serial passes do this
for one part of the channels after another, in less memory. All plans of one form are costed at once, as arrays.
"""

from __future__ import annotations

import itertools
import math
from functools import lru_cache
from typing import Any, Iterator, NamedTuple

import numpy as np

from ipu.builder.records.costs.tiles import (
    FITTED,
    LEAST_BYTES,
    MESSAGE_BYTES,
    STEP_BYTES,
    VECTOR_BYTES,
    WORKERS,
    ceil_div,
    exchange_cycles,
    round_up,
)
from ipu.ir.record import Cost
from ipu.sdk import TILES

# The instructions that PopLibs' vertices spend outside their inner loops.
LOAD_CYCLES = 45  # for the supervisor to load one block of weights and start the workers
WORKER_CYCLES = 8  # for a worker to find its work
RUN_CYCLES = 16  # for it to start on a run of rows
REARRANGE_CYCLES = 0.5  # for each element that changes its order on a tile
NEARLY = 1.2  # times the cycles of our best plan, within which PopLibs' best may lie
_STAGE_DEPTHS = (2, 16, 125)  # from so many partial sums, their reduction takes one more stage
_SPLITS = np.unique(np.geomspace(1, TILES, 24).round())
_FEW_SPLITS = _SPLITS[[0, 1, 3, 5, 7, 10, 13]]
_PASSES = (2, 3, 4, 8, 16, 64, 256)


class Axis(NamedTuple):
    """A spatial axis."""

    outputs: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    spread: int = 1  # the distance between the inputs of a transposed convolution

    def reads(self, outputs: Any, kernel: Any) -> Any:
        """The inputs that so many neighbouring outputs and kernel positions need."""
        span = (outputs - 1) * self.stride + (kernel - 1) * self.dilation + 1
        return np.minimum(np.ceil(span / self.spread), outputs * kernel)


class Problem(NamedTuple):
    """For each group, [rows, inputs] times [inputs, outputs], at each position of the kernel on each axis."""

    groups: int
    rows: int
    inputs: int
    outputs: int
    itemsize: int
    partial_size: int
    axes: tuple[Axis, ...] = ()
    flipped: bool = False  # the weights must be transposed first, as for a gradient


class Vertex(NamedTuple):
    """A kernel of PopLibs: the block of weights that it holds, and the cycles in which a row passes through them."""

    groups: int
    inputs: int
    outputs: int
    taps: int  # neighbouring positions of the kernel
    cycles: int


class Form(NamedTuple):
    """A problem brought down to two axes, and the elements that had to be rearranged for it."""

    groups: int
    rows: int
    inputs: int
    outputs: int
    tall: Axis
    wide: Axis
    rearranged: float

    @property
    def windowed(self) -> bool:
        return self.tall.kernel * self.wide.kernel > 1


class Share(NamedTuple):
    """What the busiest tile has in one pass. Each field is an array, with an element for each plan."""

    image: Any  # elements
    weights: Any
    sums: Any
    cycles: Any  # to multiply them
    image_users: Any  # the tiles that have the same part of the image
    weight_users: Any
    depth: Any  # the tiles that have partial sums of the same results
    tiles: Any  # that are used at all
    in_passes: Any
    out_passes: Any


def plan(problem: Problem, allowance: float) -> Cost:
    """The fastest plan with no more temporary bytes on a tile than the allowance, which doubles until there is one.

    PopLibs may take any plan that is nearly as fast, and those differ widely in memory. So that is their mean.
    """
    if not all(problem[:4]) or not all(axis.outputs and axis.kernel for axis in problem.axes):
        return Cost()
    plans = good_plans(problem, False)
    if plans[1, plans[0].argmin()] > allowance:
        plans = good_plans(problem, True)
    allowance *= 2 ** max(math.ceil(math.log2(plans[1, 0] / allowance)), 0)
    plans = plans[:, plans[1] <= allowance]
    fastest = plans[0].min()
    likelihood = np.maximum(NEARLY - plans[0] / fastest, 0)
    _, scratch, code, steps = plans @ likelihood / likelihood.sum()
    return Cost(float(fastest + steps * FITTED.step_cycles), int(scratch) * TILES, int(code) * TILES)


@lru_cache(maxsize=4096)
def good_plans(problem: Problem, serial: bool) -> np.ndarray:
    """A tile's [cycles, temporary bytes, code, steps] in each plan that no smaller one clearly beats, by size.

    The cycles leave out what each step takes to start, as PopLibs does when it chooses.
    """
    found = [_plans(problem, form, vertex, serial) for form in _forms(problem) for vertex in _vertices(problem, form)]
    plans = np.concatenate([*found, good_plans(problem, False)] if serial else found, axis=1)
    order = np.argsort(plans[1])
    cycles = plans[0, order]
    return plans[:, order[cycles <= np.minimum.accumulate(cycles) * NEARLY]]


def _forms(problem: Problem) -> Iterator[Form]:
    """An axis may be expanded: its kernel joins the input channels and its outputs the rows, which repeats inputs."""
    groups, rows, inputs, outputs = problem[:4]
    rows *= math.prod(ceil_div(axis.outputs, axis.spread) for axis in problem.axes if axis.kernel == 1)
    *outer, tall, wide = Axis(), Axis(), *(axis for axis in problem.axes if axis.kernel > 1)
    rows, inputs = rows * math.prod(a.outputs for a in outer), inputs * math.prod(a.kernel for a in outer)
    weights = groups * inputs * outputs * tall.kernel * wide.kernel
    for kept in dict.fromkeys(itertools.product((tall, Axis()), (wide, Axis()))):
        more_rows = tall.outputs * wide.outputs // (kept[0].outputs * kept[1].outputs)
        more_inputs = tall.kernel * wide.kernel // (kept[0].kernel * kept[1].kernel)
        form = Form(groups, rows * more_rows, inputs * more_inputs, outputs, *kept, weights * problem.flipped)
        if more_inputs > 1 or any(axis.kernel > axis.outputs for axis in kept):  # as in the gradient of a weight
            image = groups * form.rows * form.inputs * math.prod(int(a.reads(a.outputs, a.kernel)) for a in kept)
            form = form._replace(rearranged=image + weights)
        yield form
        if kept == (Axis(), Axis()):  # a plain product, whose operands may change places
            result = groups * form.rows * outputs if problem.axes else 0
            yield form._replace(rows=outputs, outputs=form.rows, rearranged=form.rearranged + result)


def _vertices(problem: Problem, form: Form) -> Iterator[Vertex]:
    half, units = problem.itemsize == 2, 32 // problem.partial_size
    yield Vertex(1, 16, units, 1, 4) if half else Vertex(1, 8, 16, 1, 8)  # the matrix unit
    if form.inputs < 16 and form.wide.kernel > 1:  # it makes up for few channels with four positions of the kernel
        yield Vertex(1, 4, units, 4, 4) if half else Vertex(1, 2, 16, 4, 8)
    if problem.outputs < 4:
        yield Vertex(4 if half else 1, 1, 1, 1, 2)  # plain multiply-adds
        if half and form.wide.kernel > 1:
            yield Vertex(4, 1, 1, 4, problem.partial_size // 2)  # the slim convolution instruction


@lru_cache(maxsize=1024)
def _splits(blocks: int, few: bool) -> np.ndarray:
    """Numbers of parts to cut so many blocks into, none of which a smaller number would equal."""
    return np.unique(np.ceil(blocks / np.ceil(blocks / (_FEW_SPLITS if few else _SPLITS))))


def _grid(*choices: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """Every combination that one IPU has the tiles for, and their number."""
    tiles: Any = math.prod(np.ix_(*choices))
    picks = np.nonzero(tiles <= TILES)
    return [choice[pick] for choice, pick in zip(choices, picks)], tiles[picks]


def _divide(form: Form, vertex: Vertex, serial: bool) -> Share:
    tall, wide = form.tall, form.wide
    counts = [ceil_div(size, grain) for size, grain in zip((form.groups, form.inputs, form.outputs), vertex)]
    choices = [*(_splits(count, False) for count in counts), _splits(tall.kernel, True), _splits(wide.outputs, True)]
    (group_split, in_split, out_split, kernel_split, wide_split), tiles = _grid(*choices)
    in_passes, out_passes = 1, 1
    if serial:
        passes = [(n, 1) for n in _PASSES if n <= counts[1]] + [(1, n) for n in _PASSES if n <= counts[2]]
        passes += [(n, n) for n in _PASSES[2:-1] if n <= min(counts[1:])]
        in_passes, out_passes = np.array(passes or [(1, 1)], float).T[..., None]
    groups = np.ceil(counts[0] / group_split) * vertex.groups
    inputs = np.ceil(counts[1] / in_passes / in_split) * vertex.inputs
    outputs = np.ceil(counts[2] / out_passes / out_split) * vertex.outputs
    width, height = np.ceil(wide.outputs / wide_split), np.ceil(tall.kernel / kernel_split)

    # The rows, and the lines of the image, take the tiles that are left.
    lines = np.ceil(form.rows * tall.outputs / np.floor(TILES / tiles))
    line_split, images = np.ceil(form.rows * tall.outputs / lines), np.ceil(lines / tall.outputs)
    patch, runs = lines, 1
    if form.windowed:
        patch = images * tall.reads(lines / images, height) * wide.reads(width, wide.kernel)
        runs = np.ceil(lines / tall.spread / WORKERS)
    weights = groups * inputs * outputs * height * round_up(wide.kernel, vertex.taps)
    rows = np.ceil(lines * width / (tall.spread * wide.spread) / WORKERS)
    block_cycles = LOAD_CYCLES + WORKERS * (WORKER_CYCLES + runs * RUN_CYCLES + rows * vertex.cycles)
    return Share(
        image=groups * inputs * patch,
        weights=weights,
        sums=groups * outputs * lines * width,
        cycles=weights / math.prod(vertex[:4]) * block_cycles,
        image_users=out_split,
        weight_users=line_split * wide_split,
        depth=in_split * kernel_split,
        tiles=tiles * line_split,
        in_passes=in_passes,
        out_passes=out_passes,
    )


def _plans(problem: Problem, form: Form, vertex: Vertex, serial: bool) -> np.ndarray:
    if vertex.taps > 1:  # it needs its inputs side by side, so the zeros between them are written out
        form = form._replace(tall=form.tall._replace(spread=1), wide=form.wide._replace(spread=1))
    size, tile = problem.itemsize, _divide(form, vertex, serial)
    image, weights, partials = tile.image * size, tile.weights * size, tile.sums * problem.partial_size
    passes = tile.in_passes * tile.out_passes

    # A tile has its own part of each operand already, and two neighbours can receive the same image at once.
    received = image * (1 - 1 / tile.image_users) / (2 - tile.image_users % 2) + weights * (1 - 1 / tile.weight_users)
    received = received + partials * (1 - 1 / tile.depth)
    cycles = tile.cycles + exchange_cycles(received) + 2 * partials / VECTOR_BYTES  # zeroed, then added up or rounded
    stages = np.searchsorted(_STAGE_DEPTHS, tile.depth, "right")
    steps = 1 + np.maximum(stages, problem.partial_size > size)

    copies = image * (1 + (vertex.taps > 1)) + weights  # the image is padded for such a kernel, in a second copy
    if not (form.windowed or form.rearranged or serial):  # what one tile alone uses is read where it lies
        copies = image * (tile.image_users > 1) + weights * (tile.weight_users > 1)
    buffers = 1 + (vertex.groups > 1)  # those kernels sum in a buffer of their own
    scratch = np.maximum(copies + buffers * partials, partials * (1 + (tile.depth > 1)))

    if serial:  # each pass slices its operands, and adds to the result or updates a slice of it
        sliced = image / tile.image_users + weights / tile.weight_users + 2 * partials / tile.depth
        steps, cycles = steps + 2, cycles + sliced / VECTOR_BYTES
        scratch = scratch + (tile.in_passes > 1) * tile.out_passes * partials / tile.depth
    cycles, run = cycles * passes, steps * passes
    if form.rearranged:
        elements, steps, run = form.rearranged / tile.tiles, steps + 1, run + 1
        cycles = cycles + exchange_cycles(elements * size) + elements * REARRANGE_CYCLES
        scratch = np.maximum(scratch, 2 * elements * size / passes)
    # An operand comes from the tiles that use it, unless it is too small to be spread over them all.
    senders = np.minimum(tile.image_users, image / LEAST_BYTES) + np.minimum(tile.weight_users, weights / LEAST_BYTES)
    senders = senders + stages * tile.depth ** (1 / np.maximum(stages, 1))
    code = steps * STEP_BYTES + senders * MESSAGE_BYTES
    return np.stack(np.broadcast_arrays(cycles, scratch, code, run)).reshape(4, -1)
