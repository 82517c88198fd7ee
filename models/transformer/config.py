"""From a decoder's config.json to what the network is built from."""

from __future__ import annotations

import reprlib
from typing import Any, Dict, List, Literal, Mapping, NamedTuple, Optional, Union

from ipu.errors import DataError
from ipu.models.transformer.families import FAMILIES, NEUTRAL, SHARED, WRAPPERS, Family
from ipu.models.transformer.fields import Fields, Layers, Positive, Size, Token, checked, refusal
from ipu.models.transformer.parameters import ACTIVATIONS
from ipu.models.transformer.rotary import Rotary, read_rotary


class _Given(Fields):
    """Every field that any family reads. One that a family does not read has the value here."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Optional[Size]
    num_hidden_layers: Layers
    num_attention_heads: Size
    max_position_embeddings: Size
    hidden_act: str
    rms_norm_eps: Positive
    tie_word_embeddings: bool
    bos_token_id: Optional[Token] = None
    eos_token_id: Union[Token, List[Token], None] = None
    head_dim: Optional[Size] = None
    num_key_value_heads: Optional[Size] = None
    attention_bias: bool = False
    mlp_bias: bool = False
    query_pre_attn_scalar: Optional[Positive] = None
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    attn_logit_softcapping: Optional[Positive] = None
    final_logit_softcapping: Optional[Positive] = None
    sliding_window: Optional[Size] = None
    use_sliding_window: bool = False
    layer_types: Optional[List[Literal["full_attention", "sliding_attention"]]] = None
    max_window_layers: int = 0
    sliding_window_pattern: Size = 1
    rope_theta: Optional[Positive] = None
    rope_local_base_freq: Optional[Positive] = None
    rope_scaling: Optional[Dict[str, Any]] = None
    rope_parameters: Optional[Dict[str, Any]] = None
    original_max_position_embeddings: Optional[Size] = None
    no_rope_layers: Optional[List[int]] = None
    no_rope_layer_interval: Optional[Size] = None

    def rotates(self, layer: int) -> bool:
        if self.no_rope_layers:
            return bool(self.no_rope_layers[layer])
        return not self.no_rope_layer_interval or (layer + 1) % self.no_rope_layer_interval > 0


class Layer(NamedTuple):
    window: int | None  # how many tokens each sees, itself included
    rotary: Rotary | None
    scale: float  # of its attention scores


class Config(NamedTuple):
    family: Family
    vocabulary: int
    width: int
    inner: int
    heads: int
    key_heads: int
    depth: int
    context: int  # the most tokens that it was made for
    layers: tuple[Layer, ...]
    epsilon: float
    activation: str
    biases: frozenset[str]
    tied: bool
    score_cap: float | None
    logit_cap: float | None
    start_token: int | None
    end_tokens: tuple[int, ...]

    @property
    def steady(self) -> float:
        """Up to which length of text a token's keys do not depend on that length."""
        return min((layer.rotary.steady for layer in self.layers if layer.rotary), default=float("inf"))


def is_decoder(config: Mapping[str, Any]) -> bool:
    return str(config.get("model_type")) in (*FAMILIES, *WRAPPERS)


def decoder_config(config: Mapping[str, Any], source: str = "config.json") -> Config:
    """An architecture or a field that would make the result another model's is refused by name."""
    family, config = _family(config, source)
    defaults = {**dict.fromkeys(("bos_token_id", "eos_token_id", "original_max_position_embeddings")), **SHARED}
    defaults.update(family.fields)
    for field, neutral in NEUTRAL.items():
        if field not in defaults and config.get(field) not in (None, neutral) and not _is_idle(field, config):
            raise refusal(source, field, config[field], _ADVICE.get(field, ""))
    values = {field: config.get(family.spellings.get(field, field), default) for field, default in defaults.items()}
    values.update((field, config[field]) for field in _ANY_FAMILY if config.get(field) is not None)
    given = checked(_Given, values, source, family.spellings)
    heads, count = given.num_attention_heads, given.num_hidden_layers
    key_heads, depth = given.num_key_value_heads or heads, given.head_dim or given.hidden_size // heads
    if heads % key_heads or (given.hidden_size % heads and not given.head_dim):
        raise DataError(
            f"{source}: {heads} heads do not fit a width of {given.hidden_size} and {key_heads} key-value heads."
        )
    activation = family.activations.get(given.hidden_act, given.hidden_act)
    if activation not in ACTIVATIONS:
        field = family.spellings.get("hidden_act", "hidden_act")
        raise refusal(source, field, activation, f"The known activations are {', '.join(ACTIVATIONS)}.")
    for field in ("layer_types", "no_rope_layers"):
        if len(getattr(given, field) or range(count)) < count:
            raise DataError(f"{source}: {field} has {len(getattr(given, field))} entries for {count} layers.")
    layers = tuple(_layer(family, given, index, depth, source) for index in range(count))
    biases = ["query", "key", "value", "output"] * given.attention_bias + ["gate", "up", "down"] * given.mlp_bias
    ends = given.eos_token_id
    return Config(
        family,
        given.vocab_size,
        given.hidden_size,
        given.intermediate_size or 4 * given.hidden_size,
        heads,
        key_heads,
        depth,
        max((layer.rotary.reach for layer in layers if layer.rotary), default=given.max_position_embeddings),
        layers,
        given.rms_norm_eps,
        activation,
        frozenset([*biases, *family.biases]),
        given.tie_word_embeddings,
        given.attn_logit_softcapping,
        given.final_logit_softcapping,
        given.bos_token_id,
        (ends,) if isinstance(ends, int) else tuple(ends or ()),
    )


