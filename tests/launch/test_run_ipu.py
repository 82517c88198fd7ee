import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipu.launch import poplar
from ipu.launch.job import slurm_hosts
from support.pod import ROOT, calls, environment, fake_sdk, fake_venv, recorder, run_ipu, script


@pytest.fixture
def log(tmp_path):
    return tmp_path / "calls"


@pytest.fixture
def venv(tmp_path, log):
    return fake_venv(tmp_path / "my venv", log)


@pytest.fixture
def sdk(tmp_path, log):
    return fake_sdk(tmp_path / "the sdk", log)


@pytest.fixture
def checkout(tmp_path):
    copy = tmp_path / "check out [1]"
    shutil.copytree(ROOT / "ipu" / "launch", copy / "ipu" / "launch")
    for file in [ROOT / "run_ipu.sh", ROOT / "setup.py", *ROOT.glob("ipu/*.py")]:
        shutil.copy(file, copy / file.relative_to(ROOT))
    return copy


def installs(log):
    return [call[5:] for call in calls(log) if "--editable" in call]


def dry_run(*arguments, **variables):
    done = run_ipu("--dry-run", *arguments, **variables)
    assert done.returncode == 0, done.stderr
    return shlex.split(done.stdout)


def test_no_arguments_runs_the_demo_where_the_user_is(venv, log, tmp_path):
    done = run_ipu(cwd=tmp_path, IPU_VENV=venv)
    assert done.stdout == f"{tmp_path}\n"
    assert calls(log)[-2:] == [
        ["python", "-m", "pip", "install", "--quiet", "--editable", ".[demo]"],
        ["ipu", "demo"],
    ]


def test_serve_installs_its_extra_and_keeps_its_options(venv, log):
    arguments = ["serve", "bundle", "--host", "localhost", "--replicas", "4"]
    run_ipu(*arguments, IPU_VENV=venv)
    install, command = calls(log)[-2:]
    assert (install[-1], command) == (".[serve]", ["ipu", *arguments])


@pytest.mark.parametrize("command", ["serve", "generate", "transcribe"])
def test_one_process_gets_its_partition_from_the_environment(venv, command):
    script(venv / "bin" / "ipu", 'echo "$IPUOF_VIPU_API_PARTITION_ID $IPUOF_VIPU_API_HOST $*"')
    arguments = ["--partition", "p 1", command, "model", "--vipu-server-host", "localhost"]
    assert run_ipu(*arguments, IPU_VENV=venv).stdout == f"p 1 localhost {command} model\n"
    assert dry_run(*arguments)[:2] == ["IPUOF_VIPU_API_PARTITION_ID=p 1", "IPUOF_VIPU_API_HOST=localhost"]
    assert "runs as one process" in run_ipu("--instances", 2, command, IPU_VENV=venv).stderr


def test_arguments_and_the_exit_status_pass_through(venv, log):
    arguments = ["detect", "é $(id) 'a\"", "", "--size", "*", "--", "--sdk"]
    assert run_ipu(*arguments, IPU_VENV=venv, IPU_STATUS=7).returncode == 7
    assert calls(log)[-1] == ["ipu", *arguments]
    run_ipu("test", "-k", "a or b", IPU_VENV=venv)
    assert calls(log)[-1] == ["python", "-m", "pytest", "-k", "a or b"]


def test_installs_only_when_something_changed(checkout, venv, log):
    def installed_for(*arguments, **variables):
        run_ipu(*arguments, root=checkout, IPU_VENV=venv, **variables)
        return [install[-1] for install in installs(log)]

    assert installed_for("demo") == [".[demo]"]
    assert installed_for("demo") == installed_for("doctor") == []
    assert installed_for("test") == [".[demo,test]"]
    (checkout / "setup.py").write_text("changed")
    assert installed_for("doctor", FAIL_PIP=1) == [".[demo,test]"]
    assert installed_for("doctor") == [".[demo,test]"]
    assert installed_for("doctor") == []


def test_an_sdk_adds_its_wheel_once(sdk, venv, log):
    for named, count in [("none", 1), (sdk, 1), ("none", 0), (sdk, 0)]:
        run_ipu("--sdk", named, IPU_VENV=venv)
        assert len(installs(log)) == count


