"""What float16 would spoil stays in float32 with no data to show it, and ordinary layers do not."""

import numpy as np
import pytest
from scipy.special import expit, log_softmax, softmax

import ipu
from ipu import builder as bF
from ipu.builder.tensor import emit
from support.compiling import run
from support.graphs import normal

LOGITS = np.float32([[0, 10, 24, -20], [18, -12, 1, 9]])
POSITIONS = np.int32([5, 2049, 3001, 70001])
RATES = np.float32([1, 0.3125, 0.09375])  # whose products with the positions float32 holds
NEAR_ONE = np.float32(1 - 1e-7)


def converted(function, *arrays):
    with bF.Graph() as graph:
        y = function(*(bF.placeholder(x.dtype, x.shape, f"x{index}") for index, x in enumerate(arrays)))
    bundle = ipu.compile(graph, y, precision="float16")
    return bundle, run(bundle, {f"x{index}": x for index, x in enumerate(arrays)})


def matrices(bundle):
    """The dtype of each variable that is no vector, by name."""
    return {x.name: x.info.dtype.name for x in bundle.subgraph().module.variables if len(x.info.shape) > 1}


def layer(x, name="w"):
    return x @ bF.variable(np.eye(x.shape[-1]), name).T


def logit(p, log):
    return log(p / (1 - p))


def clamped(x, low):
    return np.clip(np.float32(x), np.float32(low), NEAR_ONE).astype(np.float64)


def squashed(x):
    return bF.clip(bF.tanh(x), -NEAR_ONE, NEAR_ONE)


