"""PopART's own words for the errors that scripts and tests tell apart by their text."""

from __future__ import annotations

import re
from typing import Any, Callable

_TYPES = {"float32": "FLOAT", "float64": "DOUBLE"}
_INFO = r"(\w+)\[([\d, ]*)\]"


def _type(name: str) -> str:
    return _TYPES.get(name, name.upper())


def _shape(dims: str) -> str:
    return f"[{dims.replace(',', '')}]"


def _rank(dims: str) -> int:
    return len(dims.split())


def _call(what: str, name: str, theirs: str, ours: str) -> str:
    return f"For CallOp '{name}', number of {what} ({ours}) does not match that of the callee subgraph ({theirs})"


# From the start of one of our messages to PopART's, which its groups fill in.
_WORDINGS: dict[str, str | Callable[..., str]] = {
    r"The anchor '(.*)' is not a tensor of the model": "Anchor tensor `{}' not in Ir Tensors.",
    r"The loss '(.*)' must be a scalar": "Loss tensor, '{}', must be a scalar tensor",
    r"Reduce\w+: axis (-?\d+) is out of range for (\d+)": lambda axis, rank: (
        f"Axis {axis} is out of acceptable range [{-int(rank)}, {int(rank) - 1}]"
    ),
    r"Call '(.*)': has (\d+) outputs, not (\d+)": lambda *found: _call("outputs", *found),
    r"Call '(.*)': its graph .* has (\d+) inputs for (\d+)": lambda *found: _call("inputs", *found),
    r"(\w+): shapes (\[.*?\]) and (\[.*?\]) do not broadcast": (
        "np broadcasting failed on 'Op (ai.onnx.{})', frames {} and {} are not aligned"
    ),
    rf"(\w+): the dtypes differ.*; got {_INFO}, {_INFO}$": lambda op, a, a_dims, b, b_dims: (
        f"np broadcasting failed on 'Op (ai.onnx.{op})', incompatible types {_type(a)} and {_type(b)} "
        f"(shapes {_shape(a_dims)} and {_shape(b_dims)})"
    ),
    r"The tensor .* is (\w+), for which Poplar has no type": lambda dtype: (
        f"The data type {_type(dtype)} is not supported in Poplar"
    ),
    rf"Nll: needs a label for each row.*; got {_INFO}, {_INFO}": lambda a, a_dims, b, b_dims: (
        f"The label tensor ({_type(b):7} {_shape(b_dims)}) must have shape {_shape(a_dims.rpartition(',')[0])} to "
        f"match all but the final dimension of the probabilities tensor ({_type(a):7} {_shape(a_dims)})"
    ),
    r"(\w*Dropout) node .*: the ratio must be in \[0, 1\), not (.*)": (
        "{} ratio value {} is not valid. Please use a value in the interval [0,1)"
    ),
    r"ShapedDropout: the mask's shape": "ShapedDropout: incompatible input tensor and dropout shape.",
    r"(Random\w+) node .*: seed must be left out": (
        "{}: Optional seed attribute is not supported. Use session::setRandomSeed instead."
    ),
    r"(RNN|GRU|LSTM) node .*: (activation_alpha|activation_beta|clip) must be": "{}Op attribute `{}' is not supported",
    r"(RNN|GRU|LSTM) node .*: direction must be": "{}Op attribute `direction' only supports `forward'",
    r"(?:RNN|LSTM) node .*: the activations .*?'(?!relu|sigmoid|tanh)(\w+)'": lambda name: (
        f"Activation '{name.capitalize()}' is not supported"
    ),
    r"AveragePool node .*: count_include_pad": "`count_include_pad` is not supported",
    r"MaxPool node .*: dilations must be 1": "Dilations of value other than 1 are currently not supported.",
    r"Reshape: .* do not fill the shape \[.*-1,.*-1.*\];": (
        "shape input to ReshapeOp can only use -1 to specify one unknown dimension"
    ),
    rf"Transpose: \[(.*)\] is not an order of the axes; got {_INFO}": lambda order, _, dims: (
        f"Rank of permutation tensor {_shape(order)}, rank {_rank(order)} must be equal to rank of input tensor, "
        f"shape {_shape(dims)}, rank {_rank(dims)}." * (_rank(order) != _rank(dims))
    ),
    r"Tile node .*: PopART needs its input '(.*)' to be": "The 'repeats' Tensor `{}' must be of type Constant",
    r"Tile: .*'Repeats' input has incorrect number": (
        "The 'repeats' tensor should have one element for each dimension of the data tensor"
    ),
}


def popart_wording(message: Any) -> str:
    """What PopART says for this message of ours, or nothing if that is not known."""
    for pattern, wording in _WORDINGS.items():
        if found := re.match(pattern, str(message)):
            return (wording.format if isinstance(wording, str) else wording)(*found.groups())
    return ""
