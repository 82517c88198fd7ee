"""`bF`: mostly one op of PopART's for each function, with ONNX's meaning."""

from __future__ import annotations

import math
from typing import Any, Callable, ContextManager, Mapping, Sequence

import numpy as np

from ipu.engine.errors import require
from ipu.sim import popart
from ipu.sim.bf._globals import *  # noqa: F403
from ipu.sim.bf._globals import get_builder, get_memory_proportion
from ipu.sim.bf.tensors import *  # noqa: F403
from ipu.sim.bf.tensors import (
    ConstantTensor,
    ShapeTensor,
    TTensor,
    align_tensor,
    apply,
    constant,
    ids,
    listed,
    mappin_gc2npy,
    to_tensor,
)

Sizes = Sequence[int]


def unified_op_warpper(func: Callable[..., Any]) -> Callable[..., Any]:
    return func


def name_scope(scope_name: str) -> ContextManager[None]:
    return get_builder().nameScope(scope_name)


def add_input_tensor(dtype: Any, shape: Sizes, debugContext: str = "") -> TTensor:
    return TTensor(get_builder().addInputTensor(popart.TensorInfo(dtype, shape), debugContext))


def addInitializedInputTensor(array: np.ndarray, debugContext: str = "") -> TTensor:
    return TTensor(get_builder().addInitializedInputTensor(array, debugContext))


def get_all_params() -> list[TTensor]:
    return [TTensor(name) for name in get_builder().getTrainableTensorIds()]


def shapeConstant(x: Any, debugContext: str = "") -> ShapeTensor:
    return ShapeTensor(None, np.asarray(x))


def ones(shape: Sizes, dtype: str = "FLOAT", debugContext: str = "") -> TTensor:
    return constant(np.ones(shape, mappin_gc2npy[dtype]))


def zeros(shape: Sizes, dtype: str = "FLOAT", debugContext: str = "") -> TTensor:
    return constant(np.zeros(shape, mappin_gc2npy[dtype]))


def oneslike(t: TTensor, dtype: str | None = None, debugContext: str = "") -> TTensor:
    return ones(t.pureShape, dtype or t.dtype)


def zeroslike(t: TTensor, dtype: str | None = None, debugContext: str = "") -> TTensor:
    return zeros(t.pureShape, dtype or t.dtype)


def randomuniformlike(x: TTensor, high: float = 6.0, low: float = -6.0) -> TTensor:
    return apply("randomuniformlike", [x], high=high, low=low)


def _unary(op: str) -> Callable[..., TTensor]:
    return lambda x, debugContext="": apply(op, [x], debugContext)


def _binary(op: str, prepare: Callable[[Sequence[Any]], Sequence[TTensor]]) -> Callable[..., TTensor]:
    return lambda x, y, debugContext="": apply(op, prepare([x, y]), debugContext)


sqrt, exp, log, ceil, abs, logical_not = map(_unary, "sqrt exp log ceil abs logical_not".split())
less, greater, equal = (_binary(op, align_tensor) for op in ("less", "greater", "equal"))
logical_and, logical_or = (_binary(op, list) for op in ("logical_and", "logical_or"))


def identity(input: TTensor, debugContext: str = "") -> TTensor:
    return apply("identity", [input], debugContext)


def sigmoid(tensor: TTensor, debugContext: str = "") -> TTensor:
    return apply("sigmoid", [tensor], debugContext)


def relu(x: Any, debugContext: str = "") -> TTensor:
    return apply("relu", x if isinstance(x, list) else [x], debugContext)


def mean(x: Any, debugContext: str = "") -> TTensor:
    """Element by element, of a list of tensors."""
    return apply("mean", x if isinstance(x, list) else [x], debugContext)


def max(tensor_list: Sequence[TTensor], debugContext: str = "") -> TTensor:
    """Element by element, but constants alone give the one greatest of all their elements."""
    return apply("max", tensor_list, debugContext, lambda *arrays: np.max(arrays))


