"""Inputs other than the example, which the module is likely to take."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import torch

Batch = Sequence[Any]
_DRAWS = 4


def resampled(x: Any, generator: Any) -> Any:
    """Other values from the same range. What was in order stays so, and so do distinct indices and a row's first."""
    if not x.numel():
        return x
    rows, is_real = x.cpu().reshape(-1, x.shape[-1] if x.dim() else 1), x.is_floating_point()
    finite = rows[rows.isfinite()].double()
    low, high = (float(finite.min()), float(finite.max())) if finite.numel() else (0.0, 0.0)
    if low == high:
        low, high = (low, low + 1) if is_real or not low else (0, high) if low > 0 else (low, 0)
    drawn = low + torch.rand(rows.shape, generator=generator, dtype=torch.float64) * (high - low + (not is_real))
    drawn = torch.where(rows.isfinite(), drawn if is_real else drawn.floor(), rows.double()).to(x.dtype)
    steps = rows.double().diff()
    if (steps >= 0).all() and steps.any():
        drawn = drawn.double().sort().values.to(x.dtype)
    if not is_real and rows.shape[1] > 1:
        distinct = rows.double().sort().values.diff().all()
        drawn = (
            (rows if (steps > 0).all() else rows.roll(1, 1)) if distinct else torch.cat([rows[:, :1], drawn[:, 1:]], 1)
        )
    return drawn.reshape(x.shape).to(x.device)


def needed(example: Batch) -> int:
    """How many other inputs to compare on. With few values, a fault may miss one by chance."""
    return _DRAWS if sum(x.numel() for x in example) < 64 else 1


def seconds(example: Batch) -> Iterator[Batch]:
    """Candidates for the second input, of which each keeps more of the example."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(needed(example)):
        yield [resampled(x, generator) for x in example]
    yield [resampled(x, generator) if x.is_floating_point() else x for x in example]
    yield [x.flatten().flip(0).reshape(x.shape) if x.is_floating_point() else x for x in example]


def extremes(example: Batch) -> Iterator[Batch]:
    """Inputs meant to send Python's tests the other way."""
    generator = torch.Generator().manual_seed(1)
    for factor in (-1, 0, 1e-3, 30, -1e3, 1e3):
        varied = [resampled(x, generator) for x in example]
        yield [x * factor if x.is_floating_point() else x for x in varied]
    for factor in (-30, 30):
        yield [x.abs() * factor if x.is_floating_point() else x for x in varied]
    for fill in (torch.zeros_like, torch.ones_like):
        yield [x if x.is_floating_point() else fill(x) for x in example]
    yield [torch.ones_like(x) if x.is_floating_point() else x.flatten().flip(0).reshape(x.shape) for x in example]
