"""Datasets whose pictures are files: finding each file, and turning it the way it was labelled.

A path is tried as it stands in the customary folders:

- COCO: beside the file, `images/`, `data/`, and `val2017/` or `images/val2017/` for `instances_val2017.json`.
- Pascal VOC: beside the XML files, `../JPEGImages/` and `../images/` with the same subfolders, and `data/` beside
  `labels/`.
- YOLO: those that `data.yaml` names.
- KITTI: `image_2/`, `images/` or `data/` beside the labels' folder.

Failing that, it is matched by its ending, so it may be another machine's, have backslashes or another letter case, or
be a URL. Two equally good matches are an error. A missing `clip1/0.jpg` is never replaced by `clip2/0.jpg` where the
labels have both.

EXIF orientation is applied, unless the size in the labels shows that the labelling tool ignored it. A picture of any
other size than its labels give is an error.
"""

from __future__ import annotations

import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any, Iterable, Sequence

from ipu.collector import uncollected
from ipu.data.findings import Findings
from ipu.data.paths import folded, pair
from ipu.data.photos import is_photo, walk_names
from ipu.data.pixels import decode_image, is_turned, read_photo
from ipu.data.samples import Annotation, Dataset, Sample, annotation_in
from ipu.data.table import Table
from ipu.errors import DataError

_ADVICE = "Name its folder with --images (images= in Python)."
_VOC_MASK = re.compile(r"/Segmentation(Class|Object)(Aug|PNG)?/")  # it has its picture's name and size


class Locator:
    """Finds each picture's file, from the names that it may have, the likeliest first.

    A name is tried as it stands in each of `folders`. Failing that, it is matched by its ending with the pictures
    anywhere under `searched`, which are listed once.
    """

    def __init__(
        self, spellings: Sequence[Sequence[str]], folders: Sequence[Path], searched: Sequence[Path] | None = None
    ) -> None:
        self.spellings = spellings
        self._folders = list(dict.fromkeys(folder.absolute() for folder in folders))
        self._prefixes = [os.path.join(folder, "") for folder in self._folders if folder.is_dir()]
        self._searched = self._folders if searched is None else searched

    def find(self, index: int) -> Path:
        spellings = self.spellings[index]
        matches = [exact] if (exact := self._exact(spellings[0])) else self.matches[index]
        if len(matches) != 1:
            raise DataError(self.failure(index))
        return Path(matches[0])

    def failure(self, index: int) -> str:
        name, matches = self.spellings[index][0], self.matches[index]
        if matches:
            return f"The picture {name!r} could be {matches[0]} or {matches[1]}. {_ADVICE}"
        searched = [folder for folder in self._searched if folder.is_dir()] or self._searched
        return f"The picture {name!r} is not under {' or '.join(map(str, searched))}. {_ADVICE}"

    @cached_property
    def known(self) -> dict[int, str]:
        """The pictures that are just where their labels say."""
        return {at: path for at, spellings in enumerate(self.spellings) if (path := self._exact(spellings[0]))}

    @cached_property
    @uncollected()
    def matches(self) -> list[list[str]]:
        """The files that each picture could be."""
        if len(self.known) == len(self.spellings):
            return [[path] for path in self.known.values()]
        visited: set[str] = set()
        files = (path for folder in self._searched if folder.is_dir() for path in walk_names(folder, visited))
        photos = [file for file in dict.fromkeys(files) if is_photo(file) and not _VOC_MASK.search(file)]
        matches = pair(self.spellings, photos, self.known)
        taken = {paths[0] for paths in matches if len(paths) == 1}
        for index, spellings in enumerate(self.spellings):
            if len(matches[index]) != 1:  # another spelling may lead out of the folders, or settle the doubt
                exact = [path for path in map(self._exact, spellings[1:]) if path and path not in taken]
                matches[index] = exact[:1] or matches[index]
        return matches

    def _exact(self, spelling: str) -> str | None:
        spelling = spelling.replace("\\", "/")
        for prefix in [""] if spelling.startswith("/") else self._prefixes:
            if os.path.isfile(prefix + spelling):
                return prefix + spelling
        return None


class FolderDataset(Dataset):
    """Annotations held in memory, and pictures looked for when first needed."""

    def __init__(
        self, format: str, table: Table, files: Sequence[Path], locator: Locator, split: str | None = None
    ) -> None:
        super().__init__(table.categories, files)
        self._format, self._split, self._table, self._locator = format, split, table, locator

    def __len__(self) -> int:
        return len(self._table.pictures)

    def annotation(self, index: int) -> Annotation:
        return annotation_in(self._table, index)

    def __getitem__(self, index: int) -> Sample:
        size, path = self._table.pictures[index].size, self._locator.find(index)
        content = path.read_bytes()
        if is_turned(content, str(path), size):
            image = read_photo(content, name=str(path))
        else:
            image = decode_image(content, str(path))
        if size not in (None, image.shape[:2]):
            raise DataError(
                f"{path} has a height and width of {image.shape[:2]}, but its labels are for {size}. "
                "If the picture was resized, scale its boxes and correct its size in the annotations."
            )
        return Sample(**vars(self.annotation(index)), image=image)

    def _encoded(self, index: int) -> bytes:
        return self._locator.find(index).read_bytes()

    def _file_name(self, index: int) -> str:
        name, found = self._table.pictures[index].name, self._locator.find(index).name
        return name if folded(name).endswith(folded(found)) else found

    def _outlines(self, index: int) -> Sequence[Any]:
        return self._table.outlines[self._table.rows(index)]

    def _has_outlines(self) -> bool:
        return bool(self._table.outlines)

    def _tabulate(self, findings: Findings) -> Table:
        return self._table


def children(folder: Path, names: Iterable[str]) -> list[Path]:
    """What a folder holds under these lower-case names, in whatever letter case and in their order."""
    held = sorted(os.listdir(folder)) if folder.is_dir() and os.access(folder, os.R_OK) else []
    return [folder / child for name in names for child in held if child.lower() == name]
