"""Telling which class of one list is which of another.

Names match exactly, or else ignoring letter case, spaces, underscores and hyphens. VOC's aeroplane, motorbike, sofa and
tvmonitor match COCO's airplane, motorcycle, couch and tv. A format without ids numbers its classes from 1, in the order
of their sorted names.
A class without a name is called by its id, and matched by that.
"""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from typing import Any, Iterable, Mapping

from ipu.errors import DataError

_VOC_TO_COCO = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
_SHOWN = 100


def class_name(typed: str) -> str:
    """A name without the stray or non-breaking spaces that would split one class in two."""
    return " ".join(typed.split())


def loose_name(name: str) -> str:
    """The same for "Dining table", "dining_table" and "diningtable", and for VOC's and COCO's word for one thing."""
    plain = re.sub(r"[\s_]+|(?<=\w)-(?=\w)", "", unicodedata.normalize("NFC", name).casefold())
    return _VOC_TO_COCO.get(plain, plain)


def is_nameless(key: object, name: str | None) -> bool:
    return not name or name == str(key)


def numbered(names: Iterable[str]) -> dict[int, str]:
    """Ids for a format that has only names."""
    return dict(enumerate(sorted(set(names)), start=1))


def distinct_names(categories: Mapping[Any, str]) -> list[str]:
    """Names for a report, with the id added where two classes share one."""
    counts = Counter(categories.values())
    return [name if counts[name] == 1 else f"{name} ({key})" for key, name in categories.items()]


class Labels:
    """Turns a file's category ids or names into positions in `categories`."""

    def __init__(self, categories: Mapping[int, str]) -> None:
        self.categories = categories
        self._names = list(map(class_name, categories.values()))
        self._by_id = {key: label for label, key in enumerate(categories)}
        # The later of two namesakes wins: Roboflow lists an empty parent class first, often under its child's name.
        self._by_name = {name: label for label, name in enumerate(self._names)}
        self._by_loose_name: dict[str, list[int]] = {}
        for name, label in self._by_name.items():
            self._by_loose_name.setdefault(loose_name(name), []).append(label)

    def match(self, key: int | None, name: str | None) -> int | None:
        """Names decide, since tools number the same classes differently. Where either has none, ids do."""
        by_id = None if key is None else self._by_id.get(key)
        name = class_name(name or "")
        if not name or (by_id is not None and self._names[by_id] == name):
            return by_id
        if name in self._by_name:
            return self._by_name[name]
        if len(alike := self._by_loose_name.get(loose_name(name), [])) == 1:
            return alike[0]
        if by_id is not None and (is_nameless(key, name) or is_nameless(key, self._names[by_id])):
            return by_id
        return None

    def find(self, key: int | None, name: str | None) -> int:
        label = self.match(key, name)
        if label is None:
            known = [f"{key} ({name})" for key, name in self.categories.items()]
            shown = ", ".join(known[:_SHOWN] + ["..."] * (len(known) > _SHOWN))
            raise DataError(f"the category {name or key!r} is not among the dataset's: {shown}.")
        return label
