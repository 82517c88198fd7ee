"""Checking the fields of a config.json."""

from __future__ import annotations

import reprlib
from typing import Any, Mapping, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from typing_extensions import Annotated

from ipu.errors import DataError

MAX_LAYERS, MAX_SIZE = 1024, 2**24

Size = Annotated[int, Field(gt=0, le=MAX_SIZE)]
Layers = Annotated[int, Field(gt=0, le=MAX_LAYERS)]
Token = Annotated[int, Field(ge=0, le=MAX_SIZE)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
T = TypeVar("T", bound="Fields")


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, protected_namespaces=())


def checked(kind: type[T], given: Mapping[str, Any], source: str, spellings: Mapping[str, str] = {}) -> T:
    """`spellings` has the file's own name for a field, where that differs."""
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problem = error.errors()[0]
    field = str(problem["loc"][0])
    name = spellings.get(field, field)
    if problem["type"] == "missing":
        raise DataError(f"{source} has no {name}, which this model needs.")
    wanted = problem["msg"].replace("Input should be", "must be").replace("a valid integer", "a whole number")
    raise DataError(f"{source}: {name} {wanted}, not {reprlib.repr(given[field])}.")


def refusal(source: str, field: str, value: Any, advice: str = "") -> DataError:
    return DataError(
        f"{source} has {field} = {reprlib.repr(value)}, which would change the result and is not implemented. "
        + (advice or "Use a model without it.")
    )
