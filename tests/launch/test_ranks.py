"""Two real ranks on this machine."""

import json
import subprocess
import sys

import pytest

pytest.importorskip("mpi4py")

from ipu.launch.job import Job
from support.pod import environment

PRELUDE = "import json, time, numpy as np, ipu.instances\njob = ipu.instances.current()\njob.barrier()\n"


def on_two_ranks(program, cwd):
    command = [*Job([], 2, 2, 1).mpirun({}), sys.executable, "-c", PRELUDE + program]
    return subprocess.run(command, cwd=cwd, env=environment(), capture_output=True, text=True, timeout=90)


def test_collectives(tmp_path):
    program = """
matrix = np.arange(6, dtype="int32").reshape(2, 3).T * (job.index + 1)
half = job.allreduce_sum(np.float16(1.5))
seen = [job.gather("é" * 300_000 * job.index), job.allgather({"i": job.index}), job.replicas(4)]
seen += [job.allreduce_sum(matrix).tolist(), float(half), half.dtype.name]
json.dump(seen, open(f"{job.index}.json", "w"))
"""
    done = on_two_ranks(program, tmp_path)
    assert done.returncode == 0, done.stderr
    for index, gathered in enumerate([["", "é" * 300_000], None]):
        expected = [
            gathered,
            [{"i": 0}, {"i": 1}],
            [4, 2, 2 * index],
            [[0, 9], [3, 12], [6, 15]],
            3,
            "float16",
        ]
        assert json.loads((tmp_path / f"{index}.json").read_text()) == expected


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("if job.index == 0: job.gather(1)", "Instance 1 ended while instance 0 waited for it in gather"),
        ("1 / 0 if job.index else time.sleep(600)", "ZeroDivisionError"),
        ("job.barrier() if job.index else job.gather(1)", "while instance"),
        ("job.allreduce_sum(np.zeros(job.index + 1))", "['float64[1]', 'float64[2]']"),
    ],
)
def test_a_rank_that_goes_wrong_ends_the_job(program, message, tmp_path):
    done = on_two_ranks(program, tmp_path)
    assert done.returncode and message in done.stderr
