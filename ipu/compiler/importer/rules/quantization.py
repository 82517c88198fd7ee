"""Quantised ops. An IPU has no integer matrix units, so these give the same numbers but no speed."""

import functools
import math
from typing import Any, Callable, Optional

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.compiler.importer.problems import Refusal
from ipu.compiler.importer.registry import lowering
from ipu.compiler.importer.rules.windows import conv
from ipu.compiler.importer.values import plain_dtype
from ipu.ir.inference import normalize_axis

# float32 sums this many products of two 9-bit differences without rounding.
_EXACT_TERMS = 2**24 // 255**2


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Scales or zero points for the whole tensor, for each index of an axis, or for each block along one."""
    if values.size == 1:
        return bF.reshape(values, [])
    axis = normalize_axis(axis, x.ndim)
    if block_size:
        return bF.gather(values, np.arange(x.shape[axis]) // block_size, axis)
    return bF.reshape(values, [-1] + [1] * (x.ndim - axis - 1))


def _saturate(y: Tensor, zero: Optional[Tensor], dtype: Any) -> Tensor:
    y = bF.cast(bF.round(y))
    limits = np.iinfo(np.dtype(str(dtype)))
    return bF.cast(bF.clip(y if zero is None else y + bF.cast(zero), float(limits.min), float(limits.max)), dtype)


@lowering("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Optional[Tensor] = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = plain_dtype(output_dtype) if output_dtype else "uint8" if zero is None else zero.dtype
    working = plain_dtype(precision) if precision else scale.dtype
    y = bF.cast(x, working) / bF.cast(_spread(scale, x, axis, block_size), working)
    return _saturate(y, None if zero is None else _spread(zero, x, axis, block_size), dtype)


def _centred(x: Tensor, zero: Optional[Tensor], axis: int, block_size: int = 0) -> Tensor:
    if zero is None:
        return bF.cast(x)
    return bF.cast(x) - bF.cast(zero if zero.ndim > 1 and not block_size else _spread(zero, x, axis, block_size))


@lowering("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero: Optional[Tensor] = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    y = _centred(x, zero, axis, block_size) * bF.cast(_spread(scale, x, axis, block_size))
    return bF.cast(y, plain_dtype(output_dtype) if output_dtype else scale.dtype)


def _exact_sum(part: Callable[[slice], Tensor], length: int, step: int) -> Tensor:
    """Add, as int32, the float32 results for slices of the inner axis that are short enough to be exact."""
    parts = (bF.cast(part(slice(start, start + step)), "int32") for start in range(0, length, step))
    return functools.reduce(bF.add, parts)


@lowering("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Optional[Tensor] = None, b_zero: Optional[Tensor] = None) -> Tensor:
    a, b = _centred(a, a_zero, -2), _centred(b, b_zero, -1)
    return _exact_sum(lambda k: a[..., k] @ (b[k] if b.ndim == 1 else b[..., k, :]), a.shape[-1], _EXACT_TERMS)


@lowering("QLinearMatMul")
def qlinear_matmul(
    a: Tensor, a_scale: Tensor, a_zero: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor, scale: Tensor, zero: Tensor
) -> Tensor:
    a_scale = a_scale if a_scale.ndim > 1 else _spread(a_scale, a, -2)
    factor = bF.cast(a_scale) * bF.cast(b_scale) / bF.cast(scale)
    return _saturate(bF.cast(matmul_integer(a, b, a_zero, b_zero)) * factor, zero, zero.dtype)


@lowering("ConvInteger")
def conv_integer(
    x: Tensor,
    w: Tensor,
    x_zero: Optional[Tensor] = None,
    w_zero: Optional[Tensor] = None,
    *,
    group: int = 1,
    **window: Any,
) -> Tensor:
    step = _EXACT_TERMS // math.prod(w.shape[2:])
    if not step:
        raise Refusal(f"its kernel has over {_EXACT_TERMS} elements, too many to sum exactly", "Use the float model.")
    x, w = _centred(x, x_zero, 1).reshape([len(x), group, -1, *x.shape[2:]]), _centred(w, w_zero, 0)
    return _exact_sum(lambda c: conv(x[:, :, c].flatten(1, 2), w[:, c], group=group, **window), w.shape[1], step)


@lowering("QLinearConv")
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Optional[Tensor] = None,
    **window: Any,
) -> Tensor:
    y = conv_integer(x, w, x_zero, w_zero, **window)
    y = y if bias is None else y + _spread(bias, y, 1)
    return _saturate(bF.cast(y) * (x_scale * _spread(w_scale, y, 1) / scale), zero, zero.dtype)
