"""Ops that leave their operand spread evenly over the tiles, and have no planner."""

from __future__ import annotations

import math
from typing import Callable

from ipu.builder.records.costs.tiles import (
    GROUP,
    VECTOR_BYTES,
    WORKERS,
    ceil_div,
    held,
    in_turn,
    on_fullest_tile,
    step,
)
from ipu.ir.dtypes import Info
from ipu.ir.graph import Node
from ipu.ir.record import Cost
from ipu.sdk import TILES

# The instructions of PopLibs' vertices.
SUM_CYCLES = 12  # to start one result of a reduction, and to store it
POOL_CYCLES, UNPOOL_CYCLES = 3, 5  # for one vector at one position of a pool's window, and for a maximum's gradient
LINE_CYCLES = 48  # for a worker to start on a line of the image
SWAP_CYCLES = 14  # to compare two keys, and swap them and their indices
BYTE_CAST_CYCLES = 2  # to make a float of an 8-bit integer, for which there is no vector instruction
CODELET_BYTES = 1024  # the machine code of a vertex compiled from C++


def over(info: Info, passes: float = 1) -> Cost:
    """One step that loads and stores each element, so many times."""
    return step(passes * on_fullest_tile(info) / VECTOR_BYTES)


def elementwise(passes: int) -> Callable[[Node], Cost]:
    """So many passes over the data, in which each element's result stays on its tile."""

    def cost(node: Node) -> Cost:
        moved = held(node.inputs) + held(node.outputs)
        return step(passes * moved / (2 * VECTOR_BYTES))._replace(in_place=True)

    return cost


def casting(node: Node) -> Cost:
    x, y = node.inputs[0].info, node.outputs[0].info
    if x.dtype.kind in "iu" and x.dtype.itemsize == 1 and y.dtype.kind == "f":
        return step(BYTE_CAST_CYCLES * on_fullest_tile(x))
    return elementwise(1)(node)


def exchanging(*, picks: bool = False) -> Callable[[Node], Cost]:
    """Data is sent to other tiles and put in order there. If the op `picks`, only the elements asked for move."""

    def cost(node: Node) -> Cost:
        written = held(node.outputs)
        return step(written / VECTOR_BYTES, received=written if picks else held(node.inputs), messages=GROUP)

    return cost


def updating(node: Node) -> Cost:
    """Only the part that is written moves. If the rest must be kept as well, the planner adds its copy."""
    whole, sizes = node.inputs[0].info, dict(zip(node.attrs["axes"], node.attrs["sizes"]))
    part = on_fullest_tile(Info(tuple(sizes.get(axis, n) for axis, n in enumerate(whole.shape)), whole.dtype))
    return step(part / VECTOR_BYTES, received=part, messages=GROUP)._replace(in_place=True)


def summing(info: Info, results: int) -> Cost:
    """Each tile reduces what it has to float32 partial sums, and the tiles that share a result combine theirs."""
    share = on_fullest_tile(info)
    elements = share // info.dtype.itemsize
    sums = min(max(ceil_div(results, TILES), GROUP), results, elements)
    depth = ceil_div(info.size, elements) * sums / results if sums else 0
    local = step(share / VECTOR_BYTES + SUM_CYCLES * ceil_div(sums, 4), scratch=4 * sums)
    stages = (depth > 1) + (depth > 32)
    fan = depth ** (1 / stages) if stages else 0
    return in_turn(local, *[step(sums + fan, received=4 * max(sums, fan), messages=fan, scratch=4 * sums)] * stages)


def reduction(node: Node) -> Cost:
    x = node.inputs[0].info
    return summing(x, node.outputs[0].info.size)._replace(gradients=lambda: over(x, 2))


def normalising(statistics: Callable[[Node], int], passes: int) -> Callable[[Node], Cost]:
    """A norm or a softmax: two reductions to so many `statistics`, each sent back and applied in so many passes."""

    def cost(node: Node) -> Cost:
        x = node.inputs[0].info
        half = in_turn(summing(x, statistics(node)), step(received=4 * GROUP, messages=GROUP), over(x, passes))
        whole = in_turn(half, half)
        # The gradient keeps the normalised input beside its own result.
        return whole._replace(gradients=lambda: in_turn(whole, step(scratch=on_fullest_tile(x)), over(x, passes)))

    return cost


def pool(node: Node) -> Cost:
    """A tile takes some channels of a square of results, and receives the part of the image under it."""
    x, y, kernel = node.inputs[0].info, node.outputs[0].info, node.attrs["kernel_shape"]
    strides, lanes = node.attrs.get("strides", [1] * len(kernel)), VECTOR_BYTES // x.dtype.itemsize
    planes, area = x.shape[0] * ceil_div(x.shape[1], lanes), math.prod(y.shape[2:])
    vectors = ceil_div(planes * area, TILES)
    if not vectors:
        return Cost()
    side = min(vectors, area) ** (1 / len(kernel))
    patch = vectors * VECTOR_BYTES * math.prod(((side - 1) * s + k) / side for s, k in zip(strides, kernel))

    def sweep(cycles: int, received: float, written: Info) -> Cost:
        """The results are then copied to the tiles where they stay."""
        work = math.prod(kernel) * WORKERS * (ceil_div(vectors, WORKERS) * cycles + LINE_CYCLES)
        result = on_fullest_tile(written)
        window = step(work + result / VECTOR_BYTES, received=received, messages=GROUP, scratch=result)
        return in_turn(window, step(result / VECTOR_BYTES, received=result, messages=GROUP))

    def gradients() -> Cost:
        """A maximum is found again, by comparing the input with the result."""
        halo = vectors * VECTOR_BYTES * math.prod((side + k / s - 1) / side for s, k in zip(strides, kernel))
        if node.op == "MaxPool":
            return sweep(UNPOOL_CYCLES, on_fullest_tile(x) + 2 * halo, x)
        return sweep(POOL_CYCLES, halo, x)

    return sweep(POOL_CYCLES, patch, y)._replace(gradients=gradients)


def sorting(node: Node) -> Cost:
    """A bitonic network on float32 keys and their indices. It sorts runs of k, then merges them and drops half."""
    x, axis = node.inputs[0].info, node.attrs.get("axis", -1)
    depth, kept = (math.ceil(math.log2(max(info.shape[axis], 1))) for info in (x, node.outputs[0].info))
    keys = on_fullest_tile(x) / x.dtype.itemsize

    def compare(keys: float) -> Cost:
        return step(SWAP_CYCLES * keys / 2, received=8 * keys, messages=4, scratch=8 * keys)

    merges = [compare(keys / 2**level) for level in range(depth - kept) for _ in range(kept + 1)]
    cost = in_turn(over(x, 4), *[compare(keys)] * (kept * (kept + 1) // 2), *merges)
    return cost._replace(gradients=lambda: in_turn(over(x), compare(keys)))


def program(cycles: float, tile_bytes: int, steps: int, codelets: int) -> Cost:
    """A custom op, from what its program did on the host stand-in."""
    return Cost(cycles, tile_bytes * TILES, steps * step(messages=GROUP).code + codelets * CODELET_BYTES * TILES)
