"""Small, seeded models of many architectures through float32 and float16, against eager torch.

usage: architectures.py [NAME...]

Each is compiled on one input and run on another. An error is the largest of any output, as a share of that output's
largest value. Prints a Markdown table, and exits with 1 if any model is refused or is outside the tolerance.
"""

import functools
import sys
import time
import warnings

import numpy as np
import timm
import torch
import torchvision
import transformers

import ipu
from ipu.compiler.importer import import_torch

TOLERANCES = {"float32": 1e-3, "float16": 2e-2}
WORDS, LENGTH = 99, 12
ENCODER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**ENCODER, "vocab_size": WORDS, "pad_token_id": 0}
UNCACHED = {**TEXT, "use_cache": False}
DECODER = {**UNCACHED, "num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {**DECODER, "num_experts_per_tok": 2}
PAIR = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
PAIR.update(encoder_attention_heads=4, decoder_attention_heads=4, vocab_size=WORDS, pad_token_id=0, use_cache=False)
PATCHES = {**ENCODER, "image_size": 32, "patch_size": 8}


def tokens():
    """The second sentence is padded."""
    mask = torch.arange(LENGTH) < torch.tensor([[LENGTH], [int(torch.randint(3, LENGTH, ()))]])
    return {"input_ids": torch.randint(3, WORDS, (2, LENGTH)) * mask, "attention_mask": mask.long()}


def answered(inputs):
    return lambda: {**inputs(), "decoder_input_ids": torch.randint(3, WORDS, (2, 5))}


def noise(name, *shape):
    return lambda: {name: torch.randn(shape)}


PIXELS = noise("pixel_values", 2, 3, 32, 32)
LANGUAGE_MODELS = {
    **dict.fromkeys(["llama", "qwen2", "qwen3", "gemma", "gemma2", "phi3", "olmo2", "stablelm"], DECODER),
    **dict.fromkeys(["gpt2", "gpt_neox", "bloom", "falcon", "phi"], UNCACHED),
    "mistral": {**DECODER, "sliding_window": 4},
    "opt": {**TEXT, "ffn_dim": 48, "word_embed_proj_dim": 32, "use_cache": False},
    "mixtral": {**EXPERTS, "num_local_experts": 4},
    "qwen3_moe": {**EXPERTS, "num_experts": 4, "moe_intermediate_size": 16},
    "olmoe": {**EXPERTS, "num_experts": 4},
    "mamba": {"vocab_size": WORDS, "hidden_size": 32, "num_hidden_layers": 2, "use_cache": False},
}
OTHER_MODELS = {
    **dict.fromkeys(["bert", "roberta", "albert", "electra", "deberta-v2", "mpnet", "modernbert"], (TEXT, tokens)),
    "distilbert": ({**TEXT, "hidden_dim": 48}, tokens),
    "t5": ({**TEXT, "d_kv": 8, "d_ff": 48, "num_decoder_layers": 1, "use_cache": False}, answered(tokens)),
    "bart": (PAIR, answered(tokens)),
    "whisper": ({**PAIR, "max_source_positions": 20}, answered(noise("input_features", 2, 80, 40))),
    "wav2vec2": ({**ENCODER, "conv_dim": [16] * 7}, noise("input_values", 2, 2000)),
    **dict.fromkeys(["vit", "dinov2", "clip_vision_model", "beit"], (PATCHES, PIXELS)),
    "segformer": ({"depths": [1] * 4}, noise("pixel_values", 1, 3, 64, 64)),
}
TIMM = "test_resnet test_efficientnet test_convnext test_vit test_nfnet test_byobnet mobilevit_xxs regnety_002".split()
TORCHVISION = "resnet18 mobilenet_v3_small shufflenet_v2_x0_5 squeezenet1_1 densenet121 googlenet swin_t".split()


def from_config(auto, kind, sizes):
    return auto.from_config(transformers.AutoConfig.for_model(kind, **sizes))


def models():
    """Each model's library and name, what makes it, and what draws an input."""
    for kind, sizes in LANGUAGE_MODELS.items():
        yield (
            "transformers",
            kind,
            functools.partial(from_config, transformers.AutoModelForCausalLM, kind, sizes),
            tokens,
        )
    for kind, (sizes, inputs) in OTHER_MODELS.items():
        yield "transformers", kind, functools.partial(from_config, transformers.AutoModel, kind, sizes), inputs
    for name in TIMM:
        size = 160 if name == "test_vit" else 64
        yield "timm", name, functools.partial(timm.create_model, name), noise("x", 2, 3, size, size)
    for name in TORCHVISION:
        yield "torchvision", name, functools.partial(torchvision.models.get_model, name), noise("x", 2, 3, 64, 64)
    segmenter = functools.partial(torchvision.models.get_model, "lraspp_mobilenet_v3_large", weights_backbone=None)
    yield "torchvision", "lraspp", segmenter, noise("input", 2, 3, 64, 64)


@torch.no_grad()
def settled(module, inputs):
    """As after training: no two weights are equal, and a batch norm's statistics are those of its input."""
    for weight in module.parameters():
        weight += torch.randn_like(weight) * 0.02
    norms = [part for part in module.eval().modules() if isinstance(part, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.train().momentum = None
    if norms:
        module(**{name: torch.cat([inputs()[name] for _ in range(8)]) for name in inputs()})
    return module.eval()


def arrays(result):
    return [x.detach().numpy() for x in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(x)]


def error_of(bundle, feeds, expected):
    with ipu.Session(bundle, device="sim") as session:
        found = session.run({name: x.numpy() for name, x in feeds.items()}).values()
    return max(np.abs(ours - theirs).max() / np.abs(theirs).max() for ours, theirs in zip(found, expected))


def measure(make, inputs):
    """The cells of a row, and whether all is well."""
    torch.manual_seed(0)
    module, feeds = settled(make(), inputs), inputs()
    expected, start = arrays(module(**feeds)), time.perf_counter()
    graph = import_torch(module, inputs())
    seconds = time.perf_counter() - start
    errors = {precision: error_of(ipu.compile(graph, precision=precision), feeds, expected) for precision in TOLERANCES}
    cells = [f"{seconds:.1f} s", *(f"{error:.0e}" for error in errors.values()), ""]
    if not errors["float16"] <= TOLERANCES["float16"]:
        data = [inputs() for _ in range(4)]
        errors["float16"] = error_of(
            ipu.compile(graph, precision="float16", calibration=data, tolerance=0.01), feeds, expected
        )
        cells[-1] = f"{errors['float16']:.0e}"
    return cells, all(errors[precision] <= limit for precision, limit in TOLERANCES.items())


def main():
    transformers.logging.set_verbosity_error()
    print("| Library | Model | Import | float32 | float16 | Calibrated | Warnings |\n" + "|---" * 7 + "|")
    failures = 0
    for library, name, make, inputs in models():
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        with warnings.catch_warnings(record=True) as caught:
            try:
                cells, is_right = measure(make, inputs)
            except ipu.Error as error:
                cells, is_right = [" ".join(str(error).split()), "", "", ""], False
        ours = {
            str(each.message) for each in caught if "torch" not in each.filename and each.category is not FutureWarning
        }
        print(f"| {' | '.join([library, name, *cells, ' '.join(ours)])} |", flush=True)
        failures += not is_right
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
