import json
import os
import sys
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from ipu import custom_ops
from ipu.cli import main
from ipu.launch import poplar
from ipu.runtime import selftest
from ipu.sim import popart as simulator
from support.pod import fake_sdk, script


def doctor(*arguments):
    result = CliRunner().invoke(main, ["doctor", "--json", *arguments], catch_exceptions=False)
    report = json.loads(result.stdout.splitlines()[-1])
    assert result.exit_code == (0 if report["ok"] else 1)
    assert all(check["remedy"] for check in report["checks"] if check["status"] != "ok")
    return {check["check"]: check for check in report["checks"]}


def problems(checks):
    return {name: check["detail"] for name, check in checks.items() if check["status"] == "problem"}


@pytest.fixture
def pod(tmp_path, monkeypatch):
    """An enabled SDK whose PopART is the simulator, with two IPUs. Returns that module."""
    sdk = fake_sdk(tmp_path / "sdk", tmp_path / "calls")
    script(next(sdk.glob("poplar-*")) / "bin" / "popc", "echo POPLAR version 3.3.0")
    enabled = poplar.enable(sdk, os.environ)
    for name in ("POPLAR_SDK_ENABLED", "PATH", "RDMAV_FORK_SAFE"):
        monkeypatch.setenv(name, enabled[name])

    class DeviceManager(simulator.DeviceManager):
        def enumerateDevices(self):
            return [SimpleNamespace(ipuVersion="ipu2", tilesPerIPU=1472)] * 2

    popart = SimpleNamespace(**{**vars(simulator), "DeviceManager": DeviceManager})
    monkeypatch.setitem(sys.modules, "popart", popart)
    monkeypatch.setattr(
        custom_ops, "build", lambda folder=None, sdk=False, build=custom_ops.build: build(folder, sdk=False)
    )
    return popart


def test_the_simulator_passes_the_self_test():
    checks = doctor("--self-test")
    assert problems(checks) == {} and checks["SDK"]["status"] == "note"
    assert [checks[name]["detail"] for name in selftest.CASES] == ["right on sim"] * 5


def test_the_table_is_followed_by_the_remedies(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    result = CliRunner().invoke(main, ["doctor"])
    assert result.exit_code == 1 and "no-such-compiler was not found" in result.output
    assert "C++ compiler: Custom ops such as NMS need one" in result.output


def test_a_broken_machine_is_reported_in_full(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("IPU_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert set(problems(doctor())) == {"cache", "C++ compiler", "onnxruntime"}


def test_asking_for_ipus_without_an_sdk():
    assert "SDK is not enabled" in doctor("--self-test", "--device", "ipu")["self-test"]["remedy"]


def test_a_pod(pod):
    checks = doctor("--self-test")
    assert checks["SDK"]["detail"] == "POPLAR version 3.3.0"
    assert checks["devices"]["detail"] == "2 IPUs, ipu2, 1472 tiles each"
    assert [checks[name]["detail"] for name in selftest.CASES] == ["right on ipu"] * 5


def test_a_pod_with_no_partition_and_another_python(pod, tmp_path):
    pod.DeviceManager.enumerateDevices = lambda self: []
    next(tmp_path.glob("sdk/poptorch*")).rename(tmp_path / "sdk/poptorch-3-cp36-cp36m-linux.whl")
    found = problems(doctor())
    assert found["devices"] == "no IPU is visible" and "built for 3.6" in found["Python"]
    assert "devices" not in problems(doctor("--device", "sim"))


def test_the_other_popart_is_named(pod):
    del pod.InferenceSession
    assert "unrelated project" in doctor()["PopART"]["remedy"]


def test_wrong_numbers_from_the_device_are_caught(pod, monkeypatch):
    """Scores have no entry in the table of right answers, so only the simulator can show that they are off."""

    class Faulty(simulator.InferenceSession):
        def initAnchorArrays(self):
            self.handed_out = super().initAnchorArrays()
            return self.handed_out

        def run(self, stepio):
            super().run(stepio)
            for array in self.handed_out.values():
                array += array.dtype.kind == "f"

    pod.InferenceSession = Faulty
    found = problems(doctor("--self-test"))
    assert "where the simulator's is 1.0" in found["NMS corner cases, float32"]
    assert "where the right answer is" in found["a pipeline over 2 IPUs"]


def test_a_case_that_cannot_run_does_not_stop_the_rest(pod):
    free = simulator.DeviceManager().tryAcquireAvailableDevice
    pod.DeviceManager.tryAcquireAvailableDevice = lambda self, ipus: free(ipus) if ipus == 1 else None
    checks = doctor("--self-test")
    assert [checks[name]["status"] for name in selftest.CASES] == ["ok"] * 3 + ["problem"] * 2
    assert "No device of 2 IPUs is free" in checks["2 replicas"]["remedy"]
