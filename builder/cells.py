"""One step of ONNX's RNN, GRU and LSTM, in plain ops."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Sequence

from ipu.builder.ops.elementwise import clip
from ipu.builder.ops.shapes import split
from ipu.builder.tensor import Tensor

Activation = Callable[[Tensor], Tensor]
DEFAULT_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}


@dataclass
class Cell:
    """One direction's recurrence. A step takes the input's share of the gates, and the state."""

    recurrent: Tensor  # [hidden, gates * hidden]
    bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[Activation]
    clip: float | None
    linear_before_reset: int
    input_forget: int

    def gate(self, index: int, x: Tensor) -> Tensor:
        return self.activations[index](x if self.clip is None else clip(x, -self.clip, self.clip))

    def rnn(self, x: Tensor, h: Tensor) -> list[Tensor]:
        return [self.gate(0, x + h @ self.recurrent + self.bias)]

    def gru(self, x: Tensor, h: Tensor) -> list[Tensor]:
        size = h.shape[-1]
        back = h @ self.recurrent + self.bias
        update, reset = split(self.gate(0, (x + back)[:, :-size]), 2, -1)
        if self.linear_before_reset:
            kept = reset * back[:, -size:]
        else:
            kept = (reset * h) @ self.recurrent[:, -size:] + self.bias[-size:]
        return [(1 - update) * self.gate(1, x[:, -size:] + kept) + update * h]

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        i, o, f, g = split(x + h @ self.recurrent + self.bias, 4, -1)

        def peeping(gate: Tensor, index: int, cell: Tensor) -> Tensor:
            return self.gate(0, gate if self.peepholes is None else gate + self.peepholes.reshape(3, -1)[index] * cell)

        i = peeping(i, 0, c)
        c = (1 - i if self.input_forget else peeping(f, 2, c)) * c + i * self.gate(1, g)
        return [peeping(o, 1, c) * self.activations[2](c), c]
