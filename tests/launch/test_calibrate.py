"""`ipu doctor --calibrate`, on the simulator's PopART and a fake of the part of pva that Graphcore's tools use."""

import enum
import json
import sys
from pathlib import Path
from types import SimpleNamespace as Fake

import pytest
from click.testing import CliRunner

from ipu.cli import main
from ipu.runtime import calibration
from ipu.sim import popart as simulator

Type = enum.Enum("Type", "OnTileExecute DoExchange StreamCopyMid Sync")


def open_report(path):
    options = json.loads(Path(path).read_text())
    estimated = options.get("profiler.includeCycleEstimates") == "true"
    programs = [
        Fake(type=Type.StreamCopyMid, estimatedCyclesByTile=[10**6]),
        Fake(type=Type.Sync),
        Fake(type=Type.DoExchange, estimatedCyclesByTile=[100, 300, 0] * estimated),
        Fake(type=Type.OnTileExecute, computeset=Fake(estimatedCyclesByTile=[4000, 20, 0] * estimated)),
    ]
    sizes = [(30 * 1024, 1024), (20 * 1024, 20 * 1024), (1024, 25 * 1024)]
    tiles = [Fake(memory=Fake(alwaysLiveBytes=always, notAlwaysLiveBytes=other)) for always, other in sizes]
    return Fake(compilation=Fake(tiles=tiles, livenessProgramSteps=[Fake(program=program) for program in programs]))


@pytest.fixture
def sdk(monkeypatch):
    """Returns what the next compilations do: each entry is an error to raise, or "silent" to write no profile."""
    faults = []

    class InferenceSession(simulator.InferenceSession):
        def __init__(self, *, deviceInfo, userOptions, **arguments):
            super().__init__(deviceInfo=deviceInfo, userOptions=userOptions, **arguments)
            assert deviceInfo.type == simulator.DeviceType.OfflineIpu and not userOptions.enableEngineCaching
            self.given = userOptions.engineOptions

        def prepareDevice(self):
            fault = faults.pop(0) if faults else None
            if isinstance(fault, Exception):
                raise fault
            if not fault and self.given.get("autoReport.outputGraphProfile") == "true":
                folder = Path(self.given["autoReport.directory"], "inference")
                folder.mkdir()
                (folder / "profile.pop").write_text(json.dumps(self.given))

    monkeypatch.setenv("POPLAR_SDK_ENABLED", "sdk")
    monkeypatch.setenv("RDMAV_FORK_SAFE", "1")
    monkeypatch.setitem(sys.modules, "popart", Fake(**{**vars(simulator), "InferenceSession": InferenceSession}))
    monkeypatch.setitem(sys.modules, "pva", Fake(openReport=open_report, Program=Fake(Type=Type)))
    return faults


def calibrate(*arguments, status=0):
    result = CliRunner().invoke(main, ["doctor", "--calibrate", *arguments], env={"COLUMNS": "150"})
    assert result.exit_code == status, (result.output, result.exception)
    return result.output


def test_every_layer_has_poplars_figures_beside_ours(sdk):
    report = json.loads(calibrate("--json").splitlines()[-1])
    layers = {row["layer"]: row for row in report["layers"]}
    assert list(layers) == list(calibration.LAYERS) and "not run it on an SDK" in report["note"]
    assert {(row["poplar_cycles"], row["poplar_tile_bytes"], row["error"]) for row in layers.values()} == {
        (4300, 40 * 1024, "")
    }
    product = layers["product 512x1024x4096"]
    assert 1 < product["cycles"] / (512 * 1024 * 4096 / 1472 / 32) < 3  # 32 multiply-adds a cycle on each tile
    assert 2 * 1024 * 4096 / 1472 < product["tile_bytes"] < 638_976


def test_a_layer_that_fails_does_not_stop_the_others(sdk, monkeypatch):
    monkeypatch.setattr(calibration, "LAYERS", dict(list(calibration.LAYERS.items())[:3]))
    sdk += [RuntimeError("no popc"), "silent"]
    output = calibrate(status=1)
    assert "ReLU of 1 element: RuntimeError: no popc" in output and "GELU 512x4096: Poplar wrote no profile" in output
    ours, poplars, ratio = next(line for line in output.splitlines() if "1x2048x2048" in line).split()[2:5]
    assert (poplars, ratio) == ("4,300", f"{int(ours.replace(',', '')) / 4300:.2f}")
    assert "not run it on an SDK" in output


def test_it_says_what_is_missing(sdk, monkeypatch):
    assert "one at a time" in calibrate("--self-test", status=2)
    monkeypatch.setitem(sys.modules, "pva", None)
    assert "`pva` library" in calibrate(status=1)
    monkeypatch.delenv("POPLAR_SDK_ENABLED")
    assert "SDK is not enabled" in calibrate(status=1)
