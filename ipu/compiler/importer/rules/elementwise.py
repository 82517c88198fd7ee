"""Arithmetic, logic, activations, casts and random numbers."""

import functools
from typing import Any, Callable, Dict, Optional, Tuple, Union

import numpy as np

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.builder.ops.elementwise import arithmetic, widen
from ipu.builder.tensor import emit
from ipu.compiler.importer.problems import Refusal
from ipu.compiler.importer.registry import Context, Ints, choose, lowering
from ipu.compiler.importer.values import Known, Value, array_of, plain_dtype, tensor_of
from ipu.ir.dtypes import device_dtype, onnx_code
from ipu.ir.graph import GRAPHCORE

# Ops that mean just what a bF op does. With more than two inputs, they are applied from the left.
_UNARY: Dict[str, Callable[[Tensor], Tensor]] = {
    **{op: getattr(bF, op.lower()) for op in ("Acos", "Asin", "Atan", "Cos", "Cosh", "Sin", "Sinh", "Tan", "Tanh")},
    **{op: getattr(bF, op.lower()) for op in ("Ceil", "Floor", "Round", "Erf", "Exp", "Expm1", "Log", "Log1p")},
    **{op: getattr(bF, op.lower()) for op in ("IsNaN", "Reciprocal", "Relu", "Sigmoid", "Softplus", "Sqrt")},
    "Not": bF.logical_not,
    "Mish": lambda x: x * bF.tanh(bF.softplus(x)),
}
_BINARY: Dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    **{"Add": bF.add, "Sum": bF.add, "Sub": bF.sub, "Mul": bF.mul, "Max": bF.maximum, "Min": bF.minimum},
    **{"And": bF.logical_and, "Or": bF.logical_or, "Xor": bF.logical_xor},
    **{"Less": bF.less, "LessOrEqual": bF.less_equal, "Greater": bF.greater, "GreaterOrEqual": bF.greater_equal},
    "Div": functools.partial(arithmetic, "Div"),  # integers truncate
}


@lowering(" ".join(_UNARY))
def unary(x: Tensor, *, context: Context) -> Tensor:
    return bF.cast(y := _UNARY[context.node.op](x), bool if y.dtype == bool else x.dtype)


@lowering(" ".join(_BINARY))
def binary(*inputs: Tensor, context: Context) -> Tensor:
    return functools.reduce(_BINARY[context.node.op], inputs)


@lowering("Abs Neg Sign")
def signed(x: Tensor, *, context: Context) -> Tensor:
    if x.dtype.kind == "u" and context.node.op != "Neg":
        return x if context.node.op == "Abs" else bF.cast(x > 0, x.dtype)
    return bF.cast(emit(context.node.op, widen(x)), x.dtype)


@lowering("Acosh Atanh Softsign")
def unchanged(x: Tensor, *, context: Context) -> Tensor:
    return emit(context.node.op, x)


@lowering("Asinh")
def asinh(x: Tensor) -> Tensor:
    # PopART computes log(x + sqrt(x² + 1)), which cancels to nothing for large negative x.
    return bF.sign(x) * emit("Asinh", bF.abs(x))


@lowering("Equal")
def equal(a: Tensor, b: Tensor) -> Tensor:
    return bF.equal(a, b) if a.dtype == bool else bF.equal(widen(a), widen(b))


