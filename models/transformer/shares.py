"""Which channels of a layer each replica computes under tensor parallelism.

A share is [replicas, channels of each]. Where they do not divide evenly, -1 stands for a channel of zeros.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


def replicas_for(parts: int) -> int:
    """A pod gives out replicas in powers of two."""
    return 1 << (parts - 1).bit_length()


def in_turn(count: int, replicas: int) -> np.ndarray:
    places = np.arange(-(-count // replicas) * replicas)
    return np.where(places < count, places, -1).reshape(replicas, -1)


class Heads(NamedTuple):
    """Each replica has `keys` key-value heads, and equally many heads of queries for each."""

    keys: int
    depth: int
    query_share: np.ndarray
    key_share: np.ndarray


def shared_heads(heads: int, key_heads: int, depth: int, replicas: int) -> Heads:
    """With more replicas than key-value heads, several hold the same one and divide its queries."""
    group = heads // key_heads
    pieces = in_turn(group, min(max(replicas // key_heads, 1), group))
    units = in_turn(key_heads * len(pieces), replicas)
    keys, within = np.where(units < 0, -1, units // len(pieces)), pieces[units % len(pieces)]
    queries = np.where((keys[..., None] < 0) | (within < 0), -1, keys[..., None] * group + within)

    def channels(chosen: np.ndarray) -> np.ndarray:
        return np.where(chosen[..., None] < 0, -1, chosen[..., None] * depth + np.arange(depth)).reshape(replicas, -1)

    return Heads(units.shape[1], depth, channels(queries), channels(keys))
