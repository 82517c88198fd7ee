"""What PopTorch refuses is refused, and what it lowers gives torch's values."""

import collections
import dataclasses
import math

import pytest

torch = pytest.importorskip("torch")
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ipu
from ipu.sim import poptorch
from ipu.sim.poptorch import executor

LABELS = torch.tensor([0, 1, 2])
MODES = poptorch.MatMulSerializationMode


def run(function, *inputs, options=None):
    return poptorch.inferenceModel(function, options)(*inputs)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def in_a_function(body, bound=False):
    class Own(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return body(x)

    return Own.apply if bound else lambda x: Own.apply(x)


REFUSED = {
    "Only LSTM with 1 layer": nn.LSTM(4, 4, num_layers=2),
    "LSTM without biases": nn.LSTM(4, 4, bias=False),
    "bidirectional GRU": nn.GRU(4, 4, bidirectional=True),
    "Only RNN with 1 layer": nn.RNN(4, 4, num_layers=3),
    '"weight" is unsupported': lambda x: F.cross_entropy(x[0], LABELS.to(x.device), torch.ones(4)),
    "triu is only supported within constant": torch.triu,
    "aten::tril": lambda x: (x + 1).tril() * 2,
    "aten::huber_loss": lambda x: F.huber_loss(x, x * 2),
    "aten::grid_sampler_2d": lambda x: F.grid_sample(x[None], x.reshape(1, 3, 4, 2), align_corners=False),
    "only 'nearest'": nn.Upsample(scale_factor=2, mode="linear"),
    "Non-uniform": lambda x: F.interpolate(x[None], scale_factor=(2, 3), mode="bilinear"),
    "non-integer": lambda x: F.interpolate(x[None], scale_factor=1.5, mode="bilinear"),
    "align_corners=False": lambda x: F.interpolate(x[None], scale_factor=2, mode="bicubic", align_corners=True),
    "not divisible": nn.AdaptiveAvgPool1d(3),
    "aten::item": lambda x: x / x.max().item(),
    "a test": lambda x: x if x.sum() > 0 else -x,
    "tolist": lambda x: x * len(x.tolist()),
    "move to CPU": lambda x: x.cpu() + 1,
    "aten::nonzero": lambda x: x[x > 0.5],
    "num classes": lambda x: F.one_hot(x.long()),
    "minlength": lambda x: x.long().flatten().bincount(),
    r"device=cpu, shape=\[3\], dtype=Long": lambda x: x.index_select(1, LABELS),
    "register_buffer": lambda x: x + torch.eye(3, 4),
    "both a weight and a bias": lambda x: F.layer_norm(x, [4], torch.ones(4)),
    "return indices": lambda x: F.max_pool2d(x, 2, return_indices=True),
    "factor 2 for input_channels dim 3": lambda x: poptorch.serializedMatMul(x, x[0].t(), MODES.InputChannels, 2),
    "factor 3 for reducing_dim dim 4": lambda x: poptorch.serializedMatMul(x, x[0].t(), MODES.ReducingDim, 3),
    "factor 0 for output_channels": lambda x: poptorch.serializedMatMul(x, x[0].t(), MODES.OutputChannels),
    "nuclear": lambda x: torch.linalg.matrix_norm(x, "nuc"),
    "embedding_renorm_": lambda x: F.embedding(x.long(), x[0], max_norm=1.0),
    "another dtype": lambda x: x.view(torch.int32),
    r"Input dim 1 \(4\)": lambda x: F.interpolate(x[None], (3, 3), mode="area"),
    "or a size": lambda x: torch.zeros(x.long().sum() + 1) + 1,
    "Multiply by a constant mask": in_a_function(torch.tril),
    "aten::lerp": in_a_function(lambda x: x.lerp(x * 2, 0.5), bound=True),
    "static graph": lambda x: checkpoint(lambda y: y * y.max().item(), x, use_reentrant=True),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused_as_on_a_pod(message, monkeypatch):
    monkeypatch.setattr(executor, "_other_way", lambda *_: "")
    with pytest.raises(poptorch.Error, match=message):
        run(REFUSED[message], torch.rand(2, 3, 4))


def test_a_refusal_has_the_line_and_says_whether_compile_takes_the_model():
    def masked(x):
        return x.triu()

    line = masked.__code__.co_firstlineno + 1
    with pytest.raises(poptorch.Error, match=rf"test_support.py:{line}: .*Multiply.*ipu.compile takes"):
        run(masked, torch.rand(3, 3))
    with pytest.raises(poptorch.Error) as caught:
        run(lambda x: x.nonzero(), torch.rand(3, 3))
    assert "ipu.compile" not in str(caught.value)


def test_a_refused_size_leaves_nothing_behind_in_the_tracer():
    with pytest.raises(poptorch.Error, match="aten::item"):
        run(lambda n: torch.arange(n), torch.tensor(3))
    assert run(lambda x: x + torch.arange(2), torch.ones(2)).tolist() == [1, 2]


def through_views(x):
    y = x * 1
    row, flat = y[1], y.view(-1)
    y.transpose(0, 2)[0].mul_(3)
    flat[2:5] += 1
    return y, row + 0


def through_indices(x):
    y = x.clone()
    y[LABELS[:2], :, LABELS[1:]] = 7
    y[:, 1] = x[:, 0]
    y[x[:, :, 0] > 0] = torch.arange(4.0)
    return y


def ctc(x):
    lengths = torch.tensor([6, 5]), torch.tensor([3, 2])
    return F.ctc_loss(x.reshape(6, 1, 4).expand(6, 2, 4).log_softmax(2), torch.tensor([[1, 1, 2], [3, 2, 0]]), *lengths)


HOST_SCALE = torch.tensor(3.0)
LOWERED = {
    "constant triu": lambda x: x * torch.ones(3, 4).triu(),
    "an unused op": lambda x: (x.tril(), x + 1)[1],
    "a test of a size": lambda x: x * 2 if x.shape[0] > 1 and x.numel() else x,
    "item on the host": lambda x: x * HOST_SCALE.to(x) * HOST_SCALE.item(),
    "moved from the host": lambda x: x + torch.eye(3, 4, device=x.device) + LABELS.type_as(x)[:, None],
    "unused indices": lambda x: F.max_pool2d(x, 2, return_indices=True)[0],
    "pools without a batch": lambda x: (F.adaptive_avg_pool2d(x, 1), F.avg_pool2d(x, 2), F.max_pool1d(x[0], 2)),
    "images without a batch": lambda x: (F.unfold(x, 2), F.pixel_shuffle(x.reshape(4, 2, 3), 2), x.unfold(2, 2, 2)),
    "turns and tiles": lambda x: (x.rot90(1, (1, 2)), x.rot90(-1), x.mT * 1, x.tile(2), torch.tile(x, (2, 1, 1, 2))),
    "counts": lambda x: ((x > 0).cumsum(1), (x > 0).to(torch.int8).mul(100).cumsum(2), torch.where(x > 0, 1, 2.5)),
    "losses of one sample": lambda x: [f(x[0, 0], (x[1, 0, 0] > 0).long()) for f in (F.nll_loss, F.cross_entropy)],
    "bools and numbers": lambda x: (sum(x[0, 0] > 0), (x > 0) * 3, (x > 0) + 1, (x > 0) * 0.5, (x > 0) == 1),
    "floor division": lambda x: (x // 0.3, (x * 9).int() // 2),
    "distances": lambda x: [(torch.cdist(x, x + 1, p), F.pairwise_distance(x[0], x[1], p)) for p in (1, 3, math.inf)],
    "roll": lambda x: (x.roll(5), x.roll((-1, 7), (1, -1)), x.roll(3, 1)),
    "integer clamp": lambda x: ((x * 9).int().clamp(-2, 3), (x * 9).int().clamp(min=0.5)),
    "bits": lambda x: (~(x * 9).int() & 6, (x > 0) + (x < -1)),
    "negation and extremes": lambda x: (~(x > 0), x.logical_not(), x.amax(), x.amin(1)),
    "softplus": lambda x: F.softplus(x, 3, 1),
    "median and cumprod": lambda x: (x.median(), x.median(1).values, x.cumprod(2)),
    "scatter_reduce": lambda x: [
        x[0].scatter_reduce(0, (x[1] > 0).long(), x[1], how, include_self=own)
        for how in ("mean", "prod", "amax")
        for own in (False, True)
    ],
    "fold": lambda x: F.fold(x.transpose(1, 2), (2, 4), 2),
    "losses": lambda x: (
        F.soft_margin_loss(x, x.sign()),
        F.cross_entropy(x[0], LABELS.to(x.device), label_smoothing=0.2),
    ),
    "serialised": lambda x: poptorch.serializedMatMul(x, x[0].t(), MODES.ReducingDim, 2),
    "ctc": ctc,
    "padding in words": lambda x: (
        F.conv1d(x, x[..., :2], padding="same", dilation=3),
        F.conv2d(x[None], x[None, :, :2, :3], None, 1, "same"),
        F.conv1d(x, x[..., :3], padding="valid"),
    ),
    "inside an autograd Function": in_a_function(lambda x: (x // 0.3, torch.cdist(x, x + 1, 1), *through_views(x))),
    "inside a bound apply": in_a_function(lambda x: torch.cdist(x // 0.3, x, 1), bound=True),
    "short vectors": lambda x: (F.cosine_similarity(x * 1e-5, x[:1] * 1e-5), torch.dist(x, x[0], 3)),
    "certain and wrong": lambda x: F.binary_cross_entropy((x > 0).float(), (x > 1).float()),
    "older reductions": lambda x: (
        F.cross_entropy(x[0], LABELS.to(x.device), size_average=False, label_smoothing=0.2),
        F.multilabel_soft_margin_loss(x[0], x[0] * 9, reduce=False),
    ),
    "other names": lambda x: (x.arcsinh(), torch.special.log1p(x.abs() * 1e-9) * 1e9, torch.special.round(x)),
    "areas": lambda x: (F.interpolate(x, 2, mode="area"), F.interpolate(x[None, :, :2], None, 0.5, "area")),
    "stacks": lambda x: [
        f([part, part + 1])
        for f in (torch.hstack, torch.vstack, torch.dstack, torch.column_stack)
        for part in (x[0, 0], x[0])
    ],
    "blocks": lambda x: (torch.kron(x, x[0]), torch.block_diag(x[0], x[1, 0]), F.pixel_unshuffle(x[:, :2], 2)),
    "composites": lambda x: (x.diff(), x.fliplr(), x.inner(x), x[0].addr(x[1, :, 0], x[1, 0]), *x.dsplit(2)),
    "NaN": lambda x: (x.log().sign(), torch.cat([x.log(), x]).nanmean(0), x.log().isclose(x.log(), equal_nan=True)),
    "where of two types": lambda x: (torch.where(x > 0, x.int(), x), torch.where(x > 0, x.int(), 0.5)),
    "views": through_views,
    "indices": through_indices,
}


@pytest.mark.filterwarnings("ignore:Using padding", "ignore:size_average")
@pytest.mark.parametrize("name", LOWERED)
def test_values_are_torchs(name):
    wrapped = poptorch.inferenceModel(LOWERED[name])
    wrapped.compile(torch.randn(2, 3, 4))
    x = torch.randn(2, 3, 4)
    assert_close(wrapped(x), LOWERED[name](x), check_dtype=False)


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.booleans()), min_size=1, max_size=4))
def test_any_writes_through_views_are_torchs(writes):
    def function(x):
        y = x + 0
        views = [y.t()[1], y[1:, ::2], y.view(-1)[3:9], y]
        for target, source, adds in writes:
            (views[target].add_ if adds else views[target].mul_)(views[source].mean())
        return views

    x = torch.randn(4, 3)
    assert_close(run(function, x), function(x))


def test_torchs_transformer_takes_masks():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    inputs = torch.randn(2, 3, 4), torch.ones(3, 3).triu(1).bool(), torch.tensor([[False, False, True]] * 2)
    assert_close(run(model, *inputs), model(*inputs))


def test_random_numbers_have_their_distributions():
    coins, normal = run(lambda p: (p.bernoulli(), torch.normal(p, p * 5)), torch.full([4000], 0.8))
    assert coins.mean().item() == pytest.approx(0.8, abs=0.05)
    assert (normal.mean().item(), normal.std().item()) == pytest.approx((0.8, 4), abs=0.4)


def test_an_input_that_is_changed_in_place_comes_back():
    x = torch.ones(4, 2)
    run(lambda x: x[:, 0].add_(1) * 2, x, options=poptorch.Options().deviceIterations(2))
    assert x.tolist() == [[2, 1]] * 4


def test_results_keep_their_classes():
    class Named(collections.OrderedDict):
        pass

    wrapped = poptorch.inferenceModel(lambda x: Named(double=x * 2))
    wrapped(torch.zeros(1))
    result = wrapped(torch.ones(1))
    assert type(result) is Named and result["double"].item() == 2


def test_a_dataclass_cannot_be_returned():
    result = dataclasses.make_dataclass("Result", ["scores"])
    with pytest.raises(poptorch.Error, match="tensors in a Result"):
        run(lambda x: (x, result(x * 2)), torch.ones(1))


def test_the_mode_is_that_at_the_time_of_wrapping():
    class Moody(nn.Module):
        def forward(self, x):
            return x + self.training

    model = Moody().eval()
    wrapped = poptorch.inferenceModel(model)
    model.train()
    with torch.inference_mode():
        assert wrapped(torch.zeros(1)).item() == 0

    wrapped = poptorch.inferenceModel(model)
    wrapped.eval()
    assert wrapped(torch.zeros(1)).item() == 0 and model.training


@pytest.mark.parametrize("weights", [torch.half, torch.float])
def test_half_inputs_give_half_results(weights):
    model, x = nn.Sequential(nn.Conv1d(2, 4, 2), nn.LayerNorm(3), nn.GELU(), nn.Linear(3, 2)), torch.randn(1, 2, 4)
    expected = model(x).half()
    assert_close(run(model.to(weights), x.half()), expected, atol=0.02, rtol=0)


def test_loops_branches_and_dynamic_slices():
    def function(x, start):
        (x,) = poptorch.for_loop(3, lambda x: x * 2, [x])
        (x,) = poptorch.cond(start > 0, lambda x: x + 1, [x], lambda x: -x, [x])
        return poptorch.dynamic_update(x, poptorch.dynamic_slice(x, 0, start, 2, 1) * 10, 0, start, 2)

    wrapped = poptorch.inferenceModel(function)
    assert wrapped(torch.arange(4.0), torch.tensor([0])).tolist() == [0, -80, -16, -24]
    assert wrapped(torch.arange(4.0), torch.tensor([2])).tolist() == [1, 9, 170, 250]


def test_the_nearest_point_is_one_of_the_same_sample():
    x, y = torch.tensor([[0.0], [4], [0]]), torch.tensor([[1.0], [3], [9]])
    assert run(lambda x, y: poptorch.nearest(x, y, [0, 0, 1], [0, 0, 1]), x, y).tolist() == [0, 1, 2]
    assert run(poptorch.nearest, x, y).tolist() == [0, 1, 0]


def test_a_divisor_that_a_pod_would_ignore_is_named():
    with pytest.raises(ipu.Error, match="divisor_override"):
        run(nn.AvgPool2d(2, divisor_override=1), torch.ones(1, 2, 2))


def test_decimals_that_a_pod_would_ignore_are_named():
    with pytest.raises(ipu.Error, match="decimals"):
        run(lambda x: x.round(decimals=1), torch.ones(1))


def test_overlapped_transfers_need_sharding_io_tiles_and_the_input_to_themselves():
    def doubled(x):
        return poptorch.set_overlap_for_input(x, poptorch.OverlapMode.OverlapAccumulationLoop) * 2

    options, x = poptorch.Options(), torch.ones(1)
    with pytest.raises(poptorch.Error, match="switch to poptorch"):
        run(doubled, x, options=options.clone())
    with pytest.raises(poptorch.Error, match="No IO tiles"):
        run(doubled, x, options=options.setExecutionStrategy(poptorch.ShardedExecution()).clone())
    options.TensorLocations.numIOTiles(32)
    assert run(doubled, x, options=options).item() == 2
    with pytest.raises(poptorch.Error, match="the only op"):
        run(lambda x: doubled(x) + x, x, options=options)


def test_strided_groups_take_every_other_channel():
    options, x = poptorch.Options(), torch.randn(3, 4)
    options._Popart.set("groupNormStridedChannelGrouping", True)
    expected = F.group_norm(x[:, [0, 2, 1, 3]], 2)[:, [0, 2, 1, 3]]
    assert_close(run(nn.GroupNorm(2, 4), x, options=options), expected, atol=1e-4, rtol=0)


def test_a_branch_may_not_change_an_input():
    with pytest.raises(ipu.Error, match="changes an input"):
        run(lambda x: poptorch.cond(x > 0, lambda: x.add_(1), [], lambda: x, []), torch.ones(1))
