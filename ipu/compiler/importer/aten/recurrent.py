"""LSTM and GRU, on PopART's own ops. torch unrolls the plain RNNs and the cells."""

from __future__ import annotations

import functools
from typing import Any, Sequence

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.builder.tensor import emit_many
from ipu.compiler.importer.aten.randomness import dropout
from ipu.compiler.importer.aten.registry import aten

_GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2)}  # torch's, in ONNX's order


def _native(op: str, x: Tensor, state: list[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    def reordered(weight: Tensor) -> Tensor:
        gates = bF.split(weight, len(_GATES[op]))
        return bF.concat([gates[gate] for gate in _GATES[op]])[None]

    inputs, recurrences, *biases = map(reordered, weights)
    bias = bF.concat(biases, 1) if biases else bF.zeros([1, 2 * inputs.shape[1]], x.dtype)
    options: dict[str, Any] = {"linear_before_reset": 1} if op == "GRU" else {}
    given = [x, inputs, recurrences, bias, None, *(part[None] for part in state)]
    y, *last = emit_many(op, given, 1 + len(state), hidden_size=recurrences.shape[2], **options)
    return [y[:, 0], *(part[0] for part in last)]


def _projected(x: Tensor, state: list[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    """An LSTM with `proj_size`, which PopART lacks."""
    (inputs, recurrences, *biases, projection), (h, c), outputs = weights, state, []
    recurrences, projection = recurrences.T, projection.T
    for share in functools.reduce(bF.add, biases, x @ inputs.T):
        entering, keeping, new, leaving = bF.split(share + h @ recurrences, 4, 1)
        c = bF.sigmoid(keeping) * c + bF.sigmoid(entering) * bF.tanh(new)
        h = (bF.sigmoid(leaving) * bF.tanh(c)) @ projection
        outputs.append(h)
    return [bF.stack(outputs), h, c]


@aten("lstm.input gru.input")
def recurrent(
    x: Tensor,
    starts: Tensor | list[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    ratio: float,
    drops: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    training: bool,
) -> list[Tensor]:
    op, states = ("GRU", [starts]) if isinstance(starts, Tensor) else ("LSTM", starts)
    each = len(weights) // len(states[0])
    run = _projected if each % 2 else functools.partial(_native, op)
    x, lasts = bF.swapaxes(x, 0, int(batch_first)), []  # type: ignore[var-annotated]
    for layer in range(layers):
        x, sides = dropout(x, ratio, drops and layer > 0, training=training), []
        for turned in ([], [0])[: 1 + bidirectional]:
            at = len(lasts)
            y, *last = run(bF.flip(x, turned), [state[at] for state in states], weights[at * each : (at + 1) * each])
            sides.append(bF.flip(y, turned))
            lasts.append(last)
        x = bF.concat(sides, 2)
    return [bF.swapaxes(x, 0, int(batch_first)), *map(bF.stack, zip(*lasts))]
