"""Filling dataclasses from a user's file, with every key, type and range checked.

Annotations in those classes are evaluated, so they use `typing`'s names, which Python 3.8 understands.
"""

from __future__ import annotations

import dataclasses
import difflib
import math
import reprlib
import typing
from typing import Any, Iterator, Literal, Mapping, TypeVar, Union

from ipu.errors import DataError

T = TypeVar("T")
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text in quotes"}


def option(default: Any = dataclasses.MISSING, *, low: float = -math.inf, high: float = math.inf, step: int = 0) -> Any:
    """A field whose numbers lie from `low` to `high` and, with a `step`, are multiples of it."""
    return dataclasses.field(default=default, metadata={"low": low, "high": high, "step": step})


def fill(kind: type[T], table: Any, source: str) -> T:
    """An instance of `kind` from nested dicts. One DataError lists all that is wrong with them."""
    reader = _Reader(list(_keys(kind, "")))
    result = reader.section(kind, table, "")
    if reader.problems:
        raise DataError(f"{source}:" + "".join(f"\n  {problem}" for problem in reader.problems))
    return result


def _keys(kind: Any, prefix: str) -> Iterator[str]:
    for name, hint in typing.get_type_hints(kind).items():
        yield prefix + name
        if dataclasses.is_dataclass(hint):
            yield from _keys(hint, f"{prefix}{name}.")


class _Reader:
    def __init__(self, keys: list[str]) -> None:
        self.keys = keys
        self.problems: list[str] = []

    def section(self, kind: Any, table: Any, prefix: str) -> Any:
        if not isinstance(table, Mapping):
            self.problems.append(f"{prefix[:-1]} must be a section, [{prefix[:-1]}], not {reprlib.repr(table)}.")
            return None
        hints, values, known_problems = typing.get_type_hints(kind), {}, len(self.problems)
        self.problems += [self.unknown(prefix, name, list(hints)) for name in table if name not in hints]
        for field in dataclasses.fields(kind):
            hint, key = hints[field.name], prefix + field.name
            if dataclasses.is_dataclass(hint):
                values[field.name] = self.section(hint, table.get(field.name, {}), f"{key}.")
            elif field.name in table:
                try:
                    values[field.name] = _convert(hint, table[field.name], field.metadata)
                except ValueError as error:
                    self.problems.append(f"{key} must be {error}, not {reprlib.repr(table[field.name])}.")
            elif field.default is dataclasses.MISSING:
                self.problems.append(f"{key} is missing.")
        return kind(**values) if len(self.problems) == known_problems else None

    def unknown(self, prefix: str, name: str, siblings: list[str]) -> str:
        """The key that was meant may be in another section."""
        by_name = {key.rpartition(".")[2]: key for key in (*self.keys, *(prefix + name for name in siblings))}
        close = difflib.get_close_matches(name.lower()[:100], list(by_name), n=1)
        advice = f"Did you mean {by_name[close[0]]}?" if close else f"The keys here are {', '.join(siblings)}."
        return f"{prefix}{name} is not a known key. {advice}"


def _convert(hint: Any, value: Any, limits: Mapping[str, float]) -> Any:
    """`value` as `hint`, or a ValueError that says what was expected."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Union:  # Optional
        return None if value is None else _convert(arguments[0], value, limits)
    if origin is Literal:
        if not isinstance(value, str) or value.lower() not in arguments:
            raise ValueError(f"one of {', '.join(arguments)}")
        return value.lower()
    if origin is tuple:
        count = None if arguments[-1] is Ellipsis else len(arguments)
        if not isinstance(value, (list, tuple)) or count not in (None, len(value)):
            raise ValueError(f"a list of {count} values" if count else "a list")
        try:
            return tuple(_convert(arguments[0], item, limits) for item in value)
        except ValueError as error:
            raise ValueError(f"a list in which each is {error}") from None
    if type(value) is not hint and (hint, type(value)) != (float, int):
        raise ValueError(_KINDS[hint])
    if hint in (int, float):
        _check_range(value, **limits)
    return hint(value)


def _check_range(value: float, low: float, high: float, step: float) -> None:
    if not (low <= value <= high and abs(value) < 2**63):
        raise ValueError(f"from {low:g} to {high:g}" if high < math.inf else f"finite and at least {low:g}")
    if step and value % step:
        raise ValueError(f"a multiple of {step}")
