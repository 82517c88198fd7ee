"""The bounded queue under every infeed, and `prefetch`, which fills one from a thread."""

from __future__ import annotations

import os
import threading
from collections import deque
from typing import Generic, Iterable, Iterator, TypeVar

from ipu.errors import Error, ShapeError

T = TypeVar("T")


class InfeedClosed(Error):
    """The infeed has ended: it takes no more, and once it is empty it gives no more."""


class Channel(Generic[T]):
    """A first-in first-out queue of at most `depth` items that either side can end, waking the other."""

    def __init__(self, depth: int) -> None:
        if depth < 1:
            raise ShapeError(f"infeed: the depth must be at least 1, not {depth}")
        self.depth = depth
        self._items: deque[T] = deque()
        self._changed = threading.Condition()
        self._ended = False
        self._error: BaseException | None = None

    def put(self, item: T) -> None:
        """Add an item, waiting for room."""
        with self._changed:
            self._changed.wait_for(lambda: self._ended or len(self._items) < self.depth)
            if self._ended:
                raise InfeedClosed("The infeed is closed, so nothing more can be enqueued.")
            self._items.append(item)
            self._changed.notify_all()

    def wait(self) -> None:
        """Wait until there is an item. After the last, raise what `finish` was given."""
        with self._changed:
            self._changed.wait_for(lambda: self._ended or self._items)
            if not self._items:
                raise self._error or InfeedClosed("The infeed is closed and has no more batches.")

    def get(self) -> T:
        """Take the oldest item, waiting for one."""
        with self._changed:
            self.wait()
            self._changed.notify_all()
            return self._items.popleft()

    def finish(self, error: BaseException | None = None) -> None:
        """End the queue from the producer's side: what is in it is still delivered."""
        with self._changed:
            if not self._ended:
                self._ended, self._error = True, error
            self._changed.notify_all()

    def close(self) -> None:
        """End the queue from the consumer's side: what is in it is dropped."""
        with self._changed:
            self._ended, self._error = True, None
            self._items.clear()
            self._changed.notify_all()


def _produce(items: Iterator[T], channel: Channel[T]) -> None:
    try:
        for item in items:
            try:
                channel.put(item)
            except InfeedClosed:
                break
    except BaseException as error:
        channel.finish(_Failure(error))
    else:
        channel.finish()


class _Failure(Exception):
    """Wraps a producer's exception, which may itself be the InfeedClosed of another queue."""


class Prefetcher(Iterator[T]):
    """The iterator that `prefetch` returns."""

    def __init__(self, channel: Channel[T], items: Iterator[T]) -> None:
        self._channel, self._process = channel, os.getpid()
        # A daemon that does not refer to `self`: neither exit nor garbage collection waits for it.
        self._thread = threading.Thread(target=_produce, args=(items, channel), name="ipu-infeed", daemon=True)
        self._thread.start()

    def __next__(self) -> T:
        try:
            return self._channel.get()
        except InfeedClosed:
            raise StopIteration from None
        except _Failure as failure:
            error = failure.args[0]
        self._channel.close()
        raise error

    def close(self) -> None:
        """Stop the producer. One that is stuck inside its own code is left behind after a second."""
        self._stop()
        self._thread.join(timeout=1)

    def _stop(self) -> None:
        if os.getpid() == self._process:  # a forked child lacks the thread, which may hold the channel's lock
            self._channel.close()

    def __enter__(self) -> Prefetcher[T]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self._stop()


def prefetch(iterable: Iterable[T], depth: int = 2) -> Prefetcher[T]:
    """Iterate over `iterable` in a thread that keeps up to `depth` items ready.

    Order is kept, and an exception of the producer is raised where its item would have come. Items are
    handed over, not copied. Use it in a `with` block, or call `close()`, to stop early.
    """
    return Prefetcher(Channel(depth), iter(iterable))
