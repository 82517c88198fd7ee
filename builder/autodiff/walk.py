"""The one walk from a result back to its sources, which adds each op's gradient rule to the graph."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

from ipu.builder.graph import name_scope, op
from ipu.builder.ops.creation import ones_like, zeros_like
from ipu.builder.ops.elementwise import identity
from ipu.builder.ops.shapes import reshape
from ipu.builder.tensor import Tensor, as_tensor, emit
from ipu.errors import CompileError, ShapeError
from ipu.ir.graph import PIPELINE_STAGE, Graph, Node, Value
from ipu.ir.record import Flow, Lacking, record_of
from ipu.ir.updates import assigns, without_effects
from ipu.nested import leaves, map_leaves


class Path(NamedTuple):
    """What lies between some sources and a result: the nodes in running order, and the values that get a gradient."""

    nodes: list[Node]
    values: set[Value]


def backward_path(graph: Graph, results: Iterable[Value], sources: Iterable[Value], *, zeros: bool = False) -> Path:
    """With `zeros` it passes empty tensors and ops such as Floor, as PopART does: a weight before one gets zeros."""
    stops = (Flow.STOPPED,) if zeros else (Flow.STOPPED, Flow.ZERO)
    varying, passing = {value for value in sources if zeros or value.info.size}, []
    for node in graph.nodes:
        if not varying.isdisjoint(node.reads) and record_of(node).gradient not in stops:
            varying.update(value for value in node.outputs if value.is_float and (zeros or value.info.size))
            passing.append(node)
    path = Path([], varying.intersection(results))
    for node in reversed(passing):
        if not path.values.isdisjoint(node.outputs):
            path.nodes.append(node)
            path.values.update(varying.intersection(node.reads[: record_of(node).gradient_inputs]))
    path.nodes.reverse()
    return path


def untrainable_loops(graph: Graph, results: Iterable[Value], sources: Iterable[Value]) -> Iterator[Node]:
    """The nodes with bodies, at any depth, that a gradient must cross though PopART has none for them."""
    path = backward_path(graph, results, sources)
    for node in path.nodes:
        control = record_of(node).control
        if control and not control.trains:
            yield node
        for body in node.bodies.values():
            yield from untrainable_loops(body, body.outputs, [*path.values, *(x for x in body.inputs if x.is_float)])


def no_gradient(node: Node, what: str, advice: str) -> CompileError:
    return CompileError(f"{node} lies between the loss and a weight, and PopART has no gradient for {what}. {advice}.")


def no_rule(node: Node) -> CompileError:
    return CompileError(
        f"{node} lies between the loss and a weight, and has no gradient rule here. Detach its inputs or its outputs."
    )


def sum_to_shape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Undo broadcasting: sum over the axes that `shape` lacks or has as 1."""
    padded = (1,) * (x.ndim - len(shape)) + tuple(shape)
    axes = [axis for axis, (has, wants) in enumerate(zip(x.shape, padded)) if has != wants]
    return reshape(emit("ReduceSum", x, axes=axes, keepdims=1) if axes else x, shape)


def _backward_place(node: Node, last_stage: int) -> dict[str, int]:
    """A gradient runs on its op's IPU, and N forward stages are followed by N - 1 in the other direction."""
    place = node.place
    if PIPELINE_STAGE in place:
        place[PIPELINE_STAGE] = 2 * last_stage - place[PIPELINE_STAGE]
    return place


