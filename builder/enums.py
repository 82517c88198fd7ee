"""The base of PopART's enums."""

from __future__ import annotations

import enum
from typing import Any


class Enum(enum.Enum):
    """Converts to and from its C++ number, as an enum of pybind11 does. Members are listed in that order."""

    def __index__(self) -> int:
        return list(type(self)).index(self)

    @classmethod
    def _missing_(cls, value: Any) -> Any:
        return next((member for member in cls if int(member) == value), None)
