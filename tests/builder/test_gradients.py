"""bF.gradients and numeric_gradient as a user meets them."""

import numpy as np
import pytest

import ipu
from ipu import builder as bF
from ipu.builder.tensor import emit_many
from ipu.testing import numeric_gradient
from support.training import INITIAL, assert_close, batches, loss_and_gradients, network


def run(graph, fetches, feeds=None):
    with ipu.Session(graph, fetches, device="sim") as session:
        return session.run(feeds or {})


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 3e-3)])
def test_a_network_in_one_stage_or_three(staged, dtype, tolerance):
    graph, loss = network(staged=staged, dtype=dtype)
    (feed,) = batches(1)
    found = run(graph, bF.gradients(loss, {name: bF.Tensor(name, graph) for name in INITIAL}), feed)
    assert {gradient.dtype.name for gradient in found.values()} == {dtype}
    assert_close(found, loss_and_gradients(INITIAL, feed)[1], tolerance)


def test_intermediate_unconnected_and_detached_tensors():
    with bF.Graph() as graph:
        x, other = bF.variable([1.0, 2.0]), bF.variable([[5.0]])
        middle = 3 * x
        y = middle * middle + x.detach() * 100
        fetches = bF.gradients(y, [x, middle, other, y], grad_y=[1, 10])
    assert [g.tolist() for g in run(graph, fetches)] == [[18, 360], [6, 120], [[0]], [1, 10]]


def test_a_gradient_of_a_gradient():
    with bF.Graph() as graph:
        x = bF.variable([1.0, 2.0, 3.0])
        second = bF.gradients(bF.gradients(bF.gather(x, bF.variable([2, 2, 0])) ** 3, x), x)
    assert run(graph, second).tolist() == [6, 0, 36]


def test_float16_neither_overflows_nor_divides_by_infinity():
    with bF.Graph() as graph:
        a, b, many = (bF.variable(value, dtype="float16") for value in (600, 300, np.ones(70_000)))
        fetches = [
            *bF.gradients(a / b + bF.gelu(a, approximate=True), [a, b]),
            bF.gradients(many.mean() * 1000, many)[0],
        ]
    np.testing.assert_allclose(run(graph, fetches), [1 + 1 / 300, -2 / 300, 1 / 70], rtol=2e-3)


def test_tied_maxima_do_not_multiply_the_gradient():
    with bF.Graph() as graph:
        x = bF.variable(np.ones((1, 1, 2, 2)))
        gradient = bF.gradients(bF.max_pool(x, 2), x)
    assert run(graph, gradient).ravel().tolist() == [1, 0, 0, 0]


def test_a_deep_graph_needs_no_recursion():
    with bF.Graph() as graph:
        y = x = bF.variable(1.0)
        for _ in range(1500):
            y = y + x
        gradient = bF.gradients(y, x)
    assert run(graph, gradient) == 1501


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda x: bF.pad(x, [(1, 1), (0, 0)], mode="reflect"),
            "Pad node .* no gradient for padding in mode 'reflect'",
        ),
        (lambda x: emit_many("nms", [x[None, :, 0], x[None]], 3, "ai.graphcore")[1], "no gradient for nms. Detach"),
        (lambda x: bF.assign(x, x + 1), "no gradient for CopyVarUpdate"),
        (lambda x: bF.argmax(x), "only floats have gradients"),
    ],
)
def test_what_has_no_gradient_is_refused(function, message):
    with bF.Graph(), pytest.raises(ipu.Error, match=message):
        x = bF.variable(np.ones((3, 4)))
        bF.gradients(function(x), x)


def test_nms_may_choose_what_is_differentiated():
    with bF.Graph() as graph:
        scores = bF.variable([0.5, 0.9, 0.8])
        kept = bF.batched_nms(scores, bF.constant([[0, 0, 1, 1.0]] * 3), max_detections=1).indices
        gradient = bF.gradients(bF.gather(scores, kept), scores)
    assert run(graph, gradient).tolist() == [0, 1, 0]


def cubes():
    with bF.Graph():
        x, w = bF.placeholder("float32", [2, 2], "x"), bF.variable([[1.0, 2], [3, 4]], "w")
        return x * bF.assign(w, w * 1) ** 3, x, w


def test_numeric_gradient_of_a_placeholder_and_of_a_variable():
    y, x, w = cubes()
    feeds = {"x": np.full((2, 2), 2.0)}
    np.testing.assert_allclose(numeric_gradient(y, x, feeds), [[1, 8], [27, 64]], rtol=1e-2)
    # The central difference of a cube is 3 w^2 + delta^2.
    assert numeric_gradient(y, w, feeds, delta=1, step=3).tolist() == [[8, 0], [0, 98]]
    assert run(w.graph, w).tolist() == [[1, 2], [3, 4]]
    assert (feeds["x"] == 2).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda y, x, w: numeric_gradient(y, x), "feed 'x' with the point"),
        (lambda y, x, w: numeric_gradient(y, w), "Nothing was fed for 'x'"),
        (lambda y, x, w: numeric_gradient(y, y), "not a float placeholder or variable"),
        (lambda y, x, w: numeric_gradient(y, w, step=0), "step 1 or more"),
        (lambda y, x, w: numeric_gradient(y, w, delta=1e-12), "too small"),
    ],
)
def test_numeric_gradient_refusals(call, message):
    with pytest.raises(ipu.Error, match=message):
        call(*cubes())
