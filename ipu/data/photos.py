"""Listing the photographs in files, folders and TFRecords."""

from __future__ import annotations

import glob
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Iterable, Iterator

import numpy as np

from ipu.data.pixels import read_photo
from ipu.data.shards import check_shards
from ipu.data.tfrecord import Place, is_tfrecord, scan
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
    _place: Place | None = field(default=None, repr=False)
    _content: bytes | Exception | None = field(default=None, repr=False)
    _file_name: str = field(default="", repr=False)  # the one that its TFRecord gives it

    def read(self, *, rotate: bool = True) -> np.ndarray:
        """The pixels, as uint8 [height, width, 3]. Raises a DataError that says which photograph failed."""
        if isinstance(self._content, Exception):
            raise DataError(str(self._content))
        if self._content is None:
            return read_photo(self.path, rotate=rotate)
        # A record's boxes refer to the pixels as stored, since TensorFlow ignores EXIF.
        return read_photo(self._content, rotate=False, name=str(self._place))


@dataclass(frozen=True)
class Photos:
    """A listing, which can be iterated any number of times."""

    files: dict[str, Path]

    @property
    def total(self) -> int | None:
        """How many photographs there are, if that is known without reading TFRecords."""
        return None if any(map(_holds_records, self.files.values())) else len(self.files)

    def __iter__(self) -> Iterator[Photo]:
        for name, path in self.files.items():
            if _holds_records(path):
                yield from _records(name, path)
            else:
                yield Photo(name, path, _file_key(path))


def find_photos(paths: PathLike | Iterable[PathLike], *, exclude: Iterable[PathLike] = ()) -> Photos:
    """List files and patterns, and the photographs and TFRecords anywhere under folders, each once.

    The order is stable. Hidden files and the subfolders in `exclude` are passed over. A named file is
    listed even if it is missing, so that it fails alone, when it is read.

    The listing yields each `Photo`. Its `total` is its length, or None if it has TFRecords.
    """
    sources = [Path(source) for source in ([paths] if isinstance(paths, (str, os.PathLike)) else paths)]
    given = [match for source in sources for match in _matches(source)]
    exclude = list(exclude)
    skipped = {os.path.realpath(folder) for folder in exclude}
    found: dict[str, Path] = {}
    for path in given:
        for file in filter(_is_input, walk(path, skipped)) if path.is_dir() else [path]:
            found.setdefault(os.path.realpath(file), file)
    if not found:
        aside = "".join(
            f" {folder} is not searched, as results go there." for folder in exclude if os.path.isdir(folder)
        )
        raise DataError(f"No photographs or TFRecords in {', '.join(map(str, given))}.{aside}")
    check_shards(list(filter(_holds_records, found.values())), sources)
    root = os.path.commonpath([os.path.abspath(path if path.is_dir() else path.parent) for path in given])
    return Photos({os.path.relpath(file, root): file for file in found.values()})


def walk(top: Path, visited: set[str]) -> Iterator[Path]:
    """The visible files under `top` in a stable order, leaving out subfolders that are in `visited`."""
    return map(Path, walk_names(top, visited))


def walk_names(top: Path, visited: set[str]) -> Iterator[str]:
    """`walk`, without the cost of a Path for each file."""
    for folder, subfolders, names in os.walk(top, onerror=_refuse_folder, followlinks=True):
        visited.add(os.path.realpath(folder))  # A link to a parent would otherwise never end.
        subfolders[:] = [name for name in _visible(subfolders) if os.path.realpath(Path(folder, name)) not in visited]
        yield from (os.path.join(folder, name) for name in _visible(names))


def _matches(path: Path) -> list[Path]:
    matches = [] if path.exists() else sorted(glob.glob(str(path)))
    return [Path(match) for match in matches] or [path]


def is_photo(path: Path | str) -> bool:
    return os.path.splitext(path)[1].lower() in PHOTO_SUFFIXES


def _is_input(path: Path) -> bool:
    return is_photo(path) or _holds_records(path)


def _holds_records(path: Path) -> bool:
    return not is_photo(path) and path.is_file() and is_tfrecord(path)


def _records(name: str, path: Path) -> Iterator[Photo]:
    """A Photo a record. One that is no picture fails alone; damage to the file also ends the file."""
    from ipu.data.example import Features  # protobuf is slow to import.

    key = _file_key(path)
    try:
        for place, record in scan(path):
            image_id, file_name = None, ""
            try:
                features = Features(record or b"")
                image_id, file_name = features.source_id(), features.text("image/filename")
                content = features.required("image/encoded", "bytes")
            except DataError as error:
                content = DataError(f"{place}: {error}")
            number = place.number
            yield Photo(f"{name}/{number:06d}", path, f"{key}:{number}", image_id, place, content, file_name)
    except (DataError, OSError) as error:
        yield Photo(f"{name}/rest", path, f"{key}:rest", _content=error)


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
