"""Whisper's two entry points.

encode   takes a window of features, fills one slot's cache of the audio, and empties its cache of the text.
decode   takes a token for every slot, and gives the best few tokens of text and the logit of every other token.
"""

from __future__ import annotations

from typing import Any, Callable, Mapping

import numpy as np

from ipu import builder as bF
from ipu.models.transformer.attention import Pair, attend, attend_in_blocks, by_head, by_token
from ipu.models.transformer.cache import Cache, Step
from ipu.models.transformer.generation import feeds_of
from ipu.models.transformer.parameters import ACTIVATIONS, Parameters
from ipu.models.transformer.shares import Heads, in_turn, shared_heads
from ipu.models.transformer.vocabulary import both_ends
from ipu.models.whisper.config import Sizes, Tokens

ENTRIES = ("decode", "encode")
_EPSILON, _SUPPRESSED = 1e-5, -1e30


class _Network:
    def __init__(self, sizes: Sizes, p: Parameters, slots: int) -> None:
        self._sizes, self._p = sizes, p
        self._listening, self._writing = (
            shared_heads(heads, heads, sizes.d_model // heads, p.replicas)
            for heads in (sizes.encoder_attention_heads, sizes.decoder_attention_heads)
        )
        shape = (sizes.vocab_size, sizes.d_model)
        names = ("decoder.embed_tokens.weight", "proj_out.weight")
        self._embedding, self._output = both_ends(p, *names, shape, sizes.tie_word_embeddings)
        self._audio, self._text = (
            [Cache(f"{name}/{index}", self._writing, slots, length, p.dtype) for index in range(sizes.decoder_layers)]
            for name, length in (("audio", sizes.max_source_positions), ("text", sizes.max_target_positions))
        )

    def encode(self, features: bF.Tensor, slot: bF.Tensor) -> list[bF.Tensor]:
        sizes, p, heads = self._sizes, self._p, self._listening
        with bF.name_scope("front"):
            x = bF.cast(features[None], p.dtype)
            for name, stride in (("encoder.conv1", 1), ("encoder.conv2", 2)):
                weight = p.array(f"{name}.weight", (sizes.d_model, x.shape[1], 3), p.dtype)
                x = bF.gelu(
                    bF.conv(x, weight, p.array(f"{name}.bias", [sizes.d_model], p.dtype), stride=stride, padding=1)
                )
            x = bF.cast(x[0].T, "float32")
            x = x + p.array("encoder.embed_positions.weight", x.shape)
        for index in range(sizes.encoder_layers):
            with bF.layer(name := f"encoder.layers.{index}"):
                x = self._attention(f"{name}.self_attn", x, 1, heads, lambda q, own: attend_in_blocks(q, own(), None))
                x = self._mlp(name, x, sizes.encoder_ffn_dim)
        x, writes = bF.cast(p.norm("encoder.layer_norm", x, "layer", _EPSILON), p.dtype), []
        for index, (audio, text) in enumerate(zip(self._audio, self._text)):
            with bF.name_scope(name := f"decoder.layers.{index}"):
                # In the order in which `decode` uses them, or no stage could end between two layers.
                writes += text.clear(slot)
                writes += audio.fill(slot, self._pair(f"{name}.encoder_attn", x, 1, self._writing))
        return writes

    def decode(self, ids: bF.Tensor, step: Step) -> bF.Tensor:
        """The logits."""
        sizes, p = self._sizes, self._p
        with bF.name_scope("embedding"):
            table = p.array("decoder.embed_positions.weight", (sizes.max_target_positions, sizes.d_model))
            x = self._embedding.embed(ids) + bF.embedding(table, step.positions.flatten())
            step.prepare(self._text[0], None, p.dtype)
        for index in range(sizes.decoder_layers):
            x = self._decoder_layer(index, x, step)
        with bF.name_scope("head"):
            return self._output.logits(p.norm("decoder.layer_norm", x, "layer", _EPSILON))

    def _decoder_layer(self, index: int, x: bF.Tensor, step: Step) -> bF.Tensor:
        text, audio, common = self._text[index], self._audio[index], (step.texts, self._writing)
        with bF.layer(name := f"decoder.layers.{index}"):
            x = self._attention(f"{name}.self_attn", x, *common, lambda q, own: step.attend(text, None, q, own(), None))
            x = self._attention(f"{name}.encoder_attn", x, *common, lambda q, own: attend(q, [audio.read()], None))
            return self._mlp(name, x, self._sizes.decoder_ffn_dim)

    def _by_head(self, name: str, x: bF.Tensor, texts: int, heads: Heads, bias: bool = True) -> bF.Tensor:
        y = self._p.spread(name, x, heads.key_share, bias)
        return by_head(y.reshape(len(x), -1, heads.depth), texts, heads.keys)

    def _pair(self, name: str, x: bF.Tensor, texts: int, heads: Heads) -> Pair:
        return [self._by_head(f"{name}.{part}_proj", x, texts, heads, bias=part == "v") for part in "kv"]

    def _attention(
        self, name: str, x: bF.Tensor, texts: int, heads: Heads, look: Callable[..., bF.Tensor]
    ) -> bF.Tensor:
        """`look` takes the queries, and a function for the keys and values of the same tokens."""
        normal = bF.cast(self._p.norm(f"{name}_layer_norm", x, "layer", _EPSILON), self._p.dtype)
        query = self._by_head(f"{name}.q_proj", normal, texts, heads) * heads.depth**-0.5
        y = by_token(look(query, lambda: self._pair(name, normal, texts, heads)), len(x))
        return x + self._p.join(f"{name}.out_proj", y, heads.key_share, x.shape[1], True)

    def _mlp(self, name: str, x: bF.Tensor, inner: int) -> bF.Tensor:
        p, columns = self._p, in_turn(inner, self._p.replicas)
        y = p.spread(f"{name}.fc1", p.norm(f"{name}.final_layer_norm", x, "layer", _EPSILON), columns, True)
        return x + p.join(f"{name}.fc2", ACTIVATIONS[self._sizes.activation_function](y), columns, x.shape[1], True)


def whisper_graph(
    sizes: Sizes, tokens: Tokens, weights: Mapping[str, Any] | None, batch: int, tensor_parallel: int, precision: str
) -> bF.Graph:
    end = tokens.eos_token_id
    with bF.Graph() as graph:
        parameters = Parameters(weights, precision, tensor_parallel, "encoder.conv1.weight")
        network = _Network(sizes, parameters, batch)

        encoding = feeds_of("encode", slot=())
        shape = (sizes.num_mel_bins, 2 * sizes.max_source_positions)
        encoding["features"] = bF.placeholder("float32", shape, "encode/features")
        writes = network.encode(encoding["features"], encoding["slot"])

        feeds = feeds_of("decode", ids=(batch,), positions=(batch,))
        step = Step(feeds["positions"], 1)
        logits = network.decode(feeds["ids"], step)
        with bF.name_scope("candidates"):
            text = logits[:, :end] + np.isin(np.arange(end), tokens.suppress_tokens).astype(np.float32) * _SUPPRESSED
            values, ids = bF.topk(text, min(len(tokens.begin_suppress_tokens) + 1, end))
            found = {"logits": values, "ids": ids, "total": bF.logsumexp(text, 1), "others": logits[:, end:]}
        graph.add_subgraph("decode", {**found, "writes": bF.group(*step.writes)}, feeds)
        graph.add_subgraph("encode", bF.group(*writes), encoding)
    for scope in ("encoder.", "decoder."):
        parameters.refuse_unread(scope)
    return graph
