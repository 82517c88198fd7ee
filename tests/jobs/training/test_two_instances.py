import json
import subprocess
import sys

import pytest

pytest.importorskip("mpi4py")

from ipu.launch.job import Job
from support.detector_training import assert_same_run, last_json, train
from support.pod import environment


@pytest.mark.slow
def test_two_instances_of_two_ipus_give_the_weights_and_ap_of_one_ipu(tmp_path):
    expected = last_json(train(tmp_path, out="alone", training={"batch": 12, "micro_batch": 2}))
    command = [*Job([], 2, 2, 2).mpirun({}), sys.executable, "-m", "ipu", "train", "tiny.toml", "--ipus", "2", "--json"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert 0 < json.loads(done.stdout)["ar100"] == pytest.approx(expected["ar100"])
    assert_same_run(tmp_path / "runs/tiny", tmp_path / "alone", atol=1e-5)
