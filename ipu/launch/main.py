"""run_ipu.sh's command line."""

from __future__ import annotations

import argparse
import os
import re
import shlex
import shutil
import sys
from pathlib import Path
from typing import Mapping

from ipu.errors import Error
from ipu.launch import poplar
from ipu.launch.environment import Environment
from ipu.launch.job import Job, slurm_hosts
from ipu.terminal import printable

ROOT = Path(__file__).resolve().parents[2]

# Commands whose instances share the work. Any other would do all of it once in each.
_ON_DEVICE = ("detect", "demo", "train")
_SHARING = (*_ON_DEVICE, "data asr-features")
_ALONE_ON_DEVICE = ("serve", "generate", "transcribe")  # one process drives all their replicas
_IMPORTING = ("check", "plan", "compile", "verify")
_EXTRAS = {"demo": "demo", "test": "test", "serve": "serve", "transcribe": "audio", "data asr-features": "audio"}
_VIPU = {
    "partition": "IPUOF_VIPU_API_PARTITION_ID",
    "allocation": "VIPU_ALLOCATION_ID",
    "server-host": "IPUOF_VIPU_API_HOST",
    "server-port": "IPUOF_VIPU_API_PORT",
}
_MISSING = {
    "mpirun": "Several instances need Open MPI. On Debian or Ubuntu: apt install openmpi-bin libopenmpi-dev.",
    "poprun": "It comes with the Poplar SDK: check that the SDK is fully unpacked.",
}


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parse(arguments: list[str], environ: Mapping[str, str]) -> argparse.Namespace:
    own = _own_options(environ)
    parser = argparse.ArgumentParser(
        prog="run_ipu.sh",
        usage="%(prog)s [OPTIONS] [COMMAND [ARGS...]]",
        description="Install ipu-deploy in .venv (or $IPU_VENV) if needed, and run `ipu COMMAND ARGS`.",
        epilog="The counts of replicas and of IPUs per replica are the command's own --replicas and --ipus.",
        allow_abbrev=False,
        parents=[own],
    )
    add = parser.add_argument
    add("--version", action="store_true", help="print ipu-deploy's version")
    add(
        "command",
        metavar="COMMAND",
        nargs=argparse.REMAINDER,
        help="demo (the default), test (runs pytest), help (lists the rest), or any command of `ipu`",
    )
    options, unknown = parser.parse_known_args(arguments)
    if unknown:
        parser.error(f"unknown option {printable(unknown[0])}. A command's options follow its name: demo --out DIR")
    if options.command and options.command[0] not in ("sim", "test"):  # what follows those is another program's
        options, options.command = own.parse_known_args(options.command, options)
    return options


