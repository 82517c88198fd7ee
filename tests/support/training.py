"""A small network, its data, and its gradient by hand."""

from contextlib import nullcontext

import numpy as np

import ipu
from ipu import builder as bF

_rng = np.random.default_rng(0)
INITIAL = {f"w{index}": _rng.normal(0, 0.5, (4, 4)).astype(np.float32) for index in range(3)}


def network(rows=2, staged=False, dtype="float32"):
    with bF.Graph() as graph:
        h, target = (bF.placeholder(dtype, [rows, 4], name) for name in ("x", "target"))
        for index, (name, value) in enumerate(INITIAL.items()):
            with bF.stage(index) if staged else nullcontext():
                h = bF.tanh(h @ bF.variable(value, name, dtype=dtype))
                loss = bF.mean(bF.square(h - target))
    return graph, loss


def session(optimizer, rows=2, staged=False, dtype="float32", frozen=(), **options):
    graph, loss = network(rows, staged, dtype)
    graph.frozen.update(frozen)
    return ipu.Session(graph, loss, loss=loss, optimizer=optimizer, device="sim", **options)


def batches(count, rows=2):
    """The same stream of samples, however it is cut."""
    data = np.random.default_rng(1).normal(size=(count, rows, 2, 4)).astype(np.float32)
    return [{"x": batch[:, 0], "target": batch[:, 1]} for batch in data]


def trained(optimizer, count, rows=2, **options):
    with session(optimizer, rows, **options) as training:
        list(training.stream(batches(count, rows)))
        return training.weights()


def loss_and_gradients(weights, feed):
    layers = [feed["x"].astype(float)]
    for weight in weights.values():
        layers.append(np.tanh(layers[-1] @ weight))
    error = layers[-1] - feed["target"]
    back, gradients = 2 * error / error.size, {}
    for index, name in reversed(list(enumerate(weights))):
        back = back * (1 - layers[index + 1] ** 2)
        gradients[name], back = layers[index].T @ back, back @ weights[name].T
    return np.mean(error**2), gradients


def assert_close(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], rtol=tolerance, atol=tolerance, err_msg=name)
