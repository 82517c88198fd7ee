"""Finding an unpacked Poplar SDK, enabling it, and reading which Python it was built for."""

from __future__ import annotations

import os
import re
import subprocess
from pathlib import Path
from typing import Mapping

from ipu.errors import DeviceError

_USUAL_PLACES = ("~", "/opt/gc", "/opt")


def find(named: str | None, environ: Mapping[str, str]) -> Path | None:
    """The SDK that is named, or else the enabled one, or else the newest in the usual places."""
    poplar = environ.get("POPLAR_SDK_ENABLED")
    enabled = Path(poplar).resolve() if poplar else None
    if named:
        folder = Path(named).expanduser().resolve()
        if not _scripts(folder):
            raise DeviceError(
                f"{named} is not a Poplar SDK: it has no `enable` and no poplar-*/enable.sh. "
                "Name the unpacked poplar_sdk-* folder."
            )
        if enabled and folder not in (enabled, enabled.parent):
            raise DeviceError(f"Another SDK is already enabled ({poplar}). Use a fresh shell for {named}.")
        return folder
    if enabled:
        return enabled if (enabled / "enable").is_file() else enabled.parent
    found = [path for place in _USUAL_PLACES for path in Path(place).expanduser().glob("poplar_sdk-*")]
    return max(filter(_scripts, found), key=_version, default=None)


def enable(folder: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """`environ` as it is after sourcing the SDK's scripts."""
    scripts = _scripts(folder)
    if environ.get("POPLAR_SDK_ENABLED"):
        # Poplar's script refuses to run twice, and the variable does not show that PopART's has run.
        has_popart = "popart" in environ.get("PYTHONPATH", "")
        scripts = [] if has_popart else sorted(folder.glob("popart-*/enable.sh"))
    program = 'scripts=("$@"); set --; for s in "${scripts[@]}"; do source "$s" >&2 || exit; done; env -0'
    done = subprocess.run(["bash", "-c", program, "bash", *scripts], env=environ, stdout=subprocess.PIPE)
    enabled = dict(os.fsdecode(entry).split("=", 1) for entry in done.stdout.split(b"\0") if entry)
    if not enabled.get("POPLAR_SDK_ENABLED"):
        raise DeviceError(f"Sourcing the enable scripts in {folder} did not enable Poplar. Is it fully unpacked?")
    # Without this, a fork after the RDMA driver has started hangs, and PopART never sets it.
    return {"RDMAV_FORK_SAFE": "1", **enabled}


def wheels(folder: Path) -> list[Path]:
    """The SDK's wheels that we use. PopART and popdist are not wheels: they come on PYTHONPATH."""
    return sorted(folder.glob("poptorch-*.whl"))


def python_version(folder: Path) -> str | None:
    """Such as "3.8", from the tags of the SDK's compiled modules."""
    for path in [*wheels(folder), *folder.glob("popart-*/python/**/*.so")]:
        tag = re.search(r"(?:-cp|cpython-)3(\d+)", path.name)
        if tag:
            return f"3.{tag[1]}"
    return None


def _scripts(folder: Path) -> list[Path]:
    if os.path.isfile(folder / "enable"):
        return [folder / "enable"]
    poplar = sorted(folder.glob("poplar-*/enable.sh"))
    return poplar and poplar + sorted(folder.glob("popart-*/enable.sh"))


def _version(folder: Path) -> list[int]:
    match = re.search(r"(\d+)\.(\d+)\.(\d+)", folder.name)
    return [int(number) for number in match.groups()] if match else []
