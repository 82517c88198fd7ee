"""Building the backward pass and the update into the graph, for an optimizer that PopART lacks."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

import numpy as np

from ipu import builder as bF
from ipu.builder.autodiff.walk import differentiate, latest_place
from ipu.builder.rewriting import rewrite
from ipu.builder.tensor import Tensor, emit
from ipu.compiler.passes.target import DUE, RATE, Target
from ipu.errors import CompileError
from ipu.ir.dtypes import FLOAT32, Info, onnx_code
from ipu.ir.graph import GRAPHCORE, IPU_NUMBER, PIPELINE_STAGE, Module, Node
from ipu.ir.record import is_assignment, record_of
from ipu.ir.updates import without_assignments


def add_egdd(module: Module, target: Target) -> Module:
    """An inference session then runs it, a micro-batch a step. The stages take turns: in a pipeline, the early ones
    would compute with weights that are about to change.
    """
    if not (target.trains_in_graph and target.training and target.optimizer):
        return module
    graph, training = module.graph, target.training
    if training.recompute:
        raise CompileError("PopART recomputes only in a backward pass of its own, so EGDD cannot take recompute=True.")
    for node in graph.walk():
        if record_of(node).writes(node) and not is_assignment(node):
            raise CompileError(f"{node} trains only in PopART's TrainingSession, which lacks EGDD. Use SGD or Adam.")
        node.attrs.pop(PIPELINE_STAGE, None)
    rewrite(module, _drawing)
    homes = {value: node.place for node in graph.nodes for value in node.reads}
    trained = sorted(filter(training.changes, module.variables), key=lambda x: homes[x].get(IPU_NUMBER, 0))
    with bF.Graph(module) as scope, bF.name_scope(scope.builder.unique_name("optimizer")):
        y, place = Tensor(training.loss), scope.builder.settings
        seed = bF.constant(np.full(y.shape, target.optimizer.optimizer.loss_scaling), y.dtype)
        gradients = differentiate([(y, seed)], trained)
        changes = [(Tensor(old), Tensor(new)) for old, new in without_assignments(graph).items()]
        rate, due = bF.placeholder("float32", [], "learning_rate"), bF.placeholder("bool", [], "due")
        rate.ir.role, due.ir.role = RATE, DUE
        for weight in trained:
            with place(homes[weight]):
                gradient = gradients[weight] if weight in gradients else bF.zeros(*weight.info)
                changes += _changes(Tensor(weight), gradient, rate, due, target)
        ready = _true_after([*(new for _, new in changes), *map(Tensor, graph.outputs)], latest_place([y]))
        for old, new in changes:
            with place(latest_place([new])):
                graph.effects.append(bF.assign(old, bF.where(ready, new, old)).ir)
    module.prune()
    return module


def _drawing(node: Node) -> Sequence[Tensor] | None:
    """An op such as Dropout, which does nothing in an inference session, with a mask of its own."""

    def draw(info: Info, ratio: float) -> Tensor:
        chances = emit("RandomUniform", shape=[info.size], dtype=onnx_code(FLOAT32)).reshape(info.shape)
        return (chances >= ratio).cast(info.dtype) / (1 - ratio)

    record = record_of(node)
    return record.in_training(node, draw, *map(Tensor, node.inputs)) if record.random and record.in_training else None


def _changes(weight: Tensor, gradient: Tensor, rate: Tensor, due: Tensor, target: Any) -> list[tuple[Tensor, Tensor]]:
    """(variable, next value) for a weight and its slots."""
    optimizer, accumulation = target.optimizer.optimizer, target.optimizer.accum_steps
    starts, slots = optimizer.initial_slots(weight.shape), {}
    if accumulation > 1:
        starts["accumulator"] = (weight.shape, 0)
    for slot, (shape, value) in starts.items():
        slots[slot] = bF.variable(np.broadcast_to(np.float32(value), shape), f"{weight.name}/{slot}")
        slots[slot].ir.origin, slots[slot].ir.role = weight.ir, slot
    total = gradient.cast("float32")
    if target.replicas > 1:
        total = emit("ReplicatedAllReduce", total, domain=GRAPHCORE)
    total = total + slots["accumulator"] if accumulation > 1 else total
    scale = optimizer.loss_scaling * accumulation * target.replicas
    step, values = optimizer.update(total if scale == 1 else total / scale, slots, rate)
    changes = [(weight, (weight.cast("float32") - step).cast(weight.dtype))]
    changes += [(slots[slot], value) for slot, value in values.items()]
    if accumulation == 1:
        return changes
    return [*((old, bF.where(due, new, old)) for old, new in changes), (slots["accumulator"], bF.where(due, 0, total))]


def _true_after(tensors: Iterable[Tensor], place: dict[str, int]) -> Tensor:
    """True, computed from all of `tensors`.

    Only in training does PopART put a variable's update after its readers (ir.cpp, setVarUpdateConstraints). Here
    each update must wait for them through its data.
    """
    builder, firsts = bF.get_builder(), []
    for tensor in sorted((x for x in tensors if x.size), key=lambda x: latest_place([x]).get(IPU_NUMBER, 0)):
        with builder.settings(latest_place([tensor])):
            firsts.append(tensor.reshape(-1)[:1].cast("float32"))
    with builder.settings(place):
        undefined = bF.isnan(bF.sum(bF.concat(firsts)))
        return undefined | ~undefined
