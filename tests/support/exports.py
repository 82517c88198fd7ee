"""Published models, exported to ONNX as their users would. The tests and benchmarks/importer.py share them."""

from pathlib import Path

import numpy as np

EXPORTERS = ("dynamo", "torchscript")
MINILM = "Xenova/all-MiniLM-L6-v2"


def _pixels(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _tokens(length=32):
    """A batch of two, the second padded."""
    mask = np.ones((2, length), np.int64)
    mask[1, length // 2 :] = 0
    return {"input_ids": np.random.default_rng(0).integers(1000, 20000, (2, length)) * mask, "attention_mask": mask}


# Name to (transformers class, or None for timm; inputs; outputs).
MODELS = {
    "timm/resnet18.a1_in1k": (None, {"x": _pixels(1, 3, 224, 224)}, ["logits"]),
    "timm/resnet50.a1_in1k": (None, {"x": _pixels(1, 3, 224, 224)}, ["logits"]),
    "google/vit-base-patch16-224": (
        "AutoModelForImageClassification",
        {"pixel_values": _pixels(1, 3, 224, 224)},
        ["logits"],
    ),
    "distilbert/distilbert-base-uncased": ("AutoModel", _tokens(), ["last_hidden_state"]),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", _tokens(), ["logits"]),
    "facebook/detr-resnet-50": (
        "AutoModelForObjectDetection",
        {"pixel_values": _pixels(1, 3, 256, 320)},
        ["logits", "pred_boxes"],
    ),
    "openai/whisper-tiny": ("AutoModel", {"input_features": _pixels(1, 80, 3000)}, ["last_hidden_state"]),
    "google-bert/bert-base-uncased": ("AutoModel", _tokens(128), ["last_hidden_state"]),
}


def feeds_of(name):
    return {**_tokens(), "token_type_ids": np.zeros((2, 32), np.int64)} if name == MINILM else MODELS[name][1]


def load_module(name):
    """The model as a torch module from positional inputs to a tuple."""
    import torch

    auto, feeds, outputs = MODELS[name]
    if auto is None:
        import timm

        return timm.create_model(f"hf_hub:{name}", pretrained=True).eval()
    import transformers

    model = getattr(transformers, auto).from_pretrained(name)
    model.config.use_cache = False

    class Positional(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model.get_encoder() if "whisper" in name else model

        def forward(self, *inputs):
            result = self.model(**dict(zip(feeds, inputs)))
            return tuple(result[key] for key in outputs)

    return Positional().eval()


def export(name, exporter, folder):
    """The path of the model's ONNX file, which is made unless `folder` already holds it."""
    if name == MINILM:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(name, "onnx/model.onnx"))
    path = Path(folder) / f"{name.split('/')[1]}.{exporter}.onnx"
    if not path.exists():
        import torch

        _, feeds, outputs = MODELS[name]
        path.parent.mkdir(parents=True, exist_ok=True)
        inputs = tuple(map(torch.from_numpy, feeds.values()))
        names = {"input_names": list(feeds), "output_names": outputs}
        with torch.no_grad():
            torch.onnx.export(load_module(name), inputs, path, dynamo=exporter == "dynamo", verbose=False, **names)
    return path


def run_in_torch(name):
    import torch

    _, feeds, outputs = MODELS[name]
    with torch.no_grad():
        results = load_module(name)(*map(torch.from_numpy, feeds.values()))
    return {key: value.numpy() for key, value in zip(outputs, results if isinstance(results, tuple) else [results])}
