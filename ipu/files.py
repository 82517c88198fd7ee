"""Writing files so that a crash leaves the old one or the new one, never half of one, and a failure names it."""

from __future__ import annotations

import errno
import hashlib
import os
import shutil
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterable, Iterator, Union

from ipu.errors import Error

PathLike = Union[str, "os.PathLike[str]"]

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def hidden_stem(target: Path) -> str:
    """How the names of the hidden files beside `target` start. Its own name may be too long to add to."""
    return f".{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}"


def _hidden_beside(target: Path) -> Path:
    return target.with_name(f"{hidden_stem(target)}.{uuid.uuid4().hex}.partial")


def write_error(path: PathLike, error: OSError) -> Error:
    reason = f"{error.filename} is a file" if isinstance(error, FileExistsError) else error.strerror or error
    remedy = "Make room, or choose" if error.errno in _NO_ROOM else "Choose"
    return Error(f"Cannot write {path}: {reason}. {remedy} another output.")


@contextmanager
def naming_failures(path: PathLike) -> Iterator[None]:
    """For a block that does nothing but write `path`. The system's own error for a full disk names no file."""
    try:
        yield
    except OSError as error:
        raise write_error(path, error) from error


def check_writable(path: PathLike) -> None:
    """Make the folder of `path`, and raise unless a file can be written there. Call it before long work."""
    target = Path(path)
    with naming_failures(path):
        # A rename would replace either of these without a word.
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            reason = "read-only" if target.is_file() else "a folder or a device"
            raise Error(f"Cannot write {path}: it is {reason}. Choose another output.")
        target.parent.mkdir(parents=True, exist_ok=True)
        probe = _hidden_beside(target)
        probe.touch()
        probe.unlink()


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a hidden name beside `path`, and rename it to `path` if the block succeeds."""
    check_writable(path)
    partial = _hidden_beside(Path(path))
    try:
        try:
            yield partial
        except OSError as error:  # the block may also read
            if error.errno in _NO_ROOM or str(error.filename) == str(partial):
                raise write_error(path, error) from error
            raise
        with naming_failures(path):
            with partial.open("rb+") as file:
                os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
            with suppress(OSError):
                shutil.copymode(path, partial)  # a private file stays private
            os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: PathLike, content: str | bytes) -> None:
    """Write bytes, or text as UTF-8, through `atomic_path`."""
    with atomic_path(path) as partial, naming_failures(path):
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def refuse_overwrite(output: PathLike, inputs: Iterable[PathLike]) -> None:
    """Raise if `output` is one of `inputs`, under whatever name."""
    refuse_overwrites([output], inputs)


def refuse_overwrites(outputs: Iterable[PathLike], inputs: Iterable[PathLike]) -> None:
    present = {identity: output for output in outputs if (identity := _identity(output))}
    for identity in map(_identity, inputs if present else ()):
        if identity and identity in present:
            raise Error(f"{present[identity]} is also an input, and would be overwritten. Choose another output.")


def _identity(path: PathLike) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def checksum(path: Path) -> str:
    """The SHA-256 of a file of any size."""
    total = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            total.update(chunk)
    return total.hexdigest()


def cache_dir() -> Path:
    """Where builds are kept: $IPU_CACHE, or ipu-deploy in the user's cache folder."""
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("IPU_CACHE") or Path(base) / "ipu-deploy")
