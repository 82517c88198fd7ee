"""Each of the engine's rewrites against torch or NumPy, and that it takes place."""

import math

import numpy as np
import onnx
import pytest

from ipu import builder as bF
from ipu.engine import onnx_runtime
from ipu.engine.rewrites.blocks import block_size
from support.graphs import assert_matches, evaluate, normal

torch = pytest.importorskip("torch")
F = torch.nn.functional


@pytest.fixture
def kernels(monkeypatch, tmp_path):
    """The ops that the newest session runs. Also checks that ONNX Runtime leaves every graph as it was given."""
    block_size()
    ops, real = [], onnx_runtime.InferenceSession

    def session(model, options, providers):
        options.optimized_model_filepath = str(tmp_path / "run.onnx")
        made = real(model, options, providers)
        graphs = onnx.load_from_string(model), onnx.load(tmp_path / "run.onnx", load_external_data=False)
        given, ops[:] = (sorted(node.op_type for node in each.graph.node if node.op_type != "Cast") for each in graphs)
        assert given == ops
        return made

    monkeypatch.setattr(onnx_runtime, "InferenceSession", session)
    return ops


@pytest.mark.parametrize("shapes", [[(3, 4), (3,)], [(3, 4), (3, 5)], [(2, 3, 4), (3,)], [(2, 1, 3, 4), (5, 3, 1)]])
def test_a_transposed_matrix_in_a_product(kernels, shapes):
    def products(a, b):
        return a.swapaxes(-1, -2) @ b, (b if b.ndim == 1 else b.swapaxes(-1, -2)) @ a

    assert_matches(products, products, *(normal(*shape) for shape in shapes))
    assert ("Transpose" in kernels) == (len(shapes[1]) == 1)


def test_transposes_in_a_row(kernels):
    def turned(x):
        return x.transpose(1, 2, 0).transpose(0, 2, 1), x.transpose(1, 2, 0).transpose(2, 0, 1)

    assert_matches(turned, turned, normal(2, 3, 4))
    assert kernels.count("Transpose") == 1


@pytest.mark.parametrize("columns", [10, 130, 192, 256])
def test_a_linear_layer_in_torchs_layout(kernels, columns):
    weight, bias = normal(columns, 2000) / 40, normal(columns)
    assert_matches(
        lambda x: x @ bF.variable(weight).T + bF.variable(bias), lambda x: x @ weight.T + bias, normal(3, 2000)
    )
    assert kernels.count("Transpose") == 1  # of the result's panels


@pytest.mark.parametrize(
    "kernel, function",
    [
        ("Gelu", lambda m, x: x * (m.erf(x / math.sqrt(2)) + 1) * 0.5),
        ("Gelu", lambda m, x: 0.5 * x * (1 + m.erf(x * math.sqrt(0.5)))),
        ("Gelu", lambda m, x: x * (0.5 * (m.erf(x / math.sqrt(2)) + 1))),
        ("FastGelu", lambda m, x: 0.5 * x * (1 + m.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3.0)))),
        ("QuickGelu", lambda m, x: m.sigmoid(x) * x),
        ("QuickGelu", lambda m, x: x * m.sigmoid(1.702 * x)),
        ("Erf", lambda m, x: x * (m.erf(x / 1.4) + 1) * 0.5),
        ("Erf", lambda m, x: x * (m.erf(math.sqrt(2) / x) + 1) * 0.5),
        ("Exp", lambda m, x: x * m.sigmoid(x + 1)),
    ],
)
def test_activations(kernels, kernel, function):
    x = np.float32([*np.linspace(-30, 30, 200), np.nan, np.inf, -np.inf, 1e10, -1e10])
    assert_matches(lambda x: function(bF, x), lambda x: function(torch, torch.from_numpy(x)).numpy(), x)
    assert kernel in kernels


