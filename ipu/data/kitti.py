"""KITTI's object labels, calibration and laser scans."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

import numpy as np

from ipu.data.kitti_text import finite_numbers, word_lines
from ipu.errors import DataError
from ipu.files import PathLike

# For each difficulty: the image box's height must exceed the first; occlusion and truncation may reach the rest.
DIFFICULTIES = {"easy": (40, 0, 0.15), "moderate": (25, 1, 0.3), "hard": (25, 2, 0.5)}
UNRATED = "unrated"

_TYPES = ("Car", "Van", "Truck", "Pedestrian", "Person_sitting", "Cyclist", "Tram", "Misc", "DontCare")
_SPELLING = {name.lower(): name for name in _TYPES}
_MATRICES = {"P2": (3, 4), "R0_rect": (3, 3), "Tr_velo_to_cam": (3, 4)}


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
    types, rows = [], []
    for where, (name, *fields) in word_lines(path):
        if len(fields) not in (14, 15):
            raise DataError(
                f"{where}: found {len(fields) + 1} fields. A KITTI label has 15, or 16 with a score, "
                "separated by spaces, and its type is one word."
            )
        row = finite_numbers(fields, where)
        if not row[1].is_integer():
            raise DataError(f"{where}: the occlusion, field 3, is {fields[1]}; expected a whole number")
        types.append(_SPELLING.get(name.lower(), name))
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
    """Read one frame's calibration file from the object benchmark."""
    spelling = {name.lower(): name for name in _MATRICES}
    found = {}
    for where, (key, *fields) in word_lines(path):
        name = spelling.get(key.lower().rstrip(":"))
        if name is None:
            continue
        if name in found:
            raise DataError(f"{where}: {name} is given twice; a calibration file covers one frame")
        rows, columns = _MATRICES[name]
        if len(fields) != rows * columns:
            raise DataError(f"{where}: {name} has {len(fields)} numbers; expected {rows * columns}")
        found[name] = np.eye(4)
        found[name][:rows, :columns] = np.reshape(finite_numbers(fields, where), (rows, columns))
    missing = [name for name in _MATRICES if name not in found]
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
    if size % 16:
        raise DataError(f"{path} has {size:,} bytes, which is no whole number of 16-byte points. Is it cut short?")
    return np.fromfile(path, "<f4").reshape(-1, 4)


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
        name = Path(fields[0])
        frames[name.stem if name.suffix.lower() in (".txt", ".png", ".bin") else name.name] = None
    if not frames:
        raise DataError(f"{path} is empty; expected one frame name a line, such as 000007")
    return list(frames)


def frame_files(folder: PathLike, *subfolders: str) -> dict[str, Path]:
    """The .txt files, by frame name, of the first of `subfolders` that exists, or else of `folder`."""
    home = next((Path(folder, name) for name in subfolders if Path(folder, name).is_dir()), Path(folder))
    files = sorted(file for file in home.iterdir() if file.suffix.lower() == ".txt" and file.name[0] != ".")
    if not files:
        raise DataError(f"{home} holds no .txt files; expected one for each frame, such as 000000.txt")
    return {file.stem: file for file in files}


def label_files(folder: PathLike, frames: Sequence[str] | None = None) -> dict[str, Path]:
    """The label files of `frames`, or all, from a label_2 folder or one up to two levels above it."""
    files = frame_files(folder, "label_2", "training/label_2")
    if frames is None:
        return files
    if isinstance(frames, str) or not len(frames):
        raise DataError(f"Expected a list of one or more frame names, and found {frames!r}")
    names = [name if name in files else name.zfill(6) for name in map(str, frames)]
    missing = [name for name in names if name not in files]
    if missing:
        raise DataError(f"{folder} has no label file for {len(missing)} of the frames, such as {missing[0]!r}")
    return {name: files[name] for name in names}
