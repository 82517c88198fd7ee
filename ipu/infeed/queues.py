"""InfeedQueue and PartitionedInfeedQueue, with the names and arguments of TensorFlow's tpu_feed."""

from __future__ import annotations

import math
from contextlib import nullcontext
from typing import Any, Callable, Sequence

import numpy as np

from ipu import builder as bF
from ipu.builder.graph import current_graph
from ipu.builder.tensor import Tensor
from ipu.errors import ShapeError
from ipu.infeed.assignment import DeviceAssignment
from ipu.infeed.configuration import Configuration, InfeedAssertionError, as_input, stretched
from ipu.infeed.partition import Region, region_shape, regions
from ipu.infeed.transport import EnqueueOp, EnqueueOps, Lane, Source, Transport
from ipu.ir.dtypes import convert

_CORES_PER_HOST = 8  # what TensorFlow assumes when it has no device assignment


class InfeedQueue(Configuration):
    """Carries tuples of arrays from the host to the device, one shard to each replica.

    With `number_of_partitions`, that many consecutive shards go to the cores of one replica instead.
    `depth` is how many batches may wait. In a `with` block, the queue is closed at the block's end.
    """

    def __init__(
        self,
        number_of_tuple_elements: int | None = None,
        tuple_types: Sequence[Any] | None = None,
        tuple_shapes: Sequence[Sequence[int]] | None = None,
        shard_dimensions: Sequence[int] | None = None,
        number_of_partitions: int | None = None,
        name: str | None = None,
        *,
        depth: int = 8,
    ) -> None:
        name = name or type(self).__name__
        given: list[tuple[Callable[[Any], None], Any]] = [
            (self.set_tuple_types, tuple_types),
            (self.set_tuple_shapes, tuple_shapes),
            (self.set_shard_dimensions, shard_dimensions),
        ]
        given = [(setter, value) for setter, value in given if value is not None]
        if number_of_tuple_elements is None and not given:
            raise ShapeError(f"{name}: needs number_of_tuple_elements, or a list that shows it")
        super().__init__(len(given[0][1]) if number_of_tuple_elements is None else number_of_tuple_elements, name)
        for setter, value in given:
            setter(value)
        self._group, self._depth = number_of_partitions or 1, depth
        self._transport: Transport | None = None
        self._generated: set[str] = set()
        self.partitions: list[list[Tensor | None]] = []  # [core][element], once the dequeue op exists

    def generate_enqueue_ops(
        self,
        sharded_inputs: Sequence[Sequence[Any]],
        tpu_ordinal_function: Callable[[int], int] | None = None,
        placement_function: Callable[[int], str] | None = None,
    ) -> EnqueueOps:
        """Ops that send `sharded_inputs[i]`, a tuple of placeholders or arrays, to shard i."""
        self.set_configuration_from_sharded_input_tensors(sharded_inputs)
        sources = [[Source(self._host_value(x), ()) for x in shard] for shard in sharded_inputs]
        return self._enqueue_ops(sources, placement_function or (lambda _: ""), tpu_ordinal_function or (lambda _: -1))

    def split_inputs_and_generate_enqueue_ops(
        self,
        inputs: Sequence[Any],
        device_assignment: DeviceAssignment | None = None,
        placement_function: Callable[[int], str] | None = None,
        tpu_ordinal_function: Callable[[int], int] | None = None,
    ) -> EnqueueOps:
        """Ops that cut each of `inputs` into `number_of_shards` equal pieces, and send piece i to shard i."""
        self.set_configuration_from_input_tensors(inputs)
        self.freeze()
        columns = []
        for x, axis in zip(map(self._host_value, inputs), self.shard_dimensions):
            dims = stretched([1] * x.ndim, axis, self.number_of_shards)
            columns.append([Source(x, region) for region in regions(x.shape, dims)])

        def host(shard: int) -> str:
            if device_assignment:
                return device_assignment.host_device(*divmod(shard, self._group))
            return f"/task:{shard // _CORES_PER_HOST}/device:CPU:0"

        def ordinal(shard: int) -> int:
            if device_assignment:
                return device_assignment.tpu_ordinal(*divmod(shard, self._group))
            return shard % _CORES_PER_HOST

        return self._enqueue_ops(list(zip(*columns)), placement_function or host, tpu_ordinal_function or ordinal)

    def generate_dequeue_op(self, tpu_device: int | None = 0) -> list[Tensor]:
        """One replica's tuple, as tensors of the current graph.

        Each core's parts arrive on that core's IPU, and are joined on the last. With `tpu_device=None` nothing
        is placed, and the parts arrive wherever the planner or an enclosing `bF.stage` puts their users.
        """
        transport = self._open("dequeue")
        graph = current_graph()
        lanes = [lane for lane in transport.lanes if lane.replica == 0]
        self.partitions = [[None] * self._count for _ in range(lanes[-1].core + 1)]
        filled = {lane.core: self._add_inputs(lane, transport) for lane in lanes}
        cores = [core for core, parts in filled.items() if parts]
        placed = tpu_device is not None and len(cores) > 1
        with bF.name_scope(self._name):
            for stage, core in enumerate(cores):
                with bF.stage(stage, core) if placed else nullcontext():
                    for element, part in filled[core].items():
                        self.partitions[core][element] = bF.identity(part)
            with bF.stage(len(cores) - 1, cores[-1]) if placed else nullcontext():
                joined = [self._join(element) for element in range(self._count)]
        graph.infeeds.append(transport)
        self._generated.add("dequeue")
        return joined

    def close(self, error: BaseException | None = None) -> None:
        """Take no more batches. After those that are waiting, the consumer gets `error` or InfeedClosed."""
        if self._transport:
            self._transport.finish(error)

    def __enter__(self) -> InfeedQueue:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)

    def _dims(self, element: int) -> Sequence[int] | None:
        """How a replica's element is cut among its cores; None if each gets all of it."""
        return stretched([1] * len(self.tuple_shapes[element]), self.shard_dimensions[element], self._group)

    def _lanes(self) -> list[Lane]:
        if self._group < 1 or self.number_of_shards % self._group:
            raise ShapeError(
                f"{self._name}: {self.number_of_shards} shards do not make replicas of {self._group} partitions"
            )
        cuts = {element: _whole(self._shard_shape(element)) for element in range(self._count)}
        return [Lane(shard, *divmod(shard, self._group), cuts) for shard in range(self.number_of_shards)]

    def _open(self, side: str) -> Transport:
        self.freeze()
        if side in self._generated:
            raise ShapeError(f"{self._name}: has already generated its {side} ops. Make another queue.")
        self._transport = self._transport or Transport(self._lanes(), self._depth)
        return self._transport

    def _host_value(self, value: Any) -> Tensor | np.ndarray:
        x = as_input(value)
        if not isinstance(x, Tensor):
            return convert(x, what=f"{self._name}: an input")
        if x.value is not None:
            return x.value
        if x.ir not in x.graph.module.graph.inputs:
            raise ShapeError(
                f"{self._name}: {x.name!r} is computed on the device, and only placeholders and arrays can be "
                "enqueued. Compute it with NumPy before feeding, or after the dequeue."
            )
        return x

    def _enqueue_ops(
        self, sources: Sequence[Sequence[Source]], host: Callable[[int], str], ordinal: Callable[[int], int]
    ) -> EnqueueOps:
        transport = self._open("enqueue")
        ops = [
            EnqueueOp(transport, index, sources[lane.shard], *self._place(lane, host, ordinal))
            for index, lane in enumerate(transport.lanes)
        ]
        self._generated.add("enqueue")
        return EnqueueOps(transport, ops)

    def _place(self, lane: Lane, host: Callable[[int], str], ordinal: Callable[[int], int]) -> tuple[str, int]:
        return host(lane.shard), ordinal(lane.shard)

    def _add_inputs(self, lane: Lane, transport: Transport) -> dict[int, Tensor]:
        """A device input for each of a core's parts, except the empty ones."""
        graph, parts = current_graph(), {}
        for element, cut in lane.cuts.items():
            if math.prod(region_shape(cut)):
                name = f"{self._name}/core{lane.core}/{element}"
                tensor = graph.builder.addInputTensor(self.tuple_types[element], region_shape(cut), name)
                transport.names[lane.core, element] = tensor
                parts[element] = Tensor(tensor)
        return parts

    def _join(self, element: int) -> Tensor:
        parts = [core[element] for core in self.partitions]
        if all(part is None for part in parts):
            shape = stretched(self._shard_shape(element), self.shard_dimensions[element], self._group)
            return bF.constant(np.zeros(shape, self.tuple_types[element]))
        dims = self._dims(element)
        if dims is None:
            return parts[-1]  # type: ignore[return-value]
        for axis in reversed(range(len(dims))):
            rows = [parts[start : start + dims[axis]] for start in range(0, len(parts), dims[axis])]
            parts = [_concat([part for part in row if part is not None], axis) for row in rows]
        return parts[0]  # type: ignore[return-value]


