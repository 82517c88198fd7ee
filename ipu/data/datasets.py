"""Opening a detection dataset, whatever its format."""

from __future__ import annotations

import glob
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Mapping, cast

from ipu.data import kitti_dataset, voc, yolo, yolo_layout
from ipu.data.coco import open_coco, read_coco
from ipu.data.findings import Request
from ipu.data.folders import children
from ipu.data.kitti_text import word_lines
from ipu.data.photos import is_photo, walk_names
from ipu.data.record_dataset import RecordDataset
from ipu.data.samples import Dataset
from ipu.data.shards import shard_set
from ipu.data.splits import choose_split, is_split, split_in
from ipu.data.table import Table
from ipu.data.tfrecord import Sources, is_tfrecord, tfrecord_files
from ipu.errors import DataError
from ipu.files import PathLike

_BY_SUFFIX = {".json": "coco", ".xml": "voc", ".names": "yolo", **dict.fromkeys(yolo_layout.DESCRIPTIONS, "yolo")}


def open_dataset(
    path: Sources,
    *,
    images: PathLike | None = None,
    categories: Mapping[int, str] | None = None,
    split: str | None = None,
) -> Dataset:
    """Open COCO JSON, Pascal VOC XML, YOLO or KITTI labels, or TFRecords.

    Args:
        path: a COCO file; a VOC root, folder of XML files or list of ids; YOLO's data.yaml, Darknet's obj.data or a
            list of pictures; the folder that holds KITTI's label_2; TFRecord files or a pattern; or the folder that a
            labelling tool exported.
        images: the pictures' folder, if it is not in a customary place beside the annotations.
        categories: ids and names in label order, such as a training set's `categories`. By default, the dataset's own,
            by rising id.
        split: which part to open: one of a folder's COCO or TFRecord files, a list in ImageSets, a subfolder, or a key
            of data.yaml. "val", "valid" and "validation" are the same. By default COCO and YOLO give the training
            split, and VOC and TFRecords give everything.

    Labels are held in memory. TFRecords take only an index of 8 bytes a record, and gzipped ones are unpacked under
    $TMPDIR. Opening reads the records through once for their classes and ids, unless they are one whole output of `ipu
    data to-tfrecord`.
    """
    return read_dataset(path, Request(None if images is None else Path(images), categories, split))


def read_dataset(source: Sources, request: Request) -> Dataset:
    is_path = isinstance(source, (str, os.PathLike))
    dataset = _open(Path(cast(PathLike, source)), request) if is_path else _open_records(source, request)
    if len(dataset) == 0:
        raise DataError(f"{source}: the dataset has no images.")
    return dataset


def read_labels(source: Any, request: Request) -> Table:
    """The labels of a Dataset, of parsed COCO JSON, or of whatever `open_dataset` opens, for scoring."""
    if isinstance(source, Dataset):
        return source._tabulate(request.findings)
    if isinstance(source, (str, os.PathLike)) and (request.split or not is_coco(Path(source))):
        return read_dataset(source, request)._tabulate(request.findings)
    return read_coco(source, request, drop_strays=True)


def is_coco(path: Path) -> bool:
    return _format_of_file(path) == "coco"


def splits_of(path: Path) -> list[str]:
    """The splits of a dataset that opens as only one of them at a time."""
    format, found = _identify(path)
    if format == "yolo":
        return list(filter(None, yolo_layout.read_layout(found[""]).splits))
    return list(filter(None, found))


def _open(path: Path, request: Request) -> Dataset:
    format, found = _identify(path)
    split = None if "" in found else choose_split(found, request.split or request.usual_split, path)
    place = found[split or ""]
    if format == "coco":
        if request.split and not split and not is_split(re.sub("^instances_", "", place.stem), request.split):
            raise DataError(f"{place} has no splits. Leave out the split, and name that split's own file.")
        return open_coco(place, request, split)
    if format == "records":
        return _open_records(place, request, split)
    if format == "kitti":
        return kitti_dataset.open_kitti(place, request, split)
    return (voc.open_voc if format == "voc" else yolo.open_yolo)(place, request)


def _open_records(source: Sources, request: Request, split: str | None = None) -> Dataset:
    if request.split and not split:
        if not isinstance(source, Path) or not source.is_dir():
            raise DataError(f"{source} has no splits. Leave out the split, and name that split's own files.")
        # One split's gap is no concern of another's.
        names = {shard_set(file).name for file in source.glob("[!.]*") if file.is_file() and is_tfrecord(file)}
        chosen = [
            name
            for name in sorted(names)
            if is_split(name, request.split) or is_split(re.split(r"\.|-\*", name)[0], request.split)
        ]
        if not chosen:
            raise DataError(f"{source} has no split {request.split!r}. It holds {', '.join(sorted(names))}.")
        folder = Path(glob.escape(str(source)))
        source, split = [folder / glob.escape(name).replace("[*]", "*") for name in chosen], request.split
    named = [Path(path) for path in ([source] if isinstance(source, (str, os.PathLike)) else source)]
    return RecordDataset(tfrecord_files(source), request, named, split)


