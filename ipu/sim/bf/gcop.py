"""`gcop`: the same ops under the names and arguments of TensorFlow 1. Images have their channels first."""

from __future__ import annotations

import builtins
from types import SimpleNamespace
from typing import Any, Callable, ContextManager, Mapping, Sequence

import numpy as np

from ipu.sim.bf import basic_func as bF
from ipu.sim.bf import combined_func as cF
from ipu.sim.bf import customized_ops as cOps
from ipu.sim.bf._globals import (  # noqa: F401
    enable_global_initializer,
    load_model,
    load_strict,
    safe_mode_off,
    safe_mode_on,
    set_builder,
    set_exclude_weights,
    set_load_strict,
    set_memory_proportion,
    set_options,
    set_seed,
    set_weight_fp16,
)
from ipu.sim.bf.gc_session import DeviceScope
from ipu.sim.bf.initializers import (  # noqa: F401
    constant_initializer,
    ones_initializer,
    random_normal_initializer,
    variance_scaling_initializer,
    zeros_initializer,
)
from ipu.sim.bf.tensors import TTensor, listed, mappin_gc2npy

float32, float16, bool = "FLOAT", "FLOAT16", "BOOL"
int8, int16, int32, int64 = "INT8", "INT16", "INT32", "INT64"
uint8, uint16, uint32, uint64 = "UINT8", "UINT16", "UINT32", "UINT64"
dtypes = SimpleNamespace(float32=float32, **{name.lower(): name for name in bF.mappin_type2bits if name != float32})
mappin_tf2npy, device, name_scope, print_tensor = mappin_gc2npy, DeviceScope, bF.name_scope, bF.printTensor
DEBUG_TENSORS: dict[str, TTensor] = {}
Flag = builtins.bool


def _needs(function: str, **conditions: Any) -> None:
    """Each keyword is an argument, and says whether its value is one that the example has."""
    for argument, holds in conditions.items():
        if not holds:
            raise NotImplementedError(f"gcop.{function} does not have this value of {argument}")


def collect_tensor(t: TTensor, name: str) -> None:
    if DEBUG_TENSORS.setdefault(name, t) is not t:
        raise ValueError(f"collect_tensor: the name {name!r} is taken")


def trainable_variables(scope: None = None) -> list[TTensor]:
    _needs("trainable_variables", scope=scope is None)
    return bF.get_all_trainable_weights()


def variable_scope(scope_name: str, reuse: None = None) -> ContextManager[None]:
    _needs("variable_scope", reuse=reuse is None)
    return name_scope(scope_name)


def placeholder(shape: Any = None, dtype: Any = float32, name: str | None = None) -> TTensor:
    _needs("placeholder", shape=shape is not None)
    return bF.add_input_tensor(dtype, shape, name or "")


def constant(value: Any, dtype: str | None = None, shape: Any = None, name: str = "Const") -> TTensor:
    array = np.asarray(value) if dtype is None else np.asarray(value).astype(mappin_gc2npy[dtype])
    return bF.constant(array if shape is None else array.reshape(shape))


def shape(input: TTensor, out_type: str = int32, name: str = "") -> TTensor:
    return bF.shapeConstant(np.array(input.pureShape, mappin_gc2npy[out_type]))


def range(input_1: Any, input_2: Any = None, delta: Any = 1, dtype: str = int32, name: str = "range") -> TTensor:
    start, limit = (0, input_1) if input_2 is None else (input_1, input_2)
    return constant(np.arange(start, limit, delta), dtype)


def meshgrid(*args: TTensor, **kwargs: Any) -> list[TTensor]:
    _needs("meshgrid", args=bF.check_all_constant(args))
    return list(map(constant, np.meshgrid(*(x.data for x in args), **kwargs)))


def fill(dims: Sequence[int], value: float, name: str | None = None) -> TTensor:
    return bF.ones(dims, int32 if isinstance(value, int) else float32) * value


def zeros(shape: Any, dtype: str = float32, name: str = "") -> TTensor:
    return bF.zeros(listed(shape), dtype)


def ones(shape: Any, dtype: str = float32, name: str = "") -> TTensor:
    return bF.ones(listed(shape), dtype)


def zeros_like(input: TTensor, dtype: str | None = None, name: str = "") -> TTensor:
    return bF.zeroslike(input, dtype)