class PartitionedInfeedQueue(InfeedQueue):
    """An InfeedQueue that also cuts each replica's tuple among that replica's cores.

    `input_partition_dims[element]` says how many ways each axis is cut. None sends the element whole to
    every core, and all ones send it to core 0 alone.

    The ways must multiply to the cores of a replica, and core k gets part k of `partition_or_replicate_on_host`. Every
    part that is not empty is a device input of its own, streamed to its core's IPU. After `generate_dequeue_op`,
    `partitions[core][element]` is that part, or None. Use it inside `bF.stage(core)` to have each IPU work on its own.
    """

    def __init__(
        self,
        number_of_tuple_elements: int,
        device_assignment: DeviceAssignment,
        host_id: int,
        input_partition_dims: Sequence[Sequence[int] | None] | None = None,
        tuple_types: Sequence[Any] | None = None,
        tuple_shapes: Sequence[Sequence[int]] | None = None,
        name: str | None = None,
        *,
        depth: int = 8,
    ) -> None:
        super().__init__(number_of_tuple_elements, tuple_types, tuple_shapes, name=name, depth=depth)
        self._assignment, self._host_id = device_assignment, host_id
        self._partition_dims = [None] * self._count if input_partition_dims is None else input_partition_dims

    def generate_enqueue_ops(self, sharded_inputs: Sequence[Sequence[Any]]) -> EnqueueOps:  # type: ignore[override]
        """An op for each core that gets anything of `sharded_inputs[replica]`, by replica and then by core."""
        return super().generate_enqueue_ops(sharded_inputs)

    def _dims(self, element: int) -> Sequence[int] | None:
        dims, shape = self._partition_dims[element], self._shard_shape(element)
        cores = self._assignment.num_cores_per_replica
        if dims is None:
            return None
        if all(ways == 1 for ways in dims):
            return [1] * len(shape)
        if min(dims) < 1 or math.prod(dims) != cores or len(dims) != len(shape):
            raise ShapeError(
                f"{self._name}: element {element}, of shape {list(shape)}, cannot be partitioned by {list(dims)}. "
                f"Give a positive number for each axis, so that they multiply to the {cores} cores of a replica."
            )
        return dims

    def _lanes(self) -> list[Lane]:
        if len(self._partition_dims) != self._count:
            raise InfeedAssertionError(
                f"{self._name}: has {self._count} elements, but {len(self._partition_dims)} input_partition_dims"
            )
        replicas = self._assignment.lookup_replicas(self._host_id, 0)
        if self.number_of_shards > len(replicas):
            raise ShapeError(
                f"{self._name}: got {self.number_of_shards} tuples, but host {self._host_id} has only "
                f"{len(replicas)} replicas"
            )
        cuts: list[dict[int, Region]] = [{} for _ in range(self._assignment.num_cores_per_replica)]
        for element in range(self._count):
            dims, shape = self._dims(element), self._shard_shape(element)
            for core, cut in zip(cuts, [_whole(shape)] * len(cuts) if dims is None else regions(shape, dims)):
                core[element] = cut
        shards = range(self.number_of_shards)
        return [Lane(shard, shard, core, cut) for shard in shards for core, cut in enumerate(cuts) if cut]

    def _place(self, lane: Lane, host: Callable[[int], str], ordinal: Callable[[int], int]) -> tuple[str, int]:
        replica = self._assignment.lookup_replicas(self._host_id, 0)[lane.replica]
        return self._assignment.host_device(replica, lane.core), self._assignment.tpu_ordinal(replica, lane.core)


def _whole(shape: Sequence[int]) -> Region:
    return tuple(slice(0, size) for size in shape)


def _concat(parts: list[Tensor], axis: int) -> Tensor | None:
    return bF.concat(parts, axis) if len(parts) > 1 else next(iter(parts), None)
