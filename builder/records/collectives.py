"""Ops in which replicas meet. Their `host` rules take the array of each local replica, and give one to each."""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from ipu.builder.attributes import REPLICAS
from ipu.builder.enums import Enum
from ipu.builder.opsets import method
from ipu.builder.records import costs, ranges
from ipu.builder.records.common import DETACH
from ipu.builder.records.simulation import Machine
from ipu.ir.dtypes import Info
from ipu.ir.graph import GRAPHCORE, Graph, Node
from ipu.ir.inference import UnknownShape, require
from ipu.ir.record import Lacking, Method, Range, define, record_of

_GROUP, _OPERATOR, _GROUPING = "__collectiveCommGroup", "__collectiveOperator", "__collectiveReplicaGrouping"
_TYPES = ("float32", "float16", "int32", "uint32")


class CommGroupType(Enum):
    All, Consecutive, Orthogonal, Ungrouped = range(4)


class CommGroup(NamedTuple):
    type: CommGroupType = CommGroupType.All
    replicaGroupSize: int = 0


def assign_replicas(graph: Graph, count: int, first: int) -> None:
    """For a session to call, since a model does not say how it is replicated."""
    for node in graph.walk():
        if record_of(node).collective:
            node.attrs[REPLICAS] = [count, first]


def members(group: CommGroup, count: int, owner: object) -> np.ndarray:
    """A row of replica numbers for each group (commgroup.cpp)."""
    kind, replicas = CommGroupType(group.type), np.arange(count)
    size = {CommGroupType.All: count, CommGroupType.Ungrouped: 1}.get(kind, group.replicaGroupSize)
    require(size > 0 and count % size == 0, f"{owner}: groups of {size} do not divide the {count} replicas")
    return replicas.reshape(size, -1).T if kind == CommGroupType.Orthogonal else replicas.reshape(-1, size)


def _groups(node: Node) -> np.ndarray:
    return members(CommGroup(*node.attrs.get(_GROUP, ())), node.attrs.get(REPLICAS, (1, 0))[0], node)


def _group_size(node: Node) -> int:
    return _groups(node).shape[1] if REPLICAS in node.attrs else 1


def _reduce_shape(node: Node, x: Info) -> list[Info]:
    require(x.dtype.name in _TYPES, f"needs one of {', '.join(_TYPES)}")
    return [x]


def _needed_size(node: Node, x: Info) -> int:
    _reduce_shape(node, x)
    if REPLICAS not in node.attrs:
        raise UnknownShape("its shape depends on the number of replicas, which only a session knows", op=node.op)
    return _group_size(node)


def _gather_shape(node: Node, x: Info) -> list[Info]:
    return [Info((x.size * _needed_size(node, x),), x.dtype)]


def _scatter_shape(node: Node, x: Info) -> list[Info]:
    return [Info((-(-x.size // _needed_size(node, x)),), x.dtype)]


def _part(total: np.ndarray, rank: int, size: int) -> np.ndarray:
    return np.pad(total.reshape(-1), (0, -total.size % size)).reshape(size, -1)[rank]


def _summing(share: Callable[[np.ndarray, int, int], np.ndarray]) -> Any:
    """`share` gives a replica's result from its group's sum, its rank in the group and the group's size."""

    def host(node: Node, machine: Machine) -> Any:
        if node.attrs.get(_OPERATOR) or node.attrs.get(_GROUPING):
            raise NotImplementedError(f"{node}: only a sum over a CommGroup is simulated")
        groups, add = _groups(node), functools.partial(machine.overflows.added, where=node)
        places = {replica: place for place, replica in np.ndenumerate(groups)}

        def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
            local = dict(enumerate(arrays, node.attrs.get(REPLICAS, (1, 0))[1]))
            members = ([local[replica] for replica in group if replica in local] for group in groups)
            sums = [functools.reduce(add, own) if own else np.zeros_like(arrays[0]) for own in members]
            totals = machine.sum_over_instances(sums)
            return [share(totals[group], rank, groups.shape[1]) for group, rank in map(places.__getitem__, local)]

        return run

    return host


def _gathering(node: Node, machine: Machine) -> Any:
    if node.attrs.get(_GROUPING):
        raise NotImplementedError(f"{node}: only a CommGroup is simulated")
    groups, first = _groups(node), node.attrs[REPLICAS][1]
    homes = {replica: group for (group, _), replica in np.ndenumerate(groups)}

    def run(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Another instance's replicas stand as zeros, so that the sum over instances brings them."""
        local, nothing = dict(enumerate(arrays, first)), np.zeros_like(arrays[0])
        joined = [np.concatenate([local.get(replica, nothing).reshape(-1) for replica in group]) for group in groups]
        totals = machine.sum_over_instances(joined)
        return [totals[homes[replica]] for replica in local]

    return run


def _sum_range(node: Node, inputs: Sequence[Range]) -> Range:
    return ranges.derived(inputs[0].size * _group_size(node) ** 0.5, inputs)


def _attributes(given: dict[str, Any]) -> None:
    operator, group = given.pop("collectiveOperator"), given.pop("commGroup")
    given.update({_OPERATOR: operator, _GROUP: group and [int(number) for number in group]})


_METHOD: Method = method(arrange=_attributes, collectiveOperator=None, commGroup=None)
_FAMILY: dict[str, Any] = {
    "gradient": DETACH,
    "simulate": Lacking("the replicas meet on the host"),
    "collective": True,
}
define(
    GRAPHCORE,
    "ReplicatedAllReduce",
    shape=_reduce_shape,
    cost=costs.ring(_group_size, laps=2),
    range=_sum_range,
    host=_summing(lambda total, rank, size: total),
    methods={"replicatedallreduce": _METHOD},
    **_FAMILY,
)
define(
    GRAPHCORE,
    "ReplicatedReduceScatter",
    shape=_scatter_shape,
    cost=costs.ring(_group_size, laps=1),
    range=_sum_range,
    host=_summing(_part),
    methods={"replicatedreducescatter": _METHOD},
    **_FAMILY,
)
# PopART's builder has no method for it, so it is added with `customOp`.
define(
    GRAPHCORE,
    "ReplicatedAllGather",
    shape=_gather_shape,
    cost=costs.ring(_group_size, laps=1),
    range=ranges.same,
    host=_gathering,
    exact=True,
    **{**_FAMILY, "gradient": Lacking("Detach its result")},
)
