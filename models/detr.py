"""DETR (Carion et al., 2020) in bF, from weights as Hugging Face's transformers names them."""

from __future__ import annotations

import math
from typing import Any, Mapping

import numpy as np

from ipu import builder as bF
from ipu.builder.ops.nn import MASKED_SCORE
from ipu.errors import DataError
from ipu.ir.weights import Weight
from ipu.models.architecture import Found, fit, pixel_mask
from ipu.models.resnet import IMAGENET_MEAN, IMAGENET_STD, resnet_features

BACKBONE = "model.backbone.conv_encoder.model."
NMS_THRESHOLD = 0.7
_SUPPORTED = {"activation_function": "relu", "position_embedding_type": "sine", "dilation": False}


class Detr:
    size = 800
    fit = staticmethod(fit)

    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Weight | np.ndarray]) -> None:
        for key, value in _SUPPORTED.items():
            if config.get(key, value) != value:
                raise DataError(f"This DETR has {key} = {config[key]!r} in config.json; only {value!r} is supported.")
        self.config, self.weights = config, weights
        names = config.get("id2label", {})
        classes = len(weights["class_labels_classifier.bias"]) - 1  # the last means "nothing"
        self.categories: Mapping[int, str] = {
            index: names.get(str(index), f"class {index}") for index in range(classes)
        }

    def detect(self, pixels: bF.Tensor, filled: bF.Tensor) -> Found:
        mask = pixel_mask(filled, *pixels.shape[1:3])
        mean, deviation = (255 * np.reshape(values, (3, 1, 1)) for values in (IMAGENET_MEAN, IMAGENET_STD))
        images = (pixels.transpose(0, 3, 1, 2).cast("float32") - mean) * (1 / deviation)
        logits, centred = self.predict(images * mask[:, None].cast("float32"), mask)
        with bF.layer("boxes"):
            chances = bF.softmax(logits)[..., :-1]
            centres, halves = centred[..., :2], centred[..., 2:] / 2
            kept = bF.batched_nms(
                chances.max(-1),
                bF.concat([centres - halves, centres + halves], -1),
                chances.argmax(-1),
                threshold=NMS_THRESHOLD,
                max_detections=logits.shape[1],
            )
        return Found(kept.boxes, kept.scores, kept.classes, kept.count)

    def predict(self, images: bF.Tensor, mask: bF.Tensor) -> tuple[bF.Tensor, bF.Tensor]:
        """Logits [B, queries, classes + 1] and (centre x, centre y, width, height) boxes, as fractions.

        `images` [B, 3, H, W] are normalised, and zero where the bool `mask` [B, H, W] is false.
        """
        features = resnet_features(images, self.weights, BACKBONE)[-1]
        with bF.layer("projection"):
            x = bF.conv(features, *self._pair("model.input_projection")).flatten(2).swapaxes(1, 2)
            mask = bF.resize(mask[:, None], features.shape[2:])[:, 0]
            positions = _sine_positions(mask, x.shape[-1])
            hidden = bF.where(mask.reshape(len(x), 1, 1, -1), 0.0, MASKED_SCORE)
        for index in range(self.config.get("encoder_layers", 6)):
            name = f"model.encoder.layers.{index}"
            with bF.layer(f"encoder.{index}"):
                placed = x + positions
                x = self._feed_forward(name, self._attend(f"{name}.self_attn", x, placed, placed, x, hidden))
        with bF.name_scope("decoder"):
            memory, keys = x, x + positions
            queries = bF.variable(self.weights["model.query_position_embeddings.weight"], "queries", dtype="float32")
            x = bF.zeros((len(x), *queries.shape))
        for index in range(self.config.get("decoder_layers", 6)):
            name = f"model.decoder.layers.{index}"
            with bF.layer(f"decoder.{index}"):
                placed = x + queries
                x = self._attend(f"{name}.self_attn", x, placed, placed, x)
                x = self._feed_forward(name, self._attend(f"{name}.encoder_attn", x, x + queries, keys, memory, hidden))
        with bF.layer("heads"):
            x = boxes = self._norm("model.decoder.layernorm", x)
            for index in range(2):
                boxes = bF.relu(self._linear(f"bbox_predictor.layers.{index}", boxes))
            return self._linear("class_labels_classifier", x), bF.sigmoid(
                self._linear("bbox_predictor.layers.2", boxes)
            )

    def _pair(self, name: str, transposed: bool = False) -> tuple[bF.Tensor, bF.Tensor]:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return (
            bF.variable(weight.transpose() if transposed else weight, f"{name}.weight", dtype="float32"),
            bF.variable(bias, f"{name}.bias", dtype="float32"),
        )

    def _linear(self, name: str, x: bF.Tensor) -> bF.Tensor:
        return bF.linear(x, *self._pair(name, transposed=True))

    def _norm(self, name: str, x: bF.Tensor) -> bF.Tensor:
        return bF.layer_norm(x, *self._pair(name))

    def _attend(
        self, name: str, x: bF.Tensor, query: bF.Tensor, key: bF.Tensor, value: bF.Tensor, hidden: Any = None
    ) -> bF.Tensor:
        heads = self.config.get("encoder_attention_heads" if ".encoder." in name else "decoder_attention_heads", 8)
        q, k, v = (
            self._linear(f"{name}.{part}_proj", source).reshape(*source.shape[:2], heads, -1).swapaxes(1, 2)
            for part, source in zip("qkv", (query, key, value))
        )
        mixed = bF.attention(q, k, v, hidden).swapaxes(1, 2).flatten(2)
        return self._norm(f"{name}_layer_norm", x + self._linear(f"{name}.out_proj", mixed))

    def _feed_forward(self, name: str, x: bF.Tensor) -> bF.Tensor:
        inner = bF.relu(self._linear(f"{name}.fc1", x))
        return self._norm(f"{name}.final_layer_norm", x + self._linear(f"{name}.fc2", inner))


def _sine_positions(mask: bF.Tensor, width: int) -> bF.Tensor:
    """[B, H * W, width]: each cell's row, then its column, as angles over the unmasked part at many wavelengths."""
    present = mask.cast("float32")
    rates = 2 * math.pi / 10000 ** (np.arange(0, width // 2, 2) / (width // 2))
    parts = []
    for axis in (1, 2):
        # A row or column that is all padding counts to 0, and is divided by 1.
        fractions = bF.cumsum(present, axis) / bF.maximum(present.sum(axis, keepdims=True), 1)
        angles = fractions[..., None] * rates
        parts.append(bF.stack([bF.sin(angles), bF.cos(angles)], -1).flatten(3))
    return bF.concat(parts, -1).flatten(1, 2)