# transformers takes these names in every family, before its own.
_ANY_FAMILY = ("hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings")
_ADVICE = {"quantization_config": 'Use the model that it was made from; precision="int8" quantises that.'}


def _is_idle(field: str, config: Mapping[str, Any]) -> bool:
    """Converters leave fields that say again what the family does anyway."""
    if field == "layer_types":
        return not config.get("sliding_window") and "sliding_attention" not in str(config[field])
    return field == "sliding_window" and config.get("use_sliding_window") is False


def _family(config: Mapping[str, Any], source: str) -> tuple[Family, Mapping[str, Any]]:
    kind, classes = config.get("model_type"), config.get("architectures") or []
    if not is_decoder(config):
        advice = "Use `ipu transcribe`." if kind == "whisper" else f"The known ones are {', '.join(FAMILIES)}."
        named = f" ({', '.join(map(str, classes))})" if classes and isinstance(classes, list) else ""
        raise DataError(
            f"{source} has the model_type {reprlib.repr(kind)}{named}, not a known language model. {advice}"
        )
    for name in map(str, classes if isinstance(classes, list) else [classes]):
        if name.endswith(("Classification", "QuestionAnswering", "RewardModel")):
            raise DataError(f"{source} describes a {name}, which does not predict tokens. Import it with ipu.compile.")
    if kind not in WRAPPERS:
        return FAMILIES[str(kind)], config
    if not isinstance(config.get("text_config"), dict):
        raise DataError(f"{source} has no text_config, which this model needs.")
    outer = {key: config[key] for key in ("eos_token_id", "quantization_config") if config.get(key) is not None}
    return FAMILIES[WRAPPERS[str(kind)]], {**config["text_config"], **outer}


def _layer(family: Family, given: _Given, index: int, depth: int, source: str) -> Layer:
    slides = given.layer_types[index] == "sliding_attention" if given.layer_types else family.slides(given, index)
    scale = (given.query_pre_attn_scalar or depth) ** -0.5 if given.scale_attn_weights else 1.0
    rotates = "positions" not in family.names and given.rotates(index)
    return Layer(
        given.sliding_window if slides else None,
        _rotary(given, slides, depth, source) if rotates else None,
        scale / (index + 1) if given.scale_attn_by_inverse_layer_idx else scale,
    )


def _rotary(given: _Given, slides: bool, depth: int, source: str) -> Rotary:
    """transformers 4 writes `rope_scaling` and `rope_theta`, and 5 `rope_parameters`, maybe by type of layer."""
    is_local = slides and given.rope_local_base_freq
    table = given.rope_parameters or {}
    if any(isinstance(value, dict) for value in table.values()):
        table = table.get("sliding_attention" if slides else "full_attention") or {}
    if given.rope_scaling and not is_local:
        table = {"rope_theta": table.get("rope_theta"), **given.rope_scaling}
    defaults = {
        "rope_theta": given.rope_local_base_freq if is_local else given.rope_theta,
        "depth": depth,
        "context": given.max_position_embeddings,
        "original_max_position_embeddings": given.max_position_embeddings,
    }
    if given.original_max_position_embeddings:
        table = {**table, "original_max_position_embeddings": given.original_max_position_embeddings}
    return read_rotary(table, defaults, source, "rope_scaling" if given.rope_scaling else "rope_parameters")
