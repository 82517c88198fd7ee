"""Session with an SDK enabled, against a `popart` that records its calls and refuses to load after onnx."""

import json
import os
import subprocess
import sys

import pytest

FAKE_POPART = """
import sys
if "onnx" in sys.modules:  # as in popart: python/popart/__init__.py.in
    raise ImportError("onnx was imported first")
calls = []

class Recorded:
    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        def call(*args, **kwargs):
            calls.append([name, *(a for a in args if isinstance(a, (int, dict)))])
            if name == "compileAndExport":
                return open(args[0], "w").close()
            if name == "tryAcquireAvailableDevice" and args[0] > 8:
                return None
            return getattr(self.target, name)(*args, **kwargs)
        return call

def DeviceManager():
    return Recorded(__getattr__("DeviceManager")())

def InferenceSession(**arguments):
    given = arguments["userOptions"]
    calls.append(["InferenceSession", given.enableEngineCaching, given.enablePipelining, given.replicatedGraphCount])
    return Recorded(__getattr__("InferenceSession")(**arguments))

def __getattr__(name):
    from ipu.sim import popart
    return getattr(popart, name)
"""
FAKE_POPDIST = """
def checkNumIpusPerReplica(count): return count == 1
def getNumIpusPerReplica(): return 1
def getDeviceId(count): return started and 37
def isBackendInitialized(): return bool(started)
def init(): started.append(True)
started = []
"""
PROGRAM = """
import json, sys
import ipu
from ipu import builder as bF
with bF.Graph() as graph:
    y = bF.placeholder("float32", [1], name="x")
    for stage in range({stages}):
        with bF.stage(stage):
            y = y + 1
try:
    {action}
except ipu.Error as error:
    sys.exit(str(error))
print(json.dumps(sys.modules["popart"].calls))
"""


@pytest.fixture
def with_sdk(tmp_path):
    def run(options="", stages=1, popart=FAKE_POPART, prelude="", action=None, **variables):
        (tmp_path / "popart.py").write_text(popart)
        (tmp_path / "popdist.py").write_text(FAKE_POPDIST)
        action = action or f"assert ipu.Session(graph, y, {options}).run({{'x': [1]}}) == {stages + 1}"
        environment = {**os.environ, "POPLAR_SDK_ENABLED": str(tmp_path), "PYTHONPATH": str(tmp_path), **variables}
        environment["POPART_CACHE_DIR"] = str(tmp_path / "engines")
        command = [sys.executable, "-c", prelude + PROGRAM.format(stages=stages, action=action)]
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        return done.stderr if done.returncode else json.loads(done.stdout)

    return run


def test_auto_takes_hardware_and_calls_popart_in_its_order(with_sdk):
    assert with_sdk("replicas=2", stages=3) == [
        ["tryAcquireAvailableDevice", 8],
        ["InferenceSession", True, True, 2],
        ["prepareDevice"],
        ["loadEngineAndConnectStreams"],
        ["weightsFromHost"],
        ["initAnchorArrays"],
        ["run"],
    ]


def test_other_weights_do_not_find_the_cached_program(with_sdk):
    recording = FAKE_POPART.replace("given.enableEngineCaching", "given.cachePath")
    action = "[ipu.Session(g, t) for w in (1, 2, 1) for g in [graph.copy()] for t in [bF.Tensor(y.name, g) * w]]"
    calls = with_sdk(popart=recording, action=action)
    first, second, third = (call[1] for call in calls if call[0] == "InferenceSession")
    assert first == third != second


def test_the_ipu_model_gets_every_tile(with_sdk):
    assert with_sdk("device='ipu-model'")[0] == ["createIpuModelDevice", {"numIPUs": 1, "tilesPerIPU": 1472}]


def test_under_poprun_the_device_comes_from_popdist(with_sdk):
    assert with_sdk(POPDIST_NUM_TOTAL_REPLICAS="2")[0] == ["acquireDeviceById", 37]
    assert "takes 2 IPUs a replica" in with_sdk(stages=2, POPDIST_NUM_TOTAL_REPLICAS="2")


@pytest.mark.parametrize(
    ("chip", "target", "gateway"),
    [("bow", "", "true"), ("c600", "", "false"), ("bow", '{"gatewayMode": false}', "false")],
)
def test_offline_compiling_attaches_to_nothing(with_sdk, tmp_path, chip, target, gateway):
    calls = with_sdk(
        stages=2,
        prelude="from ipu.runtime.executable import compile_offline",
        action=f"compile_offline(ipu.compile(graph, y, chip={chip!r}), 'm.popef')",
        POPLAR_TARGET_OPTIONS=target,
    )
    assert [call[0] for call in calls] == ["createOfflineIPUDevice", "InferenceSession", "compileAndExport"]
    assert calls[0][1] == {"numIPUs": 2, "ipuVersion": "ipu2", "gatewayMode": gateway}
    assert (tmp_path / "m.popef").exists()


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        ({"options": "replicas=16"}, "No device of 16 IPUs is free"),
        ({"prelude": "import onnx"}, "before onnx"),
        ({"popart": "version = 1"}, "unrelated project"),
        ({"popart": "raise RuntimeError('built for 3.8')"}, "Use the Python that the SDK was built for"),
    ],
)
def test_auto_never_falls_back_to_the_simulator(with_sdk, setup, message):
    assert message in with_sdk(**setup)
