"""The caches of compiled ops and engines. An entry is a folder, whose list of checksums is written last."""

from __future__ import annotations

import atexit
import json
import os
import re
import shutil
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Callable, Iterator, NamedTuple

from ipu.errors import Error
from ipu.files import cache_dir, checksum, write_atomically
from ipu.limits import byte_limit
from ipu.locks import locked

VERSION = 1
DEFAULT_LIMIT = 20 * 2**30
# A cache's folder may hold the user's files too, so only a subfolder with such a name is an entry.
KINDS = {"ops": re.compile(r"(host|sdk|stand-in)-[0-9a-f]{24}"), "engines": re.compile(r"[0-9a-f]{16}")}
_CONTENTS = ".contents.json"
_IN_USE = ".in-use-"

_used: set[Path] = set()  # the locks by which this process keeps others from removing entries
_until_exit = ExitStack()
atexit.register(_until_exit.close)


class Entry(NamedTuple):
    kind: str
    path: Path
    bytes: int
    used: float  # when, in seconds since the epoch


def folder(kind: str) -> Path:
    chosen = kind == "engines" and os.environ.get("POPART_CACHE_DIR")
    return Path(chosen).resolve() if chosen else cache_dir().resolve() / kind


def limit() -> int:
    return byte_limit("IPU_CACHE_LIMIT", DEFAULT_LIMIT)


def built(home: Path, produce: Callable[[Path], None]) -> Path:
    """An entry that `produce` fills unless it is whole, once however many processes ask. It is kept until exit."""
    with _turn(home) as writable:
        if not writable:
            return home
        is_new = not _mend(home)
        if is_new:
            with _filling(home):
                try:
                    produce(home)
                except BaseException:
                    shutil.rmtree(home, ignore_errors=True)
                    raise
                _seal(home)
        _use(home)
    if is_new:
        trim(keep=home)
    return home


@contextmanager
def lent(home: Path) -> Iterator[None]:
    """Have an entry to oneself, for a program that looks in it and adds what it lacks. What is damaged is gone."""
    with _turn(home) as writable:
        if not writable:
            yield
            return
        _mend(home)
        before = _files(home)
        yield
        is_new = _files(home) != before
        with suppress(OSError, Error):  # with no room for the list, the new files are not trusted next time
            if is_new:
                _seal(home)
            os.utime(home / _CONTENTS)
    if is_new:
        trim(keep=home)


def entries() -> list[Entry]:
    """The least recently used first."""
    found = []
    for kind, pattern in KINDS.items():
        for home in folder(kind).glob("*"):
            with suppress(OSError):  # another process has just removed it
                if pattern.fullmatch(home.name) and home.is_dir() and not home.is_symlink():
                    files, listed = _files(home), (home / _CONTENTS).exists()
                    if listed or kind == "ops" or all(name.endswith(".popef") for name in files):
                        used = (home / _CONTENTS if listed else home).stat().st_mtime
                        found.append(Entry(kind, home, sum(size for size, _ in files.values()), used))
    return sorted(found, key=lambda entry: entry.used)


def remove(entry: Entry) -> bool:
    """Whether it is gone, which it is not if a process is building or using it."""
    with locked(_lock_of(entry.path), wait=False) as held:
        if not held or _in_use(entry.path):
            return False
        with suppress(FileNotFoundError):
            shutil.rmtree(entry.path)
        return True


def trim(keep: Path) -> None:
    """Remove the least recently used entries until the caches are within their limit."""
    found = entries()
    excess = sum(entry.bytes for entry in found) - limit()
    for entry in found:
        with suppress(OSError):  # it is another user's
            if excess > 0 and entry.path != keep and remove(entry):
                excess -= entry.bytes


def _lock_of(home: Path) -> Path:
    return home.with_name(f"{home.name}.lock")


@contextmanager
def _turn(home: Path) -> Iterator[bool]:
    """Wait for the entry's lock. Yields False for a whole entry in a cache that cannot be written."""
    limit()  # a mistake in it must show before a long compile, and not after
    with ExitStack() as stack:
        with _filling(home):
            try:
                home.parent.mkdir(parents=True, exist_ok=True)
                writable = stack.enter_context(locked(_lock_of(home)))
                home.mkdir(exist_ok=True)
            except OSError:
                listed = _listed(home)
                if not listed or _intact(home, listed) != listed:
                    raise
                writable = False
        yield writable


@contextmanager
def _filling(home: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        variable = "IPU_CACHE" if home.parent.parent == cache_dir().resolve() else "POPART_CACHE_DIR"
        raise Error(f"Cannot build in {home.parent}: {error}. Set {variable} to a writable folder.") from error


def _files(home: Path) -> dict[str, tuple[int, int]]:
    """The size and the time of each."""
    found = {str(path.relative_to(home)): path.stat() for path in home.rglob("[!.]*") if path.is_file()}
    return {name: (status.st_size, status.st_mtime_ns) for name, status in found.items()}


def _listed(home: Path) -> dict[str, str]:
    try:
        contents = json.loads((home / _CONTENTS).read_bytes())
        return dict(contents["files"]) if contents["version"] == VERSION else {}
    except (OSError, ValueError, LookupError, TypeError):
        return {}


def _intact(home: Path, listed: dict[str, str]) -> dict[str, str]:
    return {name: listed[name] for name in _files(home) if name in listed and checksum(home / name) == listed[name]}


def _mend(home: Path) -> bool:
    """Remove each file that is not as listed. Returns whether the entry is whole."""
    listed = _listed(home)
    with _filling(home):
        intact = _intact(home, listed)
        for name in _files(home).keys() - intact.keys():
            (home / name).unlink()
    return bool(listed) and intact == listed


def _seal(home: Path) -> None:
    files = {name: checksum(home / name) for name in _files(home)}
    write_atomically(home / _CONTENTS, json.dumps({"version": VERSION, "files": files}))


def _use(home: Path) -> None:
    with suppress(OSError):  # the entry is another user's
        os.utime(home / _CONTENTS)
        if _used.isdisjoint(_in_use(home)):
            mark = home / f"{_IN_USE}{uuid.uuid4().hex}"
            _until_exit.enter_context(locked(mark))
            _used.add(mark)


def _in_use(home: Path) -> list[Path]:
    """The marks of living processes. Taking the lock of any other removes it."""
    living = []
    for mark in home.glob(f"{_IN_USE}*"):
        with locked(mark, wait=False) as free:
            if not free:
                living.append(mark)
    return living