def ones_like(input: TTensor, dtype: str | None = None, name: str = "") -> TTensor:
    return bF.oneslike(input, dtype)


def _of_x(function: Callable[..., TTensor]) -> Callable[..., TTensor]:
    return lambda x, name="": function(x, name)


def _of_input(function: Callable[..., TTensor]) -> Callable[..., TTensor]:
    return lambda input, name="": function(input, name)


def _of_two(function: Callable[..., TTensor]) -> Callable[..., TTensor]:
    return lambda x, y, name="": function(x, y, name)


def _of_list(function: Callable[..., TTensor]) -> Callable[..., TTensor]:
    return lambda x, y, name="": function([bF.to_tensor(x), bF.to_tensor(y)], name)


def _reduction(function: Callable[..., TTensor]) -> Callable[..., TTensor]:
    return lambda input_tensor, axis=None, keepdims=0, name="": function(input_tensor, axis, keepdims, name)


exp, log, sqrt = map(_of_x, (bF.exp, bF.log, bF.sqrt))
ceil, identity, sigmoid = map(_of_input, (bF.ceil, bF.identity, bF.sigmoid))
greater, less = map(_of_two, (bF.greater, bF.less))
maximum, minimum = map(_of_list, (bF.max, bF.min))
reduce_mean, reduce_sum = map(_reduction, (bF.reduceMean, bF.reduceSum))
reduce_max, reduce_min = map(_reduction, (bF.reducemax, bF.reducemin))


def abs(t: TTensor, name: str = "") -> TTensor:
    return bF.abs(t, name)


def multiply(x: Any, y: Any, name: str = "") -> TTensor:
    return x * y


def matmul(a: TTensor, b: TTensor, name: str = "") -> TTensor:
    return bF.matmul(a, b, name)


def clip_by_value(t: TTensor, clip_value_min: Any, clip_value_max: Any, name: str = "") -> TTensor:
    return bF.clip(t, clip_value_min, clip_value_max, name)


def where(condition: TTensor, x: Any = None, y: Any = None, name: str = "") -> TTensor:
    _needs("where", x=x is not None, y=y is not None)
    return bF.where(condition, x, y, name)


def cast(x: Any, dtype: str, name: str = "") -> TTensor:
    return bF.cast(x, dtype, name) if isinstance(x, TTensor) else constant(x, dtype)


def argmax(input: TTensor, axis: int = 0, name: str = "", dimension: None = None, output_type: str = int64) -> TTensor:
    _needs("argmax", dimension=dimension is None)
    indices = bF.argmax(input, axis, debugContext=name)
    return indices if output_type == int64 else indices.cast(output_type)


def one_hot(
    indices: TTensor,
    depth: Any,
    on_value: int = 1,
    off_value: int = 0,
    axis: None = None,
    dtype: str | None = None,
    name: str = "name",
) -> TTensor:
    _needs("one_hot", axis=axis is None)
    rows = bF.one_hot(indices, depth, constant([off_value, on_value], int32), name)
    return rows if dtype is None else rows.cast(dtype)


def gather(params: TTensor, indices: TTensor, validate_indices: None = None, axis: int = 0, name: str = "") -> TTensor:
    _needs("gather", validate_indices=validate_indices is None)
    return bF.gather(params, indices, axis, name)


def reshape(tensor: TTensor, shape: Any, name: str = "") -> TTensor:
    return bF.reshape(tensor, shape, name)


def transpose(a: TTensor, perm: Any = None, conjugate: Flag = False, name: str = "transpose") -> TTensor:
    _needs("transpose", conjugate=not conjugate)
    return bF.transpose(a, [1, 0] if perm is None else perm, name)


def squeeze(input: TTensor, axis: Any = None, name: str = "") -> TTensor:
    return bF.squeeze(input, [i for i, n in enumerate(input.pureShape) if n == 1] if axis is None else axis, name)


def expand_dims(input: TTensor, axis: Any, name: str = "") -> TTensor:
    return bF.unsqueeze(input, bF.eliminate_constantTensor_from_list(listed(axis), int), name)


def stack(values: Sequence[TTensor], axis: int = 0, name: str = "stack") -> TTensor:
    return cF.stack(values, axis, name)


