"""COCO box AP. pycocotools does the matching; this module makes real files safe to hand to it."""

from __future__ import annotations

import contextlib
import io
import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, Sequence

import numpy as np

from ipu.errors import DataError
from ipu.files import PathLike

STAT_NAMES = (
    *("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"),
    *("ar1", "ar10", "ar100", "ar_small", "ar_medium", "ar_large"),
)


@dataclass(frozen=True)
class CocoAP:
    """COCO's figures as fractions. One that has no ground truth behind it is NaN."""

    stats: dict[str, float]  # the twelve, in pycocotools' order
    per_class: dict[str, float]  # AP by category name
    pr: dict[float, np.ndarray]  # by IoU threshold: [101, 2] (precision, recall), the mean over classes
    unknown_categories: dict[Any, int]  # detections left out, by the category id that the annotations lack

    @property
    def ap(self) -> float:
        return self.stats["ap"]

    @property
    def ap50(self) -> float:
        return self.stats["ap50"]


def coco_ap(
    annotations: PathLike | Mapping[str, Any],
    detections: PathLike | Sequence[Mapping[str, Any]],
    *,
    image_ids: Iterable[int | str] | None = None,
) -> CocoAP:
    """Score COCO results against COCO annotations, each a JSON file or its parsed content.

    `image_ids` limits the evaluation to those images. Otherwise every annotated image counts, with or without
    detections. The inputs are not modified.
    """
    dataset, dataset_name = load_json(annotations, "the annotations")
    if not isinstance(dataset, Mapping) or not {"images", "categories"} <= dataset.keys():
        raise DataError(
            f'{dataset_name}: expected COCO annotations, an object with "images" and "categories". '
            "Annotations come first, and detections second."
        )
    images = set(_each(dataset["images"], f"{dataset_name}, image", lambda image: normal_id(image["id"])))
    names = dict(_each(dataset["categories"], f"{dataset_name}, category", _category))
    truths = _each(dataset.get("annotations") or [], f"{dataset_name}, annotation", _truth)
    results = read_results(detections)
    chosen = images if image_ids is None else {normal_id(image) for image in image_ids}
    strangers = (chosen | {result["image_id"] for result in results}) - images
    if strangers:
        raise DataError(
            f"{len(strangers)} image ids, such as {min(strangers, key=str)!r}, are not in {dataset_name}. "
            "Check that the detections were made on this split, with its image ids."
        )
    unknown: dict[Any, int] = {}
    for result in results:
        if result["category_id"] not in names:
            unknown[result["category_id"]] = unknown.get(result["category_id"], 0) + 1
    return CocoAP(*_evaluate(truths, results, chosen, names), unknown)


def read_results(detections: PathLike | Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Checked copies of COCO results, each with image_id, category_id, bbox, area and score."""
    results, name = load_json(detections, "the detections")
    return _each(results, f"{name}, detection", _result)


def load_json(source: Any, description: str) -> tuple[Any, str]:
    """The content of a JSON file, or `source` itself if it is no path, and a name for messages."""
    if not isinstance(source, (str, os.PathLike)):
        return source, description
    try:
        return json.loads(Path(source).read_bytes()), str(source)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{source} is not valid JSON: {error}") from error


def _each(entries: Any, where: str, parse: Callable[[Any], Any]) -> list[Any]:
    if not isinstance(entries, (list, tuple)):
        raise DataError(f"{where}s: expected a list, and found a {type(entries).__name__}")
    parsed = []
    for index, entry in enumerate(entries):
        try:
            parsed.append(parse(entry))
        except KeyError as error:
            raise DataError(f"{where} {index} has no {error}") from error
        except (TypeError, ValueError, OverflowError) as error:
            raise DataError(f"{where} {index}: {error}") from error
    return parsed


def normal_id(value: Any) -> int | str:
    """Tools write one id as 7, 7.0 or "7"."""
    if isinstance(value, str):
        return int(value) if value.isdecimal() else value
    if int(value) != value:
        raise ValueError(f"{value!r} is not an id")
    return int(value)


def _finite(value: Any, field: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{field} holds {value!r}; expected a finite number")
    return number


def _category(entry: Mapping[str, Any]) -> tuple[int | str, str]:
    return normal_id(entry["id"]), str(entry.get("name", entry["id"]))


def _box(entry: Mapping[str, Any]) -> dict[str, Any]:
    bbox = [_finite(value, "bbox") for value in entry["bbox"]]
    if len(bbox) != 4:
        raise ValueError(f"bbox is {bbox}; expected [left, top, width, height]")
    ids = {key: normal_id(entry[key]) for key in ("image_id", "category_id")}
    return {**ids, "bbox": bbox, "area": bbox[2] * bbox[3]}


def _truth(entry: Mapping[str, Any]) -> dict[str, Any]:
    box = _box(entry)
    x, y, width, height = box["bbox"]
    # A box dragged backwards in a labelling tool has a negative size, and pycocotools would never match it.
    bbox = [min(x, x + width), min(y, y + height), abs(width), abs(height)]
    area = abs(_finite(entry.get("area") or box["area"], "area"))
    return {**box, "bbox": bbox, "area": area, "iscrowd": int(entry.get("iscrowd") or 0)}


def _result(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {**_box(entry), "score": _finite(entry["score"], "score")}


def _evaluate(
    truths: list[dict[str, Any]], results: list[dict[str, Any]], chosen: set[Any], names: dict[Any, str]
) -> tuple[dict[str, float], dict[str, float], dict[float, np.ndarray]]:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    # pycocotools cannot sort a mix of numbers and text, takes annotation id 0 for "unmatched", and drops
    # annotations that share an id. So everything is numbered afresh, in the order that it would choose.
    images, categories = _numbered(chosen), _numbered(names)

    def index(boxes: list[dict[str, Any]]) -> COCO:
        coco = COCO()
        coco.dataset = {
            "images": [{"id": number} for number in images.values()],
            "categories": [{"id": number} for number in categories.values()],
            "annotations": [
                dict(box, id=n, image_id=images[box["image_id"]], category_id=categories[box["category_id"]])
                for n, box in enumerate(boxes, start=1)
                if box["image_id"] in images and box["category_id"] in categories
            ],
        }
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(index(truths), index(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()

    stats = {name: float(x) if x >= 0 else math.nan for name, x in zip(STAT_NAMES, evaluation.stats)}
    precision = evaluation.eval["precision"][..., 0, -1]  # [IoU, recall, class], at any size and 100 boxes
    present = precision[0, 0] >= 0
    labels = list(names.values())
    per_class = {
        names[key] if labels.count(names[key]) == 1 else f"{names[key]} ({key})": (
            float(precision[..., number].mean()) if present[number] else math.nan
        )
        for key, number in categories.items()
    }
    pr = {
        round(float(iou), 2): np.stack([curves[:, present].mean(axis=1), evaluation.params.recThrs], axis=1)
        for iou, curves in zip(evaluation.params.iouThrs, precision)
        if present.any()
    }
    return stats, per_class, pr


def _numbered(ids: Iterable[Any]) -> dict[Any, int]:
    return {key: n for n, key in enumerate(sorted(ids, key=lambda key: (isinstance(key, str), key)))}
