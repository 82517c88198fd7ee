"""Everything that keeps a model off an IPU, found in one pass."""

from __future__ import annotations

import warnings
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Iterator, Mapping

from ipu.compiler.bundle.advice import shortfall
from ipu.compiler.compilation import compile
from ipu.compiler.importer.model import bounds_of
from ipu.compiler.importer.problems import Problem
from ipu.compiler.importer.pytorch import is_shapes, is_torch
from ipu.compiler.importer.sources import lower_source
from ipu.compiler.losses import with_loss
from ipu.compiler.planning.plan import OverflowEstimate, Plan, PlanError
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
        bounds: for each node that makes a length from the data, the room that it has.
    """

    inputs: dict[str, Info]
    outputs: dict[str, Info]
    problems: list[Problem]
    warnings: list[str] = field(default_factory=list)
    unchecked: int = 0
    plan: Plan | None = None
    bounds: dict[str, int] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return not self.problems


def check(
    source: Any,
    shapes: Any = None,
    *,
    ipus: int | str = "auto",
    constants: Mapping[str, Any] | None = None,
    check: bool = True,
    bounded: bool = False,
    bounds: Mapping[str, int] | None = None,
    **options: Any,
) -> Findings:
    """Import and plan an ONNX or a torch model, as `compile` takes them, listing problems instead of raising.

    `shapes` fixes the sizes of inputs. For a torch module, example inputs may stand in its place.
    `options` go to `compile`. A file that cannot be read as a model still raises.
    """
    examples, shapes = (shapes, None) if is_torch(source) and not is_shapes(shapes) else (None, shapes)
    with _noting_warnings() as doubts:
        given: Any = {"check": check, "trains": bool(options.get("training")), "bounds": bounds_of(bounded, bounds)}
        lowered = lower_source(source, examples, shapes, constants, **given)
    outputs, inputs = ({name: x.info for name, x in group.items()} for group in lowered.graph.subgraphs["default"])
    found = Findings(inputs, outputs, lowered.problems, [*map(str, lowered.notes), *doubts], lowered.unchecked)
    if extents := lowered.graph.imported.extents:
        found.bounds = {site: room for site, (room, _) in extents.sites.items()}
    if found.problems:
        return found
    with _noting_warnings() as caught:
        try:
            warnings.simplefilter("ignore", OverflowEstimate)
            training = options.get("training") and with_loss(lowered.graph, options["training"])
            subgraph = compile(lowered.graph, ipus=ipus, **{**options, "training": training}).subgraph()
            if not subgraph.plan.fits:
                raise PlanError(
                    f"it is estimated to overflow: {shortfall(subgraph.plan)}", subgraph.plan, subgraph.advice
                )
            found.plan = subgraph.plan
            if found.plan.verdict == "tight":
                found.warnings.append(f"It may not fit: {shortfall(found.plan)}\n{subgraph.advice()}")
        except CompileError as error:
            reason, advice = (error.reason, error.advice) if isinstance(error, PlanError) else (str(error), "")
            found.problems.append(Problem("Plan", reason.rstrip("."), advice or "`ipu plan` shows more.", ()))
    found.warnings += caught
    return found


@contextmanager
def _noting_warnings() -> Iterator[list[str]]:
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield messages
    messages += (str(warning.message) for warning in caught if issubclass(warning.category, UserWarning))
