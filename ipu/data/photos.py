"""Listing the photographs in files and folders."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Iterable, Iterator

import numpy as np

from ipu.data.pixels import read_photo
from ipu.errors import DataError
from ipu.files import PathLike

# HEIC cannot be read, but is listed so that a phone's pictures are reported rather than passed over.
PHOTO_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
PHOTO_SUFFIXES |= {".ppm", ".pgm", ".jp2", ".avif", ".heic", ".heif"}


@dataclass(frozen=True)
class Photo:
    """A photograph that has not been decoded yet."""

    name: str
    """A relative path with no `..`, unique within its listing: where to put what is made from it."""
    path: Path
    """The file that holds it."""
    key: str
    """The same in every run and listing, until the content changes."""
    image_id: int | str | None = None
    """The id that its TFRecord gives it."""

    def read(self, *, rotate: bool = True) -> np.ndarray:
        """The pixels, as uint8 [height, width, 3]. Raises a DataError that says which photograph failed."""
        return read_photo(self.path, rotate=rotate)


@dataclass(frozen=True)
class Photos:
    """A listing, which can be iterated any number of times."""

    files: dict[str, Path]

    @property
    def total(self) -> int | None:
        """How many photographs there are, if that is known without reading TFRecords."""
        return len(self.files)

    def __iter__(self) -> Iterator[Photo]:
        for name, path in self.files.items():
            yield Photo(name, path, _file_key(path))


def find_photos(paths: Iterable[PathLike], *, exclude: Iterable[PathLike] = ()) -> Photos:
    """List files, and the photographs anywhere under folders: each once, in a stable order.

    Hidden files and the subfolders in `exclude` are passed over. A named file is listed even if it is
    missing, so that it fails alone, when it is read.
    """
    given = [Path(path) for path in paths]
    skipped = {os.path.realpath(folder) for folder in exclude}
    found: dict[str, Path] = {}
    for path in given:
        for file in _walk(path, skipped) if path.is_dir() else [path]:
            found.setdefault(os.path.realpath(file), file)
    if not found:
        raise DataError(f"No photographs or TFRecords in {', '.join(map(str, given))}.")
    root = os.path.commonpath([os.path.abspath(path if path.is_dir() else path.parent) for path in given])
    return Photos({os.path.relpath(file, root): file for file in found.values()})


def _walk(top: Path, visited: set[str]) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(top, onerror=_refuse_folder, followlinks=True):
        visited.add(os.path.realpath(folder))  # A link to a parent would otherwise never end.
        subfolders[:] = [
            name for name in _visible(subfolders) if os.path.realpath(Path(folder, name)) not in visited
        ]
        yield from (
            Path(folder, name) for name in _visible(names) if Path(name).suffix.lower() in PHOTO_SUFFIXES
        )


def _refuse_folder(error: OSError) -> None:
    raise DataError(f"{error.filename}: the folder cannot be listed: {error.strerror}")


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))


def _file_key(path: Path) -> str:
    try:
        status = path.stat()
    except OSError:
        return os.path.realpath(path)
    return f"{os.path.realpath(path)}:{status.st_size}:{status.st_mtime_ns}"
