"""Resize, GridSample and DeformConv, as gathers and weighted sums.

PopART's own Resize lacks most modes, and rounds sizes and positions its own way.
"""

import functools
import itertools
import math
from typing import Any, Callable, Dict, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.builder.ops.shapes import normalize_axes
from ipu.builder.ops.spatial import without_zero_weights
from ipu.builder.tensor import emit
from ipu.compiler.importer.problems import Refusal
from ipu.compiler.importer.registry import Floats, Ints, choose, lowering
from ipu.compiler.importer.rules.shapes import along, on_axis
from ipu.compiler.importer.rules.windows import Window
from ipu.compiler.importer.values import check_size


class Axis(NamedTuple):
    old: int
    new: int
    scale: Any
    start: float  # of the crop, as a fraction
    end: float


def _crop_position(i: np.ndarray, a: Axis) -> np.ndarray:
    return (a.start + (i / (a.new - 1) if a.new > 1 else i + 0.5) * (a.end - a.start)) * (a.old - 1)


# Where in the input each element of the output lies.
_POSITIONS: Dict[str, Callable[[np.ndarray, Axis], np.ndarray]] = {
    "half_pixel": lambda i, a: (i + 0.5) / a.scale - 0.5,
    "half_pixel_symmetric": lambda i, a: (i + 0.5 - a.new / 2) / a.scale + a.old / 2 - 0.5,
    "pytorch_half_pixel": lambda i, a: (i + 0.5) / a.scale - 0.5 if a.new > 1 else i,
    "align_corners": lambda i, a: i * (a.old - 1) / max(a.new - 1, 1),
    "asymmetric": lambda i, a: i / a.scale,
    "tf_half_pixel_for_nn": lambda i, a: (i + 0.5) / a.scale,
    "tf_crop_and_resize": _crop_position,
}
_ROUNDINGS = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _cubic_near(d: Any, a: float) -> Any:
    """Keys' kernel at a distance up to 1."""
    return ((a + 2) * d - (a + 3)) * d * d + 1


def _cubic_far(d: Any, a: float) -> Any:
    """Keys' kernel at a distance from 1 to 2."""
    return ((d - 5) * d + 8) * d * a - 4 * a


def _target(
    old: np.ndarray, scales: Optional[Floats], sizes: Optional[Ints], policy: str
) -> Tuple[np.ndarray, np.ndarray]:
    """The new sizes, and the scale of each axis."""
    if not sizes:
        factors = np.array(scales).reshape(len(old))
        return (old.astype(np.float32) * factors.astype(np.float32)).astype(np.int64), factors
    factors = np.reshape(sizes, len(old)) / old
    pick = choose("keep_aspect_ratio_policy", policy, {"stretch": None, "not_larger": np.min, "not_smaller": np.max})
    if pick is None:
        return np.array(sizes), factors
    return np.floor(old * pick(factors) + 0.5).astype(np.int64), np.full(len(old), pick(factors))


def pick_along(x: Tensor, axis: int, indices: np.ndarray) -> Tensor:
    old, times = x.shape[axis], len(indices) // x.shape[axis]
    if not np.array_equal(indices, np.arange(old).repeat(times)):
        return bF.gather(x, indices, axis)
    # Plain repetition is a view on an IPU.
    repeated = bF.broadcast_to(bF.unsqueeze(x, axis + 1), [*x.shape[: axis + 1], times, *x.shape[axis + 1 :]])
    return x if times == 1 else bF.flatten(repeated, axis, axis + 1)


def filter_taps(at: np.ndarray, cubic: Optional[float], shrink: float) -> Tuple[np.ndarray, np.ndarray]:
    """The neighbours of each position and their weights, both [taps, new]. `shrink` below 1 widens the kernel."""
    reach = math.ceil((1 if cubic is None else 2) / shrink)
    indices = np.floor(at).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    d = np.abs(indices - at) * shrink
    if cubic is None:
        return indices, np.maximum(1 - d, 0)
    return indices, np.select([d <= 1, d < 2], [_cubic_near(d, cubic), _cubic_far(d, cubic)])


