"""Values and gradients on a seeded slice of PyTorch's own samples, and each layer for which it has none."""

import pytest

torch = pytest.importorskip("torch", minversion="2.6")
pytest.importorskip("expecttest")

import random

from torch import nn
from torch.nn import functional as F

from support.torch_modules import Applied, assert_as_in_torch, normal
from support.torch_samples import LAYERS, OPS, layer_modules, op_module

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

ORDINARY = """
floor_divide remainder fmod div.trunc_rounding pow atan2 logaddexp exp rsqrt sigmoid round sign xlogy clamp lerp
cumsum cumprod logcumsumexp var std_mean prod amax argmax norm cdist dist index_add index_put index_copy index_fill
scatter_add scatter_reduce.amax gather take masked_fill masked_scatter roll rot90 unfold diag_embed tril kron einsum
nn.functional.adaptive_avg_pool2d nn.functional.adaptive_max_pool2d nn.functional.avg_pool2d nn.functional.max_pool1d
nn.functional.interpolate.bilinear nn.functional.interpolate.area nn.functional.pad.circular nn.functional.logsigmoid
nn.functional.pairwise_distance nn.functional.cross_entropy nn.functional.group_norm
""".split()
APART = {"CTCLoss", "SoftMarginLoss", "Embedding", "FractionalMaxPool2d", "FractionalMaxPool3d"}


@pytest.mark.parametrize("name", random.Random(0).sample(ORDINARY, 16))
def test_ops(name):
    assert_as_in_torch(op_module(name, torch.float32, 3), gradients=OPS[name].supports_autograd)
    if integers := op_module(name, torch.int64, 1):
        assert_as_in_torch(integers)


# The gradients that torch gives these are not those of their values: one assumes a log_softmax, and one has none.
@pytest.mark.parametrize("name", ["CTCLoss", "SoftMarginLoss", "MultiLabelMarginLoss", "LinearCrossEntropyLoss"])
def test_losses(name):
    assert_as_in_torch(*layer_modules(name, 1), gradients=name not in ("CTCLoss", "SoftMarginLoss"))


@pytest.mark.parametrize("name", random.Random(0).sample(sorted(LAYERS.keys() - APART), 8))
def test_layers(name):
    assert_as_in_torch(*layer_modules(name, 1), gradients=True)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_padding_has_a_gradient(mode):
    assert_as_in_torch(Applied(F.pad, [((normal(2, 3, 4), (2, -1, 0, 2), mode), {})]), gradients=True)


def unpooling(rank):
    pooled = getattr(F, f"max_pool{rank}d")(normal(1, 2, *[4] * rank), 2, return_indices=True)
    return getattr(nn, f"MaxUnpool{rank}d")(2), *pooled


def others():
    """Each layer with its inputs."""
    image, rows = normal(2, 4, 4, 6), [normal(3, 8, seed=seed) for seed in range(3)]
    dropouts = (nn.Dropout(), nn.Dropout2d(), nn.Dropout3d(), nn.AlphaDropout(), nn.FeatureAlphaDropout(), nn.RReLU())
    resizes = (nn.Upsample(7, mode="bicubic"), nn.UpsamplingBilinear2d(5), nn.UpsamplingNearest2d(scale_factor=1.5))
    layouts = (nn.ChannelShuffle(2), nn.PixelShuffle(2), nn.PixelUnshuffle(2), nn.Flatten(), nn.Unflatten(1, (2, 2)))
    norms = (nn.CrossMapLRN2d(3), nn.SyncBatchNorm(4), nn.LazyBatchNorm2d(), nn.LazyInstanceNorm2d())
    rest = (nn.Unfold(2, padding=1), nn.Hardsigmoid(), nn.Identity(), nn.LazyLinear(2), nn.DataParallel(nn.Tanh()))
    yield from ((layer, image) for layer in (*dropouts, *resizes, *layouts, *norms, *rest))
    yield from map(unpooling, (1, 2, 3))
    yield from ((layer, *rows[:2]) for layer in (nn.CosineSimilarity(), nn.PairwiseDistance(1.5)))
    yield from ((layer, *rows) for layer in (nn.TripletMarginLoss(), nn.TripletMarginWithDistanceLoss(swap=True)))
    yield nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 4), 1), *rows[:2]
    yield nn.FractionalMaxPool2d(2, 3, _random_samples=normal(2, 4, 2).sigmoid()), image
    yield nn.FractionalMaxPool3d(2, 2, _random_samples=normal(1, 2, 3).sigmoid()), image[None]
    yield nn.Fold(3, 2), normal(1, 8, 4)
    yield nn.EmbeddingBag(5, 3), torch.tensor([1, 4, 4, 0]), torch.tensor([0, 1, 1])
    yield nn.AdaptiveLogSoftmaxWithLoss(8, 9, [3, 6], 2), rows[0], torch.tensor([1, 8, 4])


@pytest.mark.parametrize("call", list(others()), ids=lambda call: type(call[0]).__name__)
def test_other_layers(call):
    assert_as_in_torch(Applied(call[0], [(call[1:], {})]))
