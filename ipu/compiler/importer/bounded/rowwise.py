"""Ops whose ordinary rule is right for padded tensors, once the padding holds a value that changes nothing."""

from typing import Any, List, Optional, Sequence, Tuple

import numpy as np

from ipu import builder as bF
from ipu.builder.ops.elementwise import arithmetic
from ipu.builder.ops.shapes import normalize_axes
from ipu.compiler.importer.bounded import sizes
from ipu.compiler.importer.bounded.padded import Padded, as_padded, extreme
from ipu.compiler.importer.bounded.registry import Dims, Step, broadcast_dims, carrying, stretched, unsupported
from ipu.compiler.importer.bounded.sizes import Dim, Size
from ipu.compiler.importer.problems import DependsOnData
from ipu.compiler.importer.registry import Floats, Ints
from ipu.compiler.importer.rules.linear import einsum_terms
from ipu.compiler.importer.values import Known, Value
from ipu.ir.inference import normalize_axis


@carrying(
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil Celu Clip "
    "Cos Cosh Div Elu Equal Erf Exp Expm1 Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN "
    "LeakyRelu Less LessOrEqual Log Log1p Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu "
    "Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor"
)
def elementwise(step: Step, *inputs: Value) -> Padded:
    given = [as_padded(x) for x in inputs if x is not None]
    dims = broadcast_dims(step, [x.dims for x in given])
    supply = (stretched(x, dims) for x in given)
    operands: List[Any] = [None if x is None else next(supply) for x in inputs]
    if step.op in ("Div", "Mod") and operands[1].dtype.kind != "f":
        operands[1] = operands[1].filled(1, peeks=True)
    return Padded(step.plain(*operands), dims)


@carrying(
    "Cast CastLike Dropout EyeLike Trilu QuantizeLinear DequantizeLinear RandomNormalLike RandomUniformLike "
    "ai.graphcore.Detach"
)
def in_place(step: Step, x: Padded, *others: Value) -> Tuple[Padded, ...]:
    if step.op == "CastLike":
        return (Padded(step.plain(x, Known(np.zeros((), others[0].dtype))), x.dims),)  # type: ignore[union-attr]
    _fixed(others)
    for dim in x.dims[-2:] if step.op in ("EyeLike", "Trilu") else ():
        step.bounds.by_place(dim)
    return tuple(Padded(y, x.dims) for y in step.plain_all())


def _fixed(values: Sequence[Any]) -> None:
    if any(isinstance(x, Padded) for x in values):
        raise unsupported()


@carrying(
    "Conv ConvTranspose ConvInteger QLinearConv AveragePool MaxPool LpPool GlobalAveragePool GlobalMaxPool "
    "GlobalLpPool InstanceNormalization GroupNormalization LRN DepthToSpace SpaceToDepth Upsample"
)
def by_sample(step: Step, x: Padded, *others: Value) -> Tuple[Padded, ...]:
    _fixed(others)
    results = step.plain_all()
    if any(x.open_axes) or len(results[0]) != len(x.tensor):
        raise unsupported("another axis than the batch")
    return tuple(Padded(y, [x.dims[0], *y.shape[1:]]) for y in results)


@carrying("BatchNormalization")
def batch_normalization(step: Step, x: Padded, *others: Value, training_mode: int = 0) -> Padded:
    _fixed(others)
    if training_mode:
        raise unsupported()
    return Padded(step.plain(), x.dims)


@carrying("GridSample")
def grid_sample(step: Step, x: Padded, grid: Padded) -> Padded:
    if any(x.open_axes):
        raise unsupported("another axis than the batch")
    batch = step.same([x.dims[0], grid.dims[0]])
    y = step.plain(x.with_dim(0, batch), grid.with_dim(0, batch).filled(0, peeks=True))
    return Padded(y, [batch, x.dims[1], *grid.dims[1:-1]])


@carrying("Resize")
def resize(
    step: Step,
    x: Padded,
    roi: Value = None,
    scales: Optional[Floats] = None,
    lengths: Optional[Dims] = None,
    *,
    axes: Optional[Ints] = None,
) -> Padded:
    wanted = dict(zip(normalize_axes(axes, x.ndim), lengths or ()))
    if any(dim != x.dims[axis] for axis, dim in wanted.items() if isinstance(dim, Size) or axis in x.open_axes):
        raise DependsOnData(
            "the size that it scales to depends on the data",
            "Scale on the host. If it pastes masks, export the model inside `with ipu.torch.roi_masks():`, and use "
            "ipu.data.paste_masks.",
        )
    y = step.plain(x, *step.inputs[1:3], *[Known(np.array([*map(sizes.high_of, wanted.values())]))] * bool(lengths))
    if any(y.shape[axis] != x.tensor.shape[axis] for axis in x.open_axes):
        raise unsupported()
    return Padded(y, [dim if isinstance(dim, Size) else length for dim, length in zip(x.dims, y.shape)])


@carrying("LayerNormalization RMSNormalization")
def layer_normalization(step: Step, x: Padded, *others: Value, axis: int = -1) -> Tuple[Padded, ...]:
    axis = normalize_axis(axis, x.ndim)
    _fixed(others)
    if any(each >= axis for each in x.open_axes):
        raise unsupported()
    return tuple(Padded(y, [*x.dims[:axis], *y.shape[axis:]]) for y in step.plain_all())


