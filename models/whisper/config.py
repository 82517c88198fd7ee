"""Whisper's sizes, from config.json, and its special tokens, from generation_config.json."""

from __future__ import annotations

import reprlib
from typing import Any, Dict, List, Literal, Mapping, Optional

from ipu.errors import DataError
from ipu.models.transformer.families import NEUTRAL
from ipu.models.transformer.fields import Fields, Layers, Size, Token, checked, refusal
from ipu.models.transformer.parameters import ACTIVATIONS
from ipu.models.whisper.languages import language_code


class Sizes(Fields):
    vocab_size: Size = 51865
    num_mel_bins: Size = 80
    d_model: Size = 384
    encoder_layers: Layers = 4
    encoder_attention_heads: Size = 6
    encoder_ffn_dim: Size = 1536
    decoder_layers: Layers = 4
    decoder_attention_heads: Size = 6
    decoder_ffn_dim: Size = 1536
    max_source_positions: Size = 1500
    max_target_positions: Size = 448
    activation_function: str = "gelu"
    tie_word_embeddings: bool = True


class Tokens(Fields):
    """Text comes first in the vocabulary, then the end token, the other special ones, and the timestamps."""

    decoder_start_token_id: Token
    eos_token_id: Token
    no_timestamps_token_id: Token
    lang_to_id: Dict[str, Token] = {}  # noqa: RUF012
    task_to_id: Dict[str, Token] = {}  # noqa: RUF012
    suppress_tokens: List[Token] = []  # noqa: RUF012
    begin_suppress_tokens: List[Token] = []  # noqa: RUF012
    max_initial_timestamp_index: Optional[Token] = None
    # A fine-tuned model may say which language and task it is for, by name or, in older files, by token.
    language: Optional[str] = None
    task: Literal["transcribe", "translate", None] = None
    forced_decoder_ids: List[List[Optional[Token]]] = []  # noqa: RUF012

    @property
    def usual(self) -> tuple[str | None, str]:
        """The language, if it is not to be detected, and the task."""
        if not self.languages:
            return None, "transcribe"
        if self.language or self.task:
            return self.language and language_code(self.language), self.task or "transcribe"
        forced = [token for pair in self.forced_decoder_ids for token in pair[1:]]
        language = next((code for code, token in self.languages.items() if token in forced), None)
        return language, next((task for task, token in self.task_to_id.items() if token in forced), "transcribe")

    @property
    def languages(self) -> dict[str, int]:
        """By code. A model of English alone has none."""
        return {name.strip("<|>"): token for name, token in self.lang_to_id.items()}

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps_token_id + 1

    @property
    def no_speech(self) -> int:
        return self.no_timestamps_token_id - 1


_NEUTRAL = {**NEUTRAL, "scale_embedding": False, "is_encoder_decoder": True}


def whisper_sizes(config: Mapping[str, Any], source: str) -> Sizes:
    if config.get("model_type") != "whisper":
        kind = reprlib.repr(config.get("model_type"))
        raise DataError(f"{source} has the model_type {kind}, and only 'whisper' transcribes. Try openai/whisper-tiny.")
    for field, neutral in _NEUTRAL.items():
        if config.get(field) not in (None, neutral):
            raise refusal(source, field, config[field])
    sizes = checked(Sizes, config, source)
    if sizes.activation_function not in ACTIVATIONS:
        raise refusal(source, "activation_function", sizes.activation_function)
    if sizes.d_model % sizes.encoder_attention_heads or sizes.d_model % sizes.decoder_attention_heads:
        raise DataError(f"{source}: the numbers of heads must divide d_model, which is {sizes.d_model}.")
    return sizes


def whisper_tokens(settings: Mapping[str, Any], sizes: Sizes, source: str) -> Tokens:
    given = {key: value for key, value in settings.items() if value is not None}
    if isinstance(given.get("eos_token_id"), list) and len(given["eos_token_id"]) == 1:
        (given["eos_token_id"],) = given["eos_token_id"]
    if given.get("is_multilingual") is False:
        given.update(lang_to_id={}, task_to_id={})
    tokens = checked(Tokens, given, source)
    special = [
        tokens.decoder_start_token_id,
        tokens.no_speech,
        *tokens.lang_to_id.values(),
        *tokens.task_to_id.values(),
    ]
    if not 0 < tokens.eos_token_id <= min(special) <= max(special) < tokens.first_timestamp < sizes.vocab_size:
        raise DataError(
            f"{source}: its special tokens do not lie as Whisper's do in a vocabulary of {sizes.vocab_size}."
        )
    if tokens.usual[0] not in (None, *tokens.languages):
        raise DataError(f"{source} has language = {reprlib.repr(tokens.language)}, which is not in its lang_to_id.")
    return tokens
