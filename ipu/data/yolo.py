"""YOLO's text format: a file for each picture, with a line for each object, in fractions of the picture's size.

Category ids are the class numbers, from 0, and there may be 100,000. After its class, a line has:

- 4 numbers: the centre's x and y, the width and the height;
- 5 numbers: the same and an unused score. One outside 0 to 1 is an error, since it may be a track or an angle;
- 6, 8 or more: a polygon, or the corners of a rotated box;
- as many as `kpt_shape` calls for: a box and unused keypoints.

A coordinate below -0.5 or over 1.5 must be in pixels, and is an error. Opening reads each picture's header for its
upright size. A picture without a label file has no objects. If no picture has one, that is an error, except in a split
such as `test` for which `labels/` holds nothing.
"""

from __future__ import annotations

import os
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Iterator, Sequence

from ipu.data.findings import Findings, Request
from ipu.data.folders import FolderDataset, Locator, children
from ipu.data.kitti_text import finite_numbers, word_lines
from ipu.data.paths import folded, without_suffix
from ipu.data.photos import walk_names
from ipu.data.pixels import upright_size
from ipu.data.splits import choose_split, split_in
from ipu.data.table import Object, Picture, tabulate
from ipu.data.yolo_layout import MAX_CLASSES, NAME_FILES, Layout, pictures_of, read_layout
from ipu.errors import DataError

_OVERHANG = 0.5  # of the picture. A rotated box's corner may lie outside it, but a count of pixels lies further out.


def open_yolo(path: Path, request: Request) -> FolderDataset:
    layout, findings = read_layout(path), request.findings
    has_splits = request.split or "" not in layout.splits
    split = (
        choose_split(list(filter(None, layout.splits)), request.split or request.usual_split, path)
        if has_splits
        else ""
    )
    paths, lists = _pictures(layout, split, request)
    labels = _LabelFiles(paths, [] if request.images is None else _label_folders(layout, split))
    labels.report(layout, split, lists, findings)
    start = len(os.path.join(os.path.commonpath([os.path.dirname(path) for path in paths]), "")) if paths else 0
    stems = Counter(map(without_suffix, paths))
    pictures = []
    for file, label in zip(paths, labels.files):
        name = file[start:]
        size, objects = _read(file, label, layout, request)
        pictures.append(
            Picture(without_suffix(name) if stems[without_suffix(file)] == 1 else name, name, size, objects)
        )
    used = {int(item.category) for picture in pictures for item in picture.objects}
    names = layout.names or {key: str(key) for key in range(max(used, default=-1) + 1)}
    table = tabulate(pictures, names, findings).relabelled(request.categories, path)
    files = [path, *layout.files, *lists, *(Path(label) for label in labels.files if label)]
    locator = Locator([(file,) for file in paths], layout.roots[:1])
    return FolderDataset("YOLO", table, list(dict.fromkeys(files)), locator, split or None)


def _pictures(layout: Layout, split: str, request: Request) -> tuple[list[str], list[Path]]:
    paths, lists = pictures_of(layout, split, request.images, request.findings)
    if not paths:
        raise DataError(
            f"{layout.source}: no pictures are in {', '.join(layout.splits[split])}, and YOLO's boxes need sizes. "
            "Export the pictures too, or name their folder with --images (images= in Python)."
        )
    return paths, lists


def _label_folders(layout: Layout, split: str) -> list[str]:
    """Where a split's labels are, for pictures that are kept elsewhere."""
    places = [os.path.abspath(root / entry) for root in layout.roots for entry in layout.splits[split]]
    places += [os.path.abspath(layout.roots[0] / entry[3:]) for entry in layout.splits[split] if entry[:3] == "../"]
    folders = [folder for place in places for folder in _mirrors(place)]
    return folders + [str(layout.roots[0] / name) for name in (f"labels/{split}", f"obj_{split}_data")]


def _mirrors(folder: str) -> Iterator[str]:
    """The folders that may hold the labels of one of pictures: labels for the last `images` in it, or itself."""
    parts = Path(folder).parts
    at = max((at for at, part in enumerate(parts) if part.lower() in ("images", "jpegimages")), default=None)
    if at is None:  # FiftyOne and Darknet put labels beside the pictures; others, in a folder beside theirs.
        yield from (folder, *map(str, children(Path(folder), ["labels"]) + children(Path(folder).parent, ["labels"])))
    else:
        yield from (str(labels.joinpath(*parts[at + 1 :])) for labels in children(Path(*parts[:at]), ["labels"]))
        yield folder


