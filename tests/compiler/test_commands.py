from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import ipu
from ipu import builder as bF
from ipu.cli import main
from ipu.cli.run import Batches
from ipu.ir.dtypes import Info
from support.commands import json_in
from support.graphs import normal

WEIGHT = normal(8, 8)


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs `ipu` in a folder with model.onnx, which has two layers and an open batch size."""
    monkeypatch.chdir(tmp_path)
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["" : 17]>
        model (float[N, 8] x, int64[N] bias) => (float[N, 8] file) {
            a = MatMul(x, w)  b = Relu(a)  c = MatMul(b, w)
            axes = Constant<value_ints = [1]>()  d = Cast<to = 1>(bias)  e = Unsqueeze(d, axes)  file = Add(c, e)
        }"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    model.graph.node[0].name, model.graph.node[2].name = "/layers.0/MatMul", "/layers.1/MatMul"
    onnx.save(model, "model.onnx")

    def invoke(line, status=0):
        result = CliRunner().invoke(
            main, line.format("model.onnx --shape x=4,8 --shape bias=4").split(), catch_exceptions=False
        )
        assert result.exit_code == status, result.output
        return result.output

    return invoke


def test_plan_as_a_table_json_and_a_picture(cli):
    assert "Estimate for 1 Bow IPU: fits" in cli("plan {}")
    plan = json_in(cli("plan {} --ipus 2 --chip GC200 --json --picture plan.png"))
    assert plan["chip"] == "GC200" and plan["fits"] and [stage["ipu"] for stage in plan["stages"]] == [0, 1]
    assert all(each["bytes"] == sum(each["memory"].values()) for each in plan["ipus"])
    assert len(Image.open("plan.png").getcolors(2**16)) > 10
    assert "must end with" in cli("plan {} --picture plan.doc", 1)


def test_layers_are_found_in_an_exported_model(cli):
    assert json_in(cli("plan {} --layers-per-ipu 1,1 --json"))["stages"][1]["first"].startswith("layers.1/")
    assert "3 of 2 layers" in cli("plan {} --layers-per-ipu 1,2", 1)


@pytest.mark.parametrize("option", ["--shape x", "--shape x=4,-8", "--shape x=5,8", "--layers-per-ipu a", "--ipus 0"])
def test_a_bad_option_is_a_usage_error(cli, option):
    assert option.split()[0] in cli(f"plan {{}} {option}", 2)


def test_a_model_that_does_not_fit_shows_the_nearest_plan_and_writes_nothing(cli, tmp_path):
    huge = "model.onnx --shape x=40000000x8 --shape bias=[40000000] --ipus 2"
    output = cli(f"plan {huge}", 1)
    assert "DOES NOT FIT" in output and "Warning: 'x'" in output and "smaller micro-batch" in output
    assert "does not fit 2 IPUs" in cli(f"compile {huge} -o bundle", 1) and not (tmp_path / "bundle").exists()


@pytest.mark.parametrize(("rows", "options"), [(0, ""), (1, ""), (4, "--ipus 1"), (11, "--replicas 2")])
def test_compile_then_run_any_number_of_rows(cli, rows, options):
    cli("compile {} -o bundle --ipus 2")
    x, bias = normal(rows, 8), np.arange(rows)
    np.savez("in.npz", x=x.astype(np.float64), bias=bias)
    cli(f"run bundle --input in.npz --output out.npz --device sim {options}")
    expected = np.maximum(x @ WEIGHT, 0) @ WEIGHT + bias[:, None]
    assert np.load("out.npz")["file"].shape == (rows, 8)
    np.testing.assert_allclose(np.load("out.npz")["file"], expected, atol=1e-4)


def test_a_bundle_can_be_planned_and_compiled_again(cli):
    cli("compile {} -o bundle --ipus 2")
    assert len(json_in(cli("plan bundle --json"))["stages"]) == 2
    cli("compile bundle -o half --ipus 1 --precision float16")
    assert (ipu.load("half").precision, len(ipu.load("half").plan.stages)) == ("float16", 1)


def test_inputs_are_never_overwritten(cli):
    cli("compile {} -o bundle")
    np.savez("in.npz", x=normal(4, 8), bias=np.arange(4))
    for line in ("compile {} -o .", "compile bundle -o bundle", "run bundle --input in.npz --output in.npz"):
        assert "would be overwritten" in cli(line, 1)


def test_offline_needs_the_sdk(cli, monkeypatch, tmp_path):
    monkeypatch.delenv("POPLAR_SDK_ENABLED", raising=False)
    assert "SDK is not enabled" in cli("compile {} -o bundle --offline", 1) and not (tmp_path / "bundle").exists()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"X": normal(4, 8), "bias": np.arange(4)}, "needs 'x' (float32[4, 8]); in.npz has 'X', 'bias'"),
        ({"x": normal(4, 7), "bias": np.arange(4)}, "must be [rows, 8]"),
        ({"x": normal(6, 8), "bias": np.arange(4)}, "'x' has 6 rows"),
        ({"x": normal(4, 8), "bias": np.full(4, 2**40)}, "does not fit int32"),
        ({"x": np.array([None]), "bias": np.arange(4)}, "cannot be read as arrays of numbers"),
        ({"x": np.full((4, 8), "a"), "bias": np.arange(4)}, "numbers are needed"),
    ],
)
def test_bad_arrays_are_refused(cli, tmp_path, arrays, message):
    cli("compile {} -o bundle")
    np.savez("in.npz", **arrays)
    assert message in cli("run bundle --input in.npz --output out.npz --device sim", 1)
    assert not (tmp_path / "out.npz").exists()


def test_files_of_the_wrong_kind_are_refused(cli):
    cli("compile {} -o bundle")
    assert "not an .npz" in cli("run bundle --input model.onnx --output out.npz", 1)
    assert "is not a bundle: it is a file" in cli("run model.onnx --output out.npz", 1)


def test_nested_names_a_shared_input_and_an_output_without_rows(cli):
    with bF.Graph() as graph:
        x, scale = bF.placeholder("float32", [2, 3]), bF.placeholder("float32", [])
        fetches = {"out": {"scaled": x * scale}, "nothing": bF.group(), "total": x.sum()}
        graph.add_subgraph("scale", fetches, {"a": {"x": x}, "by": scale})
    ipu.compile(graph).save("bundle")
    np.savez("in.npz", **{"a.x": np.ones((4, 3)), "by": 5})
    cli("run bundle --input in.npz --output out.npz --device sim")
    assert {key: y.tolist() for key, y in np.load("out.npz").items()} == {"out.scaled": [[5] * 3] * 4, "total": [6, 6]}
    np.savez("in.npz", **{"a.x": np.ones((3, 3)), "by": 5})
    assert "Give a multiple of 2 rows" in cli("run bundle --input in.npz --output out.npz --device sim", 1)


@given(st.integers(0, 9), st.integers(1, 4), st.booleans())
def test_cutting_and_joining_change_nothing(count, size, stacked):
    array = normal(count, size, 3) if stacked else normal(count, 3)
    infos = {"x": Info((size, 3), array.dtype)}
    batches = Batches({"x": array}, infos)
    assert all(batch["x"].shape == (size, 3) for batch in batches)
    assert np.array_equal(batches.join(batches, infos)["x"], array)


def test_offline_compiles_for_the_chip_and_the_replicas_and_replaces_only_its_own_engine(cli, monkeypatch):
    def export(subgraph, path, replicas, ipu_version):
        path.write_text(f"{replicas} of {ipu_version}")

    monkeypatch.setattr(ipu.sdk, "import_popart", lambda: None)
    monkeypatch.setattr("ipu.runtime.executable.export_offline", export)
    engine = Path("bundle/model.popef")
    for options, content in (("", "1 of ipu2"), (" --chip c600 --replicas 2", "2 of ipu21")):
        cli("compile {} -o bundle --offline" + options)
        assert engine.read_text() == content
    cli("compile {} -o bundle")
    assert not engine.exists()
    engine.write_text("mine")
    cli("compile {} -o bundle --offline", 1)
    assert engine.read_text() == "mine"
