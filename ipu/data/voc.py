"""Pascal VOC XML.

VOC counts pixels from 1 and includes both ends, so its box becomes `xmin - 1, ymin - 1, xmax, ymax`, on which plain IoU
equals the development kit's. CVAT and Label Studio count from 0 without saying so, and their boxes come out one pixel
larger.

- XML files in subfolders get ids such as `clip1/0001`. Other XML there is passed over.
- The picture is the one with the XML file's own name. `<filename>` and `<path>`, which are often stale, count only if
  there is none and no other file claims them.
- A declared encoding is followed. Without one, a file is UTF-8.
- CVAT's `rotation`, roLabelImg's `<robndbox>` and a lone `<polygon>` give the upright box around them.
- Each `<bndbox>` of an object is an object. `<part>`s and `<deleted>` objects are left out.
- A list of ids may hold paths, or have a second column. A listed id without an XML file is an error, except beside
  Datumaro's `labelmap.txt`, where it is a picture without objects.
"""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import Any, Iterator, Sequence

from lxml import etree

from ipu.data.classes import class_name
from ipu.data.findings import Findings, Request
from ipu.data.folders import FolderDataset, Locator, children
from ipu.data.kitti_text import word_lines
from ipu.data.outlines import ROTATED, Instance, around_rotated, bounds
from ipu.data.paths import folded, without_suffix
from ipu.data.photos import is_photo, walk_names
from ipu.data.splits import HOW_TO_CHOOSE, choose_split, split_in
from ipu.data.table import Object, Picture, checked_box, flag, labelled_size, tabulate
from ipu.errors import DataError

_PICTURE_FOLDERS = ("jpegimages", "images")
_OTHER_ROOTS = {"annotations": " This looks like CVAT's own format: export it as COCO or Pascal VOC."}


class _OtherXml(DataError):
    """Well-formed XML that is not an annotation."""


def open_voc(path: Path, request: Request) -> FolderDataset:
    """`path` is an XML file, a folder of them, a VOC root, or a list of ids such as ImageSets/Main/val.txt."""
    if request.split:
        path = _split_path(path, request.split)
    home, files = _files(path, request.findings)
    masks = _beside(home, ["segmentationobject"]) if request.outlines else []
    pictures, hints = [], []
    for image_id, file in files.items():
        if is_photo(file):
            pictures.append(Picture(image_id, image_id + file.suffix, None))
            hints.append("")
            request.findings.warn("listed pictures without an XML file, which have no objects", file)
            continue
        try:
            root = _parse(file)
            pictures.append(_picture(file, root, image_id, masks, request))
            hints.append(_text(root, "path"))
        except DataError as error:
            if isinstance(error, _OtherXml) and file.parent != home:
                request.findings.warn("XML files in subfolders that are not VOC, and are passed over", file)
            else:
                request.findings.error("XML files that cannot be read", error)
    table = tabulate(pictures, None, request.findings).relabelled(request.categories, path, by_id=False)
    usual = _PICTURE_FOLDERS + ("data",) * (home.name == "labels")  # FiftyOne
    folders = [request.images] if request.images else [home.absolute(), *_beside(home, usual)]
    locator = Locator(_spellings(pictures, hints, request.findings), folders)
    return FolderDataset(
        "Pascal VOC", table, [path, *(file for file in files.values() if not is_photo(file))], locator, request.split
    )


def xml_home(folder: Path) -> Path | None:
    """The folder's Annotations subfolder, or itself, if XML files are in that at any depth."""
    return next((place for place in [*children(folder, ["annotations"]), folder] if any(_xml_under(place))), None)


def home_of_list(listing: Path) -> Path | None:
    for folder in list(listing.absolute().parents)[:3]:
        for place in children(folder, ["annotations"]):
            if any(_xml_under(place)):
                return place
        if any(folder.glob("[!.]*.[xX][mM][lL]")):
            return folder
    return None


def _xml_under(folder: Path) -> Iterator[str]:
    return (
        (path for path in walk_names(folder, set()) if path.lower().endswith(".xml")) if folder.is_dir() else iter(())
    )


def _files(path: Path, findings: Findings) -> tuple[Path, dict[str, Path]]:
    """The folder from which ids are counted, and the XML files by id."""
    if path.suffix.lower() == ".txt" and not path.is_dir():
        home = home_of_list(path)
        return home or path.parent, _listed(path, {**_unlabelled(home), **_by_id(home)} if home else {}, findings)
    if not path.is_dir():
        return path.parent, {path.stem: path}
    home = xml_home(path) or path
    files = _by_id(home)
    if home != path:
        for file in path.glob("[!.]*.[xX][mM][lL]"):
            if _is_voc(file):
                findings.error(
                    "XML files outside Annotations", f"{file} is outside {home}. Move it there, or remove it."
                )
    tops = {image_id.partition("/")[0] for image_id in files if "/" in image_id}
    if len(set(map(split_in, tops)) - {None}) > 1:
        findings.warn("splits that are read as one dataset", f"{', '.join(sorted(tops))}. {HOW_TO_CHOOSE}")
    return home, files


