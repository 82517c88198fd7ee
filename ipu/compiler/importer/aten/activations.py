"""Activations and softmax."""

from __future__ import annotations

from typing import Any

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.compiler.importer.aten.arithmetic import pointwise
from ipu.compiler.importer.aten.registry import as_type, aten, ranked
from ipu.compiler.importer.rules import elementwise as onnx
from ipu.ir.dtypes import Info

pointwise("relu", bF.relu)
pointwise("sigmoid", bF.sigmoid)
pointwise("silu", bF.silu)
pointwise("hardsigmoid", lambda x: onnx.hard_sigmoid(x, alpha=1 / 6))
pointwise("hardswish", onnx.hard_swish)
pointwise("mish", lambda x: x * bF.tanh(bF.softplus(x)))
pointwise("log_sigmoid", lambda x: -bF.softplus(-x))
pointwise("_prelu_kernel", onnx.prelu)
aten("leaky_relu")(bF.leaky_relu)
aten("gelu")(onnx.gelu)


@aten("elu")
def elu(x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    y = bF.elu(x, alpha) if input_scale == 1 else bF.where(x > 0, x, bF.expm1(bF.minimum(x, 0) * input_scale) * alpha)
    return y if scale == 1 else y * scale


@aten("softplus")
def softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    scaled = x if beta == 1 else x * beta
    y = bF.softplus(scaled) if beta == 1 else bF.softplus(scaled) / beta
    return y if threshold >= 20 else bF.where(scaled > threshold, x, y)  # from 20 on, they are equal in float32


@aten("softmax.int _softmax")
def softmax(x: Tensor, axis: int, dtype: Any, *, out: Info) -> Tensor:
    return bF.softmax(ranked(as_type(x, out.dtype)), axis)


@aten("log_softmax.int _log_softmax")
def log_softmax(x: Tensor, axis: int, dtype: Any, *, out: Info) -> Tensor:
    return bF.log_softmax(ranked(as_type(x, out.dtype)), axis)
