"""The ops, versions and types that PopART refuses. Each check reports every offender at once."""

from __future__ import annotations

from typing import Iterable, Iterator

import numpy as np

from ipu.engine.errors import NotSimulated, require
from ipu.ir.dtypes import BOOL
from ipu.ir.graph import Graph, Module, Node
from ipu.ir.record import ANY, Lacking, is_assignment, record_of
from ipu.sim.popart.options import SessionOptions
from ipu.sim.popart.patterns import Patterns

_DEVICE_TYPES = {
    np.dtype(name) for name in ["float32", "float16", "bool", "int8", "int16", "int32", "uint8", "uint16", "uint32"]
}


def check_opset(version: int) -> None:
    require(
        6 <= version <= 11, f"PopART has ai.onnx opsets 6 to 11, not {version}. `ipu compile` lowers a model to 11."
    )


def _refuse(problems: Iterable[str]) -> None:
    listed = list(problems)
    require(not listed, "\n".join(listed))


def check_ops(module: Module, options: SessionOptions) -> None:
    """Before shapes are known: does PopART have a class for every op?"""
    from ipu import custom_ops
    from ipu.custom_ops.host_op import GRADIENT_OF

    check_opset(module.opset)

    def has_class(node: Node) -> bool:
        record = record_of(node)
        if record.name == ANY:
            return record.custom and (GRADIENT_OF in node.attrs or custom_ops.has(node.domain, node.op))
        return not (options.strictOpVersions and module.opset in record.lacking_opsets)

    nodes = list(module.graph.walk())
    _refuse(
        f"No class for {node.domain or 'ai.onnx'}.{node.op} at opset {1 if node.domain else module.opset} ({node}). "
        + (
            "Load it with ipu.custom_ops.load(folder), or with ctypes."
            if node.domain
            else "`ipu compile` may be able to lower it."
        )
        for node in nodes
        if not has_class(node)
    )
    records = map(record_of, nodes)
    missing = sorted({x.name for x in records if isinstance(x.simulate, Lacking) and not (x.host or x.folded)})
    if missing:
        raise NotSimulated(f"PopART has these ops, but the simulator does not: {', '.join(missing)}")


def _limits(node: Node, patterns: Patterns) -> Iterator[str]:
    record = record_of(node)
    for index, value in enumerate(node.inputs):
        if index in record.constant_inputs and value and not value.is_constant:
            yield f"its input {value.name!r} must be a constant"
            return
    yield from record.limits(node, patterns.isPatternEnabled) if record.limits else ()


def check_limits(graph: Graph, patterns: Patterns) -> None:
    """Once constants are folded: is every op within what PopART's version of it can do?"""
    _refuse(f"{node}: {problem}" for node in graph.walk() for problem in _limits(node, patterns))


def check_nested_state(graph: Graph) -> None:
    for node in graph.nodes:
        for inner in filter(is_assignment, node.walk()) if node.bodies else ():
            raise NotSimulated(
                f"{inner} is inside {node}, which is not simulated. Return the value and assign it outside."
            )


def check_nested_actions(graph: Graph) -> None:
    for body in (body for node in graph.walk() for body in node.bodies.values()):
        for node in set(body.nodes) - set(body.needed(body.outputs)):
            if any(record_of(each).acts for each in node.walk()):
                raise NotSimulated(f"{node} is in a nested graph and no output depends on it, which is not simulated")


def check_device_types(graph: Graph) -> None:
    """At lowering, as in PopART: has every tensor that is left a Poplar type?"""
    values = [*graph.inputs, *(value for node in graph.walk() for value in node.outputs if value)]
    _refuse(
        f"The tensor {value.name!r} is {value.info.dtype}, for which Poplar has no type. Use 32 bits or fewer."
        for value in values
        if value.info.dtype not in _DEVICE_TYPES
    )
    _refuse(
        f"{node}: PopLibs does not have this op for {dtype}. Cast to int32 first."
        for node in graph.walk()
        for dtype in [value.info.dtype for value in node.inputs if value.info.dtype != BOOL][:1]
        if dtype.kind in "iu" and dtype.itemsize < record_of(node).narrowest
    )
