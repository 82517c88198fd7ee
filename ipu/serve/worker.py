"""The one thread that uses a model's device, and the queue before it."""

from __future__ import annotations

import asyncio
import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, Generic, Iterable, TypeVar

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
            self._changed.notify()
        return asyncio.wrap_future(job.future)

    def pending(self) -> list[J]:
        """The jobs that have not ended, oldest first."""
        with self._changed:
            self._jobs = [job for job in self._jobs if not job.future.done()]
            return list(self._jobs)

    def started(self, jobs: Iterable[J]) -> None:
        for job in jobs:
            self.metrics.waits.observe(time.monotonic() - job.arrived)

    def has_work(self) -> bool:
        return bool(self.pending())

    def turn(self) -> None:
        raise NotImplementedError

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self.has_work())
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
