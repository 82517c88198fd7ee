"""Under poprun every run of an engine waits for one on each other instance. The simulator holds jobs to that."""

import subprocess
import sys

import pytest

pytest.importorskip("mpi4py")

from ipu.launch.job import Job
from support import fake_sdk
from support.pod import environment

MODEL = """
import ipu, ipu.instances
from ipu import builder as bF
job = ipu.instances.current()
with bF.Graph() as graph:
    y = bF.placeholder("float32", [], "x") * bF.variable(1.0, "w")
"""


def on_two_ranks(folder, program, *python, **variables):
    (folder / "job.py").write_text(program)
    command = [*Job([], 2, 2, 1).mpirun({}), sys.executable, *python, "job.py"]
    return subprocess.run(command, cwd=folder, env=environment(**variables), capture_output=True, text=True, timeout=90)


def test_an_instance_with_more_steps_fails_with_the_reason(tmp_path):
    program = "list(ipu.Session(graph, y, device='sim').stream([{'x': 1}] * (2 - job.index)))"
    done = on_two_ranks(tmp_path, MODEL + program)
    assert done.returncode and "Instance 1 ended while instance 0 waited for it in an engine run" in done.stderr
    assert "on a pod this job would hang" in done.stderr


def test_a_script_may_work_alone_only_through_popdist(tmp_path):
    program = """
import popdist, popdist.popart, popdist.poptorch
popdist.init()
def validate():
    return ipu.Session(graph, y, device="sim").run({"x": 3})
index = popdist.getInstanceIndex()
assert popdist.execute_on_instances({1}, validate) == [None, 3][index]
open(f"alone {index} of {popdist.getNumInstances()}", "w").close()
job.barrier()
if index == 0:
    validate()
job.barrier()
"""
    done = on_two_ranks(tmp_path, MODEL + program, "-m", "ipu", "sim")
    assert sorted(path.name for path in tmp_path.glob("alone *")) == ["alone 0 of 2", "alone 1 of 2"], done.stderr
    assert done.returncode and "only_on" in done.stderr


def test_under_poprun_one_instance_compiles_and_one_may_validate_on_the_shared_device(tmp_path):
    program = """
def validate():
    assert job.replicas() == (1, 1, 0)
    with ipu.Session(graph, y + 10, device=device) as session:
        return session.run({"x": 2})

with ipu.runtime.Device("ipu") as device:
    training = ipu.Session(graph, y, loss=y, optimizer=bF.optimizers.SGD(0.25), device=device)
    training.run({"x": 1 + 2 * job.index})
    assert job.only_on(0, validate) == [12, None][job.index]
    training.run({"x": 1 + 2 * job.index})
    assert training.weights()["w"] == 1 - 2 * 0.25 * (1 + 3) / 2
"""
    done = on_two_ranks(
        tmp_path, fake_sdk.POPRUN + MODEL + "import ipu.runtime" + program, **fake_sdk.enabled(tmp_path)
    )
    assert done.returncode == 0, done.stderr
    compiled = (tmp_path / "compiled").read_text().split()
    assert len(compiled) == len(set(compiled)) == 2
    assert len(list(tmp_path.glob("finalised *"))) == 2, done.stderr


def test_programs_that_mpirun_only_starts_need_no_mpi4py(tmp_path):
    program = "list(ipu.Session(graph, y, device='sim').stream([{'x': 1}] * (2 - job.index)))"
    done = on_two_ranks(tmp_path, "import sys; sys.modules['mpi4py'] = None" + MODEL + program)
    assert done.returncode == 0, done.stderr
