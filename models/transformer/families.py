"""What sets each family of decoders apart, in the terms of its config.json and of its tensors' names."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple

# A role that a family does not name is a part that it does not have.
_LLAMA = {
    "embedding": "embed_tokens",
    "layer": "layers",
    "before_attention": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "output": "self_attn.o_proj",
    "before_mlp": "post_attention_layernorm",
    "gate": "mlp.gate_proj",
    "up": "mlp.up_proj",
    "down": "mlp.down_proj",
    "last_norm": "norm",
}
_HEAD_NORMS = {"query_norm": "self_attn.q_norm", "key_norm": "self_attn.k_norm"}
_SANDWICH = {
    "after_attention": "post_attention_layernorm",
    "before_mlp": "pre_feedforward_layernorm",
    "after_mlp": "post_feedforward_layernorm",
}
_GPT2 = {
    "embedding": "wte",
    "positions": "wpe",
    "layer": "h",
    "before_attention": "ln_1",
    **{role: f"attn.c_attn:{third}/3" for third, role in enumerate(("query", "key", "value"))},
    "output": "attn.c_proj",
    "before_mlp": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
    "last_norm": "ln_f",
}


class Family(NamedTuple):
    """`fields` are those of config.json that it reads beyond `SHARED`, and its own defaults for those."""

    fields: Mapping[str, Any]
    names: Mapping[str, str] = _LLAMA
    slides: Callable[[Any, int], bool] = lambda config, layer: False  # unless `layer_types` says
    biases: tuple[str, ...] = ()  # the roles that have one whatever the config says
    norm: str = "rms"  # or "layer", or "rms+1", whose weights are stored less 1
    scales_embedding: bool = False
    transposed: bool = False  # its matrices are stored [inputs, outputs]
    spellings: Mapping[str, str] = {}  # its own names for fields
    activations: Mapping[str, str] = {}  # what it means by a name


def _sizes(vocabulary: int, width: int, inner: int | None, layers: int, heads: int, context: int) -> dict[str, Any]:
    keys = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads max_position_embeddings"
    return dict(zip(keys.split(), (vocabulary, width, inner, layers, heads, context)))


def _late_layers(config: Any, layer: int) -> bool:
    return config.use_sliding_window and layer >= config.max_window_layers


SHARED = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
_ROTARY = {
    "head_dim": None,
    "num_key_value_heads": None,
    "rope_theta": 1e4,
    "rope_scaling": None,
    "rope_parameters": None,
}
_TOKENS = {"bos_token_id": 1, "eos_token_id": 2}
_WINDOWS = {"sliding_window": 4096, "layer_types": None}
_QWEN = {
    **_sizes(151936, 4096, 22016, 32, 32, 32768),
    **_ROTARY,
    **_WINDOWS,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "max_window_layers": 28,
}
_GEMMA = {
    **_ROTARY,
    "head_dim": 256,
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "attention_bias": False,
    "bos_token_id": 2,
    "eos_token_id": 1,
}
_GEMMA2 = {**_GEMMA, **_WINDOWS, "num_key_value_heads": 4, "query_pre_attn_scalar": 256}
_LIKE_GEMMA: dict[str, Any] = {"norm": "rms+1", "scales_embedding": True}

FAMILIES = {
    "llama": Family(
        {**_sizes(32000, 4096, 11008, 32, 32, 2048), **_ROTARY, **_TOKENS, "attention_bias": False, "mlp_bias": False}
    ),
    "mistral": Family(
        {
            **_sizes(32000, 4096, 14336, 32, 32, 131072),
            **_ROTARY,
            **_TOKENS,
            **_WINDOWS,
            "num_key_value_heads": 8,
        },
        slides=lambda config, layer: True,
    ),
    "qwen2": Family(_QWEN, slides=_late_layers, biases=("query", "key", "value")),
    "qwen3": Family({**_QWEN, "head_dim": 128, "attention_bias": False}, {**_LLAMA, **_HEAD_NORMS}, _late_layers),
    "smollm3": Family(
        {
            **_sizes(128256, 2048, 11008, 36, 16, 32768),
            **_ROTARY,
            **dict.fromkeys(("sliding_window", "layer_types", "no_rope_layers")),
            **dict.fromkeys(("attention_bias", "mlp_bias", "use_sliding_window"), False),
            "num_key_value_heads": 4,
            "rope_theta": 2e6,
            "no_rope_layer_interval": 4,
            "tie_word_embeddings": True,
            "bos_token_id": 128000,
            "eos_token_id": 128001,
        },
        slides=lambda config, layer: config.use_sliding_window and not config.rotates(layer),
    ),
    "gemma": Family(
        {**_sizes(256000, 3072, 24576, 28, 16, 8192), **_GEMMA, "num_key_value_heads": 16},
        activations={"gelu": "gelu_pytorch_tanh"},
        **_LIKE_GEMMA,
    ),
    "gemma2": Family(
        {
            **_sizes(256000, 2304, 9216, 26, 8, 8192),
            **_GEMMA2,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        },
        {**_LLAMA, **_SANDWICH},
        lambda config, layer: layer % 2 == 0,
        spellings={"hidden_act": "hidden_activation"},
        **_LIKE_GEMMA,
    ),
    "gemma3_text": Family(
        {
            **_sizes(262208, 2304, 9216, 26, 8, 131072),
            **_GEMMA2,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "sliding_window_pattern": 6,
            "final_logit_softcapping": None,
        },
        {**_LLAMA, **_SANDWICH, **_HEAD_NORMS},
        lambda config, layer: (layer + 1) % config.sliding_window_pattern > 0,
        spellings={"hidden_act": "hidden_activation"},
        **_LIKE_GEMMA,
    ),
    "gpt2": Family(
        {
            **_sizes(50257, 768, None, 12, 12, 1024),
            **dict.fromkeys(("bos_token_id", "eos_token_id"), 50256),
            **dict.fromkeys(("attention_bias", "mlp_bias", "tie_word_embeddings", "scale_attn_weights"), True),
            "scale_attn_by_inverse_layer_idx": False,
            "hidden_act": "gelu_new",
            "rms_norm_eps": 1e-5,
        },
        _GPT2,
        norm="layer",
        transposed=True,
        spellings={
            "hidden_size": "n_embd",
            "intermediate_size": "n_inner",
            "num_hidden_layers": "n_layer",
            "num_attention_heads": "n_head",
            "max_position_embeddings": "n_positions",
            "hidden_act": "activation_function",
            "rms_norm_eps": "layer_norm_epsilon",
        },
    ),
}
# The language model inside a model that also takes pictures, of which the text is enough.
WRAPPERS = {"gemma3": "gemma3_text"}

# Fields that change the result in some model, each with the value at which it changes nothing. Unless a family
# reads one, any other value is refused. null is always allowed.
NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(
        "quantization_config compression_config per_layer_config sliding_window layer_types no_rope_layers "
        "rope_scaling rope_parameters attn_logit_softcapping final_logit_softcapping query_pre_attn_scalar clip_qkv "
        "attention_multiplier attention_chunk_size dual_chunk_attention_config kv_lora_rank "
        "rope_local_base_freq".split()
    ),
    **dict.fromkeys(
        "attention_bias mlp_bias rope_interleaved use_bidirectional_attention add_cross_attention is_encoder_decoder "
        "alibi use_alibi use_qk_norm qk_layernorm use_parallel_residual parallel_attn use_sliding_window "
        "num_experts num_local_experts n_routed_experts".split(),
        False,
    ),
    **dict.fromkeys(
        "partial_rotary_factor rotary_pct logit_scale logits_scaling embedding_multiplier residual_multiplier "
        "scale_emb scale_depth is_causal".split(),
        1,
    ),
    "pruned_heads": {},
}
