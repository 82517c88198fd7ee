"""What `ipu doctor` looks at. Nothing heavy is imported here, so it can report a broken installation."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Iterator, NamedTuple

from ipu import sdk
from ipu.errors import DeviceError
from ipu.files import cache_dir
from ipu.launch import poplar

OK, NOTE, PROBLEM = "ok", "note", "problem"


class Finding(NamedTuple):
    """A note is something absent that not everyone needs. A problem stops models from running."""

    check: str
    status: str
    detail: str
    remedy: str = ""


def inspect_machine(needs_ipus: bool) -> Iterator[Finding]:
    folder = poplar.find(None, os.environ)
    yield _python(folder if sdk.enabled() else None)
    yield from map(_package, ("numpy", "onnx", "onnxruntime"))
    yield _compiler()
    yield _cache()
    if sdk.enabled():
        yield _program("SDK", "popc", PROBLEM, "Source the SDK's `enable` in a fresh shell: popc must be on PATH.")
        yield from _popart(PROBLEM if needs_ipus else NOTE)
        yield _program("poprun", "poprun", NOTE, "Only several instances or hosts need it. It comes with the SDK.")
    else:
        yield from _no_sdk(folder)
        yield _program("Open MPI", "mpirun", NOTE, "For --instances: apt install openmpi-bin libopenmpi-dev.")
    if importlib.util.find_spec("mpi4py"):
        yield Finding("mpi4py", OK, importlib.metadata.version("mpi4py"))
    else:
        yield Finding("mpi4py", NOTE, "not installed", "run_ipu.sh installs it when --instances needs it.")


def _python(folder: Path | None) -> Finding:
    detail = f"{platform.python_version()} at {sys.executable}"
    needed = folder and poplar.python_version(folder)
    if needed and not platform.python_version().startswith(f"{needed}."):
        remedy = "Let run_ipu.sh make the environment: it takes the SDK's Python."
        return Finding("Python", PROBLEM, f"{detail}, but the SDK was built for {needed}", remedy)
    return Finding("Python", OK, detail)


def _package(name: str) -> Finding:
    try:
        version = importlib.import_module(name).__version__
    except Exception as error:  # a mismatch between compiled modules can raise anything
        return Finding(name, PROBLEM, f"cannot be imported: {error}", f"pip install --force-reinstall {name}")
    if name == "numpy" and sdk.enabled() and not version.startswith("1."):
        return Finding(name, PROBLEM, f"{version}, but the SDK was built against NumPy 1", "pip install 'numpy<2'")
    return Finding(name, OK, version)


def _program(check: str, command: str, severity: str, remedy: str) -> Finding:
    words = shlex.split(command)
    if not shutil.which(words[0]):
        return Finding(check, severity, f"{words[0]} was not found", remedy)
    done = subprocess.run([*words, "--version"], capture_output=True, text=True, errors="replace")
    said = (done.stdout or done.stderr).strip().partition("\n")[0]
    if done.returncode:
        return Finding(check, severity, f"{command} --version failed: {said}", remedy)
    return Finding(check, OK, said)


def _compiler() -> Finding:
    remedy = "Custom ops such as NMS need one: apt install g++, or name another in CXX."
    return _program("C++ compiler", os.environ.get("CXX") or "g++", PROBLEM, remedy)


def _cache() -> Finding:
    try:
        cache_dir().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_dir()).close()
    except OSError as error:
        return Finding("cache", PROBLEM, str(error), "Set IPU_CACHE to a folder that you can write to.")
    return Finding("cache", OK, f"{cache_dir()}, {shutil.disk_usage(cache_dir()).free / 2**30:.0f} GiB free")


def _no_sdk(folder: Path | None) -> Iterator[Finding]:
    detail = f"{folder} is not enabled" if folder else "not enabled, and none was found"
    yield Finding("SDK", NOTE, detail, f"For IPUs: ./run_ipu.sh --sdk {shlex.quote(str(folder or 'DIR'))} doctor")
    if any(importlib.metadata.distributions(name="popart")):
        detail = "the popart that pip installed is an unrelated project"
        yield Finding("PopART", NOTE, detail, "pip uninstall popart; the SDK brings its own.")
    yield Finding("devices", OK, "the simulator")


def _popart(no_ipus: str) -> Iterator[Finding]:
    try:
        popart = sdk.import_popart()
    except DeviceError as error:
        yield Finding("PopART", PROBLEM, "cannot be used", str(error))
        return
    yield Finding("PopART", OK, str(popart.__file__))
    remedy = (
        "On a pod, export IPUOF_VIPU_API_HOST and IPUOF_VIPU_API_PARTITION_ID, and see what gc-monitor lists. "
        "--device sim and --device ipu-model need no IPU."
    )
    try:
        # Single IPUs by default, and none is attached to (popart: willow/src/devicemanager.cpp).
        found = popart.DeviceManager().enumerateDevices()
    except Exception as error:  # Poplar's exceptions have several roots
        yield Finding("devices", no_ipus, f"cannot be listed: {error}", remedy)
        return
    if found:
        yield Finding("devices", OK, f"{len(found)} IPUs, {found[0].ipuVersion}, {found[0].tilesPerIPU} tiles each")
    else:
        yield Finding("devices", no_ipus, "no IPU is visible", remedy)
