"""The tensors that torch's tracing exporter makes of a module's parameters, and the way back from each.

It stores what it can compute beforehand: a transposed matrix, the rows of a table at constant positions, the gates of a
recurrent layer in ONNX's order, a convolution with its batch norm folded in.
"""

from __future__ import annotations

import functools
import re
from collections import Counter
from typing import Any, Callable, Container, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from ipu.ir.graph import Graph, Node, Value

Arrays = Mapping[Value, np.ndarray]
_RECURRENT = re.compile(r"(.*)weight_ih(_l\d+)")
_GATES = {4: ("LSTM", [0, 3, 1, 2]), 3: ("GRU", [1, 0, 2]), 1: ("RNN", [0])}  # torch's, in ONNX's order
_LEAST_SCALE = 1e-3  # of a batch norm that a folded weight is divided by


def _sliced(node: Node, x: np.ndarray, starts: Sequence[int], ends: Sequence[int], *rest: Sequence[int]) -> np.ndarray:
    axes, steps = rest[0] if rest else range(len(starts)), rest[1] if rest[1:] else [1] * len(starts)
    spans = {axis % x.ndim: slice(*span) for axis, *span in zip(axes, starts, ends, steps)}
    return x[tuple(spans.get(axis, slice(None)) for axis in range(x.ndim))]


_MOVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Cast", "Identity", "Detach"), lambda node, x: x),
    "Reshape": lambda node, x, _: x.reshape(node.outputs[0].info.shape),
    "Expand": lambda node, x, _: np.broadcast_to(x, node.outputs[0].info.shape),
    "Transpose": lambda node, x: x.transpose(node.attrs.get("perm")),
    "Gather": lambda node, x, places: x.take(places, node.attrs.get("axis", 0)),
    "Concat": lambda node, *parts: np.concatenate(parts, node.attrs["axis"]),
    "Split": lambda node, x: np.split(x, np.cumsum(node.attrs["split"])[:-1], node.attrs.get("axis", 0)),
    "Slice": _sliced,
}


class Layout(NamedTuple):
    """A tensor that the exporter may have stored.

    Attributes:
        reader: the op that takes it, after which the exporter names it. A variable that is read as it is has none.
        steps: the nodes that make it here.
        is_product: it is a matrix that multiplies another, which the exporter's Gemm takes as it is.
    """

    reader: str
    variables: Sequence[Value]
    compute: Callable[[Arrays], np.ndarray]
    steps: Sequence[Node] = ()
    is_product: bool = False

    def write(self, stored: np.ndarray, arrays: Arrays) -> None:
        """Put each element back where it came from. Only for a layout that moves elements."""
        ends = np.cumsum([x.info.size for x in self.variables])
        spans = {x: (end - x.info.size, end) for x, end in zip(self.variables, ends)}
        places = self.compute({x: np.arange(*span).reshape(x.info.shape) for x, span in spans.items()}).ravel()
        for x, (start, end) in spans.items():
            if x in arrays:
                own = (start <= places) & (places < end)
                arrays[x].flat[places[own] - start] = stored.ravel()[own]


class Fold(NamedTuple):
    """A convolution and the batch norm after it."""

    weight: Value
    bias: Value | None
    scale: Value | None
    shift: Value | None
    mean: Value
    variance: Value
    epsilon: float

    @property
    def variables(self) -> list[Value]:
        return [x for x in self[:-1] if isinstance(x, Value)]

    def _factor(self, arrays: Arrays) -> np.ndarray:
        return (arrays[self.scale] if self.scale else 1) / np.sqrt(arrays[self.variance].astype(float) + self.epsilon)

    def folded_weight(self, arrays: Arrays) -> np.ndarray:
        return (arrays[self.weight].T * self._factor(arrays)).T

    def folded_bias(self, arrays: Arrays) -> np.ndarray:
        bias, shift = (arrays[x] if x else 0 for x in (self.bias, self.shift))
        return (bias - arrays[self.mean]) * self._factor(arrays) + shift

    def write(self, weight: np.ndarray, bias: np.ndarray, arrays: Arrays) -> None:
        """The norm keeps its statistics and its scale, so that training by batch statistics starts near them."""
        if self.scale:
            lost = np.abs(self._factor(arrays)) < _LEAST_SCALE
            arrays[self.scale][lost] = np.sqrt(arrays[self.variance] + self.epsilon)[lost]
        factor, lacking = self._factor(arrays), bias - self.folded_bias(arrays)
        arrays[self.weight][...] = (weight.T / factor).T
        arrays[self.shift or self.mean][...] += lacking if self.shift else -lacking / factor


def layouts(graph: Graph, named: Container[Value]) -> tuple[list[Layout], dict[Fold, Sequence[Layout]]]:
    """Every layout in the exporter's order, and the two of each fold. `named` were saved as they are."""
    nodes = list(graph.walk())
    fed = {value for inner in graph.graphs() for value in inner.inputs}
    for node in nodes:
        fed.update(() if fed.isdisjoint(node.reads) else node.outputs)
    variables = {x.name: x for node in nodes for x in node.inputs if x.is_variable}
    order = {node: index for index, node in enumerate(nodes)}
    pairs = [fold for name in variables if (fold := _fold(name, variables, fed))]
    pairs.sort(key=lambda fold: min(order[node] for node in fold.weight.uses if node in order))
    counts = Counter(x for fold in pairs for x in fold.variables)
    folds: dict[Fold, Sequence[Layout]] = {
        fold: [Layout("Conv", fold.variables, part) for part in (fold.folded_weight, fold.folded_bias)]
        for fold in pairs
        if all(counts[x] == 1 and x not in named for x in fold.variables)
    }
    whole = [*(x for pair in folds.values() for x in pair), *(x for n in variables for x in _gates(n, variables))]
    taken = {x for layout in whole for x in layout.variables}
    return [*whole, *(x for x in _moved(nodes, fed, order) if taken.isdisjoint(x.variables))], folds


