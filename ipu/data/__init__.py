"""Readers, decoders and feature extraction."""

from __future__ import annotations

import importlib
from typing import Any

__all__ = [
    "find_photos",
    "read_photo",
    "paste_masks",
    "open_dataset",
    "Dataset",
    "Annotation",
    "Sample",
    "pad_sample",
    "batched",
    "read_tfrecords",
    "write_tfrecords",
    "make_example",
    "parse_example",
    "TfExampleDecoder",
    "parallel_map",
    "log_mel",
    "read_kitti_labels",
    "read_kitti_calibration",
    "read_kitti_scan",
    "write_kitti_database",
    "KittiDatabase",
    "Pose",
    "read_pose",
    "optical_flow",
    "frame_dropout",
    "prepare_pose",
]

# Imported on first use: `ipu detect` starts through this package and needs little of it.
_HOMES = {
    "find_photos": "photos",
    "read_photo": "pixels",
    "paste_masks": "masks",
    "open_dataset": "datasets",
    "Dataset": "samples",
    "Annotation": "samples",
    "Sample": "samples",
    "pad_sample": "batches",
    "batched": "batches",
    "read_tfrecords": "tfrecord",
    "write_tfrecords": "tfrecord",
    "make_example": "example",
    "parse_example": "example",
    "TfExampleDecoder": "decoder",
    "parallel_map": "parallel",
    "log_mel": "mel",
    "read_kitti_labels": "kitti",
    "read_kitti_calibration": "kitti",
    "read_kitti_scan": "kitti",
    "write_kitti_database": "kitti_db",
    "KittiDatabase": "kitti_db",
    "Pose": "poses",
    "read_pose": "poses",
    "optical_flow": "poses",
    "frame_dropout": "poses",
    "prepare_pose": "poses",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"ipu.data.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'ipu.data' has no attribute {name!r}")
