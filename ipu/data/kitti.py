"""KITTI's object labels, calibration and laser scans.

Text files are UTF-8, with spaces or tabs between fields and lines under 65,536 characters.

- A line with only the first 8 fields, or with sizes of -1 or 0, is an object without a 3D box.
- As from CVAT, a type may have several words and `label_2` may have subfolders. `7` in a list or in a result's name is
  frame `000007`.
- The tracking and odometry benchmarks' calibration is read too, and so are 4 x 4 matrices.
- Tracking labels, the raw recordings' calibration and nuScenes' scans get an error that says what to convert.

`open_dataset` takes the image boxes, without the `DontCare` regions.
"""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Container, Iterable, Sequence

import numpy as np

from ipu.data.ids import Ids
from ipu.data.kitti_text import finite_numbers, text_lines, word_lines
from ipu.data.photos import walk
from ipu.errors import DataError
from ipu.files import PathLike

# For each difficulty: the image box's height must exceed the first; occlusion and truncation may reach the rest.
DIFFICULTIES = {"easy": (40, 0, 0.15), "moderate": (25, 1, 0.3), "hard": (25, 2, 0.5)}
UNRATED = "unrated"

_TYPES = ("Car", "Van", "Truck", "Pedestrian", "Person_sitting", "Cyclist", "Tram", "Misc", "DontCare")
_SPELLING = {name.lower(): name for name in _TYPES}
_MATRICES = {"P2": (3, 4), "R0_rect": (3, 3), "Tr_velo_to_cam": (3, 4)}
# The object benchmark's keys, then the tracking benchmark's and the odometry benchmark's.
_KEYS = {
    **{name.lower(): name for name in _MATRICES},
    "r_rect": "R0_rect",
    "tr_velo_cam": "Tr_velo_to_cam",
    "tr": "Tr_velo_to_cam",
}
_LABEL_FOLDERS = ("label_2", "labels")
_FRAME_SUFFIXES = (".txt", ".png", ".jpg", ".jpeg", ".bin", ".pcd")
_NO_3D = [-1.0, -1.0, -1.0, -1000.0, -1000.0, -1000.0, -10.0]  # as the development kit writes it
_NUMBER = re.compile(r"[-+]?([0-9.,]+(e[-+]?[0-9]+)?|nan|inf)", re.IGNORECASE)


@dataclass(frozen=True)
class KittiLabels:
    """The K objects of one label or result file, in its order, and its DontCare regions."""

    type: np.ndarray  # [K] names
    truncated: np.ndarray
    occluded: np.ndarray
    alpha: np.ndarray
    bbox: np.ndarray  # [K, 4] (x1, y1, x2, y2) in pixels
    dimensions: np.ndarray  # [K, 3] (height, width, length) in metres
    location: np.ndarray  # [K, 3] the centre of the bottom face, in rectified camera coordinates
    rotation_y: np.ndarray
    score: np.ndarray  # NaN on a line that has none
    dont_care: np.ndarray  # [R, 4] image regions

    def __len__(self) -> int:
        return len(self.type)

    @property
    def has_3d(self) -> np.ndarray:
        """False for objects with only an image box, whose sizes KITTI writes as -1."""
        return self.dimensions.min(axis=1) > 0

    @property
    def difficulty(self) -> np.ndarray:
        """The easiest of "easy", "moderate" and "hard" that each object meets, or "unrated"."""
        return np.select([self.meets(name) for name in DIFFICULTIES], list(DIFFICULTIES), UNRATED)

    def meets(self, difficulty: str) -> np.ndarray:
        height, occlusion, truncation = DIFFICULTIES[difficulty]
        tall = self.bbox[:, 3] - self.bbox[:, 1] > height
        return tall & (self.occluded <= occlusion) & (self.truncated <= truncation)

    def boxes(self, calibration: KittiCalibration) -> np.ndarray:
        """[K, 7] (x, y, z, length, width, height, heading) in laser coordinates; NaN without `has_3d`."""
        to_laser = calibration.camera_to_velo
        centre = self.location @ to_laser[:3, :3].T + to_laser[:3, 3]
        centre[:, 2] += self.dimensions[:, 0] / 2
        boxes = np.column_stack([centre, self.dimensions[:, ::-1], -self.rotation_y - np.pi / 2])
        return np.where(self.has_3d[:, None], boxes, np.nan)


@dataclass(frozen=True)
class KittiCalibration:
    """Matrices for column vectors (x, y, z, 1). The camera is the rectified one, and the image is image_2."""

    velo_to_camera: np.ndarray  # [4, 4]
    camera_to_velo: np.ndarray  # [4, 4]
    velo_to_image: np.ndarray  # [3, 4]


