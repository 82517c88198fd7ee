import numpy as np
import pytest

import ipu
from ipu import builder as bF
from ipu.engine import OverflowWarning, Probe
from support.graphs import evaluate

INF = np.inf
pytestmark = pytest.mark.filterwarnings("error::ipu.engine.OverflowWarning", "error::RuntimeWarning")


def half(*values):
    return np.float16(values)


def doubled(x):
    return bF.while_loop(lambda x: x[0] > 0, lambda x: x + x, x, max_iterations=20)


@pytest.mark.parametrize(
    "op, function, x",
    [
        ("Mul", lambda x: bF.sigmoid(x * x), half(1, 300)),
        ("Mul", lambda x: x * x, half(np.nan, INF, 300, *[1] * 99)),
        ("Add", lambda x: bF.relu(x + -65504.0), half(0, -16)),
        ("Div", lambda x: 1000 / x, half(1e-3)),
        ("Exp", lambda x: 1 / bF.exp(x), half(12)),
        ("Exp", bF.exp, half(1000)),
        ("Pow", lambda x: x**50.0, half(1000)),
        ("ReduceProd", bF.prod, half(*[1000] * 20)),
        ("MatMul", lambda x: x @ x, half(200, 200)),
        ("Cast", lambda x: bF.cast(x, "float16"), np.float32([np.finfo("float32").min])),
        ("Cast", lambda x: bF.cast(x, "float16"), np.int32([70000])),
        ("Add", doubled, half(1)),
        ("Mul", lambda x: x + bF.square(bF.variable(half(300))), half(1)),
        ("Exp", lambda x: x + bF.exp(bF.variable(half(300))), half(1)),
    ],
)
def test_an_overflow_is_named_once(op, function, x):
    with bF.Graph() as graph:
        y = function(bF.placeholder(x.dtype, x.shape, "x"))
    for _ in range(2):
        with ipu.Session(graph, y, device="sim") as session, pytest.warns(OverflowWarning) as caught:
            for _ in range(3):
                session.run({"x": x})
        (warning,) = caught
        assert f"in {op} node '" in str(warning.message) and warning.filename == __file__
        assert all(word in str(warning.message) for word in ("keep_float32", "calibration=", "loss_scaling"))


@pytest.mark.parametrize(
    "function, x",
    [
        (lambda x: bF.softmax(x + half(0, -INF)), half(1, 2)),
        (lambda x: x + -65504.0, half(0, -15, 15)),
        (lambda x: bF.exp(x) * 2, half(INF, -INF, np.nan)),
        (lambda x: (1 / x, bF.log(x), x**-1.0), half(0)),
        (lambda x: bF.cast(x, "float16"), np.float32([65519, INF])),
        (lambda x: x * x, np.float32([1e30])),
        (lambda x: bF.cond(x[0] < 9, lambda: x * x, lambda: x), half(300)),
    ],
)
def test_what_is_no_overflow(function, x):
    evaluate(function, x)


def test_large_values_do_not_hide_a_later_overflow():
    with bF.Graph() as graph:
        y = bF.placeholder("float16", [3], "x") * 2
    with ipu.Session(graph, y, device="sim") as session:
        for x in (half(1, 2, 3), half(30000, 30000, -INF)):
            np.testing.assert_array_equal(session.run({"x": x}), x * 2)
        with pytest.warns(OverflowWarning):
            assert session.run({"x": half(1, 40000, -INF)}).tolist() == [2, INF, -INF]


@pytest.mark.parametrize(
    "where, rate, scale, accumulation",
    [("Mul node", 1e-3, 1024, 1), ("sum of the gradients of 'w'", 1e-3, 400, 2), ("update of 'w'", 1e3, 1, 1)],
)
def test_in_training(where, rate, scale, accumulation):
    with bF.Graph() as graph:
        loss = bF.sum(bF.placeholder("float16", [1], "x") * bF.variable(half(1), "w"))
    options = {"optimizer": bF.optimizers.Accumulator(bF.optimizers.SGD(rate, loss_scaling=scale), accumulation)}
    with ipu.Session(graph, loss, loss=loss, device="sim", **options) as session, pytest.warns(
        OverflowWarning, match=where
    ):
        list(session.stream([{"x": half(100)}] * accumulation))


def test_a_probe_is_silent():
    with bF.Graph() as graph:
        y = bF.square(bF.placeholder("float16", [1], "x"))
    assert Probe(graph.builder.module.graph, [y.ir])({"x": half(300)})[y.ir] == INF
