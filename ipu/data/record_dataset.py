"""Datasets read from TFRecords.

- Class ids without names give nameless classes, unless one `*label*map*.pbtxt` lies beside the records. Names without
  ids are numbered by name.
- Records with the same `image/source_id` are different pictures, each with the id `ID#POSITION`.
- `image/object/group_of` marks crowds.
- Boxes in pixels, or in TensorFlow Datasets' `objects/bbox`, are an error.
"""

from __future__ import annotations

import itertools
import os
import re
import tempfile
from array import array
from bisect import bisect_right
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import google_crc32c
import numpy as np

from ipu.data import tfrecord
from ipu.data.classes import Labels, class_name, is_nameless
from ipu.data.decoder import BOX_KEYS, flags, per_object
from ipu.data.example import Features
from ipu.data.findings import Findings, Request
from ipu.data.ids import distinct_ids
from ipu.data.kitti_text import text_lines
from ipu.data.pixels import decode_image, open_image
from ipu.data.samples import Annotation, Dataset, Sample, annotation_in
from ipu.data.shards import shard_number, shard_set
from ipu.data.splits import HOW_TO_CHOOSE, split_in
from ipu.data.table import Object, Picture, checked_box, tabulate
from ipu.data.tfrecord import Place
from ipu.errors import DataError

FORMAT_VERSION = 1
LABEL, TEXT, MASK = "image/object/class/label", "image/object/class/text", "image/object/mask"
_FAR_OUTSIDE = 2  # in picture sizes


