"""ResNet with frozen batch norm, from weights named as torchvision and timm name them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Collection, Mapping, Sequence

import numpy as np

from ipu import builder as bF
from ipu.errors import DataError, ShapeError
from ipu.ir.weights import Weight

STAGES = ("stem", "layer1", "layer2", "layer3", "layer4")
# What ImageNet weights expect of RGB values from 0 to 1.
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass
class _Convolution:
    """A convolution and the norm after it. Without `scale`, the norm's factor is part of `weight`."""

    weight: bF.Tensor
    scale: bF.Tensor | None
    shift: bF.Tensor

    def __call__(self, x: bF.Tensor, stride: int = 1) -> bF.Tensor:
        padding, groups = self.weight.shape[-1] // 2, x.shape[1] // self.weight.shape[1]
        if self.scale is None:
            return bF.conv(x, self.weight, self.shift, stride=stride, padding=padding, groups=groups)
        return bF.conv(x, self.weight, stride=stride, padding=padding, groups=groups) * self.scale + self.shift


@dataclass
class _Loader:
    """Makes the variables. It is called outside the layers' scopes, so that they keep the weights' names."""

    weights: Mapping[str, Weight | np.ndarray]
    dtype: str
    epsilon: float

    def fixed(self, value: np.ndarray, name: str) -> bF.Tensor:
        return bF.variable(value, name, dtype=self.dtype, trainable=False)

    def convolution(self, conv: str, norm: str, trainable: bool) -> _Convolution:
        weight = self.weights[f"{conv}.weight"]
        gain, bias, mean, variance = (
            np.asarray(self.weights[f"{norm}.{key}"], np.float32)
            for key in ("weight", "bias", "running_mean", "running_var")
        )
        scale = (gain / np.sqrt(variance + np.float32(self.epsilon))).reshape(-1, 1, 1)
        shift = bias - mean * scale.ravel()
        if not trainable:
            folded = self.fixed(np.asarray(weight) * scale[..., None], f"{conv}.folded_weight")
            return _Convolution(folded, None, self.fixed(shift, f"{conv}.folded_bias"))
        return _Convolution(
            bF.variable(weight, f"{conv}.weight", dtype=self.dtype),
            self.fixed(scale, f"{norm}.scale"),
            self.fixed(shift.reshape(-1, 1, 1), f"{norm}.shift"),
        )


def _block(x: bF.Tensor, loader: _Loader, name: str, stride: int, trainable: bool) -> bF.Tensor:
    count = 3 if f"{name}.conv3.weight" in loader.weights else 2
    convs = [loader.convolution(f"{name}.conv{i}", f"{name}.bn{i}", trainable) for i in range(1, count + 1)]
    project = None
    if f"{name}.downsample.0.weight" in loader.weights:
        project = loader.convolution(f"{name}.downsample.0", f"{name}.downsample.1", trainable)
    with bF.layer(name):
        y = x
        for index, conv in enumerate(convs[:-1]):  # the stride is on the first 3x3 convolution
            y = bF.relu(conv(y, stride if index == count - 2 else 1))
        return bF.relu(convs[-1](y) + (project(x, stride) if project else x))


def stage_depths(weights: Collection[str], prefix: str = "") -> list[int]:
    """The number of blocks in each of the four stages."""
    depths = []
    for stage in STAGES[1:]:
        depth = 0
        while f"{prefix}{stage}.{depth}.conv1.weight" in weights:
            depth += 1
        if not depth:
            raise DataError(
                f"There is no tensor '{prefix}{stage}.0.conv1.weight' in {getattr(weights, 'source', 'the weights')}. "
                "A ResNet needs torchvision's or timm's names, such as those of timm/resnet50.a1_in1k."
            )
        depths.append(depth)
    return depths


def resnet_features(
    images: bF.Tensor,
    weights: Mapping[str, Weight | np.ndarray],
    prefix: str = "",
    *,
    train: Sequence[str] = (),
    epsilon: float = 1e-5,
) -> list[bF.Tensor]:
    """The feature maps at strides 4, 8, 16 and 32 of normalised `images` [B, 3, H, W], in their dtype.

    Args:
        weights: the depth and the kind of block are read from the names that start with `prefix`.
        train: the stages whose convolutions train, out of "stem" and "layer1" to "layer4". Their variables keep
            their names in `weights`. In the other stages, the norms are folded into the convolutions.
    """
    if not set(train) <= set(STAGES):
        raise ShapeError(f"resnet_features: the stages are {', '.join(STAGES)}; got {train!r}")
    depths, loader = stage_depths(weights, prefix), _Loader(weights, images.dtype, epsilon)
    stem = loader.convolution(f"{prefix}conv1", f"{prefix}bn1", "stem" in train)
    with bF.layer(f"{prefix}stem"):
        x = bF.max_pool(bF.relu(stem(images, 2)), 3, stride=2, padding=1)
    features = []
    for stage, depth in zip(STAGES[1:], depths):
        for index in range(depth):
            stride = 2 if index == 0 and stage != "layer1" else 1
            x = _block(x, loader, f"{prefix}{stage}.{index}", stride, stage in train)
        features.append(x)
    return features


def resnet_logits(
    images: bF.Tensor, weights: Mapping[str, Weight | np.ndarray], prefix: str = "", *, train: Sequence[str] = ()
) -> bF.Tensor:
    """Class scores [B, classes]. The classifier's own variables, `fc.weight` and `fc.bias`, always train."""
    features = resnet_features(images, weights, prefix, train=train)[-1]
    weight, bias = (
        bF.variable(weights[name], name, dtype=images.dtype) for name in (f"{prefix}fc.weight", f"{prefix}fc.bias")
    )
    with bF.layer(f"{prefix}fc"):
        return bF.linear(bF.global_avg_pool(features), weight.T, bias)
