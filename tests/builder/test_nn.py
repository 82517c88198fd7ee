"""bF's network ops against torch."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from ipu import builder as bF
from support.graphs import assert_matches, normal

X = normal(2, 4, 7, 6)
SCALE, BIAS = normal(4, seed=1), normal(4, seed=2)


def check(function, reference, *arrays):
    assert_matches(function, lambda *a: reference(*map(torch.from_numpy, a)).numpy(), *arrays, tolerance=1e-4)


@pytest.mark.parametrize("name", ["relu", "leaky_relu", "elu", "sigmoid", "silu", "softplus", "gelu"])
def test_activation(name):
    check(getattr(bF, name), getattr(F, name), X * 5)


def test_tanh_gelu_erf_and_rsqrt():
    check(lambda x: bF.gelu(x, approximate=True), lambda x: F.gelu(x, approximate="tanh"), X)
    check(lambda x: bF.rsqrt(bF.erf(x) + 2), lambda x: (x.erf() + 2).rsqrt(), X)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_is_over_one_axis(name, axis):
    check(lambda x: getattr(bF, name)(x, axis), lambda x: getattr(F, name)(x, axis), X)


def test_norms():
    check(bF.layer_norm, lambda x, w, b: F.layer_norm(x, [4], w, b), X[..., :4], SCALE, BIAS)
    check(bF.rms_norm, lambda x, w: F.rms_norm(x, [4], w, 1e-6), X[..., :4], SCALE)
    check(lambda x, w, b: bF.group_norm(x, 2, w, b), lambda x, w, b: F.group_norm(x, 2, w, b), X, SCALE, BIAS)
    check(bF.batch_norm, lambda x, w, b, m, v: F.batch_norm(x, m, v, w, b), X, SCALE, BIAS, -BIAS, abs(SCALE))


def test_attention():
    q, k, v = normal(2, 3, 5, 4), normal(2, 3, 6, 4), normal(2, 3, 6, 2)
    mask = normal(2, 1, 5, 6)
    attend = F.scaled_dot_product_attention
    check(bF.attention, attend, q, k, v, mask)
    check(bF.attention, attend, q, k, v, mask > -1)
    check(lambda *a: bF.attention(*a, causal=True, scale=2), lambda *a: attend(*a, is_causal=True, scale=2), q, k, v)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("options", [{}, {"stride": 2, "padding": 1}, {"dilation": 2, "groups": 2}])
def test_convolutions(rank, options):
    x, w = normal(1, 4, *[7] * rank), normal(4, 4 // options.get("groups", 1), *[3] * rank)
    for ours, name in ((bF.conv, f"conv{rank}d"), (bF.conv_transpose, f"conv_transpose{rank}d")):
        check(lambda *a, f=ours: f(*a, **options), lambda *a, n=name: getattr(F, n)(*a, **options), x, w, BIAS)


@given(st.integers(2, 4), st.integers(1, 4), st.integers(0, 1), st.booleans(), st.booleans())
def test_pooling(kernel, stride, padding, ceil_mode, count):
    options = {"stride": stride, "padding": padding, "ceil_mode": ceil_mode}
    check(lambda x: bF.max_pool(x, kernel, **options), lambda x: F.max_pool2d(x, kernel, **options), X)
    options["count_include_pad"] = count
    check(lambda x: bF.avg_pool(x, kernel, **options), lambda x: F.avg_pool2d(x, kernel, **options), X)


@given(st.tuples(st.integers(1, 20), st.integers(1, 20)), st.booleans())
def test_resize(size, corners):
    check(lambda x: bF.resize(x, size), lambda x: F.interpolate(x, size), X)
    check(
        lambda x: bF.resize(x, size, mode="linear", align_corners=corners),
        lambda x: F.interpolate(x, size, mode="bilinear", align_corners=corners),
        X,
    )


def test_linear_and_global_pool():
    weight = np.outer(SCALE, BIAS)
    check(
        lambda x, w: bF.linear(bF.global_avg_pool(x), w, BIAS),
        lambda x, w: x.mean((2, 3)) @ w + torch.tensor(BIAS),
        X,
        weight,
    )