def concat(values: Sequence[TTensor], axis: int, name: str = "concat") -> TTensor:
    return cF.concat(values, axis, name)


def tile(input: TTensor, multiples: Sequence[Any], name: str = "") -> TTensor:
    return bF.tile(input, constant(bF.eliminate_constantTensor_from_list(multiples, int)), name)


def pad(tensor: TTensor, paddings: Any, mode: str = "CONSTANT", constant_values: Any = 0, name: str = "") -> TTensor:
    return bF.pad(tensor, np.transpose(paddings), mode.lower(), constant_values, name)


def slice(input_: TTensor, begin: Sequence[int], size: Sequence[int], name: str = "") -> TTensor:
    ends = [whole if count == -1 else first + count for first, count, whole in zip(begin, size, input_.pureShape)]
    return bF.gc_slice(input_, range(len(begin)), bF.to_tensor(list(begin)), bF.to_tensor(ends), name)


def _cumsum(x: TTensor, axis: Any = 0, exclusive: int = 0, reverse: int = 0, name: str = "") -> TTensor:
    return bF.cumsum(x, bF.to_tensor(axis), exclusive, reverse, name)


def _softmax(logits: TTensor, axis: int = -1, name: str = "") -> TTensor:
    """Beyond two dimensions it is over the last, whatever `axis` is."""
    if len(logits.pureShape) <= 2:
        return bF.softmax_2d(logits, axis, name)
    return bF.softmax_2d(logits.reshape([-1, logits.pureShape[-1]]), 1, name).reshape(logits.pureShape)


def _cross_entropy(labels: TTensor, logits: TTensor, name: str | None = None, *, axis: int = -1) -> TTensor:
    """The mean over the rows. Labels are class numbers, under both of its names."""
    return bF.nllloss(bF.softmax_2d(logits, axis), labels, debugPrefix=name or "")


def _top_k(input: TTensor, k: Any = 1, sorted: Flag = True, name: str = "") -> tuple[TTensor, TTensor]:
    return bF.topk(input, bF.to_tensor(k, int64), sorted, len(input.pureShape) - 1, name)


def _initial(initializer: Any, shape: list[int], like: TTensor) -> np.ndarray:
    return initializer(shape, mappin_gc2npy[like.dtype])


def _conv2d(
    inputs: TTensor,
    filters: int,
    kernel_size: Any = 3,
    strides: Any = 1,
    padding: str = "valid",
    use_bias: Flag = True,
    kernel_initializer: Any = None,
    bias_initializer: Any = None,
    data_format: str = "channels_last",
    activation: Callable[[TTensor], TTensor] | None = None,
    fp16_on: Flag | None = False,
    name: str = "",
    bias_constraint: str | None = None,
) -> TTensor:
    _needs("layers.conv2d", data_format=data_format == "channels_first", kernel_size=len(set(listed(kernel_size))) == 1)
    size = listed(kernel_size)[0]
    bias = _initial(bias_initializer or zeros_initializer(), [filters], inputs) if use_bias else None
    shape = [filters, inputs.pureShape[1], size, size]
    y = cF.conv2d(
        inputs,
        filters,
        size,
        use_bias,
        strides=[strides] * 2 if isinstance(strides, int) else strides,
        filters_data=_initial(kernel_initializer or variance_scaling_initializer(), shape, inputs),
        bias_data=bias,
        fp16_on=fp16_on,
        padding_mode=padding.lower(),
        debugContext=name,
        bias_training=bias_constraint != "not update",
    )
    return activation(y) if activation else y


def _dense(
    inputs: TTensor,
    units: int,
    activation: Callable[[TTensor], TTensor] | None = None,
    use_bias: Flag = True,
    kernel_initializer: Any = None,
    bias_initializer: Any = None,
    *,
    trainable: Flag = True,
    fp16_on: Flag | None = False,
    name: str = "",
    **others: None,
) -> TTensor:
    _needs("layers.dense", **{key: value is None for key, value in others.items()})
    weights = _initial(kernel_initializer or variance_scaling_initializer(), [inputs.pureShape[-1], units], inputs)
    bias = _initial(bias_initializer or zeros_initializer(), [units], inputs) if use_bias else None
    y = cF.fc(inputs, units, weights, trainable, use_bias, bias, fp16_on, name)
    return activation(y) if activation else y


