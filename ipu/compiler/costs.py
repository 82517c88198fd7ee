"""Estimated cycles, scratch memory and code of one op on one IPU.

An op takes a fixed number of cycles to synchronise and exchange, then time in proportion to its arithmetic and to
the bytes that it touches. docs/pipelines.md says which constants were fitted, and to what.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ipu import custom_ops
from ipu.builder.ir import Info, Model, Node
from ipu.builder.popart_ops import CONSTANT_INPUTS, is_custom
from ipu.compiler.chips import TILE_BYTES, TILES

MATRIX_EFFICIENCY = 0.6  # of the peak rate; fitted
MATRIX_CYCLES = 5000  # to set up a convolution or a matrix product; fitted
STEP_CYCLES = 400  # to synchronise and start one compute set
FLOPS_PER_CYCLE = {2: 128 * TILES, 4: 32 * TILES}  # by the size of an element
LOCAL_BYTES_PER_CYCLE = 16 * TILES  # a 64-bit load and a 64-bit store
EXCHANGE_BYTES_PER_CYCLE = 4 * TILES
# Poplar plans a convolution to keep its temporary tensors within a share of memory, by making more passes.
SCRATCH_LIMIT = int(0.15 * TILES * TILE_BYTES)
MATRIX_CODE, STEP_CODE = 1024 * TILES, 96 * TILES  # vertex state and exchange code


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These rename the elements of a tensor and compute nothing.
VIEWS = names(
    "Concat DepthToSpace Detach Expand Flatten Identity Nop Reshape Reverse Slice SpaceToDepth Split Squeeze "
    "Subsample Transpose Unsqueeze"
)
MATRIX_OPS = names("Conv ConvTranspose Gemm MatMul LSTM GRU RNN")
# Passes over the data, for ops that need more than one. Each element's result stays on its tile.
_ELEMENTWISE = {
    **dict.fromkeys(
        names(
            "Abs Add And Cast Ceil Clip CopyVarUpdate Equal Floor Greater HardSigmoid IsInf IsNaN LeakyRelu Less Max "
            "Mean Min Mul NearbyInt Neg Not Or PRelu Relu Round Scale Shrink Sign Sub Sum ThresholdedRelu Where"
        ),
        1,
    ),
    **dict.fromkeys(names("BatchNormalization Div Dropout Exp Log Reciprocal Sigmoid Sqrt Tanh"), 2),
    **dict.fromkeys(
        names(
            "Acos Acosh Asin Asinh Atan Atan2 Atanh Cos Cosh Elu Erf Expm1 Fmod Gelu GeluErf Log1p Mod Pow Remainder "
            "Selu Sin Sinh Softplus Softsign Swish Tan"
        ),
        4,
    ),
}
IN_PLACE = VIEWS | frozenset(_ELEMENTWISE)
# Compute sets of the ops that exchange data between tiles. Any other takes two.
_STEPS = {"GroupNormalization": 6, "InstanceNormalization": 6, "LogSoftmax": 5, "Softmax": 5, "Nll": 4, "CumSum": 8}


class Cost(NamedTuple):
    cycles: float = 0
    scratch: int = 0  # bytes, live only while the op runs
    code: int = 0  # bytes, shared by the ops of one IPU that have the same `signature`


def operands(node: Node) -> list[str]:
    """The distinct inputs that exist on the device; a Reshape's shape, say, does not."""
    settled = () if node.domain else CONSTANT_INPUTS.get(node.op, ())
    return list(dict.fromkeys(name for index, name in enumerate(node.inputs) if name and index not in settled))


def signature(node: Node, model: Model) -> tuple[object, ...]:
    """Equal for ops that cost the same, and that PopART's outlining compiles once."""
    tensors = (model.info[name] for name in (*node.inputs, *node.outputs) if name)
    return (node.domain, node.op, repr(node.own_attrs), *tensors)


def op_cost(node: Node, model: Model) -> Cost:
    inputs = [model.info[name] for name in node.inputs if name]
    outputs = [model.info[name] for name in node.outputs if name]
    if is_custom(node):
        return _custom_cost(node, inputs)
    if node.op in VIEWS:
        return Cost()
    read, written = sum(info.nbytes for info in inputs), sum(info.nbytes for info in outputs)
    if node.op in MATRIX_OPS:
        return _matrix_cost(node, inputs, outputs[0], read + written)
    if node.op in _ELEMENTWISE:
        passes = 4 if node.op == "BatchNormalization" and len(outputs) > 1 else _ELEMENTWISE[node.op]
        return Cost(STEP_CYCLES + passes * (read + written) / LOCAL_BYTES_PER_CYCLE, 0, STEP_CODE)
    if node.op in ("TopK", "Sort"):
        # A bitonic network: every comparison is a compute set.
        depth = math.ceil(math.log2(max(inputs[0].shape[node.attrs.get("axis", -1)], 2)))
        steps = depth * (depth + 1) // 2
        return Cost(steps * (STEP_CYCLES + 2 * read / EXCHANGE_BYTES_PER_CYCLE), 2 * read, steps * STEP_CODE)
    if node.op in ("Gather", "DynamicSlice"):  # only the rows asked for move
        read = written
    steps = _STEPS.get(node.op, 2)
    cycles = steps * (STEP_CYCLES + (read + written) / 2 / LOCAL_BYTES_PER_CYCLE) + read / EXCHANGE_BYTES_PER_CYCLE
    return Cost(cycles, min(read, SCRATCH_LIMIT), steps * STEP_CODE)


def flops(node: Node, inputs: list[Info], result: Info) -> int:
    """Multiplications and additions of one of MATRIX_OPS."""
    x, w = inputs[:2]
    if node.op == "Conv":
        return 2 * result.size * math.prod(w.shape[1:])
    if node.op == "ConvTranspose":
        return 2 * x.size * math.prod(w.shape[1:])
    if node.op in ("Gemm", "MatMul"):
        return 2 * result.size * x.shape[0 if node.attrs.get("transA") else -1]
    return 2 * math.prod(x.shape[:2]) * sum(info.size for info in inputs[1:3])


def _matrix_cost(node: Node, inputs: list[Info], result: Info, moved: int) -> Cost:
    rate = FLOPS_PER_CYCLE.get(result.dtype.itemsize, FLOPS_PER_CYCLE[4]) * MATRIX_EFFICIENCY
    if node.op == "Conv" and node.attrs.get("group", 1) > 1:
        # The matrix unit takes 16 channels at a time, and a small group leaves the rest of it idle.
        rate *= min(inputs[1].shape[1] / 16, 1)
    launches = inputs[0].shape[0] if node.op in ("LSTM", "GRU", "RNN") else 1
    cycles = launches * MATRIX_CYCLES + flops(node, inputs, result) / rate + moved / LOCAL_BYTES_PER_CYCLE
    # The operands are copied to the tiles that multiply them, and partial sums have 32 bits.
    return Cost(cycles, min(moved + 4 * result.size, SCRATCH_LIMIT), MATRIX_CODE)


def _custom_cost(node: Node, inputs: list[Info]) -> Cost:
    figures = custom_ops.estimate(node.domain, node.op, node.own_attrs, inputs)
    # Every tile is charged with the fullest one's bytes, since the op cannot run unless that tile has them free.
    return Cost(figures["cycles"], figures["peak_tile_bytes"] * TILES, MATRIX_CODE)
