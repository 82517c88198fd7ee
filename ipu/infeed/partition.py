"""Cutting arrays on the host: into equal shards for replicas, and into parts for a replica's cores."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, Iterable, Sequence, Tuple

import numpy as np

from ipu.errors import ShapeError

Region = Tuple[slice, ...]


@dataclass
class ShardingPolicy:
    """How one element of a queue is shared among replicas. A field is None until it is set or frozen."""

    number_of_shards: int | None
    shard_dimension: int | None


def regions(shape: Sequence[int], dims: Sequence[int]) -> list[Region]:
    """Where each part lies when axis i is cut `dims[i]` ways, first axis slowest.

    Slices are ceil(size / ways) wide, so the last ones may be short or empty.
    """
    if len(dims) > len(shape) and max(dims) > 1:
        raise ShapeError(f"partition: dims {list(dims)} has more axes than the shape {list(shape)}")
    axes = []
    for size, ways in zip(shape, itertools.chain(dims, itertools.repeat(1))):
        ways = max(ways, 1)
        width = -(-size // ways)
        axes.append([slice(min(i * width, size), min((i + 1) * width, size)) for i in range(ways)])
    return list(itertools.product(*axes))


def region_shape(region: Region) -> tuple[int, ...]:
    return tuple(axis.stop - axis.start for axis in region)


def partition_or_replicate_on_host(tensor: Any, dims: Sequence[int] | None) -> Iterable[Any]:
    """Cut an array or a tensor `dims[i]` ways along axis i, or repeat it forever if `dims` is None.

    Parts come in row-major order and are not padded: 5 rows cut 4 ways give 2, 2, 1 and 0.
    """
    if dims is None:
        return itertools.repeat(tensor)
    whole = tensor if hasattr(tensor, "shape") else np.asarray(tensor)
    return [whole[region] for region in regions(whole.shape, dims)]