class _LabelFiles:
    """`files` has each picture's label file, or None."""

    def __init__(self, pictures: Sequence[str], elsewhere: Sequence[str]) -> None:
        self._pictures = pictures
        self._listings: dict[str, dict[str, str]] = {}
        folders = dict.fromkeys(map(os.path.dirname, pictures))
        top = os.path.commonpath(list(folders)) if folders else ""
        self._places = {
            folder: [*(os.path.normpath(f"{p}/{os.path.relpath(folder, top)}") for p in elsewhere), *_mirrors(folder)]
            for folder in folders
        }
        self.files = list(map(self._find, pictures))

    def _find(self, picture: str) -> str | None:
        folder, name = os.path.split(picture)
        stem = without_suffix(name)
        for listing in map(self._listing, self._places[folder]):
            if found := listing.get(stem) or listing.get(name) or listing.get(f"/{folded(stem)}"):
                return found
        return None

    def _listing(self, folder: str) -> dict[str, str]:
        """The .txt files by stem. After a slash, by a folded stem too, unless a picture has that very stem."""
        if folder not in self._listings:
            names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
            names = [name for name in names if name.lower().endswith(".txt") and name[0] != "."]
            files = {name[:-4]: os.path.join(folder, name) for name in names if name.lower() not in NAME_FILES}
            self._listings[folder] = {**files, **{f"/{folded(k)}": v for k, v in files.items() if k not in self._stems}}
        return self._listings[folder]

    @cached_property
    def _stems(self) -> set[str]:
        return {without_suffix(os.path.basename(picture)) for picture in self._pictures}

    def _misplaced(self, homes: Sequence[Path], split: str) -> str | None:
        """A label file with a picture's name that is not another split's. A test split may rightly have none."""
        for home in homes:
            for file in walk_names(home, set()):
                is_own = split_in(os.path.relpath(os.path.dirname(file), home)) in (None, split_in(split))
                if is_own and file.lower().endswith(".txt") and os.path.basename(file)[:-4] in self._stems:
                    return file
        return None

    def report(self, layout: Layout, split: str, lists: Sequence[Path], findings: Findings) -> None:
        listed = {file for listing in self._listings.values() for file in listing.values()}
        spare = sorted(listed - set(self.files) - {os.path.abspath(file) for file in (*lists, *layout.files)})
        spare = [file for file in spare if not os.path.basename(file).lower().startswith("readme")]
        homes = [home for root in layout.roots for home in children(root, ["labels"])]
        if not any(self.files) and ((misplaced := self._misplaced(homes, split)) or spare or not homes):
            stray = f" {spare[0]} has no picture's name." if spare else ""
            stray = f" {misplaced} is not in its picture's folder of labels." if misplaced else stray
            raise DataError(
                f"{layout.source}: no picture has a label file.{stray} Expected a.txt beside a.jpg, or "
                "labels/train/a.txt for images/train/a.jpg."
            )
        for picture, label in zip(self._pictures, self.files):
            if label is None:
                findings.warn("pictures without a label file, which have no objects", picture)
        for file in [] if lists else spare:  # a list chooses among the pictures of a folder
            findings.warn("label files without a picture, which are passed over", file)
        for shared, count in Counter(filter(None, self.files)).items():
            if count > 1:
                findings.warn("label files that several pictures share", shared)


def _read(
    file: str, label: str | None, layout: Layout, request: Request
) -> tuple[tuple[int, int] | None, list[Object]]:
    objects = []
    try:
        lines = list(word_lines(label)) if label else []
    except DataError as error:
        request.findings.error("labels that cannot be read", error)
        lines = []
    try:
        size = upright_size(file)
    except DataError as error:
        if lines:  # otherwise it fails alone, when it is read
            request.findings.error("pictures that cannot be read", error)
        return None, []
    for where, words in lines:
        try:
            objects.append(_object(where, words, size, layout, request))
        except DataError as error:
            request.findings.error("labels that cannot be read", error)
    return size, objects


def _object(where: str, words: list[str], size: tuple[int, int], layout: Layout, request: Request) -> Object:
    key, *numbers = finite_numbers(words, where)
    if not key.is_integer() or not (key in layout.names if layout.names else 0 <= key < MAX_CLASSES):
        known = (
            f"{layout.files[-1]} has {min(layout.names)} to {max(layout.names)}" if layout.names else "0 is the first"
        )
        raise DataError(f"{where}: there is no class {words[0]}; {known}.")
    if layout.keypoint_numbers and len(numbers) not in (4, 4 + layout.keypoint_numbers):
        raise DataError(f"{where}: found {len(words)} numbers, but kpt_shape calls for {5 + layout.keypoint_numbers}.")
    if len(numbers) == 5:
        if not 0 <= numbers[4] <= 1:
            raise DataError(
                f"{where}: a sixth number, {words[5]}, could be a track's id or a rotation. Export without it."
            )
        request.findings.warn("labels with a sixth number, which is taken for a score and not used", where)
    is_box = len(numbers) in (4, 5) or layout.keypoint_numbers
    if not is_box and (len(numbers) < 6 or len(numbers) % 2):
        raise DataError(
            f"{where}: found {len(words)} numbers. Expected a class and then the centre's x and y, the width and the "
            "height, or a polygon's x and y for each point. For keypoints, data.yaml must give kpt_shape."
        )
    numbers = numbers[:4] if is_box else numbers
    if (worst := max(numbers, key=lambda value: abs(value - 0.5))) > 1 + _OVERHANG or worst < -_OVERHANG:
        raise DataError(
            f"{where}: {worst:g} is not a fraction of the picture's size. Divide pixels by the width and height. "
            "For keypoints, data.yaml must give kpt_shape."
        )
    points = [value * size[1 - at % 2] for at, value in enumerate(numbers)]
    if is_box:
        x, y, width, height = points
        return Object((x - width / 2, y - height / 2, x + width / 2, y + height / 2), int(key))
    box = min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])
    return Object(box, int(key), outline=[points] if request.outlines else None)
