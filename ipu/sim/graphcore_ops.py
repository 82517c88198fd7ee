"""PopART's own ai.graphcore ops, written in ops that ONNX Runtime runs. Importing this registers them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ipu.builder.ir import GRAPHCORE, Node
from ipu.ir.dtypes import FLOAT16, FLOAT32
from ipu.sim.translate import ORT_DOMAIN, Translator, Value, carrier, floats, longs, rule


@rule("Gelu GeluErf", GRAPHCORE)
def _gelu(t: Translator, node: Node, x: str) -> str:
    return t("FastGelu" if node.op == "Gelu" else "Gelu", x, domain=ORT_DOMAIN)


@rule("Swish", GRAPHCORE)
def _swish(t: Translator, node: Node, x: str) -> str:
    return t("Mul", x, t("Sigmoid", x))


@rule("NearbyInt", GRAPHCORE)
def _nearby_int(t: Translator, node: Node, x: str) -> str:
    return t("Round", x)


@rule("Scale", GRAPHCORE)
def _scale(t: Translator, node: Node, x: str) -> str:
    return t.cast(t("Mul", t.cast(x, FLOAT32), floats(node.attrs["scale"])), carrier(t.result(node).dtype))


@rule("Log1p Expm1", GRAPHCORE)
def _near_zero(t: Translator, node: Node, x: str) -> str:
    wide, one = t.cast(x, np.float64), np.array(1.0)
    exact = t("Log", t("Add", wide, one)) if node.op == "Log1p" else t("Sub", t("Exp", wide), one)
    # Below this size both functions equal x in float32, and adding 1 would lose its digits.
    return t("Where", t("Less", t("Abs", x), floats(1e-7)), x, t.cast(exact, FLOAT32))


@rule("ScaledAdd", GRAPHCORE)
def _scaled_add(t: Translator, node: Node, a: str, b: str, *scales: str) -> str:
    factors: list[Value] = [*scales, *(floats(node.attrs.get(key, 1)) for key in ("scale0", "scale1")[len(scales) :])]
    return t("Add", t("Mul", a, factors[0]), t("Mul", b, factors[1]))


@rule("Init", GRAPHCORE)
def _init(t: Translator, node: Node) -> str:
    return t("Expand", np.zeros((), carrier(t.result(node).dtype)), longs(t.result(node).shape))


@rule("DepthToSpace", GRAPHCORE)
def _depth_to_space(t: Translator, node: Node, x: str) -> str:
    return t(node.op, x, **node.own_attrs)


@rule("BitwiseXnor", GRAPHCORE)
def _bitwise_xnor(t: Translator, node: Node, *inputs: str) -> str:
    return _bitwise_not(t, node, _bitwise(t, replace(node, op="BitwiseXor"), *inputs))


@rule("BitwiseNot", GRAPHCORE)
def _bitwise_not(t: Translator, node: Node, x: str) -> str:
    return t("Sub", np.array(-1, carrier(t.result(node).dtype)), x)


@rule("BitwiseAnd BitwiseOr BitwiseXor", GRAPHCORE)
def _bitwise(t: Translator, node: Node, *inputs: str) -> str:
    """Bit by bit along a new last axis, since ONNX has these ops only after the opset used here."""
    powers = longs(2 ** np.arange(32, dtype=np.int64))
    wide = (t("Unsqueeze", t.cast(x, np.int64), longs([-1])) for x in inputs)
    bits = t(node.op[len("Bitwise") :], *(t("GreaterOrEqual", t("Mod", x, powers * 2), powers) for x in wide))
    total = t("MatMul", t.cast(bits, np.int64), powers)
    return t.cast(total, carrier(t.result(node).dtype))


@rule("Atan2", GRAPHCORE)
def _atan2(t: Translator, node: Node, y: str, x: str) -> str:
    zero = floats(0)
    angle = t("Where", t("Equal", y, zero), zero, t("Atan", t("Div", y, x)))
    half_turn = t("Where", t("Less", y, zero), floats(-np.pi), floats(np.pi))
    return t("Where", t("Less", x, zero), t("Add", angle, half_turn), angle)


@rule("Subsample", GRAPHCORE)
def _subsample(t: Translator, node: Node, x: str) -> str:
    shape = t.info(node).shape
    return t("Slice", x, longs([0] * len(shape)), longs(shape), longs(range(len(shape))), longs(node.attrs["strides"]))


@rule("Reverse", GRAPHCORE)
def _reverse(t: Translator, node: Node, x: str) -> str:
    axes = node.attrs["dimensions"]
    back = longs([-1] * len(axes))
    return t("Slice", x, back, back * 2**62, longs(axes), back)


@rule("GroupNormalization", GRAPHCORE)
def _group_norm(t: Translator, node: Node, x: str, scale: str, bias: str) -> list[str]:
    shape, groups, epsilon = t.info(node).shape, node.attrs["num_groups"], node.attrs.get("epsilon", 1e-5)
    samples, channels = shape[:2]
    outputs = 1 if t.used.isdisjoint(node.outputs[1:]) else 3
    if groups == 1 and len(shape) == 2:
        y, *statistics = t.many("LayerNormalization", [x, scale, bias], outputs, epsilon=epsilon)
    else:
        strided = t.options.groupNormStridedChannelGrouping  # channel c is in group c % groups
        if strided:
            x = t("Transpose", t.reshape(x, [samples, channels // groups, groups, -1]), perm=[0, 2, 1, 3])
        ones = np.ones(t.info(node).size // (samples * groups), np.float32)
        y, *statistics = t.many("LayerNormalization", [t.reshape(x, [-1, ones.size]), ones], outputs, epsilon=epsilon)
        if strided:
            y = t("Transpose", t.reshape(y, [samples, groups, channels // groups, -1]), perm=[0, 2, 1, 3])
        per_channel = [channels] + [1] * (len(shape) - 2)
        y = t("Add", t("Mul", t.reshape(y, shape), t.reshape(scale, per_channel)), t.reshape(bias, per_channel))
    return [y, *(t.reshape(statistic, [-1]) for statistic in statistics)]


def _positions(t: Translator, node: Node, offsets: str) -> list[tuple[int, str]]:
    """For each sliced axis, the positions that the slice covers."""
    flat = t.reshape(t.cast(offsets, np.int64), [-1])
    return [
        (axis, t("Add", t("Gather", flat, longs(index)), longs(range(size))))
        for index, (axis, size) in enumerate(zip(node.attrs["axes"], node.attrs["sizes"]))
    ]


@rule("DynamicSlice", GRAPHCORE)
def _dynamic_slice(t: Translator, node: Node, x: str, offsets: str, *buffer: str) -> str:
    for axis, positions in _positions(t, node, offsets):
        x = t("Gather", x, positions, axis=axis)
    return t.reshape(x, t.result(node).shape) if buffer else x


@rule("DynamicUpdate DynamicAdd DynamicZero", GRAPHCORE)
def _dynamic_update(t: Translator, node: Node, x: str, offsets: str, *update: str) -> str:
    """Slices along each axis in turn, and then writes each slice back into the one before it."""
    shape, levels = list(t.info(node).shape), []
    for (axis, positions), size in zip(_positions(t, node, offsets), node.attrs["sizes"]):
        shape[axis] = size
        along = t.reshape(positions, [-1] + [1] * (len(shape) - axis % len(shape) - 1))
        levels.append((x, t("Expand", along, longs(shape)), axis))
        x = t("Gather", x, positions, axis=axis)
    part = (
        t.reshape(update[0], shape) if update else t("Expand", np.zeros(1, carrier(t.info(node).dtype)), longs(shape))
    )
    part = t("Add", x, part) if node.op == "DynamicAdd" else part
    for whole, places, axis in reversed(levels):
        part = t("ScatterElements", whole, places, part, axis=axis)
    return part


def _reduced(t: Translator, node: Node, losses: str) -> str:
    reduction = node.attrs["reduction"]
    return losses if reduction == "None" else t(f"Reduce{reduction}", losses, keepdims=0)


@rule("IdentityLoss", GRAPHCORE)
def _identity_loss(t: Translator, node: Node, x: str) -> str:
    return _reduced(t, node, x)


@rule("L1", GRAPHCORE)
def _l1_loss(t: Translator, node: Node, x: str) -> str:
    return _reduced(t, node, t("Mul", t("Abs", x), floats(node.attrs["lambda"])))


@rule("Nll", GRAPHCORE)
def _nll_loss(t: Translator, node: Node, probabilities: str, labels: str) -> str:
    labels = t.cast(labels, np.int64)
    counted = t("Not", t("Equal", labels, longs(node.attrs.get("ignoreIndex", -(2**40)))))
    picks = t("Unsqueeze", t("Where", counted, labels, longs(0)), longs([-1]))
    picked = t.reshape(t("GatherElements", probabilities, picks, axis=-1), t.info(node, 1).shape)
    if not node.attrs.get("inputIsLogProbability"):
        picked = t("Log", t("Max", picked, floats(6.104e-5 if t.info(node).dtype == FLOAT16 else 1e-7)))
    losses = t("Where", counted, t("Neg", picked), floats(0))
    if node.attrs["reduction"] != "Mean":
        return _reduced(t, node, losses)
    count = t("Max", t("ReduceSum", t.cast(counted, FLOAT32), keepdims=0), floats(1))
    return t("Div", t("ReduceSum", losses, keepdims=0), count)
