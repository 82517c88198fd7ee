"""Where a YOLO dataset's pictures and class names are: in data.yaml, in Darknet's obj.data, or by custom.

- Ultralytics, FiftyOne and CVAT: give `data.yaml`. A split is a folder, a list of pictures, or several of those.
- Roboflow: give `data.yaml`, which calls `train/images/` `../train/images`.
- Darknet and CVAT's YOLO 1.1: give `obj.data`. The labels lie beside the pictures.
- Label Studio and labelImg: give the folder that holds `classes.txt`.

A `path` or a split from another machine is looked for beside `data.yaml`. Its `download` is never run.
"""

from __future__ import annotations

import itertools
import os
import re
import reprlib
from pathlib import Path
from typing import Any, Iterator, NamedTuple, Sequence

import yaml

from ipu.data.classes import class_name
from ipu.data.findings import Findings
from ipu.data.folders import children
from ipu.data.kitti_text import text_lines
from ipu.data.photos import is_photo, walk_names
from ipu.data.splits import is_split, split_in
from ipu.errors import DataError

NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
DESCRIPTIONS = (".yaml", ".yml", ".data")
MAX_CLASSES = 100_000
_MAX_BYTES = 16 << 20
_OTHER_KEYS = {"path", "names", "nc", "classes", "download", "backup", "channels", "eval", "kpt_shape", "flip_idx"}


class Layout(NamedTuple):
    source: Path
    roots: list[Path]  # from which the paths in `splits` may start, the likeliest first
    splits: dict[str, list[str]]  # folders, pictures and lists of pictures. Without splits, the one key is "".
    names: dict[int, str] | None
    keypoint_numbers: int = 0  # after each box
    files: Sequence[Path] = ()


def is_description(path: Path) -> bool:
    """Whether a file found in a folder is a dataset's description, and not some other settings."""
    if path.suffix.lower() not in DESCRIPTIONS or path.stat().st_size > _MAX_BYTES:
        return False
    return bool(re.search(rb"\bnames\s*[:=]", path.read_bytes()))


def read_layout(path: Path) -> Layout:
    """`path` is a data.yaml or an obj.data, a folder, the list of classes in one, or a list of pictures."""
    if path.suffix.lower() in DESCRIPTIONS and not path.is_dir():
        return _described(path, _darknet_settings(path) if path.suffix.lower() == ".data" else _yaml_settings(path))
    here = Path(os.path.abspath(path if path.is_dir() else path.parent))
    is_list = path.is_file() and path.name.lower() not in NAME_FILES
    if not is_list and here.name.lower() == "labels" and children(here.parent, ["images"]):
        here = here.parent
    pictures = next(iter(children(here, ["images"])), here)
    splits = {"": [path.name if is_list else str(pictures)]}
    if not is_list and not any(map(is_photo, os.listdir(pictures))):
        named = {child.name: [str(child)] for child in sorted(pictures.iterdir()) if child.is_dir()}
        splits = named if named and all(map(split_in, named)) else splits
    # One split's folder, such as images/train, has its classes above it.
    above = itertools.takewhile(lambda inner: split_in(inner.name) or inner.name == "images", [here, here.parent])
    below = [here / "labels", *(pictures / name for name in splits if name)]
    for folder in (here, *below, *(inner.parent for inner in above)):
        for file in children(folder, NAME_FILES):
            return Layout(path, [here], splits, _listed_names(file), files=[file])
        for file in children(folder, ["data.yaml", "dataset.yaml"]):
            return read_layout(file)._replace(source=path, roots=[here], splits=splits, files=[file])
    return Layout(path, [here], splits, None)


