"""The one walk from a result back to its sources, which adds each op's gradient rule to the graph."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from typing import Any, Callable, Container, Iterable, Sequence

import numpy as np

from ipu.builder.graph import Graph, name_scope, op
from ipu.builder.ir import IPU_NUMBER, PIPELINE_STAGE, Model, Node
from ipu.builder.ops.creation import ones_like, zeros_like
from ipu.builder.ops.shapes import reshape
from ipu.builder.tensor import Tensor, as_tensor, emit
from ipu.errors import CompileError, ShapeError
from ipu.nested import leaves, map_leaves

# (node, dy, y, *inputs) to the gradient of the first input, or to a sequence with one for each of the first few.
# A gradient may keep the shape that its input was broadcast to.
Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
_TAKES_ALL_OUTPUTS = {"GRU", "LSTM", "RNN", "Split"}  # for these, dy and y are lists
_GRADIENTS_GIVEN = {
    "BatchNormalization": 3,
    "Clip": 1,
    "Pad": 1,
    "Resize": 1,
    "RoiAlign": 1,
}  # later float inputs get none
_CONSTANT = {"Ceil", "Detach", "Floor", "NearbyInt", "RandomNormalLike", "RandomUniformLike", "Round", "Sign"}
# Where PopART itself has no gradient (getGradOps in willow/src/op), and what to do instead.
_DETACH = "Detach its inputs or its outputs"
_NONE_IN_POPART = {
    "CopyVarUpdate": "Compute the loss from the value that is assigned, or detach the result",
    "Loop": "Unroll the loop",
    "Nms": f"{_DETACH}, and gather what must be trained with its indices",
    "nms": f"{_DETACH}, and gather what must be trained with its indices",
    "PRelu": "Write it as where(x > 0, x, slope * x)",
    "Scan": "Unroll the loop",
    **dict.fromkeys(("Nop", "ReplicatedAllReduce", "ScaledAdd", "SequenceSlice", "Square"), _DETACH),
}


def gradient(ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops.split(), rule))
        return rule

    return register


def no_gradient(node: Node, what: str, advice: str) -> CompileError:
    return CompileError(f"{node} lies between the loss and a weight, and PopART has no gradient for {what}. {advice}.")


def no_rule(node: Node) -> CompileError:
    return CompileError(f"{node} lies between the loss and a weight, and has no gradient rule here. {_DETACH}.")


def fixed(tensor: Tensor) -> np.ndarray:
    """The array of an input that PopART needs at compile time, which an imported model may hold as a variable."""
    model = tensor.graph.model
    return model.constants[tensor.name] if tensor.name in model.constants else model.variables[tensor.name]


def sum_to_shape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Undo broadcasting: sum over the axes that `shape` lacks or has as 1."""
    padded = (1,) * (x.ndim - len(shape)) + tuple(shape)
    axes = [axis for axis, (has, wants) in enumerate(zip(x.shape, padded)) if has != wants]
    return reshape(emit("ReduceSum", x, axes=axes, keepdims=1) if axes else x, shape)


def _varying(model: Model, sources: Iterable[str], stops: Container[str] = _CONSTANT) -> set[str]:
    """The tensors that change smoothly with any of `sources`."""
    found = set(sources)
    for node in model.nodes:
        if node.op not in stops and not found.isdisjoint(node.inputs):
            found.update(name for name in node.outputs if name and model.info[name].dtype.kind == "f")
    return found


def connected(model: Model, y: str, sources: Sequence[str], stops: Container[str] = _CONSTANT) -> list[str]:
    """Those of `sources` that a gradient reaches from `y`, passing none of the ops in `stops`."""
    varying = _varying(model.prune([y]), sources, stops)
    reached = {y} & varying
    for node in reversed(model.nodes):
        if not reached.isdisjoint(node.outputs):
            reached.update(varying.intersection(node.inputs[: _GRADIENTS_GIVEN.get(node.op)]))
    return [name for name in sources if name in reached and model.info[name].size]


def place_of(node: Node) -> dict[str, int]:
    return {key: node.attrs[key] for key in (IPU_NUMBER, PIPELINE_STAGE) if key in node.attrs}


