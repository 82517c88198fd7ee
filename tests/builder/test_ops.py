"""bF's ops against NumPy."""

import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from ipu import builder as bF
from support.graphs import assert_matches, evaluate, normal

X, Y = normal(2, 3, 4), normal(3, 1, seed=1)
UNIT, POSITIVE = np.tanh(X), np.abs(X) + 0.1
INTS = (X * 10).astype(np.int32)
SPECIAL = np.array([np.nan, np.inf, -np.inf, 0, 0.5, 1.5, 2.5, -0.5, -2.5], np.float32)


@pytest.mark.parametrize(
    ("name", "numpy_name", "x"),
    [
        (name, name, X)
        for name in [
            "abs",
            "sign",
            "exp",
            "expm1",
            "sin",
            "cos",
            "tan",
            "sinh",
            "cosh",
            "tanh",
            "floor",
            "ceil",
            "square",
            "reciprocal",
        ]
    ]
    + [(name, name, POSITIVE) for name in ("sqrt", "log", "log1p")]
    + [(name, f"arc{name[1:]}", UNIT) for name in ("asin", "acos", "atan")]
    + [(name, name, SPECIAL) for name in ("isnan", "isinf", "round")]
    + [("neg", "negative", INTS), ("abs", "abs", INTS), ("sqrt", "sqrt", abs(INTS)), ("round", "round", INTS)],
)
def test_unary(name, numpy_name, x):
    assert_matches(getattr(bF, name), getattr(np, numpy_name), x)


OPERATORS = [
    getattr(operator, name)
    for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "lt", "le", "gt", "ge", "eq", "ne"]
]


@pytest.mark.parametrize("function", OPERATORS)
@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.int16])
def test_operators_broadcast_and_take_scalars(function, dtype):
    def all_forms(a, b):
        return function(a, b), function(a, 3), function(-7, b), function(np.ones(4, dtype), b)

    assert_matches(all_forms, all_forms, INTS.astype(dtype), np.array([[3], [-4], [1]], dtype))


def test_comparisons_with_nan_are_false():
    def compare(a):
        return a <= 0.5, a >= 0.5, a == a, a != a

    assert_matches(compare, compare, SPECIAL)


def test_logic():
    def logic(a, b):
        return a & b, a | b, a ^ b, ~a, a == b

    assert_matches(logic, logic, X > 0, Y > 0)


def test_narrow_integers_wrap_and_a_float_promotes():
    def function(a):
        return a + a, a * 0.5, (a > 100) * 2

    assert_matches(function, function, np.array([1, 200], np.uint8))


SAME_NAME = {
    "maximum": lambda m, x, i: (m.maximum(x, 0.3), m.minimum(i, 2), m.maximum(i, i[::-1])),
    "clip": lambda m, x, i: (m.clip(x, -0.5, 0.5), m.clip(i, -3, None), m.clip(x, x[0], 5)),
    "where": lambda m, x, i: (m.where(x > 0, x, -1), m.where(i > 0, x > 1, x < 0), m.where(i > 0, 1, 2)),
    "power": lambda m, x, i: (abs(x) ** x, 2**x, i**3, i**0),
    "matmul": lambda m, x, i: (x @ x[0].T, x @ x[0, 0], x[0, :, 0] @ x, x[0, 0] @ x[1, 1]),
    "sum": lambda m, x, i: (m.sum(x), m.sum(i, 1), m.sum(x > 0, (0, -1), keepdims=True), m.sum(x[:, :0], 1)),
    "statistics": lambda m, x, i: (m.mean(i, -1), m.var(x, (0, 1)), m.prod(x, 2)),
    "extremes": lambda m, x, i: (m.max(x, 0), m.min(i), m.argmax(x, 1), m.argmin(x), m.max(x > 1, 0)),
    "any": lambda m, x, i: (m.any(x > 1, 1), m.all(x > -1, -1), m.all(i)),
    "cumsum": lambda m, x, i: (m.cumsum(x, 1), m.cumsum(i, -1), m.cumsum(m.tile(abs(x), [1, 1, 100]), 2)),
    "reshape": lambda m, x, i: (x.reshape(4, -1), x.flatten(), m.squeeze(x[:1]), x[:0].reshape(3, 0)),
    "transpose": lambda m, x, i: (x.T, x.transpose(1, 0, 2), m.swapaxes(x, 0, -1), m.moveaxis(x, 0, 2)),
    "stack": lambda m, x, i: (m.stack([x, x * 2], -1), m.split(x, 2, 2), m.flip(i, (0, 2)), m.tile(x[0], [2, 1, 2])),
    "broadcast": lambda m, x, i: (m.broadcast_to(x[0, 0], (2, 4)), m.zeros_like(i), m.full((2,), 1.5), m.arange(3)),
    "pad": lambda m, x, i: [m.pad(x, [(0, 1), (2, 0), (1, 3)], mode=mode) for mode in ("constant", "reflect", "edge")],
    "pad_bool": lambda m, x, i: m.pad(x > 0, [(1, 1)] * 3),
    "take_along_axis": lambda m, x, i: [
        m.take_along_axis(x, indices, axis) for indices, axis in ((i % 3, 1), (i[..., :1] % 3 - 3, 1), (i[:1] % 4, 2))
    ],
}


