"""NaN, inf and the ends of the integers, in the ops that the random graphs leave out."""

import numpy as np
import pytest

import ipu
from ipu import builder as bF
from ipu.builder.tensor import emit
from ipu.ir.graph import GRAPHCORE
from support.graphs import assert_matches, evaluate, normal
from support.onnx_models import assert_same, one_node, parse, run_imported, run_original

torch = pytest.importorskip("torch")
F = torch.nn.functional
NAN, INF = np.nan, np.inf


def in_torch(function):
    return lambda *arrays: function(*map(torch.from_numpy, arrays)).numpy()


def assert_spreads(function, x, value):
    """What a blend with weights of 0 or more makes of one pixel: `value` where that counts, and elsewhere no change."""
    ours, theirs = function
    marked, plain = np.zeros_like(x), x.copy()
    marked[0, 0, 1, 1], x[0, 0, 1, 1] = 1, value
    np.testing.assert_allclose(ours(x), np.where(theirs(marked) > 1e-6, value, theirs(plain)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 1, 4, 4), (1, 2, 6, 40), (1, 1, 40), (1, 1, 4, 4, 4)])
def test_max_pool(shape):
    rng, pool = np.random.default_rng(0), getattr(F, f"max_pool{len(shape) - 2}d")
    x = np.float32(rng.choice([NAN, -INF, INF, -3e38, 1], shape, p=[0.04, 0.8, 0.04, 0.06, 0.06]))
    assert_matches(lambda x: bF.max_pool(x, 2, padding=1), in_torch(lambda x: pool(x, 2, padding=1)), x)
    axes = tuple(range(2, x.ndim))
    assert_matches(lambda x: emit("GlobalMaxPool", x), lambda x: x.max(axes, keepdims=True), x)


def test_a_session_is_right_before_and_after_its_first_nan():
    with bF.Graph() as graph:
        y = bF.max(bF.max(bF.placeholder("float32", [2, 3, 40], "x") * bF.variable(np.ones(40)), 2), 1)
    with ipu.Session(graph, y, device="sim") as session:
        for value in (1, NAN, 9, -INF):
            x = normal(2, 3, 40)
            x[0, 1, 7] = value
            np.testing.assert_array_equal(session.run({"x": x}), x.max((1, 2)))


@pytest.mark.parametrize("name", ["max", "min"])
def test_a_scattered_extreme_keeps_nan(name):
    x, at, values = np.float32([NAN, 1, 2, 3]), np.int64([0, 1, 1, 2, 2]), np.float32([5, NAN, 7, 0, NAN])
    feeds = {"x": x, "at": at, "values": values}
    expected = in_torch(lambda x, at, values: x.scatter_reduce(0, at, values, f"a{name}"))(x, at, values)
    np.testing.assert_array_equal(
        run_imported(one_node("ScatterElements", feeds, reduction=name), feeds)["y0"], expected
    )


@pytest.mark.parametrize("op, gates", [("LSTM", 4), ("GRU", 3)])
def test_a_recurrence_keeps_nan(op, gates):
    x, weights = normal(3, 2, 4), [normal(1, gates * 5, 4), normal(1, gates * 5, 5)]
    model = one_node(op, {"x": x}, weights, outputs=2, hidden_size=5)
    expected = run_original(model, {"x": x})
    x[1, 0, 2] = expected["y0"][1:, :, 0] = expected["y1"][:, 0] = NAN
    assert_same(run_imported(model, {"x": x}), expected)


def test_logsumexp_and_atan2():
    x = np.float32([[1, NAN, 2], [1, INF, 2], [1, -INF, 2], [-INF] * 3, [INF] * 3])
    assert_matches(lambda x: emit("ReduceLogSumExp", x, axes=[1], keepdims=0), in_torch(lambda x: x.logsumexp(1)), x)
    ends = np.float32([NAN, INF, -INF, 0, 1, -1])
    assert_matches(lambda a, b: emit("Atan2", a, b, domain=GRAPHCORE), np.arctan2, ends[:, None], ends)


def test_a_small_sigmoid_has_a_logarithm():
    assert_matches(lambda x: bF.log(bF.sigmoid(x)), in_torch(F.logsigmoid), np.float32([-80, -20, -15, 0, 20]))


@pytest.mark.parametrize("groups", [1, 2])
def test_a_norm_of_values_far_from_zero(groups):
    x = normal(3, 64) + np.float32(3000)
    expected = in_torch(lambda x: F.group_norm(x.double(), groups))
    assert_matches(lambda x: bF.group_norm(x, groups), expected, x, tolerance=1e-3)


@pytest.mark.parametrize("value", [INF, -INF, NAN])
@pytest.mark.parametrize("corners", [False, True])
def test_resize(value, corners):
    def ours(x):
        return evaluate(lambda x: bF.resize(x, (7, 12), mode="linear", align_corners=corners), x)

    theirs = in_torch(lambda x: F.interpolate(x, (7, 12), mode="bilinear", align_corners=corners))
    assert_spreads((ours, theirs), normal(1, 2, 4, 4), value)


