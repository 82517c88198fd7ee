"""A dataset's samples as tf.Examples in the layout of TensorFlow's Model Garden.

Upright RGB and grey JPEGs and PNGs are copied as they are, and any other picture is stored as a PNG. If the dataset has
outlines, each object gets a PNG of 0s and 1s in `image/object/mask`. Outlines are COCO's polygons and run lengths,
YOLO's polygons, VOC's polygons or `SegmentationObject` palettes, and other records' masks. An object without a usable
one gets its filled box, and a warning counts those.

Each file's first record also has `ipu/version` (1), all the classes in `ipu/category/id` and `ipu/category/name`, and
the whole set's digest and length in `ipu/set` and `ipu/records`. The last two may be absent.
"""

from __future__ import annotations

import hashlib
import io
from typing import Any, Mapping

import numpy as np
from PIL import Image

from ipu.data.decoder import BOX_KEYS
from ipu.data.example import make_example
from ipu.data.findings import Findings
from ipu.data.outlines import box_mask, draw_mask
from ipu.data.pixels import open_image, orientation
from ipu.data.record_dataset import FORMAT_VERSION, LABEL, MASK, TEXT
from ipu.data.samples import Dataset, Sample
from ipu.errors import DataError


def file_header(dataset: Dataset) -> dict[str, Any]:
    """The features of each file's first record. `ipu/set` tells the shards of one dataset from another's."""
    table = dataset._tabulate(Findings())
    digest = hashlib.sha256(ascii([table.categories, [picture[:2] for picture in table.pictures]]).encode())
    for column in (table.owners, table.labels, table.bbox):
        digest.update(column.tobytes())
    return {
        "ipu/version": FORMAT_VERSION,
        "ipu/set": digest.hexdigest()[:32],
        "ipu/records": len(dataset),
        "ipu/category/id": dataset.category_ids,
        "ipu/category/name": list(dataset.categories.values()),
    }


def sample_record(dataset: Dataset, index: int, header: Mapping[str, Any], masks: bool) -> tuple[bytes, list[str]]:
    """A record, and the reason for each object whose mask is only its box."""
    sample = dataset[index]
    height, width = sample.image.shape[:2]
    encoded, format = _portable(dataset._encoded(index), sample.image)
    fractions = (sample.boxes / [width, height, width, height])[:, [1, 0, 3, 2]]
    ids = dataset.category_ids[sample.labels]
    features = {
        "image/encoded": encoded,
        "image/format": format,
        "image/filename": dataset._file_name(index).encode(errors="surrogateescape"),
        "image/source_id": str(sample.image_id).encode(errors="backslashreplace"),
        "image/height": height,
        "image/width": width,
        **dict(zip(BOX_KEYS, fractions.T)),
        LABEL: ids,
        TEXT: [dataset.categories[key] for key in ids],
        "image/object/is_crowd": sample.crowd,
        "image/object/difficult": sample.difficult,
        "image/object/area": sample.area,
        **header,
    }
    reasons: list[str] = []
    if masks:
        features[MASK], reasons = _masks(sample, list(dataset._outlines(index)))
    return make_example(features), reasons


def _masks(sample: Sample, outlines: list[Any]) -> tuple[list[bytes], list[str]]:
    """TensorFlow needs a mask for every object, so one without a usable outline gets its box, filled."""
    pngs, reasons = [], []
    size = sample.image.shape[:2]
    for box, outline in zip(sample.boxes.tolist(), outlines or [None] * len(sample.boxes)):
        try:
            if outline is None:
                raise DataError("it has no outline.")
            mask = draw_mask(outline, box, size)
        except DataError as error:
            reasons.append(f"{sample.name}, the object at {[round(value) for value in box]}: {error}")
            mask = box_mask(box, size)
        pngs.append(_png(mask))
    return pngs, reasons


def _portable(encoded: bytes, pixels: np.ndarray) -> tuple[bytes, str]:
    """The stored bytes if TensorFlow would decode them to `pixels`, and otherwise a PNG."""
    with open_image(encoded) as image:
        if image.format in ("JPEG", "PNG") and image.mode in ("RGB", "L") and orientation(image) == 1:
            return encoded, image.format.lower()
    return _png(pixels), "png"


def _png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()
