"""The shapes of models that Graphcore ran on IPUs, with weights that take no memory, to hold the planner against.

tests/compiler and benchmarks/planner.py share them. The configurations are from github.com/graphcore/examples
(vision/cnns/pytorch, vision/faster_rcnn/popart, nlp/bert/pytorch).
"""

import numpy as np

import ipu
from ipu import builder as bF
from ipu.compiler import Training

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


def encoder(layers, width, batch, length=128):
    """BERT's embedding and layers, and a loss on the first token: the masked-word head is left out."""
    with bF.Graph() as graph:
        x = _layer_norm(bF.embedding(weight(30400, width), bF.placeholder("int32", [batch, length])))
        for index in range(layers):
            with bF.layer(f"layer{index}"):
                q, k, v = (_linear(x, width).reshape(batch, length, -1, 64).swapaxes(1, 2) for _ in range(3))
                x = _layer_norm(x + _linear(bF.attention(q, k, v).swapaxes(1, 2).reshape(x.shape), width))
                x = _layer_norm(x + _linear(bF.gelu(_linear(x, 4 * width)), width))
        return graph, _loss(_linear(x[:, 0], 2))


def plan(built, states=None, recompute=False, **options):
    """The plan of a (graph, result) pair; with `states`, for training. It may be one that does not fit."""
    graph, result = built
    training = None if states is None else Training(result.name, states, recompute=recompute)
    return ipu.compile(graph, result, training=training, **options).plan


# Name to (builder, its arguments, arguments of `plan`). All are known to fit.
CONFIGURATIONS = {
    "ResNet-50 training, 1 IPU, micro-batch 18": (
        resnet50,
        {"batch": 18, "train": True},
        {"states": 1, "recompute": True},
    ),
    "ResNet-50 training, 4 IPUs, micro-batch 16": (
        resnet50,
        {"batch": 16, "train": True},
        {"states": 1, "recompute": True, "layers_per_ipu": [2, 4, 5, 5]},
    ),
    "Faster R-CNN training, 4 IPUs": (
        faster_rcnn_c4,
        {"batch": 256},
        {"states": 1, "recompute": True, "layers_per_ipu": [13, 1, 1, 2]},
    ),
    "BERT-Base training, 0,4,4,4, micro-batch 32": (
        encoder,
        {"layers": 12, "width": 768, "batch": 32},
        {"states": 0, "recompute": True, "layers_per_ipu": [0, 4, 4, 4]},
    ),
    "BERT-Large training, 3,7,7,7, micro-batch 8": (
        encoder,
        {"layers": 24, "width": 1024, "batch": 8},
        {"states": 0, "recompute": True, "layers_per_ipu": [3, 7, 7, 7]},
    ),
}
