"""The forms of functions that draw random numbers."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from ipu.sim.poptorch.forms import form


def _drawn(draw: Any, shape: Any, dtype: Any = torch.float32) -> Any:
    return draw(list(shape) or [1]).reshape(shape).to(dtype)


form("uniform")(lambda f, x, a=0, b=1, generator=None, **named: _uniform(x, named.get("from", a), named.get("to", b)))
form("exponential")(lambda f, x, lambd=1, generator=None: (1 - _drawn(torch.rand, x.shape)).log() / -lambd)
form("randperm")(lambda f, n, dtype=None, **_: _drawn(torch.rand, [n]).topk(n)[1].to(dtype or torch.int64))


def _uniform(x: Any, low: float, high: float) -> Any:
    return _drawn(torch.rand, x.shape) * (high - low) + low


@form("bernoulli")
def _bernoulli(f: Any, x: Any, p: Any = None, generator: Any = None) -> Any:
    default = 0.5 if f.__name__.endswith("_") else x
    return (_drawn(torch.rand, x.shape) < (default if p is None else p)).to(x.dtype)


@form("normal")
def _normal(f: Any, mean: Any = 0.0, std: Any = 1.0, size: Any = None, dtype: Any = None, **_: Any) -> Any:
    tensors = [x for x in (mean, std) if torch.is_tensor(x)]
    shape = torch.broadcast_shapes(*(x.shape for x in tensors)) if size is None else size
    return _drawn(torch.randn, shape, dtype or (tensors[0].dtype if tensors else torch.float32)) * std + mean


form("normal_")(lambda f, x, mean=0.0, std=1.0, generator=None: _normal(f, mean, std, x.shape))


@form("randint")
def _randint(f: Any, *args: Any, dtype: Any = None, **named: Any) -> Any:
    *bounds, size = [*args, *(named[key] for key in ("low", "high", "size") if key in named)]
    low, high = [0, *bounds][-2:]
    offsets = (_drawn(torch.rand, size) * float(high - low)).floor().clamp(max=float(high - low - 1))
    return (offsets + float(low)).to(dtype or torch.int64)


form("randint_like")(
    lambda f, x, *args, dtype=None, **named: _randint(f, *args, size=x.shape, dtype=dtype or x.dtype, **named)
)


@form("random")
def _random(f: Any, x: Any, *bounds: int, generator: Any = None, **named: int) -> Any:
    most = 2 if x.dtype == torch.bool else 2**11 if x.dtype == torch.half else 2**24
    if not x.is_floating_point() and x.dtype != torch.bool:
        most = min(most, torch.iinfo(x.dtype).max + 1)
    return _randint(f, *([*bounds, *(named[key] for key in ("from", "to") if key in named)] or [most]), x.shape)


@form("rrelu")
def _rrelu(f: Any, x: Any, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, **_: Any) -> Any:
    return torch.where(x > 0, x, x * (_uniform(x, lower, upper).to(x.dtype) if training else (lower + upper) / 2))


@form("dropout1d dropout2d dropout3d")
def _feature_dropout(f: Any, x: Any, p: float, training: bool, **_: Any) -> Any:
    kept = 2 if f.__name__ == "dropout2d" or x.dim() == int(f.__name__[-2]) + 2 else 1
    return x * functional.dropout(x.new_ones([*x.shape[:kept], *[1] * (x.dim() - kept)]), p, training)
