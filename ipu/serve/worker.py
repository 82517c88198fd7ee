"""The one thread that uses a model's device, and the queue before it."""

from __future__ import annotations

import asyncio
import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, Callable, Generic, Iterable, Sequence, TypeVar

from ipu.runtime.device import is_device_lost
from ipu.serve.service import Service


class Job:
    """A request's work. Cancelling `future` takes it out of the queue."""

    def __init__(self) -> None:
        self.future: Future[Any] = Future()
        self.arrived = time.monotonic()

    def finish(self, result: Any) -> None:
        with suppress(InvalidStateError):  # its client has left
            self.future.set_result(result)

    def fail(self, error: BaseException) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)


J = TypeVar("J", bound=Job)


class Worker(Generic[J]):
    """A subclass says in `turn` what to do with the queue. Jobs stay in it until they have ended."""

    def __init__(self, service: Service) -> None:
        self.service, self.metrics = service, service.metrics
        self._jobs: list[J] = []
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, name="ipu-serve", daemon=True)
        self._thread.start()

    def submit(self, job: J) -> asyncio.Future[Any]:
        with self._changed:
            self._jobs.append(job)
            if self.wakes(job):
                self._changed.notify()
        return asyncio.wrap_future(job.future)

    def wakes(self, job: J) -> bool:
        """Whether the thread should look at this new job now."""
        return True

    def pending(self) -> list[J]:
        """The jobs that have not ended, oldest first."""
        with self._changed:
            self._jobs = [job for job in self._jobs if not job.future.done()]
            return list(self._jobs)

    def started(self, jobs: Iterable[J]) -> None:
        for job in jobs:
            self.metrics.waits.observe(time.monotonic() - job.arrived)

    def isolating(self, jobs: Sequence[J], run: Callable[[Sequence[J]], None]) -> None:
        """If `run` fails, it gets the jobs again in halves, until only those that cause it are left to fail."""
        jobs = [job for job in jobs if not job.future.done()]
        try:
            if jobs:
                run(jobs)
            return
        except Exception as error:
            if len(jobs) == 1 or is_device_lost(error):
                for job in jobs:
                    job.fail(error)
                return
        self.isolating(jobs[: len(jobs) // 2], run)
        self.isolating(jobs[len(jobs) // 2 :], run)

    def turn(self) -> None:
        raise NotImplementedError

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self.pending())
                if self._closed:
                    return
            try:
                self.turn()
            except Exception as error:  # no request may wait for ever
                for job in self.pending():
                    job.fail(error)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()
