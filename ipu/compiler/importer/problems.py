"""What keeps a model off an IPU: one problem, and the error that lists them all."""

from __future__ import annotations

from typing import Iterable, NamedTuple

from ipu.errors import CompileError

BOUNDED = "`bounded=True` or --bounded accepts shapes that depend on the data."
CHECK_SHAPES = "Check the input shapes, and that ONNX Runtime runs the model with them."
_PLACES_SHOWN = 5


class Refusal(CompileError):
    """Raised while one node or input is lowered. The walk notes it and goes on, to find the others."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(f"{reason}. {remedy}")
        self.reason, self.remedy = reason, remedy


class Problem(NamedTuple):
    subject: str  # an op's type, "Input" or "Output"
    reason: str
    remedy: str
    places: tuple[str, ...]  # the names of the nodes or tensors

    def __str__(self) -> str:
        shown = ", ".join(map(repr, self.places[:_PLACES_SHOWN]))
        hidden = len(self.places) - _PLACES_SHOWN
        more = f" and {hidden:,} more" if hidden > 0 else ""
        return f"{self.subject}{' at ' if shown else ''}{shown}{more}: {self.reason}.\n    {self.remedy}"


def grouped(problems: Iterable[Problem]) -> list[Problem]:
    """Problems that differ only in their places, merged."""
    groups: dict[tuple[str, str, str], dict[str, None]] = {}
    for problem in problems:
        groups.setdefault(problem[:3], {}).update(dict.fromkeys(problem.places))
    return [Problem(*key, tuple(places)) for key, places in groups.items()]


class UnsupportedModel(CompileError):
    """A model that cannot be lowered. `problems` holds every reason."""

    def __init__(self, source: str, problems: list[Problem]) -> None:
        super().__init__("\n  ".join([f"{source} cannot run on an IPU:", *map(str, problems)]))
        self.problems = problems
