"""Collectives. The replicas form a ring, and each passes a share of the tensor to its neighbour at every step."""

from __future__ import annotations

from typing import Callable

from ipu.builder.records.costs.tiles import GROUP, VECTOR_BYTES, on_fullest_tile, step
from ipu.ir.graph import Node
from ipu.ir.record import Cost


def ring(replicas: Callable[[Node], int], laps: int) -> Callable[[Node], Cost]:
    """A lap either sums the shares or hands them round. Its steps are a loop, so their code is there once."""

    def cost(node: Node) -> Cost:
        count, whole = replicas(node), max((node.inputs[0].info, node.outputs[0].info), key=lambda x: x.nbytes)
        share, hops = on_fullest_tile(whole) / count, laps * (count - 1)
        each = step(share / VECTOR_BYTES, received=share, messages=GROUP, scratch=on_fullest_tile(whole))
        return Cost(hops * each.cycles, each.scratch, laps * each.code, hops=hops, sent=hops * whole.nbytes / count)

    return cost
