"""Comparing a compiled model with a reference, and finding the node to blame if they differ."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from typing import Iterator, Mapping, NamedTuple

import numpy as np

from ipu.builder.graph import Graph
from ipu.compiler.bundle import Bundle
from ipu.compiler.compilation import prepare
from ipu.compiler.differences import TOLERANCES, difference
from ipu.compiler.passes.blame import find_causes
from ipu.compiler.passes.hazards import followers
from ipu.compiler.passes.trials import Trials
from ipu.engine.probe import portions
from ipu.ir import graph as ir
from ipu.ir.dtypes import FLOAT16
from ipu.ir.record import LARGEST, operands
from ipu.runtime.device import Device
from ipu.runtime.reference import Arrays, Reference
from ipu.runtime.session import Session

_NOISE = 0.1  # of the tolerance; a smaller error is ordinary rounding


class Comparison(NamedTuple):
    """One tensor of the original, against the compiled model's.

    `error` is `difference` as a share of the tensor's largest value. It is infinite if integers differ, or if one
    side is finite where the other is not. `overflow` is the value that float16 could not hold, if any.
    """

    tensor: str
    node: str
    op: str
    difference: float
    error: float
    overflow: float | None = None


@dataclass
class Verification:
    """If the model fails, `first` is where the cause lies. If that is float16, `keep_float32` has the nodes to keep."""

    outputs: list[Comparison]
    first: Comparison | None
    tolerance: float
    reference: str
    keep_float32: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.first is None


def compare(
    imported: Graph, bundle: Bundle, inputs: Arrays, reference: Reference, device: str, tolerance: float | None
) -> Verification:
    """`bundle` was compiled from `imported`. The reference's inner tensors are run only if float16 is not to blame."""
    subgraph = bundle.subgraph()
    limit = TOLERANCES["float16" if _has_float16(subgraph.source) else "float32"] if tolerance is None else tolerance
    expected = reference.run(list(subgraph.fetches))
    with Device(device) as chosen, warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of overflows, which are reported, and of a trace's large streams
        with Session(bundle, device=chosen) as session:
            outputs = list(_compared(reference, expected, session.run(inputs)))
        failed = [output for output in outputs if output.error > limit]
        result = Verification(outputs, None, limit, reference.description)
        if bundle.precision == "float16":
            result.first, result.keep_float32 = _blame_float16(imported, bundle, inputs, reference, expected, result)
        if result.first is None and (failed or _has_float16(imported.module)):
            result.first = _blame_by_trace(bundle, inputs, reference, chosen, failed, limit)
    return result


def _has_float16(module: ir.Module) -> bool:
    return any(value.info.dtype == FLOAT16 for value in module.graph.values())


def _compared(reference: Reference, expected: Arrays, actual: Mapping[str, np.ndarray]) -> Iterator[Comparison]:
    for name, array in expected.items():
        node, op = reference.tensors[name][1:] if name in reference.tensors else ("", "")
        yield Comparison(name, node, op, *difference(array, reference.trim(name, array, actual[name])))


