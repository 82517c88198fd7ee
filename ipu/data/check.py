"""What a dataset holds, and everything suspect in it."""

from __future__ import annotations

import os
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Callable, Iterable, Sequence

import numpy as np

from ipu.collector import uncollected
from ipu.data import kitti_dataset
from ipu.data.classes import distinct_names, is_nameless, loose_name
from ipu.data.datasets import read_dataset, splits_of
from ipu.data.findings import Finding, Findings, Request
from ipu.data.folders import FolderDataset
from ipu.data.outlines import check_outline
from ipu.data.parallel import parallel_map
from ipu.data.photos import is_photo
from ipu.data.samples import Dataset
from ipu.data.table import Table
from ipu.errors import DataError

DECODED_WHOLE, DECODED_ONE_IN = 1000, 500  # pictures: a set up to the first size is decoded whole
_SLACK = 1.01  # pixels. Tools that count from 0 in VOC's format are off by one, and others round.
_SHOWN = 5

Progress = Callable[[Iterable[Any], int], Iterable[Any]]


@dataclass
class Report:
    """The counts cover all the splits that were checked."""

    format: str = ""
    images: int = 0
    objects: int = 0
    crowds: int = 0
    difficult: int = 0
    images_without_objects: int = 0
    most_objects: int = 0
    images_decoded: int = 0
    classes: Counter[str] = field(default_factory=Counter)
    splits: dict[str, dict[str, int]] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


def check_dataset(
    path: Path,
    *,
    images: Path | None = None,
    split: str | None = None,
    decode_all: bool = False,
    progress: Progress = lambda items, total: items,
) -> Report:
    """Read a dataset as a run would, but go on past each fault. Without `split`, every split is read."""
    with nullcontext() if decode_all else uncollected():
        return _check(
            path, Request(images, split=split, outlines=True, findings=Findings(tolerant=True)), decode_all, progress
        )


def _check(path: Path, request: Request, decode_all: bool, progress: Progress) -> Report:
    report, findings = Report(), request.findings
    owners: dict[str, str] = {}
    categories: dict[Any, str] = {}
    try:
        parts: Sequence[str | None] = [request.split] if request.split or request.images else splits_of(path) or [None]
    except DataError as error:
        findings.error("datasets that cannot be opened", error)
        parts = []
    for part in parts:
        try:
            dataset = read_dataset(path, replace(request, split=part))
        except DataError as error:
            findings.error("datasets that cannot be opened", error)
            continue
        table = dataset._tabulate(findings)
        _count(report, dataset, table)
        categories.update(table.categories)
        sampled = range(0, len(dataset), 1 if decode_all or len(dataset) <= DECODED_WHOLE else DECODED_ONE_IN)
        present = _check_files(dataset, sampled, owners, findings)
        chosen = [index for index in sampled if present[index] and table.pictures[index].name]
        sizes = _decode(dataset, chosen, findings, progress)
        report.images_decoded += len(chosen)
        _check_boxes(table, sizes, findings)
    _check_classes(categories, report.classes, findings)
    report.findings = findings.listed()
    return report


def _count(report: Report, dataset: Dataset, table: Table) -> None:
    counts = np.diff(table.starts)
    report.format = dataset._format
    report.images += len(counts)
    report.objects += len(table.labels)
    report.crowds += int(table.crowd.sum())
    report.difficult += int(table.difficult.sum())
    report.images_without_objects += int((counts == 0).sum())
    report.most_objects = max(report.most_objects, int(counts.max()))
    by_class = np.bincount(table.labels, minlength=len(table.categories)).tolist()
    report.classes.update(dict(zip(distinct_names(table.categories), by_class)))
    if dataset._split:
        report.splits[dataset._split] = {"images": len(counts), "objects": len(table.labels)}


def _check_files(dataset: Dataset, sampled: range, owners: dict[str, str], findings: Findings) -> list[bool]:
    """Whether each picture has a file. `owners` has the split of every file met so far."""
    if not isinstance(dataset, FolderDataset):
        return [True] * len(dataset)
    locator, split = dataset._locator, dataset._split or ""
    present = [len(paths) == 1 for paths in locator.matches]
    has_scans = dataset._format == kitti_dataset.FORMAT and kitti_dataset.check_lidar(dataset, sampled, findings)
    if has_scans and not any(locator.matches):
        findings.warn("datasets with scans and no pictures", dataset.files[0])
        return present
    for what, wanted in {"pictures that are missing": 0, "pictures that could be several files": 2}.items():
        failed = [index for index, paths in enumerate(locator.matches) if min(len(paths), 2) == wanted]
        _add(findings.error, what, failed, locator.failure)
    files = [paths[0] for paths in locator.matches if len(paths) == 1]
    used = set(files)
    if len(used) < len(files):
        repeated = [file for file, count in Counter(files).items() if count > 1]
        _add(findings.warn, "pictures that are listed more than once", repeated, str)
    shared = sorted(used & owners.keys())
    _add(findings.warn, "pictures that are in two splits", shared, lambda file: f"{file}: {owners[file]} and {split}")
    if split:
        owners.update(dict.fromkeys(used, split))
    elif dataset.files[0].suffix.lower() not in (".txt", ".xml"):  # those choose some pictures on purpose
        folders = {file.rpartition("/")[0] for file in used}
        beside = {f"{folder}/{name}" for folder in folders for name in os.listdir(folder or "/") if name[0] != "."}
        _add(findings.warn, "pictures that the labels do not list", sorted(filter(is_photo, beside - used)), str)
    return present


