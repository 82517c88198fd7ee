"""A recurrent detector of signing in pose flow, after Moryossef et al., 2020: one LSTM, and a tag for each frame."""

from __future__ import annotations

from typing import Iterable, Iterator, Mapping

import numpy as np

from ipu import builder as bF
from ipu.data import batched
from ipu.nested import NestedMap

__all__ = ["clip_batches", "initial_weights", "sign_logits", "sign_loss"]


def initial_weights(points: int, *, hidden: int = 32, classes: int = 2, seed: int = 0) -> dict[str, np.ndarray]:
    """Weights to train from. The LSTM's gates are in torch's order: input, forget, cell, output."""
    rng = np.random.default_rng(seed)
    shapes = {
        "lstm/input": (points, 4 * hidden),
        "lstm/recurrent": (hidden, 4 * hidden),
        "tags/weight": (hidden, classes),
    }
    weights = {name: rng.uniform(-1, 1, shape) / np.sqrt(hidden) for name, shape in shapes.items()}
    weights["lstm/bias"] = np.repeat([0, 1, 0, 0], hidden)  # at first, remember
    weights["tags/bias"] = np.zeros(classes)
    return {name: value.astype(np.float32) for name, value in weights.items()}


def sign_logits(src: bF.MaskedTensor, weights: Mapping[str, np.ndarray]) -> bF.MaskedTensor:
    """From flow [batch, frames, points] to logits [batch, frames, classes], each from its frame and those before.

    A frame in which every point is missing is padding: it leaves the state alone, and its logits are missing.
    """
    variables = {name: bF.variable(value, name) for name, value in weights.items()}
    present = src.mask.any(-1, keepdims=True)
    # Speeds in pixels run from 0 to thousands, and a body has up to hundreds of points that move together. Either
    # would pin the gates open or shut.
    inputs = bF.linear(bF.log1p(src.zero_filled()) / src.shape[-1], variables["lstm/input"], variables["lstm/bias"])
    h = c = bF.zeros((len(src), len(variables["lstm/recurrent"])))
    states = []
    for x, real in zip(inputs.swapaxes(0, 1), present.swapaxes(0, 1)):
        admit, keep, new, show = bF.split(x + h @ variables["lstm/recurrent"], 4, -1)
        c = bF.where(real, bF.sigmoid(keep) * c + bF.sigmoid(admit) * bF.tanh(new), c)
        h = bF.where(real, bF.sigmoid(show) * bF.tanh(c), h)
        states.append(h)
    return bF.MaskedTensor(bF.linear(bF.stack(states, 1), variables["tags/weight"], variables["tags/bias"]), present)


def sign_loss(logits: bF.MaskedTensor, tgt: bF.Tensor) -> bF.Tensor:
    """The mean cross entropy of the frames that are present."""
    losses = -(bF.log_softmax(logits.tensor) * bF.one_hot(tgt, logits.shape[-1])).sum(-1)
    return bF.MaskedTensor(losses, logits.mask[..., 0]).mean().tensor


def clip_batches(examples: Iterable[Mapping[str, np.ndarray]], size: int, frames: int) -> Iterator[NestedMap]:
    """Cut what `prepare_pose` returns into clips, and batch them: `src`, `tgt`, and `present` [size, frames].

    No frame is lost. An example's last clip and the last batch are padded, and `present` is false there.
    """

    def clips() -> Iterator[dict[str, np.ndarray]]:
        for example in examples:
            for start in range(0, len(example["src"]), frames):
                src, tgt = (example[key][start : start + frames] for key in ("src", "tgt"))
                spare = (0, frames - len(src))
                yield {
                    "src": np.pad(src, [spare, (0, 0)]),
                    "tgt": np.pad(tgt, spare),
                    "present": np.arange(frames) < len(src),
                }

    for batch in batched(clips(), size):
        yield NestedMap(src=batch.src, tgt=batch.tgt, present=batch.present & batch.valid[:, None])