def min(tensor_list: Sequence[TTensor], debugContext: str = "") -> TTensor:
    """As `max`."""
    return apply("min", tensor_list, debugContext, lambda *arrays: np.min(arrays))


def clip(x: TTensor, minmun: Any = -np.inf, maxmun: Any = np.inf, debugContext: str = "") -> TTensor:
    return apply("clip", [x, *(constant(np.asarray(bound, np.float32)) for bound in (minmun, maxmun))], debugContext)


def where(condition: TTensor, x: TTensor, y: TTensor, debugContext: str = "") -> TTensor:
    return apply("where", [condition, x, y], debugContext)


def matmul(x: TTensor, y: TTensor, debugContext: str = "") -> TTensor:
    return apply("matmul", [x, y], debugContext, np.matmul)


def softmax_2d(x: TTensor, axis: int = 1, debugContext: str = "") -> TTensor:
    require(len(x.pureShape) == 2 and axis in (-1, 1), f"softmax_2d takes the rows of a matrix, not axis {axis} of {x}")
    return apply("softmax", [x], debugContext, axis=axis)


def argmax(x: TTensor, axis: int = 0, keepdims: int = 0, debugContext: str = "") -> TTensor:
    return apply("argmax", [x], debugContext, axis=axis, keepdims=keepdims)


def reducemax(x: TTensor, axes: Any = 0, keepdims: int = 0, debugContext: str = "") -> TTensor:
    return apply("reducemax", [x], debugContext, axes=listed(axes), keepdims=keepdims)


def reducemin(x: TTensor, axes: Any = 0, keepdims: int = 0, debugContext: str = "") -> TTensor:
    return apply("reducemin", [x], debugContext, axes=listed(axes), keepdims=keepdims)


def reduceMean(x: TTensor, axes: Any, keepdims: bool = False, debugContext: str = "") -> TTensor:
    return apply("reducemean", [x], debugContext, axes=listed(axes), keepdims=keepdims)


def reduceSum(x: TTensor, axes: Any = None, keepdims: int = 0, debugContext: str = "") -> TTensor:
    return apply("reducesum", [x], debugContext, axes=listed(axes), keepdims=keepdims)


def reduceprod(x: TTensor, dim: int, keepdims: bool = False, debugContext: str = "") -> TTensor:
    return apply("reduceprod", [x], debugContext, axes=[dim], keepdims=keepdims)


def cumsum(x: TTensor, axes: TTensor, exclusive: int = 0, reverse: int = 0, debugContext: str = "") -> TTensor:
    if x.dtype == "FLOAT16":
        raise NotImplementedError("cumsum does not take FLOAT16. Cast to FLOAT first.")
    return apply("cumsum", [x, axes], debugContext, exclusive=exclusive, reverse=reverse)


def topk(x: TTensor, k: TTensor, sorted: bool = True, dim: int = -1, debugContext: str = "") -> tuple[TTensor, TTensor]:
    values, indices = get_builder().aiOnnx.topk(ids(x, k), axis=dim, sorted=sorted, debugContext=debugContext)
    return TTensor(values), TTensor(indices)


def gather(x: TTensor, indices: TTensor, dim: int = 0, debugContext: str = "") -> TTensor:
    return apply("gather", [x, indices], debugContext, axis=dim)


def one_hot(indices: TTensor, depth: Any, values: TTensor | None = None, debugContext: str = "") -> TTensor:
    """`values` are (off, on). An index of -1 gives a row that is all off."""
    inputs = [indices, to_tensor(depth, "INT64"), constant(np.array([0, 1], np.int32)) if values is None else values]
    require(all("INT" in x.dtype for x in inputs), f"one_hot takes integers, not {inputs}")
    return apply("onehot", inputs, debugContext)


def expand(x: TTensor, shape: TTensor, debugContext: str = "") -> TTensor:
    return apply("expand", [x, shape], debugContext)


