"""The files of an op: the C++ at the top of its folder, and whatever that includes."""

from __future__ import annotations

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ipu.errors import Error
from ipu.files import PathLike

_SUFFIXES = (".cpp", ".cc", ".cxx")
# Not anchored to the start of a line: a file too many is harmless, and one too few makes a stale build.
_INCLUDE = re.compile(rb'#\s*include\s*[<"]([^>"\r\n]+)[>"]')


@dataclass(frozen=True)
class Sources:
    """`contents` is keyed by path relative to `folder`. Codelets run on the tiles, and programs on the host."""

    folder: Path
    contents: dict[str, bytes]
    codelets: list[Path]
    programs: list[Path]

    @classmethod
    def read(cls, folder: PathLike) -> Sources:
        root = Path(folder).expanduser().resolve()
        if not root.is_dir():
            raise Error(f"{folder} is not a folder. Give the folder that holds the op's .cpp files.")
        units = sorted(path for path in root.iterdir() if path.suffix.lower() in _SUFFIXES and path.name[0] != ".")
        contents: dict[str, bytes] = {}
        codelets: list[Path] = []
        programs: list[Path] = []
        for unit in units:
            libraries = _follow(unit, root, contents)
            on_host = any(name.startswith("popart/") or name == "poplar/Graph.hpp" for name in libraries)
            (codelets if "poplar/Vertex.hpp" in libraries and not on_host else programs).append(unit)
        if not programs:
            raise Error(f"{folder} has no .cpp file with a PopART op. Give the folder that holds the op's sources.")
        return cls(root, dict(sorted(contents.items())), codelets, programs)

    @property
    def digest(self) -> str:
        return digest(*(part for item in self.contents.items() for part in item))


def digest(*parts: object) -> str:
    """A short hash of bytes, and of anything else as text."""
    total = hashlib.sha256()
    for part in parts:
        total.update(hashlib.sha256(part if isinstance(part, bytes) else os.fsencode(str(part))).digest())
    return total.hexdigest()[:24]


def _follow(unit: Path, root: Path, contents: dict[str, bytes]) -> set[str]:
    """Add `unit` and the user's files that it includes to `contents`. Returns the other headers it names."""
    libraries, seen, pending = set(), {unit}, [unit]
    while pending:
        path = pending.pop()
        try:
            text = contents[os.path.relpath(path, root)] = path.read_bytes()
        except OSError as error:
            raise Error(f"Cannot read {path}: {error.strerror}.") from error
        for name in map(os.fsdecode, _INCLUDE.findall(text)):
            places = (Path(os.path.normpath(base / name)) for base in (path.parent, root))
            found = next(filter(os.path.isfile, places), None)
            if found is None:
                libraries.add(name)
            elif found not in seen:
                seen.add(found)
                pending.append(found)
    return libraries
