"""GPT-2 (Radford et al., 2019) in bF, from weights as Hugging Face's transformers names them."""

from __future__ import annotations

import functools
from typing import Any, Mapping

import numpy as np

from ipu import builder as bF
from ipu.builder.ops.nn import MASKED_SCORE
from ipu.errors import DataError
from ipu.ir.weights import Weight

_SUPPORTED = {
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
# The output layer is half of a small model's work, and its logits are the largest tensor. In shards of the
# vocabulary, only one shard's logits are alive at a time, and the planner can share the layer out among IPUs.
_SHARD_ROWS = 4192
_QUERY_BLOCK = 256  # queries go in blocks, which skips most of the scores that causality would mask


class Gpt2:
    """Adds the weights to the open graph once, however many shapes `losses` is then built for."""

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Weight | np.ndarray]) -> None:
        for key, value in _SUPPORTED.items():
            if config.get(key, value) != value:
                raise DataError(f"This GPT-2 has {key} = {config[key]!r} in config.json; only {value!r} is supported.")
        self._config, self._weights = config, weights
        self._prefix = "transformer." if "transformer.wte.weight" in weights else ""
        self._variable = functools.lru_cache(maxsize=None)(self._add_variable)
        table = weights[f"{self._prefix}wte.weight"]
        self._shards = {
            first: bF.variable(table[first : first + _SHARD_ROWS], f"wte.weight.{first}", dtype="float32")
            for first in range(0, len(table), _SHARD_ROWS)
        }
        self.vocabulary, self.context = len(table), len(self._variable("wpe.weight"))

    def losses(self, ids: bF.Tensor, positions: bF.Tensor, labels: bF.Tensor) -> bF.Tensor:
        """Minus the log probability of each label, given the ids up to its place. All are [rows, length].

        A row may hold several texts, one after another. `positions` counts from 0 in each, and none sees another.
        """
        with bF.name_scope("embedding"):
            x = bF.embedding(self._variable("wpe.weight"), positions)
            for first, shard in self._shards.items():
                inside, rows = _within(ids, first, len(shard))
                x = x + bF.where(inside[..., None], bF.embedding(shard, rows), 0.0)
            places = bF.arange(ids.shape[1])
            visible = (places > (places - positions - 1)[..., None]) & (places < places[:, None] + 1)
            bias = bF.where(visible, 0.0, MASKED_SCORE)[:, None]
        for index in range(self._config.get("n_layer", 12)):
            name = f"h.{index}"
            with bF.layer(name):
                x = x + self._attend(f"{name}.attn", self._norm(f"{name}.ln_1", x), bias)
                inner = bF.gelu(self._linear(f"{name}.mlp.c_fc", self._norm(f"{name}.ln_2", x)), approximate=True)
                x = x + self._linear(f"{name}.mlp.c_proj", inner)
        with bF.name_scope("head"):
            return self._cross_entropy(self._norm("ln_f", x).flatten(0, 1), labels.flatten()).reshape(ids.shape)

    def _add_variable(self, name: str) -> bF.Tensor:
        return bF.variable(self._weights[self._prefix + name], name, dtype="float32")

    def _linear(self, name: str, x: bF.Tensor) -> bF.Tensor:
        return bF.linear(x, self._variable(f"{name}.weight"), self._variable(f"{name}.bias"))

    def _norm(self, name: str, x: bF.Tensor) -> bF.Tensor:
        epsilon = self._config.get("layer_norm_epsilon", 1e-5)
        return bF.layer_norm(x, self._variable(f"{name}.weight"), self._variable(f"{name}.bias"), epsilon=epsilon)

    def _attend(self, name: str, x: bF.Tensor, bias: bF.Tensor) -> bF.Tensor:
        rows, length, _ = x.shape
        parts = self._linear(f"{name}.c_attn", x).reshape(rows, length, 3 * self._config.get("n_head", 12), -1)
        query, key, value = bF.split(parts.swapaxes(1, 2), 3, axis=1)
        blocks = []
        for start in range(0, length, _QUERY_BLOCK):
            asking, seen = slice(start, start + _QUERY_BLOCK), slice(start + _QUERY_BLOCK)
            blocks.append(
                bF.attention(query[:, :, asking], key[:, :, seen], value[:, :, seen], bias[..., asking, seen])
            )
        return self._linear(f"{name}.c_proj", bF.concat(blocks, 2).swapaxes(1, 2).flatten(2))

    def _cross_entropy(self, x: bF.Tensor, labels: bF.Tensor) -> bF.Tensor:
        """The shards multiply from the left, so that the lookup and the output layer use one copy of them."""
        columns, chosen, totals = x.T, bF.zeros(labels.shape), []
        for first, shard in self._shards.items():
            logits = shard @ columns
            inside, rows = _within(labels, first, len(shard))
            chosen = bF.where(inside, bF.take_along_axis(logits, rows[None], 0)[0], chosen)
            totals.append(bF.logsumexp(logits, 0))
        return bF.logsumexp(bF.stack(totals), 0) - chosen


def _within(ids: bF.Tensor, first: int, count: int) -> tuple[bF.Tensor, bF.Tensor]:
    """Which ids are in a shard, and their rows there. The others get row 0."""
    inside = (ids > first - 1) & (ids < first + count)
    return inside, bF.where(inside, ids - first, 0)