def _backward_place(node: Node, last_stage: int) -> dict[str, int]:
    """A gradient runs on its op's IPU, and N forward stages are followed by N - 1 in the other direction."""
    place = place_of(node)
    if PIPELINE_STAGE in place:
        place[PIPELINE_STAGE] = 2 * last_stage - place[PIPELINE_STAGE]
    return place


def _apply(node: Node, dys: list[Tensor | None]) -> Sequence[Tensor | None]:
    if node.op in _NONE_IN_POPART:
        raise no_gradient(node, node.op, _NONE_IN_POPART[node.op])
    if node.op not in RULES:
        raise no_rule(node)
    inputs = [Tensor(name) if name else None for name in node.inputs]
    if node.op in _TAKES_ALL_OUTPUTS:
        found = RULES[node.op](node, dys, [Tensor(name) if name else None for name in node.outputs], *inputs)
    elif any(dy is not None for dy in dys[1:]):
        raise no_gradient(node, "any output but the first", "Detach the others")
    else:
        found = RULES[node.op](node, dys[0], Tensor(node.outputs[0]), *inputs)
    return [found] if isinstance(found, Tensor) else found


def differentiate(y: Tensor, sources: Iterable[str], seed: Tensor | None = None) -> dict[str, Tensor]:
    """Add the gradients of sum(y * seed) to y's graph. Returns them for every tensor between `sources` and `y`."""
    graph, sources = y.graph, list(sources)
    path = graph.model.prune([y.name])
    varying = _varying(path, sources)
    last_stage = max((node.attrs.get(PIPELINE_STAGE, 0) for node in path.nodes), default=0)
    terms: dict[str, list[Tensor]] = defaultdict(list)
    totals: dict[str, Tensor] = {}

    def total(name: str) -> Tensor | None:
        if name == y.name:
            totals[name] = ones_like(y) if seed is None else seed
        elif name in terms:
            totals[name] = functools.reduce(operator.add, terms.pop(name))
        return totals.get(name)

    with graph, name_scope("gradients"):
        for node in reversed(path.nodes):
            if varying.isdisjoint(node.outputs):
                continue
            with graph.builder.settings(_backward_place(node, last_stage)):
                dys = [total(name) for name in node.outputs]
                if not any(path.info[name].size for name in node.outputs if name):
                    continue
                if node.op in _CONSTANT or varying.isdisjoint(node.inputs) or all(dy is None for dy in dys):
                    continue
                for name, term in zip(node.inputs, _apply(node, dys)):
                    if term is not None and name in varying and path.info[name].size:
                        terms[name].append(sum_to_shape(term, path.info[name].shape))
        for name in sources:
            if name not in totals:
                with graph.builder.settings(latest_place(graph, terms.get(name, [y]))):
                    total(name)
    return totals


def latest_place(graph: Graph, tensors: Iterable[Tensor]) -> dict[str, int]:
    """The IPU and stage on which all of `tensors` are first to be had."""
    nodes = filter(None, (graph.builder.producer(tensor.name) for tensor in tensors))
    return max(map(place_of, nodes), key=lambda place: place.get(PIPELINE_STAGE, -1), default={})


@op
def gradients(y: Tensor, xs: Any, grad_y: Any = None) -> Any:
    """The gradient of sum(y * grad_y) for each tensor in `xs`, which may be one tensor, a list or a dict.

    A tensor that `y` does not depend on gets zeros.
    """
    wanted = [x for _, x in leaves(xs)]
    for tensor in (y, *wanted):
        if not isinstance(tensor, Tensor) or tensor.graph is not y.graph:
            raise ShapeError(f"{tensor!r} is not a tensor of the graph that is differentiated")
        if tensor.info.dtype.kind != "f":
            raise ShapeError(f"only floats have gradients; got {tensor!r}")
    seed = None if grad_y is None else as_tensor(grad_y, y.dtype)
    if seed is not None and seed.info != y.info:
        raise ShapeError(f"grad_y must have the shape and dtype of y; got {y.info} and {seed.info}")
    found = differentiate(y, [x.name for x in wanted], seed)
    with y.graph.builder.settings(latest_place(y.graph, [y])):
        return map_leaves(lambda x: found[x.name] if x.name in found else zeros_like(x), xs)
