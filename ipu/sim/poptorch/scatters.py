"""The forms of functions that write to chosen places of a tensor: scatters, fills and assignments."""

from __future__ import annotations

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn import functional

from ipu.sim.poptorch.errors import Unsupported, require
from ipu.sim.poptorch.forms import FORMS, form
from ipu.sim.poptorch.views import put, untraced


def _along(x: Any, dim: int, values: Any) -> Any:
    return values.reshape([-1] + [1] * (x.dim() - 1 - dim % x.dim()))


@form("scatter_reduce")
def _scatter_reduce(f: Any, x: Any, dim: int, index: Any, src: Any, reduce: str, include_self: bool = True) -> Any:
    src, index = src[tuple(map(slice, index.shape))], index.long()
    counts = torch.zeros(x.shape).scatter_add(dim, index, torch.ones(index.shape))
    if reduce in ("sum", "mean"):
        total = (x if include_self else x * (counts == 0)).scatter_add(dim, index, src)
        share = (counts + int(include_self)).clamp(min=1).to(x.dtype)
        return total if reduce == "sum" else total / share if x.is_floating_point() else _FLOOR(f, total, share)
    # Each element against each place that it could go to, along a new last axis.
    limits = (torch.finfo if x.is_floating_point() else lambda _: torch.iinfo(torch.int32))(x.dtype)
    neutral = torch.tensor({"prod": 1, "amax": limits.min, "amin": limits.max}[reduce], dtype=x.dtype)
    hits = index.transpose(dim, -1).unsqueeze(-2) == torch.arange(x.shape[dim])[:, None]
    found = getattr(torch.where(hits, src.transpose(dim, -1).unsqueeze(-2), neutral), reduce)(-1).transpose(dim, -1)
    found = functional.pad(found, [n for old, new in zip(found.shape, x.shape) for n in (new - old, 0)][::-1])
    both = {"prod": torch.mul, "amax": torch.maximum, "amin": torch.minimum}[reduce]
    return torch.where(counts == 0, x, both(x, found) if include_self else found)


_FLOOR = FORMS["floor_divide"]


@form("scatter")
def _scatter(f: Any, x: Any, dim: int, index: Any, src: Any = None, *, value: Any = None, reduce: str = "") -> Any:
    src = value if src is None else src
    src = src[tuple(map(slice, index.shape))] if torch.is_tensor(src) else torch.full(index.shape, src, dtype=x.dtype)
    if not reduce:
        return x.scatter(dim, index.long(), src)
    return _scatter_reduce(f, x, dim, index, src, {"add": "sum", "multiply": "prod"}[reduce])


@form("index_reduce")
def _index_reduce(f: Any, x: Any, dim: int, index: Any, source: Any, reduce: str, include_self: bool = True) -> Any:
    return _scatter_reduce(f, x, dim, _along(x, dim, index).expand(source.shape), source, reduce, include_self)


@form("__setitem__ index_put")
def _index_put(f: Any, x: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    values = values.to(x.dtype) if torch.is_tensor(values) else torch.tensor(values, dtype=x.dtype)
    parts = tuple(indices) if isinstance(indices, tuple) or f.__name__ != "__setitem__" else (indices,)
    tensors = [part for part in parts if torch.is_tensor(part)]
    if any(part.dtype in (torch.bool, torch.uint8) for part in tensors):
        return _masked_put(x, parts, values, accumulate)
    with nullcontext() if tensors else untraced():
        parts = tuple(part.long() if torch.is_tensor(part) else part for part in parts)
        places = torch.arange(x.numel()).reshape(x.shape)[parts if len(parts) > 1 else parts[0]].clone()
    values = values.reshape(values.shape[max(values.dim() - places.dim(), 0) :]).expand(places.shape)
    return put(x, places, values, accumulate) if places.numel() else x


def _masked_put(x: Any, parts: tuple, values: Any, accumulate: bool) -> Any:
    """PopTorch makes a `where` of it, so the values cannot be counted out among the rows that the mask chooses."""
    mask, *others = (part for part in parts if torch.is_tensor(part))
    at = next(index for index, part in enumerate(parts) if part is mask)
    whole = all(part is ... or part == slice(None) for part in parts if not torch.is_tensor(part))
    after = len(parts) - at - 1 if any(part is ... for part in parts[:at]) else x.dim() - at - mask.dim()
    require(
        whole and not others and math.prod(values.shape[: max(values.dim() - after, 0)]) == 1,
        "Assigning through a mask is supported for one mask, and the same values in each place. Use torch.where.",
        Unsupported,
    )
    return torch.where(mask.bool().reshape(*mask.shape, *[1] * after), x + values if accumulate else values, x)


@form("masked_fill")
def _masked_fill(f: Any, x: Any, mask: Any, value: Any) -> Any:
    return torch.where(
        mask.bool(), value.to(x.dtype) if torch.is_tensor(value) else torch.full([], value, dtype=x.dtype), x
    )


@form("index_fill")
def _index_fill(f: Any, x: Any, dim: int, index: Any, value: Any) -> Any:
    hit = (torch.arange(x.shape[dim])[:, None] == index.reshape(-1)).any(1)
    return _masked_fill(f, x, _along(x, dim, hit), value)


@form("slice_scatter")
def _slice_scatter(f: Any, x: Any, src: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    places = torch.tensor(range(x.shape[dim])[start:end:step])
    return x.scatter(dim, _along(x, dim, places).expand(src.shape), src)


@form("select_scatter")
def _select_scatter(f: Any, x: Any, src: Any, dim: int, index: int) -> Any:
    return _slice_scatter(f, x, src.unsqueeze(dim), dim, index, index + 1 or None)
