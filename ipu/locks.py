"""Locks between processes that leave no file behind. The system frees the lock of a process that is killed."""

from __future__ import annotations

import os
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Iterator

from filelock import FileLock, Timeout

from ipu.forks import parent_only


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Yield whether the lock is held, which without `wait` it is not if someone else has it."""
    process = os.getpid()
    while True:
        with ExitStack() as stack:
            # The last holder removes the file, and a lock on a removed file keeps nobody out. So the name must
            # lead to one file before and after locking, and holding it open keeps its number from being reused.
            before = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            stack.callback(os.close, before)
            try:
                lock = parent_only(FileLock(path, thread_local=False))
                stack.enter_context(lock.acquire(timeout=-1 if wait else 0))
            except Timeout:
                break
            except FileNotFoundError:
                continue
            if not _leads_to(path, before):
                continue
            try:
                yield True
            finally:
                if os.getpid() == process:
                    with suppress(OSError):
                        path.unlink()
                else:  # a forked child shares the lock, and would release its parent's
                    stack.pop_all()
            return
    yield False


def _leads_to(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False
