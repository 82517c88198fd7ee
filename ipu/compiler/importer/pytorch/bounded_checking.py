"""Comparing a bounded import with the eager module.

The graph's tensors are padded, so the op at fault cannot be found among them. A difference counts as one only if
the module itself is steady on that input.
"""

from __future__ import annotations

import functools
from typing import Any, Sequence

import torch

from ipu.compiler.importer.aten.tensors import array_from
from ipu.compiler.importer.problems import Problem
from ipu.compiler.importer.pytorch.blame import meets_ties
from ipu.compiler.importer.pytorch.checking import REMEDY, UNREMARKABLE, Comparison, describe_difference
from ipu.compiler.importer.pytorch.samples import Batch
from ipu.compiler.importer.pytorch.watching import Run, Tracker, name_of
from ipu.ir.extents import Extents, Fault

_JITTERS = (1e-5, 1e-4, 1e-4)  # of each input, well above what rounding does


class BoundedComparison(Comparison):
    @property
    def _extents(self) -> Extents:
        return self._graph.imported.extents  # type: ignore[return-value]

    def problem(self, *, thorough: bool) -> Problem | None:
        return super().problem(thorough=thorough or any(fault.kind == "python" for fault in self._extents.faults))

    def _compare(self, batches: Sequence[Batch], run: Run, which: str) -> Problem | None:
        results = {value.name: array for value, array in self._results(batches, which).items()}
        failures, trimmed = self._extents.failures(results), self._extents.trimmed(results)
        found = {name: trimmed[value.name] for name, value in self._outputs.items()}
        if any(fault.kind == "bound" for fault in failures):
            self.doubts += [f"the example exceeds a bound: {failures[0].message[:-1]}"] * (len(batches) == 1)
            return None
        wrong = self._wrong(run, found, self._share)
        is_shown = bool(wrong) and self._is_steady(batches, run)
        if fatal := [fault for fault in failures if is_shown or not _is_branch(fault)]:
            reason, _, remedy = fatal[-1].message.partition(". ")
            return Problem("Python", f"on {which}, {reason.rstrip('.')}", remedy or REMEDY, ())
        if wrong and is_shown:
            reason = f"on {which}, the import differs from torch. {describe_difference(wrong, run, found, self._share)}"
            return Problem("Output", reason, REMEDY, ())
        if wrong:
            self.doubts.append(f"its {wrong!r} differs from torch's on {which}, where the module meets near ties")
        # Python went the other way, and the graph is right all the same. That way was only a shortcut.
        cleared = [fault for fault in failures if not wrong]
        faults = [fault for fault in self._extents.faults if fault not in cleared]
        self._graph.imported = self._graph.imported._replace(extents=self._extents._replace(faults=faults))
        self.runs.append(run)
        return None

    def _is_steady(self, batches: Sequence[Batch], run: Run) -> bool:
        generator, ties = torch.Generator().manual_seed(0), []  # type: ignore[var-annotated]
        self._eager.runs(batches, last=functools.partial(_TieFinder, ties=ties))
        for size in () if ties else _JITTERS:
            noise = (1 + size * torch.randn(x.shape, generator=generator) for x in batches[-1])
            batch = [(x * factor).to(x.dtype) if x.is_floating_point() else x for x, factor in zip(batches[-1], noise)]
            other = self._eager.runs([*batches[:-1], batch])[-1]
            if self._wrong(run, {k: array_from(x) for k, x in other.outputs.items()}, self._share * UNREMARKABLE):
                return False
        return not ties


def _is_branch(fault: Fault) -> bool:
    return fault.kind == "python" and fault.message.startswith("Python branches")


class _TieFinder(Tracker):
    def __init__(self, run: Run, varying: Any, *, ties: list[str]) -> None:
        super().__init__(run, varying)
        self._ties = ties

    def compute(self, op: Any, args: Any, kwargs: Any, varies: bool) -> Any:
        self._ties += [name_of(op)] * (varies and meets_ties(name_of(op), args))
        return op(*args, **kwargs)