AFTER_A_LAYER = {
    "log of softmax": (lambda x: bF.log(bF.softmax(x)), lambda x: log_softmax(x, -1)),
    "log of softmax through views and a gather": (
        lambda x: bF.log(bF.softmax(x).T.reshape([8])[bF.constant([6, 0, 3])]),
        lambda x: log_softmax(x, -1).T.reshape(8)[[6, 0, 3]],
    ),
    "log of softmax along an axis": (
        lambda x: bF.log(bF.take_along_axis(bF.softmax(x), bF.constant([[3], [1]]), 1)),
        lambda x: np.take_along_axis(log_softmax(x, -1), np.array([[3], [1]]), 1),
    ),
    "log of a mean of softmaxes": (
        lambda x: bF.log(bF.softmax(x * 2).mean(0)),
        lambda x: np.log(softmax(x * 2, -1).mean(0)),
    ),
    "log of a clipped sigmoid": (
        lambda x: bF.log(bF.clip(bF.sigmoid(x * 0.6), 1e-12, 1.0)),
        lambda x: np.log(expit(x * 0.6)),
    ),
    "log of summed classes": (
        lambda x: bF.log(bF.softmax(x) @ np.float32([[1, 0], [0, 1], [0, 1], [1, 0]])),
        lambda x: np.log(softmax(x, -1) @ [[1, 0], [0, 1], [0, 1], [1, 0]]),
    ),
    "an epsilon for some channels": (
        lambda x: bF.log(bF.relu(x) + np.float32([1, 1e-12, 1e-9, 1e-12])),
        lambda x: np.log(np.maximum(x, 0) + np.float32([1, 1e-12, 1e-9, 1e-12])),
    ),
    "tiny factors for some channels": (
        lambda x: x * np.float32([1, 1e-9, 1e-9, 1]) * np.float32([1, 1e9, 1e9, 1]),
        lambda x: x,
    ),
    "tiny weights and large ones": (
        lambda x: bF.relu(x @ bF.variable(np.eye(4) * 1e-7)) @ bF.variable(np.eye(4) * 1e7),
        lambda x: np.maximum(x, 0),
    ),
    "log of softplus": (lambda x: bF.log(bF.softplus(x)), lambda x: np.log(np.logaddexp(x, 0))),
    "log of the rest of a clamp": (
        lambda x: bF.log(1 - bF.clip(x, 1e-7, NEAR_ONE)),
        lambda x: np.log(1 - clamped(x, 1e-7)),
    ),
    "log of the rest of a minimum": (
        lambda x: bF.log(1 - bF.minimum(x, 0.9999)),
        lambda x: np.log(1 - np.minimum(x, 0.9999)),
    ),
    "logit": (lambda x: logit(bF.sigmoid(x / 2), bF.log), lambda x: x / 2),
    "atanh": (lambda x: emit("Atanh", squashed(x / 4)), lambda x: x / 4),
    "atanh of a clamp": (
        lambda x: emit("Atanh", bF.clip(x, -NEAR_ONE, NEAR_ONE)),
        lambda x: np.arctanh(clamped(x, -NEAR_ONE)),
    ),
    "acos": (lambda x: bF.log(emit("Acos", squashed(x / 5))), lambda x: np.log(np.arccos(np.tanh(x / 5)))),
    "the slope of tanh": (
        lambda x: bF.log(1 - bF.tanh(x / 5) ** 2 + 1e-6),
        lambda x: np.log(1 - np.tanh(x / 5) ** 2 + 1e-6),
    ),
    "the likeliest class": (lambda x: bF.sigmoid(x * 0.5 + 2).argmax(-1), lambda x: x.argmax(-1)),
    "a tiny factor and a large one": (lambda x: layer(x * 1e-6, "v") * 1e6, lambda x: x),
    "a row masked with -1e9": (
        lambda x: bF.softmax(bF.where(x[:, :1] > 1, x, -1e9)),
        lambda x: softmax(np.where(x[:, :1] > 1, x, -1e9), -1),
    ),
    "a row masked by adding the least float": (
        lambda x: bF.softmax(x + (x[:, :1] < 1).cast("float32") * np.finfo(np.float32).min),
        lambda x: softmax(np.where(x[:, :1] > 1, x, 0), -1),
    ),
    "a row masked by adding -1e4": (
        lambda x: bF.softmax(x / 8 + bF.where(x[:, :1] > 1, 0.0, -1e4)),
        lambda x: softmax(x / 8, -1),
    ),
    "a row masked by a constant": (
        lambda x: bF.softmax(x / 8 + np.float32([[-3e4] * 4, [0] * 4])),
        lambda x: softmax(x / 8, -1),
    ),
    "a long count": (
        lambda x: bF.tile(x > -99, [1, 1025]).cast("float32").sum(-1).cast("int32") + 1,
        lambda x: [4101, 4101],
    ),
    "a running count": (
        lambda x: bF.cumsum(bF.tile(x[0] > -99, [1025]).cast("float32")).cast("int32"),
        lambda x: np.arange(1, 4101),
    ),
}


def assert_close(found, expected):
    tolerance = 0.01 * (found.dtype.kind == "f")
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=2 * tolerance)


@pytest.mark.parametrize("name", AFTER_A_LAYER)
def test_patterns_after_a_layer(name):
    function, reference = AFTER_A_LAYER[name]
    bundle, found = converted(lambda x: function(layer(x)), LOGITS)
    assert_close(found, reference(LOGITS.astype(np.float64)))
    assert matrices(bundle)["w"] == "float16"


NORMS = {
    "by Mul": lambda x, epsilon: x * bF.reciprocal(bF.sqrt((x * x).mean(-1, keepdims=True) + epsilon)),
    "by Pow": lambda x, epsilon: x * ((x**2).mean(-1, keepdims=True) + epsilon) ** -0.5,
    "by length": lambda x, epsilon: 2 * x / bF.maximum(bF.sqrt((x * x).sum(-1, keepdims=True)), epsilon),
}


