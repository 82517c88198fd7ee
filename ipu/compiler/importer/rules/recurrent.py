"""LSTM, GRU and RNN.

PopART runs a forward LSTM or GRU with the default activations. It ignores a GRU's sequence lengths, and gives an
LSTM's last state at the longest one. So each direction is run by itself, and any other option is unrolled.
"""

from typing import Any, Callable, Dict, List, Optional, Sequence, Tuple

from ipu import builder as bF
from ipu.builder import Tensor
from ipu.builder.cells import DEFAULT_ACTIVATIONS, Activation, Cell
from ipu.builder.tensor import emit_many
from ipu.compiler.importer.registry import Context, Floats, choose, lowering
from ipu.compiler.importer.rules.elementwise import hard_sigmoid
from ipu.compiler.importer.rules.indexing import reverse_sequence

# Each function, with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: Dict[str, Tuple[Callable[..., Tensor], Tuple[float, ...]]] = {
    "relu": (bF.relu, ()),
    "tanh": (bF.tanh, ()),
    "sigmoid": (bF.sigmoid, ()),
    "softplus": (bF.softplus, ()),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "elu": (bF.elu, (1.0,)),
    "leakyrelu": (bF.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: bF.where(x > alpha, x, 0), (1.0,)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: bF.tanh(x * beta) * alpha, (1.0, 1.0)),
    "hardsigmoid": (lambda x, alpha, beta: hard_sigmoid(x, alpha=alpha, beta=beta), (0.2, 0.5)),
}


def _activations(names: Sequence[str], alphas: Floats, betas: Floats) -> List[Activation]:
    supplies = iter(alphas), iter(betas)

    def bind(name: str) -> Activation:
        function, defaults = choose("activation", name, _ACTIVATIONS)
        arguments = [next(supply, default) for supply, default in zip(supplies, defaults)]
        return lambda x: function(x, *arguments)

    return [bind(name) for name in names]


def _unroll(
    context: Context, step: Callable[..., List[Tensor]], inputs: Tensor, state: List[Tensor], lengths: Optional[Tensor]
) -> List[Tensor]:
    """Every step's output [T, B, H], and the last state. Past a sequence's end, outputs are 0 and the state stays."""
    outputs = []
    for time in context.scope.ledger.steps(len(inputs), context.label):
        new = step(inputs[time], *state)
        live = None if lengths is None else lengths[:, None] > time
        outputs.append(new[0] if live is None else bF.where(live, new[0], 0))
        state = new if live is None else [bF.where(live, now, before) for now, before in zip(new, state)]
    return [bF.stack(outputs), *state]


def _reversed(x: Tensor, lengths: Optional[Tensor]) -> Tensor:
    return bF.flip(x, 0) if lengths is None else reverse_sequence(x, lengths)


@lowering("RNN GRU LSTM")
def recurrent(
    x: Tensor,
    weights: Tensor,
    recurrences: Tensor,
    biases: Optional[Tensor] = None,
    lengths: Optional[Tensor] = None,
    initial_h: Optional[Tensor] = None,
    initial_c: Optional[Tensor] = None,
    peepholes: Optional[Tensor] = None,
    *,
    context: Context,
    activations: Sequence[str] = (),
    activation_alpha: Any = (),
    activation_beta: Any = (),
    clip: Optional[float] = None,
    direction: str = "forward",
    hidden_size: Optional[int] = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> Tuple[Tensor, ...]:
    op, (_, gates, size) = context.node.op, recurrences.shape
    backwards = choose("direction", direction, {"forward": [0], "reverse": [1], "bidirectional": [0, 1]})
    x = bF.swapaxes(x, 0, layout)
    states = [
        bF.zeros([len(backwards), x.shape[1], size], x.dtype) if state is None else bF.swapaxes(state, 0, layout)
        for state in (initial_h, initial_c)[: 1 + (op == "LSTM")]
    ]
    biases = bF.zeros([len(backwards), 2 * gates], x.dtype) if biases is None else biases
    if lengths is not None and lengths.value is not None and (lengths.value == len(x)).all():
        lengths = None
    defaults = DEFAULT_ACTIVATIONS[op] * len(backwards)
    names = [name.lower() for name in activations][: len(defaults)] or defaults
    functions = _activations(names, activation_alpha, activation_beta)
    plain = (
        op != "RNN" and names == defaults and not input_forget and all(v is None for v in (clip, lengths, peepholes))
    )

    runs = []
    for side, backward in enumerate(backwards):
        inputs, own = _reversed(x, lengths) if backward else x, slice(side, side + 1)
        if plain:
            given = [inputs, weights[own], recurrences[own], biases[own], None, *(state[own] for state in states)]
            options: Dict[str, Any] = {"linear_before_reset": linear_before_reset} if op == "GRU" else {}
            y, *last = emit_many(op, given, 1 + len(states), hidden_size=size, **options)
            y, last = y[:, 0], [state[0] for state in last]
        else:
            peeps, used = (
                None if peepholes is None else peepholes[side],
                functions[side * len(DEFAULT_ACTIVATIONS[op]) :],
            )
            cell = Cell(recurrences[side].T, biases[side, gates:], peeps, used, clip, linear_before_reset, input_forget)
            shares = inputs @ weights[side].T + biases[side, :gates]
            y, *last = _unroll(context, getattr(cell, op.lower()), shares, [state[side] for state in states], lengths)
        runs.append([_reversed(y, lengths) if backward else y, *last])
    ys, *lasts = zip(*runs)
    y = bF.stack(ys, 1)
    return bF.moveaxis(y, 2, 0) if layout else y, *(bF.stack(last, layout) for last in lasts)