def blend(x: Tensor, axis: int, indices: np.ndarray, weights: np.ndarray) -> Tensor:
    weights, indices = weights / weights.sum(0), indices.clip(0, x.shape[axis] - 1)
    used = weights.any(1)
    indices, weights = without_zero_weights(indices[used], weights[used], x.info.dtype)
    if len(indices) > 4:  # antialiasing has many taps, which one gather takes more cheaply
        check_size(indices.shape)
        terms = bF.gather(x, indices, axis) * weights.reshape(weights.shape + (1,) * (x.ndim - axis - 1))
        return bF.sum(terms, axis)
    return functools.reduce(
        bF.add, (pick_along(x, axis, tap) * on_axis(w, axis, x.ndim) for tap, w in zip(indices, weights))
    )


@lowering("Resize")
def resize(
    x: Tensor,
    roi: Optional[Floats] = None,
    scales: Optional[Floats] = None,
    sizes: Optional[Ints] = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    antialias: int = 0,
    axes: Optional[Ints] = None,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    position = choose("coordinate_transformation_mode", coordinate_transformation_mode, _POSITIONS)
    cubic = choose("mode", mode, {"nearest": None, "linear": None, "cubic": cubic_coeff_a})
    if mode != "nearest" and x.dtype.kind != "f":
        raise Refusal("it interpolates integers, whose rounding ONNX leaves open", "Cast to float32 before it.")
    chosen, crops = normalize_axes(axes, x.ndim), position is _crop_position
    olds = np.array([x.shape[axis] for axis in chosen])
    news, factors = _target(olds, scales, sizes, keep_aspect_ratio_policy)
    bounds = np.array(roi).reshape(2, -1).tolist() if crops else [[0] * len(olds), [1] * len(olds)]
    inside = np.ones((), bool)
    for axis, a in zip(chosen, map(Axis, olds.tolist(), news.tolist(), factors.tolist(), *bounds)):
        if a == (a.old, a.old, 1, 0, 1):
            continue
        check_size([a.new, 4])
        if mode == "nearest":  # in float32, so that ties fall as they do in ONNX Runtime and torch
            at = position(np.arange(a.new, dtype=np.float32), a._replace(scale=np.float32(a.scale)))
            x = pick_along(x, axis, choose("nearest_mode", nearest_mode, _ROUNDINGS)(at).astype(int).clip(0, a.old - 1))
        else:
            at = position(np.arange(a.new, dtype=np.float64), a)
            indices, weights = filter_taps(
                at.clip(0, a.old - 1) if crops else at, cubic, min(a.scale, 1) if antialias else 1
            )
            x = blend(x, axis, indices, weights * ((indices >= 0) & (indices < a.old)) if exclude_outside else weights)
        if crops:
            inside = inside & on_axis((at >= 0) & (at <= a.old - 1), axis, x.ndim)
    return x if inside.all() else bF.where(inside, x, bF.constant(extrapolation_value, x.dtype))


@lowering("Upsample")
@lowering("Resize", until=10)
def upsample(x: Tensor, scales: Floats, *, mode: str = "nearest") -> Tensor:
    for axis, scale in enumerate(scales):
        way = "ceil" if scale < 1 else "floor"
        x = resize(
            x, None, [scale], mode=mode, axes=[axis], coordinate_transformation_mode="asymmetric", nearest_mode=way
        )
    return x


def _reflect(x: Tensor, size: int, align_corners: bool) -> Tensor:
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    return span - abs(abs(x - low) % (2 * span) - span) + low if span else x * 0


def _sample(
    x: Tensor, coordinates: Sequence[Tensor], mode: str, padding: str = "zeros", align_corners: bool = False
) -> Tensor:
    """`x` [N, C, ...] at float32 pixel coordinates, one [N, P] tensor for each spatial axis. Gives [N, P, C]."""
    sizes = x.shape[2:]

    def confine(at: Tensor, size: int) -> Tensor:
        return bF.clip(_reflect(at, size, align_corners) if padding == "reflection" else at, 0.0, size - 1.0)

    axes = []
    for axis, (at, size) in enumerate(zip(coordinates, sizes)):
        if padding != "zeros" and mode != "cubic":
            at = confine(at, size)
        low = bF.round(at) if mode == "nearest" else bF.floor(at)
        t = at - low
        if mode == "cubic":
            taps = {-1: _cubic_far(t + 1, -0.75), 0: _cubic_near(t, -0.75)}
            taps.update({1: _cubic_near(1 - t, -0.75), 2: _cubic_far(2 - t, -0.75)})
        else:
            taps = {0: bF.ones_like(t)} if mode == "nearest" else {0: 1 - t, 1: t}
        choices = []
        for step, weight in taps.items():
            index = confine(low + step, size)
            weight = bF.where(index == low + step, weight, 0) if padding == "zeros" else weight
            index = bF.where(bF.isnan(index), 0, index)
            choices.append((bF.cast(index, "int32") * math.prod(sizes[axis + 1 :]), weight))
        axes.append(choices)

    pixels = bF.moveaxis(x, 1, -1).reshape([-1, x.shape[1]])
    firsts, count = np.arange(len(x))[:, None] * math.prod(sizes), len(pixels)
    if x.dtype.kind == "f":  # a tap of no weight reads from a second table, where inf is 0 and so makes no NaN
        pixels = bF.concat([pixels, bF.where(abs(pixels) < math.inf, pixels, 0)])
    terms = []
    for corner in itertools.product(*axes):
        offsets, weights = zip(*corner)
        rows, weight = functools.reduce(bF.add, offsets) + firsts, functools.reduce(bF.mul, weights)
        values = emit("Gather", pixels, bF.where(weight == 0, rows + (len(pixels) - count), rows), axis=0)
        terms.append(bF.cast(values) * weight[..., None])
    return bF.cast(functools.reduce(bF.add, terms), x.dtype)


@lowering("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    modes = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic", "bicubic": "cubic"}
    choose("padding_mode", padding_mode, dict.fromkeys(("zeros", "border", "reflection")))
    points, coordinates = bF.cast(grid).reshape([len(x), -1, x.ndim - 2]) + 1, []
    for axis, size in enumerate(x.shape[2:]):
        at = points[..., -1 - axis]  # the grid lists the innermost axis first
        coordinates.append(at / 2 * (size - 1) if align_corners else (at * size - 1) / 2)
    y = _sample(x, coordinates, choose("mode", mode, modes), padding_mode, bool(align_corners))
    return bF.swapaxes(y, 1, 2).reshape([*x.shape[:2], *grid.shape[1:-1]])


@lowering("DeformConv")
def deform_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Optional[Tensor] = None,
    mask: Optional[Tensor] = None,
    *,
    dilations: Optional[Ints] = None,
    group: int = 1,
    kernel_shape: Optional[Ints] = None,
    offset_group: int = 1,
    pads: Optional[Ints] = None,
    strides: Optional[Ints] = None,
) -> Tensor:
    window = Window.over(x.shape[2:], weight.shape[2:], strides, dilations, pads)
    rank, batch, counts = x.ndim - 2, len(x) * offset_group, window.counts.tolist()
    shifts = bF.cast(offset).reshape([batch, *weight.shape[2:], rank, *counts])
    coordinates = []
    for axis, places in enumerate(window.positions()):
        regular = np.expand_dims(places.T, [a for a in range(2 * rank) if a % rank != axis])
        coordinates.append((shifts[along(1 + rank, axis)] + regular).reshape([batch, -1]))
    columns = _sample(x.reshape([batch, -1, *x.shape[2:]]), coordinates, "linear")
    columns = columns if mask is None else columns * mask.reshape([batch, -1, 1])
    columns = bF.swapaxes(columns, 1, 2).reshape([len(x), group, -1, math.prod(counts)])
    y = (weight.reshape([group, len(weight) // group, -1]) @ columns).reshape([len(x), -1, *counts])
    return y if bias is None else y + bias.reshape([-1] + [1] * rank)
