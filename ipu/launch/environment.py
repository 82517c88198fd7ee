"""The virtual environment: made and filled when it has to be, and otherwise left alone."""

from __future__ import annotations

import fcntl
import hashlib
import json
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping

from ipu.errors import Error
from ipu.files import write_atomically
from ipu.launch import poplar
from ipu.terminal import printable

_RECORD, _LOCK = ".ipu-deploy.json", ".ipu-deploy.lock"

# Run by an environment that someone else made. It succeeds if this checkout was installed there since
# setup.py last changed, and everything that the extras name is present.
_ALREADY_INSTALLED = r"""
import importlib.metadata as metadata, os, re, sys
import ipu
root, *extras = sys.argv[1:]
own = metadata.distribution("ipu-deploy")
record = next(file for file in own.files if file.name == "RECORD").locate()
assert os.path.samefile(ipu.__path__[0], root + "/ipu")
assert os.path.getmtime(record) > os.path.getmtime(root + "/setup.py")
for line in own.requires:
    extra = re.search(r"extra == .(\w+)", line)
    if not extra or extra[1] in extras:
        metadata.distribution(re.match(r"[\w.-]+", line)[0])
"""


@dataclass
class Environment:
    """The environment in `folder`, for the checkout at `root` and, if there is one, an SDK."""

    folder: Path
    root: Path
    sdk: Path | None
    environ: Mapping[str, str]

    @property
    def python(self) -> Path:
        return self.folder / "bin" / "python"

    def prepare(self, extras: set[str], poptorch: bool = False) -> None:
        """Make sure that the checkout is installed, with `extras`. Safe when several start at once."""
        self._check_python()
        for_sdk = self._sdk_packages(poptorch)
        if self._ready(extras, for_sdk):
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        if not self.python.exists() and not (self.folder / _LOCK).exists() and any(self.folder.iterdir()):
            raise Error(f"{self.folder} holds files but no bin/python. Name another folder in IPU_VENV.")
        with open(self.folder / _LOCK, "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self._ready(extras, for_sdk):
                self._install(sorted(extras.union(self._record().get("extras", ()))), for_sdk)

    def _ready(self, extras: set[str], for_sdk: list[str]) -> bool:
        if not self.python.exists():
            return False
        record = self._record()
        if record:
            current = record.get("of") == self._fingerprint()
            return current and {*extras, *for_sdk} <= {*record["extras"], *record["sdk"]}
        return not for_sdk and self._succeeds("-c", _ALREADY_INSTALLED, self.root, *extras)

    def _install(self, extras: list[str], for_sdk: list[str]) -> None:
        where = printable(str(self.folder))
        print(f"Installing ipu-deploy in {where}. The first time takes a few minutes.", file=sys.stderr)
        # No fingerprint yet: if we are interrupted, the next run installs again.
        write_atomically(self.folder / _RECORD, json.dumps({"version": 1, "extras": extras}))
        if not self.python.exists():
            self._run(self._base_python(), "-m", "venv", "--without-pip", self.folder, remedy="Delete it.")
        if not self._succeeds("-m", "pip", "--version"):
            self._run(
                self.python, "-m", "ensurepip", "--default-pip", remedy="On Debian or Ubuntu, install python3-venv."
            )
        project = f".[{','.join(extras)}]" if extras else "."
        # Ubuntu 20.04's pip cannot make an editable install of our layout. Nothing that fits is upgraded.
        for packages in (["pip>=23"], [*for_sdk, "--editable", project]):
            remedy = "Mend what pip reports above, and run this again."
            self._run(self.python, "-m", "pip", "install", "--quiet", *packages, remedy=remedy)
        record = {"version": 1, "extras": extras, "sdk": for_sdk, "of": self._fingerprint()}
        write_atomically(self.folder / _RECORD, json.dumps(record))

    def _sdk_packages(self, poptorch: bool) -> list[str]:
        """The SDK's modules were compiled against NumPy 1. PopTorch's wheel is large, with the torch that it pins."""
        if not self.sdk:
            return []
        return ["numpy<2", *map(str, poplar.wheels(self.sdk) if poptorch else ())]

    def _base_python(self) -> str:
        version = self.sdk and poplar.python_version(self.sdk)
        name = self.environ.get("IPU_PYTHON") or (f"python{version}" if version else sys.executable)
        if not shutil.which(name, path=self.environ.get("PATH")):
            reason = f" The SDK in {self.sdk} works only with Python {version}." if version else ""
            raise Error(f"{name} was not found.{reason} Install it, or give its path in IPU_PYTHON.")
        return name

    def _check_python(self) -> None:
        needed = self.sdk and poplar.python_version(self.sdk)
        present = [path.name for path in self.folder.glob("lib/python3.*")]
        if needed and present and f"python{needed}" not in present:
            raise Error(
                f"{self.folder} has {present[0]}, but the SDK in {self.sdk} needs Python {needed}. "
                "Delete that folder, or name another in IPU_VENV."
            )

    def _fingerprint(self) -> str:
        parts = [(self.root / "setup.py").read_bytes(), self.root, self.folder]
        return hashlib.sha256(ascii([str(part) for part in parts]).encode()).hexdigest()

    def _record(self) -> dict[str, Any]:
        path = self.folder / _RECORD
        try:
            return json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError:  # damaged, so install again
            return {"version": 1}

    def _succeeds(self, *arguments: str | Path) -> bool:
        command = [self.python, "-I", *arguments]
        return subprocess.run(command, env=self.environ, capture_output=True).returncode == 0

    def _run(self, *command: str | Path, remedy: str) -> None:
        done = subprocess.run(command, cwd=self.root, env=self.environ, stdin=subprocess.DEVNULL, stdout=2)
        if done.returncode:
            raise Error(f"Could not set up {self.folder}: {command[2]} failed. {remedy}")
