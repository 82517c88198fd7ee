"""PopTorch's exceptions. Where it raises one of Python's own, ours is that as well as a poptorch.Error."""

from __future__ import annotations

from typing import Any

from ipu import errors
from ipu.engine.errors import NotSimulated


class Error(errors.Error):
    pass


class RecoverableError(Error):
    pass


class UnrecoverableError(Error):
    pass


class Unsupported(Error):
    """What PopTorch does not lower."""


class BadCall(Error, TypeError):
    pass


class Misused(Error, RuntimeError):
    pass


class FailedAssertion(Error, AssertionError):
    pass


class BadValue(Error, ValueError):
    pass


class Frozen(Error, AttributeError):
    pass


def require(condition: object, problem: str, kind: type[Error] = Error) -> None:
    if not condition:
        raise kind(problem)


class Partial:
    """A class of which the simulator has only a part."""

    def __getattr__(self, name: str) -> Any:
        raise NotSimulated(f"poptorch.{type(self).__name__}.{name} is not in the simulator")
