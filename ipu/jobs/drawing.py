"""Drawing labelled boxes on a photograph."""

from __future__ import annotations

import colorsys
import io
from typing import Iterable, Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_GOLDEN_TURN = 0.618034  # steps of this much hue keep neighbouring categories far apart


def draw_boxes(
    photo: np.ndarray, found: Iterable[tuple[Sequence[float], float, int]], names: Mapping[int, str]
) -> Image.Image:
    """`found` holds (x1, y1, x2, y2) boxes with their score and category, best first. The best end up on top."""
    picture = Image.fromarray(photo).copy()
    pen = ImageDraw.Draw(picture)
    line = max(2, round(max(picture.size) / 320))
    font = ImageFont.load_default(size=max(12, round(max(picture.size) / 45)))
    rows = [(*row, _colour(row[2])) for row in found][::-1]
    for box, _, _, colour in rows:
        pen.rectangle(list(box), outline=colour, width=line)
    for box, score, category, colour in rows:
        label = f"{names[category]} {score:.2f}"
        _, _, width, height = (side + 2 * line for side in pen.textbbox((0, 0), label, font=font))
        left, top = max(0, min(box[0], picture.width - width)), max(0, box[1] - height)
        pen.rectangle([left, top, left + width, top + height], fill=colour)
        pen.text((left + line, top + line / 2), label, fill="black", font=font)
    return picture


def _colour(category: int) -> tuple[int, ...]:
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb(category * _GOLDEN_TURN % 1, 0.65, 1))


def encoded(picture: Image.Image, suffix: str) -> bytes:
    """A PNG or a JPEG. Saving straight to a file, Pillow does not notice a last write that a full disk cuts short."""
    buffer = io.BytesIO()
    picture.save(buffer, "PNG" if suffix.lower() == ".png" else "JPEG", quality=90, compress_level=1)
    return buffer.getvalue()
