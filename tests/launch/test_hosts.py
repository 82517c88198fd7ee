"""run_ipu.sh --hosts, with Open MPI between two network namespaces."""

import json
import os
import signal
import subprocess
import time

import pytest

pytest.importorskip("mpi4py")

from click.testing import CliRunner

from ipu.cli import main
from support.detector_training import assert_same_run, last_json, train
from support.detr import write_photo, write_tiny_detr
from support.hosts import ADDRESSES, two_hosts
from support.pod import ROOT, environment, live_venv

pytestmark = pytest.mark.slow

# Once the second host has made the call, it says what it was sent and waits to be killed.
STALL = """
import os, time
from {module} import {owner} as owner
call = owner.{method}
def call_and_stall(*arguments):
    call(*arguments)
    if os.environ["OMPI_COMM_WORLD_RANK"] == "1" and {when}:
        os.write(1, b"stalled with %s\\n" % os.environb[b"POPLAR_RUNTIME_OPTIONS"])
        time.sleep(600)
owner.{method} = call_and_stall
"""


@pytest.fixture
def hosts(tmp_path):
    with two_hosts(tmp_path / "bin") as made:
        yield made


def start(hosts, folder, arguments, prelude=""):
    variables = environment(IPU_VENV=live_venv(folder / "venv", prelude), POPLAR_RUNTIME_OPTIONS='{"a": "b c"}')
    variables["PATH"] = f"{hosts.ssh.parent}{os.pathsep}{variables['PATH']}"
    variables["XDG_CACHE_HOME"] = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    command = [*hosts.on(0), ROOT / "run_ipu.sh", "--hosts", ",".join(ADDRESSES), *arguments]
    return subprocess.Popen(
        command, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(hosts, folder, arguments):
    job = start(hosts, folder, arguments)
    said, errors = job.communicate(timeout=300)
    assert job.returncode == 0, errors
    return said, errors


def kill_the_second_host(hosts, folder, arguments, **stall):
    job = start(hosts, folder, arguments, STALL.format(**stall))
    assert job.stdout.readline() == 'stalled with {"a": "b c"}\n', job.communicate(timeout=30)
    assert [list(hosts.ranks(index)) for index in (0, 1)] == [[0], [1]]
    os.kill(hosts.ranks(1)[1], signal.SIGKILL)
    deadline = time.monotonic() + 30
    errors = job.communicate(timeout=30)[1]
    assert job.returncode and "rank 1" in errors
    while hosts.processes(0) or hosts.processes(1):
        assert time.monotonic() < deadline, "the job left processes behind"
        time.sleep(0.05)


def files(folder):
    return {path.name: path.read_bytes() for path in [folder / "detections.json", *folder.glob("pictures/*")]}


def test_detection_goes_on_after_a_kill_to_the_result_of_one_process(hosts, tmp_path):
    for seed, (height, width) in enumerate([(48, 64), (48, 64), (64, 48), (48, 64), (48, 64)]):
        write_photo(tmp_path / "photos" / f"é {seed}.png", height, width, seed)
    options = ["--model", str(write_tiny_detr(tmp_path / "model")), "--size", "64", "--min-score", "0", "--out"]
    alone = CliRunner().invoke(main, ["detect", str(tmp_path / "photos"), *options, str(tmp_path / "alone")])
    assert alone.exit_code == 0, alone.output

    command = ["detect", "photos", *options, "found"]
    kill_the_second_host(hosts, tmp_path, command, module="ipu.jobs.journal", owner="Journal", method="add", when=True)
    kept = tmp_path / "found/pictures/é 1.png"
    written = kept.stat().st_mtime_ns
    assert not (tmp_path / "found/detections.json").exists()

    finish(hosts, tmp_path, [*command, "--resume"])
    assert files(tmp_path / "found") == files(tmp_path / "alone") and kept.stat().st_mtime_ns == written


def test_training_goes_on_after_a_kill_to_the_weights_of_an_unbroken_run(hosts, tmp_path):
    sections = {"data": {"shapes": [5, 3]}, "training": {"steps": 2, "batch": 2, "checkpoint_every": 1}}
    unbroken = last_json(train(tmp_path, "--replicas", 2, out="unbroken", **sections))
    command = ["train", "tiny.toml", "--json", "--out", "broken"]
    stall = {"module": "ipu.jobs.training.run", "owner": "Run", "method": "_log", "when": "arguments[0].step == 2"}
    kill_the_second_host(hosts, tmp_path, command, **stall)
    said, errors = finish(hosts, tmp_path, command)
    assert hosts.bytes_sent(1) > (tmp_path / "broken/model.safetensors").stat().st_size  # the gradients
    assert "Resuming broken after step 1" in errors
    assert json.loads(said) == {**unbroken, "model": "broken/model.safetensors"}
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
