"""Lines of words and numbers, the form of KITTI's and YOLO's text files and of VOC's results."""

from __future__ import annotations

import math
from typing import Iterator

from ipu.errors import DataError
from ipu.files import PathLike

_MAX_LINE = 1 << 16


def word_lines(path: PathLike) -> Iterator[tuple[str, list[str]]]:
    """The place and the words of each line that has any."""
    return ((where, line.split()) for where, line in text_lines(path))


def text_lines(path: PathLike) -> Iterator[tuple[str, str]]:
    """The place and the stripped text of each line that is not blank."""
    with open(path, encoding="utf-8-sig") as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(_MAX_LINE), ""), start=1):
                if len(line) == _MAX_LINE:
                    raise DataError(f"{path}, line {number}: longer than the limit of {_MAX_LINE - 1:,} characters")
                if line := line.strip():
                    yield f"{path}, line {number}", line
        except UnicodeDecodeError as error:
            raise DataError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from error


def finite_numbers(words: list[str], where: str) -> list[float]:
    try:
        values = list(map(float, words))
    except ValueError as error:
        raise DataError(f"{where}: {error}. Expected numbers such as 1.5, with spaces between.") from error
    if not all(map(math.isfinite, values)):
        raise DataError(f"{where}: every number must be finite")
    return values