def read_kitti_labels(path: PathLike) -> KittiLabels:
    """Read a label file, or a result file, whose lines end in a score. Types may be in any letter case."""
    types, rows, short = [], [], set()
    for where, words in word_lines(path):
        if len(words) in (17, 18) and words[0].isdecimal() and not _NUMBER.fullmatch(words[2]):
            raise DataError(
                f"{where}: this is a tracking label, with a frame and a track before the type. "
                "Write a file for each frame, without those two fields."
            )
        # CVAT writes a type of several words as it is.
        length = next((at for at in range(1, len(words)) if _NUMBER.fullmatch(words[at])), 1)
        name, fields = " ".join(words[:length]), words[length:]
        if len(fields) not in (7, 14, 15):
            raise DataError(
                f"{where}: found {len(fields) + 1} fields. A KITTI label has 15, or 16 with a score, "
                "or only the first 8, separated by spaces."
            )
        short.add(len(fields) == 7)
        if len(short) > 1:
            raise DataError(f"{where}: some lines have only 8 fields, and others all 15. Is the file cut short?")
        row = finite_numbers(fields, where) + _NO_3D * (len(fields) == 7)
        if not row[1].is_integer():
            raise DataError(f"{where}: the occlusion, field 3, is {fields[1]}; expected a whole number")
        types.append(_SPELLING.get(name.lower().replace(" ", "_"), name))
        rows.append([*row, math.nan][:15])
    return labels_from_rows(types, rows)


def labels_from_rows(types: Sequence[str], rows: Sequence[Sequence[float]]) -> KittiLabels:
    """Labels from each line's type and its 15 numbers."""
    names, table = np.array(types, dtype=str), np.array(rows, dtype=np.float64).reshape(-1, 15)
    region = np.array([name == "DontCare" for name in types], dtype=bool)
    objects = table[~region]
    return KittiLabels(
        type=names[~region],
        truncated=objects[:, 0],
        occluded=objects[:, 1].astype(np.int64),
        alpha=objects[:, 2],
        bbox=objects[:, 3:7],
        dimensions=objects[:, 7:10],
        location=objects[:, 10:13],
        rotation_y=objects[:, 13],
        score=objects[:, 14],
        dont_care=table[region, 3:7],
    )


def read_kitti_calibration(path: PathLike) -> KittiCalibration:
    """Read a calibration file of the object, tracking or odometry benchmark."""
    found, keys = {}, set()
    for where, line in text_lines(path):
        key, *fields = line.replace(":", " ", 1).split() or [""]
        keys.add(key.lower())
        name = _KEYS.get(key.lower())
        if name is None:
            continue
        if name in found:
            raise DataError(f"{where}: {name} is given twice; a calibration file covers one frame")
        rows, columns = _MATRICES[name]
        if len(fields) == 16 and finite_numbers(fields[12:], where) == [0, 0, 0, 1]:  # padded to 4 x 4
            fields = fields[:12]
        if name == "R0_rect" and len(fields) == 12 and not any(finite_numbers(fields[3::4], where)):
            del fields[3::4]
        if len(fields) != rows * columns:
            raise DataError(f"{where}: {name} has {len(fields)} numbers; expected {rows * columns}")
        found[name] = np.eye(4)
        found[name][:rows, :columns] = np.reshape(finite_numbers(fields, where), (rows, columns))
    if "tr" in keys:  # the odometry benchmark's matrix leads to the rectified camera already
        found.setdefault("R0_rect", np.eye(4))
    missing = [name for name in _MATRICES if name not in found]
    if missing and "calib_time" in keys:
        raise DataError(
            f"{path} is one of the raw recordings' calibration files. Put P_rect_02 as P2, R_rect_00 as R0_rect, "
            "and the laser's R and T as the 3 x 4 Tr_velo_to_cam into one file."
        )
    if missing:
        raise DataError(
            f"{path} has no {' or '.join(missing)}. Expected lines such as '{missing[0]}: 1.0 0.0 ...', "
            "with spaces between the numbers."
        )
    to_camera = found["R0_rect"] @ found["Tr_velo_to_cam"]
    if np.linalg.matrix_rank(to_camera) < 4:
        raise DataError(f"{path}: R0_rect times Tr_velo_to_cam has no inverse, so it is no rigid motion")
    return KittiCalibration(to_camera, np.linalg.inv(to_camera), found["P2"][:3] @ to_camera)


def read_kitti_scan(path: PathLike) -> np.ndarray:
    """Read a velodyne .bin file as float32 [N, 4]: x forward, y left, z up, and reflectance."""
    size = os.path.getsize(path)
    values = np.fromfile(path, "<f4")
    if size % 20 == 0 and _has_rings(values.reshape(-1, 5)):
        raise DataError(
            f"{path} has five numbers a point, the last a ring's number, as in nuScenes. Keep the first four."
        )
    if size % 16:
        raise DataError(f"{path} has {size:,} bytes, which is no whole number of 16-byte points. Is it cut short?")
    return values.reshape(-1, 4)