def _decode(dataset: Dataset, chosen: list[int], findings: Findings, progress: Progress) -> dict[int, Any]:
    """Read samples as training and to-tfrecord do, and give their pictures' sizes."""

    def read(index: int) -> tuple[Any, list[Any]]:
        try:
            sample, faults = dataset[index], []
            outlines = dataset._outlines(index)
        except (DataError, OSError) as error:
            return None, [error]
        for box, outline in zip(sample.boxes.tolist(), outlines):
            try:
                if outline is not None:
                    check_outline(outline, box, sample.image.shape[:2])
            except DataError as error:
                faults.append(f"{sample.name}: {error}")
        return sample.image.shape[:2], faults

    sizes = {}
    for (size, faults), index in zip(progress(parallel_map(read, chosen), len(chosen)), chosen):
        if size is None:
            findings.error("pictures that cannot be used", faults[0])
        else:
            sizes[index] = size
            _add(findings.warn, "outlines from which no mask can be drawn", faults, str)
    return sizes


def _check_boxes(table: Table, decoded: dict[int, Any], findings: Findings) -> None:
    if not len(table.labels):
        findings.warn("datasets without any object", f"{table.pictures[0].name} and the other pictures have none")
        return
    sizes = np.array([p.size or decoded.get(at, (np.inf, np.inf)) for at, p in enumerate(table.pictures)])
    height, width = (side[table.owners] for side in sizes.T)
    left, top, across, down = np.ascontiguousarray(table.bbox.T)
    right, bottom = left + across, top + down
    empty = (across == 0) | (down == 0)
    outside = ~empty & ((left >= width) | (top >= height) | (right <= 0) | (bottom <= 0))
    over = ~outside & ((np.minimum(left, top) < -_SLACK) | (right > width + _SLACK) | (bottom > height + _SLACK))
    suspects = {
        "boxes without an area": empty,
        "boxes wholly outside their picture": outside,
        "boxes that reach outside their picture": over,
        "boxes within the first pixel, as fractions of the picture would be": ~empty
        & ~outside
        & (np.maximum(right, bottom) <= 1),
        "objects whose area is over twice their box's": table.area > 2 * (across + 1) * (down + 1),
        "boxes that repeat another of their class": _repeats(table),
    }
    for what, rows in suspects.items():
        _add(findings.warn, what, np.flatnonzero(rows), table.describe)
    as_corners = (left < across) & (across <= width + _SLACK) & (top < down) & (down <= height + _SLACK)
    if 4 * over.sum() > len(over) and as_corners.all():
        findings.warn(
            "datasets whose boxes may be x1, y1, x2, y2, not a corner and a size", table.describe(over.argmax())
        )


def _repeats(table: Table) -> np.ndarray:
    """Sorting one number a row finds the few rows that are worth comparing in full."""
    rows = np.column_stack([table.owners, table.labels, table.bbox])
    keys = sum(column * weight for column, weight in zip(rows.T, np.sqrt([1e9 + 7, 1009, 2, 3, 5, 7])))
    ordered = np.sort(keys)
    alike = np.flatnonzero(np.isin(keys, ordered[1:][ordered[1:] == ordered[:-1]]))
    repeats = np.zeros(len(rows), bool)
    if len(alike):
        repeats[alike] = True
        repeats[alike[np.unique(rows[alike], axis=0, return_index=True)[1]]] = False
    return repeats


def _check_classes(categories: dict[Any, str], counts: Counter[str], findings: Findings) -> None:
    nameless = [key for key, name in categories.items() if is_nameless(key, name)]
    _add(findings.warn, "classes without a name, which are matched by id", nameless, lambda key: f"id {key}")
    _add(findings.warn, "classes without objects", [name for name, count in counts.items() if not count], str)
    alike: dict[str, list[str]] = {}
    for key, name in categories.items():
        alike.setdefault(loose_name(name), []).append(f"{name!r} (id {key})")
    twins = [names for names in alike.values() if len(names) > 1]
    _add(findings.warn, "classes whose names differ only in spelling", twins, " and ".join)


def _add(add: Callable[[str, object, int], None], what: str, items: Any, describe: Callable[[Any], str]) -> None:
    """Count all of `items`, and describe only those that will be shown."""
    for number, item in enumerate(items[:_SHOWN]):
        add(what, describe(item), 1 if number else max(1, len(items) - _SHOWN + 1))
