"""Factories, exported programs and constants, in Python and on the command line."""

import pytest

torch = pytest.importorskip("torch", minversion="2.6")

import json
import zipfile

import numpy as np
from click.testing import CliRunner
from torch import nn

import ipu
from ipu.cli import main
from ipu.runtime.verify import verify
from support.torch_modules import normal

SCRIPT = """
import torch
from neighbour import WIDTH

def plain():
    return torch.nn.Linear(WIDTH, 2)

def with_example():
    return torch.nn.Embedding(9, WIDTH), torch.tensor([[1, 8, 3]])

class Branching(torch.nn.Module):
    def forward(self, x, rate=8000):
        return x * 2 if rate == 16000 or x.sum() > 0 else x

def broken():
    return 1 / 0
"""


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").write_text("WIDTH = 4")
    return lambda line: CliRunner().invoke(main, line.split())


@pytest.mark.parametrize("command", ["check", "verify", "plan"])
@pytest.mark.parametrize("model", ["net.py:plain --shape input=3,4", "net.py:with_example --shape input=2,5"])
def test_commands_take_a_factory(cli, command, model):
    done = cli(f"{command} {model}")
    assert done.exit_code == 0, done.output


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("net.py", "needs a name after it"),
        ("net.py:nothing", "has no 'nothing'"),
        ("net.py:broken", "failed at line 16: ZeroDivisionError"),
        ("net.py:plain", "needs example inputs"),
        ("net.py:with_example --shape x=1", "no input 'x'. Its inputs are 'input'"),
        ("gone.py:make", "'gone.py' does not exist"),
    ],
)
def test_a_bad_factory(cli, model, message):
    done = cli(f"check {model}")
    assert done.exit_code and message in done.output


def test_a_failed_check_leaves_no_bundle(cli, tmp_path):
    done = cli("compile net.py:Branching --shape x=4 -o bundle")
    assert done.exit_code == 1 and "net.py:13" in done.output and not (tmp_path / "bundle").exists()
    assert json.loads(cli("check net.py:Branching --shape x=4 --json").stdout)["problems"][0]["subject"] == "Python"
    assert cli("compile net.py:Branching --shape x=4 -o bundle --no-check").exit_code == 0
    assert cli("compile net.py:Branching --shape x=4 -o bundle --constant rate=16000").exit_code == 0


class Rated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 2)])

    def forward(self, x, rate):
        return self.layers[1](self.layers[0](x)) if rate == 16000 else x.reshape(7, -1)


@pytest.mark.parametrize("example", [lambda x: x, lambda x: (x, 8000), lambda x: {"x": x, "rate": torch.tensor(0)}])
def test_a_constant_picks_the_branch_and_is_not_fed(example, route):
    module, x = Rated(), normal(3, 4)
    with ipu.Session(ipu.compile(module, example(x * 0), constants={"rate": 16000}), device="sim") as session:
        np.testing.assert_allclose(session.run({"x": x}).output, module(x, 16000).detach(), atol=1e-6)


def test_an_unknown_constant_is_refused():
    with pytest.raises(ipu.Error, match=r"constants do not fit Rated.forward\(x, rate\).*'speed'"):
        ipu.compile(Rated(), (normal(3, 4), 16000), constants={"speed": 1})


class Scaled(Rated):
    def forward(self, x, scale):
        return super().forward(x, 16000) * scale


@pytest.fixture
def program(tmp_path):
    module, sizes = Scaled(), {"x": {0: torch.export.Dim.DYNAMIC}, "scale": None}
    exported = torch.export.export(module, (normal(3, 4),), {"scale": torch.ones(2)}, dynamic_shapes=sizes)
    torch.export.save(exported, tmp_path / "net.pt2")
    return module, tmp_path / "net.pt2"


def test_a_saved_program_keeps_its_names_and_takes_other_shapes(program, cli):
    (module, path), x, scale = program, normal(5, 4), normal(2)
    bundle = ipu.compile(
        path, shapes={"x": (5, 4)}, layers_per_ipu=[1, 1], precision="float16", keep_float32=["layers"]
    )
    with ipu.Session(bundle, device="sim") as session:
        np.testing.assert_allclose(session.run({"x": x, "scale": scale}).output, module(x, scale).detach(), atol=1e-5)
        assert set(session.weights()) == set(module.state_dict())
    assert cli("check net.pt2").exit_code == cli("verify net.pt2 --precision float16").exit_code == 0


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_saved_program_runs_no_pickle(program, tmp_path):
    torch.save(Marker(tmp_path / "ran"), tmp_path / "inputs.pt")
    with zipfile.ZipFile(program[1]) as given, zipfile.ZipFile(tmp_path / "other.pt2", "w") as other:
        for name in given.namelist():
            other.writestr(name, (tmp_path / "inputs.pt").read_bytes() if "sample_inputs" in name else given.read(name))
    with pytest.raises(ipu.Error, match="other.pt2 cannot be loaded.*could run code"):
        ipu.compile(tmp_path / "other.pt2")
    assert not (tmp_path / "ran").exists()


def test_a_cut_program_is_refused(program):
    program[1].write_bytes(program[1].read_bytes()[:500])
    with pytest.raises(ipu.Error, match="net.pt2 is not a whole .pt2 file"):
        ipu.compile(program[1])


def test_verify_blames_a_modules_layer_for_an_overflow():
    module = nn.Sequential(nn.Linear(2, 2, bias=False), nn.ReLU(), nn.Linear(2, 2, bias=False))
    module[0].weight.data, module[2].weight.data = torch.eye(2) * 30, torch.eye(2) / 30
    x = torch.tensor([[4000.0, 1]])
    assert verify(module, x, device="sim").ok and verify(module.bfloat16(), {"input": x.numpy()}, device="sim").ok
    result = verify(module.float(), x, precision="float16", device="sim")
    assert result.first.node.startswith("model/model.0/")
    assert verify(module, x, precision="float16", keep_float32=result.keep_float32, device="sim").ok


@pytest.mark.parametrize("pattern", ["layers.1", "model.layers.1", "model/layers.1", "/model/layers.1/Gemm", "*.1"])
def test_a_layer_is_named_by_its_path_or_as_the_tracing_exporter_names_it(pattern):
    plan = ipu.compile(Rated(), (normal(3, 4), 16000), precision="float16", keep_float32=[pattern]).plan
    assert {name.split("/")[1] for name in plan.float32} == {"layers.1"}
