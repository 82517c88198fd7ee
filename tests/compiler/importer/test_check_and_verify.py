import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import ipu
from ipu.cli import main
from ipu.compiler.check import check
from ipu.compiler.importer.rules import elementwise
from ipu.engine import probe
from ipu.runtime.verify import verify
from support.onnx_models import one_node, parse

RNG = np.random.default_rng(0)
WEIGHTS = {"table": RNG.standard_normal((50, 8), np.float32), "w": RNG.standard_normal((8, 8), np.float32)}
GOOD = """g (int64[N,4] ids, float[N,4,1] x) => (y) {
    rows = Gather(table, ids)  h = Mul(rows, x)  a = MatMul(h, w)  b = Sigmoid(a)  y = MatMul(b, w) }"""
BAD = """g (float[2,2] x, int64[1] n) => (a, b, c, d) {
    a = Det(x)  e = Exp(x)  b = Det(e)  c = Reshape(a, n)  at = NonZero(x)  d = Neg(at) }"""


@pytest.fixture
def command(tmp_path):
    def run(name, model, *arguments):
        onnx.save(model, tmp_path / "m.onnx")
        result = CliRunner().invoke(
            main, [name, str(tmp_path / "m.onnx"), *map(str, arguments)], catch_exceptions=False
        )
        return result.exit_code, result.output

    return run


def test_check_groups_every_problem_with_its_nodes_and_a_remedy(command):
    status, text = command("check", parse(BAD), "--json")
    report = json.loads(text)
    assert (status, report["ok"], report["unchecked_nodes"]) == (1, False, 1)
    found = [(problem["subject"], problem["places"]) for problem in report["problems"]]
    assert found == [("Det", ["a", "b"]), ("Reshape", ["c"]), ("NonZero", ["at"])]
    status, text = command("check", parse(BAD))
    assert status == 1 and "Det at 'a', 'b'" in text and "3 problems" in text
    for problem, advice in zip(report["problems"], ["as a custom op", "Make it a constant", "with Where"]):
        assert advice in problem["remedy"] and problem["remedy"] in text


def test_check_finds_unsupported_ops_even_behind_an_open_shape():
    found = check(parse("g (float[N,2] x) => (y) { h = Relu(x) y = NonZero(h) }"))
    assert [problem.subject for problem in found.problems] == ["Input", "NonZero"]


def test_check_of_a_good_model(command):
    status, text = command("check", parse(GOOD, **WEIGHTS), "--shape", "ids=2,4")
    assert status == 0 and "no problems" in text and "int32[2, 4]" in text and "float32[2, 4, 8]" in text


def test_check_reports_a_model_that_does_not_fit():
    model = parse("g (float[1] x) => (y) { wide = Expand(x, shape) e = Exp(wide) y = ReduceSum(e) }", shape=[2**30])
    (problem,) = check(model).problems
    assert problem.subject == "Plan" and "MiB" in problem.reason


def test_check_warns_of_a_large_stream_and_of_padded_nms():
    found = check(parse("g (float[1] x) => (y) { y = Expand(x, shape) }", shape=[1024, 36864]))
    assert found.ok and "'y" in found.warnings[0] and "150,994,944 bytes" in found.warnings[0]
    feeds = {"boxes": np.zeros((1, 5, 4), np.float32), "scores": np.zeros((1, 2, 5), np.float32)}
    assert "rows of -1 to the fixed shape [6, 3]" in check(one_node("NonMaxSuppression", feeds, [[3]])).warnings[0]


@pytest.mark.parametrize("options", [[], ["--ipus", 2], ["--precision", "float16"]])
def test_verify_passes_a_good_model_on_random_input(command, options):
    status, text = command("verify", parse(GOOD, **WEIGHTS), "--shape", "ids=2,4", "--device", "sim", *options)
    assert status == 0 and "Every output matches" in text


@pytest.mark.parametrize("traced_bytes", [2**29, 1])
def test_verify_names_the_first_tensor_that_a_faulty_rule_spoils(monkeypatch, traced_bytes):
    monkeypatch.setitem(elementwise._UNARY, "Sigmoid", ipu.builder.tanh)
    monkeypatch.setattr(probe, "PORTION_BYTES", traced_bytes)
    result = verify(parse(GOOD, **WEIGHTS), shapes={"ids": (2, 4)}, device="sim", ipus=2)
    assert not result.ok and result.outputs[0].error > 0.1
    assert (result.first.tensor, result.first.op, result.first.overflow) == ("b", "Sigmoid", None)


