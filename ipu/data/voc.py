"""Pascal VOC XML."""

from __future__ import annotations

from pathlib import Path
from typing import Mapping, Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from ipu.data.folders import Entry, FolderDataset, labelled_size
from ipu.data.samples import Labels, Object, class_name, make_annotation
from ipu.errors import DataError

_FLAGS = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "true": True}


def open_voc(path: Path, images: Path | None, categories: Mapping[int, str] | None) -> FolderDataset:
    """`path` is an XML file, a folder of them, a VOC root, or a list of ids such as ImageSets/Main/val.txt."""
    files = [path]
    if path.is_dir():
        files = xml_files(path)
    elif path.suffix.lower() == ".txt":
        files = _listed_files(path)
    if categories is None:
        # Parsing twice keeps one tree in memory at a time.
        names = {class_name(_text(item, "name")) for file in files for item in _parse(file).findall("object")}
        categories = dict(enumerate(sorted(names), start=1))
    labels = Labels(categories)
    entries = [_entry(file, labels) for file in files]
    folders = [images] if images else _folders(files[0].absolute().parent) if files else []
    return FolderDataset(entries, categories, [path, *files], folders)


def xml_files(folder: Path) -> list[Path]:
    """The XML files in a folder, or else in its Annotations subfolder."""
    for place in [folder, *(child for child in sorted(folder.iterdir()) if child.name.lower() == "annotations")]:
        if files := sorted(place.glob("[!.]*.[xX][mM][lL]")):
            return files
    return []


def _listed_files(listing: Path) -> list[Path]:
    nearby = (xml_files(folder) for folder in list(listing.absolute().parents)[:3])
    by_id = {file.stem: file for file in next(filter(None, nearby), [])}
    files = []
    for number, line in enumerate(listing.read_text(encoding="utf-8-sig", errors="replace").splitlines(), 1):
        if line.strip():
            # A class's own list has a second column, and some tools list the pictures' paths.
            spellings = [line.strip(), line.split()[0], Path(line.strip()).stem]
            matches = [by_id[spelling] for spelling in spellings if spelling in by_id]
            if not matches:
                raise DataError(
                    f"{listing}, line {number}: no XML file for {line.strip()!r} is in an Annotations folder "
                    "nearby. The list must be UTF-8 text with one image id a line."
                )
            files.append(matches[0])
    return list(dict.fromkeys(files))


def _parse(file: Path) -> Element:
    try:
        root = ElementTree.parse(file).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise DataError(f"{file}: not valid XML: {error}. Check its text, and save it as UTF-8.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise DataError(f"{file}: not Pascal VOC, whose root is <annotation>; this one's is <{root.tag}>.")
    return root


def _entry(file: Path, labels: Labels) -> Entry:
    root = _parse(file)
    name = _text(root, "filename") or file.stem
    try:
        # Direct children only: a person's <part>s have names and boxes too.
        annotation = make_annotation(file.stem, name, [_object(item, labels) for item in root.findall("object")])
        size = labelled_size(_number(root, "size/height", "0"), _number(root, "size/width", "0"))
    except (ValueError, OverflowError) as error:
        raise DataError(f"{file}: {error}") from None
    # The devkit pairs files by name, and <filename> goes stale when both are renamed.
    return Entry(annotation, size, [file.stem + Path(name).suffix, file.stem, name])


def _object(item: Element, labels: Labels) -> Object:
    name = _text(item, "name")
    difficult = _text(item, "difficult").lower()
    if not name:
        raise DataError("an <object> has no <name>.")
    if difficult not in _FLAGS:
        raise DataError(f"<difficult> is {difficult!r}, where 0 or 1 is expected.")
    x1, x2 = sorted(_number(item, f"bndbox/{side}") for side in ("xmin", "xmax"))
    y1, y2 = sorted(_number(item, f"bndbox/{side}") for side in ("ymin", "ymax"))
    # VOC counts pixels from 1, and includes both ends.
    return Object([x1 - 1, y1 - 1, x2, y2], labels.find(None, name), difficult=_FLAGS[difficult])


def _text(element: Element, tag: str) -> str:
    return element.findtext(tag, "").strip()


def _number(element: Element, tag: str, default: str = "") -> float:
    text = _text(element, tag) or default
    try:
        return float(text)
    except ValueError:
        raise DataError(f"<{tag}> is {repr(text) if text else 'missing'}, where a number is expected.") from None


def _folders(here: Path) -> Sequence[Path]:
    return [here, here.parent / "JPEGImages", here.parent / "images"]
