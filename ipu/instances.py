"""The processes of one job, started by poprun or mpirun, and what they say to each other.

Every instance must make the same calls in the same order. MPI starts at the first call that needs it, so a
single process never imports mpi4py. Only JSON and raw numbers cross between instances.
"""

from __future__ import annotations

import atexit
import functools
import importlib.util
import json
import math
import os
import sys
import time
import zlib
from typing import Any, Callable, Hashable, NamedTuple, TypeVar

import numpy as np

from ipu import sdk
from ipu.errors import Error, import_extra

__all__ = ["Instances", "Replicas", "current"]

_STEPS = ("exit", "barrier", "gather", "allgather", "allreduce_sum", "an engine run")
_LONGEST_NAP = 0.02
_IN_STEP = (
    " Under poprun, PopART makes each run of an engine wait for one on every other instance, so on a pod this job "
    "would hang. Give all instances the same number of steps, or put one's own work in `Instances.only_on`."
)
T = TypeVar("T")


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
        self._ended = self._started = False
        self._process = os.getpid()
        self._to_undo: dict[Hashable, Callable[[], None]] | None = None  # while it is inside `only_on`

    def replicas(self, requested: int = 1) -> Replicas:
        """Share `requested` replicas out. 1 means as many as poprun set, or else one an instance."""
        launched = _popdist_replicas()
        if launched:
            if requested not in (1, launched.total):
                raise Error(f"{requested} replicas were asked for, but poprun started {launched.total}.")
            return Replicas(launched.local, launched.local, 0) if self.is_alone else launched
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

    def only_on(self, index: int, function: Callable[..., T], *args: Any, **options: Any) -> T | None:
        """Call `function` on one instance, for which it is a job of one: its sessions wait for no other's.

        All instances must call this, and the others get None. Close the sessions that `function` opens before it
        returns. They may share a `Device` with the job's.
        """
        if index not in range(self.count):
            raise Error(f"only_on: there is no instance {index} among {self.count}; they are counted from 0.")
        results = []

        def alone() -> None:
            place = self.index, self.count, self._to_undo
            self.index, self.count, self._to_undo = 0, 1, {}
            try:
                results.append(function(*args, **options))
                for undo in list(self._to_undo.values()):
                    undo()
            finally:
                self.index, self.count, self._to_undo = place

        if self.count == 1:
            return function(*args, **options)
        self.start()
        popdist = importlib.import_module("popdist") if _has_popdist() else None
        if popdist and not getattr(popdist, "IS_SIMULATED", False):  # the simulator's would call this again
            popdist.execute_on_instances({index}, alone)
        elif index == self.index:
            alone()
        return results[0] if results else None

    @property
    def is_alone(self) -> bool:
        """Whether it has left the others, inside `only_on`."""
        return self._to_undo is not None

    def before_rejoining(self, key: Hashable, undo: Callable[[], None]) -> None:
        """Inside `only_on`, have the first `undo` of each key called at its end, when the others need not follow."""
        if self._to_undo is not None:
            self._to_undo.setdefault(key, undo)

    def engine_run(self) -> None:
        """For the simulator: wait as popdist::run does (popart: willow/src/popx/devicex.cpp), but never forever.

        The launcher installs mpi4py for every job. Without it, these are separate programs that mpirun only started.
        """
        if self.count > 1 and os.getpid() == self._process and importlib.util.find_spec("mpi4py"):
            self._meet("an engine run")

    def start(self) -> None:
        """Initialise popdist under poprun, and MPI if there are several instances. Any call that needs them does."""
        if self._started:
            return
        # popdist finalises MPI at exit, and what is registered later runs earlier. So it must come before `leave`.
        if _has_popdist() and not (popdist := importlib.import_module("popdist")).isBackendInitialized():
            popdist.init()  # only once (popart: python/popart/python_files/_popdist_backend_manager.py)
        if self.count > 1:
            self._mpi = import_extra("mpi4py.MPI", "mpi")
            atexit.register(self.leave)
            report = sys.excepthook

            def report_and_leave(*exception: Any) -> None:
                report(*exception)
                self.leave(patience=1)

            sys.excepthook = report_and_leave
        self._started = True

    def leave(self, patience: float = math.inf) -> None:
        """Tell the others that this instance is ending, and abort the job if they take too long to hear."""
        if self._mpi is None or self._ended or self._mpi.Is_finalized() or os.getpid() != self._process:
            return
        if self._exchange("exit", 0, patience) is None:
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
        self.start()
        heard = self._exchange(step, number, math.inf)
        for index, (other, _) in enumerate(heard):
            if _STEPS[other] != step:
                what = {"exit": "ended", "an engine run": "ran an engine"}.get(_STEPS[other], f"called {_STEPS[other]}")
                advice = _IN_STEP if "an engine run" in (step, _STEPS[other]) else ""
                raise Error(f"Instance {index} {what} while instance {self.index} waited for it in {step}.{advice}")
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


def _has_popdist() -> bool:
    return sdk.enabled() and "POPDIST_NUM_TOTAL_REPLICAS" in os.environ


def _popdist_replicas() -> Replicas | None:
    if "POPDIST_NUM_TOTAL_REPLICAS" not in os.environ:
        return None
    total = os.environ["POPDIST_NUM_TOTAL_REPLICAS"]
    local, offset = (
        os.environ.get("POPDIST_NUM_LOCAL_REPLICAS", total),
        os.environ.get("POPDIST_REPLICA_INDEX_OFFSET", 0),
    )
    return Replicas(int(total), int(local), int(offset))


@functools.lru_cache(maxsize=None)
def current() -> Instances:
    """The job that this process belongs to: a job of one unless poprun or mpirun started it."""
    launched = _popdist_replicas()
    if launched:
        return Instances(launched.offset // launched.local, launched.total // launched.local)
    index, count = os.environ.get("OMPI_COMM_WORLD_RANK", 0), os.environ.get("OMPI_COMM_WORLD_SIZE", 1)
    return Instances(int(index), int(count))
