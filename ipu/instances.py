"""The processes of one job, started by poprun or mpirun, and what they say to each other.

Every instance must make the same calls in the same order. MPI starts at the first call that needs it, so a
single process never imports mpi4py. Only JSON and raw numbers cross between instances.
"""

from __future__ import annotations

import atexit
import functools
import json
import math
import os
import sys
import time
import zlib
from typing import Any, NamedTuple

import numpy as np

from ipu.errors import Error, import_extra

__all__ = ["Instances", "Replicas", "current"]

_STEPS = ("exit", "barrier", "gather", "allgather", "allreduce_sum")
_LONGEST_NAP = 0.02


class Replicas(NamedTuple):
    """The job's replicas, how many of them this instance drives, and the index of its first."""

    total: int
    local: int
    offset: int


class Instances:
    """This process's place in the job: it is instance `index` of `count`."""

    def __init__(self, index: int = 0, count: int = 1) -> None:
        self.index, self.count = index, count
        self._mpi: Any = None
        self._ended = False

    def replicas(self, requested: int = 1) -> Replicas:
        """Share `requested` replicas out. 1 means as many as poprun set, or else one an instance."""
        launched = _popdist_replicas()
        if launched:
            if requested not in (1, launched.total):
                raise Error(f"{requested} replicas were asked for, but poprun started {launched.total}.")
            return launched
        total = self.count if requested == 1 else requested
        if total % self.count:
            raise Error(f"{total} replicas cannot be shared evenly by {self.count} instances.")
        local = total // self.count
        return Replicas(total, local, self.index * local)

    def barrier(self) -> None:
        """Wait until every instance is here."""
        if self.count > 1:
            self._meet("barrier")

    def gather(self, value: Any) -> list[Any] | None:
        """Every instance's JSON-able `value`, in order, on instance 0; None on the others."""
        return self._collect("gather", value)

    def allgather(self, value: Any) -> list[Any]:
        """Every instance's JSON-able `value`, in order, on all of them."""
        return self._collect("allgather", value)

    def allreduce_sum(self, array: Any) -> np.ndarray:
        """The sum over instances of arrays of one shape and dtype. float16 is added in float32."""
        array = np.asarray(array)
        total = array.astype(np.float32 if array.dtype == np.float16 else array.dtype, order="C")
        if self.count > 1:
            layout = f"{array.dtype}{list(array.shape)}"
            if len(set(self._meet("allreduce_sum", zlib.crc32(layout.encode())))) > 1:
                raise Error(f"allreduce_sum: the instances' arrays differ: {self.allgather(layout)}.")
            self._mpi.COMM_WORLD.Allreduce(self._mpi.IN_PLACE, total)
        return total.astype(array.dtype, copy=False)

    def leave(self, patience: float = math.inf) -> None:
        """Tell the others that this instance is ending, and abort the job if they take too long to hear."""
        if self._mpi is not None and not self._ended and self._exchange("exit", 0, patience) is None:
            sys.stdout.flush()
            self._mpi.COMM_WORLD.Abort(1)

    def _collect(self, step: str, value: Any) -> Any:
        text = json.dumps(value).encode()
        if self.count == 1:
            return [json.loads(text)]
        sizes = self._meet(step, len(text))
        receives = step == "allgather" or self.index == 0
        joined = bytearray(sum(sizes) if receives else 0)
        world = self._mpi.COMM_WORLD
        (world.Allgatherv if step == "allgather" else world.Gatherv)(text, (joined, sizes) if receives else None)
        ends = np.cumsum(sizes)
        return [json.loads(joined[end - size : end]) for size, end in zip(sizes, ends)] if receives else None

    def _meet(self, step: str, number: int = 0) -> list[int]:
        """Swap one number, having checked that all are at the same step. MPI itself would wait forever."""
        if self._ended:
            raise Error(f"{step}: another instance of this job has already ended.")
        if self._mpi is None:
            self._start()
        heard = self._exchange(step, number, math.inf)
        for index, (other, _) in enumerate(heard):
            if _STEPS[other] != step:
                what = "ended" if _STEPS[other] == "exit" else f"called {_STEPS[other]}"
                raise Error(f"Instance {index} {what} while instance {self.index} waited for it in {step}.")
        return [number for _, number in heard]

    def _exchange(self, step: str, number: int, patience: float) -> Any:
        said = np.array([_STEPS.index(step), number], np.int64)
        heard = np.empty((self.count, 2), np.int64)
        request = self._mpi.COMM_WORLD.Iallgather(said, heard)
        start = time.monotonic()
        # MPI's own wait spins, taking a core from the instances that still have work.
        while not request.Test():
            waited = time.monotonic() - start
            if waited > patience:
                return None
            time.sleep(min(waited / 20, _LONGEST_NAP))
        self._ended = _STEPS.index("exit") in heard[:, 0]
        return heard.tolist()

    def _start(self) -> None:
        self._mpi = import_extra("mpi4py.MPI", "mpi")
        atexit.register(self.leave)
        report = sys.excepthook

        def report_and_leave(*exception: Any) -> None:
            report(*exception)
            self.leave(patience=1)

        sys.excepthook = report_and_leave


def _popdist_replicas() -> Replicas | None:
    if "POPDIST_NUM_TOTAL_REPLICAS" not in os.environ:
        return None
    names = ("NUM_TOTAL_REPLICAS", "NUM_LOCAL_REPLICAS", "REPLICA_INDEX_OFFSET")
    return Replicas(*(int(os.environ[f"POPDIST_{name}"]) for name in names))


@functools.lru_cache(maxsize=None)
def current() -> Instances:
    """The job that this process belongs to: a job of one unless poprun or mpirun started it."""
    launched = _popdist_replicas()
    if launched:
        return Instances(launched.offset // launched.local, launched.total // launched.local)
    index, count = os.environ.get("OMPI_COMM_WORLD_RANK", 0), os.environ.get("OMPI_COMM_WORLD_SIZE", 1)
    return Instances(int(index), int(count))
