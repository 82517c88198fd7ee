"""Conversion to float16 with data, and the blame that `verify` gives by the same search."""

import json
import re
import shlex

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import ipu
from ipu import builder as bF
from ipu.cli import main
from ipu.compiler.importer.rules import elementwise
from ipu.compiler.passes import trials
from ipu.runtime.verify import verify
from support.compiling import mlp, run
from support.graphs import normal
from support.onnx_models import parse

EYE = np.eye(4, dtype=np.float32)
X = np.float32([[0.3, -0.7, 1.1, 0.05]])
GROWING = """g (float[1,4] x) => (y) {
    a = MatMul(x, eye)  b = MatMul(a, up)  c = Relu(b)  d = MatMul(c, up)  e = Relu(d)  f = MatMul(e, down)
    y = MatMul(f, eye2) }"""
# `b` loses the digits, and nothing shows until `d` has taken the offset away again.
CANCELLING = """g (float[1,4] x) => (y) {
    a = MatMul(x, eye)  b = Add(a, offset)  c = Relu(b)  d = Sub(c, offset)  e = Tanh(d)  y = MatMul(e, eye2) }"""


def model(text):
    weights = {"eye": EYE, "eye2": EYE, "up": EYE * 100, "down": EYE / 1e4, "offset": np.float32(1500)}
    return parse(text, **{name: w for name, w in weights.items() if re.search(rf"\b{name}\b", text)})


def half(source, *fetches, **options):
    return ipu.compile(source, *fetches, precision="float16", **options)


def kept(bundle):
    return [name.partition("/")[0] for name in bundle.plan.float32]


@pytest.fixture
def command(tmp_path):
    def invoke(name, text, *arguments):
        onnx.save(model(text), tmp_path / "m.onnx")
        return CliRunner().invoke(main, [name, *map(str, (tmp_path / "m.onnx", "--precision=float16", *arguments))])

    np.savez(tmp_path / "small.npz", x=X)
    np.savez(tmp_path / "large.npz", x=X * 40)
    return invoke


def test_only_what_overflows_is_kept_and_every_sample_counts():
    assert kept(half(model(GROWING), calibration=[{"x": X}])) == []
    bundle = half(model(GROWING), calibration=({"x": X * scale} for scale in (1, 40, 1)))
    assert kept(bundle) == ["d", "e", "f"]
    np.testing.assert_allclose(run(bundle, {"x": X * 40}).y, np.maximum(X * 40, 0), rtol=5e-3)


def test_errors_keep_the_fewest_nodes_that_meet_the_tolerance():
    bundle = half(model(CANCELLING), calibration={"x": X})
    assert kept(bundle) == ["b", "c", "d"] and "beyond 0.02" in bundle.plan.float32["b/Add"]
    np.testing.assert_allclose(run(bundle, {"x": X}).y, np.tanh(X), atol=2e-3)
    assert kept(half(model(CANCELLING), calibration={"x": X}, tolerance=0.9)) == []


def test_a_cause_among_hundreds_of_nodes_takes_few_trials(monkeypatch):
    with bF.Graph() as graph:
        h = bF.placeholder("float32", [1, 4], "x")
        for index in range(150):
            h = -(h @ bF.variable(EYE))
            if index == 60:
                with bF.layer("cause"):
                    h = h + 1500 - 1500
    calls, halve = [], trials.halve
    monkeypatch.setattr(trials, "halve", lambda *arguments: calls.append(halve(*arguments)))
    assert kept(half(graph, h, calibration=[{"x": X}])) == ["cause", "cause"] and len(calls) < 10


def test_data_releases_guesses_but_not_what_other_data_would_need():
    with bF.Graph() as graph:
        h = bF.placeholder("float32", [1, 4], "x") @ bF.variable(EYE)
        y = bF.log(bF.softmax((bF.exp(h) * h) @ bF.variable(EYE)))
    assert len(half(graph, y).plan.float32) == 5
    bundle = half(graph, y, calibration=[{"x": X}])
    assert kept(bundle) == ["Softmax", "Log"]
    assert run(bundle, {"x": [[3, 0, 0, 0]]})[0, 1] == pytest.approx(-3 * np.exp(3), rel=5e-3)


