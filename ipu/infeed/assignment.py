"""Which IPU of which host runs each core of each replica, under TensorFlow's names. A core is one IPU."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from ipu.errors import ShapeError


class Topology:
    """`device_coordinates[task][ordinal]` is the position of a host's IPU in a mesh of `mesh_shape`."""

    def __init__(self, *, mesh_shape: Any, device_coordinates: Any) -> None:
        self.mesh_shape = np.asarray(mesh_shape, np.int32)
        self.device_coordinates = np.asarray(device_coordinates, np.int32)
        if self.device_coordinates.ndim != 3 or self.device_coordinates.shape[2] != len(self.mesh_shape):
            raise ShapeError(
                f"Topology: device_coordinates has shape {list(self.device_coordinates.shape)}; "
                f"expected [tasks, devices per task, {len(self.mesh_shape)}]"
            )
        self.num_tasks, self.num_tpus_per_task, self.mesh_rank = self.device_coordinates.shape


class DeviceAssignment:
    """A place for every core of every replica.

    Give the two counts alone, for one host whose IPUs are taken in order. Or give TensorFlow's arguments:
    a topology, and `core_assignment[replica][core]`, the coordinates of each core in it.
    """

    def __init__(
        self,
        topology: Topology | None = None,
        core_assignment: Any = None,
        *,
        num_replicas: int = 1,
        num_cores_per_replica: int = 1,
    ) -> None:
        if core_assignment is None:
            core_assignment = _in_order(topology, num_replicas, num_cores_per_replica)
        self.core_assignment = cores = np.asarray(core_assignment, np.int32)
        if cores.ndim != 3 or not cores.size:
            raise ShapeError(
                f"DeviceAssignment: core_assignment has shape {list(cores.shape)}; "
                "expected [replicas, cores per replica, coordinates]"
            )
        self.num_replicas, self.num_cores_per_replica, rank = cores.shape
        wanted = cores.reshape(-1, rank)
        self.topology = topology or Topology(mesh_shape=wanted.max(0) + 1, device_coordinates=[wanted])
        known = self.topology.device_coordinates
        free = {tuple(known[place]): place for place in np.ndindex(*known.shape[:2])}
        self._places = {}
        for core in np.ndindex(*cores.shape[:2]):
            if tuple(cores[core]) not in free:
                raise ShapeError(
                    f"DeviceAssignment: {cores[core].tolist()}, for core {core[1]} of replica {core[0]}, "
                    "is not in the topology or is assigned twice"
                )
            self._places[core] = free.pop(tuple(cores[core]))

    @classmethod
    def build(
        cls,
        topology: Topology | None = None,
        computation_shape: Sequence[int] | None = None,
        computation_stride: Sequence[int] | None = None,
        num_replicas: int = 1,
        device_order_mode: Any = None,
    ) -> DeviceAssignment:
        """Give each replica prod(`computation_shape`) consecutive IPUs.

        The stride and the order mode shape a block of a TPU's torus, and change nothing on IPUs.
        """
        cores = 1 if computation_shape is None else math.prod(computation_shape)
        return cls(topology, num_replicas=num_replicas, num_cores_per_replica=cores)

    def coordinates(self, replica: int, logical_core: int) -> tuple[int, ...]:
        """A core's position in the topology."""
        return tuple(self.topology.device_coordinates[self._place(replica, logical_core)].tolist())

    def lookup_replicas(self, task_id: int, logical_core: int) -> list[int]:
        """The replicas whose `logical_core` is on host `task_id`."""
        found = [r for r in range(self.num_replicas) if self._place(r, logical_core)[0] == task_id]
        if not found:
            raise ShapeError(f"DeviceAssignment: no replica has its core {logical_core} on task {task_id}")
        return found

    def tpu_ordinal(self, replica: int = 0, logical_core: int = 0) -> int:
        """The number of a core's IPU on its host."""
        return self._place(replica, logical_core)[1]

    def host_device(self, replica: int = 0, logical_core: int = 0, job: str | None = None) -> str:
        """The name of a core's host, such as "/job:worker/task:0/device:CPU:0"."""
        return _device_name(job, self._place(replica, logical_core)[0], "CPU:0")

    def tpu_device(self, replica: int = 0, logical_core: int = 0, job: str | None = None) -> str:
        """The name of a core's IPU, such as "/job:worker/task:0/device:IPU:3"."""
        task, ordinal = self._place(replica, logical_core)
        return _device_name(job, task, f"IPU:{ordinal}")

    def _place(self, replica: int, core: int) -> tuple[int, ...]:
        if (replica, core) not in self._places:
            raise ShapeError(
                f"DeviceAssignment: there is no core {core} of replica {replica} among "
                f"{self.num_replicas} replicas of {self.num_cores_per_replica} cores"
            )
        return self._places[replica, core]


device_assignment = DeviceAssignment.build


def _in_order(topology: Topology | None, replicas: int, cores: int) -> np.ndarray:
    needed = replicas * cores
    if min(replicas, cores) < 1:
        raise ShapeError(f"DeviceAssignment: {replicas} replicas of {cores} cores; both must be at least 1")
    if topology is None:
        return np.array([[ordinal, 0, 0, 0] for ordinal in range(needed)]).reshape(replicas, cores, 4)
    places = topology.device_coordinates.reshape(-1, len(topology.mesh_shape))
    if needed > len(places):
        raise ShapeError(
            f"DeviceAssignment: {replicas} replicas x {cores} cores = {needed}, but there are {len(places)}"
        )
    return places[:needed].reshape(replicas, cores, -1)


def _device_name(job: str | None, task: int, device: str) -> str:
    return f"{'' if job is None else f'/job:{job}'}/task:{task}/device:{device}"