def _moved(nodes: Sequence[Node], fed: Container[Value], order: Mapping[Node, int]) -> list[Layout]:
    """What a node that reads the inputs takes from variables, with elements only moved on the way."""
    chains: dict[Value, list[Node]] = {}
    found = []
    for node in nodes:
        chains.update((x, []) for x in node.inputs if x.weight is not None)
        if node.op in _MOVES and all(x in chains for x in node.inputs):
            steps = [*dict.fromkeys(step for x in node.inputs for step in chains[x]), node]
            chains.update((y, steps) for y in node.outputs)
        elif node.outputs[0] in fed:
            for place, value in ((place, x) for place, x in enumerate(node.inputs) if x in chains):
                steps = chains[value]
                sources = (value, *(x for step in steps for x in step.inputs))
                if variables := list(dict.fromkeys(x for x in sources if x.is_variable)):
                    layout = _read_by(node, place, variables, steps)
                    found.append((order[steps[-1] if layout.steps else node], layout))
    return [layout for _, layout in sorted(found, key=lambda pair: pair[0])]


def _read_by(node: Node, place: int, variables: Sequence[Value], steps: Sequence[Node]) -> Layout:
    compute = functools.partial(_computed, node.inputs[place], steps)
    if node.op == "GroupNormalization":
        shape = [-1, *[1] * (len(node.inputs[0].info.shape) - 2)]
        return Layout("Mul" if place == 1 else "Add", variables, lambda arrays: compute(arrays).reshape(shape))
    # The exporter numbers the weights of convolutions in two rounds, so only those of folds have a known order.
    if node.op == "Conv" or all(step.op in ("Cast", "Identity", "Detach") for step in steps):
        return Layout("", variables, compute)
    return Layout(node.op, variables, compute, steps, node.op == "MatMul" and len(node.outputs[0].info.shape) == 2)


def _computed(value: Value, steps: Sequence[Node], arrays: Arrays) -> np.ndarray:
    """Without the repeats that broadcasting gives, which were not stored."""
    known: dict[Value, np.ndarray] = {}

    def read(x: Value) -> np.ndarray:
        return known[x] if x in known else arrays[x] if x.is_variable else x.weight.read()

    for node in steps:
        results = _MOVES[node.op](node, *map(read, node.inputs))
        known.update(zip(node.outputs, results if isinstance(results, list) else [results]))
    result = np.asarray(read(value))
    return result[(*(slice(None if stride else 1) for stride in result.strides), ...)]


def _gates(name: str, variables: Mapping[str, Value]) -> Iterator[Layout]:
    """ONNX's W, R and B, if `name` is the first parameter of a layer of an LSTM, a GRU or an RNN."""
    match = _RECURRENT.fullmatch(name)
    if not match or f"{match[1]}weight_hh{match[2]}" not in variables or f"{match[1]}weight_hr{match[2]}" in variables:
        return
    rows, hidden = variables[f"{match[1]}weight_hh{match[2]}"].info.shape
    if rows / hidden not in _GATES:
        return
    reader, gates = _GATES[rows // hidden]

    def stacked(sides: Sequence[Sequence[Value]], arrays: Arrays) -> np.ndarray:
        return np.stack([np.concatenate([np.split(arrays[x], len(gates))[n] for x in s for n in gates]) for s in sides])

    for parts in (["weight_ih"], ["weight_hh"], ["bias_ih", "bias_hh"]):
        names = [[f"{match[1]}{part}{match[2]}{side}" for part in parts] for side in ("", "_reverse")]
        if sides := [[variables[x] for x in side] for side in names if all(x in variables for x in side)]:
            yield Layout(reader, [x for side in sides for x in side], functools.partial(stacked, sides))


def _fold(name: str, variables: Mapping[str, Value], fed: Container[Value]) -> Fold | None:
    """If `name` is the variance of a batch norm, in either mode, that takes a convolution's result."""
    owner = name[: -len("running_var")]
    if not name.endswith("running_var") or f"{owner}running_mean" not in variables:
        return None

    def before(node: Node | None) -> Node | None:
        return next((x.producer for x in node.inputs if x in fed), None) if node else None

    node: Node | None = next(iter(variables[name].uses), None)
    epsilon = None
    while node and node.outputs[0] not in fed:  # in evaluation mode, the factor is computed from the variance
        if node.op == "Add" and node.inputs[1].is_constant:
            epsilon = node.inputs[1].weight.read().item()
        node = next(iter(node.outputs[0].uses), None)
    if epsilon is None:  # in training mode, the variance is updated from that of the batch
        while node and node.op != "GroupNormalization":
            node = before(node)
        epsilon = node.attrs["epsilon"] if node else 0
    node = before(node)
    while node and node.op in ("Cast", "Reshape", "Transpose"):
        node = before(node)
    if not node or node.op != "Conv":
        return None
    weight, *bias = (x.producer.inputs[0] if x.producer and x.producer.op == "Cast" else x for x in node.inputs[1:])
    if not all(x.is_variable for x in (weight, *bias)):
        return None
    scale, shift = (variables.get(owner + part) for part in ("weight", "bias"))
    mean, variance = variables[f"{owner}running_mean"], variables[name]
    return Fold(weight, bias[0] if bias else None, scale, shift, mean, variance, epsilon)