def test_a_tolerance_that_leaves_no_float16_is_a_warning():
    graph, y, reference = mlp()
    with pytest.warns(UserWarning, match="only with 5 of the 5 layers in float32") as caught:
        bundle = half(graph, y, calibration=[{"x": normal(2, 8)}], tolerance=1e-6)
    assert caught[0].filename == __file__
    np.testing.assert_allclose(run(bundle, {"x": normal(2, 8)}), reference(normal(2, 8)), atol=1e-5)


@pytest.mark.parametrize("nested", ["cond", "loop"])
def test_an_overflow_that_the_outputs_hide_is_found_in_a_nested_graph(nested):
    with bF.Graph() as graph:
        x, w = bF.placeholder("float32", [1, 4], "x"), bF.variable(EYE * 20, "w")

        def step(h):
            return bF.tanh((h + x) @ bF.variable(EYE * 20) @ w)

        if nested == "cond":
            y = bF.cond(x.sum() > 0, lambda: step(x), lambda: x)
        else:
            y = bF.while_loop(lambda h: h.sum() < 1e9, step, x, max_iterations=3)
    for scale, dtype in [(1, np.float16), (400, np.float32)]:
        bundle = half(graph, y, calibration=[{"x": X * scale}])
        assert bundle.subgraph().model.variables["w"].dtype == dtype


def test_each_entry_point_takes_the_samples_that_have_its_inputs():
    with bF.Graph() as graph:
        x, z = (bF.placeholder("float32", [1, 4], name) for name in "xz")
        count = bF.variable(np.float32([0]), "count")
        graph.add_subgraph("default", x @ bF.variable(EYE) @ bF.variable(EYE * 99), feeds={"batch": {"x": x}})
        graph.add_subgraph("other", z @ bF.variable(EYE) @ bF.variable(EYE * 99))
        graph.add_subgraph("tick", bF.assign(count, count + 1))
    bundle = half(graph, calibration=[{"batch": {"x": X}}, {z: X * 2000}])
    assert [len(each.plan.float32) for each in bundle.subgraphs.values()] == [0, 1, 2]
    assert len(bundle.subgraph(["other", "tick"]).plan.float32) == 3
    with pytest.warns(UserWarning, match="subgraph 'other'.* converted without data"):
        half(graph, calibration=[{"x": X}])


def test_both_runs_of_a_random_model_draw_the_same_numbers():
    model = parse("g (float[1,4] x) => (y) { n = RandomNormalLike(x)  y = Add(x, n) }")
    assert not any("calibration" in reason for reason in half(model, calibration=[{"x": X}]).plan.float32.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "calibration is empty"),
        ({"calibration": "in.npz"}, "calibration is a str"),
        ({"calibration": [X]}, "sample 0 is a ndarray"),
        ({"calibration": [{"x": X}, {}]}, r"sample 1 has nothing for 'x' \(float32\[1, 4\]\)"),
        ({"calibration": [{"input": X}]}, "no input 'input'. It takes 'x'"),
        ({"calibration": [{"x": X[0]}]}, r"shape \[4\], but the model is compiled for \[1, 4\]"),
        ({"calibration": [{"x": [["a"] * 4]}]}, "where numbers are needed"),
        ({"calibration": [{"x": X * np.nan}]}, "'x' holds NaN"),
        ({"calibration": [{"x": X * np.inf}]}, "'y' holds NaN in float32 already"),
        ({"calibration": [{"x": X}], "precision": "float32"}, 'with precision="float16"'),
        ({"calibration": [{"x": X}], "tolerance": float("nan")}, "must be a number"),
        ({"tolerance": 0.1}, "give calibration data too"),
    ],
)
def test_calibration_that_does_not_suit_is_refused(options, message):
    with pytest.raises(ipu.Error, match=message):
        ipu.compile(model(GROWING), **{"precision": "float16", **options})


