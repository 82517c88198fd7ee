"""Dropout and random numbers."""

from __future__ import annotations

from typing import Any

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.builder.tensor import emit
from ipu.compiler.importer.aten.registry import aten, wide
from ipu.ir.dtypes import FLOAT32, Info, onnx_code


def _drawn(op: str, out: Info | Tensor) -> Tensor:
    return emit(op, shape=list(out.shape) or [1], dtype=onnx_code(FLOAT32)).reshape(out.shape)


def uniform(out: Info | Tensor) -> Tensor:
    return _drawn("RandomUniform", out)


aten("rand rand_like")(lambda _, *, out: uniform(out))
aten("randn randn_like")(lambda _, *, out: _drawn("RandomNormal", out))
aten("uniform")(lambda x, low, high, *, out: uniform(out) * (high - low) + low)
aten("bernoulli.default")(lambda p, *, out: uniform(out) < wide(p))
aten("bernoulli.p bernoulli.Tensor")(lambda x, p, *, out: uniform(out) < (wide(p) if isinstance(p, Tensor) else p))
aten("exponential")(lambda x, rate, *, out: bF.log1p(-uniform(out)) / -rate)


@aten("normal_functional")
def normal_like(x: Tensor, mean: Any, deviation: Any, *, out: Info) -> Tensor:
    return normal(mean, deviation, out=out)


@aten("normal")
def normal(mean: Any, deviation: Any, size: Any = None, *, out: Info) -> Tensor:
    mean, deviation = (wide(x) if isinstance(x, Tensor) else x for x in (mean, deviation))
    return _drawn("RandomNormal", out) * deviation + mean


@aten("randint.default randint_like.default randint_like.low_dtype")
def randint(*given: Any, out: Info) -> Tensor:
    *low, high = (n for n in given if isinstance(n, int))
    return bF.minimum(bF.floor(uniform(out) * (high - sum(low))) + sum(low), high - 1)


aten("randint.low")(randint)
aten("randperm")(lambda n, *, out: bF.topk(uniform(out), n)[1])


@aten("dropout")
def dropout(x: Tensor, ratio: float, drops: bool, *, training: bool) -> Tensor:
    if not (drops and ratio):
        return x
    if ratio == 1:
        return x * 0
    if training:
        return emit("Dropout", x, ratio=float(ratio))
    return x * bF.cast(uniform(x) >= ratio, x.dtype) / (1 - ratio)  # PopART's own drops only in a TrainingSession


@aten("native_dropout")
def native_dropout(x: Tensor, ratio: float, drops: bool | None, *, training: bool) -> Tensor:
    return dropout(x, ratio, drops is not False, training=training)


@aten("rrelu_with_noise_functional")
def rrelu(x: Tensor, noise: Tensor, low: float, high: float, trains: bool, generator: Any) -> list[Tensor]:
    if not trains:
        return [bF.leaky_relu(x, (low + high) / 2), noise]
    slopes = bF.where(x > 0, 1, bF.cast(uniform(x) * (high - low) + low, x.dtype))
    return [x * slopes, slopes]
