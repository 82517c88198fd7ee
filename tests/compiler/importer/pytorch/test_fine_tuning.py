"""An imported module trains as it does in torch."""

import pytest

torch = pytest.importorskip("torch")

import copy
import random

import numpy as np
from torch import nn
from torch.utils.checkpoint import checkpoint

import ipu
from ipu import builder as bF
from ipu.builder.optimizers import EGDD, SGD, Accumulator
from ipu.compiler.importer import import_torch
from support.torch_modules import Calls, normal

pytestmark = pytest.mark.filterwarnings("ignore")
IDS = torch.tensor([[1, 0, 3, 3], [2, 4, 0, 0]])


def session_for(module, x, optimizer, **options):
    graph = import_torch(module, x)
    outputs, (name,) = graph.subgraphs["default"]
    y = next(iter(outputs.values()))
    with graph:
        loss = bF.mean(bF.square(y - normal(*y.shape).numpy()))
    graph.frozen.update(options.pop("frozen", ()))
    return ipu.Session(graph, y, loss=loss, optimizer=optimizer, device="sim", **options), {name: x.numpy()}


def train_in_torch(module, x, steps, accumulation=1):
    optimizer = torch.optim.SGD(module.parameters(), 0.2)
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(accumulation):
            y = module(x)
            (nn.functional.mse_loss(y, normal(*y.shape)) / accumulation).backward()
        optimizer.step()
    return module


def assert_trains_as_in_torch(module, x, accumulation=1, **options):
    expected = train_in_torch(copy.deepcopy(module), x, 3, accumulation).state_dict()
    session, feeds = session_for(module, x, Accumulator(SGD(0.2), accumulation), **options)
    with session:
        list(session.stream([feeds] * 3 * accumulation))
        assert set(session.weights()) <= set(expected)
        ipu.torch.load_weights(module, session.weights())
    torch.testing.assert_close(module.state_dict(), expected, atol=1e-4, rtol=1e-4)