def _terms(node: Node, dys: list[Tensor | None], wanted: set[Value]) -> Iterable[tuple[Value, Tensor | None]]:
    record = record_of(node)
    rule: Any = record.gradient
    if isinstance(rule, Lacking):
        raise no_gradient(node, node.op, rule.reason) if rule.reason else no_rule(node)
    if record.control:
        values = [value for value in dict.fromkeys(node.reads) if value in wanted]
        if not assigns(node):
            return zip(values, rule(node, dys, values))
        twin, results = without_effects(node)  # the rule runs the bodies again
        given = dict(zip(results.values(), dys))
        terms = zip(values, rule(twin, [given.get(value) for value in twin.outputs], values))
        twin.discard()
        return terms
    inputs = [Tensor(value) if value else None for value in node.inputs]
    if record.gradient_of_all:
        found = rule(node, dys, [Tensor(value) if value else None for value in node.outputs], *inputs)
    elif any(dy is not None for dy in dys[1:]):
        raise no_gradient(node, "any output but the first", "Detach the others")
    else:
        found = rule(node, dys[0], Tensor(node.outputs[0]), *inputs)
    return zip(node.inputs, [found] if isinstance(found, Tensor) else found)


def differentiate(
    seeds: Sequence[tuple[Tensor, Tensor]], sources: Iterable[Value], enclosing: Sequence[Graph] = ()
) -> dict[Value, Tensor]:
    """Add the gradients of the sum of y * dy over `seeds`. Returns them for every value between `sources` and a y.

    The walk covers the graph that is being built, and the `enclosing` ones.
    """
    graph, sources = seeds[0][0].graph, list(sources)
    visible = Graph(nodes=[node for each in (*enclosing, graph.builder.graph) for node in each.nodes])
    path = backward_path(visible, [y.ir for y, _ in seeds], sources)
    last_stage = max((node.attrs.get(PIPELINE_STAGE, 0) for node in path.nodes), default=0)
    terms: dict[Value, list[Tensor]] = defaultdict(list)
    totals: dict[Value, Tensor] = {}
    for y, dy in seeds:
        terms[y.ir].append(dy)

    def total(value: Value) -> Tensor | None:
        if value in terms:
            totals[value] = functools.reduce(operator.add, terms.pop(value))
        return totals.get(value)

    with graph, name_scope("gradients"):
        for node in reversed(path.nodes):
            with graph.builder.settings(_backward_place(node, last_stage)):
                dys = [total(value) for value in node.outputs]
                for value, term in _terms(node, dys, path.values) if any(dy is not None for dy in dys) else ():
                    if term is not None and value in path.values:
                        terms[value].append(sum_to_shape(term, value.info.shape))
        for value in filter(terms.__contains__, sources):
            with graph.builder.settings(latest_place(terms[value])):
                total(value)
    return totals


def through(function: Callable[..., Any], dys: Sequence[Tensor | None], *inputs: Tensor | None) -> list[Tensor | None]:
    """The gradients of `inputs`, given those of the list that `function` makes of them."""
    own = [None if x is None else identity(x) for x in inputs]  # so that the walk stops at them
    seeds = [(y, reshape(dy, y.shape)) for y, dy in zip(function(*own), dys) if dy is not None]
    found = differentiate(seeds, [x.ir for x in own if x is not None])
    return [None if x is None else found.get(x.ir) for x in own]


def latest_place(tensors: Iterable[Tensor]) -> dict[str, int]:
    """The IPU and stage on which all of `tensors` are first to be had."""
    places = (tensor.ir.producer.place for tensor in tensors if tensor.ir.producer)
    return max(places, key=lambda place: place.get(PIPELINE_STAGE, -1), default={})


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
            raise ShapeError("only floats have gradients", got=[tensor])
    y.graph.builder.check_visible(x.ir for x in (y, *wanted))
    with y.graph.builder.settings(latest_place([y])):
        seed = ones_like(y) if grad_y is None else as_tensor(grad_y, y.dtype)
    if seed.info != y.info:
        raise ShapeError("grad_y must have the shape and dtype of y", got=[y.info, seed.info])
    found = differentiate([(y, seed)], [x.ir for x in wanted], y.graph.builder.enclosing)
    with y.graph.builder.settings(latest_place([y])):
        return map_leaves(lambda x: found[x.ir] if x.ir in found else zeros_like(x), xs)
