"""Everything that keeps an ONNX model off an IPU, found in one pass."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from typing import Any

from ipu.compiler.compilation import compile
from ipu.compiler.importer.model import lower
from ipu.compiler.importer.problems import Problem
from ipu.compiler.importer.pytorch import call_of, is_torch, lower_torch
from ipu.compiler.importer.reading import Source, read_model
from ipu.compiler.planning.plan import Plan, PlanError
from ipu.errors import CompileError
from ipu.ir.dtypes import Info

__all__ = ["Findings", "check"]


@dataclass
class Findings:
    """What `check` found.

    Attributes:
        problems: each with a `subject`, the `places` where it occurs, a `reason` and a `remedy`.
        warnings: what does not stop the model but should be known.
        unchecked: how many nodes come after a problem that hides their shapes, and so were checked by op alone.
        plan: the split, if there is no problem.
    """

    inputs: dict[str, Info]
    outputs: dict[str, Info]
    problems: list[Problem]
    warnings: list[str] = field(default_factory=list)
    unchecked: int = 0
    plan: Plan | None = None

    @property
    def ok(self) -> bool:
        return not self.problems


def check(source: Source, shapes: Any = None, *, ipus: int | str = "auto", **options: Any) -> Findings:
    """Import and plan an ONNX file, a ModelProto or a torch module, listing problems instead of raising.

    `shapes` fixes the sizes of inputs. For a torch module, example inputs may stand in its place.
    `options` go to `compile`. A file that cannot be read as a model still raises.
    """
    lowered = lower_torch(call_of(source, shapes, None)) if is_torch(source) else lower(read_model(source), shapes)
    outputs, inputs = ({name: x.info for name, x in group.items()} for group in lowered.graph.subgraphs["default"])
    found = Findings(inputs, outputs, lowered.problems, list(map(str, lowered.notes)), lowered.unchecked)
    if found.problems:
        return found
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            found.plan = compile(lowered.graph, ipus=ipus, **options).plan
        except CompileError as error:
            reason, advice = (error.reason, error.advice) if isinstance(error, PlanError) else (str(error), "")
            found.problems.append(Problem("Plan", reason.rstrip("."), advice or "`ipu plan` shows more.", ()))
    found.warnings += [str(warning.message) for warning in caught]
    return found
