"""Functions that PopTorch lowers and torch's tracing exporter lacks or gets wrong, in ops that it gets right."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable

import torch
from torch.nn import functional

from ipu.compiler.importer.pytorch import faithful
from ipu.engine.errors import NotSimulated
from ipu.ir.graph import GRAPHCORE
from ipu.sim.poptorch.errors import BadValue, require
from ipu.sim.poptorch.structures import mapped, tensors_in
from ipu.sim.poptorch.views import untraced
from ipu.torch import traced_node

# By the name of a function. Each takes the function, and then its arguments. `name_` and `out=` follow from `name`.
FORMS: dict[str, Callable[..., Any]] = {
    name: form for name, form in faithful._FORMS.items() if not name.startswith("index_add")
}


def form(names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        FORMS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def mark(op: str, x: torch.Tensor, **attributes: Any) -> torch.Tensor:
    """`x`, through one of PopART's ops that keep its value."""
    return traced_node(GRAPHCORE, op, attributes, [x], lambda tensor: [tensor.clone()])[0]


def _node(op: str, function: Any, *inputs: Any, domain: str = "onnx", **attributes: Any) -> torch.Tensor:
    return traced_node(domain, op, attributes, inputs, lambda *given: [function(*given)])[0]


def widened(function: Any, args: Any, kwargs: Any, always: bool = False) -> Any:
    """PopTorch lets a layer mix half and float, and gives the type of its input. This computes such a call in float."""
    dtypes = [x.dtype for x in tensors_in([args, kwargs]) if x.is_floating_point()]
    if torch.half not in dtypes or not (always or torch.float in dtypes):
        return function(*args, **kwargs)
    args, kwargs = mapped(lambda x: x.float() if x.dtype == torch.half else x, (args, kwargs))
    return mapped(lambda x: x.to(dtypes[0]) if x.dtype == torch.float else x, function(*args, **kwargs))


def _real(x: Any) -> Any:
    return x if x.is_floating_point() else x.float()


def promoted(*given: Any) -> list[Any]:
    with untraced():
        dtype = torch.result_type(*given)
    return [x.to(dtype) if isinstance(x, torch.Tensor) else torch.tensor(x, dtype=dtype) for x in given]


for _name in ("sinh", "cosh", "asinh", "acosh", "atanh"):
    form(_name)(lambda f, x, name=_name: _node(name.title(), getattr(torch, name), _real(x)))
for _name in ("expm1", "log1p"):
    form(_name)(lambda f, x, name=_name: _node(name.capitalize(), getattr(torch, name), _real(x), domain=GRAPHCORE))
