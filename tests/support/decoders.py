"""Small seeded models of each family, saved by transformers, which is also what says what they should generate."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SIZES = {
    "vocab_size": 259,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 257,
    "eos_token_id": 258,
    "pad_token_id": None,
}
_GEMMA = {"head_dim": 12, "sliding_window": 5, "query_pre_attn_scalar": 20}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 6},
    "qwen2": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 16, "num_key_value_heads": 3},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 9},
    "gemma": {"head_dim": 12, "num_key_value_heads": 1},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {**_GEMMA, "sliding_window_pattern": 2, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "n_inner": 70},
}
TEMPLATE = (
    "{% for m in messages %}{{ bos_token }}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}{{ bos_token }}"
)


def write_tokenizer(folder, template=TEMPLATE):
    """Its tokens are bytes, then <pad>, <s> and </s>."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<pad>", "<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def randomise(model, spread=0.15):
    """transformers starts norms and biases where leaving them out would change nothing."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data = parameter.data + noise * 0.2 if parameter.ndim == 1 else noise * spread
        parameter.data *= 0.3 if "embed_tokens" in name else 1  # or a tied model would only repeat its input
    return model.eval()


def write_decoder(folder, family, **fields):
    """Returns transformers' model."""
    import transformers

    sizes = {**SIZES, **FAMILIES[family], **fields}
    if family == "gpt2":
        del sizes["num_key_value_heads"], sizes["intermediate_size"]
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = randomise(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return model


def greedy(model, ids, count):
    import torch

    prompt = torch.tensor([ids])
    options = {
        "max_new_tokens": count,
        "do_sample": False,
        "attention_mask": torch.ones_like(prompt),
        "pad_token_id": 0,
    }
    return model.generate(prompt, **options)[0, len(ids) :].tolist()


def change_config(folder, name="config.json", **fields):
    path = folder / name
    path.write_text(json.dumps({**json.loads(path.read_text()), **fields}))
