"""Telling the files that the first release wrote, which kept no ledger, from the user's own beside them."""

from __future__ import annotations

import functools
import io
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Iterator

from PIL import Image

_FIRST_RESULT = re.compile(rb'\[\{"image_id": [^{}]+, "file_name": ".*?", "category_id": [^{}]+, "bbox": \[')
_LAST_SHAPE = b'{"id": 3, "name": "triangle"}]}'


def of_detection(results: Path, pictures: Path, has_journal: bool) -> Iterator[Path]:
    """The results, and the pictures that they name."""
    if _are_results(results, has_journal):
        yield results
        with suppress(ValueError, LookupError, TypeError):
            names = {row["file_name"] + end for row in json.loads(results.read_bytes()) for end in ("", ".jpg")}
            named = (path for path in pictures.rglob("*") if str(path.relative_to(pictures)) in names)
            yield from filter(_is_our_picture, named)


def like_pictures(results: Path, pictures: Path, has_journal: bool) -> Iterator[Path]:
    """Nothing lists the pictures of the runs before its last, so they are known only by how they are encoded."""
    if has_journal or _are_results(results, has_journal):
        yield from filter(_is_our_picture, pictures.rglob("*"))


def _are_results(path: Path, has_journal: bool) -> bool:
    start = _start(path, 8192)
    return bool(_FIRST_RESULT.match(start)) or (has_journal and start == b"[]")


def of_shapes(folder: Path) -> Iterator[Path]:
    yield from (path for path in folder.glob("*.json") if path.is_file() and path.read_bytes().endswith(_LAST_SHAPE))
    yield from filter(_is_our_picture, folder.glob(f"*/{'[0-9]' * 6}.jpg"))


def _is_our_picture(path: Path) -> bool:
    """Pillow's RGB with no metadata: a PNG at the fastest compression, or a JPEG of quality 90."""
    start = _start(path, len(_jpeg_start()))
    if start.startswith(b"\x89PNG"):
        return start[24:26] == b"\x08\x02" and start[37:43] == b"IDAT\x78\x01"
    return start == _jpeg_start()


@functools.lru_cache(maxsize=None)
def _jpeg_start() -> bytes:
    """All that comes before the picture's size."""
    buffer = io.BytesIO()
    Image.new("RGB", (1, 1)).save(buffer, "JPEG", quality=90)
    return buffer.getvalue().partition(b"\xff\xc0")[0]


def _start(path: Path, size: int) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(size)