form("linear matmul __matmul__ mm bmm addmm baddbmm prelu")(lambda f, *args, **named: widened(f, args, named))
form("layer_norm")(lambda f, *args, **named: widened(functools.partial(faithful._layer_norm, f), args, named))
form("group_norm")(lambda f, *args, **named: widened(functools.partial(faithful._group_norm, f), args, named))
form("broadcast_to")(lambda f, x, *sizes, size=None: x.expand(*(sizes or [size])))
form("erfc")(lambda f, x: 1 - _real(x).erf())
form("threshold _threshold")(lambda f, x, threshold, value, inplace=False: x.masked_fill(x <= threshold, value))
form("all any")(
    lambda f, x, *args, **options: f(x != 0, *args, **options).to(torch.uint8 if x.dtype == torch.uint8 else torch.bool)
)
form("chunk")(lambda f, x, chunks, dim=0: x.split(-(-x.size(dim) // chunks), dim))
form("sign")(lambda f, x: torch.where(x.isnan(), torch.zeros_like(x), x).sign() if x.is_floating_point() else x.sign())
form("square")(lambda f, x: x * x)
form("trunc fix")(lambda f, x: x.abs().floor() * x.sign() if x.is_floating_point() else x.clone())
form("frac")(lambda f, x: x - x.abs().floor() * x.sign())
form("deg2rad")(lambda f, x: x * (math.pi / 180))
form("rad2deg")(lambda f, x: x * (180 / math.pi))
form("addcdiv")(lambda f, x, tensor1, tensor2, value=1: x + value * tensor1 / tensor2)
form("addmv")(
    lambda f, x, mat, vec, beta=1, alpha=1: (
        (alpha * (mat @ vec) if alpha else mat.new_zeros(len(mat))) + (beta * x if beta else 0)
    )
)
form("addr")(lambda f, x, vec1, vec2, beta=1, alpha=1: alpha * vec1[:, None] * vec2 + (beta * x if beta else 0))
form("hsplit")(lambda f, x, sections: _split_at(x, sections, min(1, x.dim() - 1)))
form("vsplit")(lambda f, x, sections: _split_at(x, sections, 0))
form("dsplit")(lambda f, x, sections: _split_at(x, sections, 2))
form("count_nonzero")(lambda f, x, dim=None: (x != 0).long().sum(*([] if dim is None else [dim])))
form("nansum")(
    lambda f, x, dim=None, keepdim=False, dtype=None: torch.where(x.isnan(), torch.zeros_like(x), x).sum(
        list(range(x.dim())) if dim is None else dim, keepdim, dtype=dtype
    )
)
form("fill")(lambda f, x, value: value.expand(x.shape) if torch.is_tensor(value) else torch.full_like(x, value))
form("zero")(lambda f, x: torch.zeros_like(x))
form("copy")(lambda f, x, src, non_blocking=False: torch.as_tensor(src))
form("floor_divide __floordiv__")(lambda f, x, other: torch.div(*promoted(x, other), rounding_mode="floor"))


def _split_at(x: Any, sections: Any, dim: int) -> Any:
    if isinstance(sections, int):
        require(x.shape[dim] % sections == 0, f"{sections} sections do not divide {x.shape[dim]}", BadValue)
    return x.tensor_split(sections, dim)


def _bitwise(op: str, logical: Any, exact: Any) -> Callable[..., Any]:
    def apply(f: Any, *given: Any) -> Any:
        operands = promoted(*given) if len(given) > 1 else given
        return logical(*operands) if operands[0].dtype == torch.bool else _node(op, exact, *operands, domain=GRAPHCORE)

    return apply


form("bitwise_and __and__ __rand__")(_bitwise("BitwiseAnd", torch.logical_and, torch.bitwise_and))
form("bitwise_or __or__ __ror__")(_bitwise("BitwiseOr", torch.logical_or, torch.bitwise_or))
form("bitwise_xor __xor__ __rxor__")(_bitwise("BitwiseXor", torch.logical_xor, torch.bitwise_xor))
form("bitwise_not __invert__")(_bitwise("BitwiseNot", torch.logical_not, torch.bitwise_not))
form("logical_not")(lambda f, x: torch.logical_not(x.bool()))


@form("clamp clip")
def _clamp(f: Any, x: Any, min: Any = None, max: Any = None) -> Any:
    if x.is_floating_point() and not any(map(torch.is_tensor, (min, max))):
        return torch.clamp(x, min, max)
    for limit, beyond in ((min, torch.lt), (max, torch.gt)):
        if limit is not None:
            x, limit = promoted(x, limit)
            x = torch.where(beyond(x, limit), limit, x)
    return x


form("clamp_min")(lambda f, x, min: _clamp(f, x, min))
form("clamp_max")(lambda f, x, max: _clamp(f, x, None, max))


@form("softplus")
def softplus(f: Any, x: Any, beta: float = 1, threshold: float = 20) -> Any:
    return torch.where(x * beta > threshold, x, f(x.float() * beta, threshold=math.inf).to(x.dtype) / beta)


@form("roll")
def _roll(f: Any, x: Any, shifts: Any, dims: Any = ()) -> Any:
    shifts, dims = ([n] if isinstance(n, int) else n for n in (shifts, dims))
    if not dims:
        return _roll(f, x.reshape(-1), shifts, 0).reshape(x.shape)
    for shift, dim in zip(shifts, dims):
        if cut := shift % x.size(dim):
            x = torch.cat(x.split([x.shape[dim] - cut, cut], dim)[::-1], dim)
    return x.clone()


def norm(gaps: Any, p: float, keepdim: bool = False) -> Any:
    """Over the last axis. As in torch, a distance of 0 passes no gradient."""
    gaps = gaps.abs()
    if math.isinf(p):
        return (gaps.max if p > 0 else gaps.min)(-1, keepdim).values
    if p in (0, 1):
        return (gaps if p else gaps.sign()).sum(-1, keepdim)
    total = (gaps**p).sum(-1, keepdim)
    zero = (total == 0).to(total.dtype)
    return (total + zero) ** (1 / p) * (1 - zero)


form("cdist")(lambda f, x1, x2, p=2, compute_mode=None: norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p))
form("pairwise_distance")(lambda f, x1, x2, p=2, eps=1e-6, keepdim=False: norm(x1 - x2 + eps, p, keepdim))
form("dist")(lambda f, x, other, p=2: norm((x - other).reshape(-1), p))


@form("cosine_similarity")
def _cosine_similarity(f: Any, x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Any:
    """`eps` bounds each length, not their product."""
    a, b = (x.float().transpose(dim, -1) for x in torch.broadcast_tensors(x1, x2))
    products = a / norm(a, 2, True).clamp(min=eps) * (b / norm(b, 2, True).clamp(min=eps))
    return products.transpose(dim, -1).sum(dim).to(x1.dtype)


@form("round")
def _round(f: Any, x: Any, decimals: int = 0) -> Any:
    if decimals:
        raise NotSimulated("PopTorch ignores the decimals of round, which changes results. Scale, round and divide.")
    return x.round() if x.is_floating_point() else x.clone()


def with_padding_in_numbers(
    x: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> tuple:
    """The arguments of a convolution without "same" or "valid", which torch 2.0 cannot export."""
    if padding == "same":
        with untraced():
            gaps = (torch.tensor(dilation) * (torch.tensor(weight.shape[2:]) - 1)).tolist()
        padding = [gap // 2 for gap in gaps]
        if any(gap % 2 for gap in gaps):
            x = functional.pad(x, [n for gap in gaps[::-1] for n in (0, gap % 2)])
    return x, weight, bias, stride, 0 if padding == "valid" else padding, dilation, groups


def strided_group_norm(f: Any, x: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    """With PopART's groupNormStridedChannelGrouping, channel c is in group c % groups."""
    order = torch.arange(x.shape[1]).reshape(-1, groups).t().flatten()
    weight, bias = (None if each is None else each[order] for each in (weight, bias))
    return FORMS["group_norm"](f, x[:, order], groups, weight, bias, eps)[:, order.argsort()]


@form("avg_pool2d avg_pool3d")
def _avg_pool(f: Any, *args: Any, divisor_override: int | None = None, **options: Any) -> Any:
    if divisor_override or any(args[6:]):
        raise NotSimulated("PopTorch ignores divisor_override, which changes results. Scale the average instead.")
    return f(*args, **options)


@form("rot90")
def _rot90(f: Any, x: Any, k: int = 1, dims: Any = (0, 1)) -> Any:
    for _ in range(k % 4):
        x = x.flip(dims[1]).transpose(*dims)
    return x.clone()


@form("tile")
def _tile(f: Any, x: Any, *counts: Any, dims: Any = None) -> Any:
    counts = dims or (counts if isinstance(counts[0], int) else counts[0])
    return x.repeat([1] * (x.dim() - len(counts)) + list(counts))


@form("pixel_shuffle")
def _pixel_shuffle(f: Any, x: Any, upscale_factor: int) -> Any:
    images = f(x.reshape(-1, *x.shape[-3:]), upscale_factor)
    return images.reshape(*x.shape[:-3], *images.shape[1:])


@form("pixel_unshuffle")
def _pixel_unshuffle(f: Any, x: Any, downscale_factor: int) -> Any:
    *batch, channels, height, width = x.shape
    size = height // downscale_factor, width // downscale_factor
    cells = x.reshape(-1, size[0], downscale_factor, size[1], downscale_factor).permute(0, 2, 4, 1, 3)
    return cells.reshape(*batch, channels * downscale_factor**2, *size)


def _at_least(rank: int, x: Any) -> Any:
    shape = [1] * (min(rank, 2) - x.dim()) + list(x.shape)
    return x.reshape(shape + [1] * (rank - len(shape)))


@form("atleast_1d atleast_2d atleast_3d")
def _at_least_each(f: Any, *given: Any) -> Any:
    results = tuple(_at_least(int(f.__name__[-2]), x) for x in tensors_in(given))
    return results[0] if len(given) == 1 and torch.is_tensor(given[0]) else results


form("hstack")(lambda f, tensors: torch.cat([_at_least(1, x) for x in tensors], int(tensors[0].dim() > 1)))
form("vstack row_stack")(lambda f, tensors: torch.cat([_at_least(2, x) for x in tensors]))
form("dstack")(lambda f, tensors: torch.cat([_at_least(3, x) for x in tensors], 2))
form("column_stack")(lambda f, tensors: torch.cat([x if x.dim() > 1 else x.reshape(-1, 1) for x in tensors], 1))


@form("kron")
def _kron(f: Any, x: Any, other: Any) -> Any:
    a, b = ([1] * (max(x.dim(), other.dim()) - each.dim()) + list(each.shape) for each in (x, other))
    pairs = x.reshape([n for size in a for n in (size, 1)]) * other.reshape([n for size in b for n in (1, size)])
    return pairs.reshape([m * n for m, n in zip(a, b)])


@form("isclose")
def _isclose(f: Any, x: Any, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Any:
    gap = (_real(x) - _real(other)).abs()
    close = (x == other) | ((gap < math.inf) & (gap <= atol + rtol * _real(other).abs()))
    return close | (x.isnan() & other.isnan()) if equal_nan else close


@form("nanmean")
def _nanmean(f: Any, x: Any, *args: Any, **options: Any) -> Any:
    return FORMS["nansum"](f, x, *args, **options) / FORMS["nansum"](f, 1 - x.isnan().to(x.dtype), *args, **options)


@form("block_diag")
def _block_diag(f: Any, *tensors: Any) -> Any:
    blocks = [x.reshape(x.shape if x.dim() == 2 else (1, -1)) for x in tensors]
    widths = [x.shape[1] for x in blocks]
    return torch.cat([functional.pad(x, (sum(widths[:at]), sum(widths[at + 1 :]))) for at, x in enumerate(blocks)])


@form("unfold")
def _unfold(f: Any, x: Any, *window: Any, **named: Any) -> Any:
    one_image = f is functional.unfold and x.dim() == 3
    return faithful.with_batch(f, x, *window, **named) if one_image else f(x, *window, **named)


@form("bilinear")
def _bilinear(f: Any, a: Any, b: Any, weight: Any, bias: Any = None) -> Any:
    pairs = (a.unsqueeze(-1) * b.unsqueeze(-2)).flatten(-2)
    return widened(functional.linear, (pairs, weight.flatten(1), bias), {})


@form("cumprod")
def _cumprod(f: Any, x: Any, dim: int, dtype: Any = None) -> Any:
    x, step = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64)), 1
    while x.dim() and step < (size := x.shape[dim]):
        x = torch.cat([x.narrow(dim, 0, step), x.narrow(dim, step, size - step) * x.narrow(dim, 0, size - step)], dim)
        step *= 2
    return x


@form("median")
def _median(f: Any, x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(f, x.reshape(-1), 0).values
    middle = [part.narrow(dim, (x.shape[dim] - 1) // 2, 1) for part in x.sort(dim)]
    return torch.return_types.median([part if keepdim else part.squeeze(dim) for part in middle])


form("sort")(lambda f, x, dim=-1, descending=False, stable=False: x.sort(dim, descending))  # ties keep their order
form("argsort")(lambda f, x, dim=-1, descending=False, stable=False: x.sort(dim, descending)[1])


@form("bincount")
def _bincount(f: Any, x: Any, weights: Any = None, minlength: int = 0) -> Any:
    """PopTorch's has exactly `minlength` bins."""
    hits = x[:, None] == torch.arange(minlength)
    return (hits.long() if weights is None else hits * weights[:, None]).sum(0)


@form("bucketize")
def _bucketize(f: Any, x: Any, boundaries: Any, out_int32: bool = False, right: bool = False) -> Any:
    x, boundaries = promoted(torch.as_tensor(x)[..., None], boundaries)
    count = len(boundaries)
    places = torch.where(boundaries > x if right else boundaries >= x, torch.arange(count), count)
    return places.amin(-1).to(torch.int32 if out_int32 else torch.int64)


@form("cartesian_prod")
def _cartesian_prod(f: Any, *tensors: Any) -> Any:
    grids = torch.meshgrid(*tensors, indexing="ij")
    return torch.stack([grid.reshape(-1) for grid in grids], 1) if len(tensors) > 1 else tensors[0]


@form("take_along_dim")
def _take_along_dim(f: Any, x: Any, indices: Any, dim: int | None = None) -> Any:
    if dim is None:
        return x.reshape(-1).gather(0, indices.reshape(-1))
    shape = [-1 if axis == dim % x.dim() else max(sizes) for axis, sizes in enumerate(zip(x.shape, indices.shape))]
    return x.expand(shape).gather(dim, indices.expand(shape))


@form("batch_norm")
def _batch_norm(f: Any, x: Any, mean: Any, variance: Any, *others: Any, **options: Any) -> Any:
    """When training, the new statistics must show as assignments to the buffers."""
    given = {**dict(zip(("weight", "bias", "training", "momentum", "eps"), others)), **options}
    if f is not functional.batch_norm or not given["training"]:
        return widened(f, (x, mean, variance, *others), options)
    zeros, ones = torch.zeros(x.shape[1]), torch.ones(x.shape[1])
    affine = [default if given[key] is None else given[key] for key, default in (("weight", ones), ("bias", zeros))]
    inputs = [each.float() for each in (x if x.dim() > 2 else x[..., None], *affine, zeros, ones)]

    def compute(x: Any, weight: Any, bias: Any, *_: Any) -> list[Any]:
        statistics = [torch.zeros_like(weight) for _ in range(4)]
        return [functional.batch_norm(x, *statistics[:2], weight, bias, True, 1.0, given["eps"]), *statistics]

    # Without momentum, the new running statistics of PopART's op are the batch's.
    attributes = {"epsilon": float(given["eps"]), "momentum": 0.0}
    y, *statistics = traced_node(GRAPHCORE, "BatchNormalization", attributes, inputs, compute)
    for old, new in zip((mean, variance), statistics):
        if old is not None:
            old.mul_(1 - given["momentum"]).add_((mark("Detach", new) * given["momentum"]).to(old.dtype))
    return y.reshape(x.shape).to(x.dtype)


@form("fold")
def _fold(f: Any, x: Any, output_size: Any, *window: Any, **named: Any) -> Any:
    size = [output_size] * 2 if isinstance(output_size, int) else output_size
    with untraced():  # counted from 1, as 0 is the padding
        cells = torch.arange(1, math.prod(size) + 1).double().reshape(1, 1, *size)
        places = functional.unfold(cells, *window, **named).long().flatten()
    columns = x.reshape(-1, len(places))
    image = columns.new_zeros(len(columns), math.prod(size) + 1).scatter_add(1, places.expand(columns.shape), columns)
    return image[:, 1:].reshape(*x.shape[:-2], -1, *size)


@form("embedding_bag")
def _embedding_bag(f: Any, ids: Any, weight: Any, offsets: Any = None, *, mode: str, **options: Any) -> Any:
    rows, scales = functional.embedding(ids, weight), options.get("per_sample_weights")
    rows = rows if scales is None else rows * scales[..., None]
    reduce = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}[mode]
    if offsets is None or ids.dim() == 2:
        return reduce(rows, 1)
    with untraced():
        ends = offsets.tolist() + [len(ids)] * (not options.get("include_last_offset"))
    return torch.stack([reduce(rows[a:b], 0) if a < b else torch.zeros_like(rows[0]) for a, b in zip(ends, ends[1:])])


FORMS.update({f"arc{name}": FORMS[f"a{name}"] for name in ("sinh", "cosh", "tanh", "tan2")})
FORMS.update({f"special_{name}": FORMS[name] for name in ("erfc", "expm1", "log1p", "round")})
# Which the exporter lacks, and torch writes in other ops for every device. Those are then traced and judged.
COMPOSITES = frozenset("adjoint diff fliplr flipud ger inner matrix_power msort positive ravel special_ndtr".split())
