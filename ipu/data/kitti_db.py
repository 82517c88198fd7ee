"""The database of labelled objects and their points, which ground-truth augmentation pastes into scans.

It is one SQLite file, so it is written a frame at a time and read an object at a time.

Its `application_id` is the bytes `ipuK`, and its `user_version` is the format's version, 1. The table `objects` has
these columns, of which all but `id` and `num_points` are also attributes of an object:

- `id`: the row's number.
- `frame`, `position`: the label file's name without `.txt`, and the object's place in it, from 0 and without `DontCare`
  lines.
- `type`, `truncated`, `occluded`: as labelled.
- `difficulty`: the easiest of `easy`, `moderate` and `hard` that the object meets, or `unrated`.
- `box`: 7 little-endian float32 numbers in laser coordinates. The heading is not wrapped.
- `num_points`, `points`: the count, and the scan's rows inside the box or on its surface, as 4 little-endian float32
  numbers each.
"""

from __future__ import annotations

import operator
import sqlite3
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Sequence

import numpy as np

from ipu.data import kitti
from ipu.errors import DataError, Error
from ipu.files import PathLike, atomic_path, refuse_overwrite

_APPLICATION_ID = int.from_bytes(b"ipuK", "big")
_VERSION = 1
_SCHEMA = f"""
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = {_VERSION};
    PRAGMA journal_mode = OFF;
    CREATE TABLE objects (
        id INTEGER PRIMARY KEY, frame TEXT, position INTEGER, type TEXT, difficulty TEXT,
        truncated REAL, occluded INTEGER, num_points INTEGER, box BLOB, points BLOB
    );
    CREATE INDEX selection ON objects (type, difficulty, num_points);
"""


@dataclass(frozen=True)
class KittiObject:
    frame: str
    position: int  # among the objects of the frame's label file
    type: str
    difficulty: str
    truncated: float
    occluded: int
    box: np.ndarray  # float32 [7] in laser coordinates
    points: np.ndarray  # float32 [P, 4], the rows of the scan inside the box


class KittiDatabase:
    """A database's objects, or those of some types and difficulties with at least `min_points` points.

    It holds no open file, so threads and worker processes can share it.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        types: Iterable[str] | None = None,
        difficulties: Iterable[str] | None = None,
        min_points: int = 0,
    ) -> None:
        self.path = Path(path).resolve(strict=True)
        [(application, version)] = self._query("SELECT * FROM pragma_application_id, pragma_user_version")
        if application != _APPLICATION_ID:
            raise DataError(f"{path} is not a database from `ipu data kitti-db`")
        if version != _VERSION:
            raise DataError(f"{path} has format version {version}, and this release reads version {_VERSION}")
        levels = _names(difficulties)
        known = [*kitti.DIFFICULTIES, kitti.UNRATED]
        if not set(levels or ()) <= set(known):
            raise DataError(f"KittiDatabase: difficulties are {levels}; choose from {', '.join(known)}")
        where, values = "num_points >= ?", [operator.index(min_points)]
        for column, names in (("type", _names(types)), ("difficulty", levels)):
            if names is not None:
                where += f" AND lower({column}) IN ({', '.join('?' * len(names))})"
                values = [*values, *names]
        self._ids = np.sort(np.array(self._query(f"SELECT id FROM objects WHERE {where}", values), int).ravel())

    def __len__(self) -> int:
        return len(self._ids)

    def __getitem__(self, index: int) -> KittiObject:
        [(frame, position, kind, difficulty, truncated, occluded, box, points)] = self._query(
            "SELECT frame, position, type, difficulty, truncated, occluded, box, points FROM objects WHERE id = ?",
            [int(self._ids[index])],
        )
        box, points = (np.frombuffer(blob, "<f4").copy() for blob in (box, points))
        return KittiObject(frame, position, kind, difficulty, truncated, occluded, box, points.reshape(-1, 4))

    def __iter__(self) -> Iterator[KittiObject]:
        return (self[index] for index in range(len(self)))

    def _query(self, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        try:
            with closing(sqlite3.connect(f"{self.path.as_uri()}?mode=ro&immutable=1", uri=True)) as connection:
                return connection.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise DataError(f"{self.path}: {error}. Build it with `ipu data kitti-db`.") from error


def _names(names: Iterable[str] | None) -> list[Any] | None:
    return None if names is None else [name.lower() for name in ([names] if isinstance(names, str) else names)]


def write_kitti_database(
    root: PathLike,
    path: PathLike,
    *,
    frames: Sequence[str] | None = None,
    progress: Callable[[list[Path]], Iterable[Path]] = iter,
) -> Counter[tuple[str, str]]:
    """Store every object with a 3D box, and return how many there are of each (type, difficulty).

    `root` holds label_2, calib and velodyne, or a training folder that does. `progress` wraps the label files.
    """
    labels = {label: frame for frame, label in kitti.label_files(root, frames).items()}
    inputs = [file for label, frame in labels.items() for file in _frame_files(label, frame)]
    missing = [file for file in inputs if not file.is_file()]
    if missing:
        raise DataError(
            f"{missing[0]} is missing ({len(missing)} in all). Each frame needs a file in label_2, "
            "calib and velodyne; give a split to use only some frames."
        )
    refuse_overwrite(path, inputs)
    counts: Counter[tuple[str, str]] = Counter()
    try:
        with atomic_path(path) as partial, closing(sqlite3.connect(partial)) as connection, connection:
            connection.executescript(_SCHEMA)
            for label in progress(list(labels)):
                rows = list(_rows(labels[label], *_frame_files(label, labels[label])))
                connection.executemany("INSERT INTO objects VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
                counts.update(row[2:4] for row in rows)
    except sqlite3.Error as error:
        raise Error(f"Could not write {path}: {error}") from error
    return counts


def _frame_files(label: Path, frame: str) -> tuple[Path, Path, Path]:
    calibrations, scans = (kitti.beside(label, frame, folder) for folder in ("calib", "velodyne"))
    return label, calibrations / f"{frame}.txt", scans / f"{frame}.bin"


def _rows(frame: str, label: Path, calibration: Path, scan: Path) -> Iterator[tuple[Any, ...]]:
    objects, points = kitti.read_kitti_labels(label), kitti.read_kitti_scan(scan)
    boxes, difficulty = objects.boxes(kitti.read_kitti_calibration(calibration)), objects.difficulty
    for k in np.flatnonzero(objects.has_3d).tolist():
        inside = points[kitti.points_in_box(points, boxes[k])]
        fields = (column[k].item() for column in (objects.type, difficulty, objects.truncated, objects.occluded))
        yield frame, k, *fields, len(inside), boxes[k].astype("<f4").tobytes(), inside.tobytes()