def _blame_float16(
    imported: Graph, bundle: Bundle, inputs: Arrays, reference: Reference, expected: Arrays, result: Verification
) -> tuple[Comparison | None, list[str]]:
    """The cause and the nodes to keep, if the imported graph is right and its conversion is not."""
    wide = prepare(imported).subgraph()
    graph, names = wide.source.graph, wide.signatures["default"].fetches
    trials = Trials(graph, [inputs], graph.outputs)
    arrays = {value.name: array for value, array in zip(graph.outputs, trials.expected[0])}
    extents = wide.signatures["default"].extents
    arrays = extents.trimmed(arrays) if extents else arrays
    unconverted = _compared(reference, expected, {name: arrays[names[name]] for name in expected})
    if any(output.error > result.tolerance for output in unconverted):
        return None, []
    kept = {node for node in graph.walk() if node.label in bundle.plan.float32}
    # An overflow may leave the outputs right here, but not on an IPU, which can be set to saturate or give NaN.
    peaks = {value: peak for value, peak in trials.peaks().items() if abs(peak) > LARGEST}
    overflows: dict[ir.Node, ir.Value] = {}
    for node in (node for node in graph.walk() if node not in kept):
        for value in (value for value in (*operands(node), *node.outputs) if value in peaks):
            overflows.setdefault(node, value)
    causes: list[ir.Node] = []
    if any(output.error > result.tolerance for output in result.outputs):
        causes = find_causes(trials, kept.union(overflows), result.tolerance) or []
        if not causes and trials.error(kept) <= result.tolerance:  # it fails only as it is split, or on the device
            return None, []
    if not (causes or overflows):
        return None, []
    harmful = overflows and (not causes or trials.error(kept.union(causes)) > result.tolerance)
    node = next(iter(overflows if harmful else causes))
    value = overflows[node] if harmful else node.outputs[0]
    is_nested = node not in graph.nodes
    gap = (np.inf, np.inf) if harmful or is_nested else trials.errors_inside(kept, [value])[value]
    places = _Places(reference)
    blamed = {*overflows, *causes}
    implied = set(followers(graph.walk(), blamed))
    keep = dict.fromkeys(places.of(x)[1] for x in graph.walk() if x in blamed and x not in implied)
    tensor, name, op = places.of(node)
    return Comparison(places.tensors.get(value.name, tensor), name, op, *gap, peaks[value] if harmful else None), [
        *keep
    ]


class _Places:
    """Where imported nodes come from. Each lies in a scope with the name of the original's node."""

    def __init__(self, reference: Reference) -> None:
        self.tensors = {origin.value: name for name, origin in reference.tensors.items()}
        self._scopes = {x.node.strip("/"): (name, x.node, x.op) for name, x in reversed([*reference.tensors.items()])}

    def of(self, node: ir.Node) -> tuple[str, str, str]:
        """The tensor, the node and the op."""
        scope = node.label
        while scope and scope not in self._scopes:
            scope = scope.rpartition("/")[0]
        return self._scopes[scope] if scope else (node.outputs[0].name, node.label, node.op)


def _blame_by_trace(
    bundle: Bundle, inputs: Arrays, reference: Reference, device: Device, failed: list[Comparison], limit: float
) -> Comparison | None:
    """An overflow, or else where the error begins that a failed output inherits."""
    subgraph = bundle.subgraph()
    model = subgraph.source
    found: dict[ir.Value, Comparison] = {}
    values = {value.name: value for value in model.graph.values()}
    names = {values[origin.value]: name for name, origin in reference.tensors.items() if origin.value in values}
    for portion in portions(names):
        with Session(Graph(model.copy()), {names[value]: value.name for value in portion}, device=device) as session:
            actual = session.run({value.name: inputs[value.name] for value in model.graph.inputs})
        found.update(zip(portion, _compared(reference, reference.run([names[value] for value in portion]), actual)))
    overflow = next((each for each in found.values() if each.overflow is not None), None)
    if overflow or not failed:
        return overflow
    output = values[subgraph.signatures["default"].fetches[failed[0].tensor]]
    needed = (value for node in model.graph.needed([output]) for value in node.outputs if value in found)
    value = next((value for value in needed if found[value].error > limit), None)
    if value is None:
        return failed[0]
    while worst := max(_sources(value, found), key=lambda x: found[x].error, default=None):
        if found[worst].error <= _NOISE * limit:
            break
        value = worst
    return found[value]


def _sources(value: ir.Value, named: Mapping[ir.Value, object]) -> list[ir.Value]:
    """The nearest named values that it is computed from."""
    inner = [value]
    found: list[ir.Value] = []
    for each in inner:
        for source in each.producer.reads if each.producer else ():
            if source not in inner:
                (found if source in named else inner).append(source)
    return found