def test_a_failed_install_runs_nothing(venv, log):
    done = run_ipu(IPU_VENV=venv, FAIL_PIP=1)
    assert done.returncode == 1 and "pip failed" in done.stderr
    assert "ipu" not in [call[0] for call in calls(log)]


def test_several_at_once_install_once(venv, log):
    with ThreadPoolExecutor() as pool:
        assert [done.returncode for done in pool.map(lambda _: run_ipu(IPU_VENV=venv), range(3))] == [0] * 3
    assert len(installs(log)) == 1


def test_an_environment_that_has_the_checkout_is_left_alone(checkout, tmp_path, log):
    folder = tmp_path / "theirs"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "ours.pth").write_text(str(checkout))
    (site / "pip.py").write_text("raise SystemExit('install' in __import__('sys').argv)")
    (info := site / "ipu_deploy-1.dist-info").mkdir()
    (info / "METADATA").write_text('Name: ipu-deploy\nRequires-Dist: absent; extra == "demo"\n')
    (info / "RECORD").write_text(f"{info.name}/RECORD,,\n")
    recorder(folder / "bin" / "ipu", log)
    before = sorted(folder.iterdir())
    assert run_ipu("doctor", root=checkout, IPU_VENV=folder).stderr == ""
    assert sorted(folder.iterdir()) == before
    assert "Installing" in run_ipu("demo", root=checkout, IPU_VENV=folder).stderr


def test_a_folder_of_other_files_is_not_made_an_environment(tmp_path):
    (tmp_path / "thesis.tex").touch()
    assert "holds files but no bin/python" in run_ipu(IPU_VENV=tmp_path).stderr
    assert os.listdir(tmp_path) == ["thesis.tex"]


def test_a_link_to_the_script_finds_the_checkout(checkout, tmp_path):
    (tmp_path / "run_ipu.sh").symlink_to(checkout / "run_ipu.sh")
    assert dry_run("doctor", root=tmp_path) == [str(checkout / ".venv/bin/ipu"), "doctor"]
    assert not (checkout / ".venv").exists()


def test_a_pod_gets_poprun_and_the_sdks_variables(sdk, venv, log):
    arguments = ["--sdk", sdk, "--hosts", "a, b", "--instances=4", "--partition", "p 1"]
    arguments += [
        "--launcher-arg=--update-partition=yes",
        "detect",
        "my photos",
        "--replicas=8",
        "--ipus",
        "2",
    ]
    variables = {"IPU_VENV": venv, "IPUOF_VIPU_API_HOST": "vipu", "HF_TOKEN": "secret", "POPLAR_RUNTIME_OPTIONS": "{}"}
    printed = dry_run(*arguments, **variables)
    assert calls(log) == []

    done = run_ipu(*arguments, **variables)
    assert done.stdout.startswith(f"1|{sdk}/popart-ubuntu_20_04-3.3.0/python:")
    *_, install, launched = calls(log)
    assert install[5:] == ["numpy<2", "--editable", ".[mpi]"]
    assert launched == printed
    forwarded = launched.pop(7)
    assert launched == [
        *("poprun", "--host=a,b", "--num-instances=4", "--num-replicas=8", "--ipus-per-replica=2"),
        *("--vipu-partition=p 1", "--vipu-server-host=vipu", "--update-partition=yes"),
        *(str(venv / "bin/ipu"), "detect", "my photos", "--replicas=8", "--ipus", "2"),
    ]
    assert forwarded.startswith("--mpi-local-args=-x ") and "TOKEN" not in forwarded
    assert {"POPLAR_SDK_ENABLED", "RDMAV_FORK_SAFE", "PYTHONPATH", "PATH", "POPLAR_RUNTIME_OPTIONS"} < set(
        forwarded.split()
    )