@pytest.mark.parametrize("size, antialias", [((12, 12), 0), ((27, 24), 0), ((3, 4), 1)])
def test_imported_resize(size, antialias):
    def ours(x):
        attrs = {"mode": "linear", "antialias": antialias, "exclude_outside": antialias}
        model = one_node("Resize", {"x": x}, [None, None, np.int64([1, 2, *size])], **attrs)
        return run_imported(model, {"x": x})["y0"]

    theirs = in_torch(lambda x: F.interpolate(x, size, mode="bilinear", antialias=bool(antialias)))
    assert_spreads((ours, theirs), normal(1, 2, 9, 12), INF)


@pytest.mark.parametrize("value", [INF, NAN])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(value, padding):
    grid = np.float32(np.stack(np.meshgrid(*[np.linspace(-2, 2, 17)] * 2), -1)[None])

    def ours(x):
        feeds = {"x": x, "grid": grid}
        return run_imported(one_node("GridSample", feeds, padding_mode=padding, align_corners=1), feeds)["y0"]

    theirs = in_torch(lambda x: F.grid_sample(x, torch.from_numpy(grid), padding_mode=padding, align_corners=True))
    assert_spreads((ours, theirs), normal(1, 2, 2, 3), value)


@pytest.mark.parametrize("value", [INF, -INF, NAN])
@pytest.mark.parametrize("side, ratio", [(8, 0), (8, 2), (24, 1)])
def test_roi_align(value, side, ratio):
    ops = pytest.importorskip("torchvision.ops")
    boxes = np.float32([[[0.2, 0.3, 3.1, 3.3], [4, 4, 7, 7], [-9, -9, 2.2, 2.4], [0.5, 0.5, 2.5, 2.5]]])

    def ours(x):
        return evaluate(lambda x, boxes: bF.roi_align(x, boxes, output_size=2, sampling_ratio=ratio)[0], x, boxes)

    theirs = in_torch(lambda x: ops.roi_align(x, list(torch.from_numpy(boxes)), 2, 1.0, ratio, aligned=True))
    assert_spreads((ours, theirs), normal(1, 2, side, side), value)


@pytest.mark.parametrize("stride, padding, extra, groups", [(1, 0, 0, 1), (2, 1, 1, 2), (3, 5, 2, 1)])
def test_dilated_conv_transpose(stride, padding, extra, groups):
    weight, bias = np.abs(normal(4, 3, 2, 3)) + 0.1, normal(3 * groups)
    options = {"stride": stride, "padding": padding, "output_padding": extra, "groups": groups, "dilation": 2}

    def ours(x):
        return evaluate(lambda x: bF.conv_transpose(x, weight, bias, **options) - bias[:, None, None], x)

    theirs = in_torch(lambda x: F.conv_transpose2d(x, torch.from_numpy(weight), **options))
    assert_spreads((ours, theirs), normal(1, 4, 5, 4), INF)


def test_cumsum_gives_popart_only_finite_values():
    """PopART's multiplies by a triangular matrix, whose zeros would make NaN of the sums before an inf."""

    def summed(x):
        y = bF.cumsum(x)
        return y, [bF.Tensor(node.inputs[0]) for node in x.graph.builder.module.graph.nodes if node.op == "CumSum"]

    x = np.float32([[1, 2, INF, 3, -INF], [1, -INF, 2, NAN, 3]])
    y, given = evaluate(summed, x)
    np.testing.assert_array_equal(y, in_torch(lambda x: x.cumsum(1))(x))
    assert given and np.isfinite(given).all()


@pytest.mark.parametrize("size", [4, 2**15])
@pytest.mark.parametrize("name", ["relu", "clip", "maximum"])
def test_an_infinite_gradient_stops_where_the_slope_is_zero(name, size):
    x, arguments = normal(size), {"relu": [], "clip": [0.0, 9.0], "maximum": [np.float32(0).reshape(())]}[name]
    leaf = torch.tensor(x, requires_grad=True)
    getattr(torch, name)(leaf, *map(torch.tensor, arguments)).sqrt().sum().backward()
    found = evaluate(lambda x: bF.gradients(bF.sqrt(getattr(bF, name)(x, *arguments)).sum(), [x])[0], x)
    np.testing.assert_allclose(found, leaf.grad, rtol=1e-5)


def test_integer_division_then_multiplication():
    model = parse("g (int32[3] a, int32[3] b) => (y) { q = Div(one, a) y = Mul(q, b) }", one=np.int32(1))
    assert run_imported(model, {"a": np.int32([1, 2, 3]), "b": np.int32([10] * 3)})["y"].tolist() == [10, 0, 0]


@pytest.mark.parametrize("function", [bF.floor_divide, bF.mod])
def test_an_integer_divided_by_zero_is_an_error(function):
    with pytest.raises(ipu.Error, match="Node '.*' divides an integer by zero"):
        evaluate(function, np.int32([1, 2]), np.int32([1, 0]))
    with pytest.raises(ipu.Error, match="Node '.*' divides an integer by zero"):
        evaluate(lambda a: a + function(bF.variable(np.int32(1)), bF.variable(np.int32(0))), np.int32([1, 2]))


def test_a_long_sum_of_integers_wraps():
    x = np.full(2**23 + 1, 2**31 - 1, np.int32)
    assert evaluate(bF.sum, x) == x.sum(dtype=np.int32)