def _own_options(environ: Mapping[str, str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="run_ipu.sh", usage=argparse.SUPPRESS, add_help=False, allow_abbrev=False)
    add = parser.add_argument
    add("--sdk", metavar="DIR", default=environ.get("IPU_SDK"), help="the Poplar SDK's folder, or `none`")
    add("--hosts", metavar="A,B", help="the hosts to run on (default: Slurm's, or this one)")
    add(
        "--instances",
        metavar="N",
        type=_count,
        help="processes in all (default: Slurm's tasks, or one a host)",
    )
    for name, variable in _VIPU.items():
        flags = [f"--vipu-{name}", *(["--partition"] if name == "partition" else [])]
        add(*flags, metavar=name.split("-")[-1].upper(), help=f"which IPUs to use (default: ${variable})")
    add("--launcher-arg", metavar="ARG", action="append", default=[], help="passed to poprun or mpirun")
    add("--dry-run", action="store_true", help="print the command; install and run nothing")
    return parser


def _name(command: list[str]) -> str:
    return " ".join(command[:2]) if command[0] == "data" else command[0]


def _command_options(command: list[str]) -> argparse.Namespace:
    """The options of the `ipu` command that the launcher has to know too."""
    parser = argparse.ArgumentParser(prog="run_ipu.sh", usage=argparse.SUPPRESS, add_help=False, allow_abbrev=False)
    parser.add_argument("--replicas", type=_count, default=1)
    parser.add_argument("--ipus", type=lambda text: None if text == "auto" else _count(text), default=1)
    parser.add_argument("--device", default="auto")
    parser.add_argument("-h", "--help", action="store_true")
    return parser.parse_known_args(command)[0]


def _placement(options: argparse.Namespace, environ: Mapping[str, str]) -> tuple[list[str], int]:
    """The hosts and the number of instances. Slurm's count only when nothing was asked for."""
    if options.hosts is not None:
        hosts = [host.strip() for host in options.hosts.split(",")]
        return hosts, options.instances or len(hosts)
    if int(environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        raise Error("run_ipu.sh starts the instances itself. Call it once from the batch script, without srun.")
    hosts = slurm_hosts(environ.get("SLURM_JOB_NODELIST", ""))
    instances = options.instances or int(environ.get("SLURM_NTASKS", 0)) or len(hosts) or 1
    return hosts[:instances] if len(hosts) > 1 and instances > 1 else [], instances


def _vipu(options: argparse.Namespace) -> dict[str, str | None]:
    return {name: getattr(options, f"vipu_{name.replace('-', '_')}") for name in _VIPU}


def _launcher(options: argparse.Namespace, has_sdk: bool, environ: Mapping[str, str]) -> tuple[list[str], int]:
    """The words that go before `ipu`, none if it runs by itself, and the number of instances."""
    vipu, command = _vipu(options), _name(options.command)
    asked = options.hosts is not None or (options.instances or 1) > 1
    asked = asked or (any(vipu.values()) and command not in _ALONE_ON_DEVICE)
    if command not in _SHARING:
        if asked:
            raise Error(
                f"`{command}` runs as one process. --hosts and --instances are for {', '.join(_SHARING)}, and "
                f"--vipu-* also for {', '.join(_ALONE_ON_DEVICE)}."
            )
        return [], 1
    own = _command_options(options.command)
    hosts, instances = _placement(options, environ)
    on_ipus = has_sdk and command in _ON_DEVICE and own.device in ("auto", "ipu")
    replicated = on_ipus and own.replicas > 1 and own.ipus is not None
    if own.help or not (hosts or instances > 1 or replicated or (on_ipus and asked)):
        return [], 1
    job = Job(hosts, instances, instances if own.replicas == 1 else own.replicas, own.ipus)
    vipu = {name: value or environ.get(_VIPU[name]) for name, value in vipu.items()}
    return (job.poprun(vipu, environ) if on_ipus else job.mpirun(environ)) + options.launcher_arg, instances


def _extras(command: list[str], instances: int) -> set[str]:
    extras = {extra for name, extra in _EXTRAS.items() if name == _name(command)}
    if instances > 1:
        extras.add("mpi")
    exported = command[0] in _IMPORTING and any(word.lower().endswith(".pt2") for word in command[1:])
    if exported or _imports(command, "(pop)?torch") or (command[0] in _IMPORTING and _scripts(command)):
        extras.add("torch")
    return extras


def _scripts(command: list[str]) -> list[Path]:
    """The user's Python that the command runs: a script, or the file of a FILE.py:FACTORY."""
    factories = (re.fullmatch(r"(.*\.py)(:\w*)?", word) for word in command[1:] if command[0] in _IMPORTING)
    words = command[1:2] if command[0] == "sim" else [found[1] for found in factories if found]
    return [Path(word) for word in words if os.path.isfile(word)]


def _imports(command: list[str], module: str) -> bool:
    pattern = rf"^\s*(from |import ([\w. ]+, *)*){module}\b".encode()
    return any(re.search(pattern, script.read_bytes(), re.M) for script in _scripts(command))


def _quoted(word: str) -> str:
    """For a shell. Control characters are spelt out, so that the terminal does not obey them."""
    if printable(word) == word:
        return shlex.quote(word)
    spelt = re.sub(r"[^ -~]|['\\]", lambda found: "".join(f"\\{byte:03o}" for byte in os.fsencode(found[0])), word)
    return f"$'{spelt}'"


def launch(arguments: list[str], environ: Mapping[str, str]) -> None:
    """Refuse what cannot work, then install what is missing, then become the command."""
    options = _parse(arguments, environ)
    words = options.command = ["--version"] if options.version else options.command or ["demo"]
    sdk = None if options.sdk == "none" else poplar.find(options.sdk, environ)
    if sdk:
        print(f"Using the Poplar SDK in {printable(str(sdk))}", file=sys.stderr)
        environ = poplar.enable(sdk, environ)
    if not sdk or words[0] == "test":  # the tests are for the simulator, on a pod too
        environ = {name: value for name, value in environ.items() if name != "POPLAR_SDK_ENABLED"}
    folder = Path(environ.get("IPU_VENV") or ROOT / ".venv").expanduser().resolve()
    environment = Environment(folder, ROOT, sdk, environ)
    environ = {**environ, "PATH": f"{folder / 'bin'}{os.pathsep}{environ.get('PATH', os.defpath)}"}

    # mpirun gives each instance a terminal, so Rich would write its colour codes into a pipe.
    launched = environ if sys.stdout.isatty() else {"TTY_COMPATIBLE": "0", **environ}
    launcher, instances = _launcher(options, sdk is not None, launched)
    if words[0] == "test":
        command = [str(environment.python), "-m", "pytest", *words[1:]]
    else:
        command = [*launcher, str(folder / "bin" / "ipu"), *(["--help"] if words == ["help"] else words)]
    # With no poprun to tell, Poplar reads the partition from the environment.
    variables = {_VIPU[name]: value for name, value in _vipu(options).items() if value and words[0] in _ALONE_ON_DEVICE}
    if options.dry_run:
        settings = [f"{name}={_quoted(value)}" for name, value in variables.items()]
        sys.stdout.buffer.write(os.fsencode(" ".join([*settings, *map(_quoted, command)]) + "\n"))
        return
    if launcher and not shutil.which(launcher[0], path=environ["PATH"]):
        raise Error(f"{launcher[0]} was not found. {_MISSING[launcher[0]]}")
    environment.prepare(_extras(words, instances), poptorch=_imports(words, "poptorch"))
    if words[0] == "test":
        os.chdir(ROOT)
    os.execvpe(command[0], command, launched if launcher else {**environ, **variables})


def main() -> None:
    try:
        launch(sys.argv[1:], os.environ)
    except (Error, OSError) as error:
        sys.exit(f"run_ipu.sh: {printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
