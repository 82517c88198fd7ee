"""Pascal VOC AP, by the rules of VOC's development kit."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from ipu.data.classes import distinct_names
from ipu.data.datasets import read_labels
from ipu.data.findings import Request
from ipu.data.ids import Ids
from ipu.data.kitti_text import finite_numbers, word_lines
from ipu.data.paths import without_suffix
from ipu.data.samples import Dataset
from ipu.data.table import Table
from ipu.errors import DataError
from ipu.files import PathLike
from ipu.metrics.arrays import envelope, iou_limit, ratio, run_starts
from ipu.metrics.coco import read_results, shared_id_advice
from ipu.metrics.overlap import aligned_pairs


class VocCurve(NamedTuple):
    """One class. AP is a fraction, and NaN without an object to find."""

    ap: float  # the area under the curve, as from VOC 2010 on
    ap11: float  # the mean over 11 recall points, as in VOC 2007
    pr: np.ndarray  # (precision, recall) after each detection that counts
    objects: int


@dataclass(frozen=True)
class VocAP:
    """The means cover the classes that have objects."""

    ap: float
    ap11: float
    per_class: dict[str, VocCurve]
    left_out: list[str]  # result files or category ids that name no class of the annotations


class _Detection(NamedTuple):
    where: str
    image_id: Any
    label: int
    score: float
    box: Sequence[float]  # (x1, y1, x2, y2) between pixels' outer edges, as in a Dataset


def voc_ap(
    annotations: PathLike | Dataset,
    detections: PathLike | Sequence[Mapping[str, Any]],
    *,
    iou_threshold: float = 0.5,
) -> VocAP:
    """Score detections against a dataset, or anything that `ipu.data.open_dataset` opens.

    `detections` is a folder with one of the kit's result files for each class (comp4_det_test_car.txt or
    car.txt), one such file, or COCO results. Difficult objects and crowds count neither way.

    A line of a result file is `image_id score xmin ymin xmax ymax`, with pixels counted from 1 and both ends included.
    COCO results use the dataset's category ids, which for XML files number the class names alphabetically from 1.

    A detection claims the object of its class that it overlaps most, if the IoU reaches the threshold. Later claims on
    that object are false positives. Detectron2's `voc_eval` differs only on ties: it needs an IoU above the threshold,
    and its recall levels 0.3, 0.6 and 0.7 are a rounding error too high. Its 11-point mean can therefore be lower for a
    class whose number of objects is a multiple of 5.
    """
    threshold = iou_limit("voc_ap: iou_threshold", iou_threshold)
    truth = read_labels(annotations, Request())
    if not truth.pictures:
        raise DataError(f"{annotations}: the dataset has no images.")
    left_out: list[str] = []
    if isinstance(detections, (str, os.PathLike)) and Path(detections).suffix.lower() != ".json":
        found = _from_text(Path(detections), list(truth.categories.values()), left_out)
    else:
        found = _from_coco(read_results(detections), list(truth.categories), left_out)
    table = _table(found, truth)
    if left_out and not len(table):
        raise DataError(f"{left_out[0]} names none of the classes: {', '.join(truth.categories.values())}")

    classes = len(truth.categories)
    table = table[np.argsort(-table["score"], kind="stable")]
    hit, counted, objects = _match(truth, table, classes, threshold)
    per_class = {
        name: _curve(hit[counted & (table["label"] == label)], int(objects[label]))
        for label, name in enumerate(distinct_names(truth.categories))
    }
    figures = [curve[:2] for curve in per_class.values() if curve.objects] or [(math.nan, math.nan)]
    ap, ap11 = np.mean(figures, axis=0).tolist()
    return VocAP(ap, ap11, per_class, left_out)


def _match(
    truth: Table, table: np.ndarray, classes: int, threshold: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which of the sorted detections hit, which count at all, and each class's number of objects."""
    boxes, labels, image, ignored = truth.corners(), truth.labels, truth.owners, truth.difficult | truth.crowd
    pairs = aligned_pairs(boxes, image * classes + labels, table["box"], table["image"] * classes + table["label"])
    # A detection claims only the object that it overlaps most, even if a better detection has it already.
    pairs = pairs.take(np.lexsort((pairs.truth, -pairs.iou, pairs.prediction)))
    claims = pairs.take(run_starts(pairs.prediction) & (pairs.iou >= threshold))
    hit, counted = np.zeros(len(table), bool), np.ones(len(table), bool)
    hit[claims.prediction[np.unique(claims.truth, return_index=True)[1]]] = True
    counted[claims.prediction[ignored[claims.truth]]] = False
    return hit, counted, np.bincount(labels[~ignored], minlength=classes)


