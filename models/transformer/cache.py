"""The keys and values of past tokens, in variables that stay on the device.

Each is [heads, slots * length, depth], so that writing a token is one DynamicUpdate along one axis. Attention reads
the cache as it was and the new tokens beside it. The write is then the cache's last use, and needs no copy.
"""

from __future__ import annotations

import functools
from typing import Any, Sequence

import numpy as np

from ipu import builder as bF
from ipu.builder.tensor import emit
from ipu.ir.graph import GRAPHCORE
from ipu.ir.weights import InMemory, Weight
from ipu.models.transformer.attention import Pair, attend, bias_of
from ipu.models.transformer.shares import Heads


class Cache:
    """Of one layer. A slot is a ring: the token at position p lies at p mod `length`."""

    def __init__(self, name: str, heads: Heads, slots: int, length: int, dtype: Any) -> None:
        self.slots, self.length = slots, length
        zeros = _zeros((heads.keys, slots * length, heads.depth), dtype)
        self._variables = [bF.variable(zeros, f"{name}/{part}", trainable=False) for part in ("keys", "values")]

    def read(self, slot: bF.Tensor | None = None) -> Pair:
        """All slots, or one."""
        pair = [x.reshape(len(x), self.slots, self.length, -1) for x in self._variables]
        if slot is None or self.slots == 1:
            return pair
        return [emit("DynamicSlice", x, _offset(slot), domain=GRAPHCORE, axes=[1], sizes=[1]) for x in pair]

    def write(self, pair: Pair, offsets: Sequence[bF.Tensor]) -> list[bF.Tensor]:
        """Each text's tokens from its offset on. Returns the assignments, which must be fetched."""
        written = []
        for variable, new in zip(self._variables, pair):
            whole, size = variable, new.shape[2]
            for offset, part in zip(offsets, bF.split(new.flatten(1, 2), len(offsets), axis=1)):
                whole = emit("DynamicUpdate", whole, offset, part, domain=GRAPHCORE, axes=[1], sizes=[size])
            written.append(bF.assign(variable, whole))
        return written

    def fill(self, slot: bF.Tensor, pair: Pair) -> list[bF.Tensor]:
        """Write a whole slot."""
        return self.write(pair, [_offset(slot * self.length)])

    def clear(self, slot: bF.Tensor) -> list[bF.Tensor]:
        where: Any = {"domain": GRAPHCORE, "axes": [1], "sizes": [self.length]}
        return [bF.assign(x, emit("DynamicZero", x, _offset(slot * self.length), **where)) for x in self._variables]


@functools.lru_cache(maxsize=8)
def _zeros(shape: tuple[int, ...], dtype: Any) -> Weight:
    """All layers start from the same weight, so that a bundle stores it once."""
    return InMemory(np.broadcast_to(np.zeros((), dtype), shape))


def _offset(x: bF.Tensor) -> bF.Tensor:
    return bF.cast(x.reshape(-1), "uint32")


def ring_length(window: int | None, longest: int, chunk: int) -> int:
    """A whole number of chunks, so that none wraps. Beyond a window, one more takes a chunk's padding."""
    return -(-min(longest, window + chunk if window else longest) // chunk) * chunk


class Step:
    """Some more tokens for each slot, or for one.

    Args:
        starts: [texts], how many tokens each has in the cache.
        tokens: how many each gets.
        slot: the one slot, if the step is not for all.
    """

    def __init__(self, starts: bF.Tensor, tokens: int, slot: bF.Tensor | None = None) -> None:
        self.texts, self.slot, self._starts = len(starts), slot, starts
        self.positions = starts[:, None] + bF.arange(tokens)
        self.writes: list[bF.Tensor] = []
        self._places: dict[tuple[int, int | None], tuple[bF.Tensor, list[bF.Tensor]]] = {}

    def prepare(self, cache: Cache, window: int | None, dtype: Any) -> None:
        """Work out the mask and the offsets for a kind of layer, ahead of the layers that share them."""
        if (cache.length, window) in self._places:
            return
        last = self._starts[:, None] - 1
        held = bF.concat([last - (last - bF.arange(cache.length)) % cache.length, self.positions], 1)[:, None]
        ages = self.positions[:, :, None] - held
        visible = (held > -1) & (ages > -1)
        visible = visible & (ages < window) if window else visible
        slots = bF.arange(self.texts) if self.slot is None else self.slot
        offsets = bF.split(_offset(slots * cache.length + self._starts % cache.length), self.texts, axis=0)
        self._places[cache.length, window] = bias_of(visible, dtype), offsets

    def attend(self, cache: Cache, window: int | None, query: bF.Tensor, new: Pair, cap: float | None) -> bF.Tensor:
        bias, offsets = self._places[cache.length, window]
        result = attend(query, [cache.read(self.slot), new], bias, cap)
        self.writes += cache.write(new, offsets)
        return result