def _has_rings(points: np.ndarray) -> bool:
    """In a scan of four numbers a point, every fifth number is x, y, z and reflectance in turn, so few are whole."""
    with np.errstate(invalid="ignore"):
        whole = points[:4096] == np.round(points[:4096])
    return len(whole) >= 32 and bool(whole[:, 4].all()) and bool((whole[:, :2].mean(axis=0) < 0.5).all())


def points_in_box(points: np.ndarray, box: np.ndarray) -> np.ndarray:
    """The indices of the points inside a [7] box or on its surface."""
    x, y, z, length, width, height, heading = box
    reach = (length + width) / 2 + 1
    near = np.flatnonzero((points[:, 0] >= x - reach) & (points[:, 0] <= x + reach))
    dx, dy, dz = (points[near, :3].astype(np.float64) - (x, y, z)).T
    along, across = dx * np.cos(heading) + dy * np.sin(heading), dy * np.cos(heading) - dx * np.sin(heading)
    return near[(abs(along) <= length / 2) & (abs(across) <= width / 2) & (abs(dz) <= height / 2)]


def read_frame_list(path: PathLike) -> list[str]:
    """The frames of a split file such as ImageSets/val.txt: one a line, as 000007, 7 or 000007.png."""
    frames: dict[str, None] = {}
    for where, fields in word_lines(path):
        if len(fields) != 1:
            raise DataError(f"{where}: expected one frame name a line, and found {len(fields)} words")
        name = Path(fields[0].replace("\\", "/"))
        frames[str(name.with_suffix("") if name.suffix.lower() in _FRAME_SUFFIXES else name)] = None
    if not frames:
        raise DataError(f"{path} is empty; expected one frame name a line, such as 000007")
    return list(frames)


def frame_files(folder: PathLike, *subfolders: str, nested: Container[str] = ()) -> dict[str, Path]:
    """The .txt files, by frame name, of the first of `subfolders` that exists, or else of `folder`.

    A frame may be in a subfolder, as clip/000000, if that is in `nested` or the folder is one of labels by its name.
    """
    home = next((Path(folder, name) for name in subfolders if Path(folder, name).is_dir()), Path(folder))
    deep = home.absolute().name in _LABEL_FOLDERS
    held = walk(home, set()) if deep or nested else home.iterdir()
    texts = (file for file in held if file.suffix.lower() == ".txt" and file.name[0] != ".")
    files = {
        str(file.relative_to(home))[:-4]: file
        for file in sorted(texts)
        if file.stem.lower() not in ("classes", "readme")
    }
    files = {frame: file for frame, file in files.items() if deep or "/" not in frame or frame in nested}
    if not files:
        raise DataError(f"{home} holds no .txt files; expected one for each frame, such as 000000.txt")
    return files


def beside(label: Path, frame: str, folder: str) -> Path:
    """Another folder of a frame's dataset, such as calib, from its label file."""
    return label.absolute().parents[frame.count("/")].parent / folder


def label_files(folder: PathLike, frames: Sequence[str] | None = None) -> dict[str, Path]:
    """The label files of `frames`, or all, from a label_2 folder or one up to two levels above it."""
    files = frame_files(folder, "label_2", "training/label_2", "train/label_2", "labels")
    if frames is None:
        return files
    if isinstance(frames, str) or not len(frames):
        raise DataError(f"Expected a list of one or more frame names, and found {frames!r}")
    names = _spelt_as(files, frames)
    missing = [name for name in names if name not in files]
    if missing:
        raise DataError(f"{folder} has no label file for {len(missing)} of the frames, such as {missing[0]!r}")
    return {name: files[name] for name in names}


def result_files(folder: PathLike, labels: PathLike) -> dict[str, Path]:
    """The result files, by the names that their frames have among the labels: 7.txt answers 000007.txt."""
    known = label_files(labels)
    files = frame_files(folder, "data", nested={frame for frame in known if "/" in frame})
    found: dict[str, Path] = {}
    for name, file in zip(_spelt_as(known, files), files.values()):
        if found.setdefault(name, file) != file:
            raise DataError(f"{found[name]} and {file} both hold results for frame {name}; keep one")
    return found


def _spelt_as(known: Iterable[str], frames: Iterable[object]) -> list[str]:
    names = list(known)
    ids = Ids(names)

    def spelt(frame: str) -> str:
        """A list may give paths, such as training/image_2/000007."""
        endings = (frame.split("/", cut)[-1] for cut in range(min(frame.count("/"), 64) + 1))
        return next((names[at] for at in map(ids.find, endings) if at is not None), frame)

    return [spelt(str(frame)) for frame in frames]
