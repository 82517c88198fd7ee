"""Stand-ins for what run_ipu.sh drives: a Poplar SDK and a virtual environment that record their calls."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
OUTSIDE = ("IPU_VENV", "IPU_SDK", "IPU_PYTHON", "SLURM", "IPUOF", "VIPU", "POPLAR", "POPDIST", "OMPI")


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)
    return path


def recorder(path, log, then=""):
    """A program that appends its name and arguments to `log`."""
    return script(path, f"printf '%s\\0' {path.name} \"$@\" $'\\n' >> {shlex.quote(str(log))}\n{then}")


def calls(log):
    """The calls recorded since this was last called."""
    text = log.read_text() if log.exists() else ""
    log.write_text("")
    return [call.split("\0") for call in text.split("\0\n\0")[:-1]]


def fake_sdk(folder, log, python=sys.version_info[1]):
    """The layout of an unpacked SDK. As the real one does, Poplar's script refuses to be sourced twice."""
    poplar, popart = folder / "poplar-ubuntu_20_04-3.3.0", folder / "popart-ubuntu_20_04-3.3.0"
    here = 'here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)\n'
    script(
        poplar / "enable.sh",
        here + '[ -z "$POPLAR_SDK_ENABLED" ] || return 1\necho enabling\n'
        'export POPLAR_SDK_ENABLED="$here" PATH="$here/bin:$PATH"',
    )
    script(popart / "enable.sh", here + 'export PYTHONPATH="$here/python:$PYTHONPATH"')
    script(folder / "enable", 'for s in "$(dirname "${BASH_SOURCE[0]}")"/pop*/enable.sh; do source "$s"; done')
    (popart / "python").mkdir()
    (folder / f"poptorch-3.3.0-cp3{python}-cp3{python}-linux_x86_64.whl").touch()
    (folder / "tensorflow-2.6.3-cp38-cp38-linux_x86_64.whl").touch()
    recorder(poplar / "bin" / "poprun", log, 'echo "$RDMAV_FORK_SAFE|$PYTHONPATH"')
    return folder


def fake_venv(folder, log):
    """An environment whose pip installs nothing, and fails if $FAIL_PIP is set."""
    recorder(folder / "bin" / "python", log, '[ "$2" != -c ] && [[ -z $FAIL_PIP || $* != *--editable* ]]')
    recorder(folder / "bin" / "ipu", log, 'pwd; exit "${IPU_STATUS:-0}"')
    return folder


def live_venv(folder, prelude=""):
    """Like `fake_venv`, but its `ipu` is the real one, run after the Python in `prelude`."""
    program = f"{prelude}\nfrom ipu.cli import main\nmain()"
    script(folder / "bin" / "python", "")
    script(folder / "bin" / "ipu", f'exec {shlex.join([sys.executable, "-c", program])} "$@"')
    return folder


def environment(**variables):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(OUTSIDE)}
    path = f"{Path(sys.executable).parent}{os.pathsep}{kept['PATH']}"
    return {
        **kept,
        "PATH": path,
        "IPU_SDK": "none",
        **{name: str(value) for name, value in variables.items()},
    }


def run_ipu(*arguments, root=ROOT, cwd=None, **variables):
    command = [root / "run_ipu.sh", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=300)
