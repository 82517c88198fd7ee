"""A file that weights are read from long after it was opened."""

from __future__ import annotations

import os
import resource
import tempfile
import time
import weakref
from typing import Iterable

from ipu.errors import DataError, Error
from ipu.files import PathLike

_CLOCK_TICK = 0.02  # seconds; two writes this close may leave the same time on a file


class WeightsFile:
    """Holds the file open, so that deleting or replacing it changes nothing. Writing into it is noticed.

    It is read and never mapped: a mapped file that is cut short ends the process, and its pages count as memory.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = os.path.abspath(path)
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise DataError(f"The weights file {path} cannot be opened: {error.strerror}.") from None
        weakref.finalize(self, os.close, self._descriptor)
        _allow_more_files(self._descriptor)
        age = time.time() - os.fstat(self._descriptor).st_ctime
        if 0 <= age < _CLOCK_TICK:
            time.sleep(_CLOCK_TICK - age)
        self._status = os.fstat(self._descriptor)
        self._named = self._has_its_name()
        self.size = self._status.st_size

    @classmethod
    def temporary(cls, content: Iterable[memoryview]) -> WeightsFile:
        """A file with no name, so that nothing is left behind however the process ends."""
        try:
            with tempfile.TemporaryFile() as file:
                file.writelines(content)
                file.flush()
                return cls(f"/proc/self/fd/{file.fileno()}")
        except OSError as error:
            raise Error(
                f"Cannot write weights to a temporary file in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with room for them."
            ) from None

    @property
    def location(self) -> str:
        """An absolute path at which another library finds these very bytes."""
        self.check()
        by_name = self._has_its_name() and not self.path.startswith("/proc/")
        return self.path if by_name else f"/proc/{os.getpid()}/fd/{self._descriptor}"

    def _has_its_name(self) -> bool:
        try:
            return os.path.samestat(os.stat(self.path), self._status)
        except OSError:
            return False

    def check(self) -> None:
        """Raise if the file has been written to since it was opened."""
        before, now = self._status, os.fstat(self._descriptor)
        if (now.st_size, now.st_mtime_ns, now.st_ctime_ns) == (before.st_size, before.st_mtime_ns, before.st_ctime_ns):
            return
        # A writer can set the time of change back, but not that of the status. Moving, linking and chmod alter it too.
        named, kept = self._has_its_name(), ("st_nlink", "st_mode", "st_uid", "st_gid")
        explained = named != self._named or any(getattr(now, key) != getattr(before, key) for key in kept)
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns) or not explained:
            change = f"cut short, from {before.st_size:,} to {now.st_size:,} bytes," if now.st_size < self.size else ""
            raise DataError(
                f"The weights file {self.path} was {change or 'overwritten in place'} after the model was read. "
                "Load or compile the model again. To update a file that is in use, write a new one and rename it."
            )

    def read_into(self, buffer: memoryview, offset: int) -> None:
        done = 0
        try:
            while done < len(buffer) and (count := os.preadv(self._descriptor, [buffer[done:]], offset + done)):
                done += count
        except OSError as error:
            raise DataError(f"The weights file {self.path} cannot be read: {error.strerror}.") from None
        self.check()
        if done < len(buffer):
            raise DataError(
                f"The weights file {self.path} is cut short: it has {self.size:,} bytes and needs "
                f"{offset + len(buffer):,}. Copy or download it again."
            )

    def overwrite(self, content: bytes, offset: int) -> None:
        """Write into the file, which other readers of it will notice."""
        with open(self.location, "r+b") as file:
            file.seek(offset)
            file.write(content)
        self._status = os.fstat(self._descriptor)


def _allow_more_files(descriptor: int) -> None:
    """Exporters can write a file for each weight, which is more files than a process may hold open by default."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft // 2 < descriptor and soft < hard:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * soft, hard), hard))
