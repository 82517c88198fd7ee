"""Several processes, and the loaders that feed them."""

import json
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

from ipu import Error, instances
from ipu.launch.job import Job
from ipu.sim import poptorch
from ipu.sim.popdist.popart import getDevice
from support.pod import environment

SCRIPT = """
import json, torch, poptorch, popdist, popdist.poptorch

class Line(torch.nn.Linear):
    def forward(self, x):
        return poptorch.identity_loss(super().forward(x), "mean")

popdist.init()
options, model = popdist.poptorch.Options(), Line(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
training = poptorch.trainingModel(model, options, poptorch.optim.SGD(model.parameters(), lr=1))
for rows in poptorch.DataLoader(options, torch.tensor([[1.0], [2], [3], [10]]), batch_size=2):
    training(rows)
json.dump(model.weight.item(), open(f"{popdist.getInstanceIndex()}.json", "w"))
"""


def test_two_processes_average_their_gradients(tmp_path):
    pytest.importorskip("mpi4py")
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [*Job([], 2, 2, 1).mpirun({}), sys.executable, "-m", "ipu", "sim", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr
    assert [json.loads((tmp_path / f"{index}.json").read_text()) for index in range(2)] == [-4, -4]


def test_popdist_gives_an_instance_a_device_of_its_own_with_room_for_its_replicas(monkeypatch):
    for name, value in {"TOTAL_REPLICAS": 4, "LOCAL_REPLICAS": 2, "IPUS_PER_REPLICA": 4}.items():
        monkeypatch.setenv(f"POPDIST_NUM_{name}", str(value))
    devices = []
    for index in range(2):
        monkeypatch.setattr(instances, "current", lambda index=index: instances.Instances(index, 2))
        devices.append(getDevice(4))
    assert [device.numIpus for device in devices] == [8, 8] and devices[0].id != devices[1].id
    with pytest.raises(Error, match="2 IPUs per replica, but poprun was given 4"):
        getDevice(2)


def test_processes_share_a_shuffled_data_set_without_overlap():
    seen = []
    for index in range(3):
        options = poptorch.Options().randomSeed(1)
        options.Distributed.configureProcessId(index, 3)
        seen += torch.cat(list(poptorch.DataLoader(options, range(20), 4, shuffle=True, drop_last=False))).tolist()
    assert sorted(seen) == list(range(20)) != seen


def test_the_asynchronous_accessor_rebatches():
    loader = poptorch.DataLoader(poptorch.Options(), range(7), 2, drop_last=False)
    batches = poptorch.AsynchronousDataAccessor(loader, rebatched_size=3)
    assert [batch.tolist() for batch in batches] == [[0, 1, 2], [3, 4, 5], [6]]


def test_a_samplers_batches_are_collated_one_by_one():
    def padded(rows):
        return torch.tensor([*rows, -1, -1][:2])

    options = poptorch.Options().deviceIterations(2)
    loader = poptorch.DataLoader(options, range(5), batch_sampler=[[0], [1, 2], [3]], collate_fn=padded)
    assert [batch.tolist() for batch in loader] == [[0, -1, 1, 2]] and len(loader) == 1