@carrying("Softmax LogSoftmax Hardmax")
def softmax(step: Step, x: Padded, *, axis: Optional[int] = None) -> Padded:
    flattens = step.context.opset < 13
    axis = normalize_axis((1 if flattens else -1) if axis is None else axis, x.ndim)
    return Padded(step.plain(x.filled(-np.inf, range(axis, x.ndim) if flattens else [axis])), x.dims)


@carrying("LpNormalization CumSum CumProd")
def over_an_axis(step: Step, x: Padded, axis: int = -1) -> Padded:
    return Padded(step.plain(x.filled(int(step.op == "CumProd"), [normalize_axis(axis, x.ndim)])), x.dims)


def _reduced(x: Padded, axes: Ints, keepdims: int) -> List[Dim]:
    return [1 if axis in axes else dim for axis, dim in enumerate(x.dims) if keepdims or axis not in axes]


@carrying(
    "ReduceSum ReduceProd ReduceMax ReduceMin ReduceMean ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp"
)
def reduce(
    step: Step, x: Padded, axes: Optional[Ints] = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Padded:
    axes = normalize_axes(axes or ([] if noop_with_empty_axes else None), x.ndim)
    if step.op in ("ReduceMax", "ReduceMin", "ReduceLogSumExp"):
        values = x.filled(extreme(x.dtype, largest=step.op == "ReduceMin"), axes)
    else:
        values = x.filled(int(step.op == "ReduceProd"), axes)
    count = sizes.product([x.dims[axis] for axis in axes])
    if step.op != "ReduceMean" or not isinstance(count, Size):
        y = step.plain(values)
    elif x.dtype.kind == "f":
        y = bF.sum(bF.cast(values, "float32"), axes, bool(keepdims)) / bF.cast(sizes.read(count), "float32")
    else:
        y = arithmetic("Div", bF.sum(values, axes, bool(keepdims)), sizes.read(sizes.maximum(count, 1)))
    return Padded(bF.cast(y, x.dtype), _reduced(x, axes, keepdims))


@carrying("ArgMax ArgMin")
def arg_extreme(step: Step, x: Padded, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Padded:
    axis = normalize_axis(axis, x.ndim)
    dims, length = _reduced(x, [axis], keepdims), x.dims[axis]
    if not isinstance(length, Size):
        return Padded(step.plain(), dims)
    has_rows = sizes.less(0, sizes.product(dims))
    step.forbid(sizes.minimum(sizes.equal(length, 0), has_rows), "an empty axis has no extreme")
    y = step.plain(x.filled(extreme(x.dtype, largest=step.op == "ArgMin"), [axis]))
    return Padded(bF.minimum(y, sizes.read(length) - 1) if select_last_index else y, dims)  # the padding may tie


@carrying("OneHot")
def one_hot(step: Step, indices: Padded, *others: Value, axis: int = -1) -> Padded:
    y = step.plain()
    axis = normalize_axis(axis, y.ndim)
    return Padded(y, [*indices.dims[:axis], y.shape[axis], *indices.dims[axis:]])


def _contracted(
    step: Step, operands: Sequence[Padded], terms: Sequence[Sequence[Any]], output: Sequence[Any]
) -> Padded:
    """An op that multiplies along the axes with one label, and sums over those that its result lacks."""
    labelled = [pair for term, x in zip(terms, operands) for pair in zip(term, x.dims)]
    dims = {key: step.broadcast([dim for label, dim in labelled if label == key]) for key, _ in labelled}
    ready = []
    for term, x in zip(terms, operands):
        x = stretched(x, [dims[label] for label in term])
        summed = [axis for axis, label in enumerate(term) if label not in output and isinstance(dims[label], Size)]
        for axis in summed:  # one of length 1 would be counted for the padding too
            shape = [*x.tensor.shape[:axis], sizes.high_of(dims[term[axis]]), *x.tensor.shape[axis + 1 :]]
            x = x.with_dim(axis, dims[term[axis]], bF.broadcast_to(x.tensor, shape))
        ready.append(x.filled(0, summed) if summed else x)
    return Padded(step.plain(*ready), [dims[label] for label in output])


@carrying("MatMul")
def matmul(step: Step, a: Padded, b: Padded) -> Padded:
    rows, columns = ["row"] * (a.ndim > 1), ["column"] * (b.ndim > 1)
    terms = [*range(2 - a.ndim, 0), *rows, "inner"], [*range(2 - b.ndim, 0), "inner", *columns]
    return _contracted(step, [a, b], terms, [*range(2 - max(a.ndim, b.ndim), 0), *rows, *columns])


@carrying("Gemm")
def gemm(step: Step, a: Padded, b: Padded, c: Optional[Padded] = None, *, transA: int = 0, transB: int = 0) -> Padded:
    terms = ["km" if transA else "mk", "nk" if transB else "kn", *(["mn"[2 - c.ndim :]] if c else [])]
    return _contracted(step, [a, b, *filter(None, [c])], terms, "mn")


@carrying("Einsum")
def einsum(step: Step, *inputs: Padded, equation: str) -> Padded:
    return _contracted(step, inputs, *einsum_terms(equation, [x.ndim for x in inputs]))
