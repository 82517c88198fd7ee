"""What a module is compiled for, and the roles of the values that passes add."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Hashable, Mapping, Sequence

from ipu.builder.optimizers import EGDD, Accumulator
from ipu.compiler.planning.chips import Chip
from ipu.compiler.planning.execution import execution_of
from ipu.compiler.planning.settings import Conditions, Settings
from ipu.compiler.planning.training import Training
from ipu.ir.graph import PIPELINE_STAGE, Graph

# Inputs that the runtime fills.
NOT_PADDING = "not padding"  # true for a micro-batch that the user fed
TURN = "turn"  # the number of the entry point that runs, or -1 for padding
RATE = "learning rate"
DUE = "due"  # true when the accumulated gradients are to be applied
SHARED_CONSTANT = "constant"  # a variable only so that entry points can share it


@dataclass(frozen=True)
class Target:
    """The arguments of `ipu.compile`, and what a Session adds to them.

    Attributes:
        calibration: for each entry point that has any, the samples from which float16's ranges are measured.
        float32: for each entry point, the nodes that the conversion kept and why, by label. The pass fills it.
        places: stages to keep from an earlier plan, as the marks of each node by its label.
        optimizer: of a session that trains.
        replicas: those of all instances, which take micro-batches in turn.
        tensor_parallel: the replicas that work on each micro-batch together.
        sketch: the module's shapes were scaled and its constants were not, so it is only for estimates.
        writable: the host may write new weights, so PopART must not compile them in.
    """

    chip: Chip
    ipus: int | str | None = None
    layers: Sequence[str] = ()
    layers_per_ipu: Sequence[int] | None = None
    training: Training | None = None
    float16: bool = False
    keep_float32: Sequence[str] = ()
    calibration: Mapping[str, Sequence[dict[str, Any]]] = field(default_factory=dict, repr=False, compare=False)
    tolerance: float | None = None
    float32: dict[str, dict[str, str]] = field(default_factory=dict, repr=False, compare=False)
    places: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    optimizer: Accumulator | None = None
    replicas: int = 1
    tensor_parallel: int = 1
    writable: bool = False
    sketch: bool = False
    settings: Settings = field(default_factory=Settings)
    prices: dict[Hashable, Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def conditions(self) -> Conditions:
        counts: Any = {"replicas": self.replicas, "tensor_parallel": self.tensor_parallel}
        return Conditions(self.chip, self.training, settings=self.settings, prices=self.prices, **counts)

    def conditions_of(self, program: Graph) -> Conditions:
        """Once every pass has added its nodes. An optimizer that PopART lacks is then among them."""
        pipelined = any(PIPELINE_STAGE in node.attrs for node in program.nodes[:1])
        trains = self.optimizer is not None and not self.trains_in_graph
        execution = execution_of(program, pipelined=pipelined, training=trains, writable=self.writable)
        return replace(self.conditions, execution=execution, training=None if self.trains_in_graph else self.training)

    @property
    def trains_in_graph(self) -> bool:
        """Whether the optimizer is one that PopART lacks."""
        return self.optimizer is not None and isinstance(self.optimizer.optimizer, EGDD)
