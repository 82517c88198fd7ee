"""COCO box AP. pycocotools does the matching; this module makes real files safe to hand to it."""

from __future__ import annotations

import contextlib
import io
import math
import os
from collections import Counter
from dataclasses import dataclass
from typing import Any, Callable, Iterable, Mapping, Sequence

import numpy as np

from ipu.data.classes import distinct_names
from ipu.data.coco import STRAYS, bbox_of, load_json
from ipu.data.datasets import read_labels
from ipu.data.findings import Findings, Request
from ipu.data.ids import Ids, normal_id
from ipu.data.samples import Dataset
from ipu.data.table import Table
from ipu.errors import DataError
from ipu.files import PathLike

STAT_NAMES = (
    *("ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"),
    *("ar1", "ar10", "ar100", "ar_small", "ar_medium", "ar_large"),
)


@dataclass(frozen=True)
class CocoAP:
    """COCO's figures as fractions. One that has no ground truth behind it is NaN.

    The keys of `stats` are `ap`, `ap50`, `ap75`, `ap_small`, `ap_medium`, `ap_large`, `ar1`, `ar10`, `ar100`,
    `ar_small`, `ar_medium` and `ar_large`.
    """

    stats: dict[str, float]  # the twelve, in pycocotools' order
    per_class: dict[str, float]  # AP by category name
    pr: dict[float, np.ndarray]  # by IoU threshold: [101, 2] (precision, recall), the mean over classes
    unknown_categories: dict[Any, int]  # detections left out, by the category id that the annotations lack
    stray_annotations: int = 0  # left out, as their picture or category is not listed

    @property
    def ap(self) -> float:
        return self.stats["ap"]

    @property
    def ap50(self) -> float:
        return self.stats["ap50"]


def coco_ap(
    annotations: PathLike | Mapping[str, Any] | Dataset,
    detections: PathLike | Sequence[Mapping[str, Any]],
    *,
    image_ids: Iterable[int | str] | None = None,
) -> CocoAP:
    """Score COCO results against annotations, each a JSON file or its parsed content.

    `annotations` may also be a Dataset, or anything that `ipu.data.open_dataset` opens.

    `image_ids` limits the evaluation to those images. Otherwise every annotated image counts, with or without
    detections. The inputs are not modified.

    Boxes are scored by pycocotools, and a detection on an unknown image is an error. Annotations may lack `info`,
    `area` and `iscrowd`, and may have id 0, repeated ids or negative sizes, all of which pycocotools alone refuses or
    miscounts. They are read as a dataset's are, so AP also differs from pycocotools' where a box is rotated, or is
    marked `difficult` and counts as a crowd.
    """
    findings = Findings()
    table, results = read_labels(annotations, Request(findings=findings)), read_results(detections)
    images, categories = Ids(picture.image_id for picture in table.pictures), Ids(table.categories)
    asked = [] if image_ids is None else list(image_ids)
    owners = {key: images.find(key) for key in {*asked, *(result["image_id"] for result in results)}}
    if strangers := [key for key, owner in owners.items() if owner is None]:
        name = annotations if isinstance(annotations, (str, os.PathLike)) else "the annotations"
        theirs = f", whose ids look like {table.pictures[0].image_id!r}" if table.pictures else ""
        raise DataError(
            f"{len(strangers)} image ids, such as {min(strangers, key=str)!r}, are not in {name}{theirs}. "
            f"Check that the detections were made on this split, with its image ids.{shared_id_advice(table)}"
        )
    labels = {key: categories.find(key) for key in {result["category_id"] for result in results}}
    unknown = Counter(result["category_id"] for result in results if labels[result["category_id"]] is None)
    found = [{**row, "image_id": owners[row["image_id"]], "category_id": labels[row["category_id"]]} for row in results]
    chosen = range(len(table.pictures)) if image_ids is None else {owners[key] or 0 for key in asked}
    strays = sum(finding.count for finding in findings.listed() if finding.what == STRAYS)
    return CocoAP(*_evaluate(table, found, chosen), dict(unknown), strays)


def shared_id_advice(table: Table) -> str:
    renamed = any(str(picture.image_id).endswith(f"#{at}") for at, picture in enumerate(table.pictures))
    return " Records that share an image/source_id are called ID#POSITION." if renamed else ""


def read_results(detections: PathLike | Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Checked copies of COCO results, each with image_id, category_id, bbox, area and score."""
    results, name = load_json(detections, "the detections")
    return _each(results, f"{name}, detection", _result)


def _each(entries: Any, where: str, parse: Callable[[Any], Any]) -> list[Any]:
    if not isinstance(entries, (list, tuple)):
        raise DataError(f"{where}s: expected a list, and found a {type(entries).__name__}")
    parsed = []
    for index, entry in enumerate(entries):
        try:
            parsed.append(parse(entry))
        except KeyError as error:
            raise DataError(f"{where} {index} has no {error}") from error
        except (TypeError, ValueError, OverflowError, AttributeError) as error:
            raise DataError(f"{where} {index}: {error}") from error
    return parsed


def _finite(value: Any, field: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{field} holds {value!r}; expected a finite number")
    return number


def _result(entry: Mapping[str, Any]) -> dict[str, Any]:
    bbox = list(bbox_of(entry))
    ids = {key: normal_id(entry[key]) for key in ("image_id", "category_id")}
    return {**ids, "bbox": bbox, "area": bbox[2] * bbox[3], "score": _finite(entry["score"], "score")}


def _evaluate(
    table: Table, results: list[dict[str, Any]], chosen: Iterable[int]
) -> tuple[dict[str, float], dict[str, float], dict[float, np.ndarray]]:
    """`results` and `chosen` give positions in the table, not ids."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    # pycocotools cannot sort a mix of numbers and text, takes annotation id 0 for "unmatched", and drops
    # annotations that share an id. So everything is numbered afresh, in the order that it would choose.
    images = _numbered({at: table.pictures[at].image_id for at in chosen})
    categories = _numbered(dict(enumerate(table.categories)))
    columns = table.owners, table.labels, table.bbox, table.area, table.crowd | table.difficult
    truths = [
        dict(image_id=owner, category_id=label, bbox=bbox, area=area, iscrowd=int(crowd))
        for owner, label, bbox, area, crowd in zip(*(column.tolist() for column in columns))
    ]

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
    names = distinct_names(table.categories)
    per_class = {
        names[label]: float(precision[..., number].mean()) if present[number] else math.nan
        for label, number in categories.items()
    }
    pr = {
        round(float(iou), 2): np.stack([curves[:, present].mean(axis=1), evaluation.params.recThrs], axis=1)
        for iou, curves in zip(evaluation.params.iouThrs, precision)
        if present.any()
    }
    return stats, per_class, pr


def _numbered(ids: Mapping[int, Any]) -> dict[int, int]:
    """Each position's rank by its id."""
    keys = {at: int(key) if str(key).isdecimal() and len(str(key)) < 100 else key for at, key in ids.items()}
    return {at: n for n, at in enumerate(sorted(keys, key=lambda at: (isinstance(keys[at], str), keys[at], at)))}
