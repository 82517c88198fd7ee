"""Everything that keeps an ONNX model off an IPU, found in one pass."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from typing import Any

from ipu.builder.ir import MAX_MODEL_BYTES, Info
from ipu.compiler.compilation import compile
from ipu.compiler.importer.inputs import Shapes
from ipu.compiler.importer.model import lower
from ipu.compiler.importer.problems import Problem
from ipu.compiler.importer.reading import Source, name_of, read_model
from ipu.compiler.plan import Plan, size
from ipu.errors import CompileError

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


def check(source: Source, shapes: Shapes | None = None, *, ipus: int | str = "auto", **options: Any) -> Findings:
    """Import and plan an ONNX file or ModelProto, listing problems instead of raising. `options` go to `compile`.

    A file that cannot be read as a model still raises.
    """
    lowered = lower(read_model(source), shapes, name_of(source))
    outputs, inputs = ({name: x.info for name, x in group.items()} for group in lowered.graph.subgraphs["default"])
    found = Findings(inputs, outputs, lowered.problems, list(map(str, lowered.notes)), lowered.unchecked)
    if found.problems:
        return found
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            bundle = compile(lowered.graph, ipus=ipus, **options)
        except CompileError as error:
            reason, *advice = str(error).rsplit("\n", 1)
            remedy = advice[0] if advice else "`ipu plan` shows more."
            found.problems.append(Problem("Plan", reason.rstrip("."), remedy, ()))
        else:
            found.plan, model = bundle.plan, bundle.subgraph().model
            total = sum(array.nbytes for array in (*model.variables.values(), *model.constants.values()))
            if total > MAX_MODEL_BYTES:
                reason = f"they take {size(total)}, and PopART's one file holds at most {size(MAX_MODEL_BYTES)}"
                found.problems.append(Problem("Weights", reason, "Try --precision float16.", ()))
    found.warnings += [str(warning.message) for warning in caught]
    return found
