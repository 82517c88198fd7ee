"""A library built with g++ and loaded with ctypes: its calls of PopLibs, its codelets, gradients and patterns."""

import math
from pathlib import Path

import numpy as np
import pytest

import ipu
from ipu import builder as bF
from ipu.custom_ops import HostOp
from ipu.sim import popart
from ipu.testing import numeric_gradient

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_library")]

CODELETS = Path(__file__).parent / "own_build" / "codelets.cpp"
RNG = np.random.default_rng(0)
CUBE, X, Y = (RNG.normal(size=shape).astype(np.float32) for shape in ((2, 3, 4), (4, 5), (4, 5)))
LABELS = np.uint32([4, 0, 2, 2])
HOT = np.eye(5)[LABELS]
SOFTMAX = np.exp(X) / np.exp(X).sum(1, keepdims=True)


def call(what, *inputs, **attributes):
    specs = [(array.shape, array.dtype) for array in inputs]
    return HostOp("own", "Call", {"what": what, **attributes}, specs, tiles=16, checks=True).run(inputs)[0]


def check(what, inputs, expected, start=0, **attributes):
    like = np.full(expected.shape, start, np.float32 if expected.dtype.kind == "f" else np.uint32)
    np.testing.assert_allclose(call(what, *inputs, like, **attributes), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("n", "function"),
    [
        (0, np.sum),
        (1, np.prod),
        (2, np.min),
        (3, np.max),
        (6, lambda x, axes: np.sum(x * x, axes)),
        (7, np.logaddexp.reduce),
    ],
)
def test_reductions(n, function):
    check("reduce", [CUBE], function(CUBE, (0, 2)), n=n)


def test_a_reduction_is_scaled_and_then_added():
    check("reduce into", [CUBE, np.array(0.5, np.float32)], 3 + CUBE.sum((0, 2)) / 2, start=3)


@pytest.mark.parametrize("axis", range(3))
def test_gather(axis):
    indices = np.uint32([[1, 0, 1], [0, 0, 1]])
    check("gather", [CUBE, indices], np.take(CUBE, indices, axis), n=axis)


def test_scatter():
    replaced, added = X.copy(), X.copy()
    replaced[[3, 1]] = Y[:2]
    np.add.at(added, [3, 1, 3, 0], Y)
    check("scatter", [X, np.uint32([3, 1]), Y[:2]], replaced)
    check("scatter and add", [X, np.uint32([3, 1, 3, 0]), Y], added)


@pytest.mark.parametrize(
    ("what", "inputs", "expected"),
    [
        ("update window", [X, np.uint32([1]), Y[:, :2]], np.hstack([X[:, :1], Y[:, :2], X[:, 3:]])),
        ("named", [X, Y[0]], np.maximum(np.sin(X), Y[0]) - 2),
        ("scaled add", [X, Y], X + Y / 4),
        ("fill", [X], np.where(np.arange(4)[:, None] == 1, 7, X)),
        ("index a view", [CUBE], np.concatenate([CUBE[:, 1, 3], CUBE[1, 1:, 1], CUBE[:, 2, 2]])),
        ("sort", [X], np.sort(X, 0)),
        ("log softmax", [X], np.log(SOFTMAX)),
        ("arg max", [X], X.argmax(1)),
        ("product", [X, Y.T], X @ Y.T),
        ("grouped product", [CUBE, CUBE.transpose(0, 2, 1)], CUBE @ CUBE.transpose(0, 2, 1)),
    ],
)
def test_library_calls(what, inputs, expected):
    check(what, inputs, expected)


def test_a_product_is_added():
    check("add product", [X, Y.T], 1 + 2 * X @ Y.T, start=1)


