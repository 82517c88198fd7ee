"""Two MPI ranks of two replicas each, against one IPU on the same global batch."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("mpi4py")

from ipu.builder.optimizers import EGDD, SGD, Adam
from ipu.launch.job import Job
from support.pod import environment
from support.training import assert_close, trained

OPTIMIZERS = [SGD(0.3, max_norm=0.2), Adam(0.05), EGDD(0.3, 0.9)]
PROGRAM = f"""
import sys
sys.path[:0] = {[str(Path(__file__).parent), str(Path(__file__).parents[1])]}
import numpy as np, ipu.instances
from ipu.builder.optimizers import Accumulator
from ipu.sim import popart
from support.training import INITIAL, batches, network, session
from test_two_instances import OPTIMIZERS

index = ipu.instances.current().index
INITIAL["w1"] += index  # the first instance's weights must win
for number, optimizer in enumerate(OPTIMIZERS):
    with session(Accumulator(optimizer, 5), staged=True, replicas=2) as training:
        results = list(training.stream(batches(42)[index::2]))  # two steps and a part of a third
        assert (len(results), training.step) == (21, 2)
        np.savez(f"{{number}}-{{index}}.npz", **training.weights())

graph, loss = network()
device = popart.DeviceManager().createCpuDevice()
raw = popart.TrainingSession(graph.builder.getModelProto(), popart.DataFlow(1, []), loss.name, popart.SGD({{}}), device)
raw.prepareDevice()
raw.broadcastWeights(1)
raw.weightsFromHost()
raw.weightsToHost()
found = np.empty((4, 4), np.float32)
raw.readWeights(popart.PyWeightsIO({{"w1": found}}))
assert np.allclose(found, INITIAL["w1"] + 1 - index, atol=1e-6)
"""


def test_two_instances_train_as_one(tmp_path):
    command = [*Job([], 2, 2, 1).mpirun({}), sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    for number, optimizer in enumerate(OPTIMIZERS):
        first, second = (dict(np.load(tmp_path / f"{number}-{index}.npz")) for index in range(2))
        assert_close(first, second, 0)
        assert_close(first, trained(optimizer, 2, rows=40))