def _curve(hit: np.ndarray, objects: int) -> VocCurve:
    hits = np.cumsum(hit)
    precision = hits / np.arange(1, len(hits) + 1)
    pr = np.stack([precision, ratio(hits, np.array(objects))], axis=1)
    if not objects:
        return VocCurve(math.nan, math.nan, pr, 0)
    best = np.append(envelope(precision), 0)
    # In whole numbers, so that a recall of exactly 0.3 reaches the level 0.3.
    eleven = best[np.searchsorted(hits * 10, np.arange(11) * objects)]
    return VocCurve(float(best[:-1][hit].sum() / objects), float(eleven.mean()), pr, objects)


def _table(found: Iterator[_Detection], truth: Table) -> np.ndarray:
    images = Ids(picture.image_id for picture in truth.pictures)
    rows = []
    for where, image_id, label, score, box in found:
        try:
            image = images.find(image_id)
            image = images.find(without_suffix(str(image_id))) if image is None else image
        except DataError as error:
            raise DataError(f"{where}: {error}") from None
        if image is None:
            raise DataError(
                f"{where}: the annotations have no image {image_id!r}; their ids look like "
                f"{truth.pictures[0].image_id!r}. Check that the detections were made on this split."
                + shared_id_advice(truth)
            )
        rows.append((image, label, score, box))
    return np.array(rows, [("image", "i8"), ("label", "i8"), ("score", "f8"), ("box", "f8", 4)])


def _from_coco(results: list[dict[str, Any]], category_ids: list[int], left_out: list[str]) -> Iterator[_Detection]:
    ids, used = Ids(category_ids), {result["category_id"] for result in results}
    labels = {key: label for key in used if (label := ids.find(key)) is not None}
    unknown = used - set(labels)
    left_out += sorted(f"category id {key}" for key in unknown)
    for index, result in enumerate(results):
        if result["category_id"] in labels:
            (x, y, width, height), label = result["bbox"], labels[result["category_id"]]
            yield _Detection(
                f"detection {index}", result["image_id"], label, result["score"], (x, y, x + width, y + height)
            )


def _from_text(path: Path, names: list[str], left_out: list[str]) -> Iterator[_Detection]:
    files = sorted(path.glob("[!.]*.[tT][xX][tT]")) if path.is_dir() else [path]
    if not files:
        raise DataError(f"{path} holds no .txt files; expected one for each class, such as comp4_det_test_car.txt")
    seen: dict[int, Path] = {}
    for file in files:
        label = _label_of(file, names)
        if label is None:
            left_out.append(str(file))
            continue
        if seen.setdefault(label, file) != file:
            raise DataError(f"{seen[label]} and {file} both hold results for {names[label]!r}; keep one")
        for where, words in word_lines(file):
            if len(words) < 6:
                raise DataError(
                    f"{where}: expected an image id, a score, xmin, ymin, xmax and ymax, with spaces between"
                )
            score, x1, y1, x2, y2 = finite_numbers(words[-5:], where)
            # VOC counts pixels from 1, and includes both ends.
            yield _Detection(where, " ".join(words[:-5]), label, score, (x1 - 1, y1 - 1, x2, y2))


def _label_of(file: Path, names: list[str]) -> int | None:
    """The class whose name ends the file's. The longest wins, so that hot_dog.txt is not taken for dog."""

    def plain(name: str) -> str:
        return "_" + name.lower().replace(" ", "_")

    fits = [name for name in names if plain(file.stem).endswith(plain(name))]
    # Of namesakes, the later: Roboflow lists an empty parent class first.
    best = max(fits, key=lambda name: (len(name), file.stem.endswith(name)), default=None)
    return None if best is None else len(names) - 1 - names[::-1].index(best)
