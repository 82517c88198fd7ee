import subprocess
import sys

import pytest

DOUBLE = """
import numpy as np
import popart


def double(values):
    builder = popart.Builder()
    x = builder.addInputTensor("FLOAT", [len(values)])
    y = builder.aiOnnx.add([x, x])
    device = popart.DeviceManager().acquireAvailableDevice(1)
    session = popart.InferenceSession(builder.getModelProto(), popart.DataFlow(1, [y]), device)
    session.prepareDevice()
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO({x: np.array(values, np.float32)}, anchors))
    return anchors[y].tolist()
"""


@pytest.fixture
def python(tmp_path):
    (tmp_path / "my scripts").mkdir()
    (tmp_path / "my scripts" / "double.py").write_text(DOUBLE)

    def run(*args, **files):
        for name, text in files.items():
            (tmp_path / "my scripts" / f"{name}.py").write_text(text)
        return subprocess.run([sys.executable, "-m", *args], cwd=tmp_path, capture_output=True, text=True)

    return run


def test_a_script_gets_its_arguments_its_folder_and_its_exit_status(python):
    script = "import sys, double\nprint(__name__, sys.argv[1:], double.double([1, 2]))\nsys.exit(3)"
    done = python("ipu", "sim", "my scripts/main.py", "--help", "-m", "--", "a b", main=script)
    assert (done.returncode, done.stdout) == (3, "__main__ ['--help', '-m', '--', 'a b'] [2.0, 4.0]\n")


def test_a_module_and_its_child_processes_get_the_simulator(python):
    script = "import subprocess, sys\nsubprocess.run([sys.executable, '-c', 'import popart; print(popart.__name__)'])"
    assert python("ipu", "sim", "-m", "my scripts.main", main=script).stdout == "ipu.sim.popart\n"


def test_a_lacking_api_names_itself_and_the_import_order_is_warned_of(python):
    done = python("ipu", "sim", "my scripts/main.py", main="import onnx\nimport popart\npopart.NumericsReport")
    assert done.returncode == 1
    assert 'main.py", line 3' in done.stderr and "popart.NumericsReport is not in the simulator" in done.stderr
    assert "cannot be imported after onnx" in done.stderr


@pytest.mark.parametrize("first", ["ipu", "popart"])
def test_an_enabled_sdk_is_passed_over(python, tmp_path, monkeypatch, first):
    (tmp_path / "sdk").mkdir()
    (tmp_path / "sdk" / "popart.py").write_text("InferenceSession = None")
    monkeypatch.setenv("POPLAR_SDK_ENABLED", str(tmp_path / "sdk"))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "sdk"))
    done = python("ipu", "sim", "my scripts/main.py", main=f"import {first}, double\nprint(double.double([1]))")
    assert done.stdout == "[2.0]\n", done.stderr


def test_a_missing_script(python):
    done = python("ipu", "sim", "absent.py")
    assert done.returncode == 2 and "'absent.py' does not exist" in done.stderr


def test_the_pytest_option_serves_conftest_and_tests(python):
    test = "from double import double\ndef test(): assert double([4]) == [8]"
    done = python("pytest", "--ipu-sim", "-p", "no:hypothesispytest", conftest="import popart", test_it=test)
    assert done.returncode == 0 and "popart and poptorch are simulated" in done.stdout, done.stdout


def test_without_the_option_the_plugin_does_nothing(python):
    test = (
        "import importlib.util, sys\n"
        "def test():\n"
        "    assert 'ipu.sim.pytest_plugin' in sys.modules\n"
        "    assert not {'numpy', 'onnx', 'click'} & set(sys.modules) and not importlib.util.find_spec('popart')"
    )
    done = python("pytest", "-p", "no:hypothesispytest", test_it=test)
    assert done.returncode == 0, done.stdout
