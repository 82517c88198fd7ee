"""What the backward pass adds to a forward graph's time and memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import AbstractSet, Sequence

from ipu.builder.ir import Model, Node
from ipu.compiler.costs import MATRIX_OPS, VIEWS, names, operands

# The gradients of these read the op's result; those of _KEEP_NOTHING read no tensor; all others read the inputs.
_KEEP_RESULT = names("Exp LogSoftmax Relu Sigmoid Softmax Sqrt Tanh")
_KEEP_NOTHING = VIEWS | names("Add AveragePool Cast GlobalAveragePool Neg Pad ReduceMean ReduceSum Scale Sub Sum Tile")
_KEEP_INDICES = names("DynamicSlice Gather")


@dataclass(frozen=True)
class Training:
    """How a forward graph will be trained.

    Args:
        loss: the name of the loss.
        optimizer_states: float32 tensors that the optimizer keeps for each weight: 0 for plain SGD, 1 with
            momentum, 2 for Adam, and 0 for state that is kept off the chip.
        accumulate: whether gradients are summed over micro-batches, which keeps one for each weight.
        recompute: whether the backward pass computes activations again instead of keeping them.
        frozen: variables that get no gradient, beside those that the graph marks so.
    """

    loss: str
    optimizer_states: int = 0
    accumulate: bool = True
    recompute: bool = False
    frozen: AbstractSet[str] = frozenset()

    def trains(self, name: str, model: Model) -> bool:
        return name in model.variables and name not in self.frozen and model.info[name].dtype.kind == "f"

    def state_bytes(self, name: str, model: Model) -> int:
        info = model.info[name]
        return self.trains(name, model) * (self.accumulate * info.nbytes + 4 * self.optimizer_states * info.size)


def differentiated(nodes: Sequence[Node], model: Model, training: Training) -> set[Node]:
    """The nodes on a path from a trained weight to the loss."""
    varying = {name for name in model.variables if training.trains(name, model)}
    for node in nodes:
        if node.op != "Detach" and not varying.isdisjoint(node.inputs):
            varying.update(name for name in node.outputs if name and model.info[name].dtype.kind == "f")
    wanted, found = {training.loss} & varying, set()
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            found.add(node)
            wanted.update(varying.intersection(node.inputs))
    return found


def kept_for_backward(node: Node) -> list[str]:
    if node.op in _KEEP_NOTHING:
        return []
    if node.op in _KEEP_RESULT:
        return node.outputs[:1]
    return node.inputs[1:2] if node.op in _KEEP_INDICES else operands(node)


def backward_cycles(node: Node, forward: float) -> float:
    """A product has a gradient for each of its two operands, and each costs as much as the product."""
    return forward * (2 if node.op in MATRIX_OPS else 1.5)