class RecordDataset(Dataset):
    """Random access through an index of 8 bytes a record. Gzipped files are unpacked to a temporary folder."""

    _format = "TFRecord"

    def __init__(self, files: Sequence[Path], request: Request, named: Sequence[Path], split: str | None) -> None:
        self.files, self._split = list(files), split
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._plain: list[Path] = []
        self._offsets = array("q")
        self._firsts: list[int] = []
        for file in files:
            self._index(file, request.findings)
        self._renamed: dict[int, int | str] = {}
        self._ours: set[Path] = set()
        self._has_masks = False
        classes = _Classes(strict=request.categories is None)
        if not self._read_headers(classes, set(named), request.findings):
            self._read_through(classes, set(named), request.findings)
        if len({split_in(file.name) for file in files if file not in named} - {None}) > 1:
            request.findings.warn("splits that are read as one dataset", f"{files[0].parent}. {HOW_TO_CHOOSE}")
        self._mapped = _label_map(files) if "" in classes.names.values() else {}
        self._labels = Labels(classes.listed(self._mapped) if request.categories is None else request.categories)
        super().__init__(self._labels.categories, files)

    def __len__(self) -> int:
        return len(self._offsets)

    def annotation(self, index: int) -> Annotation:
        return self._annotation(self._picture(index))

    def __getitem__(self, index: int) -> Sample:
        with self._features(index) as features:
            image = decode_image(features.required("image/encoded", "bytes"), "image/encoded")
            return Sample(**vars(self._annotation(self._read(index, features, *image.shape[:2]))), image=image)

    def _encoded(self, index: int) -> bytes:
        with self._features(index) as features:
            return features.required("image/encoded", "bytes")

    def _outlines(self, index: int) -> Sequence[Any]:
        with self._features(index) as features:
            count = len(features.values(BOX_KEYS[0], "float"))
            return [mask or None for mask in per_object(features, MASK, "bytes", count, default=[])]

    def _has_outlines(self) -> bool:
        return self._has_masks

    def _picture(self, index: int) -> Picture:
        with self._features(index) as features:
            with open_image(features.required("image/encoded", "bytes"), "image/encoded") as image:
                width, height = image.size
            return self._read(index, features, height, width)

    def index_of(self, place: Place) -> int | None:
        """A record's position, if it is in one of this dataset's files."""
        first = self._first_by_file.get(os.path.realpath(place.path))
        return None if first is None else first + place.number

    @cached_property
    def _first_by_file(self) -> dict[str, int]:
        return dict(zip(map(os.path.realpath, self.files), self._firsts))

    def _annotation(self, picture: Picture) -> Annotation:
        return annotation_in(tabulate([picture], self.categories, Findings()), 0)

    def _read(self, index: int, features: Features, height: int, width: int) -> Picture:
        index = range(len(self))[index]
        count = len(features.values(BOX_KEYS[0], "float"))
        fractions = np.stack([per_object(features, key, "float", count) for key in BOX_KEYS], axis=1)
        boxes = [checked_box(box) for box in (fractions[:, [1, 0, 3, 2]] * [width, height, width, height]).tolist()]
        if count and fractions[:, 2:].min() > _FAR_OUTSIDE and self._place(index).path not in self._ours:
            raise DataError(
                f"{BOX_KEYS[3]!r} is {fractions[0, 3]:g}. Boxes must be fractions of the picture, not pixels."
            )
        if not count:
            for key in ("objects/bbox", "image/object/bbox/x_min", "image/object/bbox/x"):
                if key in features.stored:
                    raise DataError(f"its boxes are in {key!r}, where the Model Garden's {BOX_KEYS[1]!r} is expected.")
        labels = [self._labels.find(key, name or self._mapped.get(key)) for key, name in _classes(features)]
        crowd = flags(features, "image/object/is_crowd", count) | flags(features, "image/object/group_of", count)
        difficult = flags(features, "image/object/difficult", count)
        area = per_object(features, "image/object/area", "float", count, default=np.zeros(count))
        objects = list(map(Object, boxes, self.category_ids[labels].tolist(), crowd, difficult, area))
        source_id = features.source_id()
        image_id = self._renamed.get(index, index if source_id is None else source_id)
        return Picture(image_id, features.text("image/filename") or str(image_id), (height, width), objects)

    def _place(self, index: int) -> Place:
        file = bisect_right(self._firsts, index) - 1
        return Place(self.files[file], index - self._firsts[file], self._offsets[index])

    @contextmanager
    def _features(self, index: int) -> Iterator[Features]:
        """A record's features. An error in the block gets the record's place."""
        index = range(len(self))[index]
        place = self._place(index)
        with open(self._plain[bisect_right(self._firsts, index) - 1], "rb") as stream:
            stream.seek(place.offset)
            record = tfrecord.read_record(stream, place)
        try:
            yield Features(record)
        except DataError as error:
            raise type(error)(f"{place}: {error}") from None

    def _index(self, file: Path, findings: Findings) -> None:
        self._firsts.append(len(self._offsets))
        self._plain.append(file)
        try:
            if tfrecord.is_gzipped(file):
                self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="ipu-tfrecords-")
                self._plain[-1] = Path(self._scratch.name, str(len(self._plain)))
                with open(self._plain[-1], "wb") as stream:
                    stream.writelines(tfrecord.frame(record or b"") for _, record in tfrecord.scan(file))
            self._offsets.extend(place.offset for place, _ in tfrecord.scan(self._plain[-1], itertools.repeat(False)))
        except DataError as error:
            findings.error("damaged files", error)
        if len(self._offsets) == self._firsts[-1]:
            findings.warn("files without records", file)

    def _read_headers(self, classes: _Classes, named: set[Path], findings: Findings) -> bool:
        """Read what our own files say in their first record. Return whether they are one whole set."""
        seen: dict[Path, tuple[Path, str]] = {}
        counts, totals, empty = set(), {}, []
        for file, first, end in zip(self.files, self._firsts, [*self._firsts[1:], len(self)]):
            digest, count = "", -1
            with _passing_over_damage():
                if first == end:
                    empty.append(file)
                    continue
                with self._features(first) as features:
                    digest, count = features.text("ipu/set"), features.optional("ipu/records", "int64", -1)
                    if table := _category_table(features):
                        self._ours.add(file)
                        self._has_masks |= MASK in features.stored
                        classes.add(table)
            counts.add(count)
            totals[shard_set(file)] = count
            earlier, its_digest = seen.setdefault(shard_set(file), (file, digest))
            if digest != its_digest and file in self._ours and earlier in self._ours:
                raise DataError(
                    f"{earlier} and {file} are from different sets of shards. Copy or write them all again."
                )
        for file in empty:  # records are dealt out in turn, so only the shards past their number have none
            if file not in named and shard_number(file) < totals.get(shard_set(file), 0) and not file.stat().st_size:
                findings.error("damaged files", f"{file} is empty, but was written with records. Copy it again.")
        return len(seen) == 1 and counts == {len(self)}

    def _read_through(self, classes: _Classes, named: set[Path], findings: Findings) -> None:
        """Find the classes, and the records that share an id."""
        ids: list[int | str] = list(range(len(self)))
        firsts: dict[tuple[int | str, int], Path] = {}
        for index in range(len(self)):
            file, copied_from = self._place(index).path, None
            with _passing_over_damage(), self._features(index) as features:
                self._has_masks |= any(features.values(MASK, "bytes"))
                if (source_id := features.source_id()) is not None:
                    ids[index] = source_id
                    content = google_crc32c.value(features.optional("image/encoded", "bytes", b""))
                    copied_from = firsts.setdefault((source_id, content), file)
                classes.add(_classes(features))
            if copied_from not in (None, file) and shard_set(copied_from) != shard_set(file) and file not in named:
                findings.error(
                    "records that another file has too",
                    f"{copied_from} and {file} both hold the picture with image/source_id {ids[index]}, which would "
                    "count twice. Remove the older file, or name the files to read.",
                )
        self._renamed = {at: key for at, key in enumerate(distinct_ids(ids, itertools.count())) if key != ids[at]}
        for index, key in self._renamed.items():
            findings.warn("records that share an image/source_id, and are renamed", f"{self._place(index)}: {key}")