@pytest.mark.parametrize(
    ("n", "function", "from_output"),
    [
        (0, lambda x: 1 / (1 + np.exp(-x)), True),
        (2, lambda x: np.maximum(x, 0), True),
        (3, np.tanh, True),
        (4, lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))), False),
        (5, lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))), False),
        (6, lambda x: x / (1 + np.exp(-x)), False),
    ],
)
def test_activations_and_their_slopes(n, function, from_output):
    x = X.astype(np.float64)
    check("activation", [X], function(x), n=n)
    slope = (function(x + 1e-6) - function(x - 1e-6)) / 2e-6
    check("slope", [function(x).astype(np.float32) if from_output else X, Y], slope * Y, n=n)


def test_losses():
    check("activation", [X], SOFTMAX, n=8)
    check("loss", [SOFTMAX, LABELS], ((SOFTMAX - HOT) ** 2).sum(1) / 2, n=0)
    check("loss", [SOFTMAX, LABELS], -np.log((SOFTMAX * HOT).sum(1)), n=1)
    check("deltas", [SOFTMAX, LABELS], SOFTMAX - HOT, n=1)


@pytest.mark.parametrize(
    ("what", "inputs", "attributes", "message"),
    [
        ("product", [X, Y], {}, r"cannot multiply .* \(float \[1, 4, 5\]\)"),
        ("gather", [X, np.uint32([4]), X[:1]], {}, "offset 4 is outside"),
        ("stream", [X], {}, "the host stand-in does not have poplar::Graph::createHostRead"),
        ("activation", [X], {"n": 1}, "does not have popnn::NonLinearityType::HARD_SIGMOID"),
        ("codelet", [X[0]], {"path": "absent.cpp"}, "addCodelets cannot find absent.cpp, looking from"),
        ("codelet", [X[0]], {}, r"Softplus is added before graph\(\).addCodelets\(path\)"),
    ],
)
def test_what_is_wrong_or_lacking_is_named(what, inputs, attributes, message):
    with pytest.raises(ipu.Error, match=message):
        call(what, *inputs, **attributes)


def test_without_the_costly_checks_a_read_past_the_end_warns_once(capfd):
    inputs = [X, np.uint32([4, 1, 9]), X[:3]]
    op = HostOp("own", "Call", {"what": "gather"}, [(x.shape, x.dtype) for x in inputs], checks=False)
    for _ in range(2):
        np.testing.assert_array_equal(op.run(inputs)[0], X[[0, 1, 0]])
    assert capfd.readouterr().err.count("is outside the 4 rows") == 1


@pytest.mark.parametrize(("level", "expected"), [("INFO", "popart INFO: 4 rows of 5\n"), ("WARN", "")])
def test_logging(level, expected, capfd, monkeypatch):
    monkeypatch.setenv("POPART_LOG_LEVEL", level)
    call("log", X)
    assert capfd.readouterr().err == expected


def run(build, feeds=None, optimizer=None, patterns=None, **settings):
    """One step of the model that `build` makes. Returns the session and the result."""
    builder, options, feeds = popart.Builder(), popart.SessionOptions(), feeds or {}
    for name, value in settings.items():
        setattr(options, name, value)

    def op(name, *inputs, **attributes):
        return builder.customOp(name, 1, "own", list(inputs), attributes)[0]

    y = build(builder, op)
    arguments = {"deviceInfo": popart.DeviceManager().createCpuDevice(), "patterns": patterns, "userOptions": options}
    if optimizer:
        arguments.update(loss=builder.aiGraphcore.identityloss([y], popart.ReductionType.Sum), optimizer=optimizer)
    kind = popart.TrainingSession if optimizer else popart.InferenceSession
    session = kind(builder.getModelProto(), popart.DataFlow(1, [y]), **arguments)
    session.prepareDevice()
    session.weightsFromHost()
    return session, step(session, feeds)[y]


def step(session, feeds):
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(feeds, anchors))
    return anchors


def weight(session, name):
    array = np.empty(session.getInfo(name).shape(), np.float32)
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO({name: array}))
    return array


