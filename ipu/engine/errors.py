"""PopART's exceptions, in PopART's hierarchy. Here each is also an ipu.Error."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator

from ipu.engine.wording import popart_wording
from ipu.errors import DataError, Error, ShapeError


class popart_exception(Error):
    """`args[0]` is in PopART's words where those are known. Our own, which say more, then follow in `str`."""

    def __init__(self, *args: object) -> None:
        wording = popart_wording(args[0]) if args else ""
        super().__init__(*([wording] if wording else args))
        self._detail = f"\n{args[0]}" if wording else ""

    def __str__(self) -> str:
        return super().__str__() + self._detail


class popart_internal_exception(popart_exception):
    pass


class popart_runtime_error(popart_exception):
    pass


class OutOfMemoryException(popart_exception):
    pass


class poplibs_exception(Error):
    pass


class poplar_exception(Error):
    pass


class poplar_runtime_error(poplar_exception):
    pass


class poplar_application_runtime_error(poplar_runtime_error):
    pass


class poplar_system_runtime_error(poplar_runtime_error):
    pass


class poplar_recoverable_runtime_error(poplar_system_runtime_error):
    pass


class poplar_unrecoverable_runtime_error(poplar_system_runtime_error):
    pass


class poplar_unknown_runtime_error(poplar_system_runtime_error):
    pass


class NotSimulated(popart_exception, AttributeError):
    """Something that PopART has and the simulator does not."""


@contextmanager
def as_popart_exception() -> Iterator[None]:
    """Raise the builder's errors under the class that a PopART script catches."""
    try:
        yield
    except (ShapeError, DataError) as error:
        raise popart_exception(str(error)) from None


def require(condition: object, problem: str) -> None:
    if not condition:
        raise popart_exception(problem)
