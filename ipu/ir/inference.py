"""What follows from a node's record before anything runs: the types of its results and, at times, their values."""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np
import onnx

from ipu.errors import ShapeError
from ipu.ir.dtypes import Info
from ipu.ir.graph import UNKNOWN, Node
from ipu.ir.record import record_of
from ipu.ir.weights import InMemory, Weight


class UnknownShape(ShapeError):
    """The node may be valid, but its outputs' shapes depend on something that is not known yet."""


def infer(node: Node) -> Sequence[Info]:
    """Raises ShapeError, naming the op and what it was given, if the node is not valid."""
    inputs, record = [value.info for value in node.inputs if value.name], record_of(node)
    for value in (*node.inputs, *(value for body in node.bodies.values() for value in body.outputs)):
        if value.info is UNKNOWN and value.name:
            raise UnknownShape(f"{node}: it reads {value.name!r}, which has no known shape")
    try:
        if record.floats_only:
            require(inputs[0].dtype.kind == "f", "needs float32 or float16")
        return record.shape(node, *inputs)[: len(node.outputs)]
    except UnknownShape:
        raise
    except (ValueError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ShapeError(str(error), op=node.op, got=inputs) from None


def give_types(node: Node) -> None:
    infos = infer(node)
    if len(infos) < len(node.outputs):
        raise ShapeError(f"has {len(infos)} outputs, not {len(node.outputs)}", op=node.op)
    for value, info in zip(node.outputs, infos):
        value.info = info


def give_parameter_types(node: Node) -> None:
    """As in PopART, a body's inputs take their types from the node's, whatever the body declares."""
    control = record_of(node).control
    if control is None:
        return
    infos = control.parameters(node)
    for body in node.bodies.values():
        if len(body.inputs) != len(infos):
            raise ShapeError(f"its graph {body.name!r} has {len(body.inputs)} inputs for {len(infos)}", op=node.op)
        for value, info in zip(body.inputs, infos):
            value.info = info


def evaluate(node: Node) -> Weight | None:
    """The result of a node whose inputs are constants, if its record can compute it. A view reads no bytes."""
    record = record_of(node)
    if record.compute is None or (record.reads_values and not all(x.is_constant for x in node.inputs if x)):
        return None
    shape, dtype = infer(node)[0]
    with np.errstate(all="ignore"):
        result = record.compute(node, *(value.weight for value in node.inputs))
        if isinstance(result, Weight):
            return result.astype(dtype).reshape(shape)
        return InMemory(np.asarray(result).astype(dtype, copy=False).reshape(shape))


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ShapeError(problem)


def normalize_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is out of range for {rank} dimensions")
    return int(axis) % rank


def broadcast_shapes(*shapes: Sequence[int]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast") from None


def resolve_shape(shape: Sequence[int], size: int) -> tuple[int, ...]:
    """`shape` with its -1 worked out, checked to hold `size` elements."""
    known = math.prod(dim for dim in shape if dim != -1)
    resolved = tuple(size // max(known, 1) if dim == -1 else int(dim) for dim in shape)
    fits = list(shape).count(-1) <= 1 and min(resolved, default=0) >= 0 and math.prod(resolved) == size
    require(fits, f"{size} elements do not fill the shape {list(shape)}")
    return resolved