def fed(builder, name, shape):
    return builder.addInputTensor(popart.TensorInfo("FLOAT", list(shape)), name)


def test_codelets_come_from_source_from_popc_or_from_the_options(shell):
    x = X.ravel()
    compiled = shell('popc -O3 --target ipu2 "$SOURCES/codelets.cpp" -o codelets.gp') / "codelets.gp"
    for path in (CODELETS, compiled):
        check("codelet", [x], np.logaddexp(0, x), path=str(path))
    _, y = run(lambda b, op: op("Call", fed(b, "x", [20]), what="codelet"), {"x": x}, customCodelets=[str(CODELETS)])
    np.testing.assert_allclose(y, np.logaddexp(0, x), rtol=1e-5)


def test_the_vertices_of_a_tile_share_one_copy_of_an_input():
    x = np.arange(25_000, dtype=np.float32)  # ten copies would not fit a tile
    check("share an input", [x], x[:10], path=str(CODELETS))


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("kernel.S", ""),
        ("inline.cpp", 'void f() { asm volatile("f32v2add $a0:1, $a0:1, $a2:3"); }'),
        ("intrinsic.cpp", "float f(float x) { return __builtin_ipu_tanh(x); }"),
        ("declared.cpp", "#include <poplar/Vertex.hpp>\nstruct V : poplar::Vertex { bool compute(); };"),
    ],
)
def test_assembly_says_so(tmp_path, name, source):
    (tmp_path / name).write_text(source)
    with pytest.raises(ipu.Error, match="IPU assembly, which the host stand-in cannot run"):
        call("codelet", X[0], path=str(tmp_path / name))


def test_the_sdks_own_codelets_are_refused(tmp_path):
    (tmp_path / "old.gp").write_bytes(b"\x7fELF")
    with pytest.raises(ipu.Error, match="was not made by the popc of this stand-in"):
        call("codelet", X[0], path=str(tmp_path / "old.gp"))


def product(a, b, **attributes):
    return bF.TTensor(bF.get_builder().customOp("Product", 1, "own", [a.getIpuIndex(), b.getIpuIndex()], attributes)[0])


@pytest.mark.parametrize(("fault", "agree"), [("", [True, True]), ("value", [False, True])])
def test_the_numeric_check_tells_a_right_gradient_op_from_a_wrong_one(fault, agree):
    feeds = {"a": X[0], "b": Y[0]}
    with bF.Graph() as graph:
        inputs = [bF.placeholder("float32", shape=[5], name=name) for name in feeds]
        y = product(*inputs, fault=fault) * X[1]
        gradients = bF.gradients(y.sum(), inputs)
    with pytest.warns(UserWarning, match="runs only on the simulator"), ipu.Session(graph, gradients) as session:
        found = session.run(feeds)
    assert [np.allclose(dx, numeric_gradient(y, x, feeds), atol=1e-3) for x, dx in zip(inputs, found)] == agree


def test_training_through_an_op_that_reads_a_weight_twice():
    def build(builder, op):
        w = builder.addInitializedInputTensor(X, "w")
        return op("Product", op("Product", w, w), fed(builder, "x", Y.shape))

    session, y = run(build, {"x": Y}, optimizer=popart.ConstSGD(0.01))
    np.testing.assert_allclose(y, X**6 * Y, rtol=1e-5)
    np.testing.assert_allclose(weight(session, "w"), X - 0.01 * 6 * X**5 * Y, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "attributes", "message"),
    [
        ("Call", {"what": "log"}, "has no getGradOps"),
        ("Product", {"fault": "shape"}, r"output 0 of its gradient op is float32\[1\], but input 0"),
        ("Call", {"what": "log", "modifies": 1}, "overwrites the variable 'w'"),
    ],
)
def test_what_cannot_be_trained_is_named(name, attributes, message):
    with pytest.raises(popart.popart_exception, match=message):
        run(
            lambda builder, op: op(name, *[builder.addInitializedInputTensor(X, "w")] * 2, **attributes),
            optimizer=popart.ConstSGD(1),
        )


