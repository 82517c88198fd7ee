"""Samples in the fixed shapes that an IPU needs."""

from __future__ import annotations

import itertools
from typing import Iterable, Iterator, Mapping

import numpy as np
from PIL import Image

from ipu.data.samples import Sample
from ipu.errors import DataError
from ipu.nested import NestedMap


def pad_sample(sample: Sample, size: tuple[int, int], max_objects: int) -> NestedMap:
    """Scale a sample into the top left of a (height, width) canvas, and pad its objects; their labels are -1.

    Dividing boxes on the canvas by `scale` gives boxes on the original picture.
    """
    if len(sample.boxes) > max_objects:
        raise DataError(f"{sample.name} has {len(sample.boxes)} objects. Raise max_objects from {max_objects}.")
    original = np.array(sample.image.shape[:2])
    height, width = (original * np.min(size / original)).round().clip(1).astype(int).tolist()
    canvas = np.zeros((*size, 3), np.uint8)
    resized = Image.fromarray(sample.image).resize((width, height), Image.Resampling.BILINEAR)
    canvas[:height, :width] = np.asarray(resized)
    scale = np.array([width / original[1], height / original[0]] * 2, np.float32)
    spare = (0, max_objects - len(sample.boxes))
    return NestedMap(
        image=canvas,
        scale=scale,
        boxes=np.pad(sample.boxes * scale, [spare, (0, 0)]),
        labels=np.pad(sample.labels, spare, constant_values=-1),
        crowd=np.pad(sample.crowd, spare),
        difficult=np.pad(sample.difficult, spare),
    )


def batched(rows: Iterable[Mapping[str, np.ndarray]], size: int) -> Iterator[NestedMap]:
    """Stack every `size` rows. The last batch is filled up with repeats, for which `valid` is False."""
    if size < 1:
        raise DataError(f"batched: the size is {size}; it must be at least 1.")
    remaining = iter(rows)
    while group := list(itertools.islice(remaining, size)):
        full = group + group[-1:] * (size - len(group))
        stacked = {key: np.stack([row[key] for row in full]) for key in group[0]}
        yield NestedMap(stacked, valid=np.arange(size) < len(group))
