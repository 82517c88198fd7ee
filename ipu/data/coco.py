"""COCO JSON.

- A missing or empty `bbox`, or four zeros, becomes the box around the polygons, run lengths or visible keypoints.
- CVAT's `attributes.rotation` is in degrees about the box's centre. A `bbox` of five numbers is an error, since tools
  disagree on the angle.
- An object with `"difficult": 1` counts neither way in AP. `ignore` is not used, as in pycocotools.
- Categories may be missing or nameless. Without a `file_name`, LVIS's `coco_url` is used, or else the id.
- The panoptic task's `segments_info` are read as objects.
- An image or a category may be listed twice if the entries agree.
- An annotation of an unlisted image or category is an error. The metrics leave it out, as pycocotools does.
"""

from __future__ import annotations

import itertools
import json
import os
import reprlib
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence, TypeVar

import numpy as np

from ipu.collector import uncollected
from ipu.data.classes import class_name
from ipu.data.findings import Request
from ipu.data.folders import FolderDataset, Locator
from ipu.data.ids import Ids, normal_id
from ipu.data.outlines import ROTATED, around_rotated, bounds, polygons
from ipu.data.splits import split_in
from ipu.data.table import FARTHEST, Picture, Table, checked_box, flag, labelled_size, make_table
from ipu.errors import DataError

T = TypeVar("T")

STRAYS = "annotations whose picture or category is not listed"
_BATCH = 2048  # annotations converted at once. One that needs a closer look slows only its own batch.
_FAULTS = (KeyError, TypeError, ValueError, OverflowError, AttributeError)


def open_coco(path: Path, request: Request, split: str | None = None) -> FolderDataset:
    table = read_coco(path, request).relabelled(request.categories, path)
    for key in table.categories:
        if isinstance(key, str) or abs(key) >= 2**63:
            raise DataError(f"{path}: the category id {key!r} must be a whole number, of at most 18 digits.")
    spellings = [(picture.name,) for picture in table.pictures]
    locator = Locator(spellings, [request.images]) if request.images else _locator(path, spellings)
    return FolderDataset("COCO", table, [path], locator, split)


def read_coco(source: Any, request: Request, *, drop_strays: bool = False) -> Table:
    """The labels in a file or its parsed content.

    `drop_strays` leaves out objects of pictures and categories that are not listed, as pycocotools does.
    """
    with uncollected():
        return _Reader(*load_json(source, "the annotations"), request, drop_strays).table()


def load_json(source: Any, description: str) -> tuple[Any, str]:
    """The content of a JSON file, or `source` itself if it is no path, and a name for messages."""
    if not isinstance(source, (str, os.PathLike)):
        return source, description
    try:
        return json.loads(Path(source).read_bytes()), str(source)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{source} is not valid JSON: {error}") from None


def bbox_of(item: Mapping[str, Any]) -> Sequence[float]:
    """An annotation's or a detection's left, top, width and height. Without a bbox, its shape gives them."""
    bbox = item.get("bbox")
    if bbox is None or (isinstance(bbox, (list, tuple)) and list(bbox) in ([], [0, 0, 0, 0])):
        if box := bounds(item.get("segmentation") or []) or bounds(_visible(item.get("keypoints") or [])):
            return _sized(box)
        bbox = item["bbox"]
    with suppress(TypeError, ValueError, OverflowError):
        bbox = bbox if isinstance(bbox, (str, Mapping)) else [float(value) for value in bbox]
    if not isinstance(bbox, list) or len(bbox) != 4 or not all(isinstance(value, float) for value in bbox):
        rotated = isinstance(bbox, list) and len(bbox) == 5
        advice = " Tools disagree on what a fifth number, a rotation, means: export polygons." if rotated else ""
        raise DataError(f"its bbox is {reprlib.repr(item['bbox'])}; expected [left, top, width, height].{advice}")
    return checked_box(bbox)


