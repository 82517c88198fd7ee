"""Special functions, from series and Newton's method. Each is good to about 1e-5 of its result."""

from __future__ import annotations

import functools
import math
from typing import Sequence

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.compiler.importer.aten.registry import aten, wide

_SHIFT = 6  # from here on, three terms of the asymptotic series are as exact as float32


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """With the constant term first."""
    return functools.reduce(
        lambda total, c: total * x + c, coefficients[-2::-1], bF.constant(coefficients[-1], x.dtype)
    )


@aten("erfc prims::erfc")
def erfc(x: Tensor) -> Tensor:
    """Beyond 2, where 1 - erf has lost its digits, by Laplace's continued fraction."""
    x = wide(x)
    far = bF.clip(x, 2.0, 12.0)
    fraction = functools.reduce(lambda rest, k: far + (k / 2) / rest, range(12, 0, -1), far)
    return bF.where(x > 2, bF.exp(-far * far) / (fraction * math.sqrt(math.pi)), 1 - bF.erf(x))


@aten("erfinv prims::erf_inv")
def erfinv(x: Tensor) -> Tensor:
    """Winitzki's estimate, and two steps of Newton's method."""
    x = wide(x)
    size = bF.where(abs(x) == 1, 0, abs(x))
    log = bF.log1p(-size) + bF.log1p(size)
    half = log / 2 + 2 / (math.pi * 0.147)
    y = bF.detach(bF.sqrt(bF.sqrt(half * half - log / 0.147) - half))
    for _ in range(2):
        excess = bF.where(y > 2, (1 - size) - erfc(y), bF.erf(y) - size)
        y = y - excess * bF.exp(y * y) * (math.sqrt(math.pi) / 2)
    return bF.where(abs(x) == 1, math.inf, y) * bF.sign(x)


def _reflected(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Whether x is negative, x or else 1 - x, and π times its distance from the nearest integer."""
    negative = x < 0
    return negative, bF.where(negative, 1 - x, x), bF.where(negative, x - bF.round(x), 0.5) * math.pi


@aten("lgamma prims::lgamma")
def lgamma(x: Tensor) -> Tensor:
    """Stirling's series, reached by Γ(x + 1) = x Γ(x)."""
    negative, z, angle = _reflected(wide(x))
    low = bF.where(z < _SHIFT, z, 1)
    steps = bF.where(z < _SHIFT, bF.log(functools.reduce(bF.mul, (low + k for k in range(_SHIFT)))), 0)
    z = bF.where(z < _SHIFT, z + _SHIFT, z)
    series = _polynomial(1 / (z * z), [1 / 12, -1 / 360, 1 / 1260]) / z
    y = (z - 0.5) * bF.log(z) - z + math.log(2 * math.pi) / 2 + series - steps
    return bF.where(bF.isinf(x), math.inf, bF.where(negative, bF.log(math.pi / abs(bF.sin(angle))) - y, y))


@aten("digamma prims::digamma")
def digamma(x: Tensor) -> Tensor:
    negative, z, angle = _reflected(wide(x))
    steps, z = functools.reduce(bF.add, (1 / (z + k) for k in range(_SHIFT))), z + _SHIFT
    y = bF.log(z) - 0.5 / z - _polynomial(1 / (z * z), [0, 1 / 12, -1 / 120, 1 / 252]) - steps
    return bF.where(negative, bF.where(angle == 0, math.nan, y - math.pi / bF.tan(angle)), y)


@aten("i0 prims::bessel_i0")
def bessel_i0(x: Tensor) -> Tensor:
    x = abs(wide(x))
    near, far = bF.square(bF.minimum(x, 8)) / 4, bF.maximum(x, 8)
    series = functools.reduce(lambda rest, k: rest * near / (k * k) + 1, range(16, 0, -1), bF.ones_like(near))
    tail = _polynomial(1 / far, [1, 1 / 8, 9 / 128, 225 / 3072, 11025 / 98304])
    return bF.where(x < 8, series, bF.exp(far - bF.log(far * (2 * math.pi)) / 2) * tail)