def _by_id(home: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    start = len(os.path.join(home, ""))
    for path in sorted(_xml_under(home)):
        if (first := files.setdefault(path[start:-4], Path(path))) != Path(path):
            raise DataError(f"{first} and {path} describe the same picture. Remove one.")
    return files


def _unlabelled(home: Path) -> dict[str, Path]:
    """Datumaro, known by its labelmap.txt, lists a picture without objects and writes no XML file for it."""
    folders = children(home.parent, ["jpegimages"]) if (home.parent / "labelmap.txt").is_file() else []
    pictures = ((folder, path) for folder in folders for path in walk_names(folder, set()) if is_photo(path))
    return {without_suffix(os.path.relpath(path, folder)): Path(path) for folder, path in pictures}


def _split_path(path: Path, split: str) -> Path:
    """A list in ImageSets/Main, or else a subfolder, as Roboflow makes."""
    if not path.is_dir():
        raise DataError(f"{path} has no splits. Leave out the split, or give the dataset's folder.")
    inner = list(path.glob("*/ImageSets"))  # VOCdevkit, with one year in it
    homes = children(path, ["imagesets"]) or inner * (len(inner) == 1 and not split_in(inner[0].parent.name))
    lists = [file for sets in homes for main in children(sets, ["main"]) for file in main.iterdir()]
    # cat_val.txt is one class's view of val.txt.
    stems = {file.stem for file in lists}
    found = {file.stem: file for file in lists if file.stem == split or file.stem.partition("_")[2] not in stems}
    found = found or {child.name: child for child in (xml_home(path) or path).iterdir() if any(_xml_under(child))}
    return found[choose_split(sorted(found), split, path)]


def _listed(listing: Path, by_id: dict[str, Path], findings: Findings) -> dict[str, Path]:
    by_stem: dict[str, list[str]] = {}
    for image_id in by_id:
        by_stem.setdefault(image_id.rpartition("/")[2], []).append(image_id)
    files = {}
    for where, words in word_lines(listing):
        # A class's own list has a second column, and some tools list the pictures' or the XML files' paths.
        names = [name.strip('"').replace("\\", "/") for name in (" ".join(words), " ".join(words[:-1]), words[0])]
        names += [re.sub(r"(?i)\.xml$", "", without_suffix(name)) for name in names]
        endings = (name.split("/", cut)[-1] for name in names for cut in range(min(name.count("/"), 64) + 1))
        matches = next(([ending] for ending in endings if ending in by_id), None)
        matches = matches or next((by_stem[name] for name in names if name in by_stem), [])
        if len(matches) == 1:
            files[matches[0]] = by_id[matches[0]]
        elif matches:
            cause = f"{names[0]!r} could be {by_id[matches[0]]} or {by_id[matches[1]]}. Put its folder before it."
            findings.error("listed ids without one XML file", f"{where}: {cause}")
        else:
            cause = f"no XML file for {names[0]!r} is in an Annotations folder nearby. Expected one image id a line."
            findings.error("listed ids without one XML file", f"{where}: {cause}")
    return files


def _parse(file: Path) -> Any:
    parser = etree.XMLParser(resolve_entities="internal", remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(file.read_bytes(), parser)
    except etree.XMLSyntaxError as error:
        advice = "Check its text, and that it is UTF-8 or declares its encoding."
        raise DataError(f"{file}: not valid XML: {error.msg}. {advice}") from None
    for element in root.iter(etree.Element):
        if not element.tag.islower() or element.tag[0] == "{":
            element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        advice = _OTHER_ROOTS.get(root.tag, "")
        raise _OtherXml(f"{file}: not Pascal VOC, whose root is <annotation>; this one's is <{root.tag}>.{advice}")
    return root


def may_be_voc(file: Path) -> bool:
    """A damaged file may be, and a tool's settings are not."""
    try:
        _parse(file)
    except DataError as error:
        return not isinstance(error, _OtherXml)
    return True


def _is_voc(file: Path) -> bool:
    try:
        return _parse(file) is not None
    except DataError:
        return False


def _picture(file: Path, root: Any, image_id: str, masks: Sequence[Path], request: Request) -> Picture:
    mask = next((path for folder in masks if (path := folder / f"{image_id}.png").is_file()), None)
    objects = []
    try:
        size = labelled_size(_number(root, "size/height", "0"), _number(root, "size/width", "0"))
        for number, item in enumerate(root.iter("object"), start=1):
            name = class_name(_text(item, "name"))
            if len(item) == 0 or flag(_text(item, "deleted"), "<deleted>"):
                continue
            if not name:
                raise DataError("an <object> has no <name>.")
            difficult, polygon = flag(_text(item, "difficult"), "<difficult>"), _polygon(item)
            outline = (Instance(mask, number) if mask else polygon) if request.outlines else None
            for box in _boxes(item, polygon, file, request.findings):
                objects.append(Object(checked_box(box), name, difficult=difficult, outline=outline))
    except DataError as error:
        raise DataError(f"{file}: {error}") from None
    name, folder = _text(root, "filename") or file.stem, image_id.rpartition("/")[0]
    return Picture(image_id, f"{folder}/{name}" if folder and _base(name) == name else name, size, objects)


def _boxes(item: Any, polygon: Any, file: Path, findings: Findings) -> Iterator[Sequence[float]]:
    """Direct children only: a person's <part>s have names and boxes too."""
    upright = item.findall("bndbox")
    for box in upright:
        x1, x2 = sorted(_number(box, side, within="bndbox/") for side in ("xmin", "xmax"))
        y1, y2 = sorted(_number(box, side, within="bndbox/") for side in ("ymin", "ymax"))
        if degrees := _rotation(item):
            findings.warn(ROTATED, f"{file}: by {degrees:g} degrees")
        if min(x1, y1) == 0:
            findings.warn("boxes at pixel 0, though VOC counts from 1: each box is read one pixel larger", file)
        # VOC counts pixels from 1, and includes both ends.
        corners = (x1 - 1, y1 - 1, x2, y2)
        yield around_rotated(corners, degrees) if degrees else corners
    if upright:
        return
    if item.find("robndbox/cx") is not None:  # roLabelImg
        x, y, width, height, angle = (_number(item, f"robndbox/{tag}") for tag in ("cx", "cy", "w", "h", "angle"))
        findings.warn(ROTATED, f"{file}: by {math.degrees(angle):g} degrees")
        yield around_rotated((x - width / 2, y - height / 2, x + width / 2, y + height / 2), math.degrees(angle))
    elif around := bounds(polygon or []):
        yield around
    else:
        raise DataError(f"the object {_text(item, 'name')!r} has no <bndbox>.")


def _rotation(item: Any) -> float:
    """CVAT's, in degrees about the box's centre."""
    for attribute in item.iterfind("attributes/attribute"):
        if _text(attribute, "name") == "rotation" and re.fullmatch(r"[-+.\de]*\d", _text(attribute, "value")):
            return _number(attribute, "value") % 360
    return 0


def _polygon(item: Any) -> list[list[float]] | None:
    """Roboflow's <x1>, <y1>..., LabelMe's <pt>s, or the corners of a rotated box."""
    for shape in item.iterchildren("polygon", "robndbox"):
        xs, ys = ([e for e in shape.iter(etree.Element) if re.fullmatch(rf"{axis}(\d*|_\w+)", e.tag)] for axis in "xy")
        if xs and len(xs) == len(ys):
            return [[_value((e.text or "").strip(), e.tag) for point in zip(xs, ys) for e in point]]
    return None


def _text(element: Any, tag: str) -> str:
    return element.findtext(tag, "").strip()


def _number(element: Any, tag: str, default: str = "", within: str = "") -> float:
    return _value(_text(element, tag) or default, within + tag)


def _value(text: str, tag: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise DataError(f"<{tag}> is {repr(text) if text else 'missing'}, where a number is expected.") from None


def _base(name: str) -> str:
    return name.replace("\\", "/").rpartition("/")[2]


def _spellings(pictures: Sequence[Picture], hints: Sequence[str], findings: Findings) -> list[list[str]]:
    """The devkit pairs files by name. <filename> goes stale when both are renamed, so it comes last."""
    stated = Counter(folded(without_suffix(picture.name)) for picture in pictures)
    owned = {folded(str(picture.image_id)) for picture in pictures}
    found = []
    for picture, hint in zip(pictures, hints):
        image_id, name = str(picture.image_id), picture.name
        # In a folder of several VOC roots, an id is such as VOC2007/Annotations/000001.
        stems = [re.sub(r"(?i)(?<=/)annotations(?=/)", folder, image_id) for folder in ("JPEGImages", "images")]
        suffix = PurePosixPath(name).suffix if is_photo(name) and not is_photo(image_id) else ""
        spellings = [stem + ending for stem in stems for ending in (suffix, "")]
        key = folded(without_suffix(name))
        if folded(without_suffix(_base(name))) != folded(without_suffix(_base(image_id))):
            findings.warn("XML files whose <filename> is not their own name", f"{image_id}.xml names {name}")
        if stated[key] == 1 and (key not in owned or key == folded(image_id)):
            spellings += [name, hint] if _base(hint) == _base(name) else [name]
        found.append(list(dict.fromkeys(spellings)))
    return found


def _beside(home: Path, names: Sequence[str]) -> list[Path]:
    """The folders that mirror `home`: JPEGImages/clip for Annotations/clip."""
    home = Path(os.path.abspath(home))
    top = next((folder for folder in (home, *home.parents) if folder.name.lower() == "annotations"), home)
    top = home.parent if top == home and home.parent.name.lower() == "labels" else top
    mirrors = [folder / home.relative_to(top) for folder in children(top.parent, names)]
    return mirrors + children(home.parent, names)
