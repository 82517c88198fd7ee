"""The decoder of every family in `families.py`, from weights as Hugging Face's transformers names them."""

from __future__ import annotations

import math
from typing import Any, Callable, Mapping

import numpy as np

from ipu import builder as bF
from ipu.models.transformer.attention import Pair, attend_in_blocks, bias_of, by_head, by_token, capped
from ipu.models.transformer.cache import Cache, Step, ring_length
from ipu.models.transformer.config import Config
from ipu.models.transformer.parameters import ACTIVATIONS, Parameters
from ipu.models.transformer.rotary import rotation
from ipu.models.transformer.shares import in_turn, shared_heads
from ipu.models.transformer.vocabulary import both_ends

# For scoring, the logits would be the largest tensor by far. In shards, only one shard's are alive at a time.
SHARD_ROWS = 4192
Attention = Callable[[int, bF.Tensor, Pair], bF.Tensor]  # from a layer's number, its queries and its new tokens


class Decoder:
    """Adds the weights to the open graph once, however many entry points are then built on them.

    Args:
        weights: None is enough to plan.
        replicas: how many share the heads, the feed-forward columns and the vocabulary.
        shard: the most rows of the vocabulary in one variable.
    """

    def __init__(
        self,
        config: Config,
        weights: Mapping[str, Any] | None,
        precision: str = "float32",
        replicas: int = 1,
        shard: int | None = None,
    ) -> None:
        self.config, self._names = config, config.family.names
        embedding = f"{self._names['embedding']}.weight"
        self._p = p = Parameters(weights, precision, replicas, f"{self._names['layer']}.0.{self._names['down']}.weight")
        self._heads = shared_heads(config.heads, config.key_heads, config.depth, replicas)
        self._columns = in_turn(config.inner, replicas)
        shape = (config.vocabulary, config.width)
        self._embedding, self._output = both_ends(p, embedding, "lm_head.weight", shape, config.tied, shard)

    def caches(self, slots: int, longest: int, chunk: int) -> list[Cache]:
        return [
            Cache(f"cache/{index}", self._heads, slots, ring_length(layer.window, longest, chunk), self._p.dtype)
            for index, layer in enumerate(self.config.layers)
        ]

    def advance(self, ids: bF.Tensor, step: Step, caches: list[Cache], lengths: bF.Tensor, longest: int) -> bF.Tensor:
        """The last layer's results for `ids` [texts * tokens], whose texts have `lengths` tokens so far."""
        layers = self.config.layers
        for cache, layer in zip(caches, layers):
            step.prepare(cache, layer.window, self._p.dtype)

        def attention(index: int, query: bF.Tensor, new: Pair) -> bF.Tensor:
            return step.attend(caches[index], layers[index].window, query, new, self.config.score_cap)

        positions = bF.minimum(step.positions.flatten(), longest - 1)  # a chunk's padding may lie beyond
        return self._layers(ids, positions, lengths, longest, step.texts, attention)

    def logits(self, x: bF.Tensor) -> bF.Tensor:
        with bF.name_scope("head"):
            return capped(self._output.logits(self._norm("", "last_norm", x)), self.config.logit_cap)

    def losses(self, ids: bF.Tensor, positions: bF.Tensor, labels: bF.Tensor) -> bF.Tensor:
        """Minus the log probability of each label, given the ids up to its place. All are [rows, length].

        A row may hold several texts, one after another. `positions` counts from 0 in each, and none sees another.
        """
        places, biases = bF.arange(ids.shape[1]), {}
        for window in dict.fromkeys(layer.window for layer in self.config.layers):
            seen = bF.minimum(positions + 1, window) if window else positions + 1
            visible = (places > (places - seen)[..., None]) & (places < places[:, None] + 1)
            biases[window] = bias_of(visible, self._p.dtype)

        def attention(index: int, query: bF.Tensor, new: Pair) -> bF.Tensor:
            return attend_in_blocks(query, new, biases[self.config.layers[index].window], self.config.score_cap)

        x = self._layers(ids.flatten(), positions.flatten(), None, 1, len(ids), attention)
        with bF.name_scope("head"):
            x, chosen, totals = self._norm("", "last_norm", x), bF.zeros([ids.size]), []
            for matrix, inside, rows in self._output.places(labels.flatten()):
                logits = capped(bF.cast(matrix.times(x), "float32"), self.config.logit_cap)
                chosen = bF.where(inside, bF.take_along_axis(logits, rows[:, None], 1)[:, 0], chosen)
                totals.append(bF.logsumexp(logits, 1))
            return (bF.logsumexp(bF.stack(totals), 0) - chosen).reshape(ids.shape)

    def _layers(
        self, ids: bF.Tensor, positions: bF.Tensor, lengths: Any, longest: int, texts: int, attention: Attention
    ) -> bF.Tensor:
        config, names = self.config, self._names
        with bF.name_scope("embedding"):
            x = self._embedding.embed(ids)
            x = x * math.sqrt(config.width) if config.family.scales_embedding else x
            if "positions" in names:
                table = self._p.array(f"{names['positions']}.weight", (config.context, config.width))
                x = x + bF.embedding(table, positions)
            kinds = dict.fromkeys(layer.rotary for layer in config.layers)
            turns = {kind: rotation(kind, positions, lengths, longest) if kind else lambda x: x for kind in kinds}
        for index, layer in enumerate(config.layers):
            scope = f"{names['layer']}.{index}."
            with bF.layer(scope[:-1]):
                query, *new = self._project(scope, self._norm(scope, "before_attention", x), turns[layer.rotary])
                query, *new = (by_head(each, texts, self._heads.keys) for each in (query * layer.scale, *new))
                y = self._join(scope, "output", by_token(attention(index, query, new), len(x)), self._heads.query_share)
                x = x + self._norm(scope, "after_attention", y)
                x = x + self._norm(scope, "after_mlp", self._mlp(scope, self._norm(scope, "before_mlp", x)))
        self._p.refuse_unread(f"{names['layer']}.")
        return x

    def _project(self, scope: str, x: bF.Tensor, turn: Callable[[bF.Tensor], bF.Tensor]) -> list[bF.Tensor]:
        """Queries, keys and values, each [tokens, heads, depth]."""
        heads, x = self._heads, bF.cast(x, self._p.dtype)
        shares = {"query": heads.query_share, "key": heads.key_share, "value": heads.key_share}
        query, key, value = (self._spread(scope, *each, x).reshape(len(x), -1, heads.depth) for each in shares.items())
        return [turn(self._norm(scope, "query_norm", query)), turn(self._norm(scope, "key_norm", key)), value]

    def _mlp(self, scope: str, x: bF.Tensor) -> bF.Tensor:
        activate, x = ACTIVATIONS[self.config.activation], bF.cast(x, self._p.dtype)
        up = self._spread(scope, "up", self._columns, x)
        y = activate(self._spread(scope, "gate", self._columns, x)) * up if "gate" in self._names else activate(up)
        return self._join(scope, "down", y, self._columns)

    def _spread(self, scope: str, role: str, share: np.ndarray, x: bF.Tensor) -> bF.Tensor:
        config = self.config
        return self._p.spread(scope + self._names[role], x, share, role in config.biases, config.family.transposed)

    def _join(self, scope: str, role: str, x: bF.Tensor, share: np.ndarray) -> bF.Tensor:
        config, name = self.config, scope + self._names[role]
        return self._p.join(name, x, share, config.width, role in config.biases, config.family.transposed)

    def _norm(self, scope: str, role: str, x: bF.Tensor) -> bF.Tensor:
        if role not in self._names:
            return x
        return self._p.norm(scope + self._names[role], x, self.config.family.norm, self.config.epsilon)