def _batch_normalization(
    inputs: TTensor,
    axis: int = -1,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    center: Flag = True,
    scale: Flag = True,
    training: Flag = True,
    trainable: Flag = True,
    fused: Flag = False,
    gamma_initializer: Any = None,
    beta_initializer: Any = None,
    moving_mean_initializer: Any = None,
    moving_variance_initializer: Any = None,
    fp16_on: Flag | None = False,
    name: str | None = "",
) -> TTensor:
    _needs("layers.batch_normalization", axis=axis == 1, center=center, scale=scale)
    makers = (moving_mean_initializer, moving_variance_initializer, gamma_initializer, beta_initializer)
    weights = {
        key: make and _initial(make, [inputs.pureShape[1]], inputs)
        for key, make in zip(("mean", "var", "scale", "bias"), makers)
    }
    return cF.batch_norm(inputs, trainable and training, fp16_on, weights, momentum, epsilon, name or "")[0]


def _max_pooling2d(
    inputs: TTensor, pool_size: int = 3, strides: int = 2, padding: str = "same", data_format: str = "channels_last"
) -> TTensor:
    _needs("layers.max_pooling2d", padding=padding.lower() == "same", data_format=data_format == "channels_first")
    return bF.maxPooling(inputs, [strides] * 2, [pool_size] * 2, [pool_size // 2] * 4)


def _non_max_suppression_padded(
    boxes: TTensor,
    scores: TTensor,
    max_output_size: int,
    iou_threshold: float = 0.5,
    score_threshold: float | None = None,
    pad_to_max_output_size: Flag = False,
    sorted_input: Flag = False,
    canonicalized_coordinates: Flag = False,
    tile_size: int = 512,
    name: str = "",
) -> tuple[TTensor, TTensor, TTensor]:
    _needs(
        "image.non_max_suppression_padded",
        pad_to_max_output_size=pad_to_max_output_size,
        canonicalized_coordinates=not canonicalized_coordinates,
    )
    kept, indices, count = cOps.nms(scores, boxes, iou_threshold, max_output_size, score_threshold, name)
    return kept, indices.squeeze(0), count.squeeze(0)


def tmp_sorted_non_max_suppression_padded(
    scores: TTensor, boxes: TTensor, max_output_size: int, iou_threshold: float
) -> tuple[TTensor, TTensor]:
    kept, indices, _ = cOps.nms(scores, boxes, iou_threshold, max_output_size)
    return cF.select_by_idx(scores[0], indices[0], -1).unsqueeze(0), kept


def tmp_multilevel_crop_and_resize(
    features: Mapping[Any, TTensor], boxes: TTensor, output_size: int = 7, use_einsum_gather: Flag = False
) -> TTensor:
    """The mean over the levels, each taken to have a stride of 16."""
    _needs("tmp_multilevel_crop_and_resize", output_size=output_size == 7)
    pooled = [cOps.roi_align(level, boxes, num_rois=boxes.pureShape[1]) for level in features.values()]
    return reduce_mean(stack(pooled), 0)


nn = SimpleNamespace(
    relu=lambda features, name="": bF.relu(features, name),
    top_k=_top_k,
    softmax=_softmax,
    softmax_cross_entropy_with_logits=lambda labels, logits, axis=-1, name="": _cross_entropy(
        labels, logits, name, axis=axis
    ),
    sparse_softmax_cross_entropy_with_logits=_cross_entropy,
)
math = SimpleNamespace(
    equal=_of_two(bF.equal),
    logical_and=_of_two(bF.logical_and),
    logical_or=_of_two(bF.logical_or),
    logical_not=_of_x(bF.logical_not),
    greater_equal=_of_two(cF.greater_equal),
    less_equal=_of_two(cF.less_equal),
    cumsum=_cumsum,
)
random = SimpleNamespace(shuffle=lambda value, seed=None, name="": cF.random_shuffle(value, seed, name))
image = SimpleNamespace(non_max_suppression_padded=_non_max_suppression_padded)
layers = SimpleNamespace(
    conv2d=_conv2d, dense=_dense, batch_normalization=_batch_normalization, max_pooling2d=_max_pooling2d
)
