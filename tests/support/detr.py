"""A DETR of a few thousand random weights, for tests of everything around the model."""

import json

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

from ipu.models.detr import BACKBONE


def write_tiny_detr(folder, width=16, queries=12, classes=("cat", "dog", "bird")):
    rng, weights = np.random.default_rng(0), {}

    def add(name, *shape, bias=True):
        weights[f"{name}.weight"] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape) if shape[1:] else np.ones(shape)
        if bias:
            weights[f"{name}.bias"] = rng.normal(0, 0.1, shape[0])

    def convolution(conv, norm, *shape):
        add(BACKBONE + conv, *shape, bias=False)
        add(BACKBONE + norm, shape[0])
        weights.update({f"{BACKBONE}{norm}.running_mean": np.zeros(8), f"{BACKBONE}{norm}.running_var": np.ones(8)})

    convolution("conv1", "bn1", 8, 3, 7, 7)
    for block in (f"layer{stage}.0" for stage in range(1, 5)):
        for index in (1, 2):
            convolution(f"{block}.conv{index}", f"{block}.bn{index}", 8, 8, 3, 3)
        convolution(f"{block}.downsample.0", f"{block}.downsample.1", 8, 8, 1, 1)
    add("model.input_projection", width, 8, 1, 1)
    for layer, attentions in (("encoder", ["self_attn"]), ("decoder", ["self_attn", "encoder_attn"])):
        name = f"model.{layer}.layers.0"
        for part in [f"{a}.{p}_proj" for a in attentions for p in ("q", "k", "v", "out")] + ["fc1", "fc2"]:
            add(f"{name}.{part}", width, width)
        for norm in [*attentions, "final"]:
            add(f"{name}.{norm}_layer_norm", width)
    add("model.decoder.layernorm", width)
    weights["model.query_position_embeddings.weight"] = rng.normal(0, 8, (queries, width))
    add("class_labels_classifier", len(classes) + 1, width)
    for index, outputs in enumerate((width, width, 4)):
        add(f"bbox_predictor.layers.{index}", outputs, width)

    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: array.astype(np.float32) for name, array in weights.items()}, str(folder / "model.safetensors"))
    layers = {"encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "detr", "id2label": dict(enumerate(classes)), **layers})
    )
    return folder


def write_photo(path, height=48, width=64, seed=0):
    """Smooth random colours, different for every seed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    Image.fromarray(coarse).resize((width, height)).save(path)
    return path