def tile(input: TTensor, repeats: TTensor, debugContext: str = "") -> TTensor:
    return apply("tile", [input, repeats], debugContext, np.tile)


def pad(data: TTensor, pads: Any, mode: str = "constant", constant_value: Any = 0, debugContext: str = "") -> TTensor:
    """`pads` has what goes before each axis, and then what goes after each."""
    widths, filling = to_tensor(pads).cast("INT64").flatten(), constant(constant_value).cast(data.dtype)
    return apply("pad", [data, widths, filling], debugContext, mode=mode)


def _concat(tensor_list: Sequence[TTensor], dim: int, debugContext: str = "") -> TTensor:
    return apply("concat", tensor_list, debugContext, lambda *arrays: np.concatenate(arrays, dim), axis=dim)


def split(x: TTensor, lenOfSplit: Sizes, dim: int, debugContext: str = "") -> list[TTensor]:
    return list(map(TTensor, get_builder().aiOnnx.split(ids(x), len(lenOfSplit), dim, lenOfSplit, debugContext)))


def resize(
    x: TTensor,
    roi: TTensor | None = None,
    scales: TTensor | None = None,
    sizes: TTensor | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    debugContext: str = "",
) -> TTensor:
    require((scales is None) != (sizes is None), "resize takes either scales or sizes")
    region, factors = (constant(np.zeros(0, np.float32)) if given is None else given for given in (roi, scales))
    inputs = ids(x, region, factors, *([] if sizes is None else [sizes]))
    how = (coordinate_transformation_mode, cubic_coeff_a, exclude_outside, extrapolation_value, mode, nearest_mode)
    return TTensor(get_builder().aiOnnx.resize(inputs, *how, debugContext))


def _conv2d(
    input: TTensor,
    filter: TTensor,
    bias: Any = False,
    strides: Sizes = (1, 1),
    pads: Sizes = (1, 1, 1, 1),
    dilations: Sizes = (1, 1),
    group: int = 1,
    debugContext: str = "",
) -> TTensor:
    inputs = [input, filter, bias] if bias else [input, filter]
    y = apply("conv", inputs, debugContext, strides=strides, pads=pads, dilations=dilations, group=group)
    if get_memory_proportion() is not None:
        get_builder().setAvailableMemoryProportion(y.name, get_memory_proportion())
    return y


def maxPooling(
    x: TTensor,
    strides: Sizes = (2, 2),
    kernel_size: Sizes = (2, 2),
    padding: Sizes = (0, 0, 0, 0),
    dilations: Sizes = (1, 1),
    ceil_mode: int = 0,
    debugContext: str = "",
) -> TTensor:
    window = {"pads": padding, "strides": strides, "dilations": dilations, "ceil_mode": ceil_mode}
    return TTensor(get_builder().aiOnnx.maxpool(ids(x), 1, kernel_size, debugContext=debugContext, **window)[0])


def avgPooling(
    x: TTensor,
    strides: int = 2,
    kernel_size: int = 2,
    padding: int = 0,
    count_include_pad: int = 0,
    debugContext: str = "",
) -> TTensor:
    window: dict[str, Any] = {"kernel_shape": [kernel_size] * 2, "pads": [padding] * 4, "strides": [strides] * 2}
    return apply("averagepool", [x], debugContext, count_include_pad=count_include_pad, **window)


def _batchNorm(
    x: TTensor,
    scale: TTensor,
    biases: TTensor,
    mean: TTensor,
    var: TTensor,
    num_outputs: int = 1,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    debugContext: str = "",
) -> list[TTensor]:
    inputs = ids(x, scale, biases, mean, var)
    results = get_builder().aiOnnx.batchnormalization(inputs, num_outputs, epsilon, momentum, debugContext)
    return list(map(TTensor, results))


def roi_align(
    x: TTensor,
    rois: TTensor,
    batch_indices: TTensor,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    name: str = "",
) -> TTensor:
    """PopART's own RoiAlign."""
    how = (mode, output_height, output_width, sampling_ratio, spatial_scale)
    return TTensor(get_builder().aiOnnx.roialign(ids(x, rois, batch_indices), *how, name))