@lowering("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == bool:
        return (condition & a) | (~condition & b)
    return bF.cast(bF.where(condition, widen(a), widen(b)), a.dtype)


@lowering("Mean")
def mean(*inputs: Tensor) -> Tensor:
    return functools.reduce(bF.add, inputs) / len(inputs)


@lowering("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return arithmetic("Fmod", a, b, GRAPHCORE) if fmod else bF.mod(a, b)


@lowering("Pow")
def power(x: Tensor, exponent: Tensor) -> Tensor:
    if x.dtype.kind == "f" or exponent.dtype.kind == "f":
        dtype = x.dtype if x.dtype.kind == "f" else "float32"
        if x.dtype.kind == "f" or exponent.value is None or exponent.value.size > 1 or exponent.value % 1:
            return bF.cast(_whole(bF.pow(bF.cast(x, dtype), bF.cast(exponent, dtype)), x), x.dtype)
    if exponent.value is not None and exponent.size == 1 and exponent.value.item() >= 0:
        return bF.broadcast_to(bF.pow(x, int(exponent.value.item())), np.broadcast_shapes(x.shape, exponent.shape))
    # By squaring, since float32 holds integers only up to 2**24. A negative power truncates to 0, unless x is ±1.
    exponent = bF.cast(exponent, "int32")
    result, square, bits = bF.constant(1, x.dtype), x, bF.abs(exponent)
    most = 2**31 - 1 if exponent.value is None else int(np.abs(exponent.value.astype(np.int64)).max(initial=1))
    for _ in range(max(most.bit_length(), 1)):  # every bit counts, since a power that overflows wraps around
        half = arithmetic("Div", bits, 2)
        result = where(half * 2 == bits, result, result * square)
        square, bits = square * square, half
    vanishes = (exponent < 0) & (bF.abs(x) != 1)
    return where(vanishes, bF.constant(0, x.dtype), result)


def _whole(y: Tensor, like: Tensor) -> Tensor:
    """Before truncation to `like`'s integers, mend a whole power that came out a rounding error too small."""
    return y if like.dtype.kind == "f" else bF.where(abs(y - bF.round(y)) <= abs(y) * 2e-7, bF.round(y), y)


@lowering("BitwiseAnd BitwiseOr BitwiseXor BitwiseNot")
def bitwise(*inputs: Tensor, context: Context) -> Tensor:
    return bF.cast(emit(context.node.op, *map(widen, inputs), domain=GRAPHCORE), inputs[0].dtype)


@lowering("BitShift")
def bit_shift(x: Tensor, by: Tensor, *, direction: str) -> Tensor:
    """By multiplying or dividing by powers of two, in two steps so that each fits the dtype."""
    bits, wide = 8 * x.dtype.itemsize, widen(x)
    by = bF.cast(by, "int32")
    by = bF.where((by < 0) | (by > bits), bits, by)
    powers = bF.constant(2 ** np.arange(17), wide.dtype)
    shift = choose("direction", direction, {"LEFT": bF.mul, "RIGHT": bF.floor_divide})
    return bF.cast(shift(shift(wide, powers[by // 2]), powers[by - by // 2]), x.dtype)


@lowering("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Union[Value, np.ndarray]:
    if detect_negative and detect_positive:
        return bF.isinf(x)
    if detect_negative or detect_positive:
        return bF.isinf(x) & (x < 0 if detect_negative else x > 0)
    return np.zeros(x.shape, bool)


@lowering("Clip")
def clip(x: Tensor, min: Optional[Tensor] = None, max: Optional[Tensor] = None) -> Tensor:
    # Before opset 11 the bounds are attributes, and so arrive as numbers.
    low, high = (bound.value if isinstance(bound, Tensor) else bound for bound in (min, max))
    if x.dtype.kind == "f" and low is not None and high is not None and -np.inf < low <= high < np.inf:
        limit = np.finfo(x.info.dtype).max
        return bF.clip(x, *(np.clip(bound, -limit, limit).item() for bound in (low, high)))
    return bF.clip(x, min, max)


@lowering("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return bF.elu(x, alpha)


@lowering("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return bF.leaky_relu(x, alpha)


@lowering("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return bF.elu(x, alpha) * gamma  # PopART would merge two Selus that differ only in their attributes


@lowering("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return bF.where(x > 0, x, bF.expm1(x / alpha) * alpha)


@lowering("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return bF.where(x > alpha, x, 0)


@lowering("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return bF.where(x < 0, x * slope, x)


@lowering("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return emit("HardSigmoid", x, alpha=alpha, beta=beta)


@lowering("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@lowering("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return bF.silu(x) if alpha == 1 else x * bF.sigmoid(x * alpha)


@lowering("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return bF.gelu(x, approximate=choose("approximate", approximate, {"none": False, "tanh": True}))


@lowering("Identity")
def identity(x: Value) -> Value:
    return x


@lowering("Dropout")
def dropout(
    x: Value, ratio: Value = None, training_mode: bool = False, *, context: Context, seed: int = 0
) -> Tuple[Any, ...]:
    if training_mode and not (isinstance(ratio, Known) and not ratio.array):
        if not context.scope.ledger.training:
            raise Refusal("it is in training mode", "Call model.eval() before exporting.")
        return (emit("Dropout", tensor_of(x), ratio=float(array_of(ratio, "ratio"))),)
    return x, np.broadcast_to(True, x.shape)  # type: ignore[union-attr]


@lowering("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    dtype = plain_dtype(to)
    if isinstance(x, Known) and x.dtype.kind in "biufV" and x.dtype.names is None:  # such as bfloat16 weights
        return Known(x.contents.astype(dtype), x.name, x.is_weight)
    x = tensor_of(x)
    return x != 0 if dtype.kind == "b" and x.dtype.kind == "f" else bF.cast(x, dtype)


@lowering("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return cast(x, to=onnx_code(like.dtype if isinstance(like, Known) else tensor_of(like).dtype))


@lowering("RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
def random(
    like: Value = None,
    *,
    context: Context,
    shape: Optional[Ints] = None,
    dtype: Optional[int] = None,
    seed: Optional[float] = None,
    mean: Optional[float] = None,
    scale: Optional[float] = None,
    low: Optional[float] = None,
    high: Optional[float] = None,
) -> Tensor:
    if seed is not None:
        raise Refusal("it has a seed of its own, and PopART seeds a whole session", "Remove the attribute.")
    default = like.dtype if isinstance(like, (Known, Tensor)) else "float32"
    code = onnx_code(device_dtype(default if dtype is None else plain_dtype(dtype)))
    sizes = list(getattr(like, "shape", shape))  # type: ignore[arg-type]
    op = context.node.op.replace("Like", "")
    return emit(op, shape=sizes, dtype=code, mean=mean, scale=scale, low=low, high=high)
