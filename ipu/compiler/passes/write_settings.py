"""Writing into the graph the settings that the estimate relies on: memory proportions, partials and serialisation."""

from __future__ import annotations

from ipu.compiler.passes.target import Target
from ipu.compiler.planning.plan import PlanError
from ipu.compiler.planning.planner import choose_proportion, layout_of
from ipu.ir.graph import Module


def write_settings(module: Module, target: Target) -> Module:
    """An attribute that the user gave a node stands."""
    layout = layout_of(module.graph, target.conditions_of(module.graph))
    count, listed = max(layout.ipus, default=0) + 1, target.settings.listed
    if listed and len(listed) != count:
        raise PlanError(
            f"There are {len(listed)} memory proportions for {count} IPU{'s' * (count > 1)}. Give one, or one for each."
        )
    proportions = {ipu: choose_proportion(layout, ipu) for ipu in set(layout.ipus)}
    pairs = [
        pair
        for (start, stop), ipu in zip(layout.spans, layout.ipus)
        for index in range(start, stop)
        for pair in layout.work.attributes(index, proportions[ipu])
    ]
    for node, price in pairs:
        node.attrs.update({**price.attrs, **node.attrs} if price.attrs else ())
    return module
