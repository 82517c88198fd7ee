"""Which files in an output folder are ours to replace: those that we wrote, and that nobody has changed since."""

from __future__ import annotations

import json
import os
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Iterable, Iterator, NamedTuple

from ipu.errors import DataError, Error
from ipu.files import atomic_path, checksum, naming_failures, write_atomically

FOLDER = ".ipu-deploy"
VERSION = 1
_HEADER = json.dumps({"version": VERSION})
_EARLIER, _LOOKALIKES = "earlier.jsonl", "lookalikes.jsonl"


class _Written(NamedTuple):
    name: str
    bytes: int
    time: int
    sha256: str


class Ledger:
    """A JSON line for each file written under `folder`, in a list for each instance and one for earlier runs.

    Args:
        released: the files there that the first release wrote, which kept no ledger. It is read only if there is none.
        lookalikes: likewise, those that it seems to have written. They may be replaced, but are never removed.
        part: a name for one command's lists, so that it never takes another's files in the folder for an earlier run's.
    """

    def __init__(
        self,
        folder: Path,
        released: Iterable[Path] = (),
        lookalikes: Iterable[Path] = (),
        *,
        part: str = "",
        instance: int = 0,
    ) -> None:
        self.folder, self._list = folder, folder / FOLDER / part / f"{instance}.jsonl"
        if not self._lists():
            for name, paths in ((_LOOKALIKES, lookalikes), (self._list.name, released)):
                entries = [self._describe(path, path) for path in paths if not path.is_symlink()]
                self._store(self._list.with_name(name), entries)
        self._known: dict[str, list[_Written]] = {}
        for entry in _read(self._lists()):
            self._known.setdefault(entry.name, []).append(entry)

    def is_ours(self, path: Path) -> bool:
        return _matches(path, self._known.get(self._name(path), []))

    def check(self, path: Path) -> None:
        """Raise unless `path` is free, or ours."""
        if os.path.lexists(path) and not self.is_ours(path):
            known = self._name(path) in self._known
            reason = "has been changed since ipu-deploy wrote it" if known else "was not written by ipu-deploy"
            raise Error(f"{path} {reason}, and would be overwritten. Move it, or choose another output folder.")

    @contextmanager
    def writing(self, path: Path) -> Iterator[Path]:
        """As `atomic_path`. The file is listed before it takes its name, so a kill leaves none unlisted."""
        self.check(path)
        with atomic_path(path) as partial:
            yield partial
            self.check(path)
            entry = self._describe(path, partial)
            self._known.setdefault(entry.name, []).append(entry)
            with naming_failures(path):
                self._list.parent.mkdir(parents=True, exist_ok=True)
                with self._list.open("a", encoding="ascii") as file:
                    # The break comes first, so that an entry never joins a line that was cut short.
                    file.write(f"{'' if file.tell() else _HEADER}\n{json.dumps(entry)}")

    def write(self, path: Path, content: bytes) -> None:
        with self.writing(path) as partial, naming_failures(path):
            partial.write_bytes(content)

    def start_again(self) -> None:
        """Count all that is written so far as an earlier run's."""
        lists = [path for path in self._lists() if path.name != _LOOKALIKES]
        entries = self._unchanged(lists)
        self._store(self._list.with_name(_EARLIER), entries)
        for path in lists:
            if path.name != _EARLIER or not entries:
                path.unlink()

    def remove_earlier(self) -> None:
        """Remove what earlier runs wrote and no instance of this one has replaced."""
        earlier = [path for path in self._lists() if path.name == _EARLIER]
        kept = {entry.name for entry in _read(path for path in self._lists() if path.stem.isdecimal())}
        for name in {entry.name for entry in self._unchanged(earlier)} - kept:
            (self.folder / name).unlink()
            for parent in list(Path(name).parents)[:-1]:
                with suppress(OSError):  # it goes only if it is empty
                    (self.folder / parent).rmdir()
        for path in earlier:
            path.unlink()

    def _unchanged(self, lists: list[Path]) -> list[_Written]:
        entries = dict.fromkeys(_read(lists))
        return [entry for entry in entries if _matches(self.folder / entry.name, [entry])]

    def _name(self, path: Path) -> str:
        return str(path.relative_to(self.folder))

    def _describe(self, path: Path, content: Path) -> _Written:
        status = content.stat()
        return _Written(self._name(path), status.st_size, status.st_mtime_ns, checksum(content))

    def _lists(self) -> list[Path]:
        return sorted(self._list.parent.glob("*.jsonl"))

    @staticmethod
    def _store(path: Path, entries: list[_Written]) -> None:
        if entries:
            write_atomically(path, "\n".join([_HEADER, *map(json.dumps, entries)]))


def _matches(path: Path, entries: list[_Written]) -> bool:
    if not entries or path.is_symlink() or not path.is_file():
        return False
    status = path.stat()
    alike = [entry for entry in entries if entry.bytes == status.st_size]
    if not alike or status.st_mtime_ns in [entry.time for entry in alike]:
        return bool(alike)
    return checksum(path) in [entry.sha256 for entry in alike]  # a copy of the folder has other times


def _read(lists: Iterable[Path]) -> Iterator[_Written]:
    """A line that is damaged is passed over, which at worst keeps a file from being replaced."""
    for path in lists:
        for row in json_lines(path):
            if isinstance(row, dict) and row.get("version") != VERSION:
                raise DataError(f"{path} has format version {row.get('version')}, not {VERSION}. Upgrade ipu-deploy.")
            if isinstance(row, list) and list(map(type, row)) == [str, int, int, str] and _stays_inside(row[0]):
                yield _Written(*row)


def _stays_inside(name: str) -> bool:
    return not os.path.isabs(name) and ".." not in name.split("/") and name == os.path.normpath(name)


def json_lines(path: Path) -> Iterator[Any]:
    """The values in a file, without any line that a kill cut short."""
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):
            yield json.loads(line)