def test_the_environment_is_made_with_the_sdks_python(tmp_path, log):
    sdk = fake_sdk(tmp_path / "sdk", log, python=99)
    assert "works only with Python 3.99" in run_ipu("--sdk", sdk, IPU_VENV=tmp_path / "v").stderr
    recorder(tmp_path / "bin" / "python3.99", log)
    run_ipu("--sdk", sdk, IPU_VENV=tmp_path / "v", PATH=f"{tmp_path}/bin:{environment()['PATH']}")
    assert calls(log) == [["python3.99", "-m", "venv", "--without-pip", str(tmp_path / "v")]]
    (tmp_path / "v/lib/python3.11").mkdir(parents=True)
    assert "has python3.11, but the SDK" in run_ipu("--sdk", sdk, IPU_VENV=tmp_path / "v").stderr


def test_an_enabled_sdk_is_used_and_popart_added(sdk):
    enabled = {"POPLAR_SDK_ENABLED": str(next(sdk.glob("poplar-*"))), "PATH": os.environ["PATH"]}
    assert poplar.find(None, enabled) == poplar.find(str(sdk), enabled) == sdk
    assert "popart-" in poplar.enable(sdk, enabled)["PYTHONPATH"]


def test_an_sdk_without_the_top_script_is_enabled(sdk):
    (sdk / "enable").unlink()
    assert "popart-" in poplar.enable(poplar.find(str(sdk), {}), {"PATH": os.environ["PATH"]})["PYTHONPATH"]


def test_the_newest_sdk_is_found(tmp_path, log, monkeypatch):
    monkeypatch.setattr(poplar, "_USUAL_PLACES", [tmp_path])
    made = [fake_sdk(tmp_path / f"poplar_sdk-ubuntu_20_04-{v}+1", log) for v in ("3.4.0", "3.10.0", "2.6.0")]
    (tmp_path / "poplar_sdk-ubuntu_20_04-9.0.0.tar.gz").touch()
    assert poplar.find(None, {}) == made[1]


@pytest.mark.parametrize(
    ("arguments", "start"),
    [
        ("detect x", None),
        ("detect x --replicas 2 --ipus auto", None),
        ("--instances 2 detect --help", None),
        ("plan m.onnx --ipus 4", None),
        ("detect x --replicas 2 --ipus 4", "poprun --num-instances=1 --num-replicas=2 --ipus-per-replica=4"),
        ("--hosts a,b train c", "poprun --host=a,b --num-instances=2 --num-replicas=2"),
        ("--instances 2 detect x --device sim", "mpirun -n 2"),
        ("--instances 2 data asr-features x", "mpirun -n 2"),
        ("--sdk none --instances 2 detect x --ipus auto", "mpirun -n 2"),
    ],
)
def test_which_launcher(sdk, arguments, start):
    command = dry_run(*arguments.split(), IPU_SDK=sdk)
    assert " ".join(command).startswith(start) if start else command[0].endswith("bin/ipu")


def test_mpirun_spreads_instances_over_hosts():
    assert "a:2,b:2" in dry_run("--hosts", "a,b", "--instances", "4", "detect", "x")


def test_slurm_gives_the_hosts_and_the_instances(sdk):
    slurm = {"IPU_SDK": sdk, "SLURM_JOB_NODELIST": "pod-[09-10]", "SLURM_NTASKS": 4}
    assert dry_run("detect", "x", **slurm)[1:3] == ["--host=pod-09,pod-10", "--num-instances=4"]
    assert len(dry_run("--instances", "1", "detect", "x", **slurm)) == 3
    assert "without srun" in run_ipu("--dry-run", "detect", **slurm, SLURM_STEP_NUM_TASKS=4).stderr


@pytest.mark.parametrize(
    ("nodelist", "hosts"),
    [
        ("", ""),
        ("head,pod[08-10,12]", "head pod08 pod09 pod10 pod12"),
        ("r[1-2]n[9-10]-ib", "r1n9-ib r1n10-ib r2n9-ib r2n10-ib"),
    ],
)
def test_slurm_host_lists(nodelist, hosts):
    assert slurm_hosts(nodelist) == hosts.split()


