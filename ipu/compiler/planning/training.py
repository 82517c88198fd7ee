"""What the planner must know of a backward pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import AbstractSet

from ipu.ir.dtypes import Info
from ipu.ir.flat import Model
from ipu.ir.graph import Value

OPTIMIZERS = {"sgd": 0, "momentum": 1, "adam": 2}  # and the tensors of state that each keeps for a weight


@dataclass(frozen=True)
class Training:
    """How a forward graph will be trained.

    Args:
        loss: the name of the loss. For an imported model it may be empty, to have the loss found among the outputs.
        optimizer_states: float32 tensors that the optimizer keeps for each weight: 0 for plain SGD, 1 with
            momentum, 2 for Adam.
        accumulate: whether gradients are summed over micro-batches, which keeps one for each weight.
        recompute: whether the backward pass computes activations again instead of keeping them.
        frozen: variables that get no gradient, beside those that the graph marks so.
        accumulation: the micro-batches of each replica in a step. By default, the fewest that fill the pipeline.
    """

    loss: str
    optimizer_states: int = 0
    accumulate: bool = True
    recompute: bool = False
    frozen: AbstractSet[str] = frozenset()
    accumulation: int | None = None

    def changes(self, value: Value) -> bool:
        if value.origin and value.is_variable:
            return self.changes(value.origin)
        return value.is_variable and value.is_float and value.name not in self.frozen

    def optimizer_bytes(self, info: Info) -> int:
        """For one weight that is trained."""
        return self.accumulate * info.nbytes + 4 * self.optimizer_states * info.size

    def trains(self, name: str, model: Model) -> bool:
        return any(value.name == name and self.changes(value) for value in model.module.variables)

    def state_bytes(self, name: str, model: Model) -> int:
        return self.trains(name, model) * self.optimizer_bytes(model.info[name])