def marked(what):
    def build(builder, op):
        minus_one = builder.aiOnnx.constant(np.array(-1, np.float32))
        return builder.aiOnnx.mul([op("Mark", fed(builder, "x", X.shape), what=what), minus_one])

    return build


@pytest.mark.parametrize(("what", "expected"), [("clip", -X.clip(-1, 1)), ("its input", -X)])
def test_a_pattern_changes_the_model(what, expected):
    np.testing.assert_array_equal(run(marked(what), {"x": X})[1], expected)


@pytest.mark.parametrize(
    ("what", "message"),
    [
        ("itself", "ReplaceMarks still matches after 100 rounds"),
        ("product", "ReplaceMarks, at the Mark .* does not have a new MatMul in a pattern"),
        ("nothing", "leaves Mul node .* which nothing computes"),
        ("accumulate", "tensor 'x' has no data"),
    ],
)
def test_a_pattern_that_cannot_be_followed_is_named(what, message):
    with pytest.raises(popart.popart_exception, match=message):
        run(marked(what), {"x": X})


def test_patterns_are_chosen_by_name_and_level():
    levels = [popart.Patterns(level) for level in (popart.PatternsLevel.Minimal, popart.PatternsLevel.All)]
    found = [
        [x.isPatternEnabled(name) for name in ("ReplaceMarks", "LimitGradients")] for x in (popart.Patterns(), *levels)
    ]
    assert found == [[True, False], [False, False], [True, True]]
    with pytest.raises(ipu.Error, match=r"no OpxCreator is registered for own\.Mark"):
        run(marked("clip"), {"x": X}, patterns=popart.Patterns().enablePattern("ReplaceMarks", False))


def linear(builder, op):
    return builder.aiOnnx.mul([builder.addInitializedInputTensor(X, "w"), fed(builder, "x", X.shape)])


ACCUMULATING = {"enableGradientAccumulation": True, "accumulationFactor": 2}


def test_a_pattern_limits_the_accumulated_gradient():
    patterns, feeds = popart.Patterns().enablePattern("LimitGradients", True), {"x": np.stack([X, 3 * Y])}
    session, _ = run(linear, feeds, optimizer=popart.ConstSGD(0.5), patterns=patterns, **ACCUMULATING)
    np.testing.assert_allclose(weight(session, "w"), X - 0.5 * (X + 3 * Y).clip(-3, 3), atol=1e-6)
    with pytest.raises(popart.popart_exception, match=r"LimitGradients.* changes the update of 'w'.*not simulated"):
        run(linear, optimizer=popart.Adam({}), patterns=patterns)


@pytest.mark.parametrize(
    ("n", "factor", "rule"),
    [
        (0, None, lambda kept, w: kept + w),
        (5, None, lambda kept, w: 0.75 * kept + 0.25 * w),
        (5, [9, 0.5], lambda kept, w: (kept + w) / 2),
        (7, None, lambda kept, w: np.maximum(0.75 * kept, abs(w))),
    ],
)
def test_a_pattern_keeps_an_average_of_a_weight_once_a_step(n, factor, rule):
    def build(builder, op):
        y = linear(builder, op)
        op("Mark", "w", *([fed(builder, "k", [1])] if factor else []), what="accumulate", n=n)
        return y

    feeds = {"x": np.stack([Y, Y]), **({"k": np.float32(factor)} if factor else {})}
    session, _ = run(build, feeds, optimizer=popart.ConstSGD(0.5), **ACCUMULATING)
    step(session, feeds)
    np.testing.assert_allclose(weight(session, "kept w"), rule(rule(X, X), X - Y), atol=1e-6)
    np.testing.assert_allclose(weight(session, "w"), X - 2 * Y, atol=1e-6)
