"""Whole models and every optimizer, against torch."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")

from torch.nn import functional as T

import ipu
from ipu import builder as bF
from ipu.builder.optimizers import SGD, Accumulator, Adam
from ipu.builder.tensor import emit_many
from ipu.models.resnet import STAGES, resnet_logits
from ipu.sim import popart
from support.training import INITIAL, assert_close, batches, network, trained

rng = np.random.default_rng(0)


def torch_trained(make, count, max_norm=None):
    weights = {name: torch.tensor(value, requires_grad=True) for name, value in INITIAL.items()}
    optimizer = make(list(weights.values()))
    for feed in batches(count):
        h = torch.tensor(feed["x"])
        for weight in weights.values():
            h = torch.tanh(h @ weight)
        optimizer.zero_grad()
        T.mse_loss(h, torch.tensor(feed["target"])).backward()
        if max_norm:
            torch.nn.utils.clip_grad_norm_(weights.values(), max_norm)
        optimizer.step()
    return {name: weight.detach().numpy() for name, weight in weights.items()}


optim = torch.optim


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (SGD(0.1, weight_decay=0.1, max_norm=0.3, loss_scaling=16), lambda w: optim.SGD(w, 0.1, weight_decay=0.1)),
        (SGD(0.1, 0.9, weight_decay=0.1, loss_scaling=16), lambda w: optim.SGD(w, 0.1, 0.9, weight_decay=0.1)),
        (SGD(0.1, 0.9, weight_decay=0.1, nesterov=True), lambda w: optim.SGD(w, 0.1, 0.9, 0, 0.1, True)),
        (Adam(0.01, weight_decay=0.1, max_norm=0.3), lambda w: optim.AdamW(w, 0.01, eps=1e-6, weight_decay=0.1)),
        (
            Adam(0.01, 0.8, 0.9, epsilon=1e-3, weight_decay=0.5, no_decay=["w0"], loss_scaling=16),
            lambda w: optim.AdamW(
                [{"params": w[:1], "weight_decay": 0}, {"params": w[1:]}], 0.01, (0.8, 0.9), 1e-3, 0.5
            ),
        ),
    ],
)
def test_optimizers(ours, theirs):
    assert_close(trained(ours, 8), torch_trained(theirs, 8, ours.max_norm))


def values(**more):
    given = {"defaultLearningRate": 0.01, "defaultWeightDecay": 0.1, "lossScaling": 8, **more}
    return {key: (value, True) for key, value in given.items()}


L2, Mode = popart.WeightDecayMode.L2Regularization, popart.AdaptiveMode
SAME = {"lr": 0.01, "weight_decay": 0.1}
EPS = {**SAME, "eps": 1e-6}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            popart.SGD(values(defaultMomentum=0.9, defaultVelocityScaling=4)),
            lambda w: optim.SGD(w, momentum=0.9, **SAME),
        ),
        (
            popart.SGD(values(defaultMomentum=0.9, nesterov=1)),
            lambda w: optim.SGD(w, momentum=0.9, nesterov=True, **SAME),
        ),
        (popart.Adam(values(), weight_decay_mode=L2), lambda w: optim.Adam(w, **EPS)),
        (popart.Adam(values(), popart.AdamMode.AdaMax, L2), lambda w: optim.Adamax(w, **EPS)),
        (popart.Adaptive(values(), Mode.AdaGrad, L2), lambda w: optim.Adagrad(w, **EPS)),
        (popart.Adaptive(values(), Mode.AdaDelta, L2), lambda w: optim.Adadelta(w, rho=0.99, **EPS)),
        (
            popart.Adaptive(values(defaultMomentum=0.5), Mode.CenteredRMSProp, L2),
            lambda w: optim.RMSprop(w, momentum=0.5, centered=True, **EPS),
        ),
    ],
)
def test_the_rest_of_poparts_optimizers(ours, theirs):
    graph, loss = network()
    device = popart.DeviceManager().createCpuDevice()
    session = popart.TrainingSession(graph.builder.getModelProto(), popart.DataFlow(8, {}), loss.name, ours, device)
    session.prepareDevice()
    session.weightsFromHost()
    session.run(popart.PyStepIO({name: np.stack([feed[name] for feed in batches(8)]) for name in ("x", "target")}, {}))
    found = {name: np.empty_like(value) for name, value in INITIAL.items()}
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO(found))
    assert_close(found, torch_trained(theirs, 8))


def cross_entropy(scores, labels):
    return -bF.mean(bF.take_along_axis(bF.log_softmax(scores), labels[..., None], -1))


def assert_gradients(found, module):
    for name, weight in module.items():
        expected = weight.grad.numpy()
        np.testing.assert_allclose(found[name], expected, atol=1e-3 * abs(expected).max() + 1e-7, err_msg=name)


def test_resnet18_in_a_pipeline():
    torch.manual_seed(0)
    model = torchvision.models.resnet18(num_classes=10).eval()
    weights = {name: value.numpy() for name, value in model.state_dict().items()}
    images, labels = rng.normal(size=(6, 3, 48, 40)).astype(np.float32), rng.integers(10, size=6)
    images[:, :, 30:] = 0  # as in a padded picture, where the values in a pooling window tie
    T.cross_entropy(model(torch.tensor(images)), torch.tensor(labels)).backward()
    with bF.Graph() as graph:
        x, y = bF.placeholder("float32", [2, 3, 48, 40]), bF.placeholder("int32", [2])
        loss = cross_entropy(resnet_logits(x, weights, train=STAGES), y)
    with ipu.Session(graph, loss=loss, optimizer=Accumulator(SGD(1, 0.9), 3), ipus=2, device="sim") as session:
        list(session.stream({x: images[i : i + 2], y: labels[i : i + 2]} for i in (0, 2, 4)))
        found = {name: slots.momentum for name, slots in session.optimizer_state().items()}
        assert (session.profile()["ipus"], len(found)) == (2, 22)
    assert_gradients(found, {name: model.get_parameter(name) for name in found})


def test_a_transformer_with_tied_embeddings():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", batch_first=True)
    parameters = {"table": torch.randn(11, 8, requires_grad=True), **dict(layer.named_parameters())}
    ids, labels = rng.integers(11, size=(2, 3, 5))
    hidden = layer(parameters["table"][ids], torch.nn.Transformer.generate_square_subsequent_mask(5))
    T.cross_entropy((hidden @ parameters["table"].T).flatten(0, 1), torch.tensor(labels).flatten()).backward()

    with bF.Graph() as graph:
        w = {name: bF.variable(value.detach().numpy()) for name, value in parameters.items()}

        def linear(x, name):
            return x @ w[f"{name}weight"].T + w[f"{name}bias"]

        x = bF.embedding(w["table"], bF.placeholder("int32", [3, 5], "ids"))
        heads = linear(x, "self_attn.in_proj_").reshape(3, 5, 3, 2, 4).transpose(2, 0, 3, 1, 4)
        x += linear(bF.attention(*heads, causal=True).swapaxes(1, 2).reshape(3, 5, 8), "self_attn.out_proj.")
        x = bF.layer_norm(x, w["norm1.weight"], w["norm1.bias"])
        x = bF.layer_norm(x + linear(bF.gelu(linear(x, "linear1.")), "linear2."), w["norm2.weight"], w["norm2.bias"])
        gradients = bF.gradients(cross_entropy(x @ w["table"].T, labels), w)
    with ipu.Session(graph, gradients, device="sim") as session:
        assert_gradients(session.run({"ids": ids}), parameters)


@pytest.mark.parametrize(
    "options", [{"padding": 2, "dilation": 2}, {"stride": (2, 3)}, {"stride": 2, "padding": 1, "groups": 2}]
)
def test_convolution_and_batch_statistics(options):
    torch.manual_seed(0)
    conv, norm = torch.nn.Conv2d(4, 6, 3, **options), torch.nn.BatchNorm2d(6)
    parameters = {"first": torch.ones(4, 1, 1, requires_grad=True), "kernel": conv.weight, "gain": norm.weight}
    images = rng.normal(size=(3, 4, 7, 8)).astype(np.float32)
    with bF.Graph() as graph:
        w = {name: bF.variable(value.detach().numpy(), name) for name, value in parameters.items()}
        h = bF.conv(images * w["first"], w["kernel"], conv.bias.detach().numpy(), **options)
        rest = [bF.variable(np.full(6, value, "f"), name) for name, value in {"b": 0, "mean": 0, "var": 1}.items()]
        outputs = emit_many("BatchNormalization", [h, w["gain"], *rest], 5, "ai.graphcore", unbiased_variance=1)
        loss = bF.mean(bF.exp(outputs[0]))
    norm(conv(torch.tensor(images) * parameters["first"])).exp().mean().backward()
    with ipu.Session(graph, loss=loss, optimizer=SGD(1, 0.9), device="sim") as session:
        session.run({})
        assert_gradients({name: slots.momentum for name, slots in session.optimizer_state().items()}, parameters)
        found = session.weights()
    np.testing.assert_allclose([found["mean"], found["var"]], [norm.running_mean, norm.running_var], atol=1e-6)
