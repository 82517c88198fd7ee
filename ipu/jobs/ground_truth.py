"""Pairing the photographs and the classes of a detection run with those of a dataset."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, Sequence

import numpy as np

from ipu.data.classes import Labels, is_nameless
from ipu.data.datasets import read_labels
from ipu.data.findings import Request
from ipu.data.folders import FolderDataset
from ipu.data.ids import Ids
from ipu.data.paths import folded, pair, without_suffix
from ipu.data.photos import Photo, Photos
from ipu.data.record_dataset import RecordDataset
from ipu.data.samples import Dataset
from ipu.data.splits import split_in
from ipu.errors import DataError

_SHOWN = 10


class GroundTruth:
    """The annotations' ids for photographs and categories. `coco` is a Dataset or parsed COCO JSON."""

    def __init__(self, coco: Dataset | Mapping[str, Any]) -> None:
        self._source = coco
        self.table = read_labels(coco, Request())
        pictures = self.table.pictures
        self._ids = Ids(picture.image_id for picture in pictures)
        self._spellings: Sequence[Sequence[str]] = [(picture.name,) for picture in pictures]
        self._known: dict[int, str] = {}
        if isinstance(coco, FolderDataset):
            self._spellings, self._known = coco._locator.spellings, coco._locator.known
        self._listing: Photos | None = None
        self._paired: dict[str, int] = {}

    @cached_property
    def coco(self) -> dict[str, Any]:
        return self.table.to_coco()

    def pair(self, photos: Photos) -> None:
        """Decide which file is which picture. That takes all of them, since many may have one name."""
        if photos is not self._listing:
            self._listing, self._paired = photos, self._pair_files(photos.files)

    def image_id(self, photo: Photo) -> Any:
        """The id of the picture that the photograph is, or None."""
        if photo._content is not None:
            index = self._record_index(photo)
        else:
            paired = self._paired if self._listing else self._pair_files({photo.name: photo.path})
            index = paired.get(os.path.abspath(photo.path))
        return None if index is None else self.table.pictures[index].image_id

    def read(self, photo: Photo, image_id: Any, report: Callable[[str], None]) -> np.ndarray:
        """The pixels that the boxes refer to. As in a Dataset, they are upright unless the size says otherwise."""
        index = None if image_id is None else self._ids.find(image_id)
        upright, size = photo.read(), None if index is None else self.table.pictures[index].size
        if size is None or size == upright.shape[:2]:
            return upright
        stored = photo.read(rotate=False)
        if size == stored.shape[:2]:
            return stored
        report(
            f"Warning: {photo.name} is {upright.shape[1]}x{upright.shape[0]}, but was annotated at "
            f"{size[1]}x{size[0]}. Its boxes will not match, which lowers AP."
        )
        return upright

    def category_ids(self, names: Mapping[int, str]) -> dict[int, int]:
        """The annotations' id for each of the model's categories. One whose id means another there is left out."""
        found = self._matched(names)
        return {own: found.get(own, own) for own in names if own in found or own not in self.table.categories}

    def doubts(self, names: Mapping[int, str]) -> Iterator[str]:
        """What the user should know of how the model's classes were matched, before trusting AP."""
        matched = set(self._matched(names).values())
        by_id = [key for key, name in self._used.items() if key in matched and is_nameless(key, name)]
        if guessed := [f"{key} as {names[key]}" for key in by_id if not is_nameless(key, names.get(key))]:
            yield f"The annotations' classes have no names, so their ids are taken for the model's: {_some(guessed)}."
        if lacking := [name for key, name in self._used.items() if key not in matched]:
            yield f"Warning: the model has no class for {_some(lacking)}. Each of those scores an AP of 0."

    @cached_property
    def _used(self) -> dict[int, str]:
        categories = list(self.table.categories.items())
        return dict(categories[label] for label in np.unique(self.table.labels))

    def _matched(self, names: Mapping[int, str]) -> dict[int, int]:
        """A class with objects comes before its namesake without any."""
        found: dict[int, int] = {}
        for categories in (self.table.categories, self._used):
            labels, keys = Labels(categories), list(categories)
            for own, name in names.items():
                label = labels.match(own, name)
                if label is not None and (
                    own not in found or categories[keys[label]] == self.table.categories[found[own]]
                ):
                    found[own] = keys[label]
        return found

    def _pair_files(self, files: Mapping[str, Path]) -> dict[str, int]:
        names = {os.path.abspath(path): name for name, path in files.items()}
        real = {os.path.realpath(path): path for path in names}
        known = {at: real[key] for at, path in self._known.items() if (key := os.path.realpath(path)) in real}
        paired: dict[str, int] = {}
        for index, paths in enumerate(pair(self._spellings, list(names), known)):
            picture = self.table.pictures[index]
            if paths and index not in known and _in_other_split(paths[0], self._known.get(index, "")):
                continue
            if len(paths) > 1:
                raise DataError(
                    f"{names[paths[0]]} and {names[paths[1]]} both match image {picture.image_id} of the annotations. "
                    "Give only the one that they describe."
                )
            if paths and paired.setdefault(paths[0], index) != index:
                other = self.table.pictures[paired[paths[0]]]
                raise DataError(
                    f"{names[paths[0]]} matches both image {other.image_id} and image {picture.image_id} of the "
                    "annotations. Merge the two entries, or remove one."
                )
        return paired

    def _record_index(self, photo: Photo) -> int | None:
        """Converters keep a picture's id, or its name, or both. Where the two disagree, they have renumbered."""
        own = self._source.index_of(photo._place) if isinstance(self._source, RecordDataset) and photo._place else None
        if own is not None:
            return own
        by_id = None if photo.image_id is None else self._ids.find(photo.image_id)
        name = photo._file_name or (photo.image_id if isinstance(photo.image_id, str) else "")
        if by_id is not None and _stem(name) == _stem(self.table.pictures[by_id].name):
            return by_id
        by_name = self._by_stem.get(_stem(name), [])
        return by_name[0] if len(by_name) == 1 and (by_id is None or photo._file_name) else by_id

    @cached_property
    def _by_stem(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for index, spellings in enumerate(self._spellings):
            found.setdefault(_stem(spellings[0]), []).append(index)
        return found


def _stem(path: str) -> str:
    return folded(without_suffix(path.replace("\\", "/").rpartition("/")[2]))


def _in_other_split(path: str, own: str) -> bool:
    """A namesake elsewhere may be a copy, or the same scene with fog added. One in val/ is not the one in train/."""
    shared = len(Path(os.path.commonpath([path, own])).parts) if own else 0
    splits = [set(map(split_in, Path(each).parts[shared:-1])) - {None} for each in (path, own)]
    return all(splits) and not splits[0] & splits[1]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else "")
