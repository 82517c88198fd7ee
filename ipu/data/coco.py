"""COCO JSON."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, Callable, Mapping, TypeVar

import numpy as np

from ipu.data.folders import Entry, FolderDataset, labelled_size
from ipu.data.samples import Labels, Object, class_name, make_annotation
from ipu.errors import DataError

T = TypeVar("T")


def open_coco(path: Path, images: Path | None, categories: Mapping[int, str] | None) -> FolderDataset:
    document = _load(path)

    def read(section: str, convert: Callable[[Any], T]) -> list[T]:
        return [_convert(convert, item, path, f"{section}[{i}]") for i, item in enumerate(document[section])]

    names = _unique(
        read("categories", lambda item: (int(item["id"]), class_name(str(item["name"] or item["id"])))),
        "category",
        path,
    )
    pictures = _unique(read("images", lambda item: (str(item["id"]), item)), "image", path)
    labels = Labels(dict(sorted(names.items())) if categories is None else categories)
    objects: dict[str, list[Object]] = {key: [] for key in pictures}

    def add_object(item: Any) -> None:
        key, owner = int(item["category_id"]), str(item["image_id"])
        if owner not in objects:
            raise DataError(f"its image_id {owner} is not in 'images'.")
        if key not in names:
            raise DataError(f"its category_id {key} is not in 'categories'.")
        objects[owner].append(_object(item, labels.find(key, names[key])))

    def entry(item: Any) -> Entry:
        annotation = make_annotation(item["id"], str(item["file_name"]), objects[str(item["id"])])
        size = labelled_size(float(item.get("height") or 0), float(item.get("width") or 0))
        return Entry(annotation, size, [annotation.name])

    read("annotations", add_object)
    return FolderDataset(read("images", entry), labels.categories, [path], [images] if images else _folders(path))


def _load(path: Path) -> dict[str, list[Any]]:
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(document, dict) or "images" not in document:
        raise DataError(f"{path}: not COCO annotations, which are an object with a list of 'images'.")
    sections = {key: document.get(key) or [] for key in ("images", "categories", "annotations")}
    for key, section in sections.items():
        if not isinstance(section, list):
            raise DataError(f"{path}: {key!r} must be a list.")
    return sections


def _convert(convert: Callable[[Any], T], item: Any, path: Path, where: str) -> T:
    try:
        return convert(item)
    except KeyError as error:
        raise DataError(f"{path}, {where}: {error} is missing.") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"{path}, {where}: {error}") from None


def _unique(pairs: list[tuple[Any, T]], kind: str, path: Path) -> dict[Any, T]:
    found: dict[Any, T] = {}
    for key, value in pairs:
        if key in found:
            raise DataError(f"{path}: the {kind} id {key} occurs twice. If files were merged, renumber them.")
        found[key] = value
    return found


def _object(item: Any, label: int) -> Object:
    crowd, difficult = (bool(int(item.get(key) or 0)) for key in ("iscrowd", "difficult"))
    return Object(_box(item), label, crowd, difficult, area=abs(float(item.get("area") or 0)))


def _box(item: Any) -> list[float]:
    if not item.get("bbox") and isinstance(polygons := item.get("segmentation"), list) and polygons:
        points = np.hstack(polygons).astype(float).reshape(-1, 2)
        return [*points.min(axis=0), *points.max(axis=0)]
    if not isinstance(item["bbox"], list) or len(item["bbox"]) != 4:
        raise DataError(f"its bbox is {item['bbox']!r}, where [x, y, width, height] is expected.")
    x, y, width, height = map(float, item["bbox"])
    if not math.isfinite(x + y + width + height):
        raise DataError(f"its bbox {item['bbox']} has a value that is not a finite number.")
    return [x, y, x + width, y + height]


def _folders(path: Path) -> list[Path]:
    """Where COCO itself, CVAT, Label Studio, FiftyOne and Roboflow put the pictures."""
    here, split = path.absolute().parent, path.stem.rpartition("_")[2]
    roots = [here, here.parent] if here.name.lower() == "annotations" else [here]
    return [root / name for root in roots for name in (split, f"images/{split}", "images", "data", "")]