@pytest.mark.parametrize("size", [1e-4, 1, 1024])
@pytest.mark.parametrize("name", NORMS)
def test_norms_by_hand(name, size):
    def model(ids):
        return layer(NORMS[name](bF.variable(table, "table")[ids], 1e-12))

    table = np.float32([*LOGITS * size, [0] * 4])
    bundle, found = converted(model, np.int32([0, 1, 2]))
    assert_close(found, table / np.sqrt((table**2).mean(-1, keepdims=True) + 1e-12))
    assert set(matrices(bundle).values()) == {"float16"}


ANGLES = {
    "Mul": lambda t: t[:, None] * RATES,
    "MatMul": lambda t: t[:, None] @ RATES[None],
    "a linear layer": lambda t: bF.stack([t, t], 1) @ bF.variable(np.stack([RATES / 2] * 2, 1)).T + bF.variable([0.0]),
    "joined": lambda t: bF.concat([(bF.constant(RATES[:, None]) @ t[None]).T] * 2, 1)[:, :3],
    "rates from Exp": lambda t: t[:, None] * bF.round(bF.exp(bF.constant(np.log(RATES * 32)))) / 32,
}


@pytest.mark.parametrize("fed", [True, False])
@pytest.mark.parametrize("name", ANGLES)
def test_angles(name, fed):
    def model(x, positions):
        angles = ANGLES[name]((positions if fed else bF.constant(POSITIONS)).cast("float32"))
        return layer(layer(x) * bF.sin(angles) + bF.cos(angles), "v")

    bundle, found = converted(lambda x, p: model(x, p) + (p * 0).cast("float32")[:, None], normal(4, 3), POSITIONS)
    angles = POSITIONS[:, None] * RATES.astype(np.float64)
    assert_close(found, normal(4, 3) * np.sin(angles) + np.cos(angles))
    assert matrices(bundle)["w"] == matrices(bundle)["v"] == "float16"


