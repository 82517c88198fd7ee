"""Constants, shapes, and ops that move elements without changing them."""

import math
from typing import Any, List, Optional, Tuple, TypeVar

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.builder.ops.shapes import normalize_axes
from ipu.compiler.importer.registry import Context, Ints, choose, lowering
from ipu.compiler.importer.values import Known, Value, check_size, plain_dtype, tensor_of
from ipu.ir.inference import broadcast_shapes, normalize_axis

Vector = TypeVar("Vector", np.ndarray, Tensor)
_BLOCK = 4096


def along(axis: int, item: Any) -> Tuple[Any, ...]:
    """The key that applies `item` to one axis."""
    return (*[slice(None)] * axis, item)


def on_axis(values: Vector, axis: int, rank: int) -> Vector:
    """A vector shaped to broadcast along one axis of a tensor."""
    return values.reshape([-1] + [1] * (rank - axis - 1))


def iota(count: int) -> Tensor:
    """`arange`. A long one is the sum of two short constants, which keeps it out of the model's file."""
    if count <= _BLOCK:
        return bF.arange(count)
    return (bF.arange(0, count, _BLOCK)[:, None] + bF.arange(_BLOCK)).reshape([-1])[:count]


def _shape(x: Value) -> Tuple[int, ...]:
    return x.shape if isinstance(x, Known) else tensor_of(x).shape


@lowering("Constant")
def constant(
    *,
    context: Context,
    value: Optional[np.ndarray] = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Known:
    ((kind, given),) = context.node.attrs.items()
    dtype = None if kind == "value" else np.float32 if "float" in kind else np.int64
    return Known(np.asarray(given, dtype), context.node.outputs[0])


@lowering("ConstantOfShape")
def constant_of_shape(shape: Ints, *, value: Optional[np.ndarray] = None) -> np.ndarray:
    check_size(shape, 4)
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), shape)


@lowering("Range")
def arange(start: np.ndarray, limit: float, delta: float, *, stash_type: int = 1) -> np.ndarray:
    count = max(math.ceil((limit - start.item()) / delta), 0)
    check_size([count])
    return (start.item() + np.arange(count) * delta).astype(start.dtype)


@lowering("EyeLike")
def eye_like(x: Value, *, dtype: Optional[int] = None, k: int = 0) -> np.ndarray:
    check_size(_shape(x), 4)
    return np.eye(*_shape(x), k=k, dtype=x.dtype if dtype is None else plain_dtype(dtype))  # type: ignore


@lowering("Shape")
def shape(x: Value, *, start: int = 0, end: Optional[int] = None) -> np.ndarray:
    return np.array(_shape(x)[start:end], np.int64)


@lowering("Size")
def size(x: Value) -> np.ndarray:
    return np.array(math.prod(_shape(x)), np.int64)


@lowering("Reshape")
def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return bF.reshape(x, [x.shape[axis] if not dim and not allowzero else dim for axis, dim in enumerate(shape)])