def _identify(path: Path) -> tuple[str, dict[str, Path]]:
    """The format, and what to open for each split. The one key is "" if there are none, or the reader finds them."""
    if path.is_dir():
        return _identify_folder(path)
    format = _format_of_file(path)
    if not path.exists():
        if format != "records":
            raise DataError(f"{path}: no such file.")
        if not glob.glob(str(path)):
            raise DataError(f"{path}: no such file or folder, and nothing matches it as a pattern.")
    return format, {"": path}


def _format_of_file(path: Path) -> str:
    suffix = path.suffix.lower()
    if path.is_dir():
        return ""
    if suffix in _BY_SUFFIX and not (suffix == ".data" and is_tfrecord(path)):
        return _BY_SUFFIX[suffix]
    if not path.is_file():
        return "coco" if path.exists() else "voc" if suffix == ".txt" else "records"  # a pipe can be read only once
    with open(path, "rb") as file:
        start = file.read(256)
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") and not is_tfrecord(path):
        return "coco"
    if start.startswith(b"PK\x03\x04"):
        raise DataError(f"{path} is a ZIP archive. Unpack it, and give its folder.")
    if path.name.lower() in yolo_layout.NAME_FILES:
        return "yolo"
    if suffix == ".txt":
        return "yolo" if is_photo(" ".join(_first_words(path))) and not voc.home_of_list(path) else "voc"
    return "records"


def _identify_folder(folder: Path) -> tuple[str, dict[str, Path]]:
    """What is at the top decides, before anything deeper down."""
    here = {"": folder}
    files = [file for file in sorted(folder.glob("[!.]*")) if file.is_file() and not is_photo(file)]
    has_xml = any(file.suffix.lower() == ".xml" and voc.may_be_voc(file) for file in files)
    if has_xml or any(map(voc.xml_home, children(folder, ["annotations"]))):
        return "voc", here
    if any(map(is_tfrecord, files)):
        return "records", here
    described = children(folder, ["data.yaml", "dataset.yaml", "obj.data"])[:1] or [
        file for file in files if yolo_layout.is_description(file)
    ]
    if len(described) == 1:
        return "yolo", {"": described[0]}
    if children(folder, ["label_2"]) or children(folder / "training", ["label_2"]):
        return "kitti", here
    if subsets := {labels.parent.name: labels.parent for labels in sorted(folder.glob("*/label_2"))}:  # CVAT
        return "kitti", subsets if len(subsets) > 1 else {"": next(iter(subsets.values()))}
    if format := _format_of_text(folder, deep=False):
        return format, here
    if documents := _coco_files(folder):
        return "coco", documents
    parts = {child.name: child for child in sorted(folder.iterdir()) if child.is_dir() and split_in(child.name)}
    labelled = {name: part for name, part in parts.items() if children(part, ["labels"])}
    if {_format_of_text(part, deep=False) for part in labelled.values()} - {None} == {"kitti"}:  # NVIDIA's TAO
        return "kitti", labelled
    if parts and all(any(map(is_tfrecord, filter(Path.is_file, part.iterdir()))) for part in parts.values()):
        return "records", parts
    if voc.xml_home(folder):
        return "voc", here
    if format := _format_of_text(folder, deep=True):
        return format, here
    if documents := {name: file for name, part in parts.items() if (file := _coco_files(part).get(""))}:  # FiftyOne
        return "coco", documents
    raise DataError(f"{folder}: no COCO, VOC, YOLO or KITTI labels or TFRecords are here. Name the labels' file.")


def _format_of_text(folder: Path, deep: bool) -> str | None:
    """KITTI's lines start with a word, and YOLO's with a number."""
    if children(folder, yolo_layout.NAME_FILES) and not children(folder, ["labels"]):
        return "yolo"
    for home in [*children(folder, ["labels"]), folder]:
        names = walk_names(home, set()) if deep or home != folder else map(str, sorted(home.glob("[!.]*")))
        for name in (name for name in names if name.lower().endswith(".txt")):
            words = _first_words(Path(name))
            numbers = [bool(re.fullmatch(r"[-+]?[0-9.]+(e[-+]?[0-9]+)?", word, re.IGNORECASE)) for word in words]
            if len(words) >= 5 and all(numbers):
                return "yolo"
            if len(words) >= 8 and all(numbers[-7:]) and not words[0].endswith(":"):
                return "kitti"
    return None


def _first_words(path: Path) -> list[str]:
    with suppress(DataError, OSError):
        for _, words in word_lines(path):
            return words
    return []


def _coco_files(folder: Path) -> dict[str, Path]:
    """By split. A folder's only file is its whole dataset."""
    homes = [*children(folder, ["annotations"]), folder]
    files = next(filter(None, (sorted(home.glob("[!.]*.[jJ][sS][oO][nN]")) for home in homes)), [])
    files = [file for file in files if file.name != "detections.json"] or files  # `ipu detect` wrote here
    files = [file for file in files if file.name.startswith("instances_")] or files
    if nested := sorted(folder.glob("*/_annotations.coco.json")):  # Roboflow
        return {file.parent.name: file for file in nested}
    if len(files) > 1 and not any(split_in(file.stem) for file in files):
        raise DataError(f"{folder} holds several JSON files, such as {files[0].name} and {files[1].name}. Name one.")
    return {"": files[0]} if len(files) == 1 else {re.sub("^instances_", "", file.stem): file for file in files}
