"""GPT-2 (Radford et al., 2019) for scoring, with its sizes taken from its weights."""

from __future__ import annotations

from typing import Any, Mapping

from ipu.models.transformer.config import decoder_config
from ipu.models.transformer.decoder import SHARD_ROWS, Decoder


def with_sizes(config: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[str, Any]:
    prefix = "transformer." if "transformer.wte.weight" in weights else ""
    (vocabulary, width), context = weights[f"{prefix}wte.weight"].shape, len(weights[f"{prefix}wpe.weight"])
    sizes = {"vocab_size": vocabulary, "n_embd": width, "n_positions": context}
    return {**config, **sizes, "model_type": "gpt2", "n_inner": len(weights[f"{prefix}h.0.mlp.c_proj.weight"])}


class Gpt2(Decoder):
    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Any]) -> None:
        super().__init__(decoder_config(with_sizes(config, weights)), weights, shard=SHARD_ROWS)
        self.vocabulary, self.context = self.config.vocabulary, self.config.context