def nllloss(
    prob: TTensor, label: TTensor, reductionType: Any = popart.ReductionType.Mean, debugPrefix: str = ""
) -> TTensor:
    with name_scope(debugPrefix):
        return TTensor(get_builder().aiGraphcore.nllloss(ids(prob, label), reductionType, debugContext=debugPrefix))


def printTensor(t: TTensor) -> None:
    get_builder().aiGraphcore.printtensor(ids(t), print_gradient=0)


def recomputation_checkpoint(tensors_or_single_tensor: Any) -> Any:
    if isinstance(tensors_or_single_tensor, TTensor):
        return recomputation_checkpoint([tensors_or_single_tensor])[0]
    return list(map(TTensor, get_builder().checkpointOutput(ids(*tensors_or_single_tensor))))


def int32toint64(t: TTensor) -> TTensor:
    return t.cast("INT64") if t.dtype == "INT32" else t


def sum_list(l: Sequence[Any]) -> Any:  # noqa: E741
    """The product, despite its name."""
    return math.prod(l)


def eliminate_constantTensor_from_list(num_list: Sequence[Any], to_type: Callable[[Any], Any]) -> list[Any]:
    return [to_type(x.data.item()) if isinstance(x, ConstantTensor) else x for x in num_list]


def deduce_half(input: TTensor, fp16_on: bool | None) -> tuple[Any, TTensor, bool | None]:
    """The type to cast a result back to or False, the input in the precision asked for, and whether that is float16.

    With None for `fp16_on`, the input keeps its own.
    """
    if input.dtype not in ("FLOAT", "FLOAT16"):
        raise RuntimeError(f"deduce_half takes FLOAT or FLOAT16, not {input}")
    is_half = input.dtype == "FLOAT16"
    if fp16_on is None or fp16_on == is_half:
        return False, input, is_half or fp16_on
    return "FLOAT16" if is_half else "FLOAT32", input.cast("FLOAT" if is_half else "FLOAT16"), fp16_on


def digit_version(version_str: str) -> tuple[str, ...]:
    """Its parts, which stay strings."""
    return tuple(version_str.replace("+", ".").split("."))


class SGD:
    """Holds a `popart.SGD` as `gc_optimizer`. Only its learning rate can change."""

    def __init__(
        self,
        learning_rate: float = 0.001,
        momentum: float = 0.0005,
        weight_decay: float = 0.0001,
        use_locking: bool = False,
        name: str = "Momentum",
        use_nesterov: bool = False,
        clip_norm: float | None = None,
        lossScaling: float = 1.0,
        specific_dic: Mapping[str, Any] | None = None,
    ) -> None:
        require(not (use_locking or use_nesterov), "bF.SGD has neither use_locking nor use_nesterov")
        self.learning_rate, self.name, self.clip_norm, self.lossScaling = learning_rate, name, clip_norm, lossScaling
        fixed = {"defaultMomentum": momentum, "defaultWeightDecay": weight_decay, "lossScaling": lossScaling}
        self.opti_cfg = {key: (value, True) for key, value in fixed.items()}
        self._make(learning_rate, specific_dic)

    def _make(self, rate: float, specific: Mapping[str, Any] | None) -> None:
        self.opti_cfg["defaultLearningRate"] = (rate, False)
        clipping = [] if self.clip_norm is None else [popart.ClipNormSettings.clipAllWeights(self.clip_norm)]
        self.gc_optimizer = popart.SGD(self.opti_cfg, clipping)
        for weight, values in (specific or {}).items():
            self.gc_optimizer.insertSpecific(weight, values)

    def adj_lr(self, lr: float, sess: popart.TrainingSession, specific_dic: Mapping[str, Any] | None = None) -> None:
        self._make(lr, specific_dic)
        sess.updateOptimizerFromHost(self.gc_optimizer)
