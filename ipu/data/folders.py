"""Datasets whose pictures are files: finding each file, and turning it the way it was labelled."""

from __future__ import annotations

import copy
import unicodedata
from collections import Counter
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Mapping, NamedTuple, Sequence
from urllib.parse import unquote

from ipu.data.photos import is_photo, walk
from ipu.data.pixels import decode_image, is_turned, read_photo
from ipu.data.samples import Annotation, Dataset, Sample
from ipu.errors import DataError


class Entry(NamedTuple):
    annotation: Annotation
    size: tuple[int, int] | None
    """The (height, width) that the labels were drawn on, if they say."""
    spellings: Sequence[str]
    """Names that the picture may have, the likeliest first."""


class FolderDataset(Dataset):
    """Annotations held in memory, and pictures looked for under `folders` when first needed."""

    def __init__(
        self, entries: Sequence[Entry], categories: Mapping[int, str], files: Sequence[Path], folders: Sequence[Path]
    ) -> None:
        super().__init__(categories, files)
        self._entries = entries
        self._folders = folders

    def __len__(self) -> int:
        return len(self._entries)

    def annotation(self, index: int) -> Annotation:
        # A copy, so that augmenting in place leaves the next epoch's boxes alone.
        return copy.deepcopy(self._entries[index].annotation)

    def __getitem__(self, index: int) -> Sample:
        entry = self._entries[index]
        path = self._locate(entry)
        content = path.read_bytes()
        if is_turned(content, str(path), entry.size):
            image = read_photo(content, name=str(path))
        else:
            image = decode_image(content, str(path))
        if entry.size not in (None, image.shape[:2]):
            raise DataError(
                f"{path} has a height and width of {image.shape[:2]}, but its labels are for {entry.size}. "
                "If the picture was resized, scale its boxes and correct its size in the annotations."
            )
        return Sample(**vars(self.annotation(index)), image=image)

    def _encoded(self, index: int) -> bytes:
        return self._locate(self._entries[index]).read_bytes()

    def _labelled_size(self, index: int) -> tuple[int, int] | None:
        return self._entries[index].size

    def _locate(self, entry: Entry) -> Path:
        spellings = [spelling.replace("\\", "/") for spelling in entry.spellings]
        for spelling in spellings:
            for folder in self._folders:
                if (folder / spelling).is_file():
                    return folder / spelling
        for spelling in spellings:
            if matches := self._closest(spelling) or self._closest(unquote(spelling)):
                if len(matches) > 1:
                    raise DataError(
                        f"The picture {spelling!r} could be {matches[0]} or {matches[1]}. "
                        "Name its folder with --images (images= in Python)."
                    )
                return matches[0]
        searched = [folder for folder in self._folders if folder.is_dir()] or self._folders
        raise DataError(
            f"The picture {entry.annotation.name!r} is not under {' or '.join(map(str, searched))}. "
            "Name its folder with --images (images= in Python)."
        )

    def _closest(self, spelling: str) -> list[Path]:
        """The files whose paths end most like one from another machine, in whatever letter case."""
        wanted = _folded(spelling)
        matches = self._by_name.get(wanted.name, [])
        for depth in range(2, len(wanted.parts) + 1):
            tail = wanted.parts[-depth:]
            closer = [path for path in matches if _folded(str(path)).parts[-depth:] == tail]
            # When clip1/0.jpg is missing, clip2/0.jpg must not stand in for it.
            if closer or self._tails[tail[1:]] > self._tails[tail]:
                matches = closer
        return matches

    @cached_property
    def _tails(self) -> Counter[tuple[str, ...]]:
        """How many of the annotations' paths have each ending."""
        paths = (_folded(entry.annotation.name.replace("\\", "/")).parts for entry in self._entries)
        return Counter(parts[start:] for parts in paths for start in range(len(parts)))

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        """The pictures under `folders`, by folded name with and without the suffix."""
        found: dict[str, list[Path]] = {}
        visited: set[str] = set()
        files = (path for folder in self._folders if folder.is_dir() for path in walk(folder, visited))
        for path in filter(is_photo, dict.fromkeys(files)):
            for name in (_folded(path.name).name, _folded(path.name).stem):
                found.setdefault(name, []).append(path)
        return found


def labelled_size(height: float, width: float) -> tuple[int, int] | None:
    """Tools write 0 for a size that they do not know."""
    return (round(height), round(width)) if height > 0 and width > 0 else None


def _folded(path: str) -> PurePosixPath:
    return PurePosixPath(unicodedata.normalize("NFC", path).casefold())