@pytest.mark.parametrize("case", SAME_NAME)
def test_same_call_as_numpy(case):
    assert_matches(lambda *a: SAME_NAME[case](bF, *a), lambda *a: SAME_NAME[case](np, *a), X, INTS)


@pytest.mark.parametrize("x", [X, INTS])
def test_cumsum_exclusive_and_reversed(x):
    assert_matches(
        lambda x: (bF.cumsum(x, 2, exclusive=True), bF.cumsum(x, 2, reverse=True, exclusive=True)),
        lambda x: (np.cumsum(x, 2) - x, np.cumsum(x[..., ::-1], 2)[..., ::-1] - x),
        x,
    )


@pytest.mark.parametrize("x", [X, X.astype(np.float16), INTS, X > 0])
def test_pad_with_a_value_in_every_dtype(x):
    widths = [(0, 1), (2, 0), (0, 0)]
    assert_matches(lambda x: bF.pad(x, widths, 1), lambda x: np.pad(x, widths, constant_values=1), x)


def test_topk():
    assert_matches(
        lambda x: (bF.topk(x, 2, 1), bF.topk(x, 3, largest=False)),
        lambda x: (-np.sort(-x, 1)[:, :2], np.argsort(-x, 1)[:, :2], np.sort(x)[..., :3], np.argsort(x)[..., :3]),
        X,
    )


def test_concat_gather_scatter_and_one_hot():
    def reference(x, ids):
        scattered = x.copy()
        np.put_along_axis(scattered, ids[None, :, None], 9, 2)
        return np.concatenate([x, x[:, :1]], 1), np.take(x, ids, 2), scattered, np.eye(4)[ids % 4], x[0].T[ids % 4]

    assert_matches(
        lambda x, ids: (
            bF.concat([x, x[:, :0], x[:, :1]], 1),
            bF.gather(x, ids, 2),
            bF.put_along_axis(x, ids[None, :, None], 9, 2),
            bF.one_hot(ids % 4, 4),
            bF.embedding(x[0].T, ids % 4),
        ),
        reference,
        X,
        np.array([3, -4, -1]),
    )


def test_logsumexp_neither_overflows_nor_turns_minus_infinity_to_nan():
    x = np.array([[1000, 1000], [-np.inf, -np.inf]], np.float32)
    np.testing.assert_allclose(evaluate(lambda x: bF.logsumexp(x, 1), x), [1000 + np.log(2), -np.inf])


@given(st.data(), hnp.array_shapes(min_dims=1, max_dims=4))
def test_basic_indexing(data, shape):
    keys = [data.draw(hnp.basic_indices(shape, allow_newaxis=True)) for _ in range(6)]

    def index(x):
        return [x[key] for key in keys]

    assert_matches(index, index, normal(*shape))


I, J = np.array([1, 0, -1]), np.array([[2], [0]])  # noqa: E741


@pytest.mark.parametrize(
    "index",
    [
        lambda x, i, j: x[i],
        lambda x, i, j: x[:, j, i],
        lambda x, i, j: x[i, :, j],
        lambda x, i, j: x[0, :, i],
        lambda x, i, j: x[:, 1, i],
        lambda x, i, j: x[None, ..., i, None],
        lambda x, i, j: x[i, None, j],
        lambda x, i, j: x[:, i, ..., j],
        lambda x, i, j: x[::-1, i[0]],
        lambda x, i, j: x[[0, 1], 1:, [3, 0]],
        lambda x, i, j: x[:, np.array([True, False, True])],
        lambda x, i, j: x[X[..., 0] > 0],
    ],
)
def test_advanced_indexing(index):
    assert_matches(index, index, X, I, J)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x[np.array([True, False, True])], "a mask of length 3 does not match an axis of size 2"),
        (lambda x: x[..., np.array([True, False])], "a mask of length 2 does not match an axis of size 4"),
        (lambda x: bF.flatten(x, 1, 0), "axis 1 comes after axis 0"),
        (lambda x: bF.argmax(x[:0], 0), "an empty axis has no extreme"),
        (lambda x: -(x > 0), "cast bool first"),
        (lambda x: bF.softplus(x.cast("int32")), "needs float32 or float16"),
        (np.asarray, "has no value while the graph is built"),
    ],
)
def test_what_numpy_refuses_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        evaluate(function, X)


def test_results_that_fit_though_a_step_on_the_way_would_not():
    assert_matches(lambda x: x / 300, lambda x: x / 300, np.array([0, 255], np.uint8))
    assert evaluate(bF.var, np.array([0] * 99 + [1000], np.float16)) == np.float16(9900)
    assert evaluate(lambda x: x // 0, np.array([1.5, -2], np.float32)).tolist() == [np.inf, -np.inf]