class _Unusable(DataError):
    """A fault of the whole dataset, and not of one record."""


@contextmanager
def _passing_over_damage() -> Iterator[None]:
    """A damaged record fails alone, when it is read."""
    try:
        yield
    except _Unusable:
        raise
    except DataError:
        pass


class _Classes:
    """The classes that records mention: by id, by name or by both."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self.names: dict[int, str] = {}
        self._without_id: set[str] = set()

    def add(self, classes: Sequence[tuple[int | None, str]]) -> None:
        for key, name in classes:
            if key is None:
                self._without_id.add(name)
            elif self._strict and name and self.names.get(key) not in (None, "", str(key), name) and name != str(key):
                raise _Unusable(f"class {key} is {name!r} here, but {self.names[key]!r} earlier.")
            elif is_nameless(key, self.names.get(key)):
                self.names[key] = name

    def listed(self, mapped: Mapping[int | None, str]) -> dict[int, str]:
        found = {key: self.names[key] or mapped.get(key) or str(key) for key in sorted(self.names)}
        unnumbered = sorted(self._without_id - set(found.values()))
        return {**found, **dict(enumerate(unnumbered, start=max(found, default=0) + 1))}


def _classes(features: Features) -> list[tuple[int | None, str]]:
    """Each object's class id and name. TensorFlow's converters leave out one or the other."""
    count = len(features.values(BOX_KEYS[0], "float"))
    texts = per_object(features, TEXT, "bytes", count, default=[b""] * count) if count else []
    names = [class_name(text.decode(errors="replace")) for text in texts]
    keys = per_object(features, LABEL, "int64", count, default=[None] * count if all(names) else None)
    return [(None if key is None else int(key), name) for key, name in zip(keys, names)]


def _category_table(features: Features) -> list[tuple[int | None, str]]:
    version = features.optional("ipu/version", "int64", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise _Unusable(f"written in format {version}, but this reads {FORMAT_VERSION}. Upgrade ipu-deploy.")
    names = [class_name(name.decode(errors="replace")) for name in features.values("ipu/category/name", "bytes")]
    return list(zip(features.values("ipu/category/id", "int64").tolist(), names))


def _label_map(files: Sequence[Path]) -> dict[int | None, str]:
    """The names in the object detection API's label map, if just one lies beside the records."""
    maps = [path for folder in {file.parent for file in files} for path in folder.glob("*label*map*.pbtxt")]
    if len(maps) != 1:
        return {}
    names: dict[int | None, str] = {}
    text = "\n".join(line for _, line in text_lines(maps[0]) if not line.startswith("#"))
    for item in re.split(r"\bitem\s*:?\s*\{", text)[1:]:
        fields = {key: value for key, _, value in re.findall(r"""\b(\w*name)\s*:\s*(["'])(.*?)\2""", item)}
        if key := re.search(r"\bid\s*:\s*([0-9]{1,18})", item):
            names[int(key[1])] = class_name(fields.get("display_name") or fields.get("name", ""))
    return names