def test_verify_names_an_overflow_that_the_outputs_hide_and_its_remedy_works(command, tmp_path):
    x = np.full((2, 8), 60000, np.float32)
    np.savez(tmp_path / "in.npz", x=x)
    largest = np.abs(x @ WEIGHTS["w"]).max()
    arguments = ["--input", tmp_path / "in.npz", "--precision", "float16", "--device", "sim"]
    model = parse("g (float[N,8] x) => (y) { h = MatMul(x, w) y = Tanh(h) }", **WEIGHTS)
    status, text = command("verify", model, *arguments, "--json")
    report = json.loads(text)
    assert (status, report["first"]["tensor"]) == (1, "h") and report["outputs"][0]["error"] < 1e-3
    assert abs(report["first"]["overflow"]) == pytest.approx(largest)
    text = command("verify", model, *arguments)[1]
    assert "first tensor to overflow float16 is 'h', from the MatMul node" in text and "--keep-float32 'h'" in text
    assert command("verify", model, *arguments, "--keep-float32", "h")[0] == 0


def test_verify_finds_integers_that_outgrow_32_bits():
    model = parse("g (int64[2] x) => (y) { square = Mul(x, x) y = Div(square, x) }")
    assert verify(model, {"x": [3, 2**20]}, device="sim").first.tensor == "square"


def test_verify_leaves_out_the_padding_of_nms():
    boxes = np.float32([[[0, 0, 9, 9], [0, 0, 9, 8], [20, 20, 30, 30]]])
    feeds = {"boxes": boxes, "scores": np.float32([[[2, 3, 1]]])}
    assert verify(one_node("NonMaxSuppression", feeds, [[3], np.float32([0.5])]), feeds, device="sim").ok


def test_verify_of_a_model_with_poparts_own_ops_says_what_it_compared():
    text = "g (float[2,8] x) => (y) { h = MatMul(x, w) y = ai.graphcore.Swish(h) }"
    model = parse(text, 11, ["ai.graphcore"], **WEIGHTS)
    result = verify(model, device="sim", precision="float16")
    assert result.ok and result.outputs[0].error > 0 and "simulator" in result.reference


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"id": np.zeros((2, 4), int)}, "the model's inputs are 'ids'"),
        ({"ids": np.full((2, 4), 0.5)}, "holds 0.5, which does not fit"),
        ({"ids": np.full((2, 4), 50)}, "cannot run the original on this input"),
    ],
)
def test_verify_refuses_input_that_does_not_suit(feeds, message):
    with pytest.raises(ipu.Error, match=message):
        verify(parse(GOOD, **WEIGHTS), feeds, device="sim")


@pytest.mark.slow
def test_a_users_own_op_passes_through(command):
    text = "g (float[3,4] x) => (y) { h = Relu(x) y = com.example.BoxArea<offset=1.0>(h) }"
    folder = Path(__file__).parents[3] / "examples/custom_op"
    status, report = command("check", parse(text, domains=["com.example"]), "--ops", folder, "--json")
    assert (status, json.loads(report)["outputs"]) == (0, {"y": {"dtype": "float32", "shape": [3]}})


def test_verify_of_float16_clips_and_pads_whose_constants_popart_needs_in_float32():
    text = "g (float[2,8] x) => (y) { a = MatMul(x, w) b = Clip(a, low, high) c = Pad(b, pads, high) y = MatMul(c, w) }"
    constants = {"low": np.float32(0), "high": np.float32(6), "pads": [1, 0, 0, 0]}
    result = verify(parse(text, **WEIGHTS, **constants), device="sim", precision="float16")
    assert result.ok and result.outputs[0].error > 0


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_the_onnx_that_popart_gets_has_the_outputs_names(precision):
    model = parse("g (float[2,8] x) => (h, y) { h = MatMul(x, w)  y = Softmax(h) }", w=WEIGHTS["w"])
    assert [value.name for value in ipu.compile(model, ipus=2, precision=precision).onnx.graph.output] == ["h", "y"]


def test_a_model_that_does_not_fit_has_its_tensors_in_the_reason():
    (problem,) = check(parse("g (float[99999,9999] x) => (y) { y = Exp(x) }")).problems
    assert "x: float32[99999, 9999]" in problem.reason and problem.remedy.startswith("Try")


def test_an_empty_batch_is_no_crash(command):
    assert command("check", parse("g (float[N,8] x) => (y) { y = Exp(x) }"), "--shape", "x=0,8")[0] == 0
