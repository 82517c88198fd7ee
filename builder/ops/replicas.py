"""Tensor parallelism: replicas that each hold a part of the weights, and the ops in which they join their results."""

from __future__ import annotations

from typing import Any, Sequence

from ipu.builder.attributes import REPLICAS
from ipu.builder.graph import current_graph, op
from ipu.builder.ops.creation import variable
from ipu.builder.ops.shapes import reshape
from ipu.builder.tensor import Tensor, emit
from ipu.errors import ShapeError
from ipu.ir.graph import GRAPHCORE
from ipu.ir.weights import PerReplica, Stacked, as_weight


def _settle(count: int | None = None) -> int:
    """The graph's number of replicas, which the first call of any op here decides."""
    graph = current_graph()
    graph.tensor_parallel = graph.tensor_parallel or count or 1
    return graph.tensor_parallel


@op
def per_replica(parts: Sequence[Any], name: str | None = None, *, dtype: Any = None) -> Tensor:
    """A variable of the parts' shape, of which replica i holds `parts[i]`: an array, which is not copied, or a weight.

    The graph then runs on one replica for each part. All get the same feeds, and the fetches come from the first.
    """
    weights = [as_weight(part, dtype, f"part {index} of {name or 'the weight'!r}") for index, part in enumerate(parts)]
    count, infos = len(weights), list(dict.fromkeys(str(weight.info) for weight in weights))
    if not count or count & (count - 1):
        raise ShapeError(f"replicas come in powers of two, so it needs 1, 2, 4, 8, ... parts, not {count}", got=[])
    if len(infos) > 1:
        raise ShapeError(f"the parts need one shape and dtype, not {' and '.join(infos)}", got=[])
    if _settle(count) != count:
        raise ShapeError(
            f"has {count} parts, but the graph is for {_settle()} already. Give every call as many, and make the "
            "first before any all_reduce or all_gather",
            got=[],
        )
    return variable(weights[0] if count == 1 else PerReplica(Stacked(weights)), name)


def _collective(name: str, x: Tensor) -> Tensor:
    return x if _settle() == 1 else emit(name, x, domain=GRAPHCORE, **{REPLICAS: [_settle(), 0]})  # type: ignore[arg-type]


@op
def all_reduce(x: Tensor) -> Tensor:
    """The sum of `x` over the replicas of `per_replica`, on each of them."""
    return _collective("ReplicatedAllReduce", x)


@op
def all_gather(x: Tensor) -> Tensor:
    """The `x` of every replica of `per_replica`, along a new first axis, on each of them."""
    return reshape(_collective("ReplicatedAllGather", x), [_settle(), *x.shape])
