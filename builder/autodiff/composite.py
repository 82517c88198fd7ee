"""Gradients of PopART's larger ops, found by writing each in plain ops and differentiating those."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

from ipu.builder.autodiff.walk import differentiate, fixed, gradient, no_rule
from ipu.builder.cells import DEFAULT_ACTIVATIONS, Cell
from ipu.builder.ir import Node
from ipu.builder.ops.creation import zeros
from ipu.builder.ops.elementwise import identity, tanh, where
from ipu.builder.ops.nn import relu, sigmoid
from ipu.builder.ops.shapes import concat, pad, split, swapaxes
from ipu.builder.roi_align import pyramid_align
from ipu.builder.tensor import Tensor, as_tensor, emit, parameter

_ACTIVATIONS = {"relu": relu, "sigmoid": sigmoid, "tanh": tanh}


def _through(function: Callable[..., Any], dys: Sequence[Tensor | None], *inputs: Tensor | None) -> list[Tensor | None]:
    """The gradients of `inputs`, given those of the list that `function` makes of them."""
    own = [None if x is None else identity(x) for x in inputs]  # so that the walk stops at them
    parts = [(y.reshape(-1) * dy.reshape(-1)).sum() for y, dy in zip(function(*own), dys) if dy is not None]
    found = differentiate(sum(parts[1:], parts[0]), [x.name for x in own if x is not None])
    return [None if x is None else found.get(x.name) for x in own]


@gradient("RNN GRU LSTM")
def _recurrent(node: Node, dys: list[Tensor | None], ys: list[Tensor], *inputs: Tensor | None) -> list[Tensor | None]:
    names = [name.lower() for name in node.attrs.get("activations", DEFAULT_ACTIVATIONS[node.op])]
    unusual = "clip" in node.attrs or node.attrs.get("input_forget") or any(node.inputs[7:])
    if unusual or node.attrs.get("direction", "forward") != "forward" or not set(names) <= _ACTIVATIONS.keys():
        raise no_rule(node)

    def unrolled(x: Tensor, w: Tensor, r: Tensor, b: Tensor | None = None, lengths: Any = None, *given: Any) -> Any:
        _, gates, size = r.shape
        b = zeros([1, 2 * gates], x.dtype) if b is None else b
        starts = [*given, None, None][: 1 + (node.op == "LSTM")]
        state = [zeros([x.shape[1], size], x.dtype) if start is None else start[0] for start in starts]
        activations = [_ACTIVATIONS[name] for name in names]
        cell = Cell(r[0].T, b[0, gates:], None, activations, None, node.attrs.get("linear_before_reset", 0), 0)
        outputs = []
        for time, share in enumerate(split(x @ w[0].T + b[0, :gates], len(x))):
            new = getattr(cell, node.op.lower())(share[0], *state)
            if lengths is None or node.op != "LSTM":  # in PopART only an LSTM reads them
                state = new
                outputs.append(new[0])
            else:
                live = lengths[:, None] > time
                state = [where(live, now, before) for now, before in zip(new, state)]
                outputs.append(where(live, new[0], 0))
        return [concat(outputs), outputs[-1], *state[1:]]

    return _through(unrolled, dys, *inputs)


@gradient("LRN")
def _local_response(node: Node, dy: Tensor, y: Tensor, x: Tensor) -> list[Tensor | None]:
    size, get = node.attrs["size"], node.attrs.get

    def normalised(x: Tensor) -> list[Tensor]:
        squares = pad(x * x, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
        near = sum(squares[:, first : first + x.shape[1]] for first in range(size))
        return [x * (near * (get("alpha", 1e-4) / size) + get("bias", 1.0)) ** -get("beta", 0.75)]

    return _through(normalised, [dy], x)


@gradient("RoiAlign")
def _roi_align(node: Node, dy: Tensor, y: Tensor, x: Tensor, rois: Tensor, images: Tensor) -> list[Tensor | None]:
    scales, ratio = [node.attrs.get("spatial_scale", 1.0)] * len(x), node.attrs.get("sampling_ratio", 1)

    def pooled(x: Tensor) -> list[Tensor]:
        return [pyramid_align(split(x, len(x)), scales, rois[None], images[None], y.shape[2:], ratio, False)]

    return _through(pooled, [dy], x)


@gradient("Resize")
def _resize(node: Node, dy: Tensor, y: Tensor, x: Tensor, roi: Any, scales: Any, sizes: Any = None) -> Tensor:
    """Each axis is resized by a matrix, which is what the same op makes of an identity matrix."""
    if node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise no_rule(node)
    nothing = as_tensor([], "float32")
    for axis, (old, new) in enumerate(zip(x.shape, y.shape)):
        if sizes is not None and sizes.size:
            same, target = old == new, [nothing, parameter([old, new])]
        else:
            same, target = fixed(scales)[axis] == 1, [as_tensor([1, fixed(scales)[axis]], "float32")]
        if not same:
            matrix = emit("Resize", as_tensor(np.eye(old), x.dtype), nothing, *target, **node.own_attrs)
            dy = swapaxes(swapaxes(dy, axis, -1) @ matrix.T, axis, -1)
    return dy
