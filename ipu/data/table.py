"""A dataset's labels as columns. Every format is read into one, and every command and metric works from it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from ipu.data.classes import Labels, numbered
from ipu.data.findings import Findings
from ipu.errors import DataError

FARTHEST = 1e15  # of a coordinate, so that areas fit float32


class Object(NamedTuple):
    box: Sequence[float]  # x1, y1, x2, y2, perhaps dragged backwards
    category: int | str  # an id, or a name in a format that has no ids
    crowd: bool = False
    difficult: bool = False
    area: float = 0  # 0: the box's
    outline: Any = None


class Picture(NamedTuple):
    image_id: int | str
    name: str
    size: tuple[int, int] | None  # the (height, width) that the labels were drawn on, if they say
    objects: Sequence[Object] = ()


@dataclass(frozen=True, eq=False)
class Table:
    """The arrays have a row an object, in the order of the pictures."""

    categories: dict[Any, str]
    pictures: list[Picture]  # without their objects
    owners: np.ndarray  # positions in `pictures`
    labels: np.ndarray  # positions in `categories`
    bbox: np.ndarray  # float64 left, top, width, height: COCO's numbers stay exactly as they were written
    crowd: np.ndarray
    difficult: np.ndarray
    area: np.ndarray
    outlines: Sequence[Any]  # each object's, or none at all

    @cached_property
    def starts(self) -> np.ndarray:
        return np.searchsorted(self.owners, np.arange(len(self.pictures) + 1))

    def rows(self, index: int) -> slice:
        index = range(len(self.pictures))[index]
        return slice(self.starts[index], self.starts[index + 1])

    def corners(self, rows: slice = slice(None)) -> np.ndarray:
        bbox = self.bbox[rows]
        return np.hstack([bbox[:, :2], bbox[:, :2] + bbox[:, 2:]])

    def describe(self, row: int) -> str:
        """An object, for a message."""
        box = ", ".join(f"{value:g}" for value in self.corners(slice(row, row + 1))[0])
        return f"{self.pictures[self.owners[row]].name}: {list(self.categories.values())[self.labels[row]]} at [{box}]"

    def relabelled(self, categories: Mapping[int, str] | None, source: object, *, by_id: bool = True) -> Table:
        """With the labels of another dataset. Without `by_id`, the ids here are our own invention and mean nothing."""
        if categories is None:
            return self
        theirs, own = Labels(categories), list(self.categories.items())
        labels = np.zeros(len(own), np.int32)
        for label in np.unique(self.labels):
            try:
                labels[label] = theirs.find(own[label][0] if by_id else None, own[label][1])
            except DataError as error:
                name = self.pictures[self.owners[np.argmax(self.labels == label)]].name
                raise DataError(f"{source}, picture {name}: {error}") from None
        return replace(self, categories=dict(categories), labels=labels[self.labels])

    def to_coco(self) -> dict[str, Any]:
        images = [
            {"id": image_id, "file_name": name, **dict(zip(("height", "width"), size or ()))}
            for image_id, name, size, _ in self.pictures
        ]
        keys = list(self.categories)
        columns = self.owners, self.labels, self.bbox, self.area, (self.crowd | self.difficult).astype(int)
        objects = [
            dict(id=number, image_id=images[owner]["id"], category_id=keys[label], bbox=bbox, area=area, iscrowd=crowd)
            for number, (owner, label, bbox, area, crowd) in enumerate(zip(*(c.tolist() for c in columns)), start=1)
        ]
        categories = [{"id": key, "name": name} for key, name in self.categories.items()]
        return {"images": images, "annotations": objects, "categories": categories}


def make_table(
    categories: Mapping[Any, str],
    pictures: list[Picture],
    rows: np.ndarray,
    outlines: Sequence[Any],
    findings: Findings,
) -> Table:
    """`rows` is float64 [n, 9]: owner, label, crowd, difficult, area, left, top, width, height."""
    order = np.argsort(rows[:, 0], kind="stable")
    rows = rows[order]
    bbox = rows[:, 5:].copy()
    backwards = np.flatnonzero((bbox[:, 2] < 0) | (bbox[:, 3] < 0))
    bbox[backwards, :2] += np.minimum(bbox[backwards, 2:], 0)
    bbox[backwards, 2:] = abs(bbox[backwards, 2:])
    table = Table(
        dict(categories),
        pictures,
        owners=rows[:, 0].astype(np.int64),
        labels=rows[:, 1].astype(np.int32),
        bbox=bbox,
        crowd=rows[:, 2] != 0,
        difficult=rows[:, 3] != 0,
        area=np.where(rows[:, 4] != 0, abs(rows[:, 4]), bbox[:, 2] * bbox[:, 3]),
        outlines=[outlines[row] for row in order.tolist()] if any(outlines) else [],
    )
    if len(backwards):
        findings.warn("boxes drawn backwards, which are turned round", table.describe(backwards[0]), len(backwards))
    return table


def tabulate(pictures: Sequence[Picture], categories: Mapping[int, str] | None, findings: Findings) -> Table:
    """Stack the objects of pictures. They give ids in `categories`, or if that is None, names."""
    objects = [(owner, item) for owner, picture in enumerate(pictures) for item in picture.objects]
    known = numbered(str(item.category) for _, item in objects) if categories is None else categories
    labels: dict[Any, int] = {key: label for label, key in enumerate(known.values() if categories is None else known)}
    numbers = [(owner, labels[o.category], o.crowd, o.difficult, o.area, *o.box) for owner, o in objects]
    rows = np.array(numbers, np.float64).reshape(-1, 9)
    rows[:, 7:] -= rows[:, 5:7]
    bare = [picture._replace(objects=()) for picture in pictures]
    return make_table(known, bare, rows, [item.outline for _, item in objects], findings)


def checked_box(box: Sequence[float]) -> Sequence[float]:
    if not all(abs(value) < FARTHEST for value in box):
        raise DataError(f"the box {[float(value) for value in box]} has a value that is not a finite number.")
    return box


def labelled_size(height: float, width: float) -> tuple[int, int] | None:
    """Tools write 0 for a size that they do not know."""
    return (round(height), round(width)) if 0 < height < FARTHEST and 0 < width < FARTHEST else None


def flag(value: object, name: str) -> bool:
    text = str(value).strip().lower()
    if text in ("", "0", "0.0", "false", "no", "none", "unspecified"):
        return False
    if text in ("true", "yes") or text.replace(".", "", 1).lstrip("-").isdecimal():
        return text.strip("-0.") != ""
    raise DataError(f"{name} is {text[:80]!r}, where 0 or 1 is expected.")
