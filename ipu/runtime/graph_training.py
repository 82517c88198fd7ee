"""Training with an optimizer that PopART lacks: an inference session runs the backward pass and the update."""

from __future__ import annotations

from typing import Any, Iterable

import numpy as np

from ipu import builder as bF
from ipu import instances
from ipu.builder.autodiff import differentiate
from ipu.builder.autodiff.walk import latest_place, place_of
from ipu.builder.ir import GRAPHCORE, PIPELINE_STAGE, Model
from ipu.builder.optimizers import EGDD
from ipu.builder.tensor import Tensor, emit
from ipu.errors import CompileError
from ipu.runtime.device import Device
from ipu.runtime.executable import Step
from ipu.runtime.training import Task, Trainer


class GraphTrainer(Trainer):
    """Each PopART step is one micro-batch of each replica, and every `accum_steps`-th changes the weights.

    Stages run one after another. In a pipeline, the early ones would compute with weights that are about to change.
    """

    optimizer: EGDD

    def __init__(self, task: Task, device: Device, replicas: int) -> None:
        subgraph, loss, trained, optimizer, recompute = task
        if recompute:
            raise CompileError(
                "PopART recomputes only in a backward pass of its own, so EGDD cannot take recompute=True."
            )
        for node in subgraph.model.nodes:
            if node.op == "Dropout" or (node.op == "BatchNormalization" and len(node.outputs) > 1):
                raise CompileError(
                    f"{node} trains only in PopART's TrainingSession, which lacks EGDD. Use SGD or Adam."
                )
        self.optimizer, self.accumulation = optimizer.optimizer, optimizer.accum_steps  # type: ignore[assignment]
        self._copies = replicas * instances.current().count
        super().__init__(subgraph, self._build(subgraph.model, loss, trained), optimizer, device, replicas)
        self.pipelined, self.step_size, self.runs_per_step = False, replicas, self.accumulation

    def _build(self, forward: Model, loss: str, trained: list[str]) -> Model:
        graph = bF.Graph(forward).copy()
        for node in graph.model.nodes:
            node.attrs.pop(PIPELINE_STAGE, None)
        homes = {name: place_of(node) for node in graph.model.nodes for name in node.inputs}
        effects = [node.outputs[0] for node in forward.nodes if node.op == "CopyVarUpdate"]
        with graph, bF.name_scope(graph.builder.unique_name("optimizer")):
            y = Tensor(loss)
            gradients = differentiate(y, trained, bF.constant(np.full(y.shape, self.optimizer.loss_scaling), y.dtype))
            rate, due = bF.placeholder("float32", [], "learning_rate"), bF.placeholder("bool", [], "due")
            self._rate_input, self._due_input, self.slots = rate.name, due.name, {}
            changes = []
            for name in trained:
                with graph.builder.settings(homes[name]):
                    changes += self._changes(Tensor(name), gradients[name], rate, due)
            with graph.builder.settings(latest_place(graph, [y])):
                ready = _true_after([*(new for _, new in changes), *map(Tensor, forward.outputs)])
            for old, new in changes:
                with graph.builder.settings(latest_place(graph, [new])):
                    effects.append(bF.assign(old, bF.where(ready, new, old)).name)
        return graph.model.prune(forward.outputs, effects)

    def _changes(self, weight: Tensor, gradient: Tensor, rate: Tensor, due: Tensor) -> list[tuple[Tensor, Tensor]]:
        """(variable, next value) for a weight and its slots."""
        starts = self.optimizer.initial_slots(weight.shape)
        if self.accumulation > 1:
            starts["accumulator"] = (weight.shape, 0)
        slots = {
            slot: bF.variable(np.full(shape, value, np.float32), f"{weight.name}/{slot}")
            for slot, (shape, value) in starts.items()
        }
        self.slots[weight.name] = {slot: tensor.name for slot, tensor in slots.items()}
        total = gradient.cast("float32")
        if self._copies > 1:
            total = emit("ReplicatedAllReduce", total, domain=GRAPHCORE)
        total = total + slots["accumulator"] if self.accumulation > 1 else total
        scale = self.optimizer.loss_scaling * self.accumulation * self._copies
        step, values = self.optimizer.update(total if scale == 1 else total / scale, slots, rate)
        changes = [(weight, (weight.cast("float32") - step).cast(weight.dtype))]
        changes += [(slots[slot], value) for slot, value in values.items()]
        if self.accumulation == 1:
            return changes
        return [
            *((old, bF.where(due, new, old)) for old, new in changes),
            (slots["accumulator"], bF.where(due, 0, total)),
        ]

    def options(self) -> Any:
        options = super().options()
        options.constantWeights = False
        return options

    def _set_rate(self, step: Step, rate: float) -> None:
        step.buffers[self._rate_input][:] = rate
        if self.accumulation > 1:
            step.buffers[self._due_input][:] = self._runs + 1 == self.accumulation


def _true_after(tensors: Iterable[Tensor]) -> Tensor:
    """True, computed from all of `tensors`.

    Only in training does PopART put a variable's update after its readers (willow/src/ir.cpp, setVarUpdateConstraints).
    Here each update must wait for them through its data.
    """
    firsts = []
    for tensor in tensors:
        if tensor.size:
            with tensor.graph.builder.settings(latest_place(tensor.graph, [tensor])):
                firsts.append(tensor.reshape(-1)[:1].cast("float32"))
    undefined = bF.isnan(bF.sum(bF.concat(firsts)))
    return undefined | ~undefined