class Tokens(nn.Module):
    """Constant positions, a class token, a padding row and a tied output layer."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(5, 6, padding_idx=0), nn.Embedding(4, 6)
        self.first, self.gain = nn.Parameter(torch.zeros(1, 1, 6)), nn.Parameter(torch.tensor(0.5))
        self.head = nn.Linear(6, 5)
        self.head.weight = self.words.weight

    def forward(self, ids):
        x = self.words(ids) + self.places(torch.arange(4))
        return self.head(torch.cat([self.first.expand(2, 1, 6), x], 1) * self.gain.exp()) / 10


class Stopped(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher, self.frozen = (nn.Linear(5, 5) for _ in range(3))
        self.frozen.requires_grad_(False)

    def forward(self, x):
        y = self.frozen(self.student(x))
        with torch.no_grad():
            aim = self.teacher(y)
        return y * y.detach() + aim + (self.teacher(x) if self.training else 0)


def convolutions():
    layers = [nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, momentum=0.3)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(36, 2), nn.BatchNorm1d(2).eval())


MODULES = {
    "equal norms": (lambda: nn.Sequential(nn.LayerNorm(5), nn.Linear(5, 5), nn.LayerNorm(5)), normal(2, 3, 5)),
    "tokens": (Tokens, IDS),
    "stopped": (Stopped, normal(3, 5)),
    "batch norm": (convolutions, normal(3, 2, 5, 5)),
    "frozen batch norm": (lambda: convolutions().eval(), normal(3, 2, 5, 5)),
    "encoder": (lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0), normal(3, 2, 4)),
}


@pytest.mark.parametrize("name", MODULES)
def test_the_trained_module_is_torchs(name, route):
    torch.manual_seed(0)
    assert_trains_as_in_torch(MODULES[name][0](), MODULES[name][1])


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Recurrent(nn.LSTM(5, 3, 2, bidirectional=True)),
        lambda: Recurrent(nn.GRU(5, 3, batch_first=True)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(5, 3)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(5, 3)),
        lambda: nn.Sequential(nn.Linear(5, 5), nn.InstanceNorm1d(3, track_running_stats=True)),
        lambda: nn.Sequential(nn.Linear(5, 3), *[nn.BatchNorm1d(3)] * 2),
    ],
    ids=["lstm", "gru", "weight norm", "spectral norm", "instance norm", "a shared batch norm"],
)
@pytest.mark.skipif(torch.__version__ < "2.6", reason="needs torch.export")
def test_other_layers(make):
    torch.manual_seed(0)
    assert_trains_as_in_torch(make(), normal(4, 3, 5))


def test_batch_statistics_in_a_pipeline():
    torch.manual_seed(0)
    assert_trains_as_in_torch(convolutions(), normal(3, 2, 5, 5), accumulation=5, ipus=3)


def test_one_graph_drops_in_training_and_not_in_inference(route):
    module, x = nn.Sequential(nn.Linear(5, 200), nn.Dropout(0.25)), normal(10, 5)
    graph, plain = import_torch(module, x), module[0](x).detach().numpy()
    y = graph.subgraphs["default"][0]["output"]
    with graph:
        loss = bF.mean(y)
    with ipu.Session(graph, y, loss=loss, optimizer=SGD(0), device="sim") as session:
        first, second = (session.run({"input": x}) for _ in range(2))
    assert 0.2 < (first == 0).mean() < 0.3 and ((first == 0) != (second == 0)).any()
    np.testing.assert_allclose(first[first != 0], plain[first != 0] / 0.75, atol=1e-5)
    with ipu.Session(graph, y, device="sim") as session:
        np.testing.assert_allclose(session.run({"input": x}), plain, atol=1e-5)


def test_egdd_takes_dropout_and_batch_statistics():
    torch.manual_seed(0)
    module, x = nn.Sequential(nn.Linear(5, 40), nn.BatchNorm1d(40), nn.Dropout(0.5)), normal(20, 5) + 1
    session, feeds = session_for(module, x, EGDD(0.1, 0.9))
    with session:
        assert 0.4 < (session.run(feeds) == 0).mean() < 0.6
        weights = session.weights()
    module(x)
    np.testing.assert_allclose(weights["1.running_var"], module[1].running_var, rtol=1e-4)
    assert not np.allclose(weights["1.weight"], 1)


def test_a_module_that_cannot_run_in_training_mode_still_infers():
    module, x = nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3)), normal(1, 5)
    assert ipu.compile(import_torch(module, x)).plan.fits
    with pytest.raises(ipu.Error, match=r"(?s)In training mode.*more than 1 value.*eval\(\)"):
        session_for(module, x, SGD(0.1))


def test_a_parameter_that_forward_writes_is_not_left_untrained(route):
    module = nn.Sequential(nn.Embedding(5, 3, max_norm=50), nn.Linear(3, 2))
    with pytest.raises(ipu.Error, match="writes to the parameter '0.weight'"):
        session_for(module, IDS, SGD(0.1))


def scaling_gradients(factor):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

        @staticmethod
        def backward(context, dy):
            return dy * factor

    return nn.Sequential(nn.Linear(5, 3), Calls(Scaled.apply))


def test_a_backward_pass_of_the_modules_own_is_refused_if_it_differs(route):
    assert_trains_as_in_torch(scaling_gradients(2), normal(2, 5))
    with pytest.raises(ipu.Error, match="gradient of '0.weight' differs.*Scaled at .*detach"):
        session_for(scaling_gradients(-1), normal(2, 5), SGD(0.1))


class Then(nn.Module):
    """A layer, and a function of its result and the module."""

    def __init__(self, function):
        super().__init__()
        self.layer, self.function, self.steps = nn.Linear(5, 3), function, 0

    def forward(self, x):
        return self.function(self.layer(x), self)


def detached_in_place(y, _):
    return y * (y * 2).detach_()


@pytest.mark.parametrize(
    "make",
    [
        lambda: Then(lambda y, m: y * 0 if m.training and torch.rand([]) < 0.0 else y),
        lambda: Then(lambda y, m: y * 0 if m.training and random.random() < 0.0 else y),
        lambda: Then(lambda y, m: checkpoint(torch.tanh, y, use_reentrant=True)),
        lambda: Then(lambda y, m: y * m.layer.bias[0].item()).eval(),
        lambda: Then(lambda y, m: y + y[:, :1].expand(4, 2).std(1, keepdim=True)),
        lambda: Then(detached_in_place),
        lambda: nn.Sequential(nn.Linear(5, 3), nn.BatchNorm1d(3, momentum=None)),
    ],
    ids=["no LayerDrop", "no LayerDrop in Python", "checkpoint", "item", "std of equals", "detach_", "no momentum"],
)
@pytest.mark.skipif(torch.__version__ < "2.6", reason="needs torch.export")
def test_other_ways_to_write_forward(make):
    torch.manual_seed(0)
    assert_trains_as_in_torch(make(), normal(4, 5))


def hooked(y, _):
    if y.requires_grad:
        y.register_hook(torch.neg)
    return y


def clamped_unseen(y, _):
    with torch.no_grad():
        return y.clamp_(-0.1, 0.1)


def warming_up(y, module):
    module.steps += module.training
    return nn.functional.dropout(y, 0.1, module.training) * min(1, module.steps / 10)


def hooked_before():
    module = nn.Sequential(nn.Linear(5, 3), nn.Linear(3, 3))
    module[1].register_full_backward_pre_hook(lambda _, dy: (dy[0] * 3,))
    return module


def reversed_in_training():
    reverse = scaling_gradients(-2)[1]
    return Then(lambda y, module: reverse(y) if module.training else y)


def reversed_before_zeros():
    module = scaling_gradients(-2).append(nn.Linear(3, 3))
    nn.init.zeros_(module[2].weight)
    return module


def transposed_twin():
    module = nn.Sequential(nn.Linear(5, 3), nn.Linear(3, 5))
    module[1].weight = nn.Parameter(module[0].weight.T)
    return module


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Then(hooked), "a hook at .*test_fine_tuning"),
        (lambda: Then(clamped_unseen), "a write at .*test_fine_tuning"),
        (lambda: Then(warming_up), "'steps'"),
        (lambda: Then(lambda y, m: y * np.random.rand() if m.training else y), "NumPy's random numbers"),
        (lambda: Then(lambda y, m: y * m.layer.bias.detach().numpy()[0]).eval(), "reads a tensor's value"),
        (hooked_before, "a hook on '1'"),
        (reversed_in_training, "Scaled at"),
        (reversed_before_zeros, "Scaled at"),
        (transposed_twin, "'0.weight' and '1.weight' share memory"),
    ],
)
def test_what_would_train_otherwise_is_refused(make, reason):
    with pytest.raises(ipu.Error, match=reason):
        session_for(make(), normal(4, 5), SGD(0.1))


def test_parameters_with_the_same_data_stay_tied():
    modules = []
    for _ in range(2):
        torch.manual_seed(0)
        modules.append(nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5)))
        modules[-1][1].weight.data = modules[-1][0].weight.data
    session, feeds = session_for(modules[0], normal(4, 5), SGD(0.2))
    with session:
        list(session.stream([feeds] * 3))
        ipu.torch.load_weights(modules[0], session.weights())
    torch.testing.assert_close(modules[0].state_dict(), train_in_torch(modules[1], normal(4, 5), 3).state_dict())


def test_the_names_with_model_before_them_resolve():
    module, x = nn.Sequential(nn.Linear(5, 12), nn.Linear(12, 12)), normal(2, 5)
    optimizer = SGD(1e-9, 0.5, weight_decay=1e8, no_decay=["model.1.bias"])
    session, feeds = session_for(module, x, optimizer, frozen=["model.0.bias"])
    with session:
        session.run(feeds)
        weights = session.weights()
        assert "model.1.bias" in session.optimizer_state() and "model.0.bias" not in session.optimizer_state()
    for name, shrunk in (("0.bias", 1), ("1.bias", 1), ("1.weight", 0.9)):
        np.testing.assert_allclose(weights[f"model.{name}"], module.state_dict()[name] * shrunk, atol=1e-6)
    graph = import_torch(module, x)
    assert bF.Tensor("model.0.bias", graph).shape == graph.model.variables["model.0.bias"].shape == (12,)


def test_a_state_with_the_exporters_names_loads():
    module = nn.Sequential(nn.LayerNorm(10), nn.Linear(10, 10), nn.LayerNorm(10), nn.Linear(10, 2))
    shapes = {"model.0.weight": [10], "model.0.bias": [10], "model.1.bias": [10]}
    shapes.update({"onnx::MatMul_9": [10, 10], "onnx::MatMul_10": [10, 2]})
    state, rng = {"version": np.array(1), "step": np.array(3)}, np.random.default_rng(0)
    for name, shape in shapes.items():
        state.update({key: rng.random(shape, "f") for key in (f"weights/{name}", f"optimizer/{name}/momentum")})
    session, _ = session_for(module, normal(2, 3, 10), SGD(0.1, 0.9))
    with session:
        session.load_state(state)
        weights, slots = session.weights(), session.optimizer_state()
        assert session.step == 3
        np.testing.assert_array_equal(weights["1.weight"], state["weights/onnx::MatMul_9"].T)
        np.testing.assert_array_equal(slots["3.weight"].momentum, state["optimizer/onnx::MatMul_10/momentum"].T)
        np.testing.assert_array_equal(weights["2.weight"], state["weights/model.0.weight"])
        np.testing.assert_array_equal(weights["3.bias"], module[3].bias.detach())
        with pytest.raises(ipu.Error, match="earlier release.*'onnx::Conv_3'"):
            session.load_state({**state, "weights/onnx::Conv_3": np.zeros(3, "f")})


def test_weights_that_do_not_fit_change_nothing():
    module = nn.Linear(3, 2)
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(ipu.Error, match=r"'weight' has the shape \[3, 2\].*\[2, 3\]"):
        ipu.torch.load_weights(module, {"bias": np.ones(2), "weight": np.ones((3, 2))})
    with pytest.raises(ipu.Error, match="none of these weights: 'w'"):
        ipu.torch.load_weights(module, {"w": np.ones(2)})
    torch.testing.assert_close(module.state_dict(), before)
    with pytest.warns(UserWarning, match="no 'head'"):
        ipu.torch.load_weights(module.bfloat16(), {"model.bias": np.ones(2, "f"), "head": np.ones(2)})
    assert module.bias.tolist() == [1, 1]
