"""Seeded detectors with their post-processing, photographs for them, and how their results are compared."""

import io
import warnings

import numpy as np
import onnx
import skimage.data
import skimage.transform
import torch
import torchvision
from torchvision.models import detection

import ipu.torch

PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket")


def grey(size):
    return np.full((3, *size), 0.45, np.float32)


def photograph(name, size):
    """float32 [3, height, width], from 0 to 1."""
    pixels = skimage.transform.resize(getattr(skimage.data, name)(), size, anti_aliasing=True)
    return np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)


class Yolo(torch.nn.Module):
    """An anchor-free head on three strides. It gives rows of (x1, y1, x2, y2, score, class)."""

    def __init__(self, classes=20, threshold=0.25):
        super().__init__()
        widths, self.threshold = (3, 16, 24, 32, 48, 64), threshold
        self.stages = torch.nn.ModuleList(
            torch.nn.Sequential(torch.nn.Conv2d(a, b, 3, 2, 1, bias=False), torch.nn.BatchNorm2d(b), torch.nn.SiLU())
            for a, b in zip(widths, widths[1:])
        )
        self.heads = torch.nn.ModuleList(torch.nn.Conv2d(width, 4 + classes, 1, bias=False) for width in widths[3:])

    def forward(self, image):
        x, rows = image[None], []
        for level, stage in enumerate(self.stages):
            x = stage(x)
            if level >= 2:
                cells = torch.stack(torch.meshgrid(*map(torch.arange, x.shape[:1:-1]), indexing="xy"), -1).reshape(
                    -1, 2
                )
                raw, stride = self.heads[level - 2](x)[0].flatten(1).T, 2 ** (level + 1)
                reach, centres = raw[:, :4].sigmoid() * 6 * stride, (cells + 0.5) * stride
                rows.append(
                    torch.cat([centres - reach[:, :2], centres + reach[:, 2:], (3 * raw[:, 4:] - 4).sigmoid()], 1)
                )
        rows = torch.cat(rows)
        rows = rows[rows[:, 4:].amax(1) > self.threshold]
        scores, classes = rows[:, 4:].max(1, keepdim=True)
        rows = torch.cat([rows[:, :4], scores, classes.float()], 1)
        keep = torchvision.ops.nms(rows[:, :4] + rows[:, 5:] * 4096, rows[:, 4], 0.45)[:300]
        return rows[keep]


class One(torch.nn.Module):
    """A torchvision detector for one image."""

    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, image):
        return self.detector([image])[0]


def _torchvision(name, size, classes, backbone=None, **options):
    """`name` is that of a function or, with a `backbone`, of a class."""
    options.update(
        {"score_thresh": 0.4} if name.lower().startswith("ssd") else {"min_size": min(size), "max_size": max(size)}
    )
    given = {"backbone": backbone()} if backbone else {"weights_backbone": None}
    return One(getattr(detection, name)(num_classes=classes, **given, **options))


def small_pyramid(**options):
    """A ResNet of one block for each stage, under a feature pyramid."""
    body = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1])
    layers = {f"layer{number + 1}": str(number) for number in range(4)}
    return detection.backbone_utils.BackboneWithFPN(body, layers, [64, 128, 256, 512], 16, **options)


def seeded(name, size, classes=91, **options):
    """Its norms have seen the photographs. Its scores are spread out, and on a grey picture are those of nothing."""
    torch.manual_seed(0)
    module = Yolo(classes, **options) if name == "yolo" else _torchvision(name, size, classes, **options)
    size = (300, 300) if name.startswith("ssd") else size
    photos = torch.tensor(np.stack([photograph(each, size) for each in PHOTOGRAPHS]))
    body = torch.nn.Sequential(*module.stages) if name == "yolo" else module.detector.backbone
    with torch.no_grad():
        for path, part in module.named_modules():
            if isinstance(part, torch.nn.BatchNorm2d):
                part.momentum = 1
            if isinstance(part, torchvision.models.resnet.Bottleneck):
                part.bn3.weight *= 0.2  # or rounding would grow with every block
            if path.endswith(("cls_logits", "cls_score")):
                part.weight *= 4
            if "classification_head.conv" in path and isinstance(part, torch.nn.Conv2d):
                torch.nn.init.kaiming_normal_(part.weight, a=0.8)
        body.train()(photos if name == "yolo" else (photos - 0.45) * 4)
    return module.eval()


def exported(module, image, names, **options):
    file = io.BytesIO()
    with warnings.catch_warnings(), ipu.torch.roi_masks(), torch.no_grad():
        warnings.simplefilter("ignore")
        given = {"input_names": ["image"], "output_names": names, "dynamo": False, "opset_version": 17, **options}
        torch.onnx.export(module, (torch.tensor(image),), file, **given)
    return onnx.load_from_string(file.getvalue())


def eager(module, image):
    with ipu.torch.roi_masks(), torch.no_grad():
        result = module(torch.tensor(image))
    return {key: x.numpy() for key, x in (result if isinstance(result, dict) else {"output": result}).items()}


def _columns(result):
    if "boxes" in result:
        return result
    (rows,) = result.values()
    return {"boxes": rows[:, :4], "scores": rows[:, 4], "labels": rows[:, 5]}


def differences(found, expected):
    """The largest difference in each output, once each expected detection has the nearest of its class and score."""
    found, expected = _columns(found), _columns(expected)
    assert len(found["scores"]) == len(expected["scores"]), (len(found["scores"]), len(expected["scores"]))
    if not len(found["scores"]):
        return {key: 0.0 for key, x in expected.items() if x.shape == found[key].shape}
    gaps = np.abs(expected["boxes"][:, None] - found["boxes"]).max(2)
    gaps += 100 * np.abs(expected["scores"][:, None] - found["scores"]) + 1e3 * (
        expected["labels"][:, None] != found["labels"]
    )
    order = gaps.argmin(1)
    return {key: float(np.abs(found[key][order] - x).max()) for key, x in expected.items()}
