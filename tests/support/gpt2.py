"""A tiny GPT-2 with random weights, in the hub's files. Its tokens are bytes, and one to end a text."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END, WIDTH, LAYERS = 256, 16, 2


def write_tiny_gpt2(folder, context=300, vocabulary=END + 1, **config):
    folder.mkdir(exist_ok=True)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.enable_truncation(8)  # as training scripts leave it; scoring must not obey it
    tokenizer.save(str(folder / "tokenizer.json"))

    shapes = {"wte.weight": (vocabulary, WIDTH), "wpe.weight": (context, WIDTH)}
    shapes.update({"ln_f.weight": (WIDTH,), "ln_f.bias": (WIDTH,)})
    layer = {"ln_1": [1], "ln_2": [1], "attn.c_attn": [1, 3], "attn.c_proj": [1, 1], "mlp.c_fc": [1, 4]}
    for index in range(LAYERS):
        for name, widths in {**layer, "mlp.c_proj": [4, 1]}.items():
            shape = tuple(WIDTH * factor for factor in widths)
            shapes.update({f"h.{index}.{name}.weight": shape, f"h.{index}.{name}.bias": shape[-1:]})
    rng = np.random.default_rng(0)
    weights = {f"transformer.{name}": rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(weights, str(folder / "model.safetensors"), {"format": "pt"})
    sizes = {"n_embd": WIDTH, "n_head": 2, "n_layer": LAYERS, "n_positions": context, "vocab_size": vocabulary}
    settings = {"model_type": "gpt2", "bos_token_id": END, "eos_token_id": END, **sizes, **config}
    (folder / "config.json").write_text(json.dumps(settings))
    return folder