@given(st.lists(st.tuples(st.integers(0, 120), st.integers(0, 3)), min_size=1, max_size=4))
def test_slurm_ranges_are_inclusive_and_keep_their_zeros(spans):
    nodelist = "n[" + ",".join(f"{first:03}-{first + more:03}" for first, more in spans) + "]"
    assert slurm_hosts(nodelist) == [f"n{first + i:03}" for first, more in spans for i in range(more + 1)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--instances 2 detect x --replicas 3", "3 replicas cannot be shared evenly by 2 instances"),
        ("--hosts a,b --instances 3 detect x", "3 instances cannot be shared evenly by 2 hosts"),
        ("--instances 2 detect x --replicas 6", "must be 1, 2, 4, 8, ..., not 3"),
        ("--instances 2 detect x --ipus 16 --replicas 16", "8 replicas x 16 IPUs is more than the 64"),
        ("--instances 2 detect x --ipus auto", "ipu plan"),
        ("--instances 0 detect x", "not a positive whole number"),
        ("--hosts a,,b detect x", "'' is not a host name"),
        ("--hosts=-x detect x", "not a host name"),
        ("--hosts a,a detect x", "named twice"),
        ("--instances 2 plan m.onnx", "runs as one process"),
        ("--sdk missing doctor", "missing is not a Poplar SDK"),
    ],
)
def test_what_cannot_work_is_refused_before_installing(sdk, venv, log, arguments, message):
    done = run_ipu(*arguments.split(), IPU_SDK=sdk, IPU_VENV=venv)
    assert done.returncode and message in done.stderr and "Traceback" not in done.stderr
    assert calls(log) == []


def test_a_shell_reads_the_dry_run_back_exactly(venv, log):
    arguments = ["detect", "it's $HOME; `id`\n é", "*"]
    printed = run_ipu("--dry-run", *arguments, IPU_VENV=venv).stdout
    subprocess.run(["bash", "-c", printed], check=True, capture_output=True)
    assert calls(log) == [["ipu", *arguments]]


def test_the_launchers_options_may_follow_the_command(venv, log):
    after = run_ipu("detect", "a", "--instances", 2, "--out", "o", "--dry-run", IPU_VENV=venv).stdout
    assert shlex.split(after) == dry_run("--instances", 2, "detect", "a", "--out", "o", IPU_VENV=venv)
    for words in (["sim", "x.py", "--dry-run"], ["detect", "--out", "o", "--", "--dry-run"]):
        run_ipu(*words, IPU_VENV=venv)
        assert calls(log)[-1] == ["ipu", *words]


def test_a_poptorch_script_gets_torch(venv, log, tmp_path):
    for module, project in (("popart", "."), ("poptorch", ".[torch]")):
        (tmp_path / "script.py").write_text(f"import os\nimport {module}\n")
        run_ipu("sim", tmp_path / "script.py", IPU_VENV=venv)
        assert calls(log)[-2][-1] == project


@pytest.mark.parametrize(
    ("command", "imports", "project", "wheel"),
    [
        ("sim a.py", "import torch", ".[torch]", False),
        ("sim a.py", "import os, poptorch", ".[torch]", True),
        ("compile a.py:model", "from poptorch import Block", ".[torch]", True),
        ("compile a.pt2", "", ".[torch]", False),
        ("compile a.onnx", "", ".", False),
    ],
)
def test_poptorchs_wheel_is_for_a_job_that_imports_it(sdk, venv, log, tmp_path, command, imports, project, wheel):
    (tmp_path / "a.py").write_text(imports)
    run_ipu("--sdk", sdk, *command.split(), cwd=tmp_path, IPU_VENV=venv)
    assert calls(log)[-2][5:] == ["numpy<2", *[str(next(sdk.glob("poptorch*")))] * wheel, "--editable", project]


def test_three_ipus_hold_four_as_in_a_session(sdk, venv):
    assert "--ipus-per-replica=4" in dry_run("--sdk", sdk, "--instances", 2, "detect", "x", "--ipus", 3, IPU_VENV=venv)


def test_a_dry_run_spells_out_control_characters(venv, log):
    name = "it's \x1b[2J\\é"
    printed = run_ipu("--dry-run", "detect", name, IPU_VENV=venv).stdout
    subprocess.run(["bash", "-c", printed], check=True, capture_output=True)
    assert "\x1b" not in printed and calls(log) == [["ipu", "detect", name]]


def test_sh_can_run_it():
    done = subprocess.run(["sh", ROOT / "run_ipu.sh", "--dry-run"], env=environment(), capture_output=True, text=True)
    assert done.stdout.endswith("ipu demo\n")