def test_a_model_that_cannot_run_is_refused():
    with bF.Graph() as graph:
        ids = bF.placeholder("int32", [1], "ids")
        absent, present = bF.variable(shape=[4, 4], name="w")[ids], bF.variable(EYE)[ids]
    with pytest.raises(ipu.Error, match=r"'w' \(float32\[4, 4\]\) has a shape but no values"):
        half(graph, absent, calibration=[{"ids": [0]}])
    with pytest.raises(ipu.Error, match="cannot run on the calibration data.*index 7"):
        half(graph, present, calibration=[{"ids": [7]}])


def test_the_plan_lists_the_nodes_wherever_it_goes(command, tmp_path):
    data = ["--calibrate", tmp_path / "small.npz", "--calibrate", tmp_path / "large.npz"]
    for name in ("plan", "check"):
        assert re.search(
            "3 because on the calibration data.*\n +d/MatMul, e/Relu", command(name, GROWING, *data).output
        )
    printed = command("compile", GROWING, *data, "-o", tmp_path / "b", "--json").stdout
    listed = json.loads(printed.splitlines()[0])["plan"]["float32"]  # an older click adds stderr
    reasons = {each["node"]: each["reason"] for each in listed}
    loaded = ipu.load(tmp_path / "b")
    assert list(reasons) == ["d/MatMul", "e/Relu", "f/MatMul"]
    assert loaded.plan.float32 == ipu.compile(loaded, ipus=2).plan.float32 == reasons
    np.savez(tmp_path / "bad.npz", y=X)
    assert "bad.npz: the model has no input 'y'" in command("plan", GROWING, "--calibrate", tmp_path / "bad.npz").output


@pytest.mark.parametrize(("text", "data", "cause"), [(CANCELLING, "small.npz", "b"), (GROWING, "large.npz", "d")])
def test_verify_blames_the_cause_and_its_advice_mends_the_model(command, tmp_path, recwarn, text, data, cause):
    arguments = ["--input", tmp_path / data, "--device", "sim"]
    report = json.loads(command("verify", text, *arguments, "--json").stdout)
    assert report["first"]["node"] == report["keep_float32"][0] == cause
    advice = shlex.split(re.search("Try (.*)", command("verify", text, *arguments).output)[1])
    assert command("verify", text, *arguments, *advice).exit_code == 0
    assert command("verify", text, *arguments, "--calibrate", tmp_path / data).exit_code == 0
    assert not recwarn.list


def test_verify_passes_over_an_error_that_reaches_no_output():
    text = """g (float[1,4] x) => (y) { a = MatMul(x, eye)
        far = Add(a, offset)  back = Sub(far, offset)  little = Div(back, offset)
        b = Sub(a, offset)  c = Add(b, offset)  y = Add(c, little) }"""
    result = verify(model(text), {"x": X}, device="sim", precision="float16")
    assert (result.first.tensor, result.first.op, result.keep_float32) == ("b", "Sub", ["b"])


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_verify_blames_a_slightly_wrong_import_and_not_what_magnifies_it(monkeypatch, precision):
    error = {"float32": 5e-4, "float16": 1e-2}[precision]
    monkeypatch.setitem(elementwise._UNARY, "Sigmoid", lambda x: bF.sigmoid(x) * (1 + error))
    text = "g (float[1,4] x) => (y) { a = MatMul(x, eye)  b = Sigmoid(a)  c = Sub(b, middle)  y = Relu(c) }"
    result = verify(parse(text, eye=EYE, middle=np.float32(0.7)), {"x": X}, device="sim", precision=precision)
    assert (result.first.node, result.keep_float32) == ("b", [])
