"""PopART's ops as ops that ONNX Runtime runs, with PopART's results where the two differ.

ONNX Runtime computes in a few wide "carrier" types. After each op that computes, a narrower result is
rounded to its own type and widened again, so float16 overflows and int8 wraps where it would on a device.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Iterable, Sequence, TypeVar, Union

import numpy as np

from ipu.builder.ir import GRAPHCORE, Info, Model, Node
from ipu.builder.popart_ops import REDUCTIONS
from ipu.ir.dtypes import BOOL, FLOAT32, INT32, onnx_code
from ipu.sim.options import SessionOptions

ORT_OPSET = 17
ORT_DOMAIN = "com.microsoft"
Value = Union[str, np.ndarray]  # a tensor of the translated graph, or a constant to add to it
Rule = Callable[..., Union[str, Sequence[str]]]  # (translator, node, *inputs) to its outputs
R = TypeVar("R", bound=Rule)
_RULES: dict[tuple[str, str], Rule] = {}
_NOT_SIMULATED = ("If", "Loop", "Scan")
_ONLY_MOVE = frozenset(
    "Concat CopyVarUpdate Detach Expand Flatten Gather Identity Max MaxPool Min Nop Relu Reshape Reverse "
    "Slice Split Squeeze Subsample Tile Transpose Unsqueeze Where".split()
)


def carrier(dtype: np.dtype) -> np.dtype:
    if dtype.kind in "bf":
        return BOOL if dtype == BOOL else FLOAT32
    return INT32 if np.can_cast(dtype, INT32) else np.dtype(np.int64)


def simulates(node: Node) -> bool:
    return (node.domain, node.op) in _RULES if node.domain else node.op not in _NOT_SIMULATED


def rule(ops: str, domain: str = "") -> Callable[[R], R]:
    def register(function: R) -> R:
        _RULES.update({(domain, op): function for op in ops.split()})
        return function

    return register


class Translator:
    """Collects the ONNX Runtime graph for some of a model's nodes. Calling it adds one op."""

    def __init__(self, model: Model, options: SessionOptions, used: Iterable[str]) -> None:
        self.model, self.options, self.used = model, options, set(used)
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}
        self._names = {"": ""}
        self._source = ""

    def __call__(self, op: str, *inputs: Value, domain: str = "", **attrs: Any) -> str:
        return self.many(op, inputs, 1, domain, **attrs)[0]

    def many(self, op: str, inputs: Sequence[Value], outputs: int, domain: str = "", **attrs: Any) -> list[str]:
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        results = [f"t{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(Node(op, names, results, attrs, domain, f"{self._source}#{len(self.nodes)}"))
        return results

    def constant(self, value: np.ndarray) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(value)
        return name

    def cast(self, value: Value, dtype: Any) -> str:
        return self("Cast", value, to=onnx_code(dtype))

    def reshape(self, value: Value, shape: Sequence[int]) -> str:
        return self("Reshape", value, longs(shape), allowzero=1)

    def info(self, node: Node, index: int = 0) -> Info:
        """The shape and true dtype of one of the node's inputs."""
        return self.model.info[node.inputs[index]]

    def result(self, node: Node) -> Info:
        return self.model.info[node.outputs[0]]

    def fixed(self, node: Node, index: int) -> Any:
        """The array of an input that must be constant, or None if it is left out."""
        return self.model.constants[node.inputs[index]] if node.inputs[index:] and node.inputs[index] else None

    def take(self, tensor: str, alias: str) -> None:
        """Make `tensor` an input of the translated graph, under the name `alias`."""
        dtype = self.model.info[tensor].dtype
        self._names[tensor] = alias if dtype == carrier(dtype) else self.cast(alias, carrier(dtype))

    def give(self, tensor: str) -> str:
        """Make `tensor` an output, in its own dtype."""
        dtype = self.model.info[tensor].dtype
        return self("Identity", self._name(tensor)) if dtype == carrier(dtype) else self.cast(self._name(tensor), dtype)

    def _name(self, tensor: str) -> str:
        if tensor not in self._names:
            array = self.model.constants[tensor]
            self._names[tensor] = self.constant(array.astype(carrier(array.dtype), copy=False))
        return self._names[tensor]

    def add(self, node: Node) -> None:
        self._source = node.name or node.outputs[0]
        results = _RULES.get((node.domain, node.op), _unchanged)(self, node, *map(self._name, node.inputs))
        for tensor, value in zip(node.outputs, [results] if isinstance(results, str) else results):
            if tensor:
                dtype = self.model.info[tensor].dtype
                if dtype != carrier(dtype) and node.op not in _ONLY_MOVE:
                    value = self.cast(self.cast(value, dtype), carrier(dtype))
                self._names[tensor] = value


def longs(values: Any) -> np.ndarray:
    return np.asarray(values, np.int64)


def floats(values: Any) -> np.ndarray:
    return np.asarray(values, np.float32)


def _unchanged(t: Translator, node: Node, *inputs: Value) -> list[str]:
    return t.many(node.op, inputs, len(node.outputs), **node.own_attrs)


@rule("Identity")
@rule("Detach Nop ReplicatedAllReduce", GRAPHCORE)  # the engine runs the last itself
def _identity(t: Translator, node: Node, x: str) -> str:
    return x


@rule("CopyVarUpdate", GRAPHCORE)
def _copy_var_update(t: Translator, node: Node, variable: str, value: str) -> str:
    return value  # the engine stores it


@rule("Dropout")
def _dropout(t: Translator, node: Node, x: str) -> list[str]:
    return [x, t("Expand", np.array(True), longs(t.info(node).shape))]


@rule("Cast")
def _cast(t: Translator, node: Node, x: str) -> str:
    return t.cast(x, carrier(t.result(node).dtype))


@rule("Reshape Flatten Squeeze Unsqueeze")
@rule("Reshape", GRAPHCORE)
def _reshape(t: Translator, node: Node, x: str, *shape: str) -> str:
    return t.reshape(x, t.result(node).shape)


@rule("Expand Tile Slice CumSum")
@rule("Slice", GRAPHCORE)
def _with_long_parameters(t: Translator, node: Node, x: str, *parameters: str) -> str:
    given = [name and longs(t.fixed(node, index)) for index, name in enumerate(parameters, start=1)]
    return t(node.op, x, *given, **node.own_attrs)


@rule("Pad")
def _pad(t: Translator, node: Node, x: str, pads: str, *value: str) -> str:
    fill = [t.cast(name, carrier(t.info(node).dtype)) for name in value if name]
    return t("Pad", x, longs(t.fixed(node, 1)), *fill, **node.own_attrs)


@rule("Split")
def _split(t: Translator, node: Node, x: str) -> list[str]:
    axis = node.attrs.get("axis", 0)
    sizes = longs([t.model.info[name].shape[axis] for name in node.outputs])
    return t.many("Split", [x, sizes], len(node.outputs), axis=axis)


@rule(REDUCTIONS)
def _reduce(t: Translator, node: Node, x: str) -> str:
    axes, keepdims = node.attrs.get("axes"), node.attrs.get("keepdims", 1)
    if axes is None:
        return t(node.op, x, keepdims=keepdims)
    if not axes:  # each element is reduced by itself
        x, axes, keepdims = t("Unsqueeze", x, longs([0])), [0], 0
    if node.op == "ReduceSum":
        return t(node.op, x, longs(axes), keepdims=keepdims)
    return t(node.op, x, axes=axes, keepdims=keepdims)


@rule("Mod")
@rule("Fmod Remainder", GRAPHCORE)
def _mod(t: Translator, node: Node, a: str, b: str) -> str:
    """The result has the sign of `a` with `fmod`, and otherwise that of `b`."""
    rest = t("Mod", a, b, fmod=1)
    if node.op == "Fmod" or node.attrs.get("fmod"):
        return rest
    zero = np.zeros((), carrier(t.result(node).dtype))
    opposed = t("Less", t("Mul", t("Sign", rest), t("Sign", b)), zero)
    return t("Where", opposed, t("Add", rest, b), rest)


@rule("GRU LSTM RNN")
def _recurrent(t: Translator, node: Node, *inputs: str) -> list[str]:
    """PopART ignores a GRU's lengths, and gives an LSTM's last output at the last step, whatever the length."""
    attrs = {**node.own_attrs, "hidden_size": t.info(node, 2).shape[2]}
    given = [
        name if index != 4 else name and node.op == "LSTM" and t.cast(name, INT32) for index, name in enumerate(inputs)
    ]
    y, last, *cell = t.many(node.op, [name or "" for name in given], 2 + (node.op == "LSTM"), **attrs)
    if any(given[4:5]):
        last = t("Gather", y, longs(-1))
    return [y, last, *cell]


@rule("Softmax LogSoftmax")
def _softmax(t: Translator, node: Node, x: str) -> str:
    shape, axis = t.info(node).shape, node.attrs.get("axis", 1)
    if axis in (-1, len(shape) - 1):
        return t(node.op, x, axis=-1)
    return t.reshape(t(node.op, t.reshape(x, [math.prod(shape[:axis]), math.prod(shape[axis:])]), axis=-1), shape)


@rule("Where")
def _where(t: Translator, node: Node, condition: str, a: str, b: str) -> str:
    if t.result(node).dtype != BOOL:
        return t("Where", condition, a, b)
    return t("Or", t("And", condition, a), t("And", t("Not", condition), b))


@rule("ArgMax ArgMin")
def _arg_extreme(t: Translator, node: Node, x: str) -> str:
    return t.cast(t(node.op, x, **node.own_attrs), INT32)


@rule("TopK")
def _topk(t: Translator, node: Node, x: str, k: str) -> list[str]:
    values, indices = t.many("TopK", [x, longs(t.fixed(node, 1)).reshape(1)], 2, **node.own_attrs)
    return [values, t.cast(indices, INT32)]


def unsigned(t: Translator, node: Node, position: int, indices: str) -> str:
    """The device reads indices as unsigned. A negative one is sent out of range, so that the run fails."""
    known = t.model.constants.get(node.inputs[position])
    if known is not None and known.min(initial=0) >= 0:
        return indices
    wide = t.cast(indices, np.int64)
    return t("Where", t("Less", wide, longs(0)), t("Add", wide, longs(2**32)), wide)


@rule("Gather")
def _gather(t: Translator, node: Node, x: str, indices: str) -> str:
    return t("Gather", x, unsigned(t, node, 1, indices), axis=node.attrs.get("axis", 0))


@rule("Scatter ScatterElements")
def _scatter(t: Translator, node: Node, x: str, indices: str, values: str) -> str:
    shape = t.info(node, 1).shape
    if t.info(node, 2).shape != shape:  # as in torch, values beyond the indices are left out
        values = t("Slice", values, longs([0] * len(shape)), longs(shape))
    return t("ScatterElements", x, unsigned(t, node, 1, indices), values, axis=node.attrs.get("axis", 0))


@rule("OneHot")
def _one_hot(t: Translator, node: Node, indices: str, depth: str, values: str) -> str:
    shape = t.result(node).shape
    axis = node.attrs.get("axis", -1) % len(shape)
    classes = np.arange(shape[axis]).reshape([-1] + [1] * (len(shape) - axis - 1))
    hot = t("Equal", t("Unsqueeze", t.cast(indices, np.int64), longs([axis])), longs(classes))
    return t("Gather", values, t.cast(hot, np.int64))


@rule("Round")
@rule("Round", GRAPHCORE)
def _round_away_from_zero(t: Translator, node: Node, x: str) -> str:
    size = t("Abs", x)
    whole = t("Floor", size)
    up = t.cast(t("GreaterOrEqual", t("Sub", size, whole), floats(0.5)), FLOAT32)
    return t("Mul", t("Sign", x), t("Add", whole, up))


@rule("RoiAlign")
def _roi_align(t: Translator, node: Node, x: str, rois: str, images: str) -> str:
    attrs = {"sampling_ratio": 1, "output_height": 7, "output_width": 7, **node.own_attrs, "mode": "avg"}
    return t("RoiAlign", x, rois, t.cast(images, np.int64), coordinate_transformation_mode="output_half_pixel", **attrs)
