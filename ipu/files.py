"""Writing outputs so that a crash leaves the old file or the new one, never half of one."""

from __future__ import annotations

import os
import uuid
from contextlib import contextmanager
from pathlib import Path
from typing import Iterable, Iterator, Union

from ipu.errors import Error

PathLike = Union[str, "os.PathLike[str]"]


def _hidden_beside(target: Path) -> Path:
    return target.with_name(f".{uuid.uuid4().hex}.partial")


def check_writable(path: PathLike) -> None:
    """Make the folder of `path`, and raise unless a file can be written there. Call it before long work."""
    target = Path(path)
    try:
        # A rename would replace either of these without a word.
        if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
            reason = "read-only" if target.is_file() else "a folder or a device"
            raise Error(f"Cannot write {path}: it is {reason}. Choose another output.")
        target.parent.mkdir(parents=True, exist_ok=True)
        probe = _hidden_beside(target)
        probe.touch()
        probe.unlink()
    except OSError as error:
        reason = f"{error.filename} is a file" if isinstance(error, FileExistsError) else str(error.strerror)
        raise Error(f"Cannot write {path}: {reason}. Choose another output.") from error


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a hidden name beside `path`, and rename it to `path` if the block succeeds."""
    check_writable(path)
    partial = _hidden_beside(Path(path))
    try:
        yield partial
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: PathLike, content: str | bytes) -> None:
    """Write bytes, or text as UTF-8, through `atomic_path`."""
    with atomic_path(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def refuse_overwrite(output: PathLike, inputs: Iterable[PathLike]) -> None:
    """Raise if `output` is one of `inputs`, under whatever name."""
    if os.path.exists(output):
        for source in inputs:
            if os.path.exists(source) and os.path.samefile(output, source):
                raise Error(f"{output} is also an input, and would be overwritten. Choose another output.")


def cache_dir() -> Path:
    """Where builds are kept: $IPU_CACHE, or ipu-deploy in the user's cache folder."""
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("IPU_CACHE") or Path(base) / "ipu-deploy")
