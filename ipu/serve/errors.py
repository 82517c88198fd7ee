"""Whose fault a failure is, and the status that says so."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator

from pydantic import ValidationError

from ipu.errors import CompileError, Error
from ipu.runtime.device import is_fault_of_input


class Refused(Error):
    """A request that gets an error. `param` and `code` are those of OpenAI's errors."""

    def __init__(self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


def is_bad_input(error: BaseException) -> bool:
    """A shape that cannot be compiled is the request's fault too."""
    return is_fault_of_input(error) or isinstance(error, CompileError)


@contextmanager
def naming_fields(where: str = "") -> Iterator[None]:
    """Turn the first complaint of a pydantic model into a refusal. `where` is the model's own path."""
    try:
        yield
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        field = (where + ".".join(map(str, first["loc"]))).rstrip(".")
        if first["type"] == "extra_forbidden":
            raise Refused(f"{field!r} is not supported.", param=field, code="unsupported_parameter") from None
        problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        raise Refused(f"{field or 'The request'}: {problem}.", param=field or None) from None
