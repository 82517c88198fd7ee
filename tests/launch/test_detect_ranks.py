"""run_ipu.sh detect on two real ranks."""

import os
import signal
import subprocess

import pytest

pytest.importorskip("mpi4py")

from click.testing import CliRunner

from ipu.cli import main
from support.detr import write_photo, write_tiny_detr
from support.pod import ROOT, environment, live_venv, run_ipu

# Each instance records its first photograph, prints its rank and process id, and stalls.
STALL = """
import os, time
from ipu.jobs.journal import Journal
add = Journal.add
def add_and_stall(self, instance, *entry):
    add(self, instance, *entry)
    os.write(1, b"%d %d\\n" % (instance, os.getpid()))
    time.sleep(600)
Journal.add = add_and_stall
"""


@pytest.fixture(scope="module")
def detect(tmp_path_factory):
    """The command, up to its output folder."""
    folder = tmp_path_factory.mktemp("a job")
    for seed in range(7):
        write_photo(folder / "photos" / f"é {seed}.png", seed=seed)
    model = write_tiny_detr(folder / "model")
    return ["detect", str(folder / "photos"), "--model", str(model), "--size", "64", "--min-score", "0", "--out"]


@pytest.fixture(scope="module")
def alone(detect, tmp_path_factory):
    """What one process prints, and its detections."""
    out = tmp_path_factory.mktemp("alone")
    result = CliRunner().invoke(main, [*detect, str(out)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output, (out / "detections.json").read_bytes()


def pictures(out):
    return {path.name: path.stat().st_mtime_ns for path in (out / "pictures").glob("*.png")}


def test_two_ranks_give_the_single_process_result(detect, alone, tmp_path):
    venv = live_venv(tmp_path / "venv")
    done = run_ipu("--instances", 2, *detect, tmp_path / "out", "--ipus", 2, "--replicas", 4, IPU_VENV=venv)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "out" / "detections.json").read_bytes() == alone[1]
    assert "é 6.png" in done.stdout and done.stdout in alone[0]


def test_a_killed_rank_is_named_and_resuming_does_the_rest(detect, alone, tmp_path):
    out = tmp_path / "out"
    command = [ROOT / "run_ipu.sh", "--instances", "2", *detect, out]
    variables = environment(IPU_VENV=live_venv(tmp_path / "venv", STALL))
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            announced = (line.split() for line in job.stdout if line[0].isdigit())
            processes = dict([next(announced), next(announced)])
            os.kill(int(processes["1"]), signal.SIGKILL)
            said = job.communicate(timeout=60)[0]
        finally:
            job.terminate()
    assert job.returncode and "rank 1" in said
    finished = pictures(out)
    assert sorted(finished) == ["é 0.png", "é 1.png"] and not (out / "detections.json").exists()

    done = run_ipu("--instances", 2, *detect, out, "--resume", IPU_VENV=live_venv(tmp_path / "venv"))
    assert done.returncode == 0, done.stderr
    assert len(pictures(out)) == 7 and finished.items() < pictures(out).items()
    assert (out / "detections.json").read_bytes() == alone[1]
