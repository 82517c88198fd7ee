"""Filling dataclasses from a user's file. pydantic checks it, and what it finds is put in the words of a config."""

from __future__ import annotations

import dataclasses
import difflib
import reprlib
from typing import Any, Iterator, Mapping, Sequence, TypeVar

from pydantic import TypeAdapter, ValidationError

from ipu.errors import DataError

T = TypeVar("T")
# What a value must be, by the type of pydantic's error. The fields are those of the error's context.
_WANTED = {
    "bool_type": "true or false",
    "dataclass_type": "a section, [{key}]",
    "finite_number": "finite",
    "float_type": "a number",
    "greater_than_equal": "at least {ge:,.10g}",
    "int_type": "a whole number",
    "less_than": "below {lt:.3g}",
    "less_than_equal": "at most {le:,.10g}",
    "literal_error": "one of {expected}",
    "multiple_of": "a multiple of {multiple_of}",
    "string_type": "text in quotes",
    "too_long": "a list of {max_length} values",
    "tuple_type": "a list",
}


def fill(kind: type[T], table: Any, source: str) -> T:
    """An instance of `kind` from nested dicts. One DataError lists all that is wrong with them."""
    try:
        return TypeAdapter(kind).validate_python(table)
    except ValidationError as error:
        raise DataError(f"{source}:" + "".join(f"\n  {_explain(kind, each)}" for each in error.errors())) from None


def _explain(kind: Any, problem: Mapping[str, Any]) -> str:
    place, given = problem["loc"], reprlib.repr(problem["input"])
    key = ".".join(part for part in place if isinstance(part, str)) or "settings"
    if problem["type"] == "unexpected_keyword_argument":
        return f"{key} is not a known key. {_advice(kind, place)}"
    if place and isinstance(place[-1], int):
        key = f"value {place[-1] + 1} of {key}"
    if problem["type"] == "missing":
        return f"{key} is missing."
    if problem["type"] not in _WANTED:
        return f"{key} cannot be {given}: {problem['msg']}."
    return f"{key} must be {_WANTED[problem['type']].format(key=key, **problem.get('ctx', {}))}, not {given}."


def _keys(kind: Any) -> Iterator[tuple[str, ...]]:
    for field in dataclasses.fields(kind):
        yield (field.name,)
        if dataclasses.is_dataclass(field.type):
            yield from ((field.name, *key) for key in _keys(field.type))


def _advice(kind: Any, unknown: Sequence[str]) -> str:
    """The key that was meant may be in another section."""
    siblings = [key for key in _keys(kind) if key[:-1] == unknown[:-1]]
    by_name = {key[-1]: ".".join(key) for key in (*_keys(kind), *siblings)}
    close = difflib.get_close_matches(unknown[-1].lower()[:100], list(by_name), n=1)
    return f"Did you mean {by_name[close[0]]}?" if close else f"The keys here are {', '.join(k[-1] for k in siblings)}."
