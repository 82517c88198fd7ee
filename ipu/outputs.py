"""Owning an output: one run at a time writes to it, and never over what it reads."""

from __future__ import annotations

import re
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Iterable, Iterator, Sequence

from ipu.errors import Error
from ipu.files import PathLike, check_writable, hidden_stem, naming_failures, refuse_overwrites
from ipu.locks import locked

_LOCK = ".ipu-deploy.lock"
_PARTIAL = re.compile(r"(\.[0-9a-f]{16})?\.[0-9a-f]+\.partial")
_owners: dict[Path, int] = {}  # the thread that owns each of this process's folders


@contextmanager
def own_file(
    path: PathLike, inputs: Iterable[PathLike] = (), *, shards: Sequence[Path] | None = None, share: int = 0
) -> Iterator[None]:
    """Own a file that the user named, which may be replaced unless it is one of `inputs`.

    Args:
        shards: the files beside `path` that are written in its place.
        share: this run's number, if separate runs each write some of the shards.
    """
    target = Path(path)
    written = [target] if shards is None else shards
    refuse_overwrites(written, inputs)
    for each in written:
        check_writable(each)
    with _alone(target.with_name(f"{hidden_stem(target)}.{share}{_LOCK}"), path, "writing"):
        stems = set(map(hidden_stem, written))
        _remove_partials(file for file in target.parent.glob(".*.partial") if f".{file.name.split('.')[1]}" in stems)
        yield


@contextmanager
def own_folder(
    path: PathLike,
    subfolders: Sequence[str] = (),
    *,
    doing: str = "writing to",
    again: bool = False,
    keep: bool = False,
) -> Iterator[None]:
    """Own a folder, and clear what a killed run left half written in it and in `subfolders`.

    It may hold the user's files too, so a `Ledger`, a manifest or a header must show that a file is ours to replace.

    Args:
        again: it is enough that this thread owns the folder already.
        keep: a folder that this makes stays, even if nothing is written in it.
    """
    folder = Path(path)
    with naming_failures(path):
        is_new = not (keep or folder.exists())
        folder.mkdir(parents=True, exist_ok=True)
    key = folder.resolve()
    if again and _owners.get(key) == threading.get_ident():
        yield
        return
    try:
        with _alone(folder / _LOCK, path, doing):
            if not any(folder.glob(f".*{_LOCK}")):  # another command is writing a single file here
                _remove_partials(folder.glob(".*.partial"))
            _remove_partials(file for name in subfolders for file in (folder / name).rglob(".*.partial"))
            _owners[key] = threading.get_ident()
            try:
                yield
            finally:
                del _owners[key]
    finally:
        if is_new:
            with suppress(OSError):  # it goes only if nothing was written
                folder.rmdir()


@contextmanager
def _alone(lock: Path, output: PathLike, doing: str) -> Iterator[None]:
    with ExitStack() as stack:
        with naming_failures(output):
            held = stack.enter_context(locked(lock, wait=False))
        if not held:
            raise Error(f"Another run is {doing} {output}. Wait for it, or choose another output.")
        yield


def _remove_partials(files: Iterable[Path]) -> None:
    for file in files:
        if _PARTIAL.fullmatch(file.name):
            with suppress(OSError):
                file.unlink()
