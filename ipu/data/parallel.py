"""Ordered parallel mapping in bounded memory."""

from __future__ import annotations

import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Callable, Iterable, Iterator, TypeVar

import numpy as np

from ipu.errors import DataError

T = TypeVar("T")
U = TypeVar("U")

_MAX_DEFAULT_WORKERS = 16  # A pod's host has hundreds of cores, but threads share one interpreter.
_AHEAD_PER_WORKER = 4


def parallel_map(function: Callable[[T], U], items: Iterable[T], *, workers: int | None = None) -> Iterator[U]:
    """Like `map`, on threads that work a few items ahead. An error surfaces after the results before it."""
    if workers is None:
        workers = min(len(os.sched_getaffinity(0)), _MAX_DEFAULT_WORKERS)
    if workers < 1:
        raise DataError(f"workers is {workers}; it must be at least 1.")
    # Once glibc has seen a block this large freed, it reuses smaller ones instead of handing them back to
    # the kernel. Faulting each picture's pages in again would cost a tenth of the time to decode it.
    np.empty(16 << 20, np.uint8)
    pending: deque[Future[U]] = deque()
    with ThreadPoolExecutor(workers, thread_name_prefix="ipu-data") as pool:
        try:
            for future in _submit(pool, function, items):
                pending.append(future)
                if len(pending) >= workers * _AHEAD_PER_WORKER:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()


def _submit(pool: ThreadPoolExecutor, function: Callable[[T], U], items: Iterable[T]) -> Iterator[Future[U]]:
    try:
        for item in items:
            yield pool.submit(function, item)
    except Exception as error:
        failed: Future[U] = Future()
        failed.set_exception(error)
        yield failed
