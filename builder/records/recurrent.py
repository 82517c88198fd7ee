"""RNN, GRU and LSTM."""

from __future__ import annotations

from typing import Any, Iterator

from ipu.builder.autodiff.walk import no_rule, through
from ipu.builder.cells import DEFAULT_ACTIVATIONS, Cell
from ipu.builder.ops.creation import zeros
from ipu.builder.ops.elementwise import tanh, where
from ipu.builder.ops.nn import relu, sigmoid
from ipu.builder.ops.shapes import concat, split
from ipu.builder.records import careful, costs, ranges
from ipu.builder.records.common import common_dtype, only
from ipu.builder.records.kernels import longs
from ipu.builder.records.simulation import Translator
from ipu.builder.tensor import Tensor
from ipu.ir.dtypes import INT32, Info
from ipu.ir.graph import Node
from ipu.ir.inference import require
from ipu.ir.record import define

_ACTIVATIONS = {"relu": relu, "sigmoid": sigmoid, "tanh": tanh}


def _shape(node: Node, x: Info, weights: Info, recurrences: Info, *rest: Info) -> list[Info]:
    require(len(x.shape) == len(weights.shape) == len(recurrences.shape) == 3, "needs three dimensions in X, W and R")
    directions, _, size = recurrences.shape
    require(node.attrs.get("hidden_size", size) == size, f"hidden_size does not match the weights' {size}")
    state = Info((directions, x.shape[1], size), common_dtype(x, weights, recurrences))
    return [Info((x.shape[0], *state.shape), x.dtype), state, state]


def _gradient(node: Node, dys: list[Tensor | None], ys: list[Tensor], *inputs: Tensor | None) -> list[Tensor | None]:
    names = [name.lower() for name in node.attrs.get("activations", DEFAULT_ACTIVATIONS[node.op])]
    unusual = "clip" in node.attrs or node.attrs.get("input_forget") or any(node.inputs[7:])
    if unusual or node.attrs.get("direction", "forward") != "forward" or not set(names) <= _ACTIVATIONS.keys():
        raise no_rule(node)

    def unrolled(x: Tensor, w: Tensor, r: Tensor, b: Tensor | None = None, lengths: Any = None, *given: Any) -> Any:
        _, gates, size = r.shape
        b = zeros([1, 2 * gates], x.dtype) if b is None else b
        starts = [*given, None, None][: 1 + (node.op == "LSTM")]
        state = [zeros([x.shape[1], size], x.dtype) if start is None else start[0] for start in starts]
        activations = [_ACTIVATIONS[name] for name in names]
        cell = Cell(r[0].T, b[0, gates:], None, activations, None, node.attrs.get("linear_before_reset", 0), 0)
        outputs = []
        for time, share in enumerate(split(x @ w[0].T + b[0, :gates], len(x))):
            new = getattr(cell, node.op.lower())(share[0], *state)
            if lengths is None or node.op != "LSTM":  # in PopART only an LSTM reads them
                state = new
                outputs.append(new[0])
            else:
                live = lengths[:, None] > time
                state = [where(live, now, before) for now, before in zip(new, state)]
                outputs.append(where(live, new[0], 0))
        return [concat(outputs), outputs[-1], *state[1:]]

    return through(unrolled, dys, *inputs)


def _simulate(t: Translator, node: Node, *inputs: str) -> list[str]:
    """PopART ignores a GRU's lengths, and gives an LSTM's last output at the last step, whatever the length."""
    attrs = {**node.own_attrs, "hidden_size": t.info(node, 2).shape[2]}
    given = [
        name if index != 4 else name and node.op == "LSTM" and t.cast(name, INT32) for index, name in enumerate(inputs)
    ]
    changing = tuple(index for index, x in enumerate(node.inputs) if x and x.is_float and not x.is_constant)
    guard = None if node.op == "RNN" else careful.recurrence(t.info(node).shape[0], changing)
    y, last, *cell = t.many(node.op, [name or "" for name in given], 2 + (node.op == "LSTM"), guard=guard, **attrs)
    if any(given[4:5]):
        last = t("Gather", y, longs(-1))
    return [y, last, *cell]


def _limits(node: Node, patterns: Any) -> Iterator[str]:
    yield from only(node, activation_alpha=(), activation_beta=(), clip=(), direction=("forward",), input_forget=(0,))
    names = [name.lower() for name in node.attrs.get("activations", [])]
    if any(node.inputs[7:]):
        yield "peepholes are not supported"
    if node.op == "GRU":
        yield from only(node, activations=())
    elif not set(names) <= _ACTIVATIONS.keys() or len(names) > len(DEFAULT_ACTIVATIONS[node.op]):
        yield f"the activations {names} must be Relu, Sigmoid or Tanh, and no more than one direction takes"
    elif names[2:] not in ([], names[1:2]):
        yield "the second and third activations must be the same"


_FAMILY: dict[str, Any] = {
    "shape": _shape,
    "gradient": _gradient,
    "cost": costs.recurrent,
    "range": ranges.bounded,
    "simulate": _simulate,
    "limits": _limits,
    "floats_only": True,
    "gradient_of_all": True,
    "rounds": True,
}
define("", "RNN", lacking_opsets=(6,), **_FAMILY)
define("", "GRU", **_FAMILY)
define("", "LSTM", has_proportion=True, **_FAMILY)
