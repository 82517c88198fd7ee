"""Reading Waymo's Objects files, without Waymo's package or TensorFlow."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

import numpy as np

from ipu.errors import DataError
from ipu.files import PathLike

_MAX_BYTES = 2**31 - 1  # of one protocol buffer
_LEVEL_2_POINTS = 5  # an unrated box with no more points than this is level 2

# The fields that we use of label.proto and metrics.proto, as name: (number, type). Enums are read as int32.
_MESSAGES = {
    "Box": {
        name: (number, "double")
        for number, name in enumerate(("x", "y", "z", "width", "length", "height", "heading"), start=1)
    },
    "Metadata": {"speed_x": (1, "double"), "speed_y": (2, "double")},
    "Label": {
        "box": (1, "Box"),
        "metadata": (2, "Metadata"),
        "type": (3, "int32"),
        "difficulty": (5, "int32"),
        "points": (7, "int32"),
    },
    "Object": {
        "label": (1, "Label"),
        "score": (2, "float"),
        "overlap_with_nlz": (3, "bool"),
        "context": (4, "bytes"),
        "timestamp": (5, "int64"),
        "camera": (6, "int32"),
    },
    "Objects": {"objects": (1, "Object")},
}
_ROW = np.dtype(
    [
        *[("bbox", "f4", 7), ("speed", "f4", 2), ("type", "i4"), ("difficulty", "i4"), ("points", "i4")],
        *[("score", "f4"), ("overlap_nlz", "?"), ("frame_id", "i8")],
    ]
)


def read_waymo_objects(ground_truth: PathLike, predictions: PathLike) -> dict[str, Any]:
    """The array arguments of `detection_metrics`, from two serialized `Objects` messages.

    As in Waymo's tool, ground truth with no lidar points is dropped, and a box with no difficulty is level 2
    if it has five points or fewer. If no box in the file gives a count of points, all are kept.

    Each file is read whole, and may have up to 2 GiB.
    """
    frames: dict[tuple[bytes, int, int], int] = {}
    truths, found = _read(ground_truth, frames), _read(predictions, frames)
    if not len(truths):
        raise DataError(f"{ground_truth} holds no objects; expected Waymo's Objects message with ground truth")
    if (truths["points"] >= 0).any():
        truths = truths[truths["points"] > 0]
        unrated = truths["difficulty"] == 0
        truths["difficulty"][unrated] = np.where(truths["points"][unrated] <= _LEVEL_2_POINTS, 2, 1)
    return {
        **{f"ground_truth_{key}": truths[key] for key in ("bbox", "type", "frame_id", "difficulty", "speed")},
        **{f"prediction_{key}": found[key] for key in ("bbox", "type", "frame_id", "score", "overlap_nlz")},
    }


def _read(path: PathLike, frames: dict[tuple[bytes, int, int], int]) -> np.ndarray:
    from google.protobuf.message import DecodeError

    if os.path.getsize(path) > _MAX_BYTES:
        raise DataError(f"{path} is over the 2 GiB that one Objects message can hold")
    try:
        objects = _objects_class().FromString(Path(path).read_bytes()).objects
    except DecodeError as error:
        raise DataError(f"{path} is cut short, or is not a serialized Waymo Objects message") from error
    rows = np.empty(len(objects), _ROW)
    for index, item in enumerate(objects):
        label = item.label
        box, motion = label.box, label.metadata
        if not label.HasField("box") or not 1 <= label.type <= 4:
            raise DataError(f"{path}, object {index}: expected a box, and a type from 1 to 4 (found {label.type})")
        rows[index] = (
            (box.x, box.y, box.z, box.length, box.width, box.height, box.heading),
            (motion.speed_x, motion.speed_y),
            label.type,
            label.difficulty,
            label.points,
            item.score,
            item.overlap_with_nlz,
            frames.setdefault((item.context, item.camera, item.timestamp), len(frames)),
        )
    return rows


@functools.lru_cache(maxsize=None)
def _objects_class() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool

    from ipu.protos import message_class

    Field = descriptor_pb2.FieldDescriptorProto
    defaults = {"score": "1", "points": "-1"}
    file = descriptor_pb2.FileDescriptorProto(name="waymo.proto", syntax="proto2")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, (number, kind) in fields.items():
            message.field.add(
                name=name,
                number=number,
                label=Field.LABEL_REPEATED if name == "objects" else Field.LABEL_OPTIONAL,
                type=getattr(Field, "TYPE_MESSAGE" if kind in _MESSAGES else f"TYPE_{kind.upper()}"),
                type_name=f".{kind}" if kind in _MESSAGES else None,
                default_value=defaults.get(name),
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_class(pool, "Objects")