def test_a_residual_block_is_two_kernels(kernels):
    weights, statistics = normal(2, 32, 32, 3, 3) / 16, np.abs(normal(4, 32)) + 0.5

    def ours(x):
        def layer(x, weight):
            return bF.batch_norm(bF.conv(x, bF.variable(weight), padding=1), *map(bF.variable, statistics))

        y = bF.relu(layer(x, weights[0]))
        return bF.relu(layer(y, weights[1]) + y)

    def theirs(x):
        def layer(x, weight):
            scale, bias, mean, variance = torch.from_numpy(statistics)
            return F.batch_norm(F.conv2d(x, torch.from_numpy(weight), padding=1), mean, variance, scale, bias)

        y = layer(torch.from_numpy(x), weights[0]).relu()
        return (layer(y, weights[1]) + y).relu()

    assert_matches(ours, theirs, normal(1, 32, 5, 5), tolerance=1e-4)
    blocked = ["ReorderInput", "ReorderOutput"] if block_size() else ["Add", "Relu", "Relu"]
    assert kernels == sorted(["Conv", "Conv", *blocked])


def convolved(x, weight, bias, stride, dilation, groups):
    """Term by term, since torch's own kernels may mix an inf with zeros."""
    size = weight.shape[-1]
    windows = F.unfold(x, size, dilation, dilation * (size // 2), stride).unflatten(1, (groups, 1, -1))
    y = (windows * weight.reshape(groups, len(weight) // groups, -1, 1)).sum(3).flatten(1, 2)
    return (y + bias[:, None]).unflatten(2, (-(-x.shape[2] // stride), -1))


def random_layer(rng, t, x, earlier):
    """A layer on the tensor `t`, and the same on torch's `x`."""
    channels, kind = x.shape[1], rng.integers(12)
    alike = [pair for pair in earlier if pair[1].shape == x.shape]
    u, other = alike[rng.integers(len(alike))]
    if kind < 4:
        outputs, groups = (
            [(rng.choice([3, 8, 18, 20, 32]), 1)] * 2 + [(channels, channels), (32, math.gcd(channels, 2))],
            0,
        )
        (outputs, groups), size = outputs[kind], int(rng.choice([1, 3]))
        weight, bias = np.float32(rng.uniform(0.1, 1, (outputs, channels // groups, size, size))), normal(outputs)
        weight *= np.float32(rng.choice([-2, 2], (outputs, 1, 1, 1)) / weight[0].size)
        options = {"stride": int(rng.choice([1, 1, 2])), "dilation": int(rng.choice([1, 2])), "groups": int(groups)}
        y = bF.conv(t, bF.variable(weight), bias, padding=options["dilation"] * (size // 2), **options)
        return y, convolved(x, torch.from_numpy(weight), torch.from_numpy(bias), **options)
    if kind < 6:
        constant = normal(*[(channels, 1, 1), (1,), x.shape[-1:], (1, channels, 1, 1)][rng.integers(4)])
        return (
            (t * constant, x * torch.from_numpy(constant))
            if kind == 4
            else (constant + t, x + torch.from_numpy(constant))
        )
    if kind < 8:
        return [(t + u, x + other), (u + t, x + other), (t * u, x * other), (t - u, x - other)][rng.integers(4)]
    if kind < 10:
        return [
            (bF.relu(t), x.relu()),
            (bF.clip(t, -1.0, 6.0), x.clip(-1, 6)),
            (bF.leaky_relu(t), F.leaky_relu(x)),
            (bF.silu(t), x * x.sigmoid()),
            (bF.tanh(t), x.tanh()),
        ][rng.integers(5)]
    if kind == 10:
        return bF.concat([t, u], 1), torch.cat([x, other], 1)
    if rng.integers(2):
        return bF.max_pool(t, 3, stride=2, padding=1), F.max_pool2d(x, 3, 2, 1)
    return bF.avg_pool(t, 3, stride=1, padding=1, count_include_pad=False), F.avg_pool2d(x, 3, 1, 1, False, False)


@pytest.mark.parametrize("seed", range(60))
def test_random_convolutional_networks(seed):
    rng = np.random.default_rng(seed)
    x, expected = normal(int(rng.integers(1, 3)), int(rng.choice([3, 16, 20])), 9, 11), []
    x.flat[rng.integers(x.size, size=seed % 3)] = rng.choice([np.inf, -np.inf, np.nan], seed % 3)

    def network(t):
        layers = [(t, torch.from_numpy(x))]
        for _ in range(14):
            layers.append(random_layer(rng, *layers[-1], layers))
        tensors, expected[:] = zip(layers[-1], layers[rng.integers(1, 14)])
        return tensors

    for result, wanted in zip(evaluate(network, x), expected):
        np.testing.assert_allclose(result, wanted, rtol=2e-4, atol=2e-4)
