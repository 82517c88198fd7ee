"""A dataset that needs no download: discs, rectangles and triangles of any colour, on mottled backgrounds."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from ipu.jobs import older_outputs
from ipu.jobs.drawing import encoded
from ipu.ledger import Ledger

_SIDE = 128
_SHAPE_SIDES = (20, 56)
_MOST_SHAPES = 4
_MOST_HIDDEN = 0.2  # the share of a shape's box that another may cover
_KINDS = ("disc", "rectangle", "triangle")


def _covers(a: np.ndarray, b: np.ndarray) -> bool:
    shared = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod()
    return shared > _MOST_HIDDEN * min((box[2:] - box[:2]).prod() for box in (a, b))


def _draw(rng: np.random.RandomState) -> tuple[Image.Image, list[tuple[int, np.ndarray]]]:
    """A picture, and the kind and the box of each shape in it."""
    shade = rng.randint(60, 196, 3)
    patches = (shade + rng.randint(-40, 41, (6, 6, 3))).astype(np.uint8)
    picture = Image.fromarray(patches).resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(picture)
    shapes: list[tuple[int, np.ndarray]] = []
    for _ in range(rng.randint(1, _MOST_SHAPES + 1)):
        size = rng.randint(*_SHAPE_SIDES, 2)
        corner = rng.randint(0, _SIDE - size + 1)
        box = np.concatenate([corner, corner + size])
        if any(_covers(box, other) for _, other in shapes):
            continue
        kind, colour = rng.randint(len(_KINDS)), tuple(((shade + rng.randint(60, 196, 3)) % 256).tolist())
        left, top, right, bottom = (box - [0, 0, 1, 1]).tolist()  # Pillow draws both ends
        if _KINDS[kind] == "triangle":
            pen.polygon([(left, bottom), (right, bottom), (rng.randint(left, right), top)], colour)
        else:
            (pen.ellipse if _KINDS[kind] == "disc" else pen.rectangle)((left, top, right, bottom), colour)
        shapes.append((kind, box))
    return picture, shapes


def write_shapes(annotations: Path, count: int, seed: int) -> None:
    """Write COCO annotations, after their pictures, which go in a folder of the same name."""
    folder = annotations.with_suffix("")
    ledger = Ledger(folder.parent, older_outputs.of_shapes(folder.parent), part="shapes")
    ledger.check(annotations)
    rng = np.random.RandomState(seed)
    images: list[dict[str, object]] = []
    objects: list[dict[str, object]] = []
    for number in range(1, count + 1):
        picture, shapes = _draw(rng)
        ledger.write(folder / f"{number:06d}.jpg", encoded(picture, ".jpg"))
        images.append({"id": number, "file_name": f"{number:06d}.jpg", "width": _SIDE, "height": _SIDE})
        for kind, box in shapes:
            x, y, width, height = np.concatenate([box[:2], box[2:] - box[:2]]).tolist()
            ids = {"id": len(objects) + 1, "image_id": number, "category_id": kind + 1}
            objects.append({**ids, "bbox": [x, y, width, height], "area": width * height, "iscrowd": 0})
    categories = [{"id": number, "name": name} for number, name in enumerate(_KINDS, start=1)]
    ledger.write(annotations, json.dumps({"images": images, "annotations": objects, "categories": categories}).encode())