class _Reader:
    def __init__(self, document: Any, name: str, request: Request, drop_strays: bool) -> None:
        self.name, self.request, self.findings, self.drop_strays = name, request, request.findings, drop_strays
        self.sections = _sections(document, name)
        if not self.sections["categories"]:
            used = dict.fromkeys(self._each("annotations", lambda item: normal_id(item["category_id"])))
            self.sections["categories"] = [{"id": key} for key in used]
        named = self._distinct("category", self._each("categories", _category))
        self.categories = dict(sorted(named, key=lambda entry: (isinstance(entry[0], str), entry[0])))
        self.pictures = self._distinct("image", self._each("images", _picture))
        # By the spellings met so far, which `_find` adds to.
        self.owners = {picture.image_id: position for position, picture in enumerate(self.pictures)}
        self.labels = {key: position for position, key in enumerate(self.categories)}
        self.image_ids, self.category_ids = Ids(self.owners), Ids(self.labels)

    def table(self) -> Table:
        items = self.sections["annotations"]
        parts, outlines = [np.empty((0, 9))], []
        for start in range(0, len(items), _BATCH):
            batch = items[start : start + _BATCH]
            try:
                parts.append(self._plain_rows(batch))
            except _FAULTS:
                pairs = self._each("annotations", lambda item: (item, self._row(item)), start, start + _BATCH)
                batch = [item for item, row in pairs if row]
                parts.append(np.array([row for _, row in pairs if row], np.float64).reshape(-1, 9))
            if self.request.outlines:
                shapes = [item.get("segmentation") for item in batch]
                outlines += [shape if shape and shape != [[]] else None for shape in shapes]
        return make_table(self.categories, self.pictures, np.concatenate(parts), outlines, self.findings)

    def _plain_rows(self, items: Sequence[Any]) -> np.ndarray:
        """What `_row` gives, for a whole batch. It raises at anything unusual."""
        boxes = [item["bbox"] for item in items]
        rotated = any(_rotation(item) for item in items if "attributes" in item)
        if rotated or set(map(type, boxes)) != {list} or set(map(len, boxes)) != {4}:
            raise ValueError
        rows = np.empty((len(items), 9))
        rows[:, 0] = [self.owners[item["image_id"]] for item in items]
        rows[:, 1] = [self.labels[item["category_id"]] for item in items]
        for column, key in enumerate(("iscrowd", "difficult", "area"), start=2):
            rows[:, column] = np.fromiter([item.get(key) or 0 for item in items], np.float64)
        rows[:, 5:] = np.fromiter(itertools.chain.from_iterable(boxes), np.float64).reshape(-1, 4)
        if not (abs(rows) < FARTHEST).all() or not rows[:, 5:].any(axis=1).all():
            raise ValueError
        return rows

    def _row(self, item: Mapping[str, Any]) -> tuple[float, ...] | None:
        owner = self._find(item, "image_id", "images", self.owners, self.image_ids)
        label = self._find(item, "category_id", "categories", self.labels, self.category_ids)
        if owner is None or label is None:
            return None
        bbox, area = bbox_of(item), float(item.get("area") or 0)
        if not abs(area) < FARTHEST**2:
            raise DataError(f"its area is {area}, which is not a finite number.")
        if degrees := _rotation(item):
            bbox = _upright(bbox, degrees, item.get("segmentation"))
            self.findings.warn(ROTATED, f"{self.pictures[owner].name}: by {degrees:g} degrees")
        return (owner, label, *(flag(item.get(key), key) for key in ("iscrowd", "difficult")), area, *bbox)

    def _find(self, item: Mapping[str, Any], field: str, section: str, seen: dict[Any, int], ids: Ids) -> int | None:
        position = ids.find(item[field])
        if position is not None:
            seen[item[field]] = position
        elif self.drop_strays:
            self.findings.warn(STRAYS, f"{field} {item[field]}")
        else:
            raise DataError(f"its {field} {item[field]} is not in {section!r}.")
        return position

    def _each(self, section: str, convert: Callable[[Any], T], start: int = 0, stop: int | None = None) -> list[T]:
        converted = []
        for index, item in enumerate(self.sections[section][start:stop], start):
            try:
                converted.append(convert(item))
            except _FAULTS as error:
                cause = f"{error} is missing." if isinstance(error, KeyError) else str(error)
                if not isinstance(item, Mapping):
                    cause = f"it is {reprlib.repr(item)}, where an object is expected."
                self.findings.error(f"{section} that cannot be read", f"{self.name}, {section}[{index}]: {cause}")
        return converted

    def _distinct(self, kind: str, entries: list[Any]) -> list[Any]:
        """Each entry starts with its id. One that is repeated word for word does no harm."""
        found: dict[int | str, Any] = {}
        for entry in entries:
            first = found.setdefault(normal_id(entry[0]), entry)
            if first is entry:
                continue
            if first[1:] == entry[1:]:
                self.findings.warn(f"{kind} entries that repeat, and count once", f"id {entry[0]}")
            else:
                self.findings.error(
                    f"{kind} ids that repeat",
                    f"{self.name}: the {kind} id {entry[0]} occurs twice, for {first[1]!r} and {entry[1]!r}. "
                    "If files were merged, renumber them.",
                )
        return list(found.values())


