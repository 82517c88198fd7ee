"""What a reader is asked for, and what it finds wrong on the way."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Mapping

from ipu.errors import DataError

_EXAMPLES = 5


@dataclass
class Finding:
    severity: str  # an "error" stops a run; a "warning" is read in a way that may not be meant
    what: str
    count: int = 0
    examples: list[str] = field(default_factory=list)


class Findings:
    """Counts faults by kind. Unless it is `tolerant`, the first error is raised."""

    def __init__(self, tolerant: bool = False) -> None:
        self._tolerant = tolerant
        self._found: dict[tuple[str, str], Finding] = {}

    def error(self, what: str, example: object, count: int = 1) -> None:
        """If this returns, the reader leaves the faulty part out and goes on."""
        if not self._tolerant:
            raise DataError(str(example)) from None
        self._add("error", what, example, count)

    def warn(self, what: str, example: object, count: int = 1) -> None:
        self._add("warning", what, example, count)

    def listed(self) -> list[Finding]:
        """Errors first."""
        return sorted(self._found.values(), key=lambda finding: finding.severity)

    def _add(self, severity: str, what: str, example: object, count: int) -> None:
        if (severity, what) not in self._found:
            self._found[severity, what] = Finding(severity, what)
        finding = self._found[severity, what]
        finding.count += count
        if len(finding.examples) < _EXAMPLES and str(example) not in finding.examples:
            finding.examples.append(str(example))


@dataclass(frozen=True)
class Request:
    """`open_dataset`'s arguments, and those that only our own commands give."""

    images: Path | None = None
    categories: Mapping[int, str] | None = None
    split: str | None = None
    usual_split: str = "train"  # for a dataset that has splits, if `split` is not given
    outlines: bool = False  # keep what masks are drawn from, which takes many times the memory of the boxes
    findings: Findings = field(default_factory=Findings)
