"""Whose fault a failure is, and the status that says so."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator

from pydantic import ValidationError

from ipu.errors import CompileError, DataError, Error, ShapeError


class Refused(Error):
    """A request that gets an error. `param` and `code` are those of OpenAI's errors."""

    def __init__(self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


def _is(error: BaseException, name: str) -> bool:
    """By name, since the SDK's PopART and the simulator each have a class of their own."""
    return any(kind.__name__ == name for kind in type(error).__mro__)


def is_bad_input(error: BaseException) -> bool:
    return isinstance(error, (DataError, ShapeError, CompileError)) or _is(error, "poplar_application_runtime_error")


def is_device_lost(error: BaseException) -> bool:
    """After such an error the IPUs run nothing until they are attached again."""
    return _is(error, "poplar_system_runtime_error")


@contextmanager
def naming_fields() -> Iterator[None]:
    """Turn the first complaint of a pydantic model into a refusal."""
    try:
        yield
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        field = ".".join(map(str, first["loc"]))
        if first["type"] == "extra_forbidden":
            raise Refused(f"{field!r} is not supported.", param=field, code="unsupported_parameter") from None
        problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise Refused(f"{field or 'The request'}: {problem}.", param=field or None) from None