def pictures_of(layout: Layout, split: str, images: Path | None, findings: Findings) -> tuple[list[str], list[Path]]:
    """The paths of a split's pictures, and the lists that were read for them. `images` replaces the split's folder."""
    found: list[str] = []
    lists = []
    for entry in layout.splits[split]:
        is_list = entry.lower().endswith(".txt")
        places = [_part_of(images, split)] if images and not is_list else _places(entry, layout.roots)
        if not places:
            raise DataError(
                f"{layout.source}: {split or 'its'} pictures are said to be in {entry!r}, which is not under "
                f"{layout.roots[0]}. Correct the path, or name their folder with --images (images= in Python)."
            )
        if entry.startswith("../") and len(places) > 1 and not os.path.samefile(*places[:2]):
            raise DataError(f"{layout.source}: {entry!r} could be {places[0]} or {places[1]}. Write the whole path.")
        place = Path(places[0])
        if place.is_dir():
            found += filter(is_photo, walk_names(place, set()))
        elif is_photo(place):
            found.append(str(place))
        else:
            lists.append(place)
            found += _listed_pictures(place, [images] if images else [place.parent, *layout.roots], findings)
    return list(dict.fromkeys(found)), lists


def _part_of(images: Path, split: str) -> str:
    """The split's subfolder, if the given folder of pictures has one."""
    parts = (child for child in sorted(images.iterdir()) if split and is_split(child.name, split) and child.is_dir())
    return os.path.abspath(next(parts, images))


def _listed_pictures(listing: Path, roots: list[Path], findings: Findings) -> Iterator[str]:
    lines: dict[str, str] = {}
    roots = list(dict.fromkeys(roots))
    for where, line in text_lines(listing):
        line = os.path.normpath(line.replace("\\", "/"))
        path = next(filter(os.path.isfile, _candidates(line, roots)), None)
        if path is None:
            cause = f"the picture {line!r} is not under {roots[0]}. YOLO's boxes need each picture's size."
            findings.error("pictures that are missing", f"{where}: {cause}")
        elif lines.setdefault(path, line) != line:
            findings.error("pictures that are missing", f"{where}: {lines[path]!r} and {line!r} both lead to {path}.")
        else:
            yield path


def _places(entry: str, roots: Sequence[Path]) -> list[str]:
    """What exists of the places that an entry may mean, from the first root under which there is any."""
    entry = entry.replace("\\", "/")
    for root in roots if entry.startswith("../") else ():
        # Roboflow writes ../train/images for train/images.
        if places := list(filter(os.path.exists, [os.path.abspath(root / entry), os.path.abspath(root / entry[3:])])):
            return places
    return next(([place] for place in _candidates(entry, roots) if os.path.exists(place)), [])


def _candidates(path: str, roots: Sequence[Path]) -> Iterator[str]:
    """A path, and then its ever shorter endings, for it may be another machine's. The split's folder stays."""
    yield from (os.path.abspath(os.path.join(root, path)) for root in roots)
    parts = [part for part in path.split("/") if part][-64:]
    last = max((at for at, part in enumerate(parts[:-1]) if split_in(part) and at >= len(parts) - 3), default=None)
    for start in range(len(parts) if last is None else last + 1):
        yield from (os.path.abspath(os.path.join(root, *parts[start:])) for root in roots)
    if last is not None and is_photo(path):  # a list that lies among its pictures
        yield os.path.abspath(os.path.join(roots[0], parts[-1]))