@lowering("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return bF.reshape(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@lowering("Squeeze")
def squeeze(x: Tensor, axes: Optional[Ints] = None) -> Tensor:
    return bF.squeeze(x, axes)


@lowering("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    return bF.unsqueeze(x, axes)


@lowering("Transpose")
def transpose(x: Tensor, *, perm: Optional[Ints] = None) -> Tensor:
    return bF.transpose(x, perm)


@lowering("Expand")
def expand(x: Tensor, shape: Ints) -> Tensor:
    return bF.broadcast_to(x, broadcast_shapes(x.shape, shape))


@lowering("Tile")
def tile(x: Tensor, repeats: Ints) -> Tensor:
    return x if set(repeats) <= {1} else bF.tile(x, repeats)


@lowering("Concat")
def concat(*inputs: Tensor, axis: int) -> Tensor:
    return bF.concat(inputs, axis)


def cut(x: Tensor, sizes: Ints, axis: int) -> List[Tensor]:
    """Parts of an axis, of which some may be empty."""
    axis = normalize_axis(axis, x.ndim)
    parts = iter(bF.split(x, [size for size in sizes if size] or [0], axis))
    return [next(parts) if size else x[along(axis, slice(0))] for size in sizes]


@lowering("Split")
def split(
    x: Tensor, split: Optional[Ints] = None, *, context: Context, axis: int = 0, num_outputs: Optional[int] = None
) -> Tuple[Tensor, ...]:
    length, count = x.shape[axis], context.outputs
    each = -(-length // count)
    return tuple(cut(x, split or [min(each, max(length - part * each, 0)) for part in range(count)], axis))


@lowering("Slice")
def strided_slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Optional[Ints] = None, steps: Optional[Ints] = None
) -> Tensor:
    key = [slice(None)] * x.ndim
    chosen = normalize_axes(range(len(starts)) if axes is None else axes, x.ndim)
    for axis, start, end, step in zip(chosen, starts, ends, steps or [1] * len(starts)):
        # Going backwards from before the first element, ONNX still takes that one, where Python takes none.
        key[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(key)]


@lowering("Pad")
def pad(
    x: Tensor,
    pads: Ints,
    constant_value: Optional[Tensor] = None,
    axes: Optional[Ints] = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Tensor:
    chosen = normalize_axes(axes, x.ndim)
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[chosen] = np.reshape(pads, (2, len(chosen))).T
    crop = tuple(slice(-min(before, 0), min(after, 0) or None) for before, after in widths.tolist())
    added = np.maximum(widths, 0).tolist()
    if choose("mode", mode, {"constant": True, **dict.fromkeys(("edge", "reflect", "wrap"))}):
        fill = bF.constant(value, x.dtype) if constant_value is None else constant_value
        return _pad_with(x, added, fill)[crop]
    x = x[crop]
    for axis, (before, after) in enumerate(added):
        if mode != "wrap" and max(before, after) < x.shape[axis]:
            x = bF.pad(x, [(before, after) if a == axis else (0, 0) for a in range(x.ndim)], mode=mode)
        elif before or after:
            check_size([before + after])
            x = bF.gather(x, np.pad(np.arange(x.shape[axis]), (before, after), mode), axis)  # type: ignore
    return x


def _pad_with(x: Tensor, widths: List[Ints], fill: Tensor) -> Tensor:
    # PopART's Pad holds its value as a constant float32.
    if x.size and fill.value is not None and float(np.float32(fill.value.item())) == fill.value.item():
        return bF.pad(x, widths, fill.value.item())
    for axis, pair in enumerate(widths):
        before, after = (bF.broadcast_to(fill.reshape([]), [*x.shape[:axis], n, *x.shape[axis + 1 :]]) for n in pair)
        x = bF.concat([before, x, after], axis)
    return x


@lowering("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, _, height, width = x.shape
    depth, order = choose(
        "mode",
        mode,
        {
            "DCR": ([blocksize, blocksize, -1], [0, 3, 4, 1, 5, 2]),
            "CRD": ([-1, blocksize, blocksize], [0, 1, 4, 2, 5, 3]),
        },
    )
    blocks = x.reshape([batch, *depth, height, width]).transpose(order)
    return blocks.reshape([batch, -1, height * blocksize, width * blocksize])


@lowering("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    order = choose("mode", mode, {"DCR": [0, 3, 5, 1, 2, 4], "CRD": [0, 1, 3, 5, 2, 4]})
    blocks = x.reshape([batch, channels, rows, blocksize, columns, blocksize]).transpose(order)
    return blocks.reshape([batch, -1, rows, columns])


@lowering("Trilu")
def trilu(x: Tensor, k: Optional[Tensor] = None, *, upper: int = 1) -> Tensor:
    rows, columns = x.shape[-2:]
    diagonal = bF.arange(columns) - (
        np.arange(rows)[:, None] if k is None else bF.reshape(k, []) + np.arange(rows)[:, None]
    )
    inside = diagonal > -1 if upper else diagonal < 1
    return inside & x if x.dtype == bool else bF.where(inside, x, 0)
