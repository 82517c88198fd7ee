"""`cF`: layers that make their own weights, and ops that take several of PopART's."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import numpy as np

from ipu.engine.errors import require
from ipu.sim.bf import basic_func as bF
from ipu.sim.bf._globals import GLOBAL_V
from ipu.sim.bf.tensors import TTensor, mappin_gc2npy

_NORM_WEIGHTS = {"mean": ("running_mean", 0), "var": ("running_var", 1), "scale": ("weight", 1), "bias": ("bias", 0)}


def temporary_init_weights(
    data: np.ndarray, name: str, train: bool = True, fp16_on: bool | None = False, load_global_first: bool = True
) -> TTensor:
    """A variable, or without `train` a constant. The global initializer's array of its name replaces `data`."""
    full_name = bF.get_builder().getNameScope(name)
    stored = bF.get_global_initializer().get(full_name) if load_global_first else None
    require(stored is not None or not bF.load_strict(), f"load_strict is set, and no weight {full_name!r} was loaded")
    if stored is not None and full_name not in bF.get_exclude_weights():
        require(stored.shape == data.shape, f"The weight {full_name!r} is {data.shape}, but {stored.shape} was loaded")
        data = stored
    data = data.astype(np.float16 if fp16_on else np.float32)
    weight = bF.addInitializedInputTensor(data, name) if train else bF.constant(data)
    for key in ("all_trainable_weights", "all_weights") if train else ("all_weights",):
        GLOBAL_V[key].append(weight)
    return weight


def _weight(name: str, data: Any, shape: Sequence[int], filling: int, train: bool, fp16_on: bool | None) -> TTensor:
    data = np.full(shape, filling, np.float32) if data is None else data
    require(data.shape == tuple(shape), f"The data for {name!r} is {data.shape}, not {tuple(shape)}")
    return temporary_init_weights(data, name, train, fp16_on)


def _restored(x: TTensor, dtype: Any) -> TTensor:
    return x.cast(dtype) if dtype else x


def concat(tensor_list: Sequence[TTensor], dim: int, debugContext: str = "") -> TTensor:
    """Scalars become one row."""
    if tensor_list[0].pureShape:
        return bF._concat(tensor_list, dim, debugContext)
    return stack(tensor_list, 0, debugContext).unsqueeze(0)


def stack(tensors: Sequence[TTensor], dim: int, debugContext: str = "") -> TTensor:
    return bF._concat([x.unsqueeze(dim) for x in tensors], dim, debugContext)


def conv2d(
    input: TTensor,
    filters: int,
    ksize: int = 3,
    bias: bool = True,
    train: bool = True,
    strides: Sequence[int] = (1, 1),
    dilations: Sequence[int] = (1, 1),
    group: int = 1,
    filters_data: np.ndarray | None = None,
    bias_data: np.ndarray | None = None,
    fp16_on: bool | None = None,
    weights_fp16_on: bool | None = None,
    padding_mode: str = "same",
    debugContext: str = "conv",
    bias_training: bool | None = None,
) -> TTensor:
    if padding_mode not in ("same", "valid"):
        raise NotImplementedError(f"conv2d: padding_mode is 'same' or 'valid', not {padding_mode!r}")
    require(bias or bias_data is None, "conv2d: bias_data needs bias=True")
    before, x, half = bF.deduce_half(input, fp16_on)
    prefix = debugContext and f"{debugContext}/"
    stored_half = next((choice for choice in (weights_fp16_on, bF.get_weight_fp16()) if choice is not None), half)
    if stored_half and not half:
        raise RuntimeError("conv2d: the weights cannot be float16 while the input is float32")
    kernel = _weight(f"{prefix}weight", filters_data, (filters, x.pureShape[1], ksize, ksize), 1, train, stored_half)
    if half and not stored_half:
        kernel = TTensor(kernel.name).cast("FLOAT16")
    trains_bias = train if bias_training is None else bias_training
    shift = bias and _weight(f"{prefix}bias", bias_data, [filters], 0, trains_bias, half)
    pads = [ksize // 2 if padding_mode == "same" else 0] * 4
    return _restored(bF._conv2d(x, kernel, shift, strides, pads, dilations, group, prefix), before)


def batch_norm(
    x: TTensor,
    train: bool = False,
    fp16_on: bool | None = None,
    weights: Mapping[str, Any] | None = None,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    debugPrefix: str = "bn",
) -> list[TTensor]:
    """The result and four statistics. Without `train`, `epsilon` is not used: it is 1e-6."""
    before, x, half = bF.deduce_half(x, fp16_on)
    with bF.name_scope(debugPrefix):
        mean, var, scale, bias = (
            _weight(name, (weights or {}).get(key), x.pureShape[1:2], filling, train, half)
            for key, (name, filling) in _NORM_WEIGHTS.items()
        )
        if train:
            results = bF._batchNorm(x, scale, bias, mean, var, 5, momentum, epsilon)
        else:
            mean, var, scale, bias = (each.reshape([1, -1, 1, 1]) for each in (mean, var, scale, bias))
            deviation = bF.sqrt(var + np.array(1e-6, mappin_gc2npy[x.dtype]))
            results = [(x - mean) / deviation * scale + bias, mean, var, mean, var]
    return [_restored(result, before) for result in results]


def fc(
    x: TTensor,
    num_units_out: int,
    weights: np.ndarray | None = None,
    train: bool = False,
    bias: bool = True,
    bias_data: np.ndarray | None = None,
    fp16_on: bool | None = None,
    debugContext: str = "",
) -> TTensor:
    require(bias or bias_data is None, "fc: bias_data needs bias=True")
    before, x, half = bF.deduce_half(x, fp16_on)
    prefix = debugContext and f"{debugContext}/"
    y = bF.matmul(x, _weight(f"{prefix}weight", weights, (x.pureShape[-1], num_units_out), 1, train, half), prefix)
    return _restored(y + _weight(f"{prefix}bias", bias_data, [num_units_out], 0, train, half) if bias else y, before)


def select_by_idx(arr: TTensor, unsigned_keeps: TTensor, dim: int) -> TTensor:
    """Rows of `arr`, and zeros for an index of -1."""
    return bF.matmul(bF.one_hot(unsigned_keeps, arr.pureShape[dim]).cast(arr.dtype), arr)


def greater_equal(x: Any, y: Any, debugContext: str = "") -> TTensor:
    return bF.logical_or(bF.greater(x, y), bF.equal(x, y), debugContext)


def less_equal(x: Any, y: Any, debugContext: str = "") -> TTensor:
    return greater_equal(y, x, debugContext)


def random_shuffle(x: TTensor, seed: None = None, debugPrefix: str = "") -> TTensor:
    """All the elements, not only the rows, and as float32."""
    if seed is not None:
        raise RuntimeError("random_shuffle takes no seed. Use set_seed.")
    with bF.name_scope(debugPrefix):
        flat = x.cast("FLOAT").flatten()
        _, order = bF.topk(bF.randomuniformlike(flat), bF.constant(np.array([x.numel()], np.int64)), dim=0)
        return bF.gather(flat, order.cast("INT32")).reshape(x.pureShape)
