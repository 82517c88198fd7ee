"""Objects' shapes: the upright box around each, and its mask.

An outline is COCO's `segmentation` (polygons or run lengths), a PNG's bytes, or an `Instance`.
"""

from __future__ import annotations

import math
import reprlib
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from ipu.data.pixels import decode_mask, open_image
from ipu.data.table import checked_box
from ipu.errors import DataError

ROTATED = "rotated boxes, each read as the upright box around it"
_REACH = 4  # in picture sizes. Drawing a polygon takes memory for every pixel along its edges.


class Instance(NamedTuple):
    """The pixels of one value in a palette picture, as in VOC's SegmentationObject."""

    path: Path
    value: int


def around_rotated(box: Sequence[float], degrees: float) -> Sequence[float]:
    """The upright box around (x1, y1, x2, y2) when that is turned about its centre."""
    if not math.isfinite(degrees):
        raise DataError(f"its rotation is {degrees}, where a finite number is expected.")
    x1, y1, x2, y2 = box
    # Rounded, so that a quarter turn is exact.
    cos, sin = (abs(round(part(math.radians(degrees)), 12)) for part in (math.cos, math.sin))
    width, height = abs(x2 - x1), abs(y2 - y1)
    across, down = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    x, y = (x1 + x2) / 2, (y1 + y2) / 2
    return x - across, y - down, x + across, y + down


def polygons(outline: Any) -> list[np.ndarray]:
    """[points, 2] for each part. Tools also write one flat list, or pairs of numbers."""
    try:
        parts = [np.array(part, np.float64) for part in outline]
        if all(part.ndim == 0 or part.shape == (2,) for part in parts):
            parts = [np.array(parts)]
        parts = [part.reshape(-1, 2) for part in parts if part.size]
    except (TypeError, ValueError, OverflowError):
        parts = [np.array(np.nan)]
    if not all(np.isfinite(part).all() for part in parts):
        raise DataError(f"its segmentation is {reprlib.repr(outline)}, where lists of x, y, x, y... are expected.")
    return parts


def bounds(outline: Any) -> Sequence[float] | None:
    """(x1, y1, x2, y2) of polygons or run lengths, unless they are empty."""
    if isinstance(outline, Mapping):
        runs, (height, _) = _runs(outline)
        ends = np.cumsum(runs)[1::2]
        first, last = (ends - runs[1::2])[runs[1::2] > 0], (ends - 1)[runs[1::2] > 0]
        if not len(first):
            return None
        wraps = (first // height != last // height).any()  # a run into the next column touches top and bottom
        top, bottom = (0, height) if wraps else ((first % height).min(), (last % height).max() + 1)
        return [float(value) for value in (first[0] // height, top, last[-1] // height + 1, bottom)]
    if not (parts := polygons(outline)):
        return None
    points = np.vstack(parts)
    return checked_box([*points.min(axis=0).tolist(), *points.max(axis=0).tolist()])


def draw_mask(outline: Any, box: Sequence[float], size: tuple[int, int]) -> np.ndarray:
    """uint8 [height, width], which is 1 on the object."""
    if isinstance(outline, bytes):
        mask = decode_mask(outline, "its mask")
    elif isinstance(outline, Instance):
        mask = _instance(outline, box)
    elif isinstance(outline, Mapping):
        runs, drawn_at = _runs(outline)
        _check_size(drawn_at, size)
        mask = _filled(runs, size)
    else:
        mask = _polygon_mask(_drawable(outline, size), size)
    _check_size(mask.shape, size)
    return mask


def check_outline(outline: Any, box: Sequence[float], size: tuple[int, int]) -> None:
    """Raise what `draw_mask` would, without the time that it takes to fill a polygon."""
    if isinstance(outline, (bytes, Instance, Mapping)):
        draw_mask(outline, box, size)
    else:
        _drawable(outline, size)


def box_mask(box: Sequence[float], size: tuple[int, int]) -> np.ndarray:
    x1, y1, x2, y2 = (max(0, round(float(value))) for value in box)
    mask = np.zeros(size, np.uint8)
    mask[y1:y2, x1:x2] = 1
    return mask


def _check_size(found: tuple[int, ...], size: tuple[int, int]) -> None:
    if found != size:
        raise DataError(f"its mask has a height and width of {found}, but the picture has {size}.")


def _filled(runs: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.repeat((np.arange(len(runs)) % 2).astype(np.uint8), runs).reshape(size, order="F")


def _drawable(outline: Any, size: tuple[int, int]) -> list[np.ndarray]:
    if not (parts := [part for part in polygons(outline) if len(part) >= 3]):
        raise DataError("its polygon has fewer than three points.")
    if max(abs(part).max() for part in parts) > _REACH * max(size):
        raise DataError("its polygon reaches far outside the picture.")
    return parts


def _polygon_mask(parts: list[np.ndarray], size: tuple[int, int]) -> np.ndarray:
    from pycocotools import mask

    return _filled(_runs(mask.merge(mask.frPyObjects([part.ravel().tolist() for part in parts], *size)))[0], size)


def _instance(outline: Instance, box: Sequence[float]) -> np.ndarray:
    with open_image(outline.path) as image:
        values = np.asarray(image)
    if values.ndim != 2:
        raise DataError(f"{outline.path} has colours, where a palette of object numbers is expected.")
    mask = (values == outline.value).astype(np.uint8)
    if 2 * np.count_nonzero(mask & box_mask(box, (len(mask), mask.shape[1]))) <= np.count_nonzero(mask):
        raise DataError(f"object {outline.value} of {outline.path} does not lie in its box.")
    return mask


def _runs(outline: Mapping[str, Any]) -> tuple[np.ndarray, tuple[int, int]]:
    """Checked run lengths, down each column and starting with background. pycocotools trusts them blindly."""
    try:
        counts, (height, width) = outline["counts"], map(int, outline["size"])
        counts = counts.encode() if isinstance(counts, str) else counts
        runs = np.array(_unpacked(counts) if isinstance(counts, bytes) else counts, np.int64)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise DataError("its segmentation is neither polygons nor run lengths with 'counts' and 'size'.") from None
    if runs.ndim != 1 or min(height, width) < 1 or (runs < 0).any() or sum(runs.tolist()) != height * width:
        raise DataError(f"its run lengths do not add up to its size of {height} x {width}.")
    return runs, (height, width)


def _unpacked(text: bytes) -> list[int]:
    """COCO's packing: five bits a character, signed, and from the fourth run on, less the run two before."""
    runs: list[int] = []
    value = shift = 0
    for character in text:
        bits = character - 48
        if not 0 <= bits < 64 or shift > 60:
            raise ValueError
        value, shift = value | (bits & 31) << shift, shift + 5
        if not bits & 32:
            value -= (bits & 16) << shift - 4
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