def _sections(document: Any, name: str) -> dict[str, Sequence[Any]]:
    if not isinstance(document, Mapping) or "images" not in document:
        raise DataError(f"{name}: not COCO annotations, which are an object with a list of 'images'.{_what(document)}")
    sections = {key: document.get(key) or [] for key in ("images", "categories", "annotations")}
    for key, section in sections.items():
        if not isinstance(section, (list, tuple)):
            raise DataError(f"{name}: {key!r} must be a list.")
    if not sections["annotations"]:
        for key in document:
            if str(key).strip().lower() in ("annotation", "annotations") and document[key]:
                raise DataError(f"{name}: its objects are under {key!r}. Rename that to 'annotations'.")
    first = next((item for item in sections["annotations"] if isinstance(item, Mapping)), {})
    if "caption" in first and "bbox" not in first:
        raise DataError(f"{name} holds captions, not objects. Give the instances file.")
    if "segments_info" in first:  # the panoptic task's file
        with suppress(*_FAULTS):
            items = sections["annotations"]
            sections["annotations"] = [
                {**part, "image_id": item["image_id"]} for item in items for part in item["segments_info"]
            ]
    return sections


def _what(document: Any) -> str:
    """Name the other JSON files that labelling tools write."""
    first = document[0] if isinstance(document, list) and document else document
    keys = set(first) if isinstance(first, Mapping) else set()
    for tool, marks in {"Label Studio": {"data", "id"}, "LabelMe": {"shapes"}, "Datumaro": {"items"}}.items():
        if marks <= keys:
            return f" This looks like {tool}'s own format: export it as COCO."
    return " Annotations come first, and detections second." if isinstance(document, (list, tuple)) else ""


def _category(item: Mapping[str, Any]) -> tuple[int | str, str]:
    key = normal_id(item["id"])
    if isinstance(key, str) and key.isdecimal():
        key = int(key)
    return key, class_name("" if item.get("name") is None else str(item["name"])) or str(key)


def _picture(item: Mapping[str, Any]) -> Picture:
    image_id = item["id"] if isinstance(item["id"], str) else normal_id(item["id"])
    # LVIS has only the address.
    name = item.get("file_name") or item.get("filename") or item.get("coco_url") or item.get("path") or image_id
    size = labelled_size(float(item.get("height") or 0), float(item.get("width") or 0))
    return Picture(image_id, str(name).strip(), size)


def _rotation(item: Mapping[str, Any]) -> float:
    """CVAT's, in degrees about the box's centre."""
    attributes = item.get("attributes")
    degrees = attributes.get("rotation") if isinstance(attributes, dict) else 0
    try:
        return float(degrees or 0) % 360
    except (TypeError, ValueError):
        return 0  # a user's own attribute of that name, such as "left"


def _upright(bbox: Sequence[float], degrees: float, outline: Any) -> Sequence[float]:
    """An outline has been turned already, unless it only traces the unturned box."""
    x, y, width, height = bbox
    box = (x, y, x + width, y + height)
    if outline and (drawn := bounds(outline)):
        corners = np.reshape(box, (2, 1, 2))
        if isinstance(outline, Mapping) or (abs(np.vstack(polygons(outline)) - corners).min(axis=0) > 0.01).any():
            return _sized(drawn)
    return _sized(around_rotated(box, degrees))


def _sized(box: Sequence[float]) -> list[float]:
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def _visible(keypoints: Sequence[float]) -> list[list[float]]:
    return [[x, y] for x, y, seen in zip(*[iter(keypoints)] * 3) if seen]


def _locator(path: Path, spellings: Sequence[Sequence[str]]) -> Locator:
    """Where COCO itself, CVAT, Label Studio, FiftyOne and Roboflow put the pictures."""
    here, split = path.absolute().parent, path.stem.rpartition("_")[2]
    roots = [here, here.parent] if here.name.lower() == "annotations" else [here]
    folders = [root / name for root in roots for name in (split, f"images/{split}", "images", "data", "")]

    def holds_any(home: Path) -> bool:
        return home.is_dir() and any(os.path.isfile(f"{home}/{name}") for (name,) in spellings)

    # When val/0.jpg is missing, train/0.jpg must not stand in for it.
    for home in filter(holds_any, (root / name for root in roots for name in (split, f"images/{split}"))):
        return Locator(spellings, folders, [home])
    usual = split_in(path.stem)  # val_labels.json, for valid/
    near = (home for root in roots for pattern in ("*", "images/*") for home in sorted(root.glob(pattern)))
    homes = [home for home in near if split_in(home.name) == usual and holds_any(home)] if usual else []
    return Locator(spellings, folders, homes or None)
