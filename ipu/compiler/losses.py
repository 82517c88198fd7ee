"""Finding the loss of an imported model that is planned for training."""

from __future__ import annotations

import warnings
from dataclasses import replace

from ipu import builder as bF
from ipu.compiler.planning.training import Training
from ipu.errors import CompileError

STAND_IN = "stand_in_loss"


def with_loss(graph: bF.Graph, training: Training) -> Training:
    """Make the loss the graph's only output. `training.loss` names an output, or is empty to have one found."""
    if "default" not in graph.subgraphs:
        raise CompileError('The loss is looked for in the subgraph "default", which the graph lacks. Name the loss.')
    outputs, feeds = graph.subgraphs["default"]
    floats = {name: x for name, x in outputs.items() if x.dtype.kind == "f"}
    scalars = [name for name, x in floats.items() if x.size == 1]
    name = training.loss or ("loss" if "loss" in scalars else scalars[0] if len(scalars) == 1 else "")
    listed = ", ".join(f"{key!r} ({x.info})" for key, x in outputs.items())
    if name not in scalars and (name or scalars or not floats):
        problem = f"{name!r} is not one" if name else "it is not clear which is meant"
        raise CompileError(
            f"The loss must be an output with one float, and {problem}. Name it with --loss: the outputs are {listed}."
        )
    if not name:
        warnings.warn("The model has no loss among its outputs, so their mean stands in for one.", stacklevel=4)
        with graph:
            total = bF.sum(bF.stack([bF.mean(x).cast("float32") for x in floats.values()]))
            outputs = {(name := STAND_IN): bF.identity(total)}
    graph.subgraphs["default"] = ({name: outputs[name]}, feeds)
    return replace(training, loss=outputs[name].name)
