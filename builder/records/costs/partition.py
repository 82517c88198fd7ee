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

from ipu.builder.records.costs.tiles import FITTED, VECTOR_BYTES, WORKERS, exchange_cycles
from ipu.ir.record import Cost
from ipu.sdk import TILES

# The instructions that PopLibs' vertices spend outside their inner loops.
LOAD_CYCLES = 45  # for the supervisor to load one block of weights and start the workers
WORKER_CYCLES = 8  # for a worker to find its work
RUN_CYCLES = 16  # for it to start on a run of rows
NEARLY = 1.1  # as fast: the error of these cycles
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
    flipped: bool = False  # the weights must be transposed first, as for the gradient of a convolution's input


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


def plan(problem: Problem, allowance: float) -> Cost:
    """The fastest plan with no more temporary bytes on a tile than the allowance, or else the smallest.

    PopLibs may take any of those that are nearly as fast, and they differ widely in memory. So that is their mean.
    """
    if not all(problem[:4]) or not all(axis.outputs and axis.kernel for axis in problem.axes):
        return Cost()
    plans = good_plans(problem, False)
    if plans[1, plans[0].argmin()] > allowance:
        plans = good_plans(problem, True)
    plans = plans[:, plans[1] <= max(allowance, plans[1, 0])]
    cycles = plans[0].min()
    _, scratch, code = plans[:, plans[0] <= cycles * NEARLY].mean(axis=1)
    return Cost(float(cycles), int(scratch) * TILES, int(code))


@lru_cache(maxsize=4096)
def good_plans(problem: Problem, serial: bool) -> np.ndarray:
    """[cycles, temporary bytes of a tile, code] of the plans that no smaller one clearly beats, smallest first."""
    found = [_plans(problem, form, vertex, serial) for form in _forms(problem) for vertex in _vertices(problem, form)]
    plans = np.concatenate([*found, good_plans(problem, False)] if serial else found, axis=1)
    order = np.argsort(plans[1])
    cycles = plans[0, order]
    return plans[:, order[cycles <= np.minimum.accumulate(cycles) * NEARLY]]


def _forms(problem: Problem) -> Iterator[Form]:
    """An axis may be expanded: its kernel joins the input channels and its outputs the rows, which repeats inputs."""
    groups, rows, inputs, outputs = problem[:4]
    rows *= math.prod(axis.outputs // axis.spread or 1 for axis in problem.axes if axis.kernel == 1)
    *outer, tall, wide = Axis(), Axis(), *(axis for axis in problem.axes if axis.kernel > 1)
    rows, inputs = rows * math.prod(a.outputs for a in outer), inputs * math.prod(a.kernel for a in outer)
    weights = groups * inputs * outputs * tall.kernel * wide.kernel
    for kept in dict.fromkeys(itertools.product((tall, Axis()), (wide, Axis()))):
        more_rows = tall.outputs * wide.outputs // (kept[0].outputs * kept[1].outputs)
        more_inputs = tall.kernel * wide.kernel // (kept[0].kernel * kept[1].kernel)
        form = Form(groups, rows * more_rows, inputs * more_inputs, outputs, *kept, weights * problem.flipped)
        if more_inputs > 1:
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
    tiles = math.prod(np.ix_(*choices))
    picks = np.nonzero(tiles <= TILES)
    return [choice[pick] for choice, pick in zip(choices, picks)], tiles[picks]


def _plans(problem: Problem, form: Form, vertex: Vertex, serial: bool) -> np.ndarray:
    tall, wide, size = form.tall, form.wide, problem.itemsize
    counts = [-(-a // b) for a, b in zip((form.groups, form.inputs, form.outputs), vertex)]
    windowed = tall.kernel * wide.kernel > 1
    splits, tiles = _grid(
        *(_splits(count, False) for count in counts), _splits(tall.kernel, True), _splits(wide.outputs, True)
    )
    in_passes, out_passes = 1, 1
    if serial:
        passes = [(n, 1) for n in _PASSES if n <= counts[1]] + [(1, n) for n in _PASSES if n <= counts[2]]
        passes += [(n, n) for n in _PASSES[2:-1] if n <= min(counts[1:])]
        in_passes, out_passes = np.array(passes or [(1, 1)], float).T[..., None]

    # One tile's share. The rows, and the lines of the image, take the tiles that are left.
    group_split, in_split, out_split, kernel_split, wide_split = splits
    group_blocks = np.ceil(counts[0] / group_split)
    in_blocks, out_blocks = np.ceil(counts[1] / in_passes / in_split), np.ceil(counts[2] / out_passes / out_split)
    groups, inputs, outputs = group_blocks * vertex.groups, in_blocks * vertex.inputs, out_blocks * vertex.outputs
    lines = np.ceil(form.rows * tall.outputs / np.floor(TILES / tiles))
    line_split = np.ceil(form.rows * tall.outputs / lines)
    width, height = np.ceil(wide.outputs / wide_split), np.ceil(tall.kernel / kernel_split)
    taps = height * -(-wide.kernel // vertex.taps)
    images = np.ceil(lines / tall.outputs)
    patch = images * tall.reads(lines / images, height) * wide.reads(width, wide.kernel) if windowed else lines
    image, weights = groups * inputs * patch * size, groups * inputs * outputs * taps * vertex.taps * size
    sums = groups * outputs * lines * width
    partials = sums * problem.partial_size

    # A tile has its own part of each operand already, and two neighbours can receive the same image at once.
    sharers, depth = line_split * wide_split, in_split * kernel_split
    received = image * (1 - 1 / out_split) / (2 - out_split % 2) + weights * (1 - 1 / sharers)
    received = received + partials * (1 - 1 / depth)
    runs = np.ceil(lines / tall.spread / WORKERS) if windowed else 1
    rows = np.ceil(lines * width / (tall.spread * wide.spread) / WORKERS)
    block = LOAD_CYCLES + WORKERS * (WORKER_CYCLES + runs * RUN_CYCLES + rows * vertex.cycles)
    steps = 1 + np.maximum(np.searchsorted(_STAGE_DEPTHS, depth, "right"), problem.partial_size > size)
    cycles = group_blocks * in_blocks * out_blocks * taps * block + exchange_cycles(received)
    cycles = cycles + 2 * partials / VECTOR_BYTES  # to zero them, and to add them up or round them
    scratch = np.maximum(image + weights + partials, partials * (1 + (depth > 1)))
    if serial:  # each pass slices its operands, and adds to the result or updates a slice of it
        steps = steps + 2
        cycles = cycles + (image / out_split + weights / sharers + 2 * partials / depth) / VECTOR_BYTES
        scratch = scratch + (in_passes > 1) * out_passes * partials / depth
    cycles = (cycles + steps * FITTED.step_cycles) * in_passes * out_passes
    used = tiles * line_split
    if form.rearranged:
        elements = form.rearranged / used
        steps = steps + 1
        cycles = cycles + FITTED.step_cycles + exchange_cycles(elements * size) + elements * FITTED.rearrange_cycles
        scratch = np.maximum(scratch, 2 * elements * size / (in_passes * out_passes))
    code = used * (steps * FITTED.step_code + (out_split + sharers + depth) * FITTED.message_code)
    return np.stack(np.broadcast_arrays(cycles, scratch, code)).reshape(3, -1)
