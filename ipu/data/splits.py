"""The names of a dataset's splits."""

from __future__ import annotations

import re
from typing import Collection

from ipu.errors import DataError

HOW_TO_CHOOSE = "Choose one with --split (split= in Python)."
_WORD = re.compile(r"(?<![a-z])(?:(train)(?:ing)?|(val)(?:id|idation)?|(test)(?:ing)?)(?![a-z])")


def split_in(name: str) -> str | None:
    """ "train", "val" or "test", if that is a word of a name such as val2017, valid or obj_train_data."""
    word = _WORD.search(name.lower())
    return word[word.lastindex or 0] if word else None


def is_split(name: str, split: str) -> bool:
    """Whether a name is that of `split`. val, valid and validation are one."""
    return name.lower() == split.lower() or (bool(_WORD.fullmatch(split.lower())) and split_in(name) == split_in(split))


def choose_split(names: Collection[str], split: str, source: object) -> str:
    fitting = [name for name in names if name == split] or [name for name in names if is_split(name, split)]
    if len(fitting) != 1:
        amount = "more than one" if fitting else "no"
        others = f"Its splits are {', '.join(names)}. {HOW_TO_CHOOSE}" if names else "It names no splits at all."
        raise DataError(f"{source} has {amount} split {split!r}. {others}")
    return fitting[0]