def test_integers_come_back_from_floats():
    _, found = converted(lambda n: bF.floor(bF.maximum(n.cast("float32"), 0) / 2 + 1).cast("int32"), POSITIONS)
    assert found.tolist() == (POSITIONS // 2 + 1).tolist()


STATISTICS = {  # the gain of each of two layers, and the second's bias
    "large": ([400, 400], 0),
    "large in one channel": ([400, [400, 1e-3]], 0),
    "tiny": ([1e-3, 1e-4], 0),
    "tiny in one channel": ([1, [1, 1e-7]], 0),
    "a mean far from 0": ([1, 1], 3000),
}
BATCH_NORMS = {
    "variables": lambda x, *values: bF.batch_norm(x, *map(bF.variable, values), epsilon=1e-20),
    "constants": lambda x, *values: bF.batch_norm(x, *values, epsilon=1e-20),
    "a node": lambda x, *values: emit("BatchNormalization", x, *map(bF.variable, values), epsilon=1e-20),
    "a division": lambda x, scale, bias, mean, variance: (x - mean[:, None, None]) / bF.sqrt(variance[:, None, None]),
    "folded": lambda x, scale, bias, mean, variance: (
        x * variance[:, None, None] ** -0.5 - (mean * variance**-0.5)[:, None, None]
    ),
}


@pytest.mark.parametrize("form", BATCH_NORMS)
@pytest.mark.parametrize("name", STATISTICS)
def test_batch_norms(name, form):
    def conv(x, gain, name):
        return bF.conv(x, bF.variable((np.eye(2) * gain)[..., None, None], name))

    (first, second), bias = STATISTICS[name]
    x = normal(1, 2, 4, 4)
    inner = np.maximum(x.astype(np.float64) * first, 0) * np.reshape(second, [-1, 1, 1]) + bias
    mean, variance = inner.mean((0, 2, 3)), inner.var((0, 2, 3))

    def model(x):
        h = conv(bF.relu(conv(bF.relu(conv(x, 1, "stem")), first, "first")), second, "second") + bias
        return conv(BATCH_NORMS[form](h, *np.float32([[1, 1], [0, 0], mean, variance])), 1, "head")

    bundle, found = converted(model, x)
    assert_close(found, (inner - mean[:, None, None]) / np.sqrt(variance)[:, None, None])
    assert matrices(bundle)["stem"] == "float16" and (matrices(bundle)["head"] == "float16" or form == "folded")


@pytest.mark.parametrize("calibration", [None, [{}]])
def test_a_counter_goes_past_2048(calibration):
    with bF.Graph() as graph:
        count = bF.variable(np.float32([2047]), "count")
        y = bF.assign(count, count + 1)
    with ipu.Session(ipu.compile(graph, y, precision="float16", calibration=calibration), device="sim") as session:
        assert [session.run({}).item() for _ in range(4)] == [2048, 2049, 2050, 2051]


def linear(x, name, width, weights=True):
    shape = [width, x.shape[-1]]
    w = bF.variable(normal(*shape) / shape[1] ** 0.5, name) if weights else bF.variable(shape=shape, name=name)
    return x @ w.T + bF.variable(np.full(width, 1e-9), f"{name}.bias")


@pytest.mark.parametrize("weights", [True, False])
@pytest.mark.parametrize("gate", [bF.silu, bF.gelu, lambda x: x * bF.sigmoid(x)])
def test_a_decoder_has_every_matrix_in_float16(gate, weights):
    with bF.Graph() as graph:
        ids, mask = bF.placeholder("int32", [8], "ids"), bF.placeholder("bool", [8], "mask")
        table = bF.variable(normal(50, 16), "table")
        x, angles = table[ids], bF.cumsum(mask.cast("int32")).cast("float32")[:, None] @ np.ones((1, 16), np.float32)
        for block in range(6):
            h = NORMS["by Mul"](x, 1e-6) * bF.variable(np.ones(16))
            q, k, v = (linear(h, f"{name}{block}", 16, weights) for name in "qkv")
            scores = (q * bF.cos(angles)) @ (k * bF.sin(angles)).T / 4
            h = bF.softmax(bF.where(mask, scores, np.finfo(np.float32).min)) @ v
            x = x + linear(h, f"o{block}", 16, weights)
            h = NORMS["by Pow"](x, 1e-6)
            h = gate(linear(h, f"gate{block}", 64, weights)) * linear(h, f"up{block}", 64, weights)
            x = x + linear(h.reshape([2, 4, 64]), f"down{block}", 16, weights).reshape(x.shape)
        y = NORMS["by Mul"](x, 1e-6) @ table.T
    bundle = ipu.compile(graph, y, precision="float16")
    assert set(matrices(bundle).values()) == {"float16"}


def test_a_convolutional_network_computes_all_its_activations_in_float16():
    with bF.Graph() as graph:
        x = bF.conv(bF.placeholder("float32", [1, 3, 4, 4], "x"), bF.variable(normal(4, 3, 1, 1)))
        scale, variance = np.float32([1, 1e-8, 0.5, 2]), np.float32([0, 1e-14, 3, 70000])  # two channels are dead
        for _ in range(3):
            h = bF.conv(x, bF.variable(normal(4, 4, 1, 1) / 2), bF.variable(np.full(4, 1e-9)))
            x = bF.relu(x + bF.batch_norm(h, *map(bF.variable, (scale, np.zeros(4), np.zeros(4), variance))))
    model = ipu.compile(graph, x, precision="float16").subgraph().model
    results = [model.info[node.outputs[0]] for node in model.nodes if node.op != "Cast"]
    assert {info.dtype.name for info in results if info.size > 4} == {"float16"}


def test_a_layer_that_is_kept_reads_its_weight_unrounded_through_views():
    w = normal(4, 4)
    with bF.Graph() as graph:
        y = bF.placeholder("float32", [2, 4], "x") @ bF.variable(w.reshape(16), "w").reshape([4, 4]).T
    bundle = ipu.compile(graph, y.T, precision="float16", keep_float32=[y.name])
    np.testing.assert_allclose(run(bundle, {"x": LOGITS}), w @ LOGITS.T, rtol=1e-5)
