"""How the host finds the true shapes of a bounded model's results, and learns that a run has failed."""

from __future__ import annotations

from typing import Any, Container, Mapping, NamedTuple, Optional, Sequence

import numpy as np

from ipu.errors import DataError


class BoundError(DataError):
    """An input for which a bounded model has no right result."""


class Fault(NamedTuple):
    """The run has failed if the report holds `code` at `slot`.

    `kind` is "bound" if the data exceeds a bound of the user's, "shape" if the original model would fail too, and
    "python" if the module's Python would have taken another way than on the example.
    """

    slot: int
    code: int
    kind: str
    message: str


class Extents(NamedTuple):
    """Beside its results, the model gives one vector of integers: its report.

    Attributes:
        report: the name of that tensor.
        lengths: for each padded tensor and each of its axes, where the report has the true length.
        sites: for each node that decides a length, the room for it and the bytes of the largest tensor that follows.
    """

    report: str
    lengths: Mapping[str, Sequence[Optional[int]]]  # noqa: UP045
    faults: Sequence[Fault]
    sites: Mapping[str, Sequence[int]] = {}

    def renamed(self, names: Mapping[str, str]) -> Extents:
        """For those of the tensors that have a new name."""
        lengths = {names[name]: slots for name, slots in self.lengths.items() if name in names}
        return self._replace(report=names[self.report], lengths=lengths)

    def failures(self, results: Mapping[str, np.ndarray]) -> list[Fault]:
        report = results[self.report]
        return [fault for fault in self.faults if report[fault.slot] == fault.code]

    def trimmed(self, results: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        report, found = results[self.report].tolist(), dict(results)
        for name, slots in self.lengths.items():
            found[name] = results[name][tuple(slice(None if slot is None else report[slot]) for slot in slots)].copy()
        return found

    def finished(self, results: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        for fault in self.failures(results):
            raise BoundError(fault.message)
        return self.trimmed(results)

    def to_json(self) -> dict[str, Any]:
        return {**self._asdict(), "faults": [fault._asdict() for fault in self.faults]}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any], outputs: Container[str]) -> Extents:
        extents = cls(**{**fields, "faults": [Fault(**fault) for fault in fields["faults"]]})
        for name in (name for name in (extents.report, *extents.lengths) if name not in outputs):
            raise ValueError(f"the files disagree about the tensor {name}")
        return extents
