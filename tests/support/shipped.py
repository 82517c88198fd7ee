"""The shapes of models that Graphcore ran on IPUs, with weights that take no memory, to hold the planner against.

tests/compiler and benchmarks/planner.py share them. The configurations are from github.com/graphcore/examples
(vision/cnns/pytorch, vision/vit/pytorch, vision/faster_rcnn/popart, nlp/bert/pytorch, nlp/gpt2/pytorch).
"""

import warnings
from functools import partial
from typing import NamedTuple

import numpy as np

import ipu
from ipu import builder as bF
from ipu.compiler import PlanError, Settings, Training

RESNET50_DEPTHS = (3, 4, 6, 3)


def weight(*shape, dtype="float16", trainable=True):
    return bF.variable(np.broadcast_to(np.ones((), dtype), shape), trainable=trainable)


def _conv(x, channels, kernel, stride=1, norm="folded"):
    """`norm` is "folded" into the bias, "batch" for batch statistics, or "frozen" with the weights."""
    w = weight(channels, x.shape[1], kernel, kernel, trainable=norm != "frozen")
    bias = None if norm == "batch" else weight(channels, trainable=False)
    y = bF.conv(x, w, bias, stride=stride, padding=kernel // 2)
    if norm == "batch":
        statistics = [weight(channels, trainable=index < 2).name for index in range(4)]
        y = bF.Tensor(bF.get_builder().add_node("BatchNormalization", [y.name, *statistics], {}, 5)[0])
    return y


def _stem(x, norm):
    return bF.max_pool(bF.relu(_conv(x, 64, 7, 2, norm)), 3, stride=2, padding=1)


def _resnet_stage(x, stage, norm):
    width = 64 << stage
    for block in range(RESNET50_DEPTHS[stage]):
        stride = 2 if stage and not block else 1
        with bF.layer(f"layer{stage + 1}.{block}"):
            y = bF.relu(_conv(bF.relu(_conv(x, width, 1, 1, norm)), width, 3, stride, norm))
            x = bF.relu(_conv(y, 4 * width, 1, 1, norm) + (x if block else _conv(x, 4 * width, 1, stride, norm)))
    return x


def _loss(logits):
    labels = bF.placeholder("int32", logits.shape[:-1])
    builder = bF.get_builder()
    return bF.Tensor(builder.aiGraphcore.nllloss([bF.softmax(logits).name, labels.name]))


def resnet50(batch, train=False):
    """The graph, and its logits or its loss. Pixels arrive as bytes."""
    norm = "batch" if train else "folded"
    with bF.Graph() as graph:
        x = _stem(bF.placeholder("uint8", [batch, 3, 224, 224]).cast("float16"), norm)
        for stage in range(4):
            x = _resnet_stage(x, stage, norm)
        logits = bF.linear(bF.global_avg_pool(x), weight(2048, 1000), weight(1000))
        return graph, _loss(logits) if train else logits


def faster_rcnn_c4(batch):
    """Faster R-CNN R50-C4 on one 800x800 picture and `batch` boxes, without its target assignment."""
    with bF.Graph() as graph:
        x = _resnet_stage(_stem(bF.placeholder("float16", [1, 3, 800, 800]), "frozen"), 0, "frozen")
        features = _resnet_stage(_resnet_stage(x, 1, "folded"), 2, "folded")
        with bF.layer("rpn"):
            hidden = bF.relu(_conv(features, 1024, 3))
            scores, deltas = _conv(hidden, 15, 1).reshape(1, -1), _conv(hidden, 60, 1).reshape(1, -1, 4)
            best, chosen = bF.topk(scores, 12000)
            boxes = bF.nms(best, bF.gather(deltas, chosen[0], 1), numDetections=2000)[0][:, :batch]
            pooled = bF.roi_align(features, boxes, output_size=(7, 7), spatial_scale=1 / 16, sampling_ratio=1)[0]
        logits = bF.linear(bF.global_avg_pool(_resnet_stage(pooled, 3, "folded")), weight(2048, 105), weight(105))
        return graph, _loss(logits) + scores.mean() + deltas.mean()


def _layer_norm(x):
    return bF.layer_norm(x, weight(x.shape[-1]), weight(x.shape[-1]))


def _linear(x, width):
    return bF.linear(x, weight(x.shape[-1], width), weight(width))


def _layers(x, count, *, norm_first=False):
    batch, length, width = x.shape

    def attend(x):
        q, k, v = (_linear(x, width).reshape(batch, length, -1, 64).swapaxes(1, 2) for _ in range(3))
        return _linear(bF.attention(q, k, v).swapaxes(1, 2).reshape(x.shape), width)

    for index in range(count):
        with bF.layer(f"layer{index}"):
            for part in (attend, lambda x: _linear(bF.gelu(_linear(x, 4 * width)), width)):
                x = x + part(_layer_norm(x)) if norm_first else _layer_norm(x + part(x))
    return x


def bert(layers, width, batch, length=128, masked=20):
    """For pretraining: the first `masked` tokens go through the tied output layer. With none, as for SQuAD."""
    with bF.Graph() as graph:
        table = weight(30522, width)
        x = _layers(
            _layer_norm(bF.embedding(table, bF.placeholder("int32", [batch, length])) + weight(length, width)), layers
        )
        if not masked:
            return graph, _loss(_linear(x, 2).swapaxes(1, 2).reshape(-1, length))
        return graph, _loss(_layer_norm(bF.gelu(_linear(x[:, :masked].reshape(-1, width), width))) @ table.T)


def vit(batch):
    with bF.Graph() as graph:
        patches = bF.conv(bF.placeholder("float16", [batch, 3, 224, 224]), weight(768, 3, 16, 16), stride=16)
        x = bF.concat([bF.broadcast_to(weight(1, 1, 768), [batch, 1, 768]), patches.flatten(2).swapaxes(1, 2)], 1)
        x = _layers(x + weight(197, 768), 12, norm_first=True)
        return graph, _loss(_linear(_layer_norm(x[:, 0]), 1000))


def gpt2(layers, width, batch, length=1024):
    """Graphcore pads the vocabulary so that its output layer can be serialised."""
    with bF.Graph() as graph:
        table = weight(50272, width)
        x = bF.embedding(table, bF.placeholder("int32", [batch, length])) + weight(length, width)
        return graph, _loss(_layer_norm(_layers(x, layers, norm_first=True)).reshape(-1, width) @ table.T)


def plan(built, states=None, recompute=False, accumulation=None, **options):
    """The plan of a (graph, result) pair; with `states`, for training. It may be one that overflows."""
    graph, result = built
    training = None if states is None else Training(result.name, states, recompute=recompute, accumulation=accumulation)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*estimated to overflow")
        return ipu.compile(graph, result, training=training, **options).plan


class Shipped(NamedTuple):
    """A training configuration that is known to fit, in float16 with recomputation."""

    build: object
    batch: int
    layers_per_ipu: object
    proportions: object
    states: int = 2
    replicas: int = 1
    accumulation: int = 512
    offload: bool = False
    partials: str = "float16"

    def plan(self, times=1):
        """With `times` its micro-batch."""
        shard = self.replicas > 1 and self.states == 2
        settings = Settings(self.proportions, self.partials, offload=self.offload, shard=shard)
        options = {"layers_per_ipu": self.layers_per_ipu, "replicas": self.replicas, "settings": settings}
        return plan(self.build(batch=self.batch * times), self.states, True, self.accumulation, **options)

    def halved(self):
        """The best split over half its IPUs, with the optimizer's state whole and on the chip. None for one IPU."""
        options = {"ipus": len(self.layers_per_ipu or [0]) // 2, "settings": Settings(partials=self.partials)}
        try:
            return plan(self.build(batch=self.batch), self.states, True, **options) if options["ipus"] else None
        except PlanError as error:
            return error.plan


_RESNET, _BASE, _LARGE = partial(resnet50, train=True), partial(bert, 12, 768), partial(bert, 24, 1024)
_LONG, _OFF = {"length": 512, "masked": 76}, {"offload": True, "replicas": 4}
CONFIGURATIONS = {
    "ResNet-50, 1 IPU": Shipped(_RESNET, 18, None, 0.16, 1, 16, 57),
    "ResNet-50, 4 IPUs": Shipped(_RESNET, 16, [2, 4, 5, 5], 0.6, 1, 4, 256),
    "Faster R-CNN": Shipped(faster_rcnn_c4, 256, [13, 1, 1, 2], 0.2, 1, 1, 16, partials="float32"),
    "ViT-B/16": Shipped(vit, 17, [3, 3, 3, 3], 0.3, 1, 4, 30),
    "BERT-Base, 128 tokens": Shipped(_BASE, 32, [0, 4, 4, 4], 0.25, **_OFF),
    "BERT-Base, 512 tokens": Shipped(partial(_BASE, **_LONG), 8, [0, 4, 4, 4], 0.25, **_OFF),
    "BERT-Large, 128 tokens": Shipped(_LARGE, 8, [3, 7, 7, 7], [0.15, 0.25, 0.25, 0.25], accumulation=2048, **_OFF),
    "BERT-Large, 512 tokens": Shipped(partial(_LARGE, **_LONG), 2, [3, 7, 7, 7], [0.1, 0.15, 0.15, 0.15], **_OFF),
    "BERT-Large, SQuAD": Shipped(
        partial(_LARGE, length=384, masked=0),
        4,
        [2, *[3] * 6, 4],
        [0.08, 0.25, 0.32, 0.32, 0.36, 0.38, 0.4, 0.32],
        2,
        2,
        32,
    ),
    "GPT-2": Shipped(partial(gpt2, 12, 768), 1, [0, 4, 4, 4], 0.15, **_OFF),
    "GPT-2 Medium": Shipped(
        partial(gpt2, 24, 1024), 1, [0, 3, 3, 3, 3, 4, 4, 4], [0.3, *[0.15] * 7], 2, 2, offload=True
    ),
    "GPT-2 Large, 512 tokens": Shipped(
        partial(gpt2, 36, 1280, length=512), 1, [1, *[5] * 7], [0.15, 0.12, *[0.15] * 6], 2, 2, offload=True
    ),
}