def _yaml_settings(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MAX_BYTES:
        raise DataError(f"{path} is larger than the limit of {_MAX_BYTES >> 20} MiB for a dataset's description.")
    try:
        # Every value stays text: to YAML, a class called no is false, and one called 010 is 8.
        settings = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DataError(f"{path}: not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise DataError(f"{path}: not YOLO's data.yaml, which has keys such as 'train' and 'names'.")
    return settings


def _darknet_settings(path: Path) -> dict[str, Any]:
    pairs = (line.partition("=") for _, line in text_lines(path) if line[0] not in "#;")
    return {key.strip(): value.strip() for key, _, value in pairs}


def _described(path: Path, written: dict[str, Any]) -> Layout:
    written = {key: value for key, value in written.items() if value and value not in ("null", "~", "None")}
    settings = {key.lower(): value for key, value in written.items()}
    here = Path(os.path.abspath(path.parent))
    root = settings.get("path", ".")
    if not isinstance(root, str):
        raise DataError(f"{path}: 'path' must be one folder.")
    root = os.path.expanduser(root.replace("\\", "/"))
    # Ultralytics starts a relative path from the working folder, or from a folder of datasets.
    roots = [here / root, here, *([here.parent / root, Path(root).absolute()] if root.strip("./") else [])]
    splits = {}
    for key, value in written.items():
        entries = [value] if isinstance(value, str) else value
        is_text = isinstance(entries, list) and all(isinstance(entry, str) for entry in entries)
        if split_in(key) and not is_text:
            raise DataError(f"{path}: {key!r} must be a path or a list of paths, not {reprlib.repr(value)}.")
        # CVAT names a split after the task's subset, whatever that is.
        if is_text and key.lower() not in _OTHER_KEYS and (split_in(key) or re.search(r"images/|\.txt$", entries[0])):
            splits[key] = entries
    names, files = settings.get("names"), [path]
    if isinstance(names, str):
        if not (places := _places(names, roots)):
            raise DataError(f"{path}: 'names' is {names!r}, which is neither a list of classes nor a file.")
        files.append(Path(places[0]))
        names = _listed_names(files[-1])
    shape = settings.get("kpt_shape", ["0", "0"])
    if not isinstance(shape, list) or len(shape) != 2:
        raise DataError(f"{path}: 'kpt_shape' must be two numbers, such as [17, 3].")
    numbers = _whole(shape[0], "'kpt_shape'", path) * _whole(shape[1], "'kpt_shape'", path)
    classes = _classes(names, settings.get("nc", settings.get("classes")), path)
    return Layout(path, list(dict.fromkeys(roots)), splits, classes, numbers, files)


def read_class_names(path: Path) -> dict[int, str]:
    """From a data.yaml, or from a file with a name on each line, where the first is class 0."""
    names = _described(path, _yaml_settings(path)).names if path.suffix.lower() in (".yaml", ".yml") else None
    if not (names := names or _listed_names(path)):
        raise DataError(f"{path} names no class. Put a name on each line.")
    return names


def parse_class_names(text: str, source: Path) -> dict[int, str]:
    """From what Ultralytics leaves in a model's metadata, as in "{0: 'person'}"."""
    try:
        names = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):
        names = None
    if not isinstance(names, (dict, list)):
        raise DataError(f"{source}: its 'names' are neither a list nor a mapping. Give the names with --classes.")
    return _classes(names, None, source)


def _classes(names: Any, count: Any, path: Path) -> dict[int, str]:
    if names is None and count is None:
        raise DataError(f"{path} has neither 'names' nor 'nc', so it is not YOLO's description of a dataset.")
    count = None if count is None else _whole(count, "the number of classes", path)
    if names is None:
        names = [""] * count
    classes = {}
    for key, name in names.items() if isinstance(names, dict) else enumerate(names):
        if not isinstance(name, str):
            raise DataError(f"{path}: class {key} is {reprlib.repr(name)}, where a name is expected.")
        number = _whole(key, "a key of 'names'", path)
        classes[number] = class_name(name) or str(number)
    if count not in (None, len(classes)):
        raise DataError(f"{path} says that there are {count} classes (nc), but names {len(classes)}. Correct either.")
    return dict(sorted(classes.items()))


def _whole(value: Any, what: str, path: Path) -> int:
    text = str(value) if isinstance(value, (str, int)) else ""
    if not (digits := re.fullmatch(r"([0-9]{1,9})(\.0*)?", text)) or int(digits[1]) > MAX_CLASSES:
        raise DataError(f"{path}: {what} is {reprlib.repr(value)}; expected a whole number up to {MAX_CLASSES:,}.")
    return int(digits[1])


def _listed_names(path: Path) -> dict[int, str]:
    lines = list(text_lines(path))
    for number, (where, _) in enumerate(lines, start=1):
        if not where.endswith(f" {number}"):
            raise DataError(f"{path}, line {number} is empty, and tools differ on whether that is a class. Remove it.")
    return {number: class_name(line) for number, (_, line) in enumerate(lines)}
