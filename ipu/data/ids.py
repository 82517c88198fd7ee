"""Ids of pictures and classes, as different tools spell them.

`7`, `7.0` and `"7"` are one id, and `"07"` is another. An id that matches none exactly may match by its number, so a
result for image 12 finds `000012`. If `012` exists too, that is an error.
"""

from __future__ import annotations

import re
import reprlib
from collections import Counter
from contextlib import suppress
from functools import cached_property
from typing import Any, Iterable, Sequence

from ipu.errors import DataError

_PLAIN = re.compile(r"0|-?[1-9][0-9]{0,99}")
_PADDED = re.compile(r"\s*([0-9]{1,100})(\.0*)?\s*")


def normal_id(value: Any) -> int | str:
    """7, 7.0 and "7" are one id. "07" is another."""
    if type(value) is int:
        return value
    if isinstance(value, str):
        return int(value) if _PLAIN.fullmatch(value) else value
    with suppress(TypeError, ValueError, OverflowError):
        if int(value) == value:
            return int(value)
    raise DataError(f"{reprlib.repr(value)} is not an id")


class Ids:
    """Finds an id's position among distinct ids."""

    def __init__(self, ids: Iterable[Any]) -> None:
        self._positions = {normal_id(value): position for position, value in enumerate(ids)}

    def find(self, value: Any) -> int | None:
        """An exact spelling comes first. Failing that, 12 finds 000012, as COCO results hold such ids as numbers."""
        key = normal_id(value)
        if key in self._positions:
            return self._positions[key]
        alike = self._by_number.get(_number(key), [])
        if len(alike) > 1:
            raise DataError(f"the id {value!r} could be {alike[0]!r} or {alike[1]!r}. Write it with its leading zeros.")
        return self._positions[alike[0]] if alike else None

    @cached_property
    def _by_number(self) -> dict[int | str, list[int | str]]:
        found: dict[int | str, list[int | str]] = {}
        for key in self._positions:
            found.setdefault(_number(key), []).append(key)
        return found


def distinct_ids(ids: Sequence[int | str], positions: Iterable[int]) -> list[int | str]:
    """Pictures that share an id each get ID#POSITION. None keeps it, so no result that uses it can go astray."""
    counts = Counter(ids)
    return [key if counts[key] == 1 else f"{key}#{position}" for key, position in zip(ids, positions)]


def _number(key: int | str) -> int | str:
    padded = _PADDED.fullmatch(key) if isinstance(key, str) else None
    return int(padded[1]) if padded else key
