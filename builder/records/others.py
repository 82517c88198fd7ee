"""Custom ops, the ops of PopART's that the simulator lacks, and those that PopART lacks."""

from __future__ import annotations

from typing import Any

import numpy as np

from ipu.builder.records import costs, custom_gradient, ranges
from ipu.builder.records.common import DETACH, by_onnx, common_dtype
from ipu.builder.records.simulation import Machine
from ipu.errors import ShapeError
from ipu.ir.dtypes import INT32, Info
from ipu.ir.graph import GRAPHCORE, Node
from ipu.ir.inference import UnknownShape, require
from ipu.ir.record import ANY, Cost, Lacking, define


def _custom_shape(node: Node, *inputs: Info) -> list[Info]:
    from ipu import custom_ops
    from ipu.custom_ops.host_op import GRADIENT_OF

    if GRADIENT_OF not in node.attrs and not custom_ops.has(node.domain, node.op):
        raise UnknownShape(
            f"{node}: no loaded library has the op {node.domain}.{node.op}. Call ipu.custom_ops.load(folder) first."
        )
    outputs = custom_ops.infer(node.domain, node.op, node.own_attrs, list(inputs), outputs=len(node.outputs))
    return [Info(tuple(shape), np.dtype(dtype)) for shape, dtype in outputs]


def _custom_cost(node: Node) -> Cost:
    from ipu import custom_ops

    figures = custom_ops.estimate(node.domain, node.op, node.own_attrs, [value.info for value in node.inputs])
    # Every tile is charged with the fullest one's bytes, since the op cannot run unless that tile has them free.
    return costs.program(figures["cycles"], figures["peak_tile_bytes"], figures["program_steps"], figures["codelets"])


def _program(node: Node, machine: Machine) -> Any:
    """Its own C++ Poplar program, on the host stand-in."""
    from ipu.custom_ops import HostOp

    inputs, codelets = [value.info for value in node.inputs], getattr(machine.options, "customCodelets", ())
    program = HostOp(node.domain, node.op, node.own_attrs, inputs, tiles=machine.tiles, codelets=codelets)
    machine.programs.append((node, program))
    return program.run


def _nms_shape(node: Node, scores: Info, boxes: Info, *classes: Info) -> list[Info]:
    """Known here so that building a graph needs no compiler. A test holds it equal to the op's own."""
    ranks = (2, 3) if node.op == "Nms" and not classes else (2,)
    width = 5 if node.op == "Nms" and node.attrs.get("rotated") else 4
    valid = len(scores.shape) in ranks and boxes.shape == (*scores.shape[:2], width)
    hint = ", or rotated=True" if node.op == "Nms" and width == 4 and boxes.shape[-1:] == (5,) else ""
    require(
        valid and all(c.shape == scores.shape for c in classes), f"needs scores [B,N] and boxes [B,N,{width}]{hint}"
    )
    require(common_dtype(scores, boxes).kind == "f", "needs float32 or float16")
    rows = (scores.shape[0], node.attrs.get("numDetections", 100 if node.op == "Nms" else 300))
    indices, kept_boxes = Info(rows, INT32), Info((*rows, width), boxes.dtype)
    if node.op == "nms":
        return [Info((*scores.shape, 1), scores.dtype), kept_boxes, indices]
    kept_classes = Info(rows, classes[0].dtype if classes else INT32)
    return [indices, Info(rows, scores.dtype), kept_boxes, kept_classes, Info(rows[:1], INT32)]


_CUSTOM: dict[str, Any] = {
    "cost": _custom_cost,
    "range": ranges.unknown,
    "simulate": Lacking("its own program runs"),
    "host": _program,
    "custom": True,
}
_BY_INDICES = Lacking(f"{DETACH.reason}, and gather what must be trained with its indices")
define(ANY, ANY, shape=_custom_shape, gradient=custom_gradient.gradient, gradient_of_all=True, **_CUSTOM)
define(GRAPHCORE, "Nms", shape=_nms_shape, gradient=_BY_INDICES, **_CUSTOM)
define(GRAPHCORE, "nms", shape=_nms_shape, gradient=_BY_INDICES, **_CUSTOM)


def _no_shape(node: Node, *inputs: Info) -> list[Info]:
    raise ShapeError(f"is not an op that is known here ({node.domain})")


_UNSIMULATED: dict[str, Any] = {
    "gradient": Lacking(""),
    "cost": costs.exchanging(),
    "range": ranges.unknown,
    "simulate": Lacking("nobody has written it"),
}
define("", ANY, shape=by_onnx, **_UNSIMULATED)  # PopART's builder takes these, and its sessions refuse them
for name in (
    "AddBias AddLhsInplace AllReduce AutoLossScaleProxy BinaryConstScalar CastThenPow2Scale ConvFlipWeights "
    "Histogram HostLoad HostStore LossScaleUpdate Pow2ScaleThenCast RemoteCodeLoad RemoteLoad RemoteLoadInplace "
    "RemoteStore ReplicatedAllReduceInplace Square UnaryZeroGrad "
    "Zeros ZerosLike"
).split():
    define(GRAPHCORE, name, shape=_no_shape, **_UNSIMULATED)
